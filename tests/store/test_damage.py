"""Damaged and forged caches give a PrebakeError or the right data."""

import copy
import json
import os
import shutil
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from safetensors import safe_open
from support.damage import bake, content, current, forge
from support.files import assert_same, cli, shards, tree
from support.windows import STRIDE, not_on_windows

import prebake
from prebake import PrebakeError
from prebake.maintenance.gc import collect
from prebake.maintenance.info import describe
from prebake.maintenance.repair import verify
from prebake.store.format.container import make_header, parse_header
from prebake.store.format.parts import arrow_bytes


@pytest.mark.parametrize(("harm", "step"), [("change", 1), ("cut", 3)])
def test_every_file_changed_at_every_byte_or_cut_at_every_third(cache, harm, step):
    bake(cache, range(2))
    expected, refused = content(cache), 0
    for name, (data, _) in tree(cache).items():
        for at in range(0, len(data), step * STRIDE**2):
            changed = bytes([data[at] ^ 1 << at % 8])
            (cache / name).unlink()  # ext4 flushes a file that is overwritten
            (cache / name).write_bytes(data[:at] if harm == "cut" else data[:at] + changed + data[at + 1 :])
            try:
                assert_same(content(cache), expected)
            except PrebakeError:
                refused += 1
            if at % 16 == 0 and name.endswith((".safetensors", ".arrow")):
                assert not verify(cache).ok
            if at % 64 == 0:
                use(cache, rows=2)
        (cache / name).write_bytes(data)
    assert refused > 3000 / (step * STRIDE**2)


def leaves(value, path=()):
    yield path
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, (*path, key))


def assert_right(batches, rows, names):
    """Against the values that `bake` was given. `names` are what the snapshot calls the columns and the mask."""
    x, text, mask = names
    ids = [int(id) for batch in batches for id in batch["id"]]
    assert sorted(ids) == list(range(rows))
    for batch in batches:
        for at, id in enumerate(map(int, batch["id"])):
            assert batch[x][at].tolist() == [id] * 8
            letters = [[ord(letter), 1] for letter in f"^row {id}"]
            spare = batch[text].shape[1] - len(letters)
            assert batch[text][at].tolist() == letters + [[0, 0]] * spare
            assert mask is None or batch[mask][at].tolist() == [True] * len(letters) + [False] * spare
            assert "caption" not in batch or batch["caption"][at] == f"row {id}"


def use(cache, rows=3, names=("x", "text", "text_mask")):
    """Each use may refuse with our own error, and must otherwise give the right data. Returns how many gave it."""

    def load(**options):
        assert_right(list(prebake.Loader(prebake.open(cache), 2, **options)), rows, names)

    def table():
        assert prebake.open(cache).table["caption"].to_pylist() == [f"row {id}" for id in range(rows)]

    reads = [
        partial(load, read="mmap"),
        partial(load, read="pread"),
        partial(load, preload=True),
        lambda: assert_right([content(cache)], rows, names),
    ]
    right = 0
    for each in (*reads, table, partial(describe, cache), partial(verify, cache)):
        with suppress(PrebakeError):
            each()
            right += each in reads
    return right


def names_in(body):
    text, x = body["content"]["columns"]
    return x["name"], text["name"], text["padding"] and text["padding"]["mask"]


