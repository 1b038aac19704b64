"""Training from a cache's pixels, and the comparison with mean colours on held-out photographs."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import prebake

from .losses import psnr
from .model import SaccadeModel
from .objective import Artifacts, Experience, accumulate, losses
from .rollout import same_draws
from .views import cropped, random_boxes


def prepared(pixels: Tensor, size: int, augment: bool = False) -> Tensor:
    images = pixels / 255 - 0.5
    if augment:  # A few dozen photographs are soon learnt by heart.
        boxes = random_boxes(len(images), smallest=0.4).to(images)
        images = cropped(images, boxes, (images.shape[-2], images.shape[-1]))[:, torch.randperm(3)]
    return functional.interpolate(images, (size, size), mode="bilinear", antialias=True)


def train(
    model: SaccadeModel, loader: prebake.Loader, iterations: int, size: int, rate: float
) -> Iterator[dict[str, float]]:
    """Yields each iteration's figures."""
    config = model.config
    # At the full rate the eye runs to a corner, where its sigmoid has no gradient, before the memory is of any use.
    eye = list(model.saccade_head.parameters())
    rest = [each for name, each in model.named_parameters() if not name.startswith("saccade_head")]
    groups: list[dict[str, Any]] = [{"params": rest}, {"params": eye, "lr": rate / 10}]
    optimizer = torch.optim.AdamW(groups, rate, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda at: min((at + 1) / 30, (1 + math.cos(math.pi * at / max(iterations, 1))) / 2)
    )
    for batch in islice(loader.forever(), iterations):
        model.train()
        images = prepared(batch["pixels"], size, augment=True)
        steps, seed = int(torch.randint(config.min_steps, config.max_steps + 1, ())), int(torch.randint(1 << 62, ()))
        history: dict[int, Experience] = {}
        for _ in range(config.policy_updates if config.group else 1):
            optimizer.zero_grad()
            figures = accumulate(model, images, steps, seed, history)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        schedule.step()
        yield figures


@torch.no_grad()
def evaluate(model: SaccadeModel, loader: prebake.Loader, size: int) -> tuple[dict[str, float], Artifacts]:
    """PSNR at full size, of the model and of painting each photograph, or all of them, in the true mean colour."""
    model.eval()
    shown = []
    with same_draws(model.log_noise.device):
        torch.manual_seed(0)
        for batch in loader:
            *_, last = losses(model, prepared(batch["pixels"], size), model.config.max_steps, artifacts=True)
            assert last.artifacts is not None
            shown.append(last.artifacts)
    targets = torch.cat([each.target for each in shown])
    guesses = {
        "model": torch.cat([each.reconstruction for each in shown]),
        "own mean colour": targets.mean((2, 3), keepdim=True),
        "overall mean colour": targets.mean((0, 2, 3), keepdim=True),
    }
    return {name: float(psnr((guess - targets).square().mean())) for name, guess in guesses.items()}, shown[0]
