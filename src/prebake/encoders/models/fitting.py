"""Making text encoders fit a small card."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from prebake.encoders.base import Environment
from prebake.encoders.models.loading import Description, Model
from prebake.encoders.models.precision import Placement, choose_placement
from prebake.encoders.models.weights import borrowed


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """The user's options for the text encoders."""

    offload: bool | None = None  # None offloads what does not fit
    quantize: str | None = None
    device: str | torch.device | None = None  # None for the build's


class TextNetwork(NamedTuple):
    model: Model
    description: Description
    # The deepest of `hidden_states` that is read, as an index of it. None where the model's own output is read.
    deepest: int | None = None


@dataclass(frozen=True)
class Fitted:
    """How one encoder's networks will run."""

    networks: Mapping[str, TextNetwork]
    placement: Placement

    @property
    def settings(self) -> dict[str, Any]:
        """What this adds to the fingerprint."""
        return {}

    @contextmanager
    def open(self) -> Iterator[dict[str, Any]]:
        """The networks, ready to be called with inputs on the placement's device."""
        loaded = {name: network.model.take() for name, network in self.networks.items()}
        with ExitStack() as stack:
            for network in loaded.values():
                stack.enter_context(borrowed(network, self.placement.device, self.placement.dtype))
            yield loaded


def fit(
    name: str, networks: Mapping[str, TextNetwork], precision: str, fitting: Fitting, environment: Environment
) -> Fitted:
    descriptions = {network.model: network.description for network in networks.values()}
    return Fitted(networks, choose_placement(precision, name, descriptions, environment))
