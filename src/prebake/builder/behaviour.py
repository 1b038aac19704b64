"""Making sure that an encoder behaves as the one that wrote the entries which a plan would reuse.

A model that does not gets the next free `behaviour`, and with it other keys. Where there was nothing to compare,
new shards get a `lineage` of their own in their `about`, so that later checks sample them apart from the old.
"""

import itertools
import logging
from contextlib import closing
from dataclasses import replace

from prebake._problems import Problem
from prebake.builder.batcher import default_batch
from prebake.builder.cases import has_clips, reused_plans, stored_cases, stored_slots, unstored_cases
from prebake.builder.changes import LastSnapshot
from prebake.builder.decode import EMPTY_CAPTION
from prebake.builder.executors.base import Executor
from prebake.builder.executors.local import InProcess
from prebake.builder.plan import BEHAVIOURS, EncoderPlan, Plan
from prebake.builder.recipe import Options
from prebake.builder.spot_check import Case, Comparison
from prebake.encoders.base import PreparedEncoder
from prebake.encoders.models.loading import Model
from prebake.errors import EncoderError, gist
from prebake.store.format.documents import digest_of
from prebake.store.storage.base import Storage

_CASES = 3
_log = logging.getLogger("prebake")


def as_last_time(encoder: PreparedEncoder, last: LastSnapshot | None) -> PreparedEncoder:
    """`encoder` with the behaviour that it had in the last snapshot, which is the first to be checked."""
    if last is None:
        return encoder
    for record in last.content.encoders:
        behaviour = record.identity.get("behaviour")
        if record.name == encoder.name and type(behaviour) is int and 0 < behaviour < BEHAVIOURS:
            same = encoder.behaving(behaviour)
            in_its_codec = replace(same, codec=record.identity.get("codec", "raw"))
            return same if in_its_codec.fingerprint == record.fingerprint else encoder
    return encoder


