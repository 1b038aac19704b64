"""Awkward pictures, and every real one against a decoder that is not Pillow."""

import io

import av
import numpy as np
import png
import pytest
from PIL import Image, ImageCms
from support.files import SHARED, noise, put, reasons, rows

import prebake
from prebake import encoders
from prebake.errors import MissingExtraError
from prebake.media import images
from prebake.media.sizing import Framing

TURNS = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: np.rot90,
}


def decoded(path, size=None):
    content = path.read_bytes()
    placements = Framing(size, False, 1, 0).place(images.picture_header(content)[0], b"")
    return images.decode_picture(content, list(placements))[0].astype(float)


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def test_orientation_also_chooses_the_bucket(src, cache):
    stored = np.zeros((64, 128, 3), np.uint8)
    stored[:, :64, 0] = 255
    put(src / "a.jpg", stored, exif=oriented(6))
    prebake.build(src, cache, encoders=encoders.Pixels(), size=prebake.Buckets(64))
    row = rows(cache)["a.jpg"]
    assert (row["original_size"].tolist(), row["pixels"].shape) == ([128, 64], (3, 80, 48))
    assert row["pixels"][0, :30].min() > 240 > 15 > row["pixels"][0, 50:].max()


@pytest.mark.parametrize("orientation", TURNS)
@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "tiff", "avif", "heic"])
def test_every_orientation_in_every_format(src, extension, orientation):
    images._register_heif()
    stored = Image.fromarray(noise(0, (3, 2))).resize((203, 131), Image.Resampling.BICUBIC)
    path = put(src / f"a.{extension}", stored, exif=oriented(orientation).tobytes(), quality=95)
    expected = TURNS[orientation](np.asarray(stored))
    assert np.abs(decoded(path) - expected).mean() < 4
    small = (13, 20) if orientation > 4 else (20, 13)
    assert np.abs(decoded(path, small) - Image.fromarray(expected).resize(small, Image.Resampling.LANCZOS)).mean() < 4


def test_transparency_becomes_the_background(src, cache):
    put(src / "rgba.png", Image.new("RGBA", (8, 8), (0, 255, 0, 0)))
    palette = Image.new("P", (8, 8), 0)
    palette.putpalette([255, 0, 255])
    put(src / "palette.png", palette, transparency=0)
    for options, level in (({}, 255), ({"background": "#141414"}, 20)):
        prebake.build(src, cache, encoders=encoders.Pixels(), **options)
        assert prebake.open(cache).to_dict()["pixels"].unique().tolist() == [level]


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_sixteen_bits_are_scaled_and_not_clipped(src, name):
    assert np.unique(decoded(put(src / name, np.full((8, 8), 32896, np.uint16)))).tolist() == [128]


def test_cmyk_is_red(src):
    assert np.abs(decoded(put(src / "a.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)))) - (255, 0, 0)).max() <= 1


def test_a_profile_is_converted_to_srgb_and_a_broken_one_is_passed_over(src):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    assert np.abs(decoded(put(src / "a.png", (200, 0, 50), icc_profile=swapped)) - (0, 200, 50)).max() <= 2
    assert (decoded(put(src / "b.png", (200, 0, 50), icc_profile=b"broken")) == (200, 0, 50)).all()


def test_a_wrong_extension_and_an_animation(src):
    assert (decoded(put(src / "a.JPG", 0, format="PNG")) == noise(0)).all()
    later = [Image.new("RGB", (64, 64), "blue")]
    for name in ("a.gif", "a.png", "a.tiff"):
        assert (decoded(put(src / name, (255, 0, 0), save_all=True, append_images=later)) == (255, 0, 0)).all()


def test_heic_without_its_extra_is_named_and_tried_again(src, cache, monkeypatch):
    images._register_heif()
    put(src / "a.heic", (200, 0, 0))
    put(src / "b.png", 0)

    def missing():
        raise MissingExtraError

    with monkeypatch.context() as patch:
        patch.setattr(images, "_register_heif", missing)
        report = prebake.build(src, cache, encoders=encoders.Pixels(), max_rejected=1)
    assert "prebake[heic]" in reasons(report.rejected, "a.heic")
    assert prebake.build(src, cache, encoders=encoders.Pixels()).rows == 2


def on_white(rgba):
    return rgba[..., :3] * rgba[..., 3:] / 255 + 255 - rgba[..., 3:]


def by_ffmpeg(path):
    with av.open(io.BytesIO(path.read_bytes())) as container:
        frame = next(container.decode(video=0))
        flags = 4 | 0x2000 | 0x40000  # bicubic chroma at full resolution, rounded exactly
        return on_white(frame.to_ndarray(format="rgba", interpolation=flags).astype(float))


def real(*folders):
    paths = [path for folder in folders for path in sorted((SHARED / folder).glob("*.*")) if "LICENSE" not in path.name]
    return pytest.mark.parametrize("path", paths, ids=lambda path: getattr(path, "name", "needs ../shared"))


@real("pngsuite")
def test_pngsuite_equals_pypng(path):
    width, height, lines, info = png.Reader(bytes=path.read_bytes()).asRGBA()
    rgba = np.array(list(lines), float).reshape(height, width, 4) * 255 / (2 ** info["bitdepth"] - 1)
    assert np.abs(decoded(path) - on_white(rgba)).max() <= 1.6


@real("coco/images", "exif", "modes")
def test_real_pictures_equal_ffmpeg(path):
    ours, expected = decoded(path), by_ffmpeg(path)
    if path.parent.name == "exif":
        expected = TURNS[int(path.stem[-1])](expected)
    with Image.open(path) as image:
        profile = image.info.get("icc_profile") if image.mode == "RGB" else None
    if profile:
        theirs = Image.fromarray(np.rint(expected).astype(np.uint8))
        expected = np.asarray(ImageCms.profileToProfile(theirs, io.BytesIO(profile), ImageCms.createProfile("sRGB")))
    if (target := path.with_name(f"{path.stem}_target.png")).exists():
        expected = by_ffmpeg(target)
    assert np.abs(ours - expected).mean() < 2
