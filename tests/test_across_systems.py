"""A cache crosses between this system and another, whose Python `make test-windows` names in OTHER_PYTHON."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.files import assert_same, put, rows

pytestmark = pytest.mark.skipif("OTHER_PYTHON" not in os.environ, reason="needs Windows' Python: make test-windows")

# Its paths are relative, and so mean the same to both systems.
BUILD_AND_LOAD = """
import json, sys, prebake
from prebake.maintenance.repair import verify

found = {}
for cache in sys.argv[1:]:
    report = prebake.build(
        "photos",
        cache,
        encoders=[
            *prebake.encoders.from_pipeline("sd", precision="fp32"), prebake.encoders.Pixels(), prebake.encoders.Mask()
        ],
        size=prebake.Buckets(64, step=16),
        flip=True,
        crops=2,
        val=2,
        caption_rules=prebake.CaptionRules(variants=2, shuffle=True),
        exclude="Zoo/draft*",
    )
    with prebake.open(cache) as opened:
        batches = prebake.Loader(opened, 2, seed=3, caption_dropout=0.3)
        found[cache] = {
            "snapshot": report.snapshot,
            "encoded": sum(report.encoded.values()),
            "whole": verify(cache).ok,
            "batches": [[b["id"], b["caption"], b["pixels"].sum().item()] for b in batches],
        }
print(json.dumps(found))
"""


def lay_out(folder):
    """With names whose order, case, accents and separators the two systems treat differently."""
    names = ["Zoo/b.png", "Zoo/A.jpg", "Zoo/draft.png", "Zoo/deep/c.webp", "ant/_d.JPG", "ant/café.png", "ant/猫.png"]
    for number, name in enumerate(names):
        path = put(folder / name, number, (96, 64) if number % 2 else (70, 110))
        path.with_suffix(".txt").write_bytes(f"a cat, photo {number}, red, café\r\n".encode())
        put(path.with_name(f"{path.stem}-masklabel.png"), np.tri(*((64, 96) if number % 2 else (110, 70)), dtype=bool))


def test_a_cache_from_either_system_is_the_others_own(tmp_path, saved):
    lay_out(tmp_path / "photos")
    shutil.copytree(saved / "sd", tmp_path / "sd")
    (tmp_path / "script.py").write_text(BUILD_AND_LOAD)

    def run(python, *caches):
        result = subprocess.run([*python, "script.py", *caches], cwd=tmp_path, input=b"", capture_output=True)
        assert result.returncode == 0, result.stderr.decode(errors="replace")
        return json.loads(result.stdout)

    first = run([sys.executable], "ours")["ours"]
    theirs = run(shlex.split(os.environ["OTHER_PYTHON"]), "ours", "theirs")
    back = run([sys.executable], "theirs")["theirs"]
    assert first["whole"]
    assert first["encoded"] > 0
    assert theirs["theirs"] == first  # a snapshot's id covers every key
    assert theirs["ours"] == back == first | {"encoded": 0}
    assert len(rows(tmp_path / "theirs")) == 6
    assert_same(rows(tmp_path / "theirs"), rows(tmp_path / "ours"), atol=2e-3, rtol=2e-3)
