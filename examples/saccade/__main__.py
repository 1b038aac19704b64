"""Train the saccade model on a folder of photographs: python -m examples.saccade PHOTOS OUT"""

import argparse
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, get_args

import torch

import prebake

from .config import Config
from .model import SaccadeModel
from .picture import save_picture
from .train import evaluate, train


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.saccade", description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path, help="for the cache, the weights and the picture")
    run = {"iterations": 2000, "batch-size": 16, "size": 64, "rate": 1e-3, "val": 0.2, "seed": 0, "device": "cpu"}
    for name, default in run.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    for each in fields(Config):
        kind: dict[str, Any] = {"type": type(each.default), "choices": get_args(each.type) or None}
        kind = {"action": argparse.BooleanOptionalAction} if each.type is bool else kind
        parser.add_argument(
            f"--{each.name.replace('_', '-')}", default=each.default, help="default: %(default)s", **kind
        )
    return parser


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = arguments()
    args = parser.parse_args(argv)
    cache, pixels = args.out / "cache", [prebake.encoders.Pixels()]
    args.val = args.val if args.val < 1 else round(args.val)
    try:
        config = Config(**{each.name: getattr(args, each.name) for each in fields(Config)})
        prebake.build(args.photos, cache, encoders=pixels, size=2 * args.size, flip=True, val=args.val, seed=args.seed)
        held_out = prebake.Loader(prebake.open(cache, "val"), args.batch_size, shuffle=False, device=args.device)
        loader = prebake.Loader(prebake.open(cache), args.batch_size, seed=args.seed, device=args.device)
    except (ValueError, prebake.PrebakeError) as error:
        parser.error(str(error))
    device = next(iter(held_out))["pixels"].device  # to a Loader, "cuda" is the rank's own GPU
    held_out.set_epoch(0)
    torch.manual_seed(args.seed)
    model, began = SaccadeModel(config).to(device), time.monotonic()
    for at, figures in enumerate(train(model, loader, args.iterations, args.size, args.rate), 1):
        if at % max(args.iterations // 10, 1) == 0:
            print(f"{at} ({time.monotonic() - began:.0f} s)", *(f"{k} {v:.4g}" for k, v in figures.items()), sep="  ")
    scores, shown = evaluate(model, held_out, args.size)
    print("Held-out PSNR:", ", ".join(f"{name} {value:.2f} dB" for name, value in scores.items()))
    torch.save({"config": asdict(config), "weights": model.state_dict()}, args.out / "model.pt")
    save_picture(shown, args.out / "saccades.png")
    print(f"Wrote {args.out / 'model.pt'} and {args.out / 'saccades.png'}")
    return scores


if __name__ == "__main__":
    main()
