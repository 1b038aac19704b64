"""Files that describe many pictures: tables, JSON mappings and COCO's captions."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow as pa

from prebake._problems import Kind
from prebake.errors import InputError, NotFoundError, counted, gist, listed
from prebake.media import limits
from prebake.media.limits import Unusable
from prebake.media.text import decode_text
from prebake.sources import fields
from prebake.sources.base import Scan
from prebake.sources.captions.delimited import parse_delimited, typed
from prebake.sources.captions.json_text import parse_json_or_lines
from prebake.sources.inputs import Input
from prebake.sources.paths import Place, tidy
from prebake.store.format.values import python_records

DETECTED = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "metadata.tsv", "metadata.json", "captions.json")


@dataclass(slots=True)
class Entry:
    """What a file says of the picture that it calls `name`."""

    name: str
    captions: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    companions: dict[str, str | Input] = field(default_factory=dict)  # a mask or control, or its name
    fault: str | None = None
    mentions: dict[str, list[str]] | None = None  # the names of other files, by column


@contextmanager
def fitting_memory(path: Place) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise InputError(f"{path}: it does not fit in memory. Split it, with a table in each folder.") from error


def read_bytes(path: Place) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError as error:
        raise NotFoundError(f"{path} does not exist. Check the path.") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error


def read_text(path: Place, scan: Scan) -> str:
    """Raises Unusable."""
    with fitting_memory(path):
        content = read_bytes(path)
        if content.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise Unusable("it is a spreadsheet's own file, or an archive. Save it as CSV")
        text, warning = decode_text(content)
    if warning:
        scan.warn(path.name, warning, Kind.TEXT_ENCODING)
    return text


def one_line_each(text: str, label: str, pictures: int) -> list[str]:
    """Only a line feed ends a line: a caption may hold U+2028."""
    lines = text.removesuffix("\n").split("\n")
    while len(lines) > pictures and not lines[-1].strip():
        lines.pop()
    if len(lines) != pictures:
        found = counted(len(lines), "line")
        raise InputError(f"{label} has {found} for {counted(pictures, 'picture')}. Give one line for each.")
    return lines


def read_entries(path: Place, scan: Scan, caption_column: str | None, guess: bool = True) -> list[Entry]:
    """With `guess`, the only text column is the caption whatever its name."""
    try:
        with fitting_memory(path):
            table = _parse(path, scan)
            if is_coco(table):
                return coco_captions(table)
            return _from_records(_records(table), path, scan, caption_column, guess)
    except (Unusable, pa.ArrowException) as error:
        raise InputError(f"{path}: {gist(error)}.") from error


def _parse(path: Place, scan: Scan) -> Any:
    if path.suffix.lower() == ".parquet":
        from pyarrow import parquet

        return python_records(parquet.read_table(pa.py_buffer(read_bytes(path))))
    text = read_text(path, scan)
    if not text.strip():
        raise Unusable("the file is empty")
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return parse_json_or_lines(text) if is_json else parse_delimited(text)


def is_coco(parsed: Any) -> bool:
    return isinstance(parsed, dict) and all(isinstance(parsed.get(key), list) for key in ("images", "annotations"))


def coco_captions(parsed: dict[str, Any]) -> list[Entry]:
    try:
        entries = {str(image["id"]): Entry(image["file_name"], []) for image in parsed["images"]}
        for note in parsed["annotations"]:
            id = str(note["image_id"])
            entries.setdefault(id, Entry(f"image_id {id}", [])).captions.append(note["caption"])
    except (KeyError, TypeError) as error:
        raise Unusable(f"it is not a COCO captions file: an entry lacks {error}") from error
    return list(entries.values())


def _records(parsed: Any) -> list[dict[str, Any]]:
    if isinstance(parsed, dict):
        tables = [
            value for value in parsed.values() if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        if fields.find_column(parsed, fields.FILE_COLUMNS) and any(map(fields.names_a_picture, parsed.values())):
            parsed = [parsed]  # JSON lines, with one line
        elif len(tables) == 1 and fields.find_column(tables[0][0], fields.FILE_COLUMNS):
            parsed = tables[0]
        else:
            return [
                {**(value if isinstance(value, Mapping) else {"caption": value}), "file_name": name}
                for name, value in parsed.items()
            ]
    if not isinstance(parsed, list) or not all(isinstance(each, dict) for each in parsed):
        raise Unusable('it must map names to captions, or list records such as {"file_name": ..., "caption": ...}')
    return parsed


def _from_records(
    records: list[dict[str, Any]], path: Place, scan: Scan, caption_column: str | None, guess: bool
) -> list[Entry]:
    if not records:
        raise Unusable("it has no rows")
    spellings = {name: fields.column_key(name) for name in dict.fromkeys(name for each in records for name in each)}
    first = {key: name for name, key in reversed(spellings.items()) if name != fields.FAULT}
    if len(first) < len(spellings.keys() - {fields.FAULT}):  # rows that spell a column in different ways
        records = [{first.get(spellings[name], name): value for name, value in each.items()} for each in records]
    rare = _rare_names(records, caption_column)
    columns = {name: [record.get(name) for record in records] for name in reversed(first.values()) if name not in rare}
    texts = [name for name, values in columns.items() if all(isinstance(each, str | None) for each in values)]
    paths = [name for name in texts if _names_files(columns[name])]
    companions = {
        role: columns.pop(name)
        for role, known in fields.COMPANION_COLUMNS.items()
        if (name := fields.find_column(paths, known))
    }
    paths = [name for name in paths if name in columns]
    file = _file_column(columns, paths, path.parent)
    names = columns.pop(file)
    for other in paths:  # a table of pictures and videos may have a column for each
        if other != file and fields.column_key(other) in fields.FILE_COLUMNS:
            names = [name or spare for name, spare in zip(names, columns[other], strict=True)]
    caption = fields.find_column(columns, fields.CAPTION_COLUMNS, caption_column)
    free = [name for name in texts if name in columns and name not in paths]
    free = [name for name in free if fields.column_key(name) not in ("label", "split")]
    free = [name for name in free if any(isinstance(each, str) for each in typed(columns[name]))]
    if caption is None and free and not guess:
        scan.note(f"{path.name}: the pictures' own caption files are used, not {listed(free)} (see --caption-column)")
    elif caption is None and len(free) == 1:
        caption = free[0]
    elif caption is None and free:
        scan.warn(path.name, f"its caption could be any of {listed(free)}. Name one (--caption-column)")
    captions = columns.pop(caption) if caption else [None] * len(records)
    mentioned = {name: list(map(_file_names, values)) for name, values in columns.items() if _names_files(values)}
    columns = {name: typed(values) for name, values in columns.items()}
    kept = f"; {listed(list(columns))} as metadata" if columns else ""
    scan.note(f"{path.name}: pictures named by {file}, captions from {caption or 'no column'}{kept}")
    return [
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


def _rare_names(records: list[dict[str, Any]], caption_column: str | None) -> set[str]:
    """Those that stay with their rows, if a list for each would take rows x names."""
    known = {
        *fields.FILE_COLUMNS,
        *fields.CAPTION_COLUMNS,
        "label",
        "split",
        "fault",
        fields.column_key(caption_column),
    }
    known.update(*fields.COMPANION_COLUMNS.values())
    counts = Counter(name for record in records for name in record)
    rare = {name for name, count in counts.items() if limits.RARE_NAME * count < len(records)}
    rare = {name for name in rare if fields.column_key(name) not in known}
    return rare if len(rare) > limits.RARE_COLUMNS else set()


def _file_column(columns: Mapping[str, list[Any]], paths: list[str], folder: Place) -> str:
    """`paths` are the columns that name pictures or videos."""
    file = fields.find_column(paths or columns, fields.FILE_COLUMNS) or next(iter(paths), None)
    if file is None:
        raise Unusable(f"no column names the pictures. Call one file_name; it has {listed(list(columns))}")
    # Beside a video that is here, a picture is its first frame.
    video = fields.find_column(paths, ("video_path", "video"))
    if video and fields.column_key(file).startswith(("image", "img")):
        first = next(filter(fields.names_a_video, columns[video]), None)
        if first and (folder / tidy(first)).exists():
            return video
    return file


def _names_files(values: list[Any]) -> bool:
    return any(map(_file_names, islice((value for value in values if value is not None and value != ""), 100)))


def _file_names(value: Any) -> list[str]:
    return list(filter(fields.names_a_picture, value if isinstance(value, list) else [value]))
