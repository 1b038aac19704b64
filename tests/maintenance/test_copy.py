"""Copies of one cache: what they keep, and what they must not."""

import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors import safe_open
from support import fixture
from support.damage import bake, content, flip
from support.files import assert_same, cli, fill, put, rows, shards, tree
from support.functions import letters
from support.serving import served
from support.videos import film

import prebake
from prebake import Buckets, InputError, Loader, encoders, sources
from prebake.maintenance.copies import entries
from prebake.maintenance.gc import collect
from prebake.maintenance.repair import verify
from prebake.store.format import parts
from prebake.store.format.shard import read_shard, shard_paths
from prebake.store.storage.local import LocalStorage


@pytest.fixture(scope="module")
def rich(tmp_path_factory, saved):
    """The path of a cache with most that a cache can have, and the function that built it."""
    root = tmp_path_factory.mktemp("rich")
    for number in range(8):
        path = root / "src" / ("val" if number > 5 else "train") / f"{number}.png"
        put(path, number, [(96, 48), (64, 64)][number % 2], "a cat\n" + "dog " * number)

    def build(source, cache):
        wanted = [encoders.Latents(saved / "vae", precision="fp32"), letters(), encoders.Pixels()]
        rules = prebake.CaptionRules("sks", keep_trigger=True)
        options = {"size": Buckets([32, 48]), "flip": True, "prompts": ["a fox"], "caption_rules": rules}
        return prebake.build(source, cache, encoders=wanted, shard_bytes=20_000, **options)

    build(root / "src", root / "cache")
    return root / "cache", build


def batches(view):
    loader = Loader(view, 3, caption_dropout=0.4, columns=[*view.columns, "flipped"])
    return [batch for _ in range(2) for batch in loader]


def stored(cache, encoder):
    """Each entry's bytes by its key, in the shards' order, as safetensors reads them."""
    found = []
    for path in shards(cache, encoder):
        with safe_open(path, "pt") as shard:
            sizes = shard.get_tensor("value.shapes").prod(1).tolist()
            values = shard.get_tensor("value.data").flatten().split(sizes)
            for key, value in zip(shard.get_tensor("keys"), values, strict=True):
                found.append((key.numpy().tobytes(), value.view(torch.uint8).numpy().tobytes()))
    return found


def test_a_copy_of_everything_is_the_same_snapshot_in_fewer_shards(rich, out):
    original = prebake.open(rich[0], None)
    copied = prebake.copy(rich[0], out)
    assert copied.snapshot == original.snapshot
    assert_same(batches(copied), batches(original))
    assert (len(shards(out)), verify(out).ok) == (3, True)
    assert len(shards(rich[0])) > 3
    assert sum(rich[1](rich[0].parent / "src", out).encoded.values()) == 0


def test_a_cache_of_release_1_keeps_its_snapshot_and_its_format(out, release_1):
    original = fixture.FOLDER / "cache"
    assert prebake.copy(original, out).snapshot == prebake.open(original).snapshot
    assert release_1("import sys; print(len(prebake.open(sys.argv[1], None)))", out) == "3\n"


def test_a_view_gives_the_same_batches_and_mixes_with_its_original(rich, out):
    original = prebake.open(rich[0], None)
    view = original.select([9, 0, 14, 3]).repeat([1, 3, 1, 2])
    copied = prebake.copy(view, out)
    assert_same(batches(copied), batches(view))
    assert copied.table.drop_columns("bucket").equals(view.table.drop_columns("bucket"))
    assert_same(copied.prompts(), original.prompts())
    assert_same(copied.prompts(unconditional=True), original.prompts(unconditional=True))
    assert_same(copied.denormalize(copied[0]["latents"]), view.denormalize(view[0]["latents"]))
    assert sum(len(batch["id"]) for batch in Loader(prebake.mix([original, copied]), 4)) == 16 + 7


def test_a_subset_is_described_as_a_build_of_its_files_would_be(rich, tmp_path, out):
    shutil.copytree(rich[0].parent / "src", tmp_path / "few", ignore=shutil.ignore_patterns("[02456].*"))
    built = rich[1](tmp_path / "few", tmp_path / "built")
    assert prebake.copy(rich[0], out, ids=["train/1.png", "train/3.png", "val/7.png"]).snapshot == built.snapshot


def test_rows_are_cut_into_parts_as_a_build_cuts_them(cache, out, monkeypatch):
    monkeypatch.setattr(parts, "PART_ROWS", 8)
    monkeypatch.setattr("prebake.maintenance.copies.rows._ROWS_AT_ONCE", 7)
    built = bake(cache, range(60), shard_bytes=4000)
    assert prebake.copy(cache, out).snapshot == built.snapshot
    assert len(list(out.glob("snapshots/parts/*"))) > 4
    backwards = prebake.open(cache).select(slice(None, None, -3))
    assert_same(prebake.copy(backwards, out.with_name("backwards")).to_dict(), backwards.to_dict())


