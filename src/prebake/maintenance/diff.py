"""`prebake diff`: how two snapshots of a cache differ. It reads their descriptions and rows, and no shard."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from prebake.errors import NotFoundError
from prebake.maintenance.row_changes import RowChanges, row_changes, stored_inputs
from prebake.store.format.differences import changed_settings
from prebake.store.format.schema import Column, Content
from prebake.store.format.snapshot import Snapshot, earlier_ids, open_snapshot, read_snapshot
from prebake.store.storage.base import PathLike, Storage
from prebake.store.storage.locate import storage_at
from prebake.store.storage.locks import despite_writers

_COLUMN_FACTS = ("dtype", "shape", "role", "codec", "normalisation", "unconditional")


class Change(NamedTuple):
    """None stands for a value that is not set, or not worth showing."""

    old: Any
    new: Any


@dataclass(frozen=True)
class Membership:
    added: list[str]
    removed: list[str]

    @classmethod
    def of(cls, old: Collection[str], new: Collection[str]) -> "Membership":
        had, has = set(old), set(new)
        return cls([name for name in new if name not in had], [name for name in old if name not in has])


@dataclass(frozen=True)
class Diff:
    old: Snapshot
    new: Snapshot
    rows: RowChanges
    columns: Membership  # with the label and the metadata
    changed_columns: dict[str, dict[str, Change]]  # by name, and then by reason
    options: dict[str, Change]
    classes: Membership
    prompts: Membership

    def as_json(self) -> dict[str, Any]:
        rows = self.rows
        changed_columns = {name: _as_json(reasons) for name, reasons in self.changed_columns.items()}
        return {
            "old": _about(self.old),
            "new": _about(self.new),
            "rows": {
                "added": rows.added["id"].to_pylist(),
                "removed": rows.removed.to_pylist(),
                "renamed": rows.renamed.to_pylist(),
                "changed": {reason: table.to_pylist() for reason, table in rows.changed.items()},
                "reordered": rows.reordered,
            },
            "columns": asdict(self.columns) | {"changed": changed_columns},
            "options": _as_json(self.options),
            "classes": asdict(self.classes),
            "prompts": asdict(self.prompts),
        }


def _about(snapshot: Snapshot) -> dict[str, Any]:
    return {"id": snapshot.id, "committed": snapshot.committed, "rows": len(snapshot.rows)}


def _as_json(changes: Mapping[str, Change]) -> dict[str, Any]:
    return {name: change._asdict() for name, change in changes.items()}


def diff(cache: PathLike, old: str | None = None, new: str | None = None) -> Diff:
    """`old` and `new` are the starts of ids. By default `new` is the current snapshot, and `old` the one before it."""
    storage = storage_at(cache)
    return despite_writers(lambda: _diff(storage, old, new))


def _diff(storage: Storage, old_prefix: str | None, new_prefix: str | None) -> Diff:
    new = open_snapshot(storage, new_prefix)
    old = _snapshot_before(new) if old_prefix is None else open_snapshot(storage, old_prefix)
    return Diff(
        old=old,
        new=new,
        rows=row_changes(old, new),
        columns=Membership.of(_column_names(old.content), _column_names(new.content)),
        changed_columns=_changed_columns(old, new),
        options=_changed_options(old.content, new.content),
        classes=Membership.of(old.content.classes, new.content.classes),
        prompts=Membership.of(old.content.prompts, new.content.prompts),
    )


def _snapshot_before(snapshot: Snapshot) -> Snapshot:
    storage = snapshot.storage
    if way_back := earlier_ids(snapshot):
        return read_snapshot(storage, way_back[0])
    remedy = "Name the two to compare: `prebake info` lists them."
    if not storage.lists:
        remedy = "HTTP cannot list the others, so give the whole id of the one to compare with."
    raise NotFoundError(
        f"{storage.label}: no snapshot before {snapshot.id[:12]} is known: it is the first, or `gc --keep` has "
        f"dropped the earlier ones. {remedy}"
    )


def _column_names(content: Content) -> list[str]:
    names = [column.name for column in content.columns]
    if content.classes:
        names.append("label")
    return names + content.metadata


def _changed_columns(old: Snapshot, new: Snapshot) -> dict[str, dict[str, Change]]:
    earlier = {column.name: column for column in old.content.columns}
    changed = {}
    for column in new.content.columns:
        if column.name in earlier:
            before = earlier[column.name]
            reasons = _encoder_changes(old, before.encoder, new, column.encoder)
            # A column's own facts come last, since they spell out a default that an identity leaves out.
            changed[column.name] = reasons | _changes(_facts(before), _facts(column))
    _add_changed_inputs(new.content, changed)
    numbers = {name: number for number, name in enumerate(old.content.classes)}
    if any(numbers.get(name, number) != number for number, name in enumerate(new.content.classes)):
        changed["label"] = {"numbering of the classes": Change(old.content.classes, new.content.classes)}
    return {name: reasons for name, reasons in changed.items() if reasons}


def _encoder_changes(old: Snapshot, old_name: str, new: Snapshot, new_name: str) -> dict[str, Change]:
    before = next(record for record in old.content.encoders if record.name == old_name)
    after = next(record for record in new.content.encoders if record.name == new_name)
    changes = {word: Change(*values) for word, values in changed_settings(before.identity, after.identity).items()}
    model = Change(old.notes.origins.get(old_name), new.notes.origins.get(new_name))
    if changes and model.old != model.new:  # a model that has only moved is the same
        changes = {"model": model} | changes
    return changes | _changes({"inputs": before.inputs}, {"inputs": after.inputs})


def _facts(column: Column) -> dict[str, Any]:
    described = asdict(column)
    facts = {name: described[name] for name in _COLUMN_FACTS}
    # Any other length of padding is only that of the longest caption.
    if column.padding and column.padding.exact:
        facts["padding"] = column.padding.length
    return facts


def _add_changed_inputs(content: Content, changed: dict[str, dict[str, Change]]) -> None:
    """A column that is made from another changes with it, and so on down a chain."""
    inputs = {record.name: record.inputs for record in content.encoders}
    stored = stored_inputs(content)
    for _ in stored:
        for column in content.columns:
            for name in inputs[column.encoder]:
                if name in stored and changed.get(name) and column.name in changed:
                    changed[column.name][f"its input {name}"] = Change(None, None)


def _changed_options(old: Content, new: Content) -> dict[str, Change]:
    before, after = (content.recipe | {"dropout_caption": content.dropout_caption} for content in (old, new))
    changes: dict[str, Change] = {}
    for name, change in _changes(before, after).items():
        if isinstance(change.old, dict) and isinstance(change.new, dict):
            changes |= {f"{name}.{key}": own for key, own in _changes(change.old, change.new).items()}
        else:
            changes[name] = change
    shared = [prompt for prompt in old.prompts if prompt in new.prompts]
    if shared != [prompt for prompt in new.prompts if prompt in old.prompts]:
        changes["order of the prompts"] = Change(old.prompts, new.prompts)
    return changes


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Change]:
    return {name: Change(old.get(name), new.get(name)) for name in {**new, **old} if old.get(name) != new.get(name)}
