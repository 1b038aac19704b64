"""The spot check: encode inputs whose entries are stored, and see whether rounding explains the difference."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from prebake.builder.difference import Entry, differences
from prebake.builder.results import batch_shape, encode_batch
from prebake.builder.transfers import Uploader, on_device
from prebake.encoders.base import Encode, Prepared
from prebake.errors import EncoderError, PrebakeError, gist, listed

# benchmarks/spot_check.py measures the margins that these leave.
_ALWAYS_ALIKE = 0.01  # storing in bfloat16 alone can cost 0.4%
_MARGIN = 2.0  # over what another rounding was seen to do
_MOST_FOR_A_MODEL = 0.25
_REPEATS = 8  # a function that flips a coin can come out the same several times
_REPEATS_IF_IT_DRAWS = 100  # and the coin may seldom fall
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_PRODUCTS |= {"conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"}


class Case(NamedTuple):
    id: str
    arguments: tuple[Any, ...]
    stored: Entry


class Comparison(NamedTuple):
    """Of the case that differs most."""

    id: str
    difference: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.difference <= self.tolerance

    def __str__(self) -> str:
        if math.isinf(self.difference):
            return f"{self.id} comes out with other shapes, other types or values that are not finite"
        return f"{self.id} comes out {self.difference:.1%} off, where rounding explains up to {self.tolerance:.1%}"


def spot_check(encoder: Prepared, encode: Encode, cases: Sequence[Case], batch_size: int = 1) -> Comparison:
    run = partial(_encoded, encoder, encode, cases)
    with on_device(encoder.device), _random_state_kept():
        fresh = run(batch_size)
        found = differences(encoder, [case.stored for case in cases], fresh)
        worst, tolerance = int(np.argmax(found)), _ALWAYS_ALIKE
        finite = [entry for entry in fresh if entry is not None]
        if found[worst] > tolerance and len(finite) == len(fresh):
            for control in _controls(encoder, run, batch_size, len(cases) if batch_size == 1 else 1):
                tolerance = max(tolerance, _MARGIN * max(differences(encoder, finite, control)))
                if found[worst] <= tolerance:
                    break
    if encoder.models:  # one that is this unsteady has no values that new entries could be said to share
        tolerance = min(tolerance, _MOST_FOR_A_MODEL)
    return Comparison(cases[worst].id, found[worst], tolerance)


def _controls(
    encoder: Prepared, run: Callable[[int], list[Entry | None]], batch_size: int, other_size: int
) -> Iterator[list[Entry | None]]:
    """What the same encoder might have given just as well: in other kernels, in other company, or by chance."""
    # A GPU may multiply float32 as TF32. A function's precision is not in its key, and may have been bfloat16.
    with _OtherRounding(torch.finfo(torch.float16).eps if encoder.models else 2 * torch.finfo(torch.bfloat16).eps):
        rounded = run(batch_size)
    yield rounded
    with suppress(EncoderError):  # not every function takes a batch of one, nor every device a larger one
        yield run(other_size)
    if not encoder.models:
        before = _random_state()
        yield run(batch_size)
        for _ in range(_REPEATS if _random_state() == before else _REPEATS_IF_IT_DRAWS):
            yield run(batch_size)


def _encoded(encoder: Prepared, encode: Encode, cases: Sequence[Case], batch_size: int) -> list[Entry | None]:
    """None for a result that is not finite."""
    alike = defaultdict(list)
    for number, case in enumerate(cases):
        alike[batch_shape(case.arguments)].append(number)
    found: dict[int, Entry | None] = {}
    uploader = Uploader(encoder.device)
    for numbers in alike.values():
        for batch in (numbers[start : start + batch_size] for start in range(0, len(numbers), batch_size)):
            try:
                results = encode_batch(encoder, encode, uploader, [cases[number].arguments for number in batch])
            except PrebakeError:
                raise
            except Exception as error:
                ids = listed([cases[number].id for number in batch], 3)
                raise EncoderError(
                    f"{encoder.name} failed on {ids} ({type(error).__name__}: {gist(error)})."
                ) from error
            found |= {number: entry for number, (entry, _) in zip(batch, results, strict=True)}
    return [found[number] for number in range(len(cases))]


class _OtherRounding(TorchFunctionMode):
    """Shakes the last bit of every product, as another device or batch size does.

    How far that carries differs from model to model, so no one tolerance would do.
    """

    def __init__(self, least_step: float) -> None:
        super().__init__()
        self._least_step = least_step

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") not in _PRODUCTS or not (
            torch.is_tensor(result) and result.is_floating_point()
        ):
            return result
        step = max(torch.finfo(result.dtype).eps, self._least_step)
        noise = torch.rand_like(result, dtype=torch.float32).sub_(0.5).mul_(step)
        return noise.add_(1).mul_(result).to(result.dtype)


def _random_state() -> object:
    return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """A seeded program draws the same numbers after a build, whether or not that had anything to check."""
    ours, numpys = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(ours)
        np.random.set_state(numpys)
