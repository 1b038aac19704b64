"""Files that the ffmpeg program writes in many ways, against the frames that it reads from them."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from support.files import reasons
from support.videos import RAW_FRAMES, ffmpeg, needs_ffmpeg, pattern, played

import prebake
from prebake import Clips, encoders

pytestmark = needs_ffmpeg

H264 = "-c:v libx264 -crf 15 -g 10 -bf 3 -x264-params b-adapt=0:scenecut=0"
MPEG2 = "-c:v mpeg2video -q:v 3 -g 9 -bf 2"
FIELDS = "-vf scroll=v=0.02,setfield={} -flags +ilme+ildct"
GAP = "-vf setpts=PTS+gte(N\\,12)*5/(25*TB) -fps_mode passthrough"
# Each is an output of one run of ffmpeg.
WRITTEN = {
    "h264.mp4": H264,
    "open-gop.mp4": H264 + ":open-gop=1",
    "fragments.mp4": H264 + " -movflags frag_keyframe+empty_moov",
    "hevc.mkv": "-c:v libx265 -preset ultrafast -crf 15 -g 10 -x265-params log-level=none",
    "mpeg4.3gp": "-c:v mpeg4 -q:v 3 -bf 2",
    "h264.avi": H264,
    "mpeg4.avi": "-c:v mpeg4 -q:v 3 -g 9 -bf 2",
    "mjpeg.avi": "-c:v mjpeg -q:v 3",
    "h264.ts": H264,
    "h264.m2ts": H264,
    "transport.mp4": MPEG2 + " -f mpegts",
    "mpeg2.vob": MPEG2,
    "mpeg1.mpg": "-q:v 3",
    "mpeg2.mxf": MPEG2,
    "h264.flv": H264,
    "wmv2.wmv": "-c:v wmv2 -q:v 3",
    "theora.ogv": "-q:v 8",
    "plain.y4m": "",
    "vp8.ivf": "-c:v libvpx -crf 8 -b:v 1M -g 10",
    "bare.h264": H264,
    "bare.m2v": MPEG2,
    "video.jpg": H264 + " -f mp4",
    "video.gif": H264 + " -f matroska",
    "opaque.mov": "-c:v qtrle -pix_fmt argb",
    "top.mp4": f"{H264} {FIELDS.format('tff')}",
    "bottom.ts": f"{MPEG2} {FIELDS.format('bff')}",
    "intra.mov": f"-c:v prores_ks {FIELDS.format('tff')}",
    "gap.mp4": f"{H264} {GAP}",
    "gap.mkv": f"{H264} {GAP}",
    "gap.avi": f"-c:v mpeg4 -q:v 3 {GAP}",
    "animation.gif": "",
    "animation.apng": "",
}
# Made from those without encoding: the input, and the options before and after it.
COPIED = {
    "edit-list.mp4": ("h264.mp4", "-ss 0.19", ""),
    "cut.mkv": ("h264.mp4", "-ss 0.5", ""),
    "open-cut.mp4": ("open-gop.mp4", "", "-ss 0.3"),
    "before-key.mp4": ("h264.mp4", "", "-ss 0.1 -copyinkf"),
    "before-key.ts": ("h264.mp4", "", "-ss 0.1 -copyinkf"),
    "from-avi.mp4": ("h264.avi", "", ""),
    "trimmed.mp4": ("h264.mp4", "", "-t 0.85"),
}
STEADY = "-vf fps=25:round=near"  # what is on screen at each step
READ_WITH = dict.fromkeys(["top.mp4", "bottom.ts", "intra.mov"], "-vf bwdif=send_frame -fps_mode passthrough")
READ_WITH |= dict.fromkeys(["gap.mp4", "gap.mkv", "gap.avi", "trimmed.mp4"], STEADY)
NAMES = [*WRITTEN, *COPIED, "joined.ts", "notes.mp4", "mid-packet.ts"]


def clips_by_video(cache):
    """Each video's chunks end to end, as (F, H, W, 3)."""
    chunks = defaultdict(dict)
    for row in prebake.open(cache):
        name, _, number = row["id"].partition("#")
        chunks[name][int(number)] = row["pixels"].permute(1, 2, 3, 0).numpy()
    return {name: np.concatenate([own[number] for number in sorted(own)]) for name, own in chunks.items()}


def build(source, cache, frames=(1, 4), **options):
    """In short chunks that leave nothing over, so that most begin with a seek."""
    clips = Clips(frames, take="chunks")
    return prebake.build(source, cache, encoders=encoders.Pixels(), clips=clips, max_rejected=1, **options)


def assert_frames(found, expected, tolerance=1.5):
    assert len(found) == len(expected)
    errors = np.abs(found.astype(int) - expected).mean(axis=(1, 2, 3))
    assert errors.max() < tolerance, errors.round(1)


