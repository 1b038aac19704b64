"""Train a denoiser from a cache, or go on with the run in OUT: python -m examples.latent_diffusion.train CACHE OUT"""

import argparse
import os
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

import prebake
from prebake import transforms

from .model import Batch, Denoiser, add_noise, has_only_pixels, with_latents


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("cache", help="with text and latents or pixels, and perhaps masks, features and a val split")
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=1000, help="in all, with those already done")
    parser.add_argument("--every", type=int, default=100, help="steps between validations and checkpoints")
    parser.add_argument("--batch-size", type=int, default=8, help="for each process")
    parser.add_argument("--rate", type=float, default=5e-4, help="of learning")
    parser.add_argument("--width", type=int, default=32, help="of the UNet, a multiple of 8")
    parser.add_argument("--caption-dropout", type=float, default=0.1, help="the share of captions")
    parser.add_argument("--low-pass", type=float, default=1.0, help="the weight of the masked low-pass loss")
    parser.add_argument("--align", type=float, default=0.0, help="the weight of the loss on cached features")
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the order and the noise")
    args = parser.parse_args(argv)
    if args.every < 1 or args.width < 8 or args.width % 8 or args.out.is_file():
        parser.error("--every must be 1 or more, --width a multiple of 8, and OUT a folder")
    return args


def make_loader(cache: prebake.Cache, args: argparse.Namespace, **options: Any) -> prebake.Loader:
    optional = [name for name in ("latents_std", "mask", "text_mask") if name in cache.columns]
    columns = ["pixels" if has_only_pixels(cache.columns) else "latents", "text", *optional]
    if args.align:
        columns.append("features")
    steps = [transforms.SamplePosterior()] if "latents_std" in optional else []
    return prebake.Loader(
        cache, args.batch_size, seed=args.seed, columns=columns, transforms=[with_latents, *steps, add_noise], **options
    )


def total_loss(model: torch.nn.Module, batch: Batch, args: argparse.Namespace) -> torch.Tensor:
    weights = {"flow": 1.0, "low_pass": args.low_pass, "align": args.align}
    rows = torch.stack([weights[name] * loss for name, loss in model(batch).items()]).sum(0)
    total: torch.Tensor = (rows * batch["weight"]).sum()
    return total


@torch.no_grad()
def validate(model: torch.nn.Module, loader: prebake.Loader, accelerator: Accelerator) -> float:
    """The flow loss, under the same noise each time."""
    loader.set_epoch(0)
    model.eval()
    sums = [torch.stack([(model(batch)["flow"] * batch["valid"]).sum(), batch["valid"].sum()]) for batch in loader]
    model.train()
    loss, rows = accelerator.reduce(torch.stack(sums).sum(0), "sum")
    return float(loss / rows)


def main(argv: list[str] | None = None) -> list[float]:
    """Returns the validation losses."""
    args, launched = parse(argv), "ACCELERATE_MIXED_PRECISION" in os.environ
    accelerator, path = Accelerator(cpu=not launched), args.out / "checkpoint.pt"
    saved = torch.load(path, "cpu", weights_only=True) if path.exists() else None
    if saved and "shape" not in saved:
        raise prebake.InputError(f"{path} is another trainer's. Give another OUT.")
    # A resumed run keeps its rows, even if the cache has been rebuilt since.
    cache = prebake.open(args.cache, snapshot=saved["loader"]["snapshot"] if saved else None)
    every_row = prebake.open(args.cache, None, cache.snapshot)
    held_out = (
        prebake.open(args.cache, "val", cache.snapshot)
        if "val" in every_row.table["split"].unique().to_pylist()
        else None
    )
    options = {"caption_dropout": args.caption_dropout, "device": accelerator.device}
    try:
        loader = make_loader(cache, args, **options)
    except prebake.InputError:  # imported text has no empty caption to drop to
        loader = make_loader(cache, args, unconditional="zeros", **options)
    checker = make_loader(held_out or cache.select(slice(64)), args, device=accelerator.device, shuffle=False)

    torch.manual_seed(args.seed)
    row = with_latents(cache[0])
    if row["latents"].ndim != 3:
        raise prebake.InputError("This example trains on pictures, and the cache has clips or views.")
    network = Denoiser(
        len(row["latents"]), row["text"].shape[-1], args.width, row["features"].shape[-1] if args.align else 0
    )
    model, optimizer = accelerator.prepare(network, torch.optim.AdamW(network.parameters(), args.rate))
    parts = {"model": network, "optimizer": optimizer, "loader": loader}
    shape = {"width": args.width, "align": bool(args.align)}
    if saved:
        if saved["shape"] != shape:
            raise prebake.InputError(f"{path} is of a model with {saved['shape']}, not {shape}. Give another OUT.")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        optimizer.param_groups[0]["lr"] = args.rate

    done, history = saved["step"] if saved else 0, [validate(model, checker, accelerator)]
    label = "validation loss" if held_out else "loss on the first training rows"
    accelerator.print(f"step {done}: {label} {history[-1]:.4f}")
    for step, batch in enumerate(islice(loader.forever(), max(args.steps - done, 0)), done + 1):
        optimizer.zero_grad()
        accelerator.backward(total_loss(model, batch, args))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % args.every == 0 or step == args.steps:
            history.append(validate(model, checker, accelerator))
            accelerator.print(f"step {step}: {label} {history[-1]:.4f}")
            if accelerator.is_main_process:
                args.out.mkdir(parents=True, exist_ok=True)
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"step": step, "shape": shape, **states}, f"{path}.new")
                os.replace(f"{path}.new", path)
    del model  # if it outlives its process group, torch can deadlock in freeing it
    accelerator.free_memory()
    accelerator.end_training()
    return history


if __name__ == "__main__":
    try:
        main()
    except prebake.PrebakeError as error:
        raise SystemExit(f"error: {error}") from None
