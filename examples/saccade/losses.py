"""Reconstruction, and LeJEPA's two terms."""

import torch
from torch import Tensor

from .layers import EPS, to_patches
from .model import SaccadeModel
from .views import Views


def reconstruction(model: SaccadeModel, tokens: list[Tensor], views: Views) -> tuple[Tensor, Tensor]:
    """The mean squared error over the scored patches of every level: of the batch, and of each row."""
    targets = torch.cat([to_patches(level, model.config.patch) for level in views.targets], 1)
    scored = torch.cat(views.scored, 1)
    errors = ((model.recon_head(torch.cat(tokens, 1)) - targets).square().sum(-1) * scored).sum(1)
    counts = scored.sum(1) * targets.shape[-1]
    return errors.sum() / (counts.sum() + EPS), errors / (counts + EPS)


def psnr(error: Tensor) -> Tensor:
    """For pixels whose range is 1."""
    return -10 * (error + EPS).log10()


def invariance(embeddings: Tensor) -> Tensor:
    """How far the levels of (levels, B, d) disagree."""
    return (embeddings - embeddings.mean(0)).square().mean()


def sigreg(embeddings: Tensor, directions: int = 256) -> Tensor:
    """How far (levels, B, d) is from a standard normal, by its characteristic function along random directions."""
    axes = torch.randn(embeddings.shape[-1], directions).to(embeddings)
    knots = torch.linspace(0, 3, 17).to(embeddings)
    phases, normal = (embeddings @ (axes / axes.norm(dim=0)))[..., None] * knots, (-knots.square() / 2).exp()
    gaps = (phases.cos().mean(1) - normal).square() + phases.sin().mean(1).square()
    return 2 * embeddings.shape[1] * torch.trapezoid(gaps * normal, knots).mean()
