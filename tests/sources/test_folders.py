import os
import unicodedata

import numpy as np
import pytest
from PIL import Image
from support.archives import scanned
from support.files import assert_same, cli, fill, noise, planes, put, python, reasons, rows
from support.functions import colour
from support.windows import not_on_windows

import prebake
from prebake import InputError, encoders
from prebake.sources import Folder

posix = not_on_windows("needs links")


def lay_out(root, *names):
    for number, name in enumerate(names):
        put(root / name, number, (8, 8), format="PNG")
    return root


def test_sidecars_of_either_extension_and_a_picture_without(src, cache):
    lay_out(src, "a.png", "b.png", "c.JPG", "d.png")
    for name in ("a.txt", "b.caption", "d.png.TXT", "stray.txt"):
        (src / name).write_text(name)
    report = prebake.build(src, cache, encoders=colour())
    assert prebake.open(cache).to_dict()["caption"] == ["a.txt", "b.caption", "", "d.png.TXT"]
    assert [id for id, _ in report.warnings] == ["c.JPG", "stray.txt"]


def test_one_sidecar_for_two_pictures_is_reported(src):
    lay_out(src, "a.png", "a.jpg", "sub/a.png")
    (src / "a.txt").write_text("cat")
    scan = scanned(src)
    assert scan.captions == {"a.jpg": ["cat"], "a.png": ["cat"], "sub/a.png": []}
    assert "shares the caption file" in reasons(scan.warnings, "a.png")


@pytest.mark.parametrize(
    ("content", "caption", "guess"),
    [
        (b"dog\x92s", "dog’s", "Windows-1252"),
        (b"\xef\xbb\xbfcat", "cat", ""),
        ("cat".encode("utf-16"), "cat", ""),
        ("猫\u2028犬\r\n".encode(), "猫\u2028犬", ""),
        (b"a cat in a hat\0\r\n", "a cat in a hat", ""),
        (b"NA", "NA", ""),
    ],
)
def test_a_sidecars_encoding(src, content, caption, guess):
    (lay_out(src, "a.png") / "a.txt").write_bytes(content)
    scan = scanned(src)
    assert scan.captions == {"a.png": [caption]}
    assert len(scan.warnings) == bool(guess)
    assert guess in reasons(scan.warnings, "a.png")


@pytest.mark.parametrize(("lines", "captions"), [("alternatives", ["a", "b"]), ("first", ["a"]), ("whole", ["a\nb"])])
def test_the_rule_for_several_lines_is_stated(src, lines, captions):
    (lay_out(src, "a.png") / "a.txt").write_bytes(b"a\rb\r")
    scan = scanned(Folder(src, lines=lines))
    assert scan.captions["a.png"] == captions
    assert any("several lines" in note for note in scan.notes)


def test_composed_and_decomposed_accents_match(src, tmp_path):
    name = unicodedata.normalize("NFD", "café.png")
    (lay_out(src, name) / "café.txt").write_text("one")
    assert scanned(src).captions == {name: ["one"]}
    assert scanned(Folder(src, {"café.png": "two"})).captions == {name: ["two"]}
    assert "mask" in scanned(Folder(src, masks=lay_out(tmp_path / "m", "café.png"))).items[0].inputs


def test_classes_are_sorted_across_splits_and_renumbering_warns(src, cache):
    lay_out(src, "train/dog/1.png", "train/train/2.png", "validation/cat/3.png", "test/dog/deep/4.png")
    report = prebake.build(src, cache, encoders=colour())
    assert report.splits == {"train": 2, "val": 1, "test": 1}
    opened = prebake.open(cache, None)
    assert (opened.classes, opened.to_dict()["label"].tolist()) == (["cat", "dog", "train"], [1, 1, 2, 0])
    lay_out(src, "train/ant/5.png")
    assert "numbered differently" in reasons(prebake.build(src, cache, encoders=colour()).warnings, "label")


def test_detection_can_be_overridden(src):
    lay_out(src, "bus/1.png", "train/2.png")
    assert (scanned(src).classes, {item.split for item in scanned(src).items}) == (["bus", "train"], {"train"})
    assert scanned(Folder(src, classes=False)).classes == []
    listed = scanned(Folder(src, classes=["train", "car"]))
    assert ([item.label for item in listed.items], [id for id, _ in listed.rejected]) == ([0], ["bus/1.png"])
    (src / "bus" / "1.txt").write_text("a bus")
    (src / "train" / "2.txt").write_text("a train")
    assert (scanned(src).classes, scanned(Folder(src, classes=True)).classes) == ([], ["bus", "train"])
    lay_out(src, "test/3.png")
    assert {item.split for item in scanned(Folder(src, splits=False)).items} == {"train"}


