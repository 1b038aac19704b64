"""Check prebake on a GPU, with seeded random models of real sizes."""

import argparse
import sys
import time
from functools import partial

import torch
from harness import scratch

from gpu import cuda_tests, int8, loader, materials, offloading, out_of_memory, rates, training, values
from gpu.bench import Bench
from gpu.runner import Step, run_steps
from gpu.sizes import REAL, SMALL

# Each with the most seconds that it may take.
CHECKS = {
    "values": (values.check, 150),
    "loader": (loader.check, 90),
    "out-of-memory": (out_of_memory.check, 90),
    "offloading": (offloading.check, 150),
    "int8": (int8.check, 120),
    "lora": (training.check, 150),
    "rates": (rates.check, 180),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=".ci/gpu", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU gets tiny models")
    parser.add_argument("--only", nargs="+", choices=[*CHECKS, "tests"], help="these checks alone")
    parser.add_argument("--seconds", type=float, default=540, help="for them all (default: %(default)s)")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. To try the checks without one, pass --device cpu.")
    return options


def main() -> int:
    options = parse()
    deadline, on_gpu = time.monotonic() + options.seconds, options.device == "cuda"
    names = options.only or [*CHECKS, *(["tests"] if on_gpu else [])]
    with scratch() as work:
        print(torch.cuda.get_device_name() if on_gpu else "No GPU: this shows only that the checks run.")
        bench = Bench(options.device, REAL if on_gpu else SMALL, work)
        checks = {name: CHECKS[name] for name in names if name in CHECKS}
        if checks:
            checks = {"models": (materials.make, 180)} | checks
        steps = [Step(name, partial(check, bench), limit) for name, (check, limit) in checks.items()]
        # CUDA does not survive a fork. On the CPU, one saves importing the libraries again.
        failed = run_steps(steps, deadline, "spawn" if on_gpu else "fork")
    if "tests" in names and not cuda_tests.run(deadline):
        failed.append("tests")
    print(f"FAILED: {', '.join(failed)}" if failed else "No check failed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
