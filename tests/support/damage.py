"""Small caches, and ways to harm them."""

import json

import torch

import prebake
from prebake import sources
from prebake.store.documents import digest_of
from support.functions import letters


def numbers(values, captions=None):
    values = torch.tensor(list(values))
    captions = captions or [f"row {value}" for value in values.tolist()]
    return sources.Tensors({"x": values[:, None].repeat(1, 8), "caption": captions})


def bake(cache, values, **options):
    return prebake.build(numbers(values), cache, encoders=letters(), **{"shard_bytes": 500} | options)


def content(cache, **options):
    return prebake.open(cache, None, **options).to_dict()


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def sign(path, body):
    body = {name: value for name, value in body.items() if name != "checksum"}
    path.write_text(json.dumps(body | {"checksum": digest_of(body)}))


def current(cache):
    return cache / "snapshots" / f"{json.loads((cache / 'prebake.json').read_text())['snapshot']}.json"


def forge(cache, body):
    """Commit a snapshot as a stranger could, with every checksum right."""
    id = digest_of(body["content"])
    sign(cache / "snapshots" / f"{id}.json", body)
    sign(cache / "prebake.json", {"format": 1, "snapshot": id})
