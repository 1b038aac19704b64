"""What `diff` says of known edits."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import fixture, models
from support.damage import bake, current, forge
from support.files import cli, fill, put, python
from support.functions import colour, letters
from support.items import Given
from support.serving import served
from support.videos import film

import prebake
from prebake import encoders, sources
from prebake.maintenance.comparing import unequal
from prebake.maintenance.diff import diff
from prebake.sources.base import Item
from prebake.store.format import parts
from prebake.store.format.snapshot import commit

NO_ROWS = {"added": [], "removed": [], "renamed": [], "changed": {}, "reordered": False}


def changes(cache, *ids):
    result = cli("diff", cache, *ids, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def reasons(cache):
    return {reason: [row["id"] for row in rows] for reason, rows in changes(cache)["rows"]["changed"].items()}


def build(source, cache, **options):
    return prebake.build(source, cache, **{"encoders": encoders.Pixels(), "size": 16} | options)


def records(cache, **columns):
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    prebake.build(sources.Dataset([{"x": torch.tensor([n]), **row} for n, row in enumerate(rows)]), cache)


def test_each_edit_of_a_folder_is_named(src, cache, tmp_path):
    paths = fill(src, 8)
    for path in paths:
        put(tmp_path / "masks" / path.name, (255, 255, 255))
    source, wanted = sources.Folder(src, masks=tmp_path / "masks"), [encoders.Pixels(), encoders.Mask(), letters()]
    build(source, cache, encoders=wanted)
    put(paths[0], 100)
    put(tmp_path / "masks" / "001.png", (0, 0, 0))
    paths[2].with_suffix(".txt").write_text("a cat\x1b[2J")
    paths[3].unlink()
    paths[4].write_bytes(b"broken")
    paths[5].rename(src / "moved.png")
    put(src / "new.png", 101)
    build(source, cache, encoders=wanted)
    rows = changes(cache)["rows"]
    assert (rows["added"], rows["renamed"]) == (["new.png"], [{"old": "005.png", "new": "moved.png"}])
    assert [(row["id"], bool(row["rejected"])) for row in rows["removed"]] == [("003.png", False), ("004.png", True)]
    assert reasons(cache) == {
        "picture": ["000.png"],
        "mask": ["001.png", "moved.png"],
        "caption": ["002.png", "moved.png"],
    }
    assert rows["changed"]["caption"][1] == {"id": "moved.png", "old": ["photo 5"], "new": [""]}
    said = cli("diff", cache).stdout
    assert "rows: 1 added, 2 removed, 1 renamed, 4 changed" in said
    assert "since rejected (1):\n    004.png: the file is not a picture" in said
    assert "002.png\n      - photo 2\n      + a cat" in said
    assert "\x1b" not in said


def test_the_arguments_choose_the_snapshots(cache):
    first = bake(cache, range(2)).snapshot
    assert "no snapshot before" in cli("diff", cache).stderr
    second, third = (bake(cache, range(rows)).snapshot for rows in (3, 12))
    for given_ids, old, new in (([], second, third), ([first[:8]], first, third), ([second, first], second, first)):
        found = changes(cache, *given_ids)
        assert (found["old"]["id"], found["new"]["id"]) == (old, new)
    assert len(changes(cache)["rows"]["added"]) == 9
    assert "added (9): 3, 4, 5, 6, 7, ...\n" in cli("diff", cache).stdout
    assert "the same snapshot" in cli("diff", cache, third).stdout


def test_a_new_model_changes_its_columns_and_no_row(src, cache):
    fill(src, 2)
    build(src, cache, encoders=[encoders.Latents(models.vae()), letters(), colour()])
    build(src, cache, encoders=[encoders.Latents(models.vae(1)), letters(), encoders.Pixels()], prompts=["a dog"])
    found = changes(cache)
    assert (found["rows"], found["options"]) == (NO_ROWS, {})
    assert (found["columns"]["added"], found["columns"]["removed"]) == (["pixels"], ["colour"])
    changed = {name: list(own) for name, own in found["columns"]["changed"].items()}
    assert changed == {"latents": ["weights"], "latents_std": ["weights"]}
    assert found["prompts"] == {"added": ["a dog"], "removed": []}
    assert "latents changed: weights\n" in cli("diff", cache).stdout


def test_a_setting_is_shown_with_its_values(src, cache, saved):
    fill(src, 2)
    for codec in ("raw", "int8"):
        prebake.build(src, cache, encoders=encoders.Text(saved / "t5", codec=codec))
    assert "text changed: codec (raw -> int8)\n\nThe rows are the same." in cli("diff", cache).stdout


def test_a_column_that_is_made_from_another_changes_with_it(src, cache):
    fill(src, 2)
    ids = []
    for version in ("1", "2"):
        # The second function's keys change, as they would if it read the first one's column.
        build(src, cache, encoders=[colour(version=version), colour("derived", version=version)])
        snapshot = prebake.open(cache)._snapshot
        first, second = snapshot.content.encoders
        second = replace(second, inputs=["colour"], identity={}, fingerprint="0" * 32)
        ids.append(commit(snapshot.storage, replace(snapshot.content, encoders=[first, second]), snapshot.notes, None))
    found = changes(cache, *ids)
    assert (found["rows"], list(found["columns"]["changed"]["derived"])) == (NO_ROWS, ["its input colour"])


@pytest.mark.parametrize(
    ("option", "value", "expected"),
    [
        ("size", 32, {"size": ["square.png", "wide.png"]}),
        ("crops", 2, {"crop": ["square.png", "wide.png"]}),
        ("flip", True, {"flip": ["square.png", "wide.png"]}),
        ("background", "black", {"background": ["square.png", "wide.png"]}),
        ("seed", 5, {}),
    ],
)
def test_an_option_is_named_with_the_rows_that_it_touches(src, cache, option, value, expected):
    put(src / "square.png", 0)
    put(src / "wide.png", 1, (256, 64))
    build(src, cache)
    build(src, cache, **{option: value})
    assert (list(changes(cache)["options"]), reasons(cache)) == ([option], expected)


def test_another_seed_moves_only_the_crops_that_have_room(src, cache):
    put(src / "square.png", 0)
    put(src / "wide.png", 1, (256, 64))
    for seed in (0, 1):
        build(src, cache, crops=2, seed=seed)
    assert reasons(cache) == {"crop": ["wide.png"]}


def test_references_and_a_dropout_caption(src, cache, tmp_path):
    fill(src, 2)
    for number in range(2):
        put(tmp_path / "inputs" / f"00{number}.png", 10 + number)
    source = sources.Folder(src, references=tmp_path / "inputs")
    wanted = [encoders.Pixels(), letters()]
    build(source, cache, encoders=wanted, caption_rules=prebake.CaptionRules("sks"))
    put(tmp_path / "inputs" / "001.png", 20)
    build(source, cache, encoders=wanted, caption_rules=prebake.CaptionRules("sks", keep_trigger=True))
    assert reasons(cache) == {"reference_0": ["001.png"]}
    assert changes(cache)["options"]["caption_rules.keep_trigger"] == {"old": False, "new": True}


def test_clips_and_a_rejected_videos_rows(src, cache):
    film(src / "a.mp4", 10)
    film(src / "b.mp4", 12)
    options = {"size": prebake.Buckets([16, 32]), "max_rejected": 1}
    build(src, cache, clips=prebake.Clips(5, take="chunks"), **options)
    (src / "b.mp4").write_bytes(b"broken")
    build(src, cache, clips=prebake.Clips(4, take="chunks"), **options)
    assert reasons(cache) == {"clip": ["a.mp4@16#0", "a.mp4@16#1", "a.mp4@32#0", "a.mp4@32#1"]}
    assert [bool(row["rejected"]) for row in changes(cache)["rows"]["removed"]] == [True] * 4


def test_copies_of_a_picture_are_renamed_one_for_one(src, cache):
    for name in "abc":
        put(src / f"{name}.png", 0, caption=name)
    build(src, cache)
    shutil.rmtree(src)
    for name, caption in (("x", "c"), ("y", "new")):
        put(src / f"{name}.png", 0, caption=caption)
    build(src, cache)
    rows = changes(cache)["rows"]
    assert rows["renamed"] == [{"old": "c.png", "new": "x.png"}, {"old": "a.png", "new": "y.png"}]
    assert ([row["id"] for row in rows["removed"]], reasons(cache)) == (["b.png"], {"caption": ["y.png"]})


def test_labels_go_by_their_names(cache):
    records(cache, label=["cat", "dog", "dog"])
    records(cache, label=["cat", "dog", "ant"])
    found = changes(cache)
    assert found["rows"]["changed"] == {"label": [{"id": "2", "old": "dog", "new": "ant"}]}
    assert (found["classes"]["added"], list(found["columns"]["changed"])) == (["ant"], ["label"])


def test_splits_and_repeats(cache):
    for split, repeats in (("train", 1), ("val", 3)):
        items = [Item("a.png", {}, ("a",), split=split), Item("b.png", {}, ("b",), repeats=repeats)]
        prebake.build(Given(items), cache, encoders=letters())
    assert changes(cache)["rows"]["changed"] == {
        "split": [{"id": "a.png", "old": "train", "new": "val"}],
        "repeats": [{"id": "b.png", "old": 1, "new": 3}],
    }


def test_metadata_goes_by_its_values_however_they_are_stored(cache, monkeypatch):
    monkeypatch.setattr(parts, "PART_ROWS", 2)
    nan = float("nan")
    records(cache, score=[nan, 1.5, None], kind=[1, 2, 3], boxes=[[{"x": nan}], [], [{"x": 1.0}]], gone=[1, 1, 1])
    records(cache, score=[nan, None, None], kind=["a", 2, 3], boxes=[[{"x": nan}], [], [{"x": 2.0}]], come=[1, 1, 1])
    assert len(prebake.open(cache)._content.parts) > 1
    assert reasons(cache) == {"metadata score": ["1"], "metadata kind": ["0"], "metadata boxes": ["2"]}
    assert changes(cache)["columns"] == {"added": ["come"], "removed": ["gone"], "changed": {}}


def test_a_long_caption_is_shown_where_it_differs(cache):
    for word in ("cat", "dog"):
        records(cache, caption=[f"{'long ' * 100}{word}{' long' * 100}"])
    lines = cli("diff", cache).stdout.splitlines()[-2:]
    assert ("long cat long" in lines[0], "long dog long" in lines[1], max(map(len, lines)) < 200) == (True,) * 3


def test_another_order_of_the_same_rows(cache):
    for order in ("ab", "ba"):
        prebake.build(Given(Item(id, {}, (id,)) for id in order), cache, encoders=letters())
    assert changes(cache)["rows"] == NO_ROWS | {"reordered": True}


_CELLS = st.none() | st.lists(st.none() | st.fixed_dictionaries({"x": st.none() | st.integers(0, 1)}), max_size=2)


@given(st.lists(st.tuples(_CELLS, _CELLS), min_size=1, max_size=6))
def test_nested_arrays_compare_as_python_values_do(pairs):
    kind = pa.list_(pa.struct({"x": pa.int64()}))
    old, new = (pa.array(values, kind)[1:] for values in zip(*pairs, strict=True))
    assert np.array_equal(unequal(old, new), [one != other for one, other in pairs[1:]])


def test_a_cache_of_release_1_and_no_torch(cache):
    shutil.copytree(fixture.FOLDER / "cache", cache)
    body = json.loads(current(cache).read_text())
    body["content"]["classes"][0] = "kitten"
    forge(cache, body | {"committed": "2999-01-01T00:00:00+00:00"})
    assert changes(cache)["rows"]["changed"] == {"label": [{"id": "a.bmp", "old": "cat", "new": "kitten"}]}
    code = """
import sys
from prebake.cli import app
for command in ("diff", "rollback"):
    app([command, sys.argv[1]], standalone_mode=False)
assert "torch" not in sys.modules
"""
    assert "a.bmp: cat -> kitten" in python(code, cache)
    assert fixture.describe(cache) == json.loads((fixture.FOLDER / "expected.json").read_text("utf-8"))


@pytest.mark.servers
def test_over_http_with_no_listing_and_no_shards(cache):
    first, second, _ = (bake(cache, range(rows)).snapshot for rows in (2, 3, 4))
    shutil.rmtree(cache / "shards")
    with served(cache.parent) as url:
        assert diff(url + cache.name).old.id == second
        assert changes(url + cache.name, first[:12])["rows"]["added"] == ["2", "3"]
