"""What caption dropout replaces, and saying so when that is too little."""

import logging
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from prebake.errors import InputError, listed
from prebake.store.format.schema import Column, Content
from prebake.store.tensor import Array
from prebake.transforms.base import Batch

Value = torch.Tensor | float | None

_log = logging.getLogger("prebake")
# A source's tensors come with nothing but a name. These names surely mean text.
_EMBEDDING = re.compile(
    r"(text|prompt|caption)(_pooled|_emb(ed(ding)?)?s?)?(_\d)?"
    r"|pooled_(prompt_embeds|text|projections)|encoder_hidden_states|ehs"
)
# And these may.
_TEXT_LIKE = re.compile(r"(^|_)(text|txt|prompt|caption|t5|ehs|encoder_hidden|input_ids)(s?$|s?_|\d)")


def replacements(contents: Sequence[Content], names: Sequence[str], unconditional: str, given: Any) -> dict[str, Value]:
    """What dropped rows get, by column, besides what the encoders stored for them. None leaves a column as it is."""
    if given is not None and not isinstance(given, Mapping):
        raise InputError(f"dropout_values must be a dict, such as {{'text': 0}}, not {type(given).__name__}.")
    columns = {column.name: column for column in contents[0].columns if column.name in names}
    values: dict[str, Value] = {}
    for name, value in (given or {}).items():
        if name not in names:
            raise InputError(f"dropout_values names {name!r}, which is not among the columns: {listed(names, 40)}.")
        values[name] = _checked(name, columns.get(name), value)
    if unconditional == "zeros":
        for column in columns.values():
            if _is_unexplained(column) and _EMBEDDING.fullmatch(column.name):
                values.setdefault(column.name, 0)
    return values


def _checked(name: str, column: Column | None, value: Any) -> Value:
    if value is None:
        if column and column.textual:
            raise InputError(f"dropout_values cannot spare {name}, which is text. Leave it out of columns.")
        return None
    if column is None and name != "label":
        raise InputError(f"dropout_values can replace tensor columns and label. Change {name} in a transform.")
    if isinstance(value, Real):
        return value  # type: ignore[return-value]
    if not isinstance(value, torch.Tensor):
        raise InputError(f"dropout_values[{name!r}] must be a number, a tensor or None, not {type(value).__name__}.")
    shape = column.shape if column else []
    fits = value.ndim == len(shape) and all(side in (None, own) for side, own in zip(shape, value.shape, strict=True))
    if column and not column.padding and None in shape:
        raise InputError(f"{name} differs in shape between buckets, so its dropout value must be a number.")
    if not fits or (column and column.padding and column.padding.exact and len(value) > column.padding.length):
        sides = ", ".join("any" if side is None else str(side) for side in shape)
        raise InputError(f"dropout_values[{name!r}] must be one row, of shape ({sides}), not {tuple(value.shape)}.")
    return value.detach().to("cpu", copy=True)


def check_replaceable(
    contents: Sequence[Content], names: Sequence[str], unconditional: str, values: Mapping[str, Value]
) -> None:
    for content in contents:
        with_empty = {record.name for record in content.encoders if record.empty_key}
        for column in content.columns:
            if not column.textual or column.name not in names or column.name in values:
                continue
            if uses_dropout_caption(content, unconditional) and column.varies in ("caption", "both"):
                continue
            if not is_zeroed(content, column, unconditional) and column.encoder not in with_empty:
                raise InputError(
                    f"{column.name} has no entry for the empty caption, so caption dropout cannot replace it. "
                    "Pass unconditional='zeros', give its value in dropout_values, or leave it out of columns."
                )


def uses_dropout_caption(content: Content, unconditional: str) -> bool:
    """Whether a dropped row gets its own last caption, and not the empty one that all rows share."""
    return content.dropout_caption is not None and unconditional in ("auto", content.dropout_caption)


def is_zeroed(content: Content, column: Column, unconditional: str) -> bool:
    if unconditional != "auto":
        return column.textual and unconditional == "zeros"
    keeps_trigger = content.dropout_caption == "trigger" and column.varies in ("caption", "both")
    return column.textual and column.unconditional == "zeros" and not keeps_trigger


def warn_if_idle(
    contents: Sequence[Content], names: Sequence[str], unconditional: str, values: Mapping[str, Value], flagged: bool
) -> None:
    """Warnings and not errors, since a program may act on `dropped` itself. `flagged` says that it asked for that."""
    captioned = any(content.captioned for content in contents)
    columns = [column for column in contents[0].columns if column.name in names]
    replaced = [name for name, value in values.items() if value is not None]
    replaced += [
        column.name
        for column in columns
        if column.textual and (captioned or is_zeroed(contents[0], column, unconditional))
    ]
    unexplained = [
        column for column in columns if _is_unexplained(column) and column.shape and column.name not in values
    ]
    metadata = [name for name in names if name not in values and any(name in content.metadata for content in contents)]
    kept = [name for name in [*(column.name for column in unexplained), *metadata] if _may_be_text(name)]
    if not kept and not replaced and not values:
        # With no sign of which is the text, any of them may be.
        kept = [column.name for column in unexplained if not column.name.endswith("mask")]
    if kept:
        _log.warning(
            "caption_dropout leaves %s unchanged. If that is text, say what a dropped row gets: "
            "dropout_values={%r: 0}, or the empty caption's tensor. If not, pass dropout_values={%r: None}.",
            listed(kept),
            kept[0],
            kept[0],
        )
    elif not replaced and not flagged and not (captioned and "caption" in names):
        _log.warning(
            "caption_dropout replaces nothing, since %s. It only sets `dropped`; name that in columns if you use it.",
            "columns has neither caption nor a text column" if captioned else "the cache has no captions",
        )


def _is_unexplained(column: Column) -> bool:
    """Stored as a source gave it, or computed from such a tensor."""
    return column.role == "tensor" and column.varies == "row"


def _may_be_text(name: str) -> bool:
    return bool(_EMBEDDING.fullmatch(name) or _TEXT_LIKE.search(name.lower())) and not name.endswith("mask")


class Replacer:
    """Writes given values over the dropped rows of a batch."""

    def __init__(self, values: Mapping[str, Value], columns: Sequence[Column]) -> None:
        self._values = {name: value for name, value in values.items() if value is not None}
        self._paddings = {column.name: column.padding for column in columns if column.padding}

    def lengths(self, lengths: Mapping[str, int]) -> Mapping[str, int]:
        """What ragged columns are padded to, with room for their values."""
        widened = dict(lengths)
        for name, value in self._values.items():
            if name in self._paddings and isinstance(value, torch.Tensor):
                widened[name] = max(widened[name], len(value))
        return widened

    def apply(self, batch: Batch, dropped: Array) -> None:
        rows = torch.from_numpy(dropped)
        for name, value in self._values.items():
            if name not in batch:  # a reference that these rows lack
                continue
            tensor = batch[name]
            padding = self._paddings.get(name)
            if not isinstance(value, torch.Tensor):
                tensor[rows] = value
            elif padding is None:
                tensor[rows] = value.to(tensor)
            else:
                tensor[rows] = 0
                tensor[rows, : len(value)] = value.to(tensor)
                if padding.mask:
                    batch[padding.mask][rows] = torch.arange(tensor.shape[1], device="cpu") < len(value)