def test_entries_lie_in_row_order_and_equal_ones_once(cache, out):
    bake(cache, [5, 1, 5, 3, 2])
    prebake.copy(prebake.open(cache).select([4, 2, 1, 0]), out)
    assert [np.frombuffer(value, np.int64)[0] for _, value in stored(out, "x")] == [2, 5, 1]


def test_a_row_that_a_view_has_twice_is_drawn_twice(cache, out):
    bake(cache, range(4))
    table = prebake.copy(prebake.open(cache).select([2, 0, 2, 3]).repeat([1, 1, 3, 0]), out).table
    assert (table["caption"].to_pylist(), table["repeats"].to_pylist()) == (["row 2", "row 0", "row 3"], [4, 1, 0])


def test_one_bucket_of_tensors_mixes_with_the_cache_that_has_more(cache, out):
    grids = [torch.ones(2, 2), torch.ones(3, 3), torch.zeros(3, 3)]
    prebake.build(sources.Tensors({"grid": grids, "caption": ["a", "bb", "cc"]}), cache, encoders=letters())
    copied = prebake.copy(prebake.open(cache).select([2]), out)
    mixed = prebake.mix([copied, prebake.open(cache)])
    assert sorted(tuple(batch["grid"].shape) for batch in Loader(mixed, 8)) == [(1, 2, 2), (3, 3, 3)]


def test_nothing_of_the_rows_left_out_is_in_any_file(src, cache, out):
    put(src / "kept.png", 0, (16, 16))
    put(src / "secret-name.png", 1, (20, 20))
    shutil.copy(src / "kept.png", src / "secret-twin.png")
    (src / "secret-broken.png").write_bytes((src / "secret-name.png").read_bytes()[:-600])
    (src / "secret-stray.xyz").write_text("")
    (src / "metadata.jsonl").write_text(
        '{"file_name": "secret-name.png", "text": "secret words", "note": "secret value", "secret_column": 1}\n'
        '{"file_name": "secret-twin.png", "text": "secret twin", "split": "val"}\n'
        '{"file_name": "kept.png", "text": "plain", "note": "open"}\n'
    )
    prebake.build(src, cache, encoders=[encoders.Pixels(), letters()], size=32, max_rejected=1)
    hidden = prebake.open(cache)._snapshot.rows.table().to_pylist()[1]
    assert hidden["id"] == "secret-name.png"
    needles = [b"secret", hidden["digest:image"], hidden["keys:pixels"][0], hidden["keys:text"][0], b"src"]
    needles.append(rows(cache)["secret-name.png"]["pixels"].numpy().tobytes()[:64])
    needles.append(torch.tensor([[ord(letter), 1.0] for letter in "secret"]).numpy().tobytes())

    def found(folder):
        return [any(needle in data for data, _ in tree(folder).values()) for needle in needles]

    copied = prebake.copy(cache, out, ids=["kept.png"])
    assert (found(cache), found(out)) == ([True] * len(needles), [False] * len(needles))
    assert copied.table["note"].to_pylist() == ["open"]
    assert not (out / "memo").exists()
    warnings = parts.read_problems(LocalStorage(out), copied._snapshot.notes.problems)
    assert {kind: table["id"].to_pylist() for kind, table in warnings.items()} == {"upscaled": ["kept.png"]}


def test_entries_keep_their_notes_and_shards_their_about(saved, cache, out):
    def tables(folder, encoder):
        storage = LocalStorage(folder)
        return [read_shard(storage, path, None) for path in shard_paths(storage) if f"/{encoder}/" in path]

    source = sources.Tensors({"x": torch.arange(3), "caption": ["a cat", "the red cat " * 30, "a dog"]})
    prebake.build(source, cache, encoders=[encoders.Text(saved / "t5"), letters("letters")])
    prebake.copy(prebake.open(cache).select([2, 1]), out)
    (note,) = [note for shard in tables(cache, "text") for note in shard.notes if note]
    assert tables(out, "text")[0].notes.tolist() == ["", note, ""]
    assert tables(out, "letters")[0].about == tables(cache, "letters")[0].about != {}


def test_an_int8_column_is_copied_as_bytes(saved, tmp_path, cache, out):
    def build(folder, captions):
        source = sources.Tensors({"x": torch.zeros(len(captions)), "caption": captions})
        return prebake.build(source, folder, encoders=encoders.Text(saved / "t5", codec="int8"))

    build(cache, ["a cat", "the red cat sits on a mat"])
    copied = prebake.copy(prebake.open(cache).select([0]), out)
    assert set(stored(out, "text")) < set(stored(cache, "text"))
    assert copied.snapshot == build(tmp_path / "built", ["a cat"]).snapshot


