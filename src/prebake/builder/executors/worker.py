"""What runs in a worker process or a Ray actor. It writes its shards straight to the cache."""

import pickle
import sys
from collections.abc import Callable
from dataclasses import replace

import fsspec
import numpy as np
import torch

from prebake._devices import resolve_device
from prebake.builder.blueprint import Blueprint
from prebake.builder.executors.chunks import Check, Chunk, Outcome, packed
from prebake.builder.executors.loaded import Loaded
from prebake.builder.plan import Plan
from prebake.builder.run import run_pass
from prebake.builder.spot_check import spot_check
from prebake.errors import EncoderError, InputError
from prebake.sources.base import Scan
from prebake.store.format.index import KeyIndex, key_array, positions, read_key_indexes
from prebake.store.format.recognition import is_cache
from prebake.store.storage.base import Storage


def briefing(blueprint: Blueprint, storage: Storage, plan: Plan) -> bytes:
    """Only ever unpickled by the workers that this build starts."""
    fingerprints = {task.encoder.name: task.encoder.behaving(0).fingerprint for task in plan.tasks}
    return packed((blueprint, storage, fingerprints, list(plan.shards), dict(fsspec.config.conf)))


def _register_unpickled_models() -> None:
    """transformers learns which outputs a class can record as it makes one, and otherwise gives no hidden states."""
    module = sys.modules.get("transformers.modeling_utils")
    registry = getattr(module, "_CAN_RECORD_REGISTRY", None)
    kinds = [module.PreTrainedModel] if module and registry is not None else []
    while kinds and registry is not None:
        kinds += (kind := kinds.pop()).__subclasses__()
        registry.setdefault(str(kind), kind._can_record_outputs)


class Worker:
    def __init__(self, brief: bytes, device: str, threads: int, restarted: bool = False) -> None:
        blueprint, self._storage, fingerprints, older, settings = pickle.loads(brief)
        fsspec.config.conf.update(settings)
        if not is_cache(self._storage):
            raise InputError(f"{self._storage.label}: a worker cannot see it. Use a shared folder or an object store.")
        _register_unpickled_models()
        torch.set_num_threads(threads)
        self._device, self._recipe = resolve_device(device), blueprint.recipe
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._encoders = {encoder.name: encoder for encoder in blueprint.prepare(self._device)}
        for name, encoder in self._encoders.items():
            if encoder.fingerprint != fingerprints[name]:
                raise EncoderError(f"{name}: a worker finds another model than the plan has. Give all the same files.")
        self._older = older if restarted else None
        self._catalogs: dict[str, KeyIndex] = {}
        self._loaded = Loaded()

    def run(self, content: bytes, advance: Callable[[int], None]) -> Outcome:
        work: Chunk | Check = pickle.loads(content)
        if isinstance(work, Chunk):
            return self._encode(work, advance)
        encoder = self._encoders[work.encoder]
        encode = self._loaded.encode(encoder, work.pass_number)
        return Outcome(comparison=spot_check(encoder, encode, work.cases, work.batch_size))

    def _encode(self, chunk: Chunk, advance: Callable[[int], None]) -> Outcome:
        encoders = [replace(self._encoders[name], **settled) for name, settled in chunk.settled.items()]
        catalogs = {encoder.fingerprint: self._catalog(encoder.fingerprint) for encoder in encoders}
        plan = Plan(Scan(), chunk.survey, encoders, catalogs, True)
        missing = {}
        for task in plan.tasks:
            slots = np.sort(positions(key_array(chunk.wanted[task.encoder.name]), task.keys))
            if len(slots := slots[task.entries[slots] < 0]):
                missing[task] = slots
        encodes = {task: self._loaded.encode(task.encoder, chunk.pass_number) for task in missing}
        settings = self._storage, self._recipe, self._device, chunk.allowed
        rejected = run_pass(plan, missing, encodes, *settings, advance) if missing else set()
        return Outcome({task.encoder.name: task.failed for task in missing}, rejected)

    def _catalog(self, fingerprint: str) -> KeyIndex:
        """A successor skips what the dead worker had sealed."""
        if self._older is not None and fingerprint not in self._catalogs:
            self._catalogs |= read_key_indexes(self._storage, [fingerprint], dict.fromkeys(self._older))[0]
        return self._catalogs.get(fingerprint, KeyIndex())
