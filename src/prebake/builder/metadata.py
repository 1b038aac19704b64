"""How each name of the metadata is stored: as an Arrow type where one gives its values back, or else as JSON text."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain, filterfalse
from typing import Any
from uuid import UUID

import pyarrow as pa

from prebake.builder.rows import RowPart, Rows
from prebake.media import limits
from prebake.media.text import storable
from prebake.sources.base import Scan
from prebake.store.format.values import ENCODING, JSON, SPARSE, python_values, text_column

_MOST_CELLS = 32  # Arrow keeps a cell for every gap, so it is used for at most this many cells a value
_ARROW_DEPTH = 60  # Arrow refuses to write a column of 64 levels
_KINDS = (bool, int, float, str, bytes, list, dict, datetime, date, time, timedelta, Decimal, UUID)  # subclasses first
_MISFITS = (pa.ArrowException, ArithmeticError, ValueError, TypeError, LookupError)


class Metadata:
    """The columns that a build's metadata will have. They follow from all the rows, wherever the parts were cut."""

    def __init__(self, rows: Rows, scan: Scan) -> None:
        places = _survey(rows)
        # Every batch has `is_reg`, and a name with no values at all costs nothing.
        counts = {name: place.count for name, place in places.items() if name != "is_reg"}
        rare = [name for name, count in counts.items() if 0 < count * limits.RARE_NAME < len(rows)]
        self._rare = set(rare if len(rare) > limits.RARE_COLUMNS else ())
        self._types = {name: place.column_type(len(rows)) for name, place in places.items() if name not in self._rare}
        self._names = list(places)
        self.columns = list(self._types)
        self._sparse = "sparse"
        if self._rare:
            while self._sparse in places:
                self._sparse = f"meta_{self._sparse}"
            self._names.append(self._sparse)
            self.columns.append(self._sparse)
            rows.metadata_names[self._sparse] = None  # or else the next build would report the column as lost
            scan.warn("metadata", f"{len(rare):,} names that few rows have share one column of dicts, {self._sparse}")

    def stored_names(self, taken: Collection[str]) -> dict[str, str]:
        """What each name is stored as."""
        stored = {}
        given = set(self._names)
        for name in self._names:
            free = storable(name)
            while free in taken or (free != name and free in given):
                free = f"meta_{free}"
            stored[name] = free
        return stored

    def arrays(self, part: RowPart, stored_names: Mapping[str, str]) -> Iterator[tuple[Any, Any]]:
        """The Arrow field and array of each of `columns`."""
        records = [own or {} for own in part.items.metadata()] if self.columns else []
        for name, kind in self._types.items():
            column = f"meta:{stored_names[name]}"
            if kind is None:
                yield _as_json(column, [record.get(name) for record in records], JSON)
            elif pa.types.is_null(kind):
                yield pa.field(column, kind), pa.nulls(len(records))
            else:
                array = pa.array([record.get(name) for record in records], kind)
                yield pa.field(column, kind), array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        if self._rare:
            dicts = [
                {stored_names[name]: value for name, value in own.items() if value is not None and name in self._rare}
                for own in records
            ]
            yield _as_json(f"meta:{stored_names[self._sparse]}", dicts, SPARSE)


def _as_json(column: str, values: Sequence[Any], encoding: str) -> tuple[Any, Any]:
    return pa.field(column, pa.large_string(), metadata={ENCODING: encoding}), text_column(values)


def _survey(rows: Rows) -> dict[str, "_Place"]:
    places = {name: _Place(0) for name in rows.metadata_names}
    if not places:
        return places
    for _, part in rows:
        found = defaultdict(list)
        for record in filter(None, part.items.metadata()):
            for name, value in record.items():
                if value is not None:
                    found[name].append(value)
        for name, values in found.items():
            places[name].add(values)
    return places


