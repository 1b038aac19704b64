"""The model's settings. The defaults train on a CPU in minutes."""

from dataclasses import dataclass
from typing import Literal

_COUNTS = (
    "patch",
    "levels",
    "subsamples",
    "eyes",
    "width",
    "memory_width",
    "heads",
    "inner_steps",
    "trajectory_tokens",
    "repeats",
    "repeat_chunk",
    "policy_updates",
)


@dataclass(frozen=True)
class Config:
    # The eye
    patch: int = 8
    levels: int = 4
    laplacian: bool = True
    mode: Literal["warped", "patched"] = "warped"
    subsamples: int = 1
    radius_scale: float = 1.5
    eyes: int = 1
    cross_view: bool = False
    mask_ratio: float = 0.75

    # The network
    width: int = 64
    memory_width: int = 64
    heads: int = 4
    latent_multiplier: int = 4
    inner_steps: int = 1
    softmax: bool = False
    dropout: float = 0.0
    trajectory_tokens: int = 1
    blend: float = 0.7
    embedding: Literal["conv", "linear"] = "linear"
    location: Literal["polar", "learned"] = "polar"
    recon_hidden: int = 256
    projection_hidden: int = 128
    projection_width: int = 32

    # Rollouts
    min_steps: int = 8
    max_steps: int = 12
    backprop_steps: int = 0  # 0: all
    truncate: int = 0  # take the losses and detach the state this often. 0: at the end
    repeats: int = 1
    repeat_chunk: int = 1

    # Losses
    recon_weight: float = 1.0
    lejepa: bool = False
    sigreg_share: float = 0.02

    # The policy term (GDPO)
    group: int = 0  # rollouts of each picture. 0: no policy term
    policy_weight: float = 0.01
    policy_updates: int = 2  # on each batch. The clip acts from the second
    clip: float = 0.2
    noise: float = 0.05
    detach_action: bool = False
    information_stride: int = 1  # 0: no information reward
    null_noise: float = 0.0
    gate: Literal["quantile", "fixed", "none"] = "quantile"
    gate_at: float = 0.5

    def __post_init__(self) -> None:
        rules = {f"{name} must be at least 1": getattr(self, name) >= 1 for name in _COUNTS}
        rules |= {
            "min_steps must be from 1 to max_steps": 1 <= self.min_steps <= self.max_steps,
            "backprop_steps and truncate cannot be negative": min(self.backprop_steps, self.truncate) >= 0,
            "set backprop_steps or truncate, not both": not (self.backprop_steps and self.truncate),
            "group must be 0, or 2 or more: a lone rollout has no advantage": self.group == 0 or self.group >= 2,
            "dropout must be from 0 to 1, and mask_ratio above 0": 0 <= self.dropout < 1 and self.mask_ratio > 0,
            "a quantile's gate_at must be from 0 to 1": self.gate != "quantile" or 0 <= self.gate_at <= 1,
            "noise must be above 0": self.noise > 0,
            "cross_view needs 2 or more eyes": self.eyes > 1 or not self.cross_view,
            "the polar embedding needs a width of 24 or more": self.width >= 24 or self.location != "polar",
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError("; ".join(broken))
