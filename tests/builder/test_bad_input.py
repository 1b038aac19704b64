"""Rejections, and the errors that end a build."""

import pytest
import torch
from PIL import ImageFile
from support import models
from support.files import fill, noise, planes, put, reasons, rows, tree
from support.functions import colour

import prebake
from prebake import InputError, encoders, sources
from prebake.builder import decode
from prebake.builder.executors.base import Executor
from prebake.errors import EncoderError
from prebake.sources.inputs import File


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_half_a_jpeg_is_rejected_by_name_and_remembered(src, cache, monkeypatch):
    cut_in_half(fill(src, 10, extension="jpg")[9])
    report = prebake.build(src, cache, encoders=encoders.Pixels())
    assert (report.rows, report.found) == (9, 10)
    assert [id for id, _ in report.rejected] == ["009.jpg"]
    assert "ends early" in report.rejected[0][1]
    assert "009.jpg" not in rows(cache)
    monkeypatch.setattr(decode, "decode_picture", None)
    assert prebake.build(src, cache, encoders=encoders.Pixels()).rejected == report.rejected


def test_half_a_jpeg_is_rejected_even_where_the_program_told_pillow_to_pad_it(src, cache, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    cut_in_half(fill(src, 10, extension="jpg")[9])
    assert prebake.build(src, cache, encoders=encoders.Pixels()).rows == 9
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize(("content", "words"), [(b"", "is empty"), (b"<html>404</html>", "not a picture")])
def test_a_file_that_is_no_picture_is_rejected(src, cache, content, words):
    fill(src, 4)[0].write_bytes(content)
    assert words in reasons(prebake.build(src, cache, encoders=colour()).rejected, "000.png")


@pytest.mark.parametrize(("bad", "limit"), [(1, 0), (3, 0.25)])
def test_too_many_rejections_fail_and_keep_the_last_snapshot(src, cache, bad, limit):
    paths = fill(src, 8, extension="jpg")
    first = prebake.build(src, cache, encoders=colour())
    for path in paths[:bad]:
        cut_in_half(path)
    with pytest.raises(InputError, match=r"(?s)Nothing was committed.*000\.jpg"):
        prebake.build(src, cache, encoders=colour(), max_rejected=limit)
    assert prebake.open(cache).snapshot == first.snapshot


def test_an_io_error_is_tried_again_by_the_next_build(src, cache, monkeypatch):
    fill(src, 5)
    load = File.load

    def flaky(file):
        if file.path.endswith("002.png"):
            raise OSError(5, "Input/output error")
        return load(file)

    with monkeypatch.context() as patch:
        patch.setattr(File, "load", flaky)
        assert "Input/output" in reasons(prebake.build(src, cache, encoders=colour()).rejected, "002.png")
    assert prebake.build(src, cache, encoders=colour()).rows == 5


def test_nan_and_overflow_are_neither_stored_nor_zeroed(src, cache):
    for level in range(10):
        put(src / f"{level}.png", (level, 0, 0))

    def unstable(image):
        level = image[:, 0, 0, :2].float()
        return torch.where(level == 3, torch.nan, torch.where(level == 5, 70000.0, level))

    report = prebake.build(src, cache, encoders=encoders.Function("x", unstable, dtype=torch.float16))
    assert "(float16) came out as NaN" in reasons(report.rejected, "3.png")
    assert "too large for float16" in reasons(report.rejected, "5.png")
    assert prebake.open(cache).to_dict()["x"][:, 0].tolist() == [0, 1, 2, 4, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"val": 3}, "nothing to train on"),
        ({"val": 1.5}, "fraction below 1"),
        ({"size": 60}, "multiple of 8. Try the size 64x64"),
        ({"size": 0}, "size must be"),
        ({"size": prebake.Buckets(64, step=12)}, "multiple of 8"),
        ({"device": "cuda:99"}, "not available"),
        ({"batch_size": 0}, "batch_size"),
        ({"encoders": []}, "Nothing to encode"),
        ({"encoders": [encoders.Pixels]}, "must be a list"),
        ({"encoders": [encoders.Pixels(), encoders.Pixels()]}, "Two columns"),
        ({"encoders": [encoders.Mask()]}, "--masks"),
        ({"encoders": [encoders.Latents("./no/such/vae")]}, "does not exist"),
    ],
)
def test_a_wrong_recipe_is_one_clear_error_and_leaves_nothing(src, cache, saved, options, words):
    fill(src, 3)
    with pytest.raises(InputError, match=words):
        prebake.build(src, cache, **{"encoders": encoders.Latents(saved / "vae")} | options)
    assert not cache.exists()


