"""What a build of many small items costs apart from its models: time and memory. Linux only."""

import argparse
import io
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash
from harness import interleave, memory, rate, ratio, release_1, run_python, scratch, timed
from PIL import Image
from pyarrow import parquet

import prebake
from prebake import encoders


def caption(number: int) -> str:
    return f"a photograph of thing number {number}, seen from the left in soft light"


def bitmaps() -> Callable[[int], bytes]:
    """Gives a distinct picture of 8x8 for each number."""
    blank = io.BytesIO()
    Image.new("RGB", (8, 8)).save(blank, "BMP")
    return lambda number: blank.getvalue()[:-4] + number.to_bytes(4, "little")


def lay_out(folder: Path, count: int) -> Path:
    """Distinct small pictures with distinct captions, a thousand to a folder."""
    bitmap = bitmaps()
    for number in range(count):
        stem = folder / f"{number // 1000:04}" / f"{number:07}"
        if number % 1000 == 0:
            stem.parent.mkdir(parents=True)
        stem.with_suffix(".bmp").write_bytes(bitmap(number))
        stem.with_suffix(".txt").write_text(caption(number))
    time.sleep(2.1)  # the memo distrusts files that were changed just now
    return folder


def build(source: Path, fresh: bool = False) -> prebake.Report:
    text = encoders.Function("text", lambda captions: torch.zeros(len(captions), 4), inputs=("caption",))
    cache = tempfile.mkdtemp(dir=source.parent) if fresh else f"{source}-cache"
    return prebake.build(source, cache, encoders=[encoders.Pixels(), text])


def walk_and_stat(source: Path) -> None:
    for folder, _, names in os.walk(source):
        for name in names:
            os.stat(os.path.join(folder, name))


def read_hash_and_decode(source: Path) -> None:
    for folder, _, names in os.walk(source):
        for name in names:
            with open(os.path.join(folder, name), "rb") as file:
                content = file.read()
            xxhash.xxh3_128_digest(content)
            if name.endswith(".txt"):
                content.decode()
            else:
                np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, whose peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_of_build(source: Path) -> tuple[int, int, float]:
    """The peak of this process, the sum of its helpers' peaks as last seen, and the seconds."""
    helpers: dict[str, int] = {}
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            for children in Path("/proc/self/task").glob("*/children"):
                try:
                    helpers.update({pid: memory("VmHWM", pid) for pid in children.read_text().split()})
                except (OSError, StopIteration):  # it has just ended
                    continue

    threading.Thread(target=watch).start()
    seconds = timed(partial(build, source))
    done.set()
    return memory("VmHWM"), sum(helpers.values()), seconds


def folders(work: Path, sizes: list[int], rounds: int) -> None:
    peaks = []
    for items in sizes:
        source = work / f"many-{items}"
        if not source.exists():
            lay_out(source, items)
        shutil.rmtree(f"{source}-cache", ignore_errors=True)
        peaks.append([sum(apart(peak_of_build, source)[:2]) for _ in ("first", "again")])
        assert sum(build(source).encoded.values()) == 0
        seconds = interleave({"ours": partial(build, source), "bare": partial(walk_and_stat, source)}, rounds, False)
        print(f"{items:,} captioned files: {items / rate(items, seconds['ours']):.1f} s to rebuild unchanged,")
        print(f"  {ratio(seconds['bare'], seconds['ours'])} times as long as a walk and stat")
        print(
            f"  peak memory {peaks[-1][0] >> 20} MiB in the first build, {peaks[-1][1] >> 20} MiB in a rebuild",
            flush=True,
        )
    if len(sizes) > 1:
        first, again = (np.array(peaks[-1]) - peaks[0]) / (sizes[-1] - sizes[0])
        print(f"each further item: {first:.0f} bytes in the first build, {again:.0f} in a rebuild")


def tiny_files(source: Path, count: int, extension: str, captioned: bool) -> Path:
    """Bitmaps of 8x8, or 32x32 in the other formats."""
    if source.exists():
        return source
    random = np.random.default_rng(0)
    for path in sorted(lay_out(source, count).glob("*/*.bmp")):
        if not captioned:
            path.with_suffix(".txt").unlink()
        if extension != "bmp":
            Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(path.with_suffix(f".{extension}"))
            path.unlink()
    time.sleep(2.1)
    return source


def build_pictures(source: Path) -> None:
    prebake.build(source, tempfile.mkdtemp(dir=source.parent), encoders=encoders.Pixels())


