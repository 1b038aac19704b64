"""Several steps of the model, with a window for the gradient."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .config import Config
from .losses import reconstruction
from .model import SaccadeModel, State, fixation_bounds
from .policy import log_density
from .views import Views


@dataclass
class Stretch:
    """The steps up to a point at which the losses are taken."""

    state: State
    information: Tensor  # (B,): how much less error the glimpses left than blank ones would have
    actions: list[Tensor] = field(default_factory=list)  # (B, eyes, 3) a step, before clamping
    fixations: list[Tensor] = field(default_factory=list)
    glimpses: list[Tensor] = field(default_factory=list)  # (B, eyes, C, P, P) a step
    log_probs: list[Tensor] = field(default_factory=list)  # (B, eyes) a step, when exploring


def stretches(config: Config, steps: int) -> list[range]:
    length = config.truncate or steps
    return [range(first, min(first + length, steps)) for first in range(0, steps, length)]


def same_draws(device: torch.device) -> AbstractContextManager[None]:
    """What follows the block draws the random numbers that the block drew."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def rollout(
    model: SaccadeModel, views: Views, steps: int, *, explore: bool = False, replay: list[Tensor] | None = None
) -> Iterator[Stretch]:
    """`explore` adds noise to the fixations. `replay` repeats an earlier rollout's actions."""
    config, sampler, state = model.config, model.sampler(views), model.start(views)
    window = max(steps - config.backprop_steps, 0) if config.backprop_steps else 0
    has_reward = explore and replay is None and config.information_stride > 0
    for span in stretches(config, steps):
        found = Stretch(state, state.trajectory.new_zeros(len(state.trajectory)))
        for at in span:
            if at > 0 and at in (window, span.start):
                state = _detached(model, state)
            with torch.no_grad() if at < window else nullcontext():
                action = mean = model.aim(state, views)
                if explore:
                    noise = model.log_noise.detach().exp() * torch.randn_like(mean)
                    action = mean + noise if replay is None else replay[at]
                    found.log_probs.append(log_density(action, mean, model.log_noise))
                fixation = (action.detach() if config.detach_action else action).clamp(*fixation_bounds(action))
                places = fixation.flatten(0, 1) if config.cross_view else fixation
                glimpse = sampler(places[..., :2], places[..., 2:]).view(*fixation.shape[:2], 3, config.patch, -1)
                token = model.embed(glimpse.flatten(2))
                rewarded = has_reward and at % config.information_stride == 0
                if rewarded:
                    found.information += _blind_error(model, state, views, fixation, token)
                found.state = state = model.step(state, views, fixation, token)
                if rewarded:
                    found.information -= _error(model, state, views)
            found.actions.append(action.detach())
            found.fixations.append(fixation.detach())
            found.glimpses.append(glimpse.detach())
        yield found


def _detached(model: SaccadeModel, state: State) -> State:
    # The added zero passes the gradient straight to the starting state, which would otherwise never learn.
    zero = model.trajectory_token - model.trajectory_token.detach()
    return State(state.trajectory.detach() + zero, [level.detach() for level in state.memory])


@torch.no_grad()
def _error(model: SaccadeModel, state: State, views: Views) -> Tensor:
    return reconstruction(model, model.tokens(state, views), views)[1]


@torch.no_grad()
def _blind_error(model: SaccadeModel, state: State, views: Views, fixation: Tensor, like: Tensor) -> Tensor:
    with same_draws(like.device):
        null = model.config.null_noise * torch.randn_like(like)
    with same_draws(like.device):  # so that dropout is not mistaken for information
        return _error(model, model.step(state, views, fixation, null), views)
