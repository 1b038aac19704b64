"""The GDPO policy term: rollouts of one picture are compared, and the better fixations are made more likely."""

import math

import torch
from torch import Tensor

from .config import Config
from .layers import EPS


def log_density(action: Tensor, mean: Tensor, log_noise: Tensor) -> Tensor:
    # An action that still held its mean's gradient would cancel it.
    standard = (action.detach() - mean) / log_noise.exp()
    return (-standard.square() / 2 - log_noise - math.log(math.tau) / 2).sum(-1)


def entropy(log_noise: Tensor) -> Tensor:
    return (log_noise + math.log(math.tau * math.e) / 2).sum()


@torch.no_grad()
def advantage(information: Tensor, error: Tensor, config: Config) -> Tensor:
    """From each rollout's information reward and final error. A picture's rollouts are neighbours."""
    hard, easy = information.view(-1, config.group), -error.view(-1, config.group)
    if config.gate != "none":
        threshold = hard.quantile(config.gate_at, 1, keepdim=True) if config.gate == "quantile" else config.gate_at
        # Zero would be the best of these negative rewards, so a gated rollout gets its group's worst.
        easy = torch.where(hard >= threshold, easy, easy.amin(1, keepdim=True))
    return _standardised((_standardised(hard) + _standardised(easy)).flatten())


def _standardised(values: Tensor) -> Tensor:
    variance, mean = torch.var_mean(values, -1, correction=0, keepdim=True)
    return ((values - mean) / (variance + EPS).sqrt()).nan_to_num(0.0)


def surrogate(log_prob: Tensor, old_log_prob: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The loss, and the share of rollouts whose ratio lay outside the clip."""
    if not clip:
        return -(log_prob * advantages).mean(), log_prob.new_zeros(())
    ratio = (log_prob - old_log_prob).clamp(-20, 20).exp()
    clipped = ratio.clamp(1 - clip, 1 + clip)
    return -torch.minimum(ratio * advantages, clipped * advantages).mean(), (clipped != ratio).float().mean()
