"""Which of a table's or a sample's columns of pictures are references."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from prebake.errors import InputError, listed
from prebake.media.limits import Unusable
from prebake.sources import fields
from prebake.sources.base import References
from prebake.store.format.schema import reference_name

_NUMBERED = re.compile(r"(.+?)(s?)(?:_?(\d{1,9}))?(?:_file_name)?")
_REFERENCES = ("edit_image", "reference", "reference_image", "reference_path", "ref", "ref_image", "ref_img")
# With numbers or in the plural these are references. Otherwise they are a control, unless the model needs some.
_CONTROLS = (*fields.COMPANION_COLUMNS["control"], "source", "source_img", "src_img", "input", "input_img", "before")
_TARGETS = (*fields.IMAGE_COLUMNS, "target_image", "target_img", "output_image", "output", "edited_img", "after")


def checked_columns(given: Any) -> list[str] | None:
    """A source's `reference_columns`."""
    names = [given] if isinstance(given, str) else given
    if names is not None and not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InputError(f"reference_columns must be a list of names, not {given!r:.60}.")
    return None if names is None else list(names)


def reference_columns(
    names: Sequence[str], taken: References, asked: str | Sequence[str] | None, has_target: bool = False
) -> list[str]:
    """Those of `names` that the user asked for, or else that the build's models would take. They are in order.

    Unless it `has_target` besides, one of `names` must be left for that.
    """
    if (wanted := checked_columns(asked)) is not None:
        return list(dict.fromkeys(filter(None, (fields.find_column(names, (), name) for name in wanted))))
    if not taken:
        return []
    groups: dict[str, list[tuple[int, str]]] = defaultdict(list)
    plain = set()  # the stems that are a whole name
    for name in names:
        if found := _NUMBERED.fullmatch(fields.column_key(name)):
            stem, plural, number = found.groups()
            groups[stem].append((int(number or -1), name))
            if not (plural or number):
                plain.add(stem)
    controls = [stem for stem in _CONTROLS if stem not in plain or taken == References.ALL]
    chosen = next((groups[stem] for stem in (*_REFERENCES, *controls) if stem in groups), [])
    return [name for _, name in sorted(chosen)] if has_target or len(chosen) < len(names) else []


def roles_beside(references: Sequence[str], names: Sequence[str], asked: Mapping[str, str | None]) -> dict[str, str]:
    """`fields.picture_columns` of the columns that are no references."""
    rest = [name for name in names if name not in references]
    if not references or asked.get("image"):
        return fields.picture_columns(rest, asked)
    roles = fields.picture_columns(rest, {**asked, "image": fields.find_column(rest, _TARGETS)})
    if "image" in roles and fields.column_key(roles["image"]) in _CONTROLS:
        raise InputError(
            f"It is not clear which of {listed(names)} is the edited picture and which a reference. "
            "Name both (--image-column and --reference-column)."
        )
    return roles


def unclaimed(names: Sequence[str], asked: Mapping[str, str | None]) -> list[str]:
    """Without the columns that the user has given another role."""
    taken = {fields.column_key(name) for name in asked.values() if name}
    return [name for name in names if fields.column_key(name) not in taken]


def by_input(cells: Mapping[str, Any]) -> dict[str, Any]:
    """One row's references, from its cells of those columns. A cell may be empty, or a list. Raises Unusable."""
    values: list[Any] = []
    empty = None
    for column, cell in cells.items():
        own = [value for value in (cell if type(cell) in (list, tuple) else [cell]) if not is_empty(value)]
        if own and empty:
            raise Unusable(f"it has no {empty}, so its {column} would take that place")
        if not own:
            empty = empty or column
        values += own
    return {reference_name(number): value for number, value in enumerate(values)}


def is_empty(value: Any) -> bool:
    """pandas writes NaN for none."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())
