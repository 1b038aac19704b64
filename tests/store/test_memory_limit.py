"""The memory that a job may have."""

from types import SimpleNamespace

import pytest

from prebake import _memory

MACHINE = 1000
UNLIMITED = "9223372036854771712"  # as version 1 says it


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job_7/step_0/task_3", {"job_7/memory.max": "64", "job_7/step_0/task_3/memory.max": "max"}, 64),
        ("0::/job_7/step_0", {"job_7/memory.max": "64", "job_7/step_0/memory.max": "16", "job_8/memory.max": "1"}, 16),
        ("0::/", {"memory.max": "32"}, 32),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
            {
                "memory/memory.limit_in_bytes": UNLIMITED,
                "memory/slurm/job_7/memory.limit_in_bytes": "48",
                "memory/other/memory.limit_in_bytes": "1",
            },
            48,
        ),
        ("4:memory:/docker/a:b", {"memory/memory.limit_in_bytes": "24"}, 24),
        ("4:memory:/", {"memory/memory.limit_in_bytes": UNLIMITED}, MACHINE),
        (None, {}, MACHINE),
    ],
)
def test_the_least_limit_of_the_group_and_its_ancestors_counts(tmp_path, monkeypatch, membership, files, expected):
    for name, content in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(_memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=MACHINE))
    assert _memory.total_memory() == expected
