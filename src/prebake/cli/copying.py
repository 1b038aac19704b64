"""`prebake copy`."""

from typing import Annotated

from rich.filesize import decimal
from typer import Argument, Option

import prebake
from prebake.cli.output import JsonFlag, reporting, say, say_json, wrong_call
from prebake.errors import InputError, counted, one_of
from prebake.maintenance.names import split_counts


def copy(
    caches: Annotated[list[str], Argument(metavar="CACHE", help="Folders or URLs.", show_default=False)],
    destination: Annotated[str, Argument(metavar="DEST", help="A new or empty folder or URL.", show_default=False)],
    split: Annotated[str | None, Option(metavar="S", help="Take only train, val or test.")] = None,
    ids: Annotated[str | None, Option(metavar="FILE", help="Take only these rows: one id on each line.")] = None,
    any_precision: Annotated[
        bool, Option("--any-precision", help="Merge caches of one model at several precisions.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Write some of a cache's rows, or several caches merged, as a compact cache. Nothing is encoded."""
    from prebake.store.format.schema import SPLITS

    with wrong_call():
        if split is not None:
            one_of("--split", split, SPLITS)
    with reporting():
        wanted = None if ids is None else _read_ids(ids)
        snapshot = prebake.copy(caches, destination, split=split, ids=wanted, any_precision=any_precision)._snapshot
        shards = dict(shard for record in snapshot.content.encoders for shard in snapshot.index(record).shards)
    splits = snapshot.content.split_sizes()
    size = sum(shards.values())
    rows = sum(splits.values())
    if json:
        say_json({"snapshot": snapshot.id, "rows": rows, "splits": splits, "shards": len(shards), "bytes": size})
    else:
        where = snapshot.storage.label
        say(f"{where}: {counted(rows, 'row')} ({split_counts(splits)}), {decimal(size)}, snapshot {snapshot.id[:12]}")


def _read_ids(name: str) -> list[str]:
    """One a line. An id may start with #, so a comment starts with that and a space."""
    from prebake.cli.lists import read_lines

    ids = read_lines("ids", name, comment="# ")
    if not ids:
        raise InputError(f"{name} holds no id. Write one on each line.")
    return ids
