"""What a table's rows say of pictures: which column is the file, the caption, a companion or metadata."""

import ast
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from prebake.errors import listed
from prebake.media import limits
from prebake.media.limits import Unusable
from prebake.sources import fields
from prebake.sources.base import Scan
from prebake.sources.captions.delimited import typed
from prebake.sources.inputs import Input
from prebake.sources.paths import Place, tidy
from prebake.sources.references import by_input, reference_columns

_ANSWERS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


@dataclass(slots=True)
class Entry:
    """What a file says of the picture that it calls `name`."""

    name: str
    captions: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    companions: dict[str, str | Input] = field(default_factory=dict)  # a mask, control or reference, or its name
    fault: str | None = None
    mentions: dict[str, list[str]] | None = None  # the names of other files, by column


def unstored(label: str, column: str) -> str:
    """The warning for a file that is only mentioned."""
    return f"ignored: an input of a row of {label} ({column}), which is not stored"


class Pairings:
    """Entries that give one picture different companions are rows of their own, since each caption fits one."""

    def __init__(self) -> None:
        self._named: dict[str, list[dict[str, str]]] = {}  # by picture

    def id_for(self, id: str, entry: Entry) -> str:
        named = {role: tidy(given) for role, given in entry.companions.items() if isinstance(given, str)}
        if not named:
            return id
        earlier = self._named.setdefault(id, [])
        if named not in earlier:
            earlier.append(named)
        number = earlier.index(named) + 1
        return id if number == 1 else f"{id} ({number})"


def entries_of(
    records: list[dict[str, Any]],
    path: Place,
    scan: Scan,
    caption_column: str | None,
    guess: bool,
    asked_references: Sequence[str] | None,
) -> list[Entry]:
    if not records:
        raise Unusable("it has no rows")
    every_name = dict.fromkeys(name for record in records for name in record)
    spellings = {name: fields.column_key(name) for name in every_name}
    first = {key: name for name, key in reversed(spellings.items()) if name != fields.FAULT}
    if len(first) < len(spellings.keys() - {fields.FAULT}):  # rows that spell a column in different ways
        records = [{first.get(spellings[name], name): value for name, value in record.items()} for record in records]
    rare = _rare_names(records, caption_column)
    columns = {name: [record.get(name) for record in records] for name in reversed(first.values()) if name not in rare}
    references = _take_references(columns, scan, asked_references)
    texts = [name for name, values in columns.items() if all(isinstance(value, str | None) for value in values)]
    paths = _path_columns({name: columns[name] for name in texts})
    companions = {
        role: columns.pop(name)
        for role, known in fields.COMPANION_COLUMNS.items()
        if (name := fields.find_column(paths, known))
    }
    paths = [name for name in paths if name in columns]
    file = _file_column(columns, paths, path, scan)
    names = columns.pop(file)
    for other in paths:  # a table of pictures and videos may have a column for each
        if other != file and fields.column_key(other) in fields.FILE_COLUMNS:
            names = [name or spare for name, spare in zip(names, columns[other], strict=True)]
    caption = fields.find_column(columns, fields.CAPTION_COLUMNS, caption_column)
    free = [name for name in texts if name in columns and name not in paths]
    free = [name for name in free if fields.column_key(name) not in ("label", "split", "is_reg")]
    free = [name for name in free if any(isinstance(value, str) for value in typed(columns[name]))]
    if caption is None and free and not guess:
        scan.note(f"{path.name}: the pictures' own caption files are used, not {listed(free)} (see --caption-column)")
    elif caption is None and len(free) == 1:
        caption = free[0]
    elif caption is None and free:
        scan.warn(path.name, f"its caption could be any of {listed(free)}. Name one (--caption-column)")
    captions = columns.pop(caption) if caption else [None] * len(records)
    mentioned = {name: list(map(_file_names, values)) for name, values in columns.items() if _share_of_files(values)}
    columns = {name: typed(values) for name, values in columns.items()}
    if marks := fields.find_column(columns, ["is_reg"]):  # trainers act on it, and would take "no" for true
        columns["is_reg"] = [_ANSWERS.get(str(mark).strip().lower(), mark) for mark in columns[marks]]
    kept = f"; {listed(list(columns))} as metadata" if columns else ""
    seen = f", references from {listed(list(references))}" if references else ""
    scan.note(f"{path.name}: pictures named by {file}{seen}, captions from {caption or 'no column'}{kept}")
    entries = [
        Entry(
            name="" if name is None else str(name),
            captions=captions[row],
            metadata={column: values[row] for column, values in columns.items()}
            | {column: value for column, value in records[row].items() if column in rare},
            companions={role: str(values[row]) for role, values in companions.items() if values[row]},
            fault=records[row].get(fields.FAULT),
            mentions={column: values[row] for column, values in mentioned.items()} or None,
        )
        for row, name in enumerate(names)
    ]
    if not references:
        return entries
    cells = (dict(zip(references, own, strict=True)) for own in zip(*references.values(), strict=True))
    return list(map(_with_references, entries, cells))


