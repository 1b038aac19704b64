"""`prebake verify` against just reading the same files, cold and warm. Linux only."""

from functools import partial
from pathlib import Path

import torch
from harness import evict, ratio, scratch, timed

import prebake
from prebake.maintenance.repair import verify


def read_all(cache: Path) -> None:
    buffer = bytearray(4 << 20)
    for path in cache.glob("shards/*/*"):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


if __name__ == "__main__":
    with scratch() as work:
        values = torch.randint(1 << 30, (60_000, 4096))
        prebake.build(prebake.sources.Tensors({"x": values}), work)
        rivals = {"verify": partial(verify, work), "read": partial(read_all, work)}
        seconds: dict[tuple[str, str], list[float]] = {}
        for _ in range(5):
            for name, act in rivals.items():
                evict(work)
                for state in ("cold", "warm"):
                    seconds.setdefault((name, state), []).append(timed(act))
        for state in ("cold", "warm"):
            speed = values.nbytes / sorted(seconds["verify", state])[2] / 1e9
            print(f"{state}: {speed:.1f} GB/s, {ratio(seconds['verify', state], seconds['read', state])} x reading")
