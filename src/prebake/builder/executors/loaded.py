"""The encoders of one pass, kept open from one piece of work to the next."""

from contextlib import ExitStack

from prebake.builder.transfers import is_out_of_memory, on_device, release_memory
from prebake.encoders.base import Encode, PreparedEncoder
from prebake.errors import EncoderError


class Loaded:
    def __init__(self) -> None:
        self._stack, self._pass = ExitStack(), -1
        self._encodes: dict[str, Encode] = {}

    def encode(self, encoder: PreparedEncoder, pass_number: int) -> Encode:
        """Those of another pass are closed first, so that two large models are never held together."""
        if pass_number != self._pass:
            self.close()
            self._pass = pass_number
        if encoder.name not in self._encodes:
            try:
                with on_device(encoder.device):
                    self._encodes[encoder.name] = self._stack.enter_context(encoder.open())
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise EncoderError(
                    f"{encoder.name} does not fit on {encoder.device}. Use bf16 or a larger device."
                ) from error
        return self._encodes[encoder.name]

    def close(self) -> None:
        if self._encodes:
            self._encodes = {}
            self._stack.close()
            release_memory()
