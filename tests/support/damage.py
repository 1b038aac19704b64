"""Small caches, and ways to harm them."""

import json

import torch
import xxhash

import prebake
from prebake import sources
from prebake.store.format.documents import digest_of
from support.files import tree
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


def forge_shard(path, change):
    """Replace a shard by one whose header `change` has edited, under the name that vouches for it."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    table = max(each["data_offsets"][1] for name, each in header.items() if not name.endswith((".data", "__")))
    change(header)
    text = json.dumps(header, separators=(",", ":")).encode()
    front = len(text).to_bytes(8, "little") + text + data[start : start + table]
    path.unlink()
    path.with_stem(xxhash.xxh3_128_hexdigest(front)).write_bytes(front + data[start + table :])


def files(cache):
    """Every file's bytes and time, but for the lock, which is taken even to refuse."""
    return {name: state for name, state in tree(cache).items() if name != "prebake.lock"}
