"""How a snapshot was asked for: as it recorded that or, for release 1's, as far as its content tells."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from prebake.store.format.request import DETECTED, Asked, Call, Request, recorded_request
from prebake.store.format.schema import EncoderRecord, is_reference
from prebake.store.format.snapshot import Snapshot
from prebake.store.memo import Hints

_DEFAULTS = {"flip": False, "crops": 1, "val": 0, "seed": 0, "background": [255, 255, 255], "reference_size": "auto"}


def last_request(snapshot: Snapshot) -> Request:
    """Each of the snapshot's encoders is in it, also those of the source's own tensors."""
    request = recorded_request(snapshot) or _inferred(snapshot)
    records = {record.name: record for record in snapshot.content.encoders}
    recorded = [replace(asked, became=[name for name in asked.became if name in records]) for asked in request.encoders]
    known = {name for asked in recorded for name in asked.became}
    inferred = [_asked(record) for name, record in records.items() if name not in known]
    return replace(request, encoders=recorded + inferred)


def _inferred(snapshot: Snapshot) -> Request:
    recipe = snapshot.content.recipe
    options = {name: recipe[name] for name, usual in _DEFAULTS.items() if recipe.get(name, usual) != usual}
    others = {
        "size": recipe.get("buckets") or recipe.get("size"),
        "clips": recipe.get("clips"),
        "caption_rules": recipe.get("caption_rules"),
        "prompts": snapshot.content.prompts,
    }
    options |= {name: value for name, value in others.items() if value}
    names = snapshot.rows.part(0).schema.names
    inputs = [name.removeprefix("digest:") for name in names if name.startswith("digest:")]
    return Request(_source(snapshot), options, [], inputs, is_guess=True)


def last_root(snapshot: Snapshot) -> Path | None:
    """The folder that its ids were relative to."""
    return Hints(snapshot.storage).place("") if snapshot.storage.root else None


def _source(snapshot: Snapshot) -> Call | None:
    folder = last_root(snapshot)
    if folder is None:
        return None
    # The hint of a COCO data set is its pictures' folder, and its captions are beside that.
    annotations = ("captions.json", "instances.json", "annotations")
    is_coco = folder.name == "images" and any((folder.parent / name).exists() for name in annotations)
    return Call(DETECTED, {"source": folder.parent if is_coco else folder})


def _asked(record: EncoderRecord) -> Asked:
    asked = Asked(record.name, codec=record.identity.get("codec", "raw"), became=[record.name])
    if record.kind not in ("pixels", "mask", "pyramid") or "views" in record.identity or is_reference(record.inputs[0]):
        return asked
    arguments: dict[str, Any] = {key: record.identity[key] for key in ("levels", "laplacian") if key in record.identity}
    if record.kind == "pyramid":
        arguments["dtype"] = record.identity.get("dtype")
    if record.identity.get("stride", 8) != 8:
        arguments["stride"] = record.identity["stride"]
    if record.name != record.kind:
        arguments["name"] = record.name
    if record.inputs != ["mask" if record.kind == "mask" else "image"]:
        arguments["input"] = record.inputs[0]
    return replace(asked, call=Call(record.kind, arguments))
