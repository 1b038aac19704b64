"""Making text encoders fit a small card."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from prebake._devices import resolve_devices
from prebake.encoders.base import CPU, Environment
from prebake.encoders.models.loading import Description, Model
from prebake.encoders.models.offloading import StandIn, free_memory
from prebake.encoders.models.precision import Placement, choose_placement
from prebake.encoders.models.quantising import BITS, quantise, quantised_bytes
from prebake.encoders.models.unused import Unused
from prebake.encoders.models.weights import Weight, borrowed, weights_of
from prebake.errors import InputError, one_of

_ACTIVATION_BYTES = 2 << 30  # left free beside a large model. A batch that needs more is halved.
_log = logging.getLogger("prebake")


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """The user's options for the text encoders."""

    offload: bool | None = None  # None offloads what does not fit
    quantize: str | None = None
    device: str | torch.device | None = None  # None for the build's

    def __post_init__(self) -> None:
        if not isinstance(self.offload, bool | None):
            raise InputError(f"offload must be True, False or None (where needed), not {self.offload!r}.")
        if self.quantize is not None:
            one_of("quantize", self.quantize, BITS)
        if self.device is not None and not _is_one_device(self.device):
            raise InputError(f"The text encoder's device must be one such as 'cpu' or 'cuda:1', not {self.device!r}.")


def _is_one_device(name: Any) -> bool:
    try:
        return name == "auto" or (isinstance(name, str | torch.device) and bool(torch.device(name)))
    except RuntimeError:
        return False


class TextNetwork(NamedTuple):
    model: Model
    description: Description
    # The deepest of `hidden_states` that is read, as an index of it. None where the model's own output is read.
    deepest: int | None = None
    part: Callable[[Any], Any] | None = None  # picks what will be called, where that is not the whole model
    sees: bool = False  # whether its vision tower is used


class _Loaded(NamedTuple):
    module: torch.nn.Module
    unused: Unused


class Fitted:
    """How one encoder's networks will run. Once they have had to be offloaded, they stay so."""

    def __init__(self, name: str, networks: Mapping[str, TextNetwork], placement: Placement, fitting: Fitting) -> None:
        self.networks = networks
        self.placement = placement
        self._name = name
        self._fitting = fitting
        self._offloaded = bool(fitting.offload)
        self._came_quantised = any(network.description["quantised"] for network in networks.values())
        # While it is open:
        self._models: dict[str, Any] = {}
        self._loaded: list[_Loaded] = []
        self._placed = ExitStack()

    @property
    def settings(self) -> dict[str, Any]:
        """What this adds to the fingerprint."""
        return {"quantize": self._fitting.quantize} if self._fitting.quantize else {}

    @property
    def has_own_device(self) -> bool:
        return self._fitting.device is not None

    @property
    def may_offload(self) -> bool:
        return self._fitting.offload is None and not self._offloaded and not self._came_quantised

    @contextmanager
    def open(self) -> Iterator[dict[str, Any]]:
        """The networks, ready to be called with inputs on the placement's device."""
        if self._models:  # a spot check, inside another
            yield self._models
            return
        try:
            for name, network in self.networks.items():
                model = self._models[name] = network.model.take(self.placement.dtype)
                module = network.part(model) if network.part else model
                self._loaded.append(_Loaded(module, Unused(module, network.deepest, network.sees)))
            if self.may_offload and (shortage := self._shortage()):
                self.offload(shortage)
            else:
                self._place()
            yield self._models
        finally:
            self._placed.close()
            self._models, self._loaded = {}, []

    def offload(self, reason: str) -> None:
        """From now on, whether it is open or not."""
        _log.warning("%s %s, so it is offloaded. That is slower, and changes no value.", self._name, reason)
        self._offloaded = True
        self._placed.close()
        self._place()

    def remedies(self) -> list[str]:
        """The options that would make it need less of its device's memory."""
        options = []
        if not self._came_quantised:
            if not self._offloaded:
                options.append("--offload")
                if self._fitting.quantize != "nf4":
                    options.append("--quantize nf4" if self._fitting.quantize else "--quantize int8")
            if self.placement.precision == "fp32":
                options.append("--text-precision bf16")
        if self.placement.device != CPU:
            options.append("--text-device cpu")
        return options

    def _shortage(self) -> str | None:
        device = self.placement.device
        needed = sum(
            self._further_bytes(unused, weight)
            for module, unused in self._loaded
            for weight in weights_of(module, self.placement.dtype)
        )
        needed += min(needed, _ACTIVATION_BYTES)
        if needed <= (free := free_memory(device)):
            return None
        return f"needs about {needed / 1e9:.1f} GB and {device} has {free / 1e9:.1f} GB free"

    def _further_bytes(self, unused: Unused, weight: Weight) -> int:
        """That this takes of the device's memory, unless it is offloaded."""
        parameter = weight.parameter
        if method := self._method(unused, weight):
            return quantised_bytes(parameter, method)
        is_there = (parameter.device, parameter.dtype) == (self.placement.device, weight.dtype)
        return 0 if is_there or self._stays(unused, weight) else parameter.numel() * weight.dtype.itemsize

    def _place(self) -> None:
        for module, unused in self._loaded:
            stand_in = partial(self._stand_in, unused)
            self._placed.enter_context(borrowed(module, self.placement.device, self.placement.dtype, stand_in=stand_in))
            self._placed.enter_context(unused.skipped())

    def _stand_in(self, unused: Unused, weight: Weight) -> StandIn | None:
        """None for a weight that is simply put on the device, as biases and norms always are."""
        parameter, device = weight.parameter, self.placement.device
        if method := self._method(unused, weight):
            codes = quantise(parameter, method, device, home=CPU if self._offloaded else device)
            return StandIn.of(parameter, codes, device, weight.dtype)
        if self._stays(unused, weight):
            return StandIn.of(parameter, parameter.detach(), device, weight.dtype)
        return None

    def _method(self, unused: Unused, weight: Weight) -> str | None:
        """Of quantising, which is for the matrices that multiply."""
        if weight.name.startswith(unused.prefixes) or isinstance(weight.layer, torch.nn.Embedding):
            return None
        return self._fitting.quantize if weight.parameter.ndim > 1 else None

    def _stays(self, unused: Unused, weight: Weight) -> bool:
        """Whether an unquantised weight is left where it lies. Embeddings are, beside quantised layers."""
        if weight.name.startswith(unused.prefixes):
            return True
        return weight.parameter.ndim > 1 and (self._offloaded or self._fitting.quantize is not None)


def fit(
    name: str, networks: Mapping[str, TextNetwork], precision: str, fitting: Fitting, environment: Environment
) -> Fitted:
    for network in networks.values():
        network.model.check_depth(network.description, network.deepest)
    descriptions = {network.model: network.description for network in networks.values()}
    for model, description in descriptions.items():
        if description["quantised"] and (fitting.quantize or fitting.offload):
            option = "quantize" if fitting.quantize else "offload"
            raise InputError(
                f"{name}: {model.label} is quantised already, so it takes no {option}. "
                f"Leave {option} out, or give the unquantised model and quantize."
            )
    if fitting.device is not None:
        (device,) = resolve_devices(fitting.device)
        environment = replace(environment, device=device, native_bf16=None)
    placement = choose_placement(precision, name, descriptions, environment)
    if fitting.device is not None and placement.device != environment.device:
        raise InputError(
            f"{name}: its model is quantised and lies on {placement.device}, from where it is never moved. "
            f"Load it on {environment.device}, or give its name or folder."
        )
    return Fitted(name, networks, placement, fitting)
