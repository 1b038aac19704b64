"""An encoder that is wanted only if the source turns out to have its input."""

from dataclasses import dataclass

from prebake.encoders.base import Encoder, Prepared, Setup


@dataclass(frozen=True)
class IfPresent(Encoder):
    encoder: Encoder
    input: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.encoder.name)

    def _prepare(self, setup: Setup) -> Prepared:
        return self.encoder._prepare(setup)