def all_played(source, scratch):
    """`played` for each of `NAMES`, in one run, since ffmpeg takes longer to start than to read such a file."""
    inputs, outputs = [], []
    for number, name in enumerate(NAMES):
        inputs += ["-i", source / name]
        outputs += [f"-map {number}:v", READ_WITH.get(name, "-fps_mode passthrough"), RAW_FRAMES, scratch / name]
    ffmpeg(*inputs, *outputs)
    return {name: np.fromfile(scratch / name, np.uint8).reshape(-1, 48, 64, 3) for name in NAMES}


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    source, cache = tmp_path_factory.mktemp("videos"), tmp_path_factory.mktemp("cache")
    ffmpeg(pattern(), *(word for name, options in WRITTEN.items() for word in (options, source / name)))
    for name, (origin, before, after) in COPIED.items():
        ffmpeg(before, "-i", source / origin, after, "-c copy", source / name)
    transport = (source / "h264.ts").read_bytes()
    (source / "joined.ts").write_bytes(transport * 2)
    (source / "mid-packet.ts").write_bytes(transport[100:])
    (source / "notes.mp4").write_bytes((source / "h264.mp4").read_bytes() + b"Recorded with an app")
    expected = all_played(source, tmp_path_factory.mktemp("frames"))
    report = build(source, cache)
    return SimpleNamespace(source=source, cache=cache, report=report, found=clips_by_video(cache), expected=expected)


@pytest.mark.parametrize("name", NAMES)
def test_the_frames_are_ffmpegs(many, name):
    assert not [problem for problem in many.report.rejected if problem[0].startswith(name)]
    assert_frames(many.found[name], many.expected[name])


def test_the_rate_is_that_of_the_frames_between_gaps(many):
    table = prebake.open(many.cache).table.to_pylist()
    assert {row["id"]: row["clip_fps"] for row in table if abs(row["clip_fps"] - 25) > 0.01} == {}
    assert {id.partition("#")[0] for id, _ in many.report.warnings} == {"gap.mp4", "gap.mkv", "gap.avi"}


def test_the_comparison_tells_neighbouring_and_combed_frames(many):
    frames = many.expected["h264.mp4"]
    assert np.abs(frames[1:].astype(int) - frames[:-1]).mean(axis=(1, 2, 3)).min() > 4
    with pytest.raises(AssertionError):
        assert_frames(many.found["top.mp4"], played(many.source / "top.mp4"))


def test_a_program_stream_of_small_frames_gives_the_same_frames_to_later_clips(src, cache):
    ramp = "color=s=64x48:r=25:d=2,geq=lum=20+4*N:cb=128:cr=128"
    ffmpeg("-f lavfi -i", ramp, "-c:v mpeg2video -bf 2 -q:v 2", src / "a.mpg")
    build(src, cache)
    found, expected = clips_by_video(cache)["a.mpg"], played(src / "a.mpg", after=STEADY)
    assert len(found) > 40
    assert np.abs(found.mean(axis=(1, 2, 3)) - expected[: len(found)].mean(axis=(1, 2, 3))).max() < 2


def test_smears_before_the_first_keyframe_are_left_out(many, src, cache):
    ffmpeg("-i", many.source / "mpeg4.3gp", "-ss 0.1 -copyinkf -c copy", src / "a.mp4")
    build(src, cache)
    assert_frames(clips_by_video(cache)["a.mp4"], many.expected["mpeg4.3gp"][12:])


