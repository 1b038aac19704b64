"""Shuffled reads against other stores, in thousands of rows a second. Linux only.

S: 50,000 rows of a 4x32x32 fp16 latent and a label, batch 256.
L: 8,000 rows of a 4x64x64 latent and a 77x768 text embedding, both fp16, batch 64.
R: 4,000 rows in 5 buckets with flips, mean and std, and 3 ragged captions each, batch 32.
A first epoch includes opening. Cold is a first epoch after the files are dropped from the page cache.

`--peers tensordict --short` runs only what the targets need.
"""

import argparse
import warnings
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rivals
import torch
from harness import evict, interleave, rate, ratio, scratch, timed
from PIL import Image

import prebake
from prebake import encoders, sources, transforms

LIMIT = "in RAM, 1 thread"
RIVAL = "tensordict, 2 threads"
TARGETS = {"S, later epochs": 0.75, "L, later epochs": 1.0, "R, later epochs": 0.8, "S, first epoch": 0.4}
Entrants = dict[str, tuple[Path | None, Callable[[], rivals.Reader]]]


def drain(reader: rivals.Reader) -> None:
    deque(reader(), 0)


def ours(folder: Path, batch: int, **options: Any) -> rivals.Reader:
    loader = prebake.Loader(prebake.open(folder), batch, **options)
    return lambda: loader


def race(workload: str, rows: int, entrants: Entrants, options: argparse.Namespace) -> dict[str, str]:
    """Prints the table, and returns prebake's speed against tensordict's later epochs."""
    if options.short:
        entrants = {name: entrant for name, entrant in entrants.items() if name in ("prebake", RIVAL)}
    cold, first = defaultdict(list), defaultdict(list)
    for _ in range(1 if options.short else min(options.rounds, 3)):
        for name, (folder, opener) in entrants.items():
            if folder:
                evict(folder)
                cold[name].append(timed(lambda opener=opener: drain(opener())))
            first[name].append(timed(lambda opener=opener: drain(opener())))
    epochs = {name: partial(drain, opener()) for name, (_, opener) in entrants.items()}
    later = interleave(epochs, options.rounds)
    print(f"\n{workload}")
    print(
        "| Reader | Cold | First | Later | Later, against the limit | prebake, against it |\n|---|---|---|---|---|---|"
    )
    for name, seconds in later.items():
        rates = [f"{rate(rows, each) / 1000:,.1f}" if each else "" for each in (cold[name], first[name], seconds)]
        limit = ratio(seconds, later[LIMIT]) if LIMIT in later else ""
        print(f"| {name} | {' | '.join(rates)} | {limit} | {ratio(later['prebake'], seconds)} |", flush=True)
    if RIVAL not in entrants:
        return {}
    ratios = {f"{workload}, later epochs": ratio(later["prebake"], later[RIVAL])}
    if f"{workload}, first epoch" in TARGETS:
        _, open_ours = entrants["prebake"]
        seconds = interleave({"first": lambda: drain(open_ours()), RIVAL: epochs[RIVAL]}, options.rounds)
        ratios[f"{workload}, first epoch"] = ratio(seconds["first"], seconds[RIVAL])
    return ratios


def plain(work: Path, name: str, options: argparse.Namespace) -> dict[str, str]:
    if name == "S":
        batch, tensors = 256, {"latents": torch.randn(50_000, 4, 32, 32).half(), "label": torch.arange(50_000) % 1000}
    else:
        batch, tensors = 64, {"latents": torch.randn(8000, 4, 64, 64).half(), "text": torch.randn(8000, 77, 768).half()}
    size, cache, device = tensors["latents"].nbytes, work / "prebake", options.device
    prebake.build(sources.Tensors(tensors), cache, shard_bytes=size // 7 + (1 << 20) if name == "S" else 256 << 20)
    entrants = {
        LIMIT: (None, partial(rivals.in_ram, tensors, batch)),
        "prebake": (cache, partial(ours, cache, batch, device=device)),
        "prebake, `pread`": (cache, partial(ours, cache, batch, device=device, read="pread")),
        "prebake, `preload`": (cache, partial(ours, cache, batch, device=device, preload=True, columns=list(tensors))),
    }
    if name == "S" and not options.short:
        prebake.build(sources.Tensors(tensors), work / "small", shard_bytes=size // 500)
        entrants["prebake, 500 shards"] = work / "small", partial(ours, work / "small", batch, device=device)
    for peer in options.peers:
        settings = rivals.WRITERS[peer](tensors, batch, work / peer)
        if peer == "tensordict":  # the targets name this setting, whether or not it is the quickest
            entrants[RIVAL] = work / peer, settings["2 threads"]
        if options.short:
            continue
        trials = interleave({setting: partial(drain, opener()) for setting, opener in settings.items()}, 2)
        best = min(trials, key=lambda setting: trials[setting])
        for setting in {best, "Arrow format"} & settings.keys():  # fast_gather is not datasets' public way
            entrants[f"{peer}, {setting}"] = work / peer, settings[setting]
    return race(name, len(tensors["latents"]), entrants, options)


def realistic(work: Path, _: str, options: argparse.Namespace) -> dict[str, str]:
    random, rows, photos, cache = np.random.default_rng(0), 4000, work / "photos", work / "prebake"
    photos.mkdir()
    for row in range(rows):
        shape = [(64, 64), (72, 56), (56, 72), (80, 48), (48, 80)][row % 5]
        Image.fromarray(random.integers(0, 256, (*shape, 3), np.uint8)).save(photos / f"{row}.bmp")
        (photos / f"{row}.txt").write_text("\n".join(f"{row} {k}".ljust(random.integers(10, 78), ".") for k in "abc"))

    def latents(image: torch.Tensor) -> dict[str, torch.Tensor]:
        return {name: torch.rand(len(image), 4, *image.shape[2:]).half() for name in ("latents", "std")}

    text = encoders.Function("text", lambda texts: [torch.randn(len(each), 768).half() for each in texts], "caption")
    prebake.build(
        photos, cache, encoders=[encoders.Function("latents", latents), text], size=prebake.Buckets(64), flip=True
    )
    loader = partial(ours, cache, 32, device=options.device, caption_dropout=0.1)
    entrants = {
        "prebake": (cache, loader),
        "prebake, `pread`": (cache, partial(loader, read="pread")),
        "prebake, `preload`": (cache, partial(loader, preload=True)),
        "prebake, `SamplePosterior`": (cache, partial(loader, transforms=[transforms.SamplePosterior("latents")])),
    }
    if "tensordict" in options.peers:
        entrants[RIVAL] = work / "padded", rivals.padded_buckets(rows, 32, work / "padded")
    return race("R", rows, entrants, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="SLR")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--device")
    parser.add_argument("--peers", nargs="*", choices=list(rivals.WRITERS), default=list(rivals.WRITERS))
    parser.add_argument("--no-peers", dest="peers", action="store_const", const=[])
    parser.add_argument("--short", action="store_true", help="only prebake's defaults and tensordict on two threads")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The given (NumPy array|buffer) is not writable")
    ratios: dict[str, str] = {}
    for name in options.only:
        with scratch() as work:
            ratios |= (realistic if name == "R" else plain)(work, name, options)
    if ratios:
        print("\n| prebake, against tensordict's later epochs on two threads | Measured | Target |\n|---|---|---|")
        for name, target in TARGETS.items():
            if name in ratios:
                print(f"| {name} | {ratios[name]} | {target} |")
