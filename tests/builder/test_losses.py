"""A build says what it takes away, and still succeeds."""

import json

import pytest
import torch
from support.files import cli, fill, put, reasons
from support.functions import colour, letters

import prebake
from prebake import encoders, sources


@pytest.mark.parametrize("dry_run", [False, True])
def test_dropped_columns_are_named(src, cache, saved, dry_run):
    fill(src, 2, (32, 32))
    first = prebake.build(src, cache, encoders=[encoders.Features(saved / "dinov2"), letters(), colour()])
    report = prebake.build(src, cache, encoders=[colour(), encoders.Pixels()], dry_run=dry_run)
    assert (report.dropped_columns, report.removed_rows) == (["features", "features_pooled", "text"], [])
    assert first.snapshot[:12] in reasons(report.warnings, "columns")
    assert report.committed != dry_run


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_column_that_its_encoder_no_longer_makes_is_named(src, cache, saved, dry_run):
    fill(src, 1)
    prebake.build(src, cache, encoders=encoders.Latents(saved / "vae"))
    report = prebake.build(src, cache, encoders=encoders.Latents(saved / "vae", "mean"), dry_run=dry_run)
    assert report.dropped_columns == ["latents_std"]


def test_what_a_function_no_longer_returns_is_named_once_it_has_run(src, cache):
    fill(src, 1)
    prebake.build(src, cache, encoders=encoders.Function("f", lambda image: {"a": image, "b": image}))
    report = prebake.build(src, cache, encoders=encoders.Function("f", lambda image: {"a": image}, version="2"))
    assert report.dropped_columns == ["f_b"]


def test_removed_rows_are_named_and_renamed_or_edited_ones_are_not(src, cache):
    paths = fill(src, 6, captions=False)
    put(src / "copy.png", 5)
    prebake.build(src, cache, encoders=colour())
    paths[0].rename(src / "renamed.png")
    put(paths[1], 99)
    paths[2].unlink()
    paths[3].write_bytes(b"no longer a picture")
    (src / "copy.png").unlink()
    report = prebake.build(src, cache, encoders=colour())
    assert report.removed_rows == ["002.png", "003.png", "copy.png"]
    assert "removes 3 of 7 rows: 002.png, 003.png, copy.png" in reasons(report.warnings, "rows")
    again = prebake.build(src, cache, encoders=colour())
    assert (again.removed_rows, again.warnings) == ([], [])


def test_lost_labels_classes_captions_and_metadata_are_named(src, cache):
    for number, name in enumerate(["cat/a", "cat/b", "dog/c"]):
        put(src / f"{name}.png", number, caption="a pet")
    prebake.build(sources.Folder(src, classes=True), cache, encoders=colour())
    (src / "cat" / "b.txt").unlink()
    report = prebake.build(sources.Folder(src, classes=False), cache, encoders=colour())
    assert report.dropped_columns == ["label"]
    assert "2 classes: cat, dog" in reasons(report.warnings, "label")
    assert "3 rows without the label" in reasons(report.warnings, "label")
    assert "1 row without the caption: cat/b.png" in reasons(report.warnings, "caption")


def test_lost_metadata_is_named(cache):
    prebake.build(sources.Dataset([{"x": torch.ones(1), "score": 1, "source": "web", "year": 2}]), cache)
    report = prebake.build(sources.Dataset([{"x": torch.ones(1), "source": "web", "year": 2}]), cache)
    assert report.dropped_columns == ["score"]


def test_the_command_says_it_once_before_it_encodes_and_the_page_repeats_it(src, cache, saved, tmp_path):
    fill(src, 20, (16, 16))
    put(tmp_path / "wrong" / "only.png", 99, (16, 16))
    assert cli("build", src, cache, "--text", saved / "t5").exit_code == 0
    planned = cli("build", tmp_path / "wrong", cache, "--pixels", "--dry-run")
    assert "1 column to drop, 20 rows to remove" in planned.stdout
    assert "warning: columns: this build drops text." in planned.stderr
    assert len(json.loads(cli("build", src, cache, "--pixels", "--dry-run", "--json").stdout)["dropped_columns"]) == 1
    done = cli("build", tmp_path / "wrong", cache, "--pixels")
    assert (done.exit_code, done.stderr.count("removes 20 of 20 rows: 000.png")) == (0, 1)
    assert "1 column dropped, 20 rows removed" in done.stdout
    cli("report", cache, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "removes 20 of 20 rows" in page
    assert "Losses since the snapshot before" in page
    assert "Other warnings" not in page
