"""Train a flow and report bits per dimension: python -m examples.cifar.train ROOT"""

import argparse
import os
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator

import prebake
from prebake import transforms

from .flow import Flow


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("root", type=Path, help="a folder with CIFAR, or a cache with pixels and a val or test split")
    parser.add_argument("--download", action="store_true", help="fetch CIFAR-10 into ROOT if it is not there")
    parser.add_argument("--steps", type=int, default=1000, help="of training")
    parser.add_argument("--every", type=int, default=200, help="steps between evaluations")
    parser.add_argument("--batch-size", type=int, default=32, help="for each process")
    parser.add_argument("--rate", type=float, default=2e-3, help="of learning, at the start")
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the order and the noise")
    args = parser.parse_args(argv)
    if args.every < 1 or args.steps < 1 or args.root.is_file():
        parser.error("--every and --steps must be 1 or more, and ROOT a folder")
    return args


@torch.no_grad()
def evaluate(model: torch.nn.Module, loader: prebake.Loader, accelerator: Accelerator) -> float:
    loader.set_epoch(0)
    sums = [torch.stack([(model(batch["pixels"]) * batch["valid"]).sum(), batch["valid"].sum()]) for batch in loader]
    bits, rows = accelerator.reduce(torch.stack(sums).sum(0), "sum")
    return float(bits / rows)


def main(argv: list[str] | None = None) -> list[float]:
    """Returns the held-out bits per dimension at each evaluation."""
    args = parse(argv)
    accelerator, cache = Accelerator(cpu="ACCELERATE_MIXED_PRECISION" not in os.environ), args.root
    if not (cache / "prebake.json").exists():
        cache = args.root / "prebake-cifar"
        prebake.build(prebake.sources.Cifar(args.root, download=args.download), cache, device="cpu")
    split = "test" if "test" in prebake.open(cache, None).table["split"].to_pylist() else "val"
    if any(side % 2 for side in prebake.open(cache)[0].get("pixels", torch.empty(0)).shape[1:]):
        raise prebake.InputError(f"{cache} has pictures of odd sides. Build it with an even --size.")
    shared = {"columns": ["pixels"], "device": accelerator.device, "seed": args.seed}
    noise = transforms.Dequantize()
    loader = prebake.Loader(prebake.open(cache), args.batch_size, transforms=[transforms.RandomFlip(), noise], **shared)
    held_out = prebake.Loader(prebake.open(cache, split), 256, shuffle=False, transforms=[noise], **shared)

    torch.manual_seed(args.seed)
    flow, history = Flow(), []
    model, optimizer = accelerator.prepare(flow, torch.optim.Adam(flow.parameters(), args.rate))
    for step, batch in enumerate(islice(loader.forever(), args.steps), 1):
        optimizer.param_groups[0]["lr"] = args.rate * (1 - (step - 1) / args.steps)
        optimizer.zero_grad()
        accelerator.backward((model(batch["pixels"]) * batch["weight"]).sum())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % args.every == 0 or step == args.steps:
            history.append(evaluate(model, held_out, accelerator))
            accelerator.print(f"step {step}: {history[-1]:.3f} bits per dimension on the {split} split")
    del model  # if it outlives its process group, torch can deadlock in freeing it
    accelerator.free_memory()
    accelerator.end_training()
    return history


if __name__ == "__main__":
    try:
        main()
    except prebake.PrebakeError as error:
        raise SystemExit(f"error: {error}") from None
