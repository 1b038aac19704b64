"""The spot check: encode inputs whose entries are stored, and see whether rounding explains the difference."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from prebake._devices import is_out_of_memory
from prebake.builder.batcher import Results, encode_batch
from prebake.builder.codec import unpacked_entry
from prebake.builder.decode import Arguments, batch_shape
from prebake.builder.devices import Uploader, on_device, release_memory, torch_tensor
from prebake.builder.memory import advice_for_encoding
from prebake.encoders.base import Encode, PreparedEncoder
from prebake.errors import EncoderError, PrebakeError, gist, listed
from prebake.store.tensor import RawTensor

Entry: TypeAlias = Mapping[str, RawTensor]
# What is measured besides each field's values. No field can have these names.
_LAYOUT, _SHAPE = "(layout)", "(shape)"
# benchmarks/spot_check.py measures the margins that these leave.
_ALWAYS_ALIKE = 0.01  # storing in bfloat16 alone can cost 0.4%
_ALIKE_FOR_A_STD = 0.5  # a trained VAE's is so small that few of its bits mean anything
_RANDOM = 0.05  # between two runs of a model
_MARGIN = 2.0  # over what another rounding was seen to do
_FUNCTION_MARGIN = 4.0  # over what a few other batches or draws were seen to do
_ROUNDINGS = 3  # one draw can be lucky, and a false alarm costs a whole build
_REPEATS = 8  # a function that flips a coin can come out the same several times
_REPEATS_IF_IT_DRAWS = 50  # and the coin may seldom fall
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_PRODUCTS |= {"conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"}


class Case(NamedTuple):
    id: str
    arguments: Arguments  # a batch of one
    stored: Entry


class Comparison(NamedTuple):
    """Of the case and field that are furthest from agreeing."""

    id: str
    difference: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.difference <= self.tolerance

    def __str__(self) -> str:
        if math.isinf(self.difference):
            return f"{self.id} comes out with other shapes, other types or values that are not finite"
        return f"{self.id} comes out {self.difference:.2%} off, where rounding explains up to {self.tolerance:.2%}"


def spot_check(encoder: PreparedEncoder, encode: Encode, cases: Sequence[Case], batch_size: int = 1) -> Comparison:
    run = partial(_encoded, encoder, encode, cases)
    with on_device(encoder.device), _random_state_kept():
        fresh = run(batch_size)
        found = differences([case.stored for case in cases], fresh)
        tolerances = _least_tolerances(encoder, cases[0].stored)
        worst = _worst(cases, found, tolerances)
        finite = [entry for entry in fresh if entry is not None]
        if worst.agrees or len(finite) < len(fresh):
            return worst
        if encoder.models and max(max(errors.values()) for errors in differences(finite, run(batch_size))) > _RANDOM:
            return worst  # chance would excuse any change
        for margin, control in _controls(encoder, run, batch_size, len(cases) if batch_size == 1 else 1):
            for errors in differences(finite, control):
                for name, error in errors.items():
                    tolerances[name] = max(tolerances[name], margin * error)
            if (worst := _worst(cases, found, tolerances)).agrees:
                break
    return worst


def fresh_cases(encoder: PreparedEncoder, encode: Encode, inputs: Sequence[Case]) -> list[Case]:
    """These inputs with what `encoder` makes of them, for another to be checked against."""
    with on_device(encoder.device), _random_state_kept():
        entries = _encoded(encoder, encode, inputs, 1)
    return [case._replace(stored=entry) for case, entry in zip(inputs, entries, strict=True) if entry is not None]


def _least_tolerances(encoder: PreparedEncoder, entry: Entry) -> dict[str, float]:
    tolerances: dict[str, float] = defaultdict(lambda: _ALWAYS_ALIKE)
    tolerances |= {name: 0.0 for name, tensor in entry.items() if is_code(tensor)}
    tolerances |= {name: _ALIKE_FOR_A_STD for name, column in encoder.columns.items() if column.role == "latents_std"}
    return tolerances


def _worst(cases: Sequence[Case], found: Sequence[Mapping[str, float]], tolerances: Mapping[str, float]) -> Comparison:
    comparisons = [
        Comparison(case.id, error, tolerances[name])
        for case, errors in zip(cases, found, strict=True)
        for name, error in errors.items()
    ]
    return max(comparisons, key=lambda one: -math.inf if math.isinf(one.tolerance) else one.difference - one.tolerance)


def _controls(
    encoder: PreparedEncoder, run: Callable[[int], list[Entry | None]], batch_size: int, other_size: int
) -> Iterator[tuple[float, list[Entry | None]]]:
    """What the same encoder might have given just as well, each with its margin."""
    # A GPU may multiply float32 as TF32. A function's precision is not in its key, and may have been bfloat16.
    step = torch.finfo(torch.float16).eps if encoder.models else 2 * torch.finfo(torch.bfloat16).eps
    for _ in range(_ROUNDINGS):
        with _OtherRounding(step):
            rounded = run(batch_size)
        yield _MARGIN, rounded
    margin = _MARGIN if encoder.models else _FUNCTION_MARGIN
    with suppress(EncoderError):  # not every function takes a batch of one, nor every device a larger one
        yield margin, run(other_size)
    if not encoder.models:
        before = _random_state()
        yield margin, run(batch_size)
        for _ in range(_REPEATS if _random_state() == before else _REPEATS_IF_IT_DRAWS):
            yield margin, run(batch_size)


def _encoded(encoder: PreparedEncoder, encode: Encode, cases: Sequence[Case], batch_size: int) -> list[Entry | None]:
    """None for a result that is not finite."""
    alike = defaultdict(list)
    for number, case in enumerate(cases):
        alike[batch_shape(case.arguments)].append(number)
    found: dict[int, Entry | None] = {}
    uploader = Uploader(encoder.device)
    for numbers in alike.values():
        for start in range(0, len(numbers), batch_size):
            batch = numbers[start : start + batch_size]
            results = _results(encoder, encode, uploader, [cases[number] for number in batch])
            found |= {
                number: entry and unpacked_entry(encoder, entry)
                for number, (entry, _) in zip(batch, results, strict=True)
            }
    return [found[number] for number in range(len(cases))]


def _results(encoder: PreparedEncoder, encode: Encode, uploader: Uploader, batch: Sequence[Case]) -> Results:
    try:
        return encode_batch(encoder, encode, uploader, [case.arguments for case in batch])
    except PrebakeError:
        raise
    except Exception as error:
        if not (is_out_of_memory(error) and len(batch) == 1 and encoder.may_offload):
            ids = listed([case.id for case in batch], 3)
            advice = f" {advice_for_encoding(encoder)}" if is_out_of_memory(error) else ""
            raise EncoderError(
                f"{encoder.name} failed on {ids} ({type(error).__name__}: {gist(error)}).{advice}"
            ) from error
    # Out here, because until the except block ends its traceback holds the batch's memory.
    release_memory()
    encoder.offload()
    return _results(encoder, encode, uploader, batch)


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
        is_product = getattr(func, "__name__", "") in _PRODUCTS
        if not (is_product and torch.is_tensor(result) and result.is_floating_point()):
            return result
        step = max(torch.finfo(result.dtype).eps, self._least_step)
        noise = torch.rand_like(result, dtype=torch.float32).sub_(0.5).mul_(step)
        return noise.add_(1).mul_(result).to(result.dtype)


def _random_state() -> object:
    return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """A seeded program draws the same numbers after a build, whether or not that had anything to check."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def differences(known: Sequence[Entry], fresh: Sequence[Entry | None]) -> list[dict[str, float]]:
    """For each pair, the relative error of each field. Another layout or shape is an infinite one.

    Where shapes differ, the values that both have are still compared, since only the padding may have changed.
    """
    floors = _typical_norms(known)
    return [_difference(old, new, floors) for old, new in zip(known, fresh, strict=True)]


