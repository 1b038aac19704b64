"""Making sure that an encoder behaves as the one that wrote the entries which a plan would reuse.

A model that does not gets the next free `behaviour`, and with it other keys. Where there was nothing to compare,
new shards get a `lineage` of their own in their `about`, so that later checks sample them apart from the old.
"""

import itertools
import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from prebake.builder.executors.base import Executor
from prebake.builder.executors.local import InProcess
from prebake.builder.jobs import passes
from prebake.builder.lane import default_batch
from prebake.builder.plan import BEHAVIOURS, Plan, Task
from prebake.builder.recipe import Recipe
from prebake.builder.report import Problem
from prebake.builder.samples import EMPTY_CAPTION, sample, stored_slots
from prebake.builder.spot_check import Case, Comparison
from prebake.encoders.base import Prepared
from prebake.errors import EncoderError, gist
from prebake.store.documents import digest_of
from prebake.store.snapshot import Snapshot
from prebake.store.storage import Storage

_CASES = 3
_log = logging.getLogger("prebake")


def as_last_time(encoder: Prepared, previous: Snapshot | None) -> Prepared:
    """`encoder` with the behaviour that it had in the last snapshot, which is the first to be checked."""
    for record in previous.content.encoders if previous else ():
        behaviour = record.identity.get("behaviour")
        if record.name == encoder.name and type(behaviour) is int and 0 < behaviour < BEHAVIOURS:
            return same if (same := encoder.behaving(behaviour)).fingerprint == record.fingerprint else encoder
    return encoder


class Behaviours:
    def __init__(self, plan: Plan, storage: Storage, recipe: Recipe, executor: Executor, dry_run: bool) -> None:
        self._plan, self._storage, self._recipe, self._executor = plan, storage, recipe, executor
        self._dry_run = dry_run

    def settle(self) -> list[Problem]:
        """Check every encoder that needs it, and change the plan to fit. Returns what the user must know."""
        found = []
        # Backwards, so that the model which is left loaded is the first to encode.
        for task in reversed([task for tasks in passes(self._plan.tasks) for task in tasks]):
            if task.encoder.models:
                reason = self._settle_model(task)
            elif task.encoder.kind == "function":
                reason = self._settle_function(task)
            else:
                continue
            if reason:
                found.append((task.encoder.name, reason))
        return found

    def _settle_function(self, task: Task) -> str | None:
        advice = "so stored entries are reused. To encode them again, change its version"
        try:
            cases, comparison = self._compare(task)
        except EncoderError as error:
            self._join(task, [])
            return f"it could not be checked against its stored entries: {gist(error)}"
        if comparison and not comparison.agrees:
            self._join(task, [])
            return f"it gives other values than it stored ({comparison}), but its version is the same, {advice}"
        self._join(task, cases)
        source = task.encoder.about["source"]
        if any(shard.about.get("source", source) != source for shard in task.catalog.shards):
            return f"its source changed but its version did not, {advice}"
        return None

    def _settle_model(self, task: Task) -> str | None:
        memo, key = self._plan.scan.memo, bytes.fromhex(digest_of(["checked", task.encoder.name]))
        will_load = not self._dry_run and len(self._plan.missing(task))
        if task.encoder.named and not will_load and memo.get(key) == self._voucher(task, writes=False):
            return None
        chosen, cases, mismatch = self._choose(task)
        self._join(chosen, cases)
        if chosen is not task:
            self._plan.replace(task, chosen)
        memo.put(key, self._voucher(chosen, writes=bool(len(self._plan.missing(chosen)))))
        if mismatch is None:
            return None
        if cases:
            _log.info("%s: the model behaves as in an earlier build, whose entries are reused", task.encoder.name)
            return None
        return (
            f"the model gives other values than it stored ({mismatch}), though its weights and settings are the same. "
            "A hook, a patched forward, an adapter or a library may have changed. It is encoded again, and older "
            "snapshots keep their entries"
        )

    def _choose(self, task: Task) -> tuple[Task, list[Case], Comparison | None]:
        """The task of the model's present behaviour, the cases that prove it, and how it differs from `task`'s."""
        mismatch = None
        for candidate in itertools.chain([task], self._other_behaviours(task)):
            cases, comparison = self._compare(candidate)
            if comparison and comparison.agrees:
                return candidate, cases, mismatch
            if candidate is task:
                mismatch = comparison
        if mismatch is None:
            return task, [], None
        for encoder in map(task.encoder.behaving, range(BEHAVIOURS)):
            if not self._has_entries(encoder):
                return self._plan.task(encoder), [], mismatch
        raise EncoderError(
            f"{task.encoder.name}: the model has behaved in {BEHAVIOURS} different ways. If it is random, make it a "
            "Function. Otherwise drop the old entries with `prebake gc --keep 1 --unfinished`."
        )

    def _other_behaviours(self, task: Task) -> Iterator[Task]:
        for encoder in map(task.encoder.behaving, range(BEHAVIOURS)):
            if encoder.behaviour != task.encoder.behaviour and self._has_entries(encoder):
                yield self._plan.task(encoder)

    def _has_entries(self, encoder: Prepared) -> bool:
        return any(len(shard.keys) for shard in self._plan.catalogs[encoder.fingerprint].shards)

    def _compare(self, task: Task) -> tuple[list[Case], Comparison | None]:
        encoder, frames = task.encoder, self._plan.survey.frames
        clips = encoder.framed and any(frame.length > 1 for frame in frames)
        cases = list(sample(self._plan, task, self._storage, 1 if clips else _CASES))
        if not cases:
            return [], None
        if encoder.named:
            return cases, self._executor.check(self._plan, encoder, cases, 1)
        # What is loaded here is checked here, so that a build with nothing to encode starts no workers.
        pixels = max((frame.pixels for frame in frames), default=1)
        batch_size = 1 if encoder.models else self._recipe.batch_size or default_batch(encoder, pixels)
        with closing(InProcess(self._executor.device)) as here:
            return cases, here.check(self._plan, encoder, cases, batch_size)

    def _join(self, task: Task, agreeing: list[Case]) -> None:
        """New shards take the lineage of entries that were found to agree, or else one that no shard has."""
        if any(case.id != EMPTY_CAPTION for case in agreeing):
            lineage = task.catalog.place(int(task.entries.max()))[0].about.get("lineage", 0)
        else:
            taken = [shard.about.get("lineage", 0) for shard in task.catalog.shards if len(shard.keys)]
            lineage = next(number for number in itertools.count() if number not in taken)
        about = {name: value for name, value in task.encoder.about.items() if name != "lineage"}
        task.encoder = replace(task.encoder, about=about | ({"lineage": lineage} if lineage else {}))

    def _voucher(self, task: Task, writes: bool) -> bytes:
        """Equal to the memo's only if these very files and libraries were last seen to give these entries."""
        encoder, groups = task.encoder, set(stored_slots(task))
        if writes:
            groups.add(digest_of(encoder.about))
        origins = [model.provenance(self._plan.scan.memo) for model in encoder.models] if encoder.named else None
        return digest_of([encoder.fingerprint, origins, sorted(groups)]).encode()