def _with_references(entry: Entry, cells: Mapping[str, Any]) -> Entry:
    try:
        named = by_input({column: _names(cell) for column, cell in cells.items()})
    except Unusable as error:
        return replace(entry, fault=entry.fault or str(error))
    return replace(entry, companions=entry.companions | {role: str(name) for role, name in named.items()})


def _take_references(columns: dict[str, list[Any]], scan: Scan, asked: Sequence[str] | None) -> dict[str, list[Any]]:
    if not (asked or scan.references):
        return {}
    names = [name for name, values in columns.items() if asked or _names_files(values)]
    return {name: columns.pop(name) for name in reference_columns(names, scan.references, asked)}


def _names(cell: Any) -> Any:
    """A CSV file has a list as its text."""
    if isinstance(cell, str) and cell.strip().startswith("[") and cell.strip().endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return ast.literal_eval(cell.strip())  # which reads the lists of pandas and of JSON alike
    return cell


def _rare_names(records: list[dict[str, Any]], caption_column: str | None) -> set[str]:
    """Those that stay with their rows, if a list for each would take rows x names."""
    known = {
        *fields.FILE_COLUMNS,
        *fields.CAPTION_COLUMNS,
        "label",
        "split",
        fields.column_key(fields.FAULT),
        fields.column_key(caption_column),
    }
    known.update(*fields.COMPANION_COLUMNS.values())
    counts = Counter(name for record in records for name in record)
    rare = {name for name, count in counts.items() if limits.RARE_NAME * count < len(records)}
    rare = {name for name in rare if fields.column_key(name) not in known}
    return rare if len(rare) > limits.RARE_COLUMNS else set()


def _file_column(columns: Mapping[str, list[Any]], paths: list[str], table: Place, scan: Scan) -> str:
    """`paths` are the columns that name pictures or videos."""
    file = fields.find_column(paths or columns, fields.FILE_COLUMNS) or next(iter(paths), None)
    if file is None:
        raise Unusable(f"no column names the pictures. Call one file_name; it has {listed(list(columns))}")
    video = fields.find_column(paths, ("video_path", "video"))
    if not video or not fields.column_key(file).startswith(("image", "img")):
        return file
    # Beside a video that is here, and that is wanted, a picture is its first frame.
    first = next(filter(fields.names_a_video, columns[video]), None)
    if not first or not (table.parent / tidy(first)).exists():
        return file
    if not scan.wants_clips:
        scan.warn(table.name, f"its targets are those of the column {file}. For those of {video}, give --frames")
    return video if scan.wants_clips else file


def _path_columns(texts: Mapping[str, list[Any]]) -> list[str]:
    """Those that name pictures or videos. One caption may end like a file's name, so most values must."""
    known = set(fields.FILE_COLUMNS).union(*fields.COMPANION_COLUMNS.values())
    shares = {name: _share_of_files(values) for name, values in texts.items()}
    likely = [name for name, share in shares.items() if share > (0 if fields.column_key(name) in known else 0.5)]
    return likely or [name for name, share in shares.items() if share]


def _names_files(values: list[Any]) -> bool:
    """An address only says where a picture came from."""
    names = (name for value in islice(filter(None, values), 100) for name in _file_names(_names(value)))
    return any("://" not in name for name in names)


def _share_of_files(values: list[Any]) -> float:
    """Among the first few that are filled."""
    some = list(islice((value for value in values if value is not None and value != ""), 100))
    return sum(bool(_file_names(value)) for value in some) / max(len(some), 1)


def _file_names(value: Any) -> list[str]:
    return list(filter(fields.names_a_picture, value if isinstance(value, list) else [value]))
