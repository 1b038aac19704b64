"""What it costs to feed JPEGs to a model that costs nothing, against a bare Pillow loop. Linux only."""

import argparse
import json
import statistics
from pathlib import Path

from encode import photographs
from harness import release_1, run_python, scratch

# Each rival runs in a process of its own, and prints the processor's seconds and the clock's.
_MEASURED = """
import json, resource, sys, tempfile, time
from pathlib import Path
import numpy as np, torch, prebake
from PIL import Image, ImageOps
folder, build = Path(sys.argv[1]), prebake.build

def bare():
    for path in sorted(folder.glob("*.jpg")):
        np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (256, 256), Image.Resampling.LANCZOS))

def built():
    free = prebake.encoders.Function("free", lambda pictures: torch.zeros(len(pictures), 4))
    with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
        report = build(folder, cache, encoders=free, size=256)
    assert report.encoded == {"free": report.found}

def clocks():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    own = time.process_time()
    return np.array([own + children.ru_utime + children.ru_stime, own, time.thread_time(), time.perf_counter()])

torch.set_num_threads(1)  # idle threads of its pool spin, which is no cost of feeding
before = clocks()
globals()[sys.argv[2]]()
print(json.dumps((clocks() - before).tolist()))
"""
_CLOCKS = ("CPU of all processes", "CPU of the calling process", "CPU of the calling thread", "elapsed")


def lay_out(folder: Path, count: int) -> None:
    """Each has a comment of its own, since equal files are decoded once."""
    originals = [path.read_bytes() for path in photographs(folder, 100, (640, 480))]
    for path in folder.iterdir():
        path.unlink()
    for number in range(count):
        content, comment = originals[number % 100], b"\xff\xfe\x00\x0a%08d" % number
        (folder / f"{number:05}.jpg").write_bytes(content[:20] + comment + content[20:])


def main(count: int, rounds: int, keep: Path | None) -> None:
    with scratch() as work:
        folder = (keep or work) / f"photographs-{count}"
        if not folder.exists():
            lay_out(folder, count)
        rivals = {"bare": ("bare", None), "prebake": ("built", None), "release 1": ("built", release_1(work))}
        results = {name: [] for name in rivals}
        for _ in range(rounds):
            for name, (function, source) in rivals.items():
                results[name].append(json.loads(run_python(_MEASURED, [folder, function], source)))
    loop = [clocks[0] for clocks in results.pop("bare")]
    print(f"{count:,} JPEGs of 640x480 at 256: the bare loop takes {1e3 * statistics.median(loop) / count:.2f} ms each")
    print("The GIL is held for less than the CPU of the calling process. As shares of that loop:")
    for name, runs in results.items():
        for number, clock in enumerate(_CLOCKS):
            shares = [clocks[number] / bare for clocks, bare in zip(runs, loop, strict=True)]
            print(f"  {name}, {clock}: {statistics.median(shares):.3f} ({min(shares):.3f}-{max(shares):.3f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keep the pictures here, and use them again")
    given = parser.parse_args()
    main(given.pictures, given.rounds, given.keep)
