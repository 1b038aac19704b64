"""The Dragon Hatchling backbone: one block with sparse, positive activations, applied again and again."""

import torch
from torch import Tensor, nn

from .config import Config
from .layers import EPS


def small(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


class Backbone(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, heads = config.width, config.heads
        units = max(config.latent_multiplier * width // heads, 1)
        self.config = config
        self.wx, self.wy, self.wo = small(heads, width, units), small(heads, width, units), small(heads * units, width)
        self.class_token = small(width)
        self.eye_embedding = small(config.eyes, 1, width) if config.eyes > 1 else None
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, eyes, T, D) to the same. Eyes do not attend to each other: they meet in the memory."""
        x: Tensor = self.norm(torch.cat([self.class_token.expand_as(tokens[:, :, :1]), tokens], 2))
        if self.eye_embedding is not None:
            x = x + self.eye_embedding
        heads, places = torch.arange(self.config.heads).to(x), torch.arange(x.shape[2]).to(x)
        bias = torch.exp2(-heads / len(heads))[:, None, None] * (places - places[:, None])
        for _ in range(self.config.inner_steps):
            x = self._block(self.norm(x), bias)
        return x[:, :, 1:]

    def _block(self, x: Tensor, bias: Tensor) -> Tensor:
        a = torch.einsum("betd,hdn->behtn", x, self.wx).relu()
        scores = a @ a.mT / a.shape[-1] ** 0.5 + bias
        scores = scores.softmax(-1) if self.config.softmax else scores / (scores.abs().sum(-1, keepdim=True) + EPS)
        b = torch.einsum("behtd,hdn->behtn", self.norm(scores @ x[:, :, None]), self.wy).relu()
        result: Tensor = self.norm(x + self.norm(self.dropout(a * b).transpose(2, 3).flatten(3) @ self.wo))
        return result
