"""The file that marks a folder as an export, and lists the only files there that an export may replace or remove."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from prebake.errors import InputError
from prebake.store.storage.base import Storage

RECORD = "prebake-export.json"
# At most one folder deep, and never out of the export.
_Name = Annotated[str, Field(pattern=r"^([a-z0-9-]+/)?[A-Za-z0-9_-]+\.(safetensors|npz|jsonl)$")]


@dataclass(frozen=True, slots=True)
class Written:
    stamp: str
    size: int
    modified: int  # in nanoseconds
    checksum: str


@dataclass
class Record:
    to: str
    # None for a file that was about to be written. It is ours, but may be absent or of an earlier export.
    files: dict[_Name, Written | None] = field(default_factory=dict)
    config: str | None = None  # the digest of the config's own part
    format: Literal[1] = 1


_ADAPTER = TypeAdapter(Record)


def read_record(storage: Storage) -> Record | None:
    try:
        return _ADAPTER.validate_json(storage.read(RECORD))
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise InputError(
            f"{storage.describe(RECORD)} is damaged, or a newer prebake's, so there is no telling which files "
            "are an export's own. Upgrade prebake, or export to a new folder."
        ) from error


def write_record(storage: Storage, record: Record) -> None:
    storage.write(RECORD, [_ADAPTER.dump_json(record)])
