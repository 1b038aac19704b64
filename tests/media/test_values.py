"""Masks, samples, sizes and text whose meaning the file does not state."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.archives import png, write_parquet, write_tar
from support.files import cli, put, reasons, rows

import prebake
from prebake import InputError, encoders
from prebake.media.colour import to_srgb
from prebake.media.limits import Unusable
from prebake.media.sizing import Framing
from prebake.media.text import decode_text
from prebake.sources import Dataset

VOC = [0, 0, 0, 128, 0, 0, 0, 128, 0, *[0] * 756, 224, 224, 192]


def bands(levels, dtype=np.uint8):
    return np.repeat(np.array([levels] * 8, dtype), 8, axis=1)


def indexed(levels, palette):
    image = Image.fromarray(bands(levels))
    image.putpalette(palette)
    return image


def stored(src, cache, mask):
    put(src / "a.png", 0, np.asarray(mask).shape[1::-1])
    put(src / "a-masklabel.png", mask)
    first, again = (prebake.build(src, cache, encoders=encoders.Mask()).warnings for _ in range(2))
    assert first == again
    return rows(cache)["a.png"]["mask"][0].tolist(), reasons(first, "a.png")


@pytest.mark.parametrize(
    "mask",
    [
        bands([0, 1, 2]),
        bands([0, 1, 255]),
        bands([0, 15, 255]),
        bands([0, 26, 33]),
        bands([0, 1, 2], np.uint16),
        indexed([0, 1, 2], VOC),
        indexed([0, 1, 255], VOC),
        indexed([0, 1, 1], VOC).convert("RGB"),
        indexed([0, 1, 2], [0, 0, 0, 1, 1, 1, 2, 2, 2]),
        indexed([0, 1, 2], [68, 1, 84, 33, 145, 140, 253, 231, 37]),
    ],
)
def test_a_label_map_is_covered(src, cache, mask):
    assert stored(src, cache, mask) == ([0, 1, 1], "")


@pytest.mark.parametrize("form", ["L", "P", "red"])
@pytest.mark.parametrize(
    ("levels", "faint"),
    [
        ([0, 32, 64, 128, 192, 224, 255], False),
        (range(0, 256, 5), False),
        (range(30), True),
        ([0, 50, 70, 90, 110], True),
    ],
)
def test_a_soft_mask_stays_soft(src, cache, form, levels, faint):
    grey = bands(list(levels))
    mask = np.dstack([grey, grey * 0, grey * 0]) if form == "red" else Image.fromarray(grey).convert(form)
    cells, warning = stored(src, cache, mask)
    assert cells == pytest.approx([level / 255 for level in levels], abs=1e-3)
    assert ("faint" in warning) == faint


@pytest.mark.parametrize(("levels", "faint"), [([25, 25, 255], False), ([0, 128], True), ([0, 90, 90, 255], True)])
def test_flat_weights_are_kept(src, cache, levels, faint):
    cells, warning = stored(src, cache, bands(levels))
    assert (cells, "faint" in warning) == (pytest.approx(np.divide(levels, 255), abs=1e-3), faint)


def test_faint_masks_in_containers(src, cache):
    mask = put(src / "mask.png", np.full((16, 16), 100, np.uint8)).read_bytes()
    write_tar(src / "a.tar", {"a.png": png(0), "a.mask.png": mask})
    write_parquet(src / "a.parquet", {"image": [png(0)], "mask": [mask]})
    for name in ("a.tar", "a.parquet"):
        ((_, warning),) = prebake.build(src / name, cache, encoders=encoders.Mask()).warnings
        assert "faint" in warning


@pytest.mark.parametrize("level", [128, 32896])
def test_32_bits_hold_8_or_16(src, level):
    with Image.open(put(src / "a.tiff", np.full((8, 8), level, np.int32))) as image:
        assert to_srgb(image).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("level", [np.int32(300), np.uint16(128)])
def test_deep_samples_never_turn_black_silently(src, level):
    with Image.open(put(src / "a.tiff", np.full((8, 8), level))) as image, pytest.raises(Unusable, match="black"):
        to_srgb(image)


@pytest.mark.parametrize("flags", [["99999999999"], ["16x99999999999"], ["99999999999", "--buckets"]])
def test_a_huge_size_is_a_wrong_call(src, cache, flags):
    result = cli("build", put(src / "a.png", 0).parent, cache, "--pixels", "--size", *flags)
    assert (result.exit_code, "too large" in result.stderr) == (2, True)


def test_huge_buckets_and_scalings():
    with pytest.raises(InputError, match="too large"):
        prebake.Buckets(64, step=10**11)
    with pytest.raises(Unusable, match="long and thin"):
        Framing((512, 512), False, 1, 0).place((1, 10**7), b"")


@pytest.mark.parametrize(
    ("text", "encoding", "name"),
    [
        ("a cat asleep on a sofa", "utf-16-le", "UTF-16"),
        ("a dog’s breakfast", "cp1252", "Windows-1252"),
        ("ソファで寝ている猫", "cp932", "Shift-JIS"),
        ("黑色的小猫坐在沙发上", "gbk", "GBK"),
    ],
)
def test_a_guess_is_named(text, encoding, name):
    found, warning = decode_text(text.encode(encoding))
    assert (found, f"read as {name}" in warning) == (text, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["NA", "GIF89a, a logo", '<meta charset="cp1252">', "1girl, ~{^_^~}", "猫 😀"])
def test_what_is_certain_has_no_warning(text, encoding):
    assert decode_text(text.encode(encoding)) == (text, None)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_long_files_last_line_decides_too(encoding):
    text = "a.png,a cat on a mat\n" * 20_000 + "b.png,café au lait\n"
    assert decode_text(text.encode(encoding))[0] == text


@pytest.mark.parametrize("content", [png(0), b"a \x81 b \x90 c"], ids=["picture", "unassigned"])
def test_bytes_in_no_known_encoding_are_refused(content):
    with pytest.raises(Unusable, match="Save it as UTF-8"):
        decode_text(content)


@pytest.mark.parametrize(
    "text", ["", "1000", "a0b0", "10 20 30 ", "f/2.0 1/100 ISO100", "café", "Größenwahn", "naïveté!"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_other_text_is_not_taken_for_utf16(text, encoding):
    assert decode_text(text.encode(encoding))[0] == text


def test_control_characters():
    assert decode_text(b'a.png,a cat\0\0,"1\0"') == ('a.png,a cat,"1"', None)
    assert decode_text(b"a cat\x1a") == ("a cat", None)
    assert "U+001B" in decode_text(b"a cat on a mat\x1b in the sun")[1]
    with pytest.raises(Unusable, match="not text"):
        decode_text(bytes(range(1, 8)) * 3)


WHITE_FIRST = [255, 255, 255, 0, 0, 0]
STATED = [
    (bands([0, 1, 5]), {"values": "weights"}, [0, 1 / 255, 5 / 255]),
    (bands([0, 51, 13107], np.uint16), {"values": "weights"}, [0, 51 / 65535, 0.2]),
    (indexed([0, 1, 1], WHITE_FIRST), {"values": "weights"}, [1, 0, 0]),
    (np.dstack([bands([0, 0, 0]), bands([0, 51, 255])]), {"values": "weights"}, [0, 0.2, 1]),
    (bands([0, 90, 150]), {"values": "labels"}, [0, 1, 1]),
    (bands([0, 90, 900], np.uint16), {"background": 900}, [1, 1, 0]),
    (bands([1, 2, 3]), {"background": 2}, [1, 0, 1]),
    (indexed([0, 1, 255], VOC), {"background": [0, 255]}, [0, 1, 0]),
    (indexed([0, 1, 255], VOC).convert("RGB"), {"background": [0, "#e0e0c0"]}, [0, 1, 0]),
    (indexed([0, 1, 1], WHITE_FIRST), {"values": "labels"}, [1, 0, 0]),
    (bands([0, 255, 7]), {"background": "white"}, [1, 0, 1]),
    (np.dstack([bands([9, 9, 0]), bands([0, 255, 255])]), {"values": "labels"}, [0, 1, 0]),
]


@pytest.mark.parametrize("form", ["file", "data set"])
@pytest.mark.parametrize(("mask", "meaning", "cells"), STATED)
def test_a_stated_meaning_overrules_the_guess(src, cache, form, mask, meaning, cells):
    picture, mask = put(src / "a.png", 0, (24, 8)), put(src / "a-masklabel.png", mask)
    with Image.open(mask) as opened:
        source = src if form == "file" else Dataset([{"image": picture.read_bytes(), "mask": opened.copy()}], "1")
    prebake.build(source, cache, encoders=encoders.Mask())
    assert prebake.build(source, cache, encoders=encoders.Mask(**meaning)).warnings == []
    assert prebake.open(cache)[0]["mask"][0].tolist() == pytest.approx(cells, abs=1e-6)


def test_a_stated_meaning_holds_for_every_file_and_the_plan_says_so(src, cache):
    for name, levels in {"a": [0, 3], "b": [0, 120]}.items():
        put(src / f"{name}.png", 0, (16, 8))
        put(src / "masks" / f"{name}.png", bands(levels))
    assert "--mask-values" in cli("build", src, cache, "--pixels").stderr
    result = cli("build", src, cache, "--pixels", "--mask-background", "0, 255", "--json")
    assert json.loads(result.stdout)["reasons"]["mask"] == {"values and background changed": 2}
    assert [row["mask"].tolist() for row in prebake.open(cache)] == [[[0, 1]]] * 2


@pytest.mark.parametrize(
    "meaning",
    [{"values": "label"}, {"values": "weights", "background": 0}, {"background": []}, {"background": [0, "blurple"]}],
)
def test_a_meaning_that_makes_no_sense_is_refused(meaning):
    with pytest.raises(InputError, match=r"values|background"):
        encoders.Mask(**meaning)


def test_weights_outside_their_range_are_rejected(cache):
    samples = [{"image": png(0), "mask": torch.full((16, 16), level)} for level in (0.5, 3.0)]
    report = prebake.build(Dataset(samples), cache, encoders=encoders.Mask(name="m", values="weights"), max_rejected=1)
    assert "must be 0 to 1" in reasons(report.rejected, "1")