def test_no_rows_is_an_error_that_keeps_the_cache(src, cache):
    path = put(src / "a.png", 0)
    prebake.build(src, cache, encoders=colour())
    path.unlink()
    with pytest.raises(InputError, match="nothing to cache"):
        prebake.build(src, cache, encoders=colour())
    with pytest.raises(FileNotFoundError, match="does not exist"):
        prebake.build(src / "typo", cache, encoders=colour())
    assert len(prebake.open(cache)) == 1


def test_pictures_of_several_sizes_need_a_size(src, cache):
    put(src / "a.png", 0)
    put(src / "b.png", 0, (32, 64))
    with pytest.raises(InputError, match=r"a\.png is 64x64 and b\.png is 32x64"):
        prebake.build(src, cache, encoders=colour())


@pytest.mark.parametrize("name", ["thesis.tex", "tmp/notes", "shards/a/b.safetensors", "prebake.json"])
def test_a_destination_with_other_files_is_refused_untouched(src, cache, name):
    fill(src, 1)
    (cache / name).parent.mkdir(parents=True)
    (cache / name).write_text("{}")
    before = tree(cache)
    with pytest.raises(InputError, match="holds other files"):
        prebake.build(src, cache, encoders=colour())
    assert tree(cache) == before


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda saved: encoders.Latents(saved / "t5"), "Latents takes"),
        (lambda saved: encoders.Features(saved / "t5"), "Features takes"),
        (lambda saved: encoders.Text(saved / "vit"), "does not read text"),
        (lambda saved: encoders.Text(saved / "clip", max_length=500), "takes 24 tokens"),
        (lambda saved: encoders.Text(saved / "sd" / "text_encoder"), "no tokenizer"),
        (lambda saved: encoders.Latents(saved / "vae" / "config.json"), "single file"),
        (lambda saved: encoders.Latents(torch.nn.Linear(1, 1)), "use encoders.Module"),
        (lambda saved: encoders.from_pipeline(saved / "vae"), "model_index.json"),
    ],
)
def test_the_wrong_kind_of_model_is_named(src, cache, saved, make, words):
    fill(src, 1)
    with pytest.raises(InputError, match=words):
        prebake.build(src, cache, encoders=make(saved))


def test_a_model_with_missing_or_broken_weights_is_refused(src, cache, tmp_path):
    from safetensors.torch import load, save_file

    fill(src, 1)
    weights = models.save(tmp_path / "dino", models.vision("dinov2")) / "model.safetensors"
    save_file({name: each for name, each in load(weights.read_bytes()).items() if "layer.1" not in name}, weights)
    with pytest.raises(InputError, match="lack weights"):
        prebake.build(src, cache, encoders=encoders.Features(weights.parent))
    cut_in_half(weights)
    with pytest.raises(InputError, match="cannot be loaded"):
        prebake.build(src, cache, encoders=encoders.Features(weights.parent))


@pytest.mark.parametrize("result", [lambda image: image[0], lambda image: None, lambda image: {}])
def test_a_function_must_return_a_batch(src, cache, result):
    fill(src, 4)
    with pytest.raises(EncoderError, match="returned"):
        prebake.build(src, cache, encoders=encoders.Function("x", result))


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"x": torch.zeros(3), "y": torch.zeros(4)}, "must agree"),
        ({"x": torch.tensor(1)}, "first axis"),
        ({"x": torch.zeros(2, dtype=torch.complex64)}, "cannot be stored"),
        ({"../x": torch.zeros(2)}, "cannot name a column"),
        ({"valid": torch.zeros(2)}, "use it already"),
        ({"x": torch.zeros(0)}, "nothing to cache"),
    ],
)
def test_wrong_tensors_are_named(cache, tensors, words):
    with pytest.raises(InputError, match=words):
        prebake.build(sources.Tensors(tensors), cache)


@pytest.mark.parametrize("in_a_worker", [False, True])
def test_a_file_that_goes_or_changes_mid_build_does_not_take_its_duplicates_along(
    src, cache, monkeypatch, one_process, in_a_worker
):
    fill(src, 16)
    vanishing = [put(src / f"vanishing-{name}.png", 50, caption=name) for name in "abc"]
    changing = [put(src / f"changing-{name}.png", 51, caption=name) for name in "abc"]

    def meddle(*arguments):
        for path in vanishing[:2]:
            path.unlink()
        for path in changing[:2]:
            put(path, 99)
        return encode(*arguments)

    encode = Executor.encode
    monkeypatch.setattr(Executor, "encode", meddle)
    options = one_process if in_a_worker else {"device": "cpu"}
    report = prebake.build(src, cache, encoders=encoders.Pixels(), **options)
    lost = ["changing-a.png", "changing-b.png", "vanishing-a.png", "vanishing-b.png"]
    assert (sorted(id for id, _ in report.rejected), report.rows) == (lost, 18)
    assert torch.equal(rows(cache)["vanishing-c.png"]["pixels"], planes(noise(50)))
    assert torch.equal(rows(cache)["changing-c.png"]["pixels"], planes(noise(51)))
