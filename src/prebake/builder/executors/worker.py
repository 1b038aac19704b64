"""What runs in a worker process or a Ray actor. It writes its shards straight to the cache."""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import fsspec
import numpy as np
import torch

from prebake._cores import Cores
from prebake._devices import resolve_device
from prebake.builder.decode import Work
from prebake.builder.encode import Pass
from prebake.builder.executors.local import OpenEncoders
from prebake.builder.recipe import Recipe
from prebake.builder.spot_check import Case, Comparison, spot_check
from prebake.errors import EncoderError, InputError
from prebake.store.format.index import read_key_indexes
from prebake.store.format.recognition import is_cache
from prebake.store.keys import KeyTable
from prebake.store.storage.base import Storage


@dataclass(frozen=True)
class Assignment:
    """What every worker of a build is told once."""

    recipe: Recipe
    storage: Storage
    fingerprints: Mapping[str, str]  # by encoder
    planned_shards: Sequence[str]  # that the plan knew of
    fsspec_settings: Mapping[str, Any]


@dataclass(frozen=True)
class Chunk:
    """Some of a pass, which a worker can encode knowing nothing else."""

    works: Sequence[Work]
    settled: Mapping[str, Mapping[str, Any]]  # by encoder: its behaviour, and what its shards say about it
    pass_number: int
    allowed: float


@dataclass(frozen=True)
class Check:
    encoder: str
    pass_number: int
    cases: Sequence[Case]
    batch_size: int


@dataclass
class Reply:
    """What the driver cannot learn from the shards."""

    failed: dict[str, dict[str, str]] = field(default_factory=dict)  # by encoder and id
    rejected: set[int] = field(default_factory=set)
    comparison: Comparison | None = None

    def add(self, other: "Reply") -> None:
        for name, failed in other.failed.items():
            self.failed.setdefault(name, {}).update(failed)
        self.rejected |= other.rejected
        self.comparison = other.comparison


class Worker:
    """It unpickles only what the build that started it sends."""

    def __init__(self, packed: bytes, device: str, threads: int, restarted: bool = False) -> None:
        assignment: Assignment = pickle.loads(packed)
        self._assignment, self._storage = assignment, assignment.storage
        fsspec.config.conf.update(assignment.fsspec_settings)
        if not is_cache(self._storage):
            raise InputError(f"{self._storage.label}: a worker cannot see it. Use a shared folder or an object store.")
        _register_unpickled_models()
        torch.set_num_threads(threads)
        self._device, self._cores = resolve_device(device), Cores(threads)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._encoders = {encoder.name: encoder for encoder in assignment.recipe.prepare(self._device)}
        for name, encoder in self._encoders.items():
            if encoder.fingerprint != assignment.fingerprints[name]:
                raise EncoderError(f"{name}: a worker finds another model than the plan has. Give all the same files.")
        self._restarted, self._open = restarted, OpenEncoders()
        self._sealed: dict[str, KeyTable] = {}

    def run(self, packed: bytes, advance: Callable[[int], None]) -> Reply:
        request: Chunk | Check = pickle.loads(packed)
        if isinstance(request, Chunk):
            return self._encode(request, advance)
        encoder = self._encoders[request.encoder]
        encode = self._open.open(encoder, request.pass_number)
        return Reply(comparison=spot_check(encoder, encode, request.cases, request.batch_size))

    def _encode(self, chunk: Chunk, advance: Callable[[int], None]) -> Reply:
        encoders = [replace(self._encoders[name], **settled) for name, settled in chunk.settled.items()]
        works = chunk.works
        if self._restarted:
            fingerprints = {encoder.name: encoder.fingerprint for encoder in encoders}
            works = [work for whole in works if (work := self._unsealed(whole, fingerprints)).wanted]
        if not works:
            return Reply()
        names = {name for work in works for name in work.wanted}
        encodes = {own: self._open.open(own, chunk.pass_number) for own in encoders if own.name in names}
        this_pass = Pass(encodes, self._storage, self._assignment.recipe.options, self._device, self._cores)
        outcomes = this_pass.run(works, sum(work.entries for work in works), chunk.allowed, advance)
        rejected = {row for outcome in outcomes.values() for row in outcome.rejected}
        return Reply({name: outcome.failed for name, outcome in outcomes.items()}, rejected)

    def _unsealed(self, work: Work, fingerprints: Mapping[str, str]) -> Work:
        """A successor skips what the dead worker had sealed."""
        wanted = {}
        for name, whole in work.wanted.items():
            if (fingerprint := fingerprints[name]) not in self._sealed:
                stored, _ = read_key_indexes(
                    self._storage, [fingerprint], dict.fromkeys(self._assignment.planned_shards)
                )
                self._sealed[fingerprint] = stored[fingerprint].table()
            if len(entries := np.flatnonzero(self._sealed[fingerprint].find(whole.keys) < 0)):
                wanted[name] = whole.take(entries)
        return replace(work, wanted=wanted)


def _register_unpickled_models() -> None:
    """transformers learns which outputs a class can record as it makes one, and otherwise gives no hidden states."""
    module = sys.modules.get("transformers.modeling_utils")
    registry = getattr(module, "_CAN_RECORD_REGISTRY", None)
    if module is None or registry is None:
        return
    classes = [module.PreTrainedModel]
    while classes:
        model_class = classes.pop()
        classes += model_class.__subclasses__()
        registry.setdefault(str(model_class), model_class._can_record_outputs)