def test_a_recording_that_just_stops_keeps_its_whole_frames_and_half_an_avi_is_refused(many, src, cache):
    for name in ("h264.ts", "mjpeg.avi"):
        content = (many.source / name).read_bytes()
        (src / name).write_bytes(content[: len(content) * 6 // 10 | 1])
    assert "ends early" in reasons(build(src, cache).rejected, "mjpeg.avi")
    found = clips_by_video(cache)["h264.ts"]
    assert len(found) > 10
    assert_frames(found, many.expected["h264.ts"][: len(found)])


def test_frames_that_are_never_shown_do_not_count(src, cache, tmp_path):
    options = "-c:v libvpx -b:v 200k -auto-alt-ref 1 -lag-in-frames 16 -arnr-maxframes 5 -passlogfile"
    for number in (1, 2):
        ffmpeg("-f lavfi -i testsrc=s=64x48:d=2", options, tmp_path / "log", f"-pass {number}", src / "a.webm")
    assert ffmpeg("-i", src / "a.webm", "-c copy -f framecrc -").count(b"\n0,") > 50
    build(src, cache)
    assert prebake.open(cache).table["clip_fps"][0].as_py() == 25
    assert_frames(clips_by_video(cache)["a.webm"], played(src / "a.webm"))


def test_transparency_shows_the_background(src, cache, tmp_path):
    # The right half is clear from the seventh frame on.
    fading = "format=rgba,geq=r=r(X\\,Y):g=g(X\\,Y):b=b(X\\,Y):a=255-255*gte(X\\,32)*gte(N\\,6)"
    ways = {
        "prores.mov": "-c:v prores_ks -pix_fmt yuva444p10le",
        "png.mov": "-c:v png",
        "vp8.webm": "-c:v libvpx -auto-alt-ref 0 -crf 4 -b:v 2M -pix_fmt yuva420p",
        "vp9.webm": "-c:v libvpx-vp9 -crf 4 -g 5 -pix_fmt yuva420p",
        "a.apng": "",
    }
    ffmpeg(f"{pattern(12)},{fading}", *(word for name, options in ways.items() for word in (options, src / name)))
    report = build(src, cache, background="#0000ff")
    assert report.rejected == report.warnings == []
    for name, found in clips_by_video(cache).items():
        expected = played(src / name).copy()
        assert np.abs(expected[6:, :, 32:].astype(int) - (0, 0, 255)).mean() > 50
        expected[6:, :, 32:] = (0, 0, 255)
        assert_frames(found, expected, tolerance=2)


def test_an_alpha_channel_that_is_only_padding_hides_nothing(src, cache):
    ffmpeg(pattern(4), "-vf format=bgra,lut=a=0 -c:v rawvideo", src / "a.avi")
    build(src, cache)
    assert_frames(clips_by_video(cache)["a.avi"], played(src / "a.avi"))


@pytest.mark.parametrize("name", ["a.ts", "a.mkv", "a.webm"])
def test_another_shape_is_cropped_and_another_size_is_scaled(src, cache, tmp_path, name):
    codec = {"a.ts": H264, "a.mkv": "-c:v mjpeg", "a.webm": "-c:v libvpx-vp9 -deadline realtime"}[name]
    parts = [tmp_path / f"{number}{name}" for number in range(4)]
    sizes = ["64x48", "128x96", "48x64", "64x48"]
    outputs = [(f"-vf scale={size},setsar=1 {codec}", part) for size, part in zip(sizes, parts, strict=True)]
    ffmpeg(pattern(4, rate=2), *(word for output in outputs for word in output))
    (tmp_path / "list").write_text("".join(f"file {part.name}\nduration 2\n" for part in parts))
    ffmpeg("-f concat -i", tmp_path / "list", "-c copy", src / name)
    report = build(src, cache)
    assert "changes shape" in reasons(report.warnings, f"{name}#2")
    assert not reasons(report.warnings, f"{name}#0")
    covering = "-vf scale=64:48:force_original_aspect_ratio=increase,format=rgb24,crop=64:48:0:(ih-48)/2-0.4"
    expected = np.concatenate([played(part, after=covering) for part in parts])
    assert_frames(clips_by_video(cache)[name], expected, tolerance=3)


def test_wider_pixels_in_fewer_columns_are_no_change_of_shape(src, cache, tmp_path):
    ffmpeg(pattern(8), H264, tmp_path / "a.ts", H264, "-vf scale=32:48", tmp_path / "b.ts")
    (src / "a.ts").write_bytes((tmp_path / "a.ts").read_bytes() + (tmp_path / "b.ts").read_bytes())
    assert build(src, cache).warnings == []
    assert_frames(clips_by_video(cache)["a.ts"], played(src / "a.ts"), tolerance=3)


def test_wide_primaries_are_converted_and_other_colours_are_warned_of(src, cache):
    tags = "-c:v libx264 -qp 0 -pix_fmt yuv444p -colorspace bt470bg -color_primaries {} -color_trc {}"
    ways = {"p3": "smpte432 iec61966-2-1", "2020": "bt2020 bt709", "pq": "bt2020 smpte2084", "log": "bt709 log100"}
    outputs = [(tags.format(*way.split()), src / f"{name}.mp4") for name, way in ways.items()]
    ffmpeg("-f lavfi -i color=0xb4645a:s=16x16:d=0.04,format=rgb24", *(word for output in outputs for word in output))
    report = build(src, cache)
    found = clips_by_video(cache)
    for name in ("p3", "2020"):
        same_curve = "-vf zscale=tin=iec61966-2-1:t=iec61966-2-1:p=bt709:m=gbr:r=full,format=gbrp"
        assert_frames(found[f"{name}.mp4"], played(src / f"{name}.mp4", (16, 16), after=same_curve))
        assert found[f"{name}.mp4"][0, 0, 0, 0] > 0xB4 + 8
    assert [(id, "HDR" in why) for id, why in sorted(report.warnings)] == [("log.mp4#0", False), ("pq.mp4#0", True)]
