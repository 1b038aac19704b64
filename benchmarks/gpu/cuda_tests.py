"""The suite's own CUDA tests, in the time that the checks have left."""

import subprocess
import sys
import time
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]


def run(deadline: float) -> bool:
    """Whether they all passed in time."""
    print("tests", flush=True)
    # The other files import libraries that this machine may lack.
    files = [path for path in sorted(_ROOT.glob("tests/*/test_*.py")) if "@pytest.mark.cuda" in path.read_text("utf-8")]
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-m", "cuda", "-p", "no:cacheprovider", *files]
    try:
        done = subprocess.run(command, cwd=_ROOT, stdout=subprocess.PIPE, timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired as cut:
        lines = (cut.stdout or b"").decode(errors="replace").splitlines()
        failures = [line for line in lines if " FAILED" in line or " ERROR" in line]
        print(*failures, "  NOT FINISHED, for lack of time. Run: .ci/gpu --only tests", sep="\n")
        return False
    lines = done.stdout.decode(errors="replace").splitlines()
    print(*(lines if done.returncode else lines[-1:]), sep="\n")
    return done.returncode == 0