def test_references_are_optional_only_while_some_row_lacks_them(tmp_path, cache):
    for row, count in enumerate([2, 1, 0]):
        put(tmp_path / "targets" / f"{row}.png", row, (16, 16))
        for number in range(count):
            put(tmp_path / "inputs" / f"{row}_{number}.png", 10 * row + number + 5, (24, 16))
    prebake.build(
        sources.Folder(tmp_path / "targets", references=tmp_path / "inputs"), cache, encoders=encoders.Pixels()
    )
    original, copies = prebake.open(cache), []
    for chosen, optional in (([0], [False, False]), ([1, 2], [True]), ([2], [])):
        copies.append(copied := prebake.copy(original.select(chosen), tmp_path / str(chosen)))
        assert [column.optional for column in copied._content.columns[1:]] == optional
        assert_same(list(copied), list(original.select(chosen)))
        assert len(list(Loader(prebake.mix([copied, original]), 8))) == 3
    # Merging brings back the entries of no values, just as the build made them.
    assert_same(list(merged := prebake.copy(copies, tmp_path / "merged")), list(original))
    assert sorted(stored(tmp_path / "merged", "*")) == sorted(stored(cache, "*"))
    assert merged._content.columns == original._content.columns


def test_memory_does_not_grow_with_the_entries(cache, out, monkeypatch):
    monkeypatch.setattr(entries, "CHUNK_BYTES", 1 << 18)
    prebake.build(sources.Tensors({"x": torch.rand(128, 1 << 16)}), cache)
    view = prebake.open(cache)
    tracemalloc.start()
    try:
        prebake.copy(view, out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 << 20 < shards(out)[0].stat().st_size / 2


def test_damage_stops_a_copy_that_would_take_it_and_no_other(cache, out):
    bake(cache, range(3), shard_bytes=1 << 20)
    flip(shards(cache, "x")[0], -1)
    with pytest.raises(prebake.CorruptCacheError, match="fails its checksum"):
        prebake.copy(cache, out)
    with pytest.raises(prebake.IncompleteCacheError):
        prebake.open(out)
    assert len(prebake.copy(prebake.open(cache).select([0, 1]), out.with_name("sound"))) == 2


def test_entries_are_followed_when_gc_moves_them(cache, out, monkeypatch):
    bake(cache, range(9))
    read, collected = entries._read, []

    def read_after_gc(*arguments):
        if not collected:
            collected.append(collect(cache))
        return read(*arguments)

    monkeypatch.setattr(entries, "_read", read_after_gc)
    assert_same(prebake.copy(cache, out).to_dict(), content(cache))
    assert collected[0].shards_rewritten


def test_a_web_server_can_be_read_and_not_written(cache, out):
    bake(cache, range(3))
    with served(cache) as url:
        assert_same(prebake.copy(url, out).to_dict(), content(cache))
        with pytest.raises(InputError, match="can only be read"):
            prebake.copy(cache, url + "new")


def test_what_cannot_be_copied_leaves_nothing_behind(cache, out):
    bake(cache, range(3))
    opened = prebake.open(cache)
    for given, options, message in (
        (prebake.mix([opened, opened]), {}, "list of its caches"),
        ([], {}, "Nothing to copy"),
        (opened.select([]), {}, "no row is chosen"),
        (cache, {"split": "val"}, "none of the rows is in val"),
        (cache, {"ids": "0"}, "list of texts"),
        (cache, {"ids": [0]}, "use `select`"),
        (7, {}, "must be a path"),
    ):
        with pytest.raises(InputError, match=message):
            prebake.copy(given, out, **options)
    assert not out.exists()


class TestTheCommand:
    def test_a_split_and_a_file_of_ids(self, rich, tmp_path, out):
        listed = tmp_path / "ids.txt"
        listed.write_bytes("# best\r\ntrain/1.png\r\n\r\n train/2.png@48\r\nval/7.png\r\n".encode("utf-16"))
        result = cli("copy", rich[0], out, "--ids", listed, "--split", "train")
        assert "3 rows (3 train)" in result.stdout
        assert list(rows(out)) == ["train/1.png@32", "train/1.png@48", "train/2.png@48"]

    def test_a_video_stands_for_its_clips(self, src, cache, out):
        film(src / "a.mp4", 10)
        film(src / "b.mp4", 5)
        prebake.build(src, cache, encoders=encoders.Pixels(), size=16, clips=prebake.Clips(5, take="chunks"))
        assert prebake.copy(cache, out, ids=["a.mp4"]).table["id"].to_pylist() == ["a.mp4#0", "a.mp4#1"]

    def test_unknown_ids_are_named(self, src, cache, tmp_path, out):
        fill(src, 2, (8, 8))
        prebake.build(src, cache, encoders=encoders.Pixels())
        (tmp_path / "ids.txt").write_text("000.png\n001\nother.png\n")
        result = cli("copy", cache, out, "--ids", tmp_path / "ids.txt")
        assert (result.exit_code, out.exists()) == (1, False)
        assert "'001', 'other.png'. Give ids as the cache has them, such as '000.png'" in result.stderr

    def test_wrong_calls(self, rich, out):
        assert cli("copy", rich[0]).exit_code == cli("copy", rich[0], out, "--split", "dev").exit_code == 2
