"""Caches and saved positions pass between the first release's own code and today's, in both directions."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from support import releases
from support.files import ROOT, assert_same, put

import prebake

PARTS = "prebake.store.format.parts"
EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True}
_RUN = """
import sys
from pathlib import Path

tests, root, saved = map(Path, sys.argv[1:])
sys.path.append(str(tests))
from support import releases

releases.run_as_first_release(root, saved)
"""
every_case = pytest.mark.parametrize("name", releases.CASES)
every_right_case = pytest.mark.parametrize("name", [name for name in releases.CASES if name != "mixed metadata"])


@pytest.fixture(scope="module")
def both(tmp_path_factory, saved, release_1):
    """Each case as both built it. `first` and `today` hold what each saw, by case. Tests must not change `root`."""
    root, today = tmp_path_factory.mktemp("releases"), {}
    for name, case in releases.CASES.items():
        (root / "sources" / name).mkdir(parents=True)
        case.write(root / "sources" / name)
    for name in releases.CASES:
        cache = root / "today" / name
        report = releases.build(name, root, cache, saved, PARTS)
        today[name] = {"report": report, "contents": releases.contents(cache)}
    release_1(_RUN, ROOT / "tests", root, saved)
    return SimpleNamespace(root=root, first=torch.load(root / "seen.pt", weights_only=True), today=today)


def for_free(report):
    """What a second build should report, given the first one's."""
    return report | {"encoded": dict.fromkeys(report["encoded"], 0), "reused": report["encoded"]}


@every_case
def test_its_cache_opens_whole(both, name):
    assert_same(releases.contents(both.root / "first" / name), both.first[name]["contents"], **EXACTLY)


@every_case
def test_its_saved_positions_resume_with_the_batches_that_it_gave_next(both, name):
    for position in both.first[name]["positions"]:
        loader = releases.loader(both.root / "first" / name)
        loader.load_state_dict(position["state"])
        assert position["batches"]
        assert_same(releases.two_epochs(loader), position["batches"], **EXACTLY)


@every_right_case
def test_its_cache_is_rebuilt_for_free(both, name, cache, saved):
    shutil.copytree(both.root / "first" / name, cache)
    assert releases.build(name, both.root, cache, saved, PARTS) == for_free(both.first[name]["report"])
    assert_same(releases.contents(cache), both.first[name]["contents"], **EXACTLY)


@every_right_case
def test_a_new_build_makes_the_snapshot_that_it_made(both, name):
    """With no memo to lean on. Today's resize may be 2 levels from its own, which the keys do not show."""
    today, first = both.today[name], both.first[name]
    assert today["contents"]["types"] == first["contents"]["types"]
    assert today["contents"]["table"] == first["contents"]["table"]
    assert today["report"] == first["report"]
    for row, expected in zip(today["contents"]["rows"], first["contents"]["rows"], strict=True):
        for column in row.keys() & {"pixels", "edges"}:
            assert_same(row[column], expected[column], rtol=0, atol=2)
        for column in row.keys() & {"mask", "text", "tokens", "label", "crop_top_left", "original_size"}:
            assert_same(row[column], expected[column], rtol=0, atol=0.01)


@every_right_case
def test_it_opens_todays_cache_and_rebuilds_it_for_free(both, name):
    today, first = both.today[name], both.first[name]
    assert_same(first["today's contents"], today["contents"], **EXACTLY)
    assert first["today's rebuilt"] == for_free(today["report"])


def test_the_metadata_that_it_changed_is_corrected_for_free_and_it_reads_ours_as_json(both, cache, saved):
    name = "mixed metadata"
    shutil.copytree(both.root / "first" / name, cache)
    assert not any(releases.build(name, both.root, cache, saved, PARTS)["encoded"].values())
    assert prebake.open(cache).table.select(list(releases.MIXED)).to_pydict() == releases.MIXED
    seen = both.first[name]["today's contents"]["table"]
    for column, values in releases.MIXED.items():
        assert [row[column] and json.loads(row[column]) for row in seen] == values
    assert [row["mixed"] for row in seen] == [row["mixed"] for row in both.first[name]["contents"]["table"]]


def test_its_models_entries_pass_the_spot_check_when_a_picture_is_added(both, src, cache, saved):
    shutil.copytree(both.root / "first" / "models", cache)
    shutil.copytree(both.root / "sources" / "models", src, dirs_exist_ok=True)
    put(src / "new.png", 99, caption="a red cat")
    report = prebake.build(cache=cache, device="cpu", **releases.models(src, saved))
    assert report.encoded == {"latents": 2, "text": 1, "t5": 1, "features": 2}
    assert report.warnings == []


def test_the_cases_have_what_they_are_named_for(both):
    def table(name):
        return both.first[name]["contents"]["table"]

    assert len(list((both.root / "first/several parts/snapshots/parts").iterdir())) > 5
    assert [row["late"] for row in table("several parts") if row["late"]] == [7]
    assert both.first["sidecars"]["report"]["rejected"] == ["broken.png"]
    assert any("café" in row["caption"] for row in table("sidecars"))
    assert both.first["masks and controls"]["report"]["rows"] == 6
    assert "meta_pixels" in table("metadata")[0]
    assert "long.mp4#1" in [row["id"] for row in table("clips")]
