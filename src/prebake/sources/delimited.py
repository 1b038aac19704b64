"""Tables as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from prebake.media import limits
from prebake.media.limits import Unusable
from prebake.sources.fields import FAULT, FILE_COLUMNS, column_key, names_a_picture

_DELIMITERS = "\t;,|"
_TITLE_ROWS = 30
_WHOLE = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)  # so that 007 stays text
_NO_NUMBER = re.compile(r"nan|n/?a|null|none|#[a-z/0]+[!?]?", re.IGNORECASE)  # among numbers, a gap
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d{1,3})?", re.ASCII)


class Cell(str):
    """Text that may stand for a number. A caption never does."""

    decimal_comma = False


class _CommaCell(Cell):
    decimal_comma = True


def _rows(text: str, delimiter: str, strict: bool, quoted: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, and its line."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict, quoting=quoting)
    line = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise Unusable(f"line {line} has a value of more than {limits.CAPTION_BYTES:,} characters") from error
        raise Unusable(f'line {line} has a stray or unclosed quote. Inside a quoted value, write it as ""') from error


def find_header(text: str) -> tuple[str, int, list[str]] | None:
    """The delimiter, how many rows precede the data, and the columns' names."""
    found = []
    for delimiter in _DELIMITERS:
        rows = [row for _, row in islice(_rows(text[: 1 << 16], delimiter, False), _TITLE_ROWS)]
        for at, row in enumerate(rows):
            if any(column_key(cell) in FILE_COLUMNS for cell in row):
                found.append((2, len(row), delimiter, at + 1, row))
                break
            if len(row) > 1 and any(map(names_a_picture, row)):
                if at and len(rows[at - 1]) == len(row) and all(rows[at - 1]):
                    found.append((1, -len(row[0]), delimiter, at, rows[at - 1]))
                elif names_a_picture(row[0]):
                    found.append((1, -len(row[0]), delimiter, at, ["file_name", "caption"]))
                break
    return max(found, key=lambda each: each[:2])[2:] if found else None


def parse_delimited(text: str) -> list[dict[str, Any]]:
    """Raises Unusable. A row that cannot be matched to the header has its reason under FAULT."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.CAPTION_BYTES))
    layout = find_header(text)
    if layout is None:
        raise Unusable("no column names the pictures. Give the table a header, such as file_name,caption")
    delimiter, skip, header = layout
    try:
        rows = list(_rows(text, delimiter, True))
    except Unusable:
        if delimiter != "\t":
            raise
        rows = list(_rows(text, delimiter, True, quoted=False))  # many tab-separated files know no quoting
    while not header[-1].strip():
        header.pop()
    names = [name.strip() for name in header]
    keys = [column_key(name) for name in names if name]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise Unusable(f"two columns are called {twice}. Rename one")
    cell, records = _CommaCell if delimiter == ";" else Cell, []
    for line, row in rows[skip:]:
        if row[: len(header)] == header:
            continue  # joined files repeat their header
        while not row[-1].strip() and len(row) > len(names):
            row.pop()
        record: dict[str, Any] = {name: cell(value.strip()) for name, value in zip(names, row, strict=False) if name}
        if len(row) > len(names) == 2 and names_a_picture(row[0]):
            # With one column after the name, an unquoted delimiter can only be part of it.
            record[names[1]] = cell((delimiter + " " * (delimiter in ",;")).join(row[1:]).strip())
        elif len(row) > len(names):
            record[FAULT] = (
                f"line {line} has {len(row)} values for {len(names)} columns. Quote the one with {delimiter!r}"
            )
        records.append(record)
    return records


def typed(values: list[Any]) -> list[Any]:
    """A column of cells as numbers or booleans, if every one that is filled is so. Other values pass."""
    filled = [value for value in values if value not in (None, "")]
    if not filled or not all(isinstance(value, Cell) for value in filled):
        return values
    texts = [value.replace(",", ".") if value and value.decimal_comma else value for value in values]
    if any(_DECIMAL.fullmatch(text) for text in texts if text):
        texts = [None if not text or _NO_NUMBER.fullmatch(text) else text for text in texts]
    if all(_WHOLE.fullmatch(text) for text in texts if text):
        return [int(text) if text else None for text in texts]
    if all(_DECIMAL.fullmatch(text) for text in texts if text):
        return [float(text) if text else None for text in texts]
    if all(text.lower() in ("true", "false") for text in filled):
        return [text.lower() == "true" if text else None for text in texts]
    return [str(value) if value else None for value in values]
