"""Finding the stored columns that encoders read, among the encoders of one build."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from graphlib import TopologicalSorter

from prebake.encoders.base import InputSpec, PreparedEncoder
from prebake.errors import InputError
from prebake.sources.inputs import Parent
from prebake.store.format.shard import MAIN

_OPEN_ENDED = ("function", "module")  # whose fields are not known until they have run


def link(encoders: Sequence[PreparedEncoder], item_inputs: Collection[str]) -> list[PreparedEncoder]:
    """In the same order, with each input that names a column made to say so."""
    linked: dict[str, PreparedEncoder] = {}

    def visit(encoder: PreparedEncoder, path: tuple[str, ...]) -> PreparedEncoder:
        if encoder.name in path:
            raise InputError(f"{' reads '.join([*path, encoder.name])}. A column cannot be made from itself.")
        if encoder.name not in linked:
            reads = list(encoder.reads)
            for number, spec in enumerate(reads):
                if found := _column(encoder, spec, encoders, item_inputs):
                    parent, field = found
                    reads[number] = _reading(spec.input, visit(parent, (*path, encoder.name)), field)
            linked[encoder.name] = replace(encoder, reads=tuple(reads))
        return linked[encoder.name]

    return [visit(encoder, ()) for encoder in encoders]


def parents_first(encoders: Sequence[PreparedEncoder]) -> list[PreparedEncoder]:
    by_name = {encoder.name: encoder for encoder in encoders}
    graph = {encoder.name: [parent.encoder for parent in encoder.parents] for encoder in encoders}
    return [by_name[name] for name in TopologicalSorter(graph).static_order()]


def _column(
    reader: PreparedEncoder, spec: InputSpec, encoders: Sequence[PreparedEncoder], item_inputs: Collection[str]
) -> tuple[PreparedEncoder, str] | None:
    """The encoder and the field that `spec` names, if any."""
    if spec.form != "tensor" or reader.kind not in _OPEN_ENDED:
        return None
    # Functions are keyed on the source's own tensors, as release 1 had it. So are a scene's pictures.
    if spec.input in item_inputs and (reader.kind == "function" or "views" in reader.settings):
        return None
    for encoder in encoders:
        for field in encoder.columns:
            if encoder.column(field) == spec.input:
                return encoder, field
    if spec.input in item_inputs:
        return None
    others = [own for own in encoders if own is not reader and MAIN in own.columns]
    owners = [own for own in others if spec.input.startswith(f"{own.name}_")]
    owner = max(owners, key=lambda own: len(own.name), default=None)
    return None if owner is None else (owner, spec.input.removeprefix(f"{owner.name}_"))


def _reading(column: str, encoder: PreparedEncoder, field: str) -> InputSpec:
    unpacked = encoder.unpacked_dtype if encoder.codec == "int8" else None
    parent = Parent(encoder.name, field, encoder.varies, encoder.encodes_empty, unpacked)
    return InputSpec(column, "column", parent=parent)
