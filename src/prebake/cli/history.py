"""`prebake diff` and `prebake rollback`."""

from collections.abc import Callable
from dataclasses import asdict
from itertools import takewhile
from json import dumps
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from prebake._shell import command_line
from prebake.cli.output import CacheArgument, JsonFlag, reporting, say, say_json
from prebake.errors import counted, listed

if TYPE_CHECKING:
    from prebake.maintenance.diff import Change, Diff, Membership
    from prebake.maintenance.row_changes import RowChanges
    from prebake.store.format.snapshot import Snapshot

_FEW = 5  # examples of each kind of change
_MOST_REASONS = 20
_LONGEST_TEXT = 160
_LONGEST_SETTING = 30  # which leaves out digests and whole configs


def diff(
    cache: CacheArgument,
    old: Annotated[
        str | None, Argument(help="The start of a snapshot's id. Default: the one before the current one.")
    ] = None,
    new: Annotated[str | None, Argument(help="Default: the current one.")] = None,
    json: JsonFlag = False,
) -> None:
    """Show the rows, columns and options in which two snapshots differ, and why."""
    from prebake.maintenance.diff import diff

    with reporting():
        found = diff(cache, old, new)
    if json:
        say_json(found.as_json())
    else:
        _show_diff(found)


def rollback(
    cache: CacheArgument,
    snapshot: Annotated[
        str | None, Argument(help="The start of a snapshot's id. Default: the one before the current one.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Make another snapshot current. Nothing is deleted."""
    from prebake.maintenance.rollback import rollback

    with reporting():
        done = rollback(cache, snapshot)
    if json:
        say_json(asdict(done))
    elif done.snapshot == done.was:
        say(f"{cache}: {done.snapshot[:12]} is the current snapshot already.")
    else:
        say(f"{cache}: the current snapshot is now {_about(done.snapshot, done.committed, done.rows)}.")
        if done.can_undo:
            undo = command_line(["prebake", "rollback", cache, done.was[:12]])
            say(f"Nothing was deleted. To undo this: {undo}")
        say("The source was not touched, and the next build will follow it as it is now.")


def _about(id: str, committed: str, rows: int) -> str:
    return f"{id[:12]} ({committed[:19].replace('T', ' ')} UTC, {counted(rows, 'row')})"


def _snapshot(snapshot: "Snapshot") -> str:
    return _about(snapshot.id, snapshot.committed, len(snapshot.rows))


def _show_diff(found: "Diff") -> None:
    say(f"old: {_snapshot(found.old)}")
    say(f"new: {_snapshot(found.new)}")
    rows = _rows(found.rows)
    sections = {
        "options": [f"{name}: {_arrow(*change)}" for name, change in found.options.items()],
        "columns": _membership(found.columns, 20) + _changed_columns(found),
        "classes": _membership(found.classes, 12),
        "prompts": _prompts(found.prompts),
        f"rows: {_row_counts(found.rows)}": rows,
    }
    for heading, lines in sections.items():
        if lines:
            say("")
            say(heading)
            for line in lines:
                say(f"  {line}")
    if not any(sections.values()):
        same = found.old.id == found.new.id
        say("They are the same snapshot." if same else "They differ only in how they are stored.")
    elif not rows:
        say("")
        say("The rows are the same.")


def _membership(names: "Membership", most: int) -> list[str]:
    pairs = ("added", names.added), ("removed", names.removed)
    return [f"{word}: {listed(some, most)}" for word, some in pairs if some]


def _changed_columns(found: "Diff") -> list[str]:
    return [
        f"{name} changed: {', '.join(_reason(*pair) for pair in reasons.items())}"
        for name, reasons in found.changed_columns.items()
    ]


def _reason(word: str, change: "Change") -> str:
    is_short = max(len(_value(change.old)), len(_value(change.new))) <= _LONGEST_SETTING
    if word == "model" or (is_short and change.old != change.new):
        return f"{word} ({_arrow(*change)})"
    return word


def _prompts(prompts: "Membership") -> list[str]:
    lines = []
    for word, texts in (("added", prompts.added), ("removed", prompts.removed)):
        lines += [f"{word}: {_shortened(text)}" for text in texts[:_FEW]] + _more(len(texts))
    return lines


def _row_counts(rows: "RowChanges") -> str:
    counts = {
        "added": len(rows.added),
        "removed": len(rows.removed),
        "renamed": len(rows.renamed),
        "changed": rows.changed_count,
    }
    return ", ".join(f"{count:,} {word}" for word, count in counts.items())


def _rows(rows: "RowChanges") -> list[str]:
    is_rejected = rows.removed["rejected"].is_valid().to_numpy()
    lines = _ids("added", rows.added) + _ids("removed", rows.removed.filter(~is_rejected))
    rejected = rows.removed.filter(is_rejected)
    lines += _examples("removed, since rejected", rejected, lambda row: [f"{row['id']}: {row['rejected']}"])
    lines += _examples("renamed", rows.renamed, lambda row: [_arrow(row["old"], row["new"])])
    for reason, table in list(rows.changed.items())[:_MOST_REASONS]:
        if "old" not in table.column_names:
            lines += _ids(f"{reason} changed", table)
        else:
            lines += _examples(f"{reason} changed", table, _captions if reason == "caption" else _values)
    lines += _more(len(rows.changed), _MOST_REASONS)
    if rows.reordered:
        lines.append("their order changed")
    return lines


def _ids(heading: str, table: Any) -> list[str]:
    if not len(table):
        return []
    shown = ", ".join(table["id"].slice(0, _FEW).to_pylist())
    return [f"{heading} ({len(table):,}): {shown}{', ...' if len(table) > _FEW else ''}"]


def _examples(heading: str, table: Any, tell: Callable[[dict[str, Any]], list[str]]) -> list[str]:
    if not len(table):
        return []
    lines = [line for row in table.slice(0, _FEW).to_pylist() for line in tell(row)] + _more(len(table))
    return [f"{heading} ({len(table):,}):", *(f"  {line}" for line in lines)]


def _more(count: int, shown: int = _FEW) -> list[str]:
    return [f"... and {count - shown:,} more (see --json)"] if count > shown else []


def _values(row: dict[str, Any]) -> list[str]:
    return [f"{row['id']}: {_arrow(row['old'], row['new'])}"]


def _captions(row: dict[str, Any]) -> list[str]:
    """Only those that differ, and of a long one the place where it does."""
    gone = [text for text in row["old"] if text not in row["new"]]
    come = [text for text in row["new"] if text not in row["old"]]
    if not gone and not come:
        return [f"{row['id']}: the same texts, in another order or number"]
    lines = [row["id"]]
    for sign, texts, others in (("-", gone, come), ("+", come, gone)):
        for number, text in enumerate(texts[:2]):
            counterpart = others[number] if number < len(others) else ""
            lines.append(f"  {sign} {_shortened(text, counterpart) or '(no caption)'}")
        if len(texts) > 2:
            lines.append(f"  {sign} ... and {len(texts) - 2:,} more")
    return lines


def _shortened(text: str, counterpart: str = "") -> str:
    start = 0
    if len(text) > _LONGEST_TEXT:
        alike = list(takewhile(lambda pair: pair[0] == pair[1], zip(text, counterpart, strict=False)))
        start = max(len(alike) - _LONGEST_TEXT // 4, 0)
    stop = start + _LONGEST_TEXT
    return f"{'...' if start else ''}{text[start:stop]}{'...' if stop < len(text) else ''}"


def _arrow(old: Any, new: Any) -> str:
    return f"{_value(old)} -> {_value(new)}"


def _value(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, str):
        return value or '""'
    return _shortened(dumps(value, ensure_ascii=False))