class Behaviours:
    def __init__(self, plan: Plan, storage: Storage, options: Options, executor: Executor, dry_run: bool) -> None:
        self._plan, self._storage, self._options, self._executor = plan, storage, options, executor
        self._dry_run = dry_run
        self._settled: list[PreparedEncoder] = []

    def settle(self) -> list[Problem]:
        """Check every encoder that needs it, and change the plan to fit. Returns what the user must know."""
        found, self._settled = [], []
        # Backwards, so that the model which is left loaded is the first to encode. Other keys follow from a parent's.
        in_order = [own.encoder for together in self._plan.passes() for own in together]
        direct = [encoder for encoder in reversed(in_order) if not encoder.parents]
        for encoder in [*direct, *(encoder for encoder in in_order if encoder.parents)]:
            own = next(own for own in self._plan.encoders if own.encoder.name == encoder.name)
            if own.encoder.kept_for or self._plan.is_sourceless(own.encoder):
                continue
            if own.encoder.models:
                reason = self._settle_model(own)
            elif own.encoder.kind == "function":
                reason = self._settle_function(own)
            else:
                continue
            if reason:
                found.append(Problem(own.encoder.name, reason))
        return found

    def _settle_function(self, own: EncoderPlan) -> str | None:
        advice = "so stored entries are reused. To encode them again, change its version"
        try:
            cases, comparison = self._compare(own)
        except EncoderError as error:
            own.encoder = _with_lineage(own, [])
            return f"it could not be checked against its stored entries: {gist(error)}"
        if comparison and not comparison.agrees:
            own.encoder = _with_lineage(own, [])
            return f"it gives other values than it stored ({comparison}), but its version is the same, {advice}"
        own.encoder = _with_lineage(own, cases)
        source = own.encoder.about["source"]
        if any(shard.about.get("source", source) != source for shard in own.stored.shards):
            return f"its source changed but its version did not, {advice}"
        return None

    def _settle_model(self, own: EncoderPlan) -> str | None:
        memo = self._plan.scan.memo
        key = bytes.fromhex(digest_of(["checked", own.encoder.name]))
        will_load = not self._dry_run and len(self._plan.needs_model(own))
        told_by_files = own.encoder.named and not own.encoder.runs_outside_code
        vouched = told_by_files and not will_load and memo.get(key) == self._voucher(own, writes=False)
        if vouched and not self._twins(own):
            self._settled.append(own.encoder)
            return None
        chosen, cases, mismatch = self._choose(own)
        chosen.encoder = _with_lineage(chosen, cases)
        # With no entry that agrees, what was rejected before may have been another model's doing.
        chosen.retries = not cases
        self._plan.replace(own, chosen)
        self._settled.append(chosen.encoder)
        memo.put(key, self._voucher(chosen, writes=bool(len(self._plan.needs_model(chosen)))))
        if mismatch is None:
            return None
        if cases:
            _log.info("%s: the model behaves as in an earlier build, whose entries are reused", own.encoder.name)
            return None
        return (
            f"the model gives other values than {mismatch}, though its weights and settings are the same. A hook, a "
            "patched forward, an adapter or a library may differ. It gets entries of its own, and the others stay"
        )

    def _choose(self, own: EncoderPlan) -> tuple[EncoderPlan, list[Case], str | None]:
        """The plan for the model's present behaviour, the stored cases that prove it, and why it is not `own`."""
        encoders = [own.encoder.behaving(number) for number in range(BEHAVIOURS)]
        stored = [encoder.behaviour for encoder in encoders if self._has_entries(encoder)]
        cases, mismatch = self._test(own)
        if cases and not mismatch:
            return own, cases, None
        for number in stored:
            if number != own.encoder.behaviour:
                cases, objection = self._test(candidate := self._plan.plan_for(encoders[number]))
                if cases and not objection:
                    return candidate, cases, mismatch
        if mismatch is None:
            return own, [], None
        # Upwards, so that a dropped snapshot's id does not come to mean other values.
        first = max(stored, default=0) + 1
        for encoder in encoders[first:] + encoders[:first]:
            if encoder.behaviour not in stored and not self._test(candidate := self._plan.plan_for(encoder))[1]:
                return candidate, [], mismatch
        raise EncoderError(
            f"{own.encoder.name}: the model has behaved in {BEHAVIOURS} different ways. If it is random, make it a "
            "Function. Otherwise drop the old entries with `prebake gc --keep 1 --unfinished`."
        )

    def _has_entries(self, encoder: PreparedEncoder) -> bool:
        stored = (self._plan.stored[own.fingerprint] for own in (encoder, encoder.plain()))
        return any(len(shard.keys) for index in stored for shard in index.shards)

    def _test(self, own: EncoderPlan) -> tuple[list[Case], str | None]:
        """The stored cases that were tried, and what shows that `own`'s keys are another model's, if anything does."""
        cases, comparison = self._compare(own)
        if comparison and not comparison.agrees:
            return cases, f"it stored ({comparison})"
        for twin in self._twins(own):
            with closing(InProcess(self._executor.device)) as here:
                theirs = here.fresh_cases(self._plan, twin, unstored_cases(self._plan, own, self._count(own)))
            if theirs and not (comparison := self._check(own.encoder, theirs)).agrees:
                return cases, f"that of {twin.name} ({comparison})"
        return cases, None

    def _twins(self, own: EncoderPlan) -> list[PreparedEncoder]:
        """This build's encoders that would share `own`'s entries, and have other model objects."""
        encoder = own.encoder
        alike = [other for other in self._settled if other.fingerprint == encoder.fingerprint]
        return [other for other in alike if not all(map(Model.is_surely, other.models, encoder.models))]

    def _count(self, own: EncoderPlan) -> int:
        return 1 if has_clips(self._plan, own) else _CASES

    def _compare(self, own: EncoderPlan) -> tuple[list[Case], Comparison | None]:
        cases = list(stored_cases(self._plan, own, self._storage, self._count(own)))
        return cases, self._check(own.encoder, cases) if cases else None

    def _check(self, encoder: PreparedEncoder, cases: list[Case]) -> Comparison:
        if encoder.named:
            return self._executor.check(self._plan, encoder, cases, 1)
        # What is loaded here is checked here, so that a build with nothing to encode starts no workers.
        pixels = self._plan.rows.most_pixels
        batch_size = 1 if encoder.models else self._options.batch_size or default_batch(encoder, pixels)
        with closing(InProcess(self._executor.device)) as here:
            return here.check(self._plan, encoder, cases, batch_size)

    def _voucher(self, own: EncoderPlan, writes: bool) -> bytes:
        """Equal to the memo's only if these very files and libraries were last seen to give these entries."""
        encoder = own.encoder.plain()
        groups = {group for reused in reused_plans(self._plan, own) for group in stored_slots(reused)}
        if writes:
            groups.add(digest_of(encoder.about))
        origins = [model.provenance(self._plan.scan.memo) for model in encoder.models] if encoder.named else None
        return digest_of([encoder.fingerprint, origins, sorted(groups)]).encode()


def _with_lineage(own: EncoderPlan, agreeing: list[Case]) -> PreparedEncoder:
    """New shards take the lineage of entries that were found to agree, or else one that no shard has."""
    if any(case.id != EMPTY_CAPTION for case in agreeing):
        holder = own.plain if own.plain and own.entries.max() < 0 else own
        lineage = holder.stored.place(int(holder.entries.max()))[0].about.get("lineage", 0)
    else:
        shards = own.stored.shards + (own.plain.stored.shards if own.plain else [])
        taken = [shard.about.get("lineage", 0) for shard in shards if len(shard.keys)]
        lineage = next(number for number in itertools.count() if number not in taken)
    about = {name: value for name, value in own.encoder.about.items() if name != "lineage"}
    return replace(own.encoder, about=about | ({"lineage": lineage} if lineage else {}))
