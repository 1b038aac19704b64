"""The model's parts, and one step of it: choose a fixation, glimpse, read the memory, think, write."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from prebake import geometry

from .backbone import Backbone, small
from .config import Config
from .layers import EPS, SIGMA_MAX, SIGMA_MIN, PolarEmbedding, convolutional_embedding, head, projection, to_patches
from .views import Views


class State(NamedTuple):
    trajectory: Tensor  # (B, eyes, T, D)
    memory: list[Tensor]  # (B, tokens, Dp) for each level; bands, in a Laplacian model


class SaccadeModel(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, narrow, pixels = config.width, config.memory_width, 3 * config.patch**2
        self.config, self.tables = config, geometry.TensorCache(64)
        linear = config.embedding == "linear"
        self.patch_embed = nn.Linear(pixels, width) if linear else convolutional_embedding(config.patch, width)
        self.backbone = Backbone(config)
        self.trajectory_token = nn.Parameter(torch.zeros(config.trajectory_tokens, width))
        self.eye_token = small(config.eyes, width) if config.eyes > 1 else nn.Parameter(torch.zeros(1, width))
        self.view_embed = nn.Linear(4, width) if config.cross_view else None
        self.input_proj = projection(width, width)
        self.fovea_proj = projection(3, width) if config.location == "learned" else PolarEmbedding(width)
        self.pyramid_in_proj = projection(width, narrow) if narrow != width else nn.Identity()
        self.pyramid_out_proj = projection(narrow, width) if narrow != width else nn.Identity()
        self.pyramid_norm = nn.LayerNorm(narrow) if narrow == width else nn.Identity()
        self.residual_proj = projection(width, narrow)
        self.saccade_head = projection(width, 3)
        self.log_noise = nn.Parameter(torch.full((3,), math.log(config.noise)))
        self.recon_head = head(width, config.recon_hidden, pixels)
        self.projection_head = head(width, config.projection_hidden, config.projection_width, config.dropout)

    def embed(self, patches: Tensor) -> Tensor:
        return torch.unflatten(self.patch_embed(patches.flatten(0, -2)), 0, patches.shape[:-1])

    def start(self, views: Views) -> State:
        """The memory is empty, except across views, where it begins as the mean of what the eyes were given."""
        config, rows = self.config, len(views.targets[0])
        trajectory = self.trajectory_token.expand(rows, config.eyes, -1, -1)
        if not config.cross_view:
            return State(trajectory, [trajectory.new_zeros(rows, h * w, config.memory_width) for h, w in views.grids])
        tokens = [self.embed(to_patches(level.flatten(0, 1), config.patch)) for level in views.seen]
        maps = [self.pyramid_in_proj(each).unflatten(0, (rows, -1)).mean(1) for each in tokens]
        if config.laplacian:
            maps = geometry.laplacian_tokens(maps, views.grids, cache=self.tables)
        return State(trajectory, maps)

    def sampler(self, views: Views) -> geometry.FoveatedSampler:
        config = self.config
        return geometry.FoveatedSampler(
            [level.flatten(0, 1) for level in views.seen],
            config.patch,
            mode=config.mode,
            laplacian=config.laplacian,
            subsamples=config.subsamples,
            radius_scale=config.radius_scale,
            cache=self.tables,
        )

    def _queries(self, state: State, views: Views) -> Tensor:
        identity = self.eye_token if self.view_embed is None else self.eye_token + self.view_embed(views.boxes)
        return state.trajectory + identity[..., None, :]

    def aim(self, state: State, views: Views) -> Tensor:
        """(B, eyes, 3): where each eye wants to look, as x, y and sigma."""
        low, high = fixation_bounds(state.trajectory)
        return torch.lerp(low, high, self.saccade_head(self._queries(state, views).mean(2)).sigmoid())

    def step(self, state: State, views: Views, fixation: Tensor, glimpse_token: Tensor) -> State:
        """All eyes read the old memory, and their writes add."""
        config, mu, sigma = self.config, fixation[..., :2], fixation[..., 2:]
        weights = geometry.token_weights(
            views.grids, mu, sigma, mode=config.mode, radius_scale=config.radius_scale, cache=self.tables
        )
        read = torch.cat(weights, -1) @ torch.cat(self._levels(state, views), 1)
        given = self.input_proj(glimpse_token) + self.pyramid_out_proj(self.pyramid_norm(read))
        thought = self.backbone(self._queries(state, views) + (given + self.fovea_proj(fixation))[:, :, None])
        written = self.residual_proj(thought).mean(2)
        memory = [level + weight.mT @ written for level, weight in zip(state.memory, weights, strict=True)]
        return State(torch.lerp(state.trajectory, thought, config.blend), memory)

    def _levels(self, state: State, views: Views) -> list[Tensor]:
        if not self.config.laplacian:
            return state.memory
        return geometry.recompose_tokens(state.memory, views.grids, cache=self.tables)

    def tokens(self, state: State, views: Views) -> list[Tensor]:
        """(B, tokens, D) for each level: what the heads are given."""
        return [self.pyramid_out_proj(level) for level in self._levels(state, views)]


def fixation_bounds(like: Tensor) -> tuple[Tensor, Tensor]:
    return like.new_tensor([EPS, EPS, SIGMA_MIN]), like.new_tensor([1 - EPS, 1 - EPS, SIGMA_MAX])
