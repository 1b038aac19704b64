"""Encoding in the caller's own process."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

import torch

from prebake._devices import is_out_of_memory
from prebake.builder.devices import on_device, release_memory
from prebake.builder.encode import Pass
from prebake.builder.executors.base import Executor, count_entries, pass_progress
from prebake.builder.memory import advice_for_opening
from prebake.builder.plan import Missing, Plan
from prebake.builder.spot_check import Case, Comparison, fresh_cases, spot_check
from prebake.encoders.base import Encode, PreparedEncoder
from prebake.errors import EncoderError


class OpenEncoders:
    """The encoders of one pass, kept open from one piece of work to the next."""

    def __init__(self) -> None:
        self._stack, self._pass = ExitStack(), -1
        self._encodes: dict[str, Encode] = {}

    def open(self, encoder: PreparedEncoder, pass_number: int) -> Encode:
        """Those of another pass are closed first, so that two large models are never held together."""
        if pass_number != self._pass:
            self.close()
            self._pass = pass_number
        if encoder.name not in self._encodes:
            with on_device(encoder.device):
                self._encodes[encoder.name] = self._load(encoder)
        return self._encodes[encoder.name]

    def _load(self, encoder: PreparedEncoder) -> Encode:
        try:
            return self._stack.enter_context(encoder.open())
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if not encoder.may_offload:
                raise EncoderError(
                    f"{encoder.name} does not fit on {encoder.device}. {advice_for_opening(encoder)}"
                ) from error
        # Out here, because until the except block ends its traceback holds what was loaded.
        release_memory()
        encoder.offload()
        return self._load(encoder)

    def close(self) -> None:
        if self._encodes:
            self._encodes = {}
            self._stack.close()
            release_memory()


class InProcess(Executor):
    decodes_here = True

    def __init__(self, device: torch.device) -> None:
        self.device, self._open = device, OpenEncoders()

    def _run(self, plan: Plan, missing: Missing, allowed: float) -> None:
        with closing(self._open):
            self._run_pass(plan, missing, allowed)

    def _run_pass(self, plan: Plan, missing: Missing, allowed: float) -> None:
        """Apart, so that nothing here still holds the models when their memory is released."""
        encodes = {own.encoder: self._opened(plan, own.encoder) for own in missing}
        this_pass = Pass(encodes, self._storage, self._recipe.options, self.device, self.cores)
        with pass_progress(missing) as progress:
            outcomes = this_pass.run(plan.work(missing), count_entries(missing), allowed, progress.advance)
        for own in missing:
            outcome = outcomes[own.encoder.name]
            own.encoded += outcome.encoded
            own.failed |= outcome.failed
            plan.absorb(own, outcome.sealed)

    def check(self, plan: Plan, encoder: PreparedEncoder, cases: Sequence[Case], batch_size: int) -> Comparison:
        with on_device(encoder.device):
            return spot_check(encoder, self._opened(plan, encoder), cases, batch_size)

    def fresh_cases(self, plan: Plan, encoder: PreparedEncoder, inputs: Sequence[Case]) -> list[Case]:
        with on_device(encoder.device):
            return fresh_cases(encoder, self._opened(plan, encoder), inputs)

    def _opened(self, plan: Plan, encoder: PreparedEncoder) -> Encode:
        return self._open.open(encoder, plan.pass_number(encoder.name))

    def close(self) -> None:
        self._open.close()
        super().close()
