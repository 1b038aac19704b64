import json
import sys
from fractions import Fraction
from itertools import islice

import av
import numpy as np
import pytest
import torch
from support.archives import write_tar
from support.files import assert_same, cli, noise, planes, put, python, reasons, rows
from support.videos import CODECS, film, numbered, numbers

import prebake
from prebake import Clips, InputError, encoders, sources


def build(src, cache, *clips, **options):
    take = options.pop("take", "head")
    return prebake.build(src, cache, encoders=encoders.Pixels(), clips=Clips(*clips, take=take), **options)


def stored(cache):
    return {id: numbers(row["pixels"]) for id, row in rows(cache).items()}


@pytest.mark.parametrize("suffix", CODECS)
def test_two_rates_both_give_65_frames_at_16_fps(src, cache, suffix):
    film(src / f"a{suffix}", 65, 16)
    film(src / f"b{suffix}", 101, 24)
    for frames in (65, range(1, 82, 4)):
        build(src, cache, frames, 16)
        assert list(stored(cache).values()) == [list(range(65)), [step * 3 // 2 for step in range(65)]]
    assert prebake.open(cache).table["clip_fps"].to_pylist() == [16, 16]


@pytest.mark.parametrize("suffix", CODECS)
def test_head_middle_and_chunks(src, cache, suffix):
    film(src / f"a{suffix}", 60, Fraction(30000, 1001))
    for take, starts in (("head", [0]), ("middle", [23]), ("chunks", [0, 13, 26, 39])):
        build(src, cache, 13, take=take)
        assert list(stored(cache).values()) == [list(range(start, start + 13)) for start in starts]
    report = build(src, cache, [5, 13], take="chunks")
    assert (report.encoded, stored(cache)[f"a{suffix}#4"]) == ({"pixels": 1}, [52, 53, 54, 55, 56])


def test_a_videos_chunks_share_a_split_and_its_caption(src, cache):
    for number in range(8):
        film(src / f"{number}.mp4", [numbered(number * 10 + step) for step in range(9)])
        (src / f"{number}.txt").write_text(str(number))
    build(src, cache, 3, take="chunks", val=12)  # a share would depend on the bytes that this ffmpeg writes
    table = prebake.open(cache, None).table.to_pylist()
    assert len({(row["caption"], row["split"]) for row in table}) == 8
    assert (len(table), len({row["split"] for row in table})) == (24, 2)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_variable_rate_gives_what_is_on_screen(src, cache, suffix):
    times = [0, 20, 40, 100, 650, 700, 720, 1000]
    film(src / f"a{suffix}", 8, times=times)
    build(src, cache, 11, 10)
    assert stored(cache)[f"a{suffix}"] == [0, 3, 3, 3, 3, 3, 3, 5, 6, 6, 7]


def test_a_wild_timestamp_makes_no_flood_of_clips(src, cache):
    film(src / "a.mkv", 6, times=[0, 40, 80, 120, 160, 1 << 28])
    build(src, cache, 5)
    assert stored(cache) == {"a.mkv": [0, 1, 2, 3, 4]}
    with pytest.raises(InputError, match="a timestamp is damaged"):
        build(src, cache, 5, take="chunks")


def test_jitter_drops_and_repeats_nothing_and_a_slow_video_warns(src, cache):
    film(src / "a.mp4", 30, 30, times=[round(step * 1000 / 30) + (step % 3 == 1) * 6 for step in range(30)])
    assert build(src, cache, 30, 30).warnings == []
    assert stored(cache)["a.mp4"] == list(range(30))
    assert "repeated" in reasons(build(src, cache, 30, 60).warnings, "a.mp4")


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (-90, False), (180, False), (0, True)])
def test_rotation(src, cache, suffix, degrees, mirrored):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:16, :32] = 255
    film(src / f"a{suffix}", [pixels] * 2, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    build(src, cache, 2)
    expected = planes(np.fliplr(pixels) if mirrored else np.rot90(pixels, degrees // 90))
    assert (prebake.open(cache)[0]["pixels"][:, 1].float() - expected).abs().mean() < 3


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("space", "tag"), [("ITU601", 6), ("ITU709", 1)])
def test_colour_range_and_matrix(src, cache, full, space, tag):
    def prepare(stream):
        stream.codec_context.color_range, stream.codec_context.colorspace = 1 + full, tag

    colour = np.full((32, 32, 3), (230, 120, 20), np.uint8)
    film(src / "a.mp4", [colour] * 2, prepare=prepare, dst_colorspace=space, dst_color_range=1 + full)
    build(src, cache, 2)
    assert (prebake.open(cache)[0]["pixels"][:, 0].float() - planes(colour)).abs().max() <= 3


def test_wide_pixels_are_made_square(src, cache):
    film(src / "a.mp4", 2, prepare=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(3, 2)))
    build(src, cache, 2)
    assert prebake.open(cache)[0]["pixels"].shape == (3, 2, 32, 96)


def test_stills_and_videos_in_one_data_set(src, cache, saved):
    film(src / "a.mp4", 9)
    film(src / "b.webm", 6)
    put(src / "c.png", 0, (64, 32))
    wanted = [encoders.Pixels(), encoders.Features(saved / "dinov2"), encoders.Latents(saved / "vae")]
    prebake.build(src, cache, encoders=wanted, clips=Clips([5, 9]), flip=True)
    shapes = {
        batch["id"][0]: [tuple(batch[name].shape) for name in ("pixels", "features", "latents")]
        for batch in prebake.Loader(prebake.open(cache), 4)
    }
    lengths = {"a.mp4": 9, "b.webm": 5, "c.png": 1}
    assert shapes == {id: [(1, 3, n, 32, 64), (1, n, 32, 16), (1, 4, n, 4, 8)] for id, n in lengths.items()}
    assert_same(rows(cache)["c.png"]["pixels"][:, 0], planes(noise(0, (64, 32))))
    assert "64x32, 9 frames" in cli("info", cache).stdout


def test_without_clips_videos_are_named_and_left_out(src, cache):
    film(src / "a.mov", 3)
    with pytest.raises(InputError, match="--frames"):
        prebake.build(src, cache, encoders=encoders.Pixels())
    put(src / "b.png", 0)
    assert "--frames" in reasons(prebake.build(src, cache, encoders=encoders.Pixels()).warnings, "a.mov")


def test_videos_in_a_tar_and_as_controls(src, cache, tmp_path):
    path = film(src / "a.mp4", 9)
    build(write_tar(tmp_path / "a.tar", {"a.mp4": path.read_bytes()}), cache, 5, take="middle")
    assert stored(cache) == {"a": [2, 3, 4, 5, 6]}
    film(tmp_path / "control" / "a.mkv", [numbered(100 + step) for step in range(9)])
    source = sources.Folder(src, control=tmp_path / "control")
    prebake.build(source, cache, encoders=encoders.Pixels(input="control"), clips=Clips(5, take="middle"))
    assert stored(cache) == {"a.mp4": [102, 103, 104, 105, 106]}
    film(tmp_path / "control" / "a.mkv", 6)
    with pytest.raises(InputError, match="its control: the video ends before"):
        prebake.build(source, cache, encoders=encoders.Pixels(input="control"), clips=Clips(5, take="middle"))


def test_short_silent_and_cut_videos_are_rejected_by_name(src, cache):
    film(src / "good.mp4", 40)
    film(src / "short.mp4", 4)
    for name, options in (("a.mp4", {}), ("b.mp4", {"movflags": "faststart"}), ("c.mkv", {}), ("d.webm", {})):
        path = film(src / name, [noise(step, (64, 32)) for step in range(40)], options=options)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    with av.open(str(src / "sound.mp4"), "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    (src / "list.mp4").write_text("ffconcat version 1.0\nfile good.mp4\n")
    report = build(src, cache, 5, max_rejected=1)
    assert list(rows(cache)) == ["good.mp4"]
    expected = {"short.mp4": "4 frames at 16 fps, and a clip needs 5", "sound.mp4": "no video", "list.mp4": "decoded"}
    for id, words in (expected | dict.fromkeys(["a.mp4", "b.mp4", "c.mkv", "d.webm"], "ends early")).items():
        assert words in reasons(report.rejected, id)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_real_video_in_the_memory_of_a_clip(shared, cache):
    code = """
import sys, prebake, av
def peak(): return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
build, pixels = prebake.build, prebake.encoders.Pixels()
before = peak()
build(sys.argv[1], sys.argv[2], encoders=pixels, clips=prebake.Clips(9, take="middle"))
print((peak() - before) >> 10)
"""
    assert int(python(code, shared / "video", cache)) < 150  # decoded whole, it is 820 MB
    with av.open(str(next((shared / "video").glob("*.mp4")))) as container:
        middle = islice(container.decode(video=0), 590, 599)
        frames = [planes(frame.to_ndarray(format="rgb24", interpolation=0x200 | 0x2000 | 0x40000)) for frame in middle]
    assert_same(prebake.open(cache)[0]["pixels"], torch.stack(frames, 1))
    flags = ["--pixels", "--size", 64, "--frames", 33, "--fps", 8, "--take", "chunks", "--json"]
    assert json.loads(cli("build", shared / "video", cache, *flags).stdout)["rows"] == 9
