"""What runs in a worker process or a Ray actor. It writes its shards straight to the cache."""

import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import fsspec
import numpy as np
import torch

from prebake._devices import resolve_device
from prebake.builder.blueprint import Blueprint
from prebake.builder.executors.chunks import Chunk, Outcome, packed
from prebake.builder.plan import Plan, Task
from prebake.builder.run import open_encoder, run_pass
from prebake.builder.transfers import release_memory
from prebake.encoders.base import Encode
from prebake.errors import EncoderError, InputError
from prebake.sources.base import Scan
from prebake.store.catalog import Catalog, key_array, positions, read_catalogs
from prebake.store.destination import BUILD_RECORD
from prebake.store.storage import Storage


def briefing(blueprint: Blueprint, storage: Storage, plan: Plan) -> bytes:
    """Only ever unpickled by the workers that this build starts."""
    fingerprints = {task.encoder.name: task.encoder.fingerprint for task in plan.tasks}
    abouts = {task.encoder.name: task.encoder.about for task in plan.tasks}
    return packed((blueprint, storage, fingerprints, abouts, list(plan.shards), dict(fsspec.config.conf)))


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
        blueprint, self._storage, fingerprints, abouts, older, settings = pickle.loads(brief)
        fsspec.config.conf.update(settings)
        if not self._storage.exists(BUILD_RECORD):
            raise InputError(f"{self._storage.label}: a worker cannot see it. Use a shared folder or an object store.")
        _register_unpickled_models()
        torch.set_num_threads(threads)
        self._device, self._recipe = resolve_device(device), blueprint.recipe
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._encoders = {each.name: replace(each, about=abouts[each.name]) for each in blueprint.prepare(self._device)}
        for name, encoder in self._encoders.items():
            if encoder.fingerprint != fingerprints[name]:
                raise EncoderError(f"{name}: a worker finds another model than the plan has. Give all the same files.")
        # A successor skips what the dead worker had sealed.
        self._catalogs = {fingerprint: Catalog() for fingerprint in fingerprints.values()}
        if restarted:
            self._catalogs = read_catalogs(self._storage, self._catalogs, dict.fromkeys(older))[0]
        self._loaded = ExitStack()
        self._encodes: dict[str, Encode] = {}

    def run(self, content: bytes, advance: Callable[[int], None]) -> Outcome:
        chunk: Chunk = pickle.loads(content)
        if self._encodes.keys() - chunk.together:
            self._encodes = {}
            self._loaded.close()
            release_memory()
        plan = Plan(Scan(), chunk.survey, [self._encoders[name] for name in chunk.together], self._catalogs, True)
        missing = {}
        for task in plan.tasks:
            slots = np.sort(positions(key_array(chunk.wanted[task.encoder.name]), task.keys))
            if len(slots := slots[task.entries[slots] < 0]):
                missing[task] = slots
        encodes = {task: self._encode(task) for task in missing}
        settings = self._storage, self._recipe, self._device, chunk.allowed
        rejected = run_pass(plan, missing, encodes, *settings, advance) if missing else set()
        return Outcome({task.encoder.name: task.failed for task in missing}, rejected)

    def _encode(self, task: Task) -> Encode:
        if task.encoder.name not in self._encodes:
            self._encodes[task.encoder.name] = open_encoder(task.encoder, self._loaded, self._device)
        return self._encodes[task.encoder.name]
