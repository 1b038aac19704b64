"""Never stale and never wasteful."""

import logging
import os
import shutil

import pytest
import torch
from support import models
from support.files import assert_same, fill, put, reasons, rows, settle, shards, tree
from support.functions import colour, letters

import prebake
from prebake import encoders, sources
from prebake.builder import decode, hashing
from prebake.builder.plan import Plan


def test_a_picture_overwritten_with_its_size_and_mtime_kept_is_encoded_again(src, cache):
    path = put(src / "a.bmp", (255, 0, 0), caption="a")
    settle()
    prebake.build(src, cache, encoders=[colour(), letters()])
    before = path.stat()
    put(path, (0, 0, 255))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    settle()
    report = prebake.build(src, cache, encoders=[colour(), letters()])
    assert report.encoded == {"colour": 1, "text": 0}
    assert report.reasons["colour"] == {"picture changed": 1}
    assert rows(cache)["a.bmp"]["colour"].tolist() == [0, 0, 255]


def test_a_file_rewritten_in_the_instant_after_a_build_is_noticed(src, cache):
    for level in range(20):
        put(src / "a.bmp", (level, 0, 0))
        prebake.build(src, cache, encoders=colour())
        assert rows(cache)["a.bmp"]["colour"][0] == level


def test_other_weights_in_the_same_folder_redo_the_text_alone(src, cache, saved, tmp_path):
    fill(src, 3)
    folder = shutil.copytree(saved / "t5", tmp_path / "t5")
    wanted = [encoders.Latents(saved / "vae"), encoders.Text(folder)]
    settle()
    prebake.build(src, cache, encoders=wanted)
    before = rows(cache)["000.png"]["text"]
    models.save(folder, models.t5(seed=1))
    report = prebake.build(src, cache, encoders=wanted)
    assert report.encoded == {"latents": 0, "text": 4}
    assert report.reasons["text"] == {"weights changed": 4}
    assert not torch.equal(rows(cache)["000.png"]["text"], before)


def test_a_new_size_serves_larger_latents_and_the_old_size_is_still_there(src, cache, saved):
    fill(src, 2, (128, 128))
    for size, encoded in [(64, 2), (128, 2), (64, 0)]:
        report = prebake.build(src, cache, encoders=encoders.Latents(saved / "vae"), size=size)
        assert report.encoded == {"latents": encoded}
        assert rows(cache)["000.png"]["latents"].shape == (4, size // 8, size // 8)


def test_add_rename_and_delete_cost_one_encode(src, cache):
    paths = fill(src, 20, captions=False)
    prebake.build(src, cache, encoders=colour())
    put(src / "new.png", 99)
    paths[0].rename(src / "renamed.png")
    paths[1].unlink()
    report = prebake.build(src, cache, encoders=colour())
    assert (report.rows, report.encoded, report.reused) == (20, {"colour": 1}, {"colour": 19})
    served = {id for batch in prebake.Loader(prebake.open(cache), 6) for id in batch["id"]}
    assert served == {path.name for path in src.iterdir()}


def test_an_edited_caption_costs_one_text_encode(src, cache):
    fill(src, 5)
    prebake.build(src, cache, encoders=[colour(), letters()])
    (src / "002.txt").write_text("mended")
    report = prebake.build(src, cache, encoders=[colour(), letters()])
    assert report.encoded == {"colour": 0, "text": 1}
    assert report.reasons["text"] == {"caption changed": 1}
    assert rows(cache)["002.png"]["caption"] == "mended"


def test_equal_captions_are_stored_once_at_any_batch_size(src, tmp_path, saved):
    for number in range(100):
        put(src / f"{number}.png", number, (8, 8), ["a cat", "a big red dog on the mat"][number % 2])
    sizes = []
    for batch_size in (1, 16):
        cache = tmp_path / f"at-{batch_size}"
        report = prebake.build(src, cache, encoders=encoders.Text(saved / "t5"), batch_size=batch_size)
        assert report.encoded == {"text": 3}
        sizes.append(sum(shard.stat().st_size for shard in shards(cache)))
    assert sizes[0] == sizes[1]


def test_a_rebuild_with_nothing_changed_reads_loads_and_writes_nothing(src, cache, saved, monkeypatch, caplog):
    fill(src, 4)
    settle()
    wanted = [encoders.from_pipeline(saved / "sd"), encoders.Features(saved / "dinov2")]
    caplog.set_level(logging.DEBUG, "prebake")
    first = prebake.build(src, cache, encoders=wanted, size=32)
    assert "loading" in caplog.text
    before = tree(cache)
    caplog.clear()
    monkeypatch.setattr(decode, "decode_picture", None)
    monkeypatch.setattr(hashing, "_hash_inputs", None)
    again = prebake.build(src, cache, encoders=wanted, size=32)
    assert "loading" not in caplog.text
    assert (again.snapshot, sum(again.encoded.values())) == (first.snapshot, 0)
    assert tree(cache) == before


def test_a_model_without_work_is_not_loaded(src, cache, saved, caplog):
    fill(src, 2)
    wanted = [encoders.Latents(saved / "vae"), encoders.Text(saved / "t5")]
    prebake.build(src, cache, encoders=wanted)
    (src / "000.txt").write_text("a dog")
    caplog.set_level(logging.DEBUG, "prebake")
    prebake.build(src, cache, encoders=wanted)
    assert f"loading {saved / 't5'}" in caplog.text
    assert f"loading {saved / 'vae'}" not in caplog.text


def test_adding_an_encoder_leaves_the_other_shards_untouched(src, cache):
    fill(src, 3)
    prebake.build(src, cache, encoders=colour())
    before = tree(cache / "shards" / "colour")
    report = prebake.build(src, cache, encoders=[colour(), encoders.Pixels()])
    assert report.reasons == {"colour": {}, "pixels": {"new encoder": 3}}
    assert tree(cache / "shards" / "colour") == before


def test_moving_the_source_the_model_and_the_cache_costs_nothing(src, cache, saved, tmp_path):
    fill(src, 3)
    first = prebake.build(src, cache, encoders=encoders.Latents(saved / "vae"))
    expected = rows(cache)
    vae = shutil.copytree(saved / "vae", tmp_path / "other-name")
    moved = cache.rename(tmp_path / "moved")
    again = prebake.build(src.rename(tmp_path / "elsewhere"), moved, encoders=encoders.Latents(vae))
    assert (again.snapshot, again.encoded) == (first.snapshot, {"latents": 0})
    assert_same(rows(moved), expected)
    assert not any(str(tmp_path).encode() in content for content, _ in tree(moved).values())


def test_a_loaded_model_shares_entries_with_its_folder(src, cache, saved):
    fill(src, 2)
    by_path = [encoders.Latents(saved / "vae", precision="fp32"), encoders.Text(saved / "t5", precision="fp32")]
    prebake.build(src, cache, encoders=by_path)
    loaded = [encoders.Latents(models.vae()), encoders.Text(models.t5(), models.word_tokenizer())]
    assert prebake.build(src, cache, encoders=loaded).encoded == {"latents": 0, "text": 0}


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        (lambda: encoders.Latents(models.vae(seed=1)), "weights"),
        (lambda: encoders.Latents(models.vae(scaling_factor=0.5)), "config and normalisation"),
        (lambda: encoders.Latents(models.vae(), precision="bf16"), "precision"),
        (lambda: encoders.Latents(models.vae(), dtype=torch.float32), "dtype"),
        (lambda: encoders.Latents(models.vae(), posterior="mean"), "posterior"),
    ],
)
def test_whatever_changes_values_changes_the_key(src, cache, changed, reason):
    fill(src, 1)
    prebake.build(src, cache, encoders=encoders.Latents(models.vae()))
    assert prebake.build(src, cache, encoders=changed()).reasons == {"latents": {f"{reason} changed": 1}}


