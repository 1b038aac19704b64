"""Storing a row's references in the way that its picture is stored."""

from dataclasses import dataclass, replace
from typing import Any

from prebake.encoders.base import Encoder, Environment, InputSpec, PreparedEncoder, Wrapper
from prebake.media.references import Rule, Sizing
from prebake.store.format.schema import reference_name, reference_number


@dataclass(frozen=True)
class OfReference(Wrapper):
    """An encoder of pictures whose input is a reference, and so has a size of its own."""

    rule: Rule | None

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        prepared = self.encoder._prepare(environment)
        spec = InputSpec(prepared.reads[0].input, "picture", sizing=Sizing(self.rule, prepared.multiple))
        return replace(prepared, reads=(spec,), warnings=())  # the picture's own encoder has given those


def with_twins(encoder: Any, count: int, rule: Rule | None = None, **changes: Any) -> list[Encoder]:
    """`encoder`, which has a `name` and an `input`, and if that is the picture one like it for each reference."""
    if count and reference_number(encoder.input) is not None:
        return [OfReference(encoder, rule)]
    if encoder.input != "image":
        return [encoder]
    inputs = map(reference_name, range(count))
    twins = (replace(encoder, name=f"{input}_{encoder.name}", input=input, **changes) for input in inputs)
    return [encoder, *(OfReference(twin, rule) for twin in twins)]