def test_repeat_folders_count_only_on_request(src, cache):
    lay_out(src, "3_sks dog/a.png", "3_sks dog/b.png", "misc/c.png")
    (src / "3_sks dog" / "b.txt").write_text("own")
    assert "--repeats" in cli("build", src, cache, "--pixels").stderr
    assert len(prebake.Loader(prebake.open(cache), 1)) == 3
    assert cli("build", src, cache, "--pixels", "--repeats").exit_code == 0
    (batch,) = prebake.Loader(prebake.open(cache), 10)
    assert sorted(batch["caption"]) == ["", *["own"] * 3, *["sks dog"] * 3]


@posix
def test_litter_the_cache_itself_and_loops_are_skipped(src, tmp_path):
    litter = ["._a.png", "__MACOSX/a.png", "_latent_cache/a.png", "cache/a.png", "a.npz", ".git/a.png"]
    litter += ["$RECYCLE.BIN/a.png", "thumbs.db"]
    lay_out(src, "a.png", "no extension", *litter)
    (src / "linked").symlink_to(lay_out(tmp_path / "elsewhere", "b.png"))
    (src / "linked" / "loop").symlink_to(src)
    (src / "dangling.png").symlink_to(src / "gone.png")
    os.mkfifo(src / "pipe.png")
    for _ in range(2):
        report = prebake.build(src, src / "out", encoders=colour())
        assert list(rows(src / "out")) == ["a.png", "linked/b.png", "no extension"]
        assert [id for id, _ in report.warnings] == ["cache/", "linked/loop/", "pipe.png"]
        assert [id for id, _ in report.rejected] == ["dangling.png"]


@pytest.mark.parametrize(
    ("picture", "mask", "control"),
    [
        ("a.png", "a-masklabel.png", "a-condlabel.png"),
        ("images/x/a.jpg", "masks/x/a.png", "conditioning_images/x/a.webp"),
        ("train/a.png", "train/Mask/a.png", "train/control/a.png"),
    ],
)
def test_masks_and_controls_beside_the_pictures_are_not_samples(src, cache, picture, mask, control):
    lay_out(src, picture, mask, control)
    assert "1 mask in" in cli("build", src, cache, "--pixels").stderr
    ((id, row),) = rows(cache).items()
    assert id == picture
    assert_same(row["control_pixels"], planes(noise(2, (8, 8))))
    assert row["mask"].item() == pytest.approx(noise(1, (8, 8)).max(2).mean() / 255, abs=1e-4)
    cli("build", src, cache, "--pixels", "--masks", "none", "--control", "none")
    assert not {"mask", "control_pixels"} & rows(cache)[picture].keys()


def test_a_class_called_mask_stays_a_class(src):
    assert scanned(lay_out(src, "mask/1.png", "no_mask/1.png")).classes == ["mask", "no_mask"]


def test_faint_and_thin_masks_are_not_empty_and_a_mistyped_folder_is_an_error(src, cache, tmp_path):
    fill(src, 2, (256, 256))
    thin = np.zeros((256, 256), np.uint8)
    thin[:, 101] = 255
    put(tmp_path / "masks" / "000.png", np.ones((256, 256), np.uint8))
    put(tmp_path / "masks" / "001.png", thin)
    report = prebake.build(Folder(src, masks=tmp_path / "masks"), cache, encoders=encoders.Mask(), size=32)
    assert report.warnings == []
    assert prebake.open(cache).to_dict()["mask"].mean((1, 2)).tolist() == pytest.approx([1, 1 / 256])
    with pytest.raises(FileNotFoundError, match="msaks"):
        scanned(Folder(src, masks=tmp_path / "msaks"))
    with pytest.raises(InputError, match="no mask matches"):
        scanned(Folder(src, masks=lay_out(tmp_path / "other", "z.png")))


