"""Tables as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from prebake.media import limits
from prebake.media.limits import Unusable
from prebake.sources.fields import FAULT, FILE_COLUMNS, column_key, names_a_picture

_DELIMITERS = "\t;,|"
_TITLE_ROWS = 30
_OPENING = 1 << 16  # the characters that are searched for a header
_WHOLE = re.compile(r"0|-?[1-9]\d{0,38}", re.ASCII)  # up to 128 bits. 007 stays text
_NO_NUMBER = re.compile(r"nan|n/?a|null|none|#[a-z/0]+[!?]?", re.IGNORECASE)  # among numbers, a gap
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,38})(\.\d+)?([eE][-+]\d{1,3})?", re.ASCII)


class Cell(str):
    """Text that may stand for a number. A caption never does."""

    decimal_comma = False


class _CommaCell(Cell):
    decimal_comma = True


class Header(NamedTuple):
    delimiter: str
    skip: int  # how many rows precede the data
    names: list[str]


class _Row(NamedTuple):
    line: int
    cells: list[str]
    rest: str  # as typed, after the first cell


def _rows(text: str, delimiter: str, strict: bool, quoted: bool = True) -> Iterator[_Row]:
    """Each row that is not empty."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    first_cell = re.compile(rf' *(?:"[^"]*")*[^{delimiter}]*.?' if quoted else r"[^\t]*.?")
    lines = io.StringIO(text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict, quoting=quoting)
    line, start = 1, 0
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                if strict and reader.line_num > line and _swallows_rows(row, delimiter):
                    raise csv.Error
                as_typed = text[start : lines.tell()]
                yield _Row(line, row, first_cell.sub("", as_typed, count=1).rstrip("\n"))
            line = reader.line_num + 1
            start = lines.tell()
    except csv.Error as error:
        if "field limit" in str(error):
            raise Unusable(f"line {line} has a value of more than {limits.CAPTION_BYTES:,} characters") from error
        raise Unusable(f'line {line} has a stray or unclosed quote. Inside a quoted value, write it as ""') from error


def _swallows_rows(row: list[str], delimiter: str) -> bool:
    """Whether a value of several lines is really an open quote, closed by a stray one some rows later."""
    column = next((at for at, cell in enumerate(row) if names_a_picture(cell) and "\n" not in cell), None)
    for at, cell in enumerate(row):
        head, *later = (line.split(delimiter) for line in cell.split("\n"))
        if column is None:  # names without extensions
            if later and delimiter == "\t" and all(len(cells) == len(row) for cells in later):
                return True
        elif later:
            # Where the name of a swallowed row's picture would stand.
            places = [(cells, column) for cells in later]
            if column > at:
                places.append((head, column - at))
            if any(len(cells) > max(place, 1) and names_a_picture(cells[place]) for cells, place in places):
                return True
    return False


def find_header(text: str) -> Header | None:
    """By whichever delimiter gives the most convincing one."""
    ranked: dict[tuple[int, int], Header] = {}
    for delimiter in _DELIMITERS:
        if found := _header_by(delimiter, text[:_OPENING]):
            rank, header = found
            ranked.setdefault(rank, header)
    return ranked[max(ranked)] if ranked else None


def _header_by(delimiter: str, text: str) -> tuple[tuple[int, int], Header] | None:
    """A header and its rank. One with a known name wins by its width, and any other by a short first cell."""
    rows = [row.cells for row in islice(_rows(text, delimiter, strict=False), _TITLE_ROWS)]
    for at, row in enumerate(rows):
        if any(column_key(cell) in FILE_COLUMNS for cell in row):
            return (2, len(row)), Header(delimiter, at + 1, row)
        if len(row) > 1 and any(map(names_a_picture, row)):
            rank = 1, -len(row[0])
            above = rows[at - 1] if at else []
            if len(above) == len(row) and all(above):
                return rank, Header(delimiter, at, above)
            if names_a_picture(row[0]):
                return rank, Header(delimiter, at, ["file_name", "caption"])
            return None
    return None


