"""What `make gpu` runs, on the CPU at small sizes."""

import os
import re
import subprocess
import sys

import pytest
import torch
from support.files import ROOT, python

import prebake

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="on a CPU the script forks, with torch loaded")


def test_every_check_passes():
    environment = os.environ | {"PYTHON": sys.executable, "WHEELS": ""}
    command = [ROOT / ".ci/gpu", "--device", "cpu"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    passed = re.findall(r"^(\S+)\n(?:  (?:ok|note) .*\n)+  passed", done.stdout, re.MULTILINE)
    assert passed == ["models", "values", "loader", "out-of-memory", "offloading", "int8", "lora", "rates"]


def test_no_kind_of_failure_hides_another_check():
    code = """
import os, time
from gpu.runner import Finding, Step, run_steps
steps = [
    Step("wrong", lambda: [Finding("first", False), Finding("second", True)], 60),
    Step("raises", lambda: 1 / 0, 60),
    Step("dies", lambda: os._exit(9), 60),
    Step("hangs", lambda: time.sleep(600), 0.1),
    Step("right", lambda: [Finding("last", True)], 60),
]
print(run_steps(steps, time.monotonic() + 200, "fork"), run_steps(steps[-1:], 0, "fork"))
"""
    printed = python(code, cwd=ROOT / "benchmarks")
    assert re.findall(r"^  ok +(\w+)", printed, re.MULTILINE) == ["second", "last"]
    assert printed.splitlines()[-1] == "['wrong', 'raises', 'dies', 'hangs'] ['right']"


@pytest.mark.parametrize(
    ("change", "holds"),
    [
        (lambda x: x * 1.001, True),
        (lambda x: x * 1.1, False),
        (lambda x: x.flip(0), False),
        (lambda x: x / 0 * 0, False),
    ],
)
def test_values_that_are_off_swapped_or_nan_do_not_agree(benchmarks, tmp_path, change, holds):
    values = torch.tensor([[1.0, 2.0], [-3.0, 1.0]])
    for name, tensor in {"found": change(values), "expected": values}.items():
        prebake.build(prebake.sources.Tensors({"x": tensor}), tmp_path / name)
    found, expected = prebake.open(tmp_path / "found"), prebake.open(tmp_path / "expected")
    assert benchmarks("gpu.comparing").agreement("x", found, expected, "x", 0.01).holds is holds


def test_the_real_models_have_the_published_numbers_of_weights(benchmarks):
    models, sizes = benchmarks("gpu.models"), benchmarks("gpu.sizes")
    published = {
        models.unet: 2_567_463_684,
        models.vae: 83_653_863,
        models.clip_l: 123_060_480,
        models.clip_g: 694_659_840,
        models.t5: 4_762_310_656,
        models.dino: 86_580_480,
    }
    with torch.device("meta"):
        assert {make: make(sizes.REAL).num_parameters() for make in published} == published
