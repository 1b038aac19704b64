"""A copy's folder: stopped at every write, in use for something else, and with its card."""

import shutil
from itertools import count

import pytest
import torch
import yaml
from markdown_it import MarkdownIt
from support.damage import bake, files
from support.faults import failing
from support.files import assert_same, shards

import prebake
from prebake import InputError, sources
from prebake.maintenance.copies import entries
from prebake.maintenance.repair import verify
from prebake.store.format.recognition import is_cache
from prebake.store.storage.local import LocalStorage


@pytest.fixture
def view(cache):
    bake(cache, range(6))
    return prebake.open(cache).select([4, 0])


@pytest.mark.parametrize("mode", ["crash", "torn write", "full disk"])
def test_stopped_at_every_step(view, out, mode, monkeypatch):
    monkeypatch.setattr(entries, "SHARD_BYTES", 300)
    prebake.copy(view, out)
    undisturbed, expected = files(out), view.to_dict()
    for at in count():
        shutil.rmtree(out)
        with failing(at, mode) as struck:
            prebake.copy(view, out)
        if (out / "prebake.json").exists():
            assert files(out).keys() >= undisturbed.keys()
        else:
            with pytest.raises((prebake.IncompleteCacheError, prebake.errors.NotFoundError)):
                prebake.open(out)
        sealed = {name: state for name, state in files(out).items() if name.startswith("shards")}
        assert_same(prebake.copy(view, out).to_dict(), expected)
        assert files(out).keys() == undisturbed.keys()
        assert sealed.items() <= files(out).items()
        if not struck:
            break
    assert at > 30
    assert verify(out).ok


def test_a_finished_copy_is_not_written_again(view, out):
    prebake.copy(view, out)
    before = files(out)
    prebake.copy(view, out)
    assert files(out) == before


def test_what_else_is_there_is_refused_and_untouched(view, cache, tmp_path):
    for name in ("notes.txt", "README.md"):
        (tmp_path / f"with {name}").mkdir()
        (tmp_path / f"with {name}" / name).write_text("mine")
    (tmp_path / "file").write_text("mine")
    bake(tmp_path / "other", range(2))
    for name, last in (("stopped copy", "prebake.json"), ("stopped early", "snapshots")):
        prebake.copy(cache, tmp_path / name)
        (tmp_path / name / "prebake.json").unlink()
        if last == "snapshots":
            shutil.rmtree(tmp_path / name / "snapshots")
            shutil.rmtree(tmp_path / name / "index")
    for name, message in {
        "with notes.txt": r"holds other files \(notes.txt\)",
        "with README.md": r"holds other files \(README.md\)",
        "file": "is a file",
        "other": "is a cache already, with other rows",
        cache.name: "is a cache already, with other rows",
        "stopped copy": r"holds other unfinished work \(snapshots/",
        "stopped early": r"holds other unfinished work \(shards/",
    }.items():
        before = files(tmp_path)
        with pytest.raises(InputError, match=message):
            prebake.copy(view, tmp_path / name)
        assert files(tmp_path) == before


def test_a_cache_with_older_snapshots_does_not_pass_for_a_copy_of_itself(view, cache):
    bake(cache, range(3))
    with pytest.raises(InputError, match="with more than this copy"):
        prebake.copy(cache, cache)


def test_a_lost_shard_is_copied_again(view, out):
    prebake.copy(view, out)
    shards(out, "text")[0].unlink()
    assert_same(prebake.copy(view, out).to_dict(), view.to_dict())


def test_the_card_turns_the_viewer_off_and_keeps_text_as_text(cache, out):
    names = ["<script>x</script>", "a`b``c", "[link](http://example.com)", "two\n\n# lines", "a|b", "`"]
    samples = [{"x|<b>": 1, "x": torch.zeros(2), "label": name} for name in names]
    prebake.build(sources.Dataset(samples), cache)
    prebake.copy(cache, out)
    _, front, body = (out / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(front) == {"viewer": False, "tags": ["prebake"]}
    spans = [span for block in MarkdownIt().enable("table").parse(body) for span in block.children or ()]
    assert {span.type for span in spans} == {"text", "code_inline", "softbreak"}
    assert {span.content for span in spans if span.type == "code_inline"} >= {
        name.replace("\n", "\\n") for name in [*names, "x|<b>"]
    }
    assert "6 rows (6 train)" in body


def test_an_edited_card_stays(view, out, caplog):
    prebake.copy(view, out)
    (out / "README.md").write_text("All my own words")
    (out / "prebake.json").unlink()
    prebake.copy(view, out)
    assert (out / "README.md").read_text() == "All my own words"
    assert "README.md is left as it is" in caplog.text


def test_a_download_that_has_only_begun_is_a_cache(view, tmp_path, out):
    prebake.copy(view, out)
    begun = tmp_path / "begun"
    (begun / ".cache/huggingface/download").mkdir(parents=True)
    (begun / ".gitattributes").write_text("*.arrow filter=lfs\n")
    card = (out / "README.md").read_text()
    for text in (card[:60], card[:60].replace("\n", "\r\n"), card.replace("viewer:", "license: mit\nviewer:")):
        (begun / "README.md").write_bytes(text.encode())
        assert is_cache(LocalStorage(begun))
    (begun / ".cache/pip").mkdir()
    assert not is_cache(LocalStorage(begun))