def test_another_tokenizer_changes_the_key(src, cache):
    fill(src, 1)
    prebake.build(src, cache, encoders=encoders.Text(models.t5(), models.word_tokenizer()))
    other = encoders.Text(models.t5(), models.word_tokenizer(template="<s> $A"))
    assert prebake.build(src, cache, encoders=other).reasons == {"text": {"tokenizer changed": 2}}


def test_auto_precision_keeps_what_the_cache_was_built_with(src, cache, saved):
    fill(src, 1)
    for precision in ("fp32", "bf16"):
        prebake.build(src, cache, encoders=encoders.Latents(saved / "vae", precision=precision))
        assert prebake.build(src, cache, encoders=encoders.Latents(saved / "vae")).encoded == {"latents": 0}


def test_a_function_that_changed_under_its_version_warns(src, cache):
    fill(src, 2)
    prebake.build(src, cache, encoders=colour())
    peak = encoders.Function("colour", lambda image: image.amax((2, 3)))
    report = prebake.build(src, cache, encoders=peak)
    assert report.encoded == {"colour": 0}
    assert "version" in reasons(report.warnings, "colour")
    report = prebake.build(src, cache, encoders=encoders.Function("colour", peak.fn, version="2"))
    assert (report.encoded, report.warnings) == ({"colour": 2}, [])


def test_a_dry_run_writes_nothing_and_predicts_the_build(src, cache, saved):
    fill(src, 6)
    wanted = [encoders.Latents(saved / "vae"), encoders.Pixels()]
    planned = prebake.build(src, cache, encoders=wanted, flip=True, dry_run=True)
    assert not cache.exists()
    assert not planned.committed
    assert planned.encoded == prebake.build(src, cache, encoders=wanted, flip=True).encoded
    assert planned.estimated_bytes == pytest.approx(sum(each.stat().st_size for each in shards(cache)), rel=0.05)
    put(src / "new.png", 77)
    before = tree(cache)
    assert prebake.build(src, cache, encoders=wanted, flip=True, dry_run=True).reasons["pixels"] == {"new": 2}
    assert tree(cache) == before


def test_a_picture_saved_during_the_build_is_not_stored_under_its_old_key(src, cache, monkeypatch):
    paths = fill(src, 8)
    original = paths[7].read_bytes()
    work = Plan.work

    def meddle(*arguments):
        put(paths[7], (1, 2, 3))
        return work(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Plan, "work", meddle)
        assert "changed during" in reasons(prebake.build(src, cache, encoders=colour()).rejected, "007.png")
    paths[7].write_bytes(original)
    assert prebake.build(src, cache, encoders=colour()).encoded == {"colour": 1}


def test_an_open_cache_keeps_its_snapshot(cache):
    prebake.build(sources.Tensors({"x": torch.arange(4)}), cache)
    opened = prebake.open(cache)
    prebake.build(sources.Tensors({"x": torch.arange(10, 12)}), cache)
    assert opened.to_dict()["x"].tolist() == [0, 1, 2, 3]
    assert prebake.open(cache).to_dict()["x"].tolist() == [10, 11]
    assert len(prebake.open(cache, snapshot=opened.snapshot[:8])) == 4


def test_a_damaged_memo_is_only_forgotten(src, cache):
    fill(src, 3)
    settle()
    first = prebake.build(src, cache, encoders=colour())
    memo = next((cache / "memo").iterdir())
    assert b"photo 1" in memo.read_bytes()
    memo.write_bytes(memo.read_bytes().replace(b"photo 1", b"photo 7"))
    assert prebake.build(src, cache, encoders=colour()).snapshot == first.snapshot
