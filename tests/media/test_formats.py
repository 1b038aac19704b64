"""Content decides what a picture is: more formats, true names, JPEGs that stop early, colour tags and animations."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin
from support.archives import write_tar
from support.files import file_bytes, noise, planes, put, reasons, rows
from support.videos import ffmpeg, film, needs_ffmpeg, numbered, numbers

import prebake
from prebake import Clips, encoders, sources
from prebake.media import formats, images
from prebake.media.limits import Unusable
from prebake.media.records import ABSENT, make_record
from prebake.media.sizing import Framing

# CSS Color 4's matrix from linear Display P3 to linear sRGB, worked for these levels.
P3, P3_AS_SRGB = (200, 80, 60), (216, 69, 50)


def build(source, cache, **options):
    return prebake.build(source, cache, **{"encoders": encoders.Pixels(), "max_rejected": 1} | options)


def decoded(content):
    placements = Framing(None, False, 1, 0).place(images.picture_header(content)[0], b"")
    return images.decode_picture(content, list(placements))[0]


def test_more_formats_under_their_own_extensions_and_a_videos(src, cache):
    images._register_heif()
    for extension in ("jp2", "j2k", "ppm", "tga", "qoi", "apng", "pcx", "sgi", "dds"):
        put(src / f"a.{extension}", 0)
    put(src / "packed.tga", 0, compression="tga_rle")
    put(src / "a.hif", 0, quality=-1, chroma=444, matrix_coefficients=0)
    put(src / "a.mp4", 0, format="PNG")
    for options in ({}, {"clips": Clips(1)}):
        report = build(src, cache, **options)
        assert (report.rows, report.warnings) == (12, [])
        assert all((row["pixels"].squeeze(1) == planes(noise(0))).all() for row in prebake.open(cache))


def test_the_first_view_of_an_mpo_and_sixteen_bit_pgm(src, cache):
    put(src / "a.mpo", (200, 0, 0), save_all=True, append_images=[Image.new("RGB", (64, 64), "blue")])
    (src / "b.pgm").write_bytes(b"P5 64 64 65535\n" + (3084).to_bytes(2, "big") * 64 * 64)
    build(src, cache, clips=Clips(2))
    assert [row["pixels"][:, :, 0, 0].flatten().tolist() for row in prebake.open(cache)] == [[200, 0, 0], [12] * 3]


def test_what_cannot_be_read_is_refused_by_its_true_name(src, cache):
    thumbnail = Image.new("RGB", (16, 16))
    contents = {
        "JPEG XL": b"\xff\x0a\xfa\x7f",
        "RAW": file_bytes(thumbnail, "TIFF", tiffinfo={254: 1, 50706: b"\x01\x04\0\0"}),
        "camera's RAW": b"\0\0\0\x18ftypcrx \0\0\0\x01crx isom",
        "SVG": b'<?xml version="1.0"?>\n<!-- drawn -->\n<svg xmlns="http://www.w3.org/2000/svg"/>',
        "PDF": file_bytes(thumbnail, "PDF"),
        "PostScript": file_bytes(thumbnail, "EPS"),
        "HTML": b"\n<!DOCTYPE html><title>403</title>",
        "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
        "playlist": b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\ngood.mkv\n#EXT-X-ENDLIST\n",
        "known format": b"export const answer = 42;\n",
    }
    film(src / "good.mkv", 2)
    for name, content in contents.items():
        for extension in ("jpg", "mp4"):
            (src / f"{name}.{extension}").write_bytes(content)
    report = build(src, cache, clips=Clips(2))
    assert (report.rows, len(report.rejected)) == (1, 2 * len(contents))
    for id, why in report.rejected:
        assert id.rpartition(".")[0] in why


def test_ffmpeg_may_not_open_a_list_that_we_do_not_recognise(src, cache, monkeypatch):
    film(src / "good.mkv", 2)
    (src / "list.mp4").write_text("ffconcat version 1.0\nfile good.mkv\n")
    monkeypatch.setattr(formats, "identify", lambda _: None)
    report = build(src, cache, clips=Clips(2))
    assert (list(rows(cache)), reasons(report.rejected, "list.mp4")) == (["good.mkv"], formats.UNKNOWN)


@pytest.mark.parametrize("text", ["The free bird", "BMW on a road, at night", "P5 is a pistol", "GIF of a cat", ""])
def test_words_are_no_signature(text):
    assert formats.identify(text.encode()) is None


JPEGS = {
    "plain": ("RGB", {}),
    "grey": ("L", {}),
    "cmyk": ("CMYK", {}),
    "progressive": ("RGB", {"progressive": True}),
    "restarts": ("RGB", {"restart_marker_rows": 1}),
    "turned": ("RGB", {"exif": b"Exif\0\0MM\0*\0\0\0\x08" + struct.pack(">3HI2HI", 1, 0x0112, 3, 1, 3, 0, 0)}),
}


def jpeg(kind):
    mode, options = JPEGS[kind]
    return file_bytes(Image.fromarray(noise(0, (96, 80))).convert(mode), "JPEG", **options)


def with_stray_bytes(content):
    return content.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1)


@pytest.mark.parametrize("flaw", [bytes, with_stray_bytes])
@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_stops_early_is_refused_despite_its_end_mark(kind, flaw):
    whole = flaw(jpeg(kind))
    for share in (0.3, 0.5, 0.7, 0.9):
        content = whole[: int(len(whole) * share)] + b"\xff\xd9"
        with pytest.raises(Unusable, match="ends early"):
            decoded(content)
        assert b"ends early" in make_record(content, bytes(16), thorough=True)


@pytest.mark.parametrize("flaw", [bytes, with_stray_bytes])
@pytest.mark.parametrize(("kind", "marker"), [("progressive", b"\xff\xc4"), ("restarts", b"\xff\xd2")])
def test_so_is_one_that_stops_between_scans_or_at_a_restart(kind, marker, flaw):
    whole = flaw(jpeg(kind))
    with pytest.raises(Unusable, match="ends early"):
        decoded(whole[: whole.rindex(marker)] + b"\xff\xd9")


@pytest.mark.parametrize("kind", JPEGS)
def test_harmless_flaws_change_no_pixel(kind):
    whole = jpeg(kind)
    flawed = [with_stray_bytes(whole), whole[:-2] + bytes(40) + b"\xff\xd9", whole + b"notes\xff\xda\xff\xd9"]
    flawed.append(whole.replace(b"JFIF\0\x01", b"JFIF\0\x07"))
    expected = np.rot90(Image.open(io.BytesIO(whole)).convert("RGB"), 2 if kind == "turned" else 0)
    for content in [whole, *flawed]:
        assert np.array_equal(decoded(content), expected)
        assert len(make_record(content, bytes(16), thorough=True)) == len(ABSENT)


def test_a_jpeg_without_its_last_bits_is_read_and_half_a_mask_is_not(src, cache, tmp_path):
    whole = jpeg("plain")
    assert np.array_equal(decoded(whole[:-3] + b"\xff\xd9")[:60], decoded(whole)[:60])
    put(tmp_path / "masks/b.png", 0, (96, 80))
    (tmp_path / "masks/a.jpg").write_bytes(whole[: len(whole) // 2] + b"\xff\xd9")
    for name in "ab":
        put(src / f"{name}.png", 0, (96, 80))
    report = build(sources.Folder(src, masks=tmp_path / "masks"), cache, encoders=encoders.Mask())
    assert "its mask: the file ends early" in reasons(report.rejected, "a.png")


def tagged(path, primaries, curve, **options):
    if path.suffix == ".png":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([primaries, curve, 0, 1]))
        return put(path, P3, pnginfo=chunks, **options)
    if path.suffix == ".heic":
        images._register_heif()
        tags = {"color_primaries": primaries, "transfer_characteristics": curve, "matrix_coefficients": 6}
        return put(path, P3, quality=-1, chroma=444, full_range_flag=1, **tags, **options)
    content = put(path, P3, quality=100, subsampling="4:4:4", **options).read_bytes()
    place = content.index(b"nclx") + 4
    path.write_bytes(content[:place] + struct.pack(">2H", primaries, curve) + content[place + 4 :])
    return path


@pytest.mark.parametrize("extension", ["png", "heic", "avif"])
def test_colours_by_number_are_converted_or_warned_of(src, cache, extension):
    for name, tags in {"srgb": (1, 13), "p3": (12, 13), "pq": (9, 16), "linear": (1, 8)}.items():
        tagged(src / f"{name}.{extension}", *tags)
    report = build(src, cache, size=16)
    assert report.rejected == []
    for id, row in rows(cache).items():
        assert np.abs(row["pixels"][:, 8, 8].numpy() - np.array(P3_AS_SRGB if "p3" in id else P3)).max() <= 2
    said = {id.partition(".")[0]: why for id, why in report.warnings}
    assert (said.keys(), "HDR" in said["pq"], "not converted" in said["linear"]) == ({"pq", "linear"}, True, True)


def test_a_profile_goes_before_the_numbers(src):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert (decoded(tagged(src / "a.png", 12, 13, icc_profile=srgb).read_bytes()) == P3).all()


def animate(path, count, duration=100, first=0, **options):
    frames = [Image.fromarray(numbered(first + number)) for number in range(count)]
    return put(path, frames[0], save_all=True, append_images=frames[1:], duration=duration, **options)


@pytest.mark.parametrize("extension", ["gif", "webp", "png", "avif"])
def test_an_animation_is_a_clip_at_its_own_pace_or_else_its_first_frame(src, cache, extension):
    animate(src / f"a.{extension}", 7, [50, 50, 150, 50, 50, 50, 50], first=1)
    build(src, cache, clips=Clips(9))
    assert numbers(prebake.open(cache)[0]["pixels"]) == [1, 2, 3, 3, 3, 4, 5, 6, 7]
    assert prebake.open(cache).table["clip_fps"].to_pylist() == [20]
    build(src, cache, clips=Clips(2, fps=10, take="chunks"))
    assert [numbers(row["pixels"]) for row in prebake.open(cache)] == [[1, 3], [3, 5]]
    build(src, cache)
    assert numbers(prebake.open(cache)[0]["pixels"][:, None]) == [1]


def test_awkward_animations(src, cache, tmp_path):
    animate(src / "hasty.gif", 3, duration=0)
    animate(src / "stand-in.png", 4, default_image=True)
    (src / "cut.gif").write_bytes(animate(tmp_path / "whole.gif", 9).read_bytes()[:-20])
    write_tar(tmp_path / "a.tar", {path.name: path.read_bytes() for path in src.iterdir()})
    report = build(tmp_path / "a.tar", cache, clips=Clips(3))
    assert {id: numbers(row["pixels"]) for id, row in rows(cache).items()} == {
        "hasty": [0, 1, 2],
        "stand-in": [1, 2, 3],
    }
    assert prebake.open(cache).table["clip_fps"].to_pylist() == [10, 10]
    assert "ends early" in reasons(report.rejected, "cut")
    assert build(src, cache).rows == 3


def test_controls_are_matched_frame_for_frame_or_named(src, cache, tmp_path):
    controls = tmp_path / "controls"
    lengths = {"alike": (24, 24), "slower": (24, 16), "faster": (24, 30), "doubled": (48, 48), "longer": (40, 24)}
    for name, (count, rate) in lengths.items():
        film(controls / f"{name}.mkv", count, rate)
    animate(controls / "drawn.gif", 24)
    target = film(tmp_path / "target.mp4", 24, 24).read_bytes()
    for name in [*lengths, "drawn"]:
        (src / f"{name}.mp4").write_bytes(target)
    wanted = [encoders.Pixels(), encoders.Pixels(name="guide", input="control")]
    report = build(sources.Folder(src, control=controls), cache, encoders=wanted, clips=Clips(4, 12, "middle"))
    assert report.rejected == []
    for id, row in rows(cache).items():
        assert numbers(row["pixels"]) == [8, 10, 12, 14]
        assert numbers(row["guide"]) == ([16, 20, 24, 28] if id == "doubled.mp4" else [8, 10, 12, 14])
    said = {id: "frame for frame" in why for id, why in report.warnings}
    assert said == {"slower.mp4": True, "faster.mp4": True, "drawn.mp4": True, "longer.mp4": False}


@needs_ffmpeg
def test_pictures_that_ffmpeg_writes(src, cache, tmp_path):
    picture = put(tmp_path / "a.png", 0)
    ffmpeg("-i", picture, *(src / f"a.{extension}" for extension in ("tga", "ppm", "qoi", "pcx", "bmp", "tif")))
    ffmpeg("-i", picture, "-c:v libjxl -f image2", src / "b.jpg")
    report = build(src, cache)
    assert [(id, "JPEG XL" in why) for id, why in report.rejected] == [("b.jpg", True)]
    assert (prebake.open(cache).to_dict()["pixels"] == planes(noise(0))).all()