def parse_delimited(text: str) -> list[dict[str, Any]]:
    """Raises Unusable. A row that cannot be matched to the header has its reason under FAULT."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.CAPTION_BYTES))
    found = find_header(text)
    if found is None:
        raise Unusable("no column names the pictures. Give the table a header, such as file_name,caption")
    delimiter, skip, header = found
    rows = _all_rows(text, delimiter)
    if not skip or rows[skip - 1].cells != header:
        header = _unnamed_columns(rows[skip:], delimiter) or header
    while not header[-1].strip():
        header.pop()
    names = [name.strip() for name in header]
    keys = [column_key(name) for name in names if name]
    for key in keys:
        if key and keys.count(key) > 1:
            raise Unusable(f"two columns are called {key}. Rename one")
    # Joined files repeat their header.
    return [_record(row, names, delimiter) for row in rows[skip:] if row.cells[: len(header)] != header]


def _all_rows(text: str, delimiter: str) -> list[_Row]:
    try:
        return list(_rows(text, delimiter, strict=True))
    except Unusable:
        if delimiter != "\t":
            raise
        return list(_rows(text, delimiter, strict=True, quoted=False))  # many tab-separated files know no quoting


def _record(row: _Row, names: list[str], delimiter: str) -> dict[str, Any]:
    cell = _CommaCell if delimiter == ";" else Cell
    cells = row.cells
    while len(cells) > len(names) and not cells[-1].strip():
        cells.pop()
    record: dict[str, Any] = {name: cell(value.strip()) for name, value in zip(names, cells, strict=False) if name}
    if len(cells) <= len(names):
        return record
    if len(names) == 2 and names_a_picture(cells[0]) and not _is_divided(row.rest, delimiter):
        # With one column after the name, an unquoted delimiter can only be part of it.
        record[names[1]] = cell(row.rest.rstrip(delimiter + " ").strip())
    else:
        counts = f"{len(cells)} values for {len(names)} columns"
        record[FAULT] = f"line {row.line} has {counts}. Quote the one with {delimiter!r}"
    return record


def _is_divided(rest: str, delimiter: str) -> bool:
    """Whether the delimiters after a row's second cell are surely no part of a caption."""
    return delimiter == "\t" or rest.lstrip().startswith('"')


def _unnamed_columns(rows: list[_Row], delimiter: str) -> list[str] | None:
    """Names for a table with no header, or None if all that follows each picture's name is its caption."""
    wide = [row for row in rows if any(cell.strip() for cell in row.cells[2:])]
    if not wide:
        return None
    width = max(len(row.cells) for row in wide)
    columns = [[row.cells[at].strip() for row in rows if at < len(row.cells)] for at in range(1, width)]
    texts = [at for at, cells in enumerate(columns) if _holds_text(cells)]
    # Numbers that follow a comma and a space, where the name's comma has none, are prose: "Paris, 1920".
    prose = all(row.rest[:1] not in ' "' and delimiter not in row.rest.replace(f"{delimiter} ", "") for row in wide)
    if prose:
        return None
    even = all(len(row.cells) == width for row in rows)
    numbers = even and any(any(cells) for at, cells in enumerate(columns) if at not in texts)
    sure = numbers or any(_is_divided(row.rest, delimiter) for row in wide)
    # In prose a space follows, but for the comma of 10,000.
    tight = re.compile(rf"(?!(?<=\d),\d{{3}}(?![\d.]))[{delimiter}](?! )")
    scored = all(len(row.cells) > 2 and _DECIMAL.fullmatch(row.cells[-1].strip()) for row in rows)
    if not (sure or scored or all(tight.search(row.rest) for row in rows)):
        return None
    if len(texts) > 1:
        texts = [at for at in texts if any(" " in cell for cell in columns[at])]
    if not (sure and even and len(texts) == 1):
        raise Unusable(
            f"it has no header, and line {wide[0].line} has {len(wide[0].cells)} values, so its caption is unsure. "
            "Add a header that names every column, or file_name,caption if all after the name is the caption"
        )
    names = ["caption" if at in texts else f"column_{at + 2}" for at in range(width - 1)]
    return ["file_name", *names]


def _holds_text(cells: list[str]) -> bool:
    """As opposed to numbers or booleans. Cells that are all empty hold neither."""
    return any(type(value) is str for value in typed([_CommaCell(cell) for cell in cells]))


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
        kind = float if all(_fits_a_float(text) for text in texts if text) else Decimal
        return [kind(text) if text else None for text in texts]
    if all(text.lower() in ("true", "false") for text in filled):
        return [text.lower() == "true" if text else None for text in texts]
    return [str(value) if value else None for value in values]


def _fits_a_float(text: str) -> bool:
    """A long id does not, nor does a timestamp with nanoseconds."""
    number = float(text)
    if 0 < abs(number) < 1e6:  # nine decimal places are kept, and no score is meant more exactly
        return True
    if len(text) <= 15 and "e" not in text.lower():
        return True
    # Programs print a float with the fewest digits that identify it, or with a fixed number of them.
    exact = Decimal(text)
    return exact in (Decimal(repr(number)), Decimal(f"{number:.{len(exact.as_tuple().digits) - 1}e}"))