class _Place:
    """What has stood in one column, or in one field or the elements of another place."""

    __slots__ = ("_children", "_depth", "_examples", "_fits", "_kinds", "count")

    def __init__(self, depth: int) -> None:
        self.count = 0
        self._depth = depth
        self._fits = True  # until no Arrow type can give these values back
        self._kinds: set[type] = set()
        self._children: dict[str, _Place] = {}  # a dict's fields, or a list's one "item"
        self._examples: list[Any] = []  # a type that holds these holds all

    def add(self, values: Sequence[Any]) -> None:
        self.count += len(values)
        if not self._fits:
            return
        types = set(map(type, values))
        if type(None) in types:
            types.remove(type(None))
            values = [value for value in values if value is not None]
        if not values:
            return
        is_first = not self._kinds
        self._kinds.update(map(_kind, types))
        try:
            self._fits = self._take(values, is_first)
        except _MISFITS:
            self._fits = False
        if not self._fits:
            self._children, self._examples = {}, []

    def _take(self, values: Sequence[Any], is_first: bool) -> bool:
        if self._kinds == {int, float}:
            # Scores and boxes stay numbers that Arrow can work on, although JSON writers drop the ".0".
            whole = [value for value in chain(self._examples, values) if isinstance(value, int)]
            self._examples = [0.5, min(whole), max(whole)]
            return True
        if len(self._kinds) > 1 or self._depth > _ARROW_DEPTH:
            return False
        (kind,) = self._kinds
        if kind is list:
            if is_first:
                self._children["item"] = _Place(self._depth + 1)
            self._children["item"].add(list(chain.from_iterable(values)))
        elif kind is dict:
            # A struct cannot tell an absent key from None.
            keys, *others = set(map(frozenset, values))
            if others or not all(isinstance(key, str) and storable(key) == key for key in keys):
                return False
            if is_first:
                self._children = {key: _Place(self._depth + 1) for key in values[0]}
            if keys != self._children.keys():
                return False
            for key, child in self._children.items():
                child.add([value[key] for value in values])
        else:
            self._examples = _examples(kind, [*self._examples, *values])
        return kind is not object and all(child._fits for child in self._children.values())

    def column_type(self, rows: int) -> Any:
        """None stands for JSON text."""
        if not self._fits or self._cells(rows) > _MOST_CELLS * (rows + self._values()):
            return None
        try:
            kind = self._type()
        except _MISFITS:
            return None
        return pa.large_string() if pa.types.is_string(kind) else kind

    def _values(self) -> int:
        return self.count + sum(child._values() for child in self._children.values())

    def _cells(self, slots: int) -> int:
        """A struct that is null still has a cell in each of its fields."""
        is_list = self._kinds == {list}
        return slots + sum(child._cells(child.count if is_list else slots) for child in self._children.values())

    def _type(self) -> Any:
        if self._kinds == {list}:
            return pa.list_(self._children["item"]._type())
        if self._kinds == {dict}:
            return pa.struct([(key, child._type()) for key, child in self._children.items()])
        kind = pa.array(self._examples).type
        if any(getattr(example, "nanosecond", 0) for example in self._examples):
            kind = pa.timestamp("ns", kind.tz)
        if not all(map(_is_same, self._examples, python_values(pa.array(self._examples, kind)))):
            raise ValueError(f"{kind} changes a value")
        return kind


def _kind(given: type) -> type:
    if issubclass(given, tuple):
        return list
    return next((kind for kind in _KINDS if issubclass(given, kind)), object)


def _examples(kind: type, values: list[Any]) -> list[Any]:
    """The few that are hardest to hold. Raises one of _MISFITS if they cannot share a type."""
    if kind is str:
        for text in filterfalse(str.isascii, values):
            text.encode()  # Arrow's text is UTF-8, which has no lone surrogates
    if kind in (str, float, bool, bytes, UUID, object):
        return values[:1]
    if kind in (datetime, time) and len({str(value.tzinfo) for value in values}) > 1:
        raise ValueError("a column has one zone")
    if kind is Decimal and len({value.as_tuple().exponent for value in values}) > 1:
        raise ValueError("a column has one number of decimal places")
    examples = [min(values), max(values)]
    if kind in (datetime, timedelta):
        unit = "nanosecond" if kind is datetime else "nanoseconds"  # as pandas' subclasses call it
        examples.append(max(values, key=lambda value: getattr(value, unit, 0)))
    return examples


def _is_same(given: Any, stored: Any) -> bool:
    if isinstance(given, datetime | time | Decimal):  # which are equal in other zones, or with other places
        return str(given) == str(stored)
    return isinstance(given, float) or bool(given == stored)
