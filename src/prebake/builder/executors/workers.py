"""What worker processes and Ray actors have in common, as the driver sees them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import cloudpickle
import fsspec
import numpy as np

from prebake.builder.cases import has_clips, unstored_cases
from prebake.builder.decode import NO_ROW, Work
from prebake.builder.encode import WINDOW
from prebake.builder.executors.base import Executor, pass_progress
from prebake.builder.executors.local import InProcess
from prebake.builder.executors.worker import Assignment, Check, Chunk, Reply
from prebake.builder.plan import EncoderPlan, Missing, Plan
from prebake.builder.spot_check import Case, Comparison
from prebake.encoders.base import PreparedEncoder
from prebake.errors import EncoderError, InputError, gist
from prebake.sources.inputs import Home

_CHUNK_BYTES = 128 << 20  # for rows that carry their content
_FEWEST_ROWS = 32  # since each chunk ends a shard


class Request(NamedTuple):
    packed: bytes  # a Chunk or a Check
    entries: int


class Workers(Executor):
    def _run(self, plan: Plan, missing: Missing, allowed: float) -> None:
        requests = _requests(plan, missing, self._start(plan), allowed)
        for own in missing:
            # A clip is too much for a driver that may have no GPU.
            if own.encoder.models and not own.encoder.named and not has_clips(plan, own):
                self._check_copy(plan, own)
        with pass_progress(missing) as progress:
            reply = self._hand_out(requests, [own.encoder for own in missing], allowed, progress.advance)
        plan.reread()
        for own, slots in missing.items():
            own.failed |= reply.failed.get(own.encoder.name, {})
            own.encoded += int((own.entries[slots] >= 0).sum())

    def check(self, plan: Plan, encoder: PreparedEncoder, cases: Sequence[Case], batch_size: int) -> Comparison:
        self._start(plan)
        request = Request(packed(Check(encoder.name, plan.pass_number(encoder.name), cases, batch_size)), 0)
        comparison = self._hand_out(iter([request]), [encoder], math.inf, lambda _: None).comparison
        assert comparison is not None
        return comparison

    def _check_copy(self, plan: Plan, own: EncoderPlan) -> None:
        """A loaded model is pickled for the workers, which leaves patches to its class, and global hooks, behind."""
        cases = []
        with suppress(EncoderError), closing(InProcess(self.device)) as here:  # it may run only where they are
            cases = here.fresh_cases(plan, own.encoder, unstored_cases(plan, own, 1))
        if cases and not (comparison := self.check(plan, own.encoder, cases, 1)).agrees:
            raise InputError(
                f"{own.encoder.name}: the workers' copy of the model gives other values than yours ({comparison}). "
                "A patch to a class or a global hook does not reach them. Patch the object, or build on one device."
            )

    def _assignment(self, plan: Plan) -> bytes:
        fingerprints = {own.encoder.name: own.encoder.behaving(0).fingerprint for own in plan.encoders}
        return packed(
            Assignment(self._recipe, self._storage, fingerprints, list(plan.shards), dict(fsspec.config.conf))
        )

    @abstractmethod
    def _start(self, plan: Plan) -> int:
        """Start the workers unless they are running. Returns how many there are."""

    @abstractmethod
    def _hand_out(
        self,
        requests: Iterator[Request],
        encoders: Sequence[PreparedEncoder],
        allowed: float,
        advance: Callable[[int], None],
    ) -> Reply:
        """Have each request for `encoders` done, or stop once over `allowed` rows are rejected."""


def packed(value: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:  # a user's object may raise anything
        raise InputError(
            f"Something in the encoders or the source cannot be sent to the workers ({gist(error)}). "
            "Give models by name, and let a Function open its own files and connections."
        ) from error


def _requests(plan: Plan, missing: Missing, workers: int, allowed: float) -> Iterator[Request]:
    encoders = [own.encoder for own in missing]
    settled = {encoder.name: {"behaviour": encoder.behaviour, "about": encoder.about} for encoder in encoders}
    number = plan.pass_number(encoders[0].name)
    has_work = np.zeros(len(plan.rows) + 1, bool)
    for own, slots in missing.items():
        has_work[own.owners(slots)] = True
    for works in _chunks(plan.work(missing), int(has_work[:-1].sum()), workers):
        chunk = Chunk([_for_a_worker(work) for work in works], settled, number, allowed)
        yield Request(packed(chunk), sum(work.entries for work in works))


def _for_a_worker(work: Work) -> Work:
    """A worker is sent a data set's samples, since the data set may be huge, or a stream."""
    return work.loading_here([Home.OBJECT])


def _chunks(works: Iterator[Work], rows: int, workers: int) -> Iterator[list[Work]]:
    """They shrink towards the end, so that the workers finish together."""
    fewest, most = min(_FEWEST_ROWS, math.ceil(rows / workers)), 0
    chunk: list[Work] = []
    room = 0
    for work in works:
        if work.rows[0] == NO_ROW:
            chunk.append(work)
            continue
        most = most or min(WINDOW, max(1, _CHUNK_BYTES // len(packed(_for_a_worker(work.cut(0, 1))))))
        start = 0
        while start < len(work):
            if not room:
                if chunk:
                    yield chunk
                chunk, room = [], min(most, max(fewest, rows // (2 * workers)))
            chunk.append(piece := work.cut(start, work.end_of_picture(start + room)))
            start, room, rows = start + len(piece), max(room - len(piece), 0), rows - len(piece)
    yield chunk
