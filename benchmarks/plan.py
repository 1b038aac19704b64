"""What a build costs apart from its models: an unchanged rebuild's time, and memory. Linux only."""

import argparse
import io
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from harness import interleave, memory, rate, ratio, scratch
from PIL import Image

import prebake
from prebake import encoders


def lay_out(folder: Path, count: int) -> Path:
    """Distinct small pictures with distinct captions, a thousand to a folder."""
    blank = io.BytesIO()
    Image.new("RGB", (8, 8)).save(blank, "BMP")
    for number in range(count):
        stem = folder / f"{number // 1000:04}" / f"{number:07}"
        if number % 1000 == 0:
            stem.parent.mkdir(parents=True)
        stem.with_suffix(".bmp").write_bytes(blank.getvalue()[:-4] + number.to_bytes(4, "little"))
        stem.with_suffix(".txt").write_text(f"a photograph of thing number {number}, seen from the left in soft light")
    time.sleep(0.2)  # the memo distrusts files that were changed just now
    return folder


def build(source: Path) -> prebake.Report:
    text = encoders.Function("text", lambda captions: torch.zeros(len(captions), 4), inputs=("caption",))
    return prebake.build(source, f"{source}-cache", encoders=[encoders.Pixels(), text])


def walk_and_stat(source: Path) -> None:
    for folder, _, names in os.walk(source):
        for name in names:
            os.stat(os.path.join(folder, name))


def planner_peak(source: Path) -> int:
    build(lay_out(Path(tempfile.mkdtemp(dir=source.parent)), 10))
    before = memory("VmRSS")
    build(source)
    return memory("VmHWM") - before


def writer_peak(source: Path) -> int:
    megabyte = encoders.Function("wide", lambda image: torch.ones(len(image), 1 << 18))
    prebake.build(source, f"{source}-cache", encoders=megabyte)
    return memory("VmHWM")


def main(sizes: list[int], keep: Path | None) -> None:
    with scratch() as work, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for items in sizes:
            source = (keep or work) / f"many-{items}"
            build(source if source.exists() else lay_out(source, items))
            rivals = {"rebuild": partial(build, source), "walk": partial(walk_and_stat, source)}
            assert sum(build(source).encoded.values()) == 0
            seconds = interleave(rivals, 3, warm=False)
            rebuild, peak = items / rate(items, seconds["rebuild"]), fresh.submit(planner_peak, source).result()
            print(f"{items:,} captioned files: {rebuild:.1f} s to rebuild unchanged,")
            print(f"  {ratio(seconds['walk'], seconds['rebuild'])} times as long as a walk-and-stat")
            print(f"  the planner's peak: {peak / items:,.0f} bytes an item", flush=True)
        for rows in (400, 4000):
            peak = fresh.submit(writer_peak, lay_out(work / f"wide-{rows}", rows)).result()
            print(f"{rows:,} rows of 1 MiB: peak memory {peak >> 20} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--keep", type=Path, help="keep the files and their cache here, and use them again")
    arguments = parser.parse_args()
    main(arguments.items, arguments.keep)
