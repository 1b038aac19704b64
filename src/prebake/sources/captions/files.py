"""Files that describe many pictures: tables, JSON mappings and COCO's captions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from prebake._problems import Kind
from prebake.errors import InputError, NotFoundError, counted, gist
from prebake.media.limits import Unusable
from prebake.media.text import decode_text
from prebake.sources import fields
from prebake.sources.base import Scan
from prebake.sources.captions.delimited import parse_delimited
from prebake.sources.captions.entries import Entry, entries_of
from prebake.sources.captions.json_text import parse_json_or_lines
from prebake.sources.paths import Place
from prebake.store.format.values import python_records

DETECTED = ("metadata.jsonl", "metadata.csv", "metadata.parquet", "metadata.tsv", "metadata.json", "captions.json")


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


def one_line_each(text: str, label: str, count: int, wanted: str = "") -> list[str]:
    """Only a line feed ends a line: a caption may hold U+2028. `wanted` is for a `count` not of pictures."""
    lines = text.removesuffix("\n").split("\n")
    while len(lines) > count and not lines[-1].strip():
        lines.pop()
    if len(lines) != count:
        wanted = wanted or f" for {counted(count, 'picture')}"
        raise InputError(f"{label} has {counted(len(lines), 'line')}{wanted}. Give one line for each.")
    return lines


def read_entries(
    path: Place, scan: Scan, caption_column: str | None, guess: bool = True, references: Sequence[str] | None = None
) -> list[Entry]:
    """With `guess`, the only text column is the caption whatever its name. `references` names columns."""
    try:
        with fitting_memory(path):
            table = _parse(path, scan)
            if is_coco(table):
                return coco_captions(table)
            return entries_of(_records(table), path, scan, caption_column, guess, references)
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
    if not isinstance(parsed, list) or not all(isinstance(record, dict) for record in parsed):
        raise Unusable('it must map names to captions, or list records such as {"file_name": ..., "caption": ...}')
    return parsed
