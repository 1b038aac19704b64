"""The whole loss of a batch, with its figures, and its gradient over repeats."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import policy
from .layers import from_patches
from .losses import invariance, psnr, reconstruction, sigreg
from .model import SaccadeModel
from .rollout import Stretch, rollout, same_draws, stretches
from .views import make_views


@dataclass(frozen=True)
class Artifacts:
    target: Tensor  # (B, C, H, W), of the first eye
    seen: Tensor
    reconstruction: Tensor
    fixations: Tensor  # (B, steps, eyes, 3)
    glimpses: Tensor  # (B, steps, eyes, C, P, P)


@dataclass(frozen=True)
class Losses:
    total: Tensor
    figures: dict[str, Tensor]
    artifacts: Artifacts | None


@dataclass
class Experience:
    """What the first pass over a batch did. Later updates are measured against it, which lets the clip act."""

    actions: list[Tensor] = field(default_factory=list)
    judged: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # a stretch's log-probability and advantage


def losses(
    model: SaccadeModel,
    images: Tensor,
    steps: int,
    *,
    copies: int = 1,
    experience: Experience | None = None,
    artifacts: bool = False,
) -> Iterator[Losses]:
    """One result for each stretch of a rollout. `images` are (B, 3, H, W), from -0.5 to 0.5."""
    config, experience = model.config, experience or Experience()
    group = config.group if model.training else 0
    views = make_views(images.repeat(copies, 1, 1, 1), config).repeated(max(group, 1))
    replay, done = list(experience.actions) or None, []
    for at, stretch in enumerate(rollout(model, views, steps, explore=group > 0, replay=replay)):
        done.append(stretch)
        tokens = model.tokens(stretch.state, views)
        recon, errors = reconstruction(model, tokens, views)
        total, figures = config.recon_weight * recon, {"recon": recon, "recon_psnr": psnr(recon)}
        if config.lejepa:
            embeddings = model.projection_head(torch.stack([level.mean(1) for level in tokens]))
            # The statistic grows with the rows, and copies of a picture are not new samples.
            figures |= {"inv": invariance(embeddings), "sigreg": sigreg(embeddings) / (copies * max(group, 1))}
            total = total + torch.lerp(figures["inv"], figures["sigreg"], config.sigreg_share)
        if group:
            if replay is None:
                experience.actions += stretch.actions
                advantage = policy.advantage(stretch.information, errors, config)
                experience.judged.append((torch.stack(stretch.log_probs).sum((0, 2)).detach(), advantage))
            figures |= _policy_figures(model, stretch, *experience.judged[at])
            total = total + figures["policy"]
        shown = None
        if artifacts:
            picture = from_patches(model.recon_head(tokens[0]).detach(), config.patch, views.targets[0])
            fixations = torch.stack([each for part in done for each in part.fixations], 1)
            glimpses = torch.stack([each for part in done for each in part.glimpses], 1)
            shown = Artifacts(views.targets[0], views.seen[0][:, 0], picture, fixations, glimpses)
        yield Losses(total, {name: value.detach() for name, value in {"total": total, **figures}.items()}, shown)


def _policy_figures(model: SaccadeModel, stretch: Stretch, old: Tensor, advantage: Tensor) -> dict[str, Tensor]:
    log_probs = torch.stack(stretch.log_probs)
    loss, clipped = policy.surrogate(log_probs.sum((0, 2)), old, advantage, model.config.clip)
    return {
        "policy": model.config.policy_weight * loss,
        "advantage_abs": advantage.abs().mean(),
        "advantage_std": advantage.std(correction=0),
        "log_prob": log_probs.mean(),
        "entropy": policy.entropy(model.log_noise),
        "clamped": (torch.stack(stretch.actions) != torch.stack(stretch.fixations)).float().mean(),
        "clipped": clipped,
    }


def accumulate(
    model: SaccadeModel, images: Tensor, steps: int, seed: int, history: dict[int, Experience]
) -> dict[str, float]:
    """Adds the mean gradient over repeats and stretches, with one chunk's stretch in memory at a time.

    A second call with the same `seed` and `history` repeats the first call's crops, dropout and actions.
    """
    config, means = model.config, dict[str, float]()
    with same_draws(images.device):
        torch.manual_seed(seed)
        for first in range(0, config.repeats, config.repeat_chunk):
            copies = min(config.repeat_chunk, config.repeats - first)
            share = copies / config.repeats / len(stretches(config, steps))
            for result in losses(
                model, images, steps, copies=copies, experience=history.setdefault(first, Experience())
            ):
                torch.autograd.backward(result.total * share)
                means = {name: means.get(name, 0.0) + share * float(value) for name, value in result.figures.items()}
    return means