def first_builds(work: Path, count: int, rounds: int) -> None:
    print(f"a first build of {count:,} tiny files, against reading, hashing and decoding them")
    for extension, captioned in (("bmp", False), ("png", False), ("jpg", False), ("bmp", True), ("jpg", True)):
        name = f"{extension}{' with captions' if captioned else ''}"
        source = tiny_files(work / f"{count} {name}", count, extension, captioned)
        ours = partial(build, source, fresh=True) if captioned else partial(build_pictures, source)
        read_hash_and_decode(source)  # into the page cache
        seconds = interleave({"ours": ours, "plain": partial(read_hash_and_decode, source)}, rounds, warm=False)
        slower = ratio(seconds["plain"], seconds["ours"])
        print(f"  {name}: {1e6 / rate(count, seconds['ours']):.0f} us each, {slower} times as long", flush=True)


_TENSORS = """
import sys, tempfile, time, torch, prebake
torch.manual_seed(0)
source = prebake.sources.Tensors({"x": torch.randn(int(sys.argv[1]), 16)})
build, cache = prebake.build, tempfile.TemporaryDirectory(dir=sys.argv[2])
start = time.perf_counter()
build(source, cache.name)
print(time.perf_counter() - start)
"""


def tensors(work: Path, count: int, rounds: int) -> None:
    """Against release 1's own code, which git has."""
    theirs = release_1(work)
    seconds: dict[str, list[float]] = {"ours": [], "release 1": []}
    for _ in range(rounds):
        for name, path in (("ours", None), ("release 1", theirs)):
            seconds[name].append(float(run_python(_TENSORS, [count, work], path)))
    each = {name: 1e6 / rate(count, own) for name, own in seconds.items()}
    print(
        f"sources.Tensors, {count:,} rows of 16 floats: {each['ours']:.1f} us a row, release 1 {each['release 1']:.1f},"
    )
    print(f"  {ratio(seconds['ours'], seconds['release 1'])} times as fast")


def lay_out_parquet(source: Path, count: int) -> None:
    source.mkdir()
    bitmap = bitmaps()
    for first in range(0, count, 250_000):
        numbers = range(first, min(first + 250_000, count))
        pictures = [{"bytes": bitmap(number), "path": f"{number:08}.bmp"} for number in numbers]
        table = pa.table({"image": pictures, "text": list(map(caption, numbers))})
        parquet.write_table(table, source / f"{first:08}.parquet", row_group_size=5000)


def from_parquet(work: Path, count: int) -> None:
    source = work / f"parquet-{count}"
    if not source.exists():
        lay_out_parquet(source, count)
    shutil.rmtree(f"{source}-cache", ignore_errors=True)
    own, helpers, seconds = apart(peak_of_build, source)
    print(f"{count:,} captioned pictures from Parquet: {seconds:.0f} s, peak memory {(own + helpers) / 1e9:.2f} GB")
    cache = prebake.open(f"{source}-cache")
    assert (len(cache), cache[count - 1]["caption"]) == (count, caption(count - 1))


def peak_of_wide_rows(source: Path) -> int:
    megabyte = encoders.Function("wide", lambda image: torch.ones(len(image), 1 << 18))
    prebake.build(source, f"{source}-cache", encoders=megabyte)
    return memory("VmHWM")


def wide(work: Path) -> None:
    for rows in (400, 4000):
        with tempfile.TemporaryDirectory(dir=work) as folder:
            peak = apart(peak_of_wide_rows, lay_out(Path(folder, "wide"), rows))
        print(f"{rows:,} rows of 1 MiB: peak memory {peak >> 20} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("folders", "first", "tensors", "parquet", "wide"))
    parser.add_argument("--items", type=int, nargs="+", help="in place of the case's own numbers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keep the files here, and use them again")
    given = parser.parse_args()
    with scratch() as temporary:
        work, items = given.keep or temporary, given.items or []
        cases = {
            "folders": partial(folders, work, items or [100_000, 1_000_000], given.rounds),
            "first": partial(first_builds, work, max(items, default=50_000), given.rounds),
            "tensors": partial(tensors, work, max(items, default=2_000_000), given.rounds),
            "parquet": partial(from_parquet, work, max(items, default=5_000_000)),
            "wide": partial(wide, work),
        }
        for name in [given.only] if given.only else cases:
            cases[name]()