def test_alpha_as_a_mask(src, cache):
    pixels = np.full((8, 16, 4), 255, np.uint8)
    pixels[:, 8:, 3] = 0
    put(src / "a.png", pixels)
    put(src / "b.jpg", 0, (16, 8))
    assert cli("build", src, cache, "--masks", "alpha").exit_code == 0
    assert prebake.open(cache).to_dict()["mask"].tolist() == [[[1, 0]], [[1, 1]]]


def test_a_control_shares_every_crop_and_flip(src, cache, tmp_path):
    for number in range(3):
        put(src / f"{number}.png", number, (60, 20))
        put(tmp_path / "control" / f"{number}.png", 255 - noise(number, (60, 20)))
    wanted = [encoders.Pixels(), encoders.Pixels(name="hint", input="control")]
    options = {"encoders": wanted, "size": 20, "crops": 4, "flip": True}
    prebake.build(Folder(src, control=tmp_path / "control"), cache, **options)
    loader = prebake.Loader(prebake.open(cache), 1, columns=["id", "pixels", "hint", "crop_top_left", "flipped"])
    corners = set()
    for batch in (batch for _ in range(40) for batch in loader):
        whole, left = planes(noise(int(batch["id"][0][0]), (60, 20))), int(batch["crop_top_left"][0, 1])
        assert_same(batch["pixels"][0], (whole.flip(2) if batch["flipped"] else whole)[..., left : left + 20])
        assert_same(batch["hint"], 255 - batch["pixels"])
        corners.add((batch["id"][0], left, bool(batch["flipped"])))
    assert 16 <= len(corners) <= 24
    for folder in (src, tmp_path / "control"):
        (folder / "0.png").rename(folder / "renamed.png")
    source = Folder(src, control=tmp_path / "control")
    assert not any(prebake.build(source, cache, **options).encoded.values())
    assert all(prebake.build(source, cache, seed=1, **options).encoded.values())


def test_a_missing_or_misshapen_control_is_rejected(src, cache, tmp_path):
    fill(src, 3)
    put(tmp_path / "control" / "000.png", 0, (32, 32))
    put(tmp_path / "control" / "001.png", 0, (64, 32))
    source = Folder(src, control=tmp_path / "control")
    report = prebake.build(source, cache, encoders=encoders.Pixels(input="control"), max_rejected=1)
    assert "another shape" in reasons(report.rejected, "001.png")
    assert "no control" in reasons(report.rejected, "002.png")


@pytest.mark.parametrize("orientation", [6, 8])
def test_a_mask_drawn_on_the_stored_picture_turns_with_it(src, cache, tmp_path, orientation):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:, :32] = 255
    put(tmp_path / "masks" / "a.png", stored)
    for each in (14 - orientation, orientation):
        exif = Image.Exif()
        exif[0x0112] = each
        put(src / "a.jpg", stored, exif=exif)
        report = prebake.build(
            Folder(src, masks=tmp_path / "masks"), cache, encoders=[encoders.Pixels(), encoders.Mask()]
        )
    row = rows(cache)["a.jpg"]
    assert_same(row["mask"], (row["pixels"][0, 4::8, 4::8] > 128).float())
    assert "turned" in reasons(report.warnings, "a.jpg")


def test_upscaling_is_reported_and_can_be_turned_off(src, cache):
    put(src / "small.png", 0, (45, 30))
    put(src / "large.png", 0, (200, 200))
    report = prebake.build(src, cache, encoders=encoders.Pixels(), size=prebake.Buckets(64))
    assert [id for id, reason in report.warnings if "upscaled from 45x30" in reason] == ["small.png"]
    assert not prebake.build(src, cache, encoders=encoders.Pixels(), size=prebake.Buckets(64, upscale=False)).warnings
    assert_same(rows(cache)["small.png"]["pixels"], planes(noise(0, (45, 30)))[:, 3:27, 2:42])


def test_names_beyond_ascii_give_the_same_cache_in_a_locale_that_is_not_utf_8(src, cache, tmp_path):
    put(src / "thé" / "café.png", 1, (8, 8), "crème")
    code = "import sys, prebake; print(prebake.build(*sys.argv[1:], encoders=prebake.encoders.Pixels()).snapshot)"
    legacy = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    usual = prebake.build(src, cache, encoders=prebake.encoders.Pixels())
    assert python(code, src, tmp_path / "legacy", env=legacy).strip() == usual.snapshot