def is_code(tensor: RawTensor) -> bool:
    """Whether its values are ids or flags, of which neighbours are not alike. Bytes are taken for pixels."""
    return "float" not in tensor.dtype and tensor.dtype != "uint8"


def _difference(old: Entry, new: Entry | None, floors: Mapping[str, float]) -> dict[str, float]:
    if new is None or _layout(old) != _layout(new):
        return {_LAYOUT: math.inf}
    errors = {name: _error(old[name], new[name], floors[name]) for name in old}
    if any(old[name].shape != new[name].shape for name in old):
        errors[_SHAPE] = math.inf
    return errors


def _layout(entry: Entry) -> dict[str, object]:
    return {name: (tensor.dtype, len(tensor.shape)) for name, tensor in entry.items()}


def _error(stored: RawTensor, fresh: RawTensor, floor: float) -> float:
    """The mean over tokens, since one huge token, as CLIP's first is, would drown the others in a single norm."""
    shared = [min(sides) for sides in zip(stored.shape, fresh.shape, strict=True)]
    old, new = _tokens(stored, shared), _tokens(fresh, shared)
    if torch.equal(old, new):
        return 0.0
    if is_code(stored):
        return float((old != new).double().mean())
    sizes = torch.maximum(old.norm(dim=1), new.norm(dim=1)).clamp(min=max(floor, 1e-30))
    return float(((old - new).norm(dim=1) / sizes).mean())


def _tokens(tensor: RawTensor, sides: Sequence[int]) -> torch.Tensor:
    """The vectors along the last axis, of its leading corner with these sides."""
    if 0 in sides:
        return torch.zeros(1, 1, dtype=torch.float64, device="cpu")
    return torch_tensor(tensor).double()[tuple(map(slice, sides))].reshape(-1, sides[-1] if sides else 1)


def _typical_norms(entries: Sequence[Entry]) -> dict[str, float]:
    """A token that is nearly zero is judged on the scale of the others."""
    norms: dict[str, list[torch.Tensor]] = {}
    for entry in entries:
        for name, tensor in entry.items():
            norms.setdefault(name, []).append(_tokens(tensor, tensor.shape).norm(dim=1))
    return {name: float(torch.cat(pieces).median()) for name, pieces in norms.items()}