@pytest.mark.parametrize("value", [None, -1, 0, 7, 1 << 40, "../../outside", [], True], ids=repr)
def test_any_field_of_a_snapshot_forged(cache, value):
    bake(cache, range(3))
    body, manifest = json.loads(current(cache).read_text()), tree(cache)
    paths = [path for path in leaves(body) if len(path) > 1 and path[0] != "checksum"]
    right = 0
    for *parents, key in paths[::STRIDE]:
        forged = inner = copy.deepcopy(body)
        for parent in parents:
            inner = inner[parent]
        inner[key] = value
        forge(cache, forged)
        names = names_in(body)
        with suppress(LookupError, TypeError, ValueError):
            names = names_in(forged)
        right += use(cache, names=names)
        current(cache).unlink()
    assert len(paths) > 90
    assert right > 20 / STRIDE
    assert tree(cache).keys() <= manifest.keys()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("bucket", pa.array([0, 5, 0], pa.int32())),
        ("repeats", pa.array([1, -1, 1], pa.int32())),
        ("id", pa.array([1, 2, 3])),
        ("captions", pa.array([[], ["a"], ["b", "c"]], pa.large_list(pa.large_string()))),
        ("keys:x", pa.array([[], [], []], pa.large_list(pa.binary(16)))),
    ],
)
def test_forged_rows(cache, name, values):
    bake(cache, range(3))
    body = json.loads(current(cache).read_text())
    part = body["content"]["parts"][0]
    batch = pa.ipc.open_file((cache / "snapshots" / "parts" / f"{part['digest']}.arrow").read_bytes()).get_batch(0)
    data = arrow_bytes(batch.set_column(batch.schema.get_field_index(name), name, values))
    part["digest"] = xxhash.xxh3_128_hexdigest(data)
    (cache / "snapshots" / "parts" / f"{part['digest']}.arrow").write_bytes(data)
    forge(cache, body)
    with pytest.raises(prebake.CorruptCacheError, match=r"\.arrow"):
        content(cache)


@pytest.mark.parametrize("checksums", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("value.offsets", 1 << 40),
        ("value.offsets", -8),
        ("value.shapes", 1 << 30),
        ("shard_ids", 9),
        ("shards", "../../a"),
    ],
)
def test_a_forged_index_never_reads_outside_a_shard(cache, name, value, checksums):
    bake(cache, range(3))
    expected = content(cache)["x"]
    for path in cache.glob("index/*"):
        header = parse_header(path.read_bytes())
        metadata = header.metadata
        with safe_open(path, "np") as file:
            arrays = {key: file.get_tensor(key) for key in header.spans if key != "checksum"}
        if name == "shards":
            metadata[name] = json.dumps([[value, 100]])
        else:
            arrays[name] = np.full_like(arrays[name], value)
        described = {key: (each.dtype.name, each.shape) for key, each in arrays.items()} | {
            "checksum": ("uint8", (16,))
        }
        data = make_header(described, metadata) + b"".join(each.tobytes() for each in arrays.values())
        path.write_bytes(data + xxhash.xxh3_128_digest(data))
    with suppress(prebake.CorruptCacheError):
        assert_same(
            next(iter(prebake.Loader(prebake.open(cache), 3, shuffle=False, checksums=checksums)))["x"], expected
        )
    assert verify(cache, repair=True).ok
    assert_same(content(cache)["x"], expected)


@not_on_windows("needs links and pipes")
class TestSpecialFiles:
    def test_a_pipe_in_any_files_place_does_not_hang(self, cache):
        bake(cache, range(3))
        right = 0
        for name, (data, _) in tree(cache).items():
            (cache / name).unlink()
            os.mkfifo(cache / name)
            right += use(cache)
            (cache / name).unlink()
            (cache / name).write_bytes(data)
        assert right >= 8  # the two indexes can be done without
        assert verify(cache).ok

    @pytest.mark.parametrize("name", ["shards", "tmp", "snapshots", "prebake.lock"])
    def test_nothing_is_changed_through_a_link(self, cache, tmp_path, name):
        bake(cache, range(9))
        bake(cache, range(3))
        (tmp_path / "outside").mkdir()
        (cache / "prebake.lock").write_text("precious")
        (cache / name).symlink_to(shutil.move(cache / name, tmp_path / "outside"))
        before = tree(tmp_path / "outside")
        assert len(content(cache)["id"]) == 3
        assert "a link out of the cache" in cli("gc", cache, "--keep", 1).stderr
        assert tree(tmp_path / "outside") == before
        assert shards(cache)


def test_gc_needs_no_trust_in_its_list_of_dropped_keys(cache):
    bake(cache, range(5))
    expected = content(cache)
    with safe_open(shards(cache, "x")[0], "np") as file:
        keys = file.get_tensor("keys").tobytes()
    (cache / "snapshots" / "dropped.bin").write_bytes(keys + xxhash.xxh3_128_digest(keys))
    collect(cache)
    assert_same(content(cache), expected)
