"""The parts of a text encoder that encoding never needs: its language head, its vision tower and its last layers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_HEAD = "lm_head"
# Text does not reach these. They are only left where they lie, so one that is called after all still works.
_FOR_PICTURES = ("visual", "vision_tower", "vision_model", "multi_modal_projector")


class Unused:
    """Of `network`, when nothing past `hidden_states[deepest]` is read. None keeps every layer."""

    def __init__(self, network: Any, deepest: int | None, sees: bool = False) -> None:
        """One that `sees` is given pictures, and so uses its towers."""
        modules = dict(network.named_modules())
        towers = tuple(f"{name}." for name in modules if name.rpartition(".")[2] in _FOR_PICTURES)
        self._skipped: list[torch.nn.Module] = []
        if deepest is not None:
            layers = _layers(network, [module for name, module in modules.items() if not name.startswith(towers)])
            # The first state is the embeddings', so state n takes n layers.
            needed = max(1, deepest if deepest >= 0 else len(layers) + 1 + deepest)
            if needed < len(layers):
                self._last_needed, self._skipped = layers[needed - 1], layers[needed:]
        self._head = modules.get(_HEAD)
        idle = [f"{name}." for name, module in modules.items() if module is self._head or module in self._skipped]
        self.prefixes = tuple(idle) if sees else (*towers, *idle)  # of their weights' names

    @contextmanager
    def skipped(self) -> Iterator[None]:
        """The layers keep their places, so `hidden_states` keeps its length, and the final norm stays with the last.

        Their states are NaN, so that reading one by mistake cannot go unnoticed.
        """
        outputs: list[Any] = []  # in the form that this model's layers return

        def note_output(layer: torch.nn.Module, inputs: Any, output: Any) -> None:
            outputs[:] = [_voided(output)]

        with ExitStack() as stack:
            if self._head is not None:
                stack.enter_context(_forward_replaced(self._head, lambda states: states[..., :0]))
            if self._skipped:
                stack.enter_context(self._last_needed.register_forward_hook(note_output))
            for layer in self._skipped:
                stack.enter_context(_forward_replaced(layer, lambda *inputs, **options: outputs[0]))
            yield


def _layers(network: Any, modules: list[torch.nn.Module]) -> list[torch.nn.Module]:
    """The outermost list that is as long as the config says. Empty if there is none."""
    count = getattr(network.config.get_text_config(), "num_hidden_layers", None)
    lists = (module for module in modules if isinstance(module, torch.nn.ModuleList))
    return next((list(layers) for layers in lists if len(layers) == count), [])


def _voided(output: Any) -> Any:
    if isinstance(output, tuple):
        return (_voided(output[0]), *output[1:])
    return torch.full_like(output, torch.nan)


@contextmanager
def _forward_replaced(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    patched = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if patched is not None:
            module.forward = patched
