import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support import models
from support.files import assert_same, fill, noise, planes, put

from prebake import InputError
from prebake.compat.amoe import build_cache


@pytest.fixture(scope="module")
def pipe():
    return SimpleNamespace(vae=models.narrow_vae(), text_encoder=models.clip_text(), tokenizer=models.clip_tokenizer())


def run(src, pipe, **options):
    return build_cache(src, pipe, **{"n_val": 0, "size": 32} | options)


@torch.no_grad()
def embedded(pipe, captions):
    ids = pipe.tokenizer(captions, padding="max_length", truncation=True, return_tensors="pt").input_ids
    return pipe.text_encoder(ids).last_hidden_state


@torch.no_grad()
def standardised(pipe, latents, arrays):
    """The draws in units of the posterior of these pictures, stretched."""
    pixels = torch.stack([planes(Image.fromarray(each).resize((32, 32), Image.Resampling.LANCZOS)) for each in arrays])
    posterior, config = pipe.vae.encode(pixels / 127.5 - 1).latent_dist, pipe.vae.config
    assert config.shift_factor
    return (latents / config.scaling_factor + config.shift_factor - posterior.mean) / posterior.std


def test_the_signature_and_the_dict(src, pipe, tmp_path):
    names = ["image_dir", "pipe", "captions", "n_val", "size", "blob_masks", "device", "batch"]
    assert list(inspect.signature(build_cache).parameters)[:8] == names
    for number, name in enumerate(["10", "2", "a", "b", "c"]):
        put(src / f"{name}.png", number, (64, 40))
    put(src / "below/x.png", 9)
    (tmp_path / "lines.txt").write_text("\n".join(captions := ["a cat", "a dog", "", "photo", "red"]))
    found = run(src, pipe, n_val=2, captions=tmp_path / "lines.txt")
    assert {key: (len(each), each.dtype) for key, each in found.items()} == {
        key: (2 if "val" in key else 3, torch.float32) for key in ("lat", "val_lat", "ehs", "val_ehs")
    }
    assert_same(torch.cat([found["ehs"], found["val_ehs"]]), embedded(pipe, captions), atol=1e-5, rtol=0)
    draws = standardised(pipe, torch.cat([found["lat"], found["val_lat"]]), [noise(at, (64, 40)) for at in range(5)])
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((0, 1), abs=0.15)
    assert run(src, pipe).keys() == {"lat", "ehs"}


def test_t5_is_given_no_mask_either(src, pipe):
    fill(src, 1)
    pipe = SimpleNamespace(vae=pipe.vae, text_encoder=models.t5(), tokenizer=models.word_tokenizer())
    assert_same(run(src, pipe, captions={"000": "a cat"})["ehs"], embedded(pipe, ["a cat"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("n_val", [3, 256])
def test_the_training_set_is_never_silently_empty(src, pipe, n_val):
    fill(src, 3)
    with pytest.raises(InputError, match="none to train on"):
        run(src, pipe, n_val=n_val)


def test_the_draw_follows_the_seed_and_not_the_batch(src, pipe):
    fill(src, 5)
    first = run(src, pipe, batch=1)
    assert_same(run(src, pipe, batch=4), first, atol=1e-4, rtol=0)
    assert not torch.allclose(run(src, pipe, seed=1)["lat"], first["lat"], atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_vae_works_and_stays_so(src, pipe, dtype):
    fill(src, 2)
    half = SimpleNamespace(**vars(pipe) | {"vae": torch.nn.Module.to(models.narrow_vae(), dtype)})
    assert_same(run(src, half), run(src, pipe), atol=0.1, rtol=0.05)
    assert half.vae.dtype == dtype


@pytest.mark.parametrize(
    ("captions", "message"),
    [
        ("a\nb\nc", "3 lines for 2 pictures"),
        ("a", "1 line for"),
        (["a", "b"], "cannot be a list"),
        ({"x": "a"}, "match no"),
    ],
)
def test_captions_that_do_not_fit_are_refused(src, pipe, tmp_path, captions, message):
    fill(src, 2)
    if isinstance(captions, str):
        (tmp_path / "lines.txt").write_text(captions)
        captions = tmp_path / "lines.txt"
    with pytest.raises(InputError, match=message):
        run(src, pipe, captions=captions)


def test_pictures_with_one_stem_never_share_a_caption(src, pipe):
    put(src / "a.jpg", 0)
    put(src / "a.png", 1)
    with pytest.raises(InputError, match="Several pictures have the stem a"):
        run(src, pipe, captions={"a": "cat"})
    found = run(src, pipe, captions={"a.jpg": "cat", "a.png": "dog"})
    assert_same(found["ehs"], embedded(pipe, ["cat", "dog"]), atol=1e-5, rtol=0)


def test_a_line_separator_or_a_corrupt_picture_shifts_no_caption(src, pipe, tmp_path, caplog):
    fill(src, 3)[1].write_bytes(b"broken")
    (tmp_path / "lines.txt").write_text("a\u2028cat\nlost\na dog\n", encoding="utf-8")
    found = run(src, pipe, captions=tmp_path / "lines.txt")
    assert_same(found["ehs"], embedded(pipe, ["a cat", "a dog"]), atol=1e-5, rtol=0)
    assert "001.png" in caplog.text


def test_masks_of_ones_and_thin_shapes_count_and_empty_ones_are_loud(src, pipe, tmp_path, caplog):
    fill(src, 4, (90, 60))
    half, thin = np.zeros((2, 256, 256), np.uint8)
    half[:, :128], thin[100] = 1, 255
    for name, mask in (("000", half), ("001", thin), ("002", half * 0)):
        put(tmp_path / f"masks/{name}.png", mask)
    found = run(src, pipe, blob_masks=tmp_path / "masks", n_val=1)
    side = found["lat"].shape[-1]
    wanted = torch.zeros(3, side, side)
    wanted[0, :, : side // 2] = wanted[1, 100 * side // 256] = 1
    assert_same([found["blob"], found["val_blob"], found["blob_empty_count"]], [wanted, wanted[2:], 2])
    assert "2 of 4 MASKS ARE MISSING OR EMPTY: 002.png, 003.png" in caplog.text


def test_exif_rotation_is_applied(src, pipe):
    exif = Image.Exif()
    exif[0x0112] = 6
    put(src / "a.png", np.rot90(noise(0, (64, 40))).copy(), exif=exif)
    assert standardised(pipe, run(src, pipe)["lat"], [noise(0, (64, 40))]).std() < 1.3


def test_a_mask_drawn_on_the_stored_pixels_turns_with_its_picture(src, pipe, tmp_path):
    exif, mask = Image.Exif(), np.zeros((40, 64), np.uint8)
    exif[0x0112], mask[:, :32] = 6, 255
    put(src / "a.png", 0, (64, 40), exif=exif)
    put(tmp_path / "masks/a.png", mask)
    assert run(src, pipe, blob_masks=tmp_path / "masks")["blob"][0].tolist() == [[1] * 4] * 2 + [[0] * 4] * 2


def test_with_cache_dir_only_changes_are_encoded(src, pipe, cache, caplog):
    fill(src, 3)
    first = run(src, pipe, cache_dir=cache)
    put(src / "002.png", 77)
    with caplog.at_level("INFO", "prebake"):
        again = run(src, pipe, cache_dir=cache)
    assert "1 to encode (picture changed)" in caplog.text
    assert [a.equal(b) for a, b in zip(first["lat"], again["lat"], strict=True)] == [True, True, False]
