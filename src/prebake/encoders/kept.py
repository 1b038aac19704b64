"""An encoder whose entries are kept as a snapshot has them, while its model or its code is elsewhere."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import torch

from prebake.encoders.base import ColumnSpec, Encoder, Environment, FrameRule, InputSpec, PreparedEncoder, Takes
from prebake.encoders.calling import input_specs
from prebake.errors import InputError, PrebakeError, gist, printable
from prebake.media.references import RULES, Sizing
from prebake.sources.base import References
from prebake.store.format.request import Asked, Needs
from prebake.store.format.schema import Column, EncoderRecord, is_reference

_log = logging.getLogger("prebake")
_OF_PICTURES = ("latents", "features", "pixels", "pyramid", "condition", "image_embeds")


class ModelNeeded(InputError):
    """Some kept encoders have entries to make. `reasons` says why, by the name that each was asked for under."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__(" ".join(f"{name} needs its model: {why}." for name, why in reasons.items()))
        self.reasons = reasons


@dataclass(frozen=True)
class Stored:
    """All that a cache knows of one of its encoders."""

    record: EncoderRecord
    columns: Sequence[Column]
    needs: Needs
    origin: str
    folder: Path | None


@dataclass(frozen=True)
class Kept(Encoder):
    """`live` is the encoder itself, if its model seems to be here. It takes over unless it then fails to load."""

    asked: Asked
    stored: Sequence[Stored]  # its own, and those of its references
    reference_count: int  # of the rows that they were made for
    live: Encoder | None = None

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.stored[0].record.name if self.stored else self.asked.name

    @property
    def _reads(self) -> tuple[InputSpec, ...]:
        return tuple(_input_spec(name, stored) for stored in self.stored for name in stored.record.inputs)

    @property
    def _references(self) -> References:
        return References(min(self.asked.references, References.ALL))

    def _for_references(self, count: int) -> list[Encoder]:
        if self.live:
            by_name = {stored.record.name: stored for stored in self.stored}
            return [
                replace(self, stored=[by_name[live.name]], live=live) if live.name in by_name else live
                for live in self.live._for_references(count)
            ]
        if count != self.reference_count and any(map(_follows_references, self.stored)):
            raise ModelNeeded({self.asked.name: "the rows have another number of references"})
        return [replace(self, stored=[stored]) for stored in self.stored]

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        if self.live:
            try:
                return self.live._prepare(environment)
            except PrebakeError as error:
                cause = printable(gist(error))
                _log.warning("warning: %s: its entries are kept, since its model does not load (%s).", self.name, cause)
        if not self.stored:
            raise ModelNeeded({self.asked.name: f"the source now has a {self.asked.if_present}"})
        return _prepared(self.stored[0], self.asked)


def needs_of(encoder: PreparedEncoder) -> Needs:
    needs = Needs(encoder.multiple, encoder.native_size, encoder.frames, encoder.takes)
    if encoder.references and (sizing := encoder.references[0].sizing):
        rule = sizing.rule.__name__ if sizing.rule else None
        return replace(needs, sizing=(rule, sizing.multiple, sizing.area, sizing.optional))
    return needs


def _follows_references(stored: Stored) -> bool:
    record = stored.record
    return (record.kind == "latents" and record.inputs == ["image"]) or stored.needs.takes is not None


def _prepared(stored: Stored, asked: Asked) -> PreparedEncoder:
    record, needs = stored.record, stored.needs
    dtype = getattr(torch, str(record.identity.get("dtype")), None)

    def open() -> NoReturn:
        raise ModelNeeded({asked.name: "some of its entries are missing"})

    return PreparedEncoder(
        name=record.name,
        kind=record.kind,
        settings={name: value for name, value in record.identity.items() if name not in ("behaviour", "codec")},
        reads=tuple(_input_spec(name, stored) for name in record.inputs),
        open=open,
        columns={column.field: _column_spec(column, record) for column in stored.columns},
        storage=dtype if isinstance(dtype, torch.dtype) else None,
        codec=asked.codec,
        multiple=needs.multiple or 1,
        frames=FrameRule(needs.frames[0] or 1, *needs.frames[1:]) if needs.frames else None,
        takes=Takes(*needs.takes) if needs.takes else None,
        native_size=needs.native_size,
        origin=stored.origin,
        folder=stored.folder,
        kept_for=asked.name,
    )


def _input_spec(name: str, stored: Stored) -> InputSpec:
    record, sizing = stored.record, stored.needs.sizing
    if sizing and is_reference(name):
        rule, multiple, area, optional = sizing
        return InputSpec(name, "picture", sizing=Sizing(RULES.get(rule or ""), multiple or 1, area, optional))
    if record.varies == "row":
        return InputSpec(name, "tensor")
    return InputSpec(name, "picture") if record.kind in _OF_PICTURES else input_specs([name])[0]


def _column_spec(column: Column, record: EncoderRecord) -> ColumnSpec:
    padding = column.padding if record.kind == "text" else None  # the others' is found from their shapes
    return ColumnSpec(
        role=column.role,
        normalisation=column.normalisation,
        unconditional=column.unconditional,
        trimmed=padding is not None,
        pad_to=padding.length if padding and padding.exact else None,
        masked=padding is None or padding.mask is not None,
        views=column.views,
    )
