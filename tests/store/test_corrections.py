"""What release 1 stored wrongly gets another key and a true reason. What it stored rightly is not encoded again."""

import json
import shutil
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from support.files import noise, put, reasons, rows, settle
from support.videos import ffmpeg, film, needs_ffmpeg, numbered, pattern

import prebake
from prebake import Clips, encoders, sources
from prebake.builder.hashing import may_hold_cut_jpegs
from prebake.store.memo import Memo
from prebake.store.storage.locate import storage_at

pytestmark = needs_ffmpeg

_BUILD = """
import json, sys
from pathlib import Path

def build(root, name, cache):
    wanted, source = prebake.encoders.Pixels(), root / name
    clips = {"pictures": None, "at 25": prebake.Clips(10, fps=25)}.get(name, prebake.Clips(5, take="chunks"))
    if name == "controls":
        wanted = prebake.encoders.Pixels(input="control")
        source = prebake.sources.Folder(source, control=root / "guides")
    return prebake.build(source, cache, encoders=wanted, size=(64, 48), clips=clips, max_rejected=1)

root = Path(sys.argv[1])
print(json.dumps({name: build(root, name, root / "first" / name).rejected for name in sys.argv[2:]}))
"""
H264 = "-c:v libx264 -g 5 -bf 2 -x264-params b-adapt=0:scenecut=0"
# What today's plan says of each folder.
REASONS = {
    "ordinary": {},
    "at 25": {},
    "pictures": {"colours now converted to sRGB": 1},
    "interlaced": {"now deinterlaced": 3},
    "transparent": {"transparency now shows the background": 2},
    "reshaped": {"no longer stretched": 3},
    "wide": {"colours now converted to sRGB": 3},
    "held": {"frame rate changed": 3, "new": 1},
    "smeared": {"now starts at the first frame that plays": 2},
    "reordered": {"frames now in their playing order": 3},
    "controls": {"control now matched frame for frame": 3},
}


def write_videos(root):
    clear = "-vf format=rgba,geq=r=r(X\\,Y):g=g(X\\,Y):b=b(X\\,Y):a=255-255*gte(X\\,32)*gte(N\\,7)"
    outputs = {
        "ordinary/a.mp4": H264,
        "ordinary/b.mkv": H264 + " -vf fps=30000/1001",
        "ordinary/c.webm": "-deadline realtime -pix_fmt yuva420p",
        "ordinary/d.mov": "-c:v prores_ks -pix_fmt yuva444p10le",
        "ordinary/e.mp4": H264 + " -color_primaries bt2020 -color_trc smpte2084",
        "ordinary/f.mp4": H264 + " -color_primaries smpte170m -color_trc smpte170m",
        "interlaced/a.mp4": H264 + " -vf setfield=tff -flags +ilme+ildct",
        "transparent/a.mov": clear + " -c:v png",
        "wide/a.mp4": H264 + " -color_primaries smpte432",
        "held/a.mp4": H264 + " -vf setpts=PTS+gte(N\\,14)*5/(25*TB) -fps_mode passthrough",
        "controls/a.mp4": H264,
        "guides/a.mp4": H264 + " -vf setpts=2*PTS -r 12.5",
        "parts/tall.mp4": H264 + " -vf scale=48:64,setsar=1",
        "parts/mpeg4.mp4": "-c:v mpeg4 -g 5",
        "parts/long-gop.mp4": H264 + ":keyint=10:bframes=3",
        "parts/h264.avi": H264,
    }
    ffmpeg(pattern(15), *(word for name, options in outputs.items() for word in (options, root / name)))
    (root / "list").write_text("file ordinary/a.mp4\nfile parts/tall.mp4\n")
    ffmpeg("-f concat -i", root / "list", "-c copy", root / "reshaped/a.mp4")
    ffmpeg("-ss 0.1 -i", root / "ordinary/a.mp4", "-c copy", root / "ordinary/edit-list.mp4")
    ffmpeg("-i", root / "parts/mpeg4.mp4", "-ss 0.05 -copyinkf -c copy", root / "smeared/a.mkv")
    ffmpeg("-i", root / "parts/h264.avi", "-c copy", root / "reordered/a.mp4")
    shutil.copy(root / "held/a.mp4", root / "at 25")
    film(root / "ordinary/jitter.mp4", 30, 30, times=[round(n * 1000 / 30) + (n % 3 == 1) * 6 for n in range(30)])


def write_late_start(root):
    """Its first packets need a keyframe that was cut off."""
    with av.open(str(root / "parts/long-gop.mp4")) as whole, av.open(str(root / "late/a.mp4"), "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        packets = [packet for packet in whole.demux(video=0) if packet.size][5:]
        start = packets[0].dts
        for packet in packets:
            packet.pts, packet.dts, packet.stream = packet.pts - start, packet.dts - start, stream
            cut.mux(packet)
    film(root / "late/b.mp4", 5)


def write_pictures(root):
    frames = [Image.fromarray(numbered(number)) for number in range(5)]
    for folder in ("pictures", "animated"):
        put(root / folder / "a.gif", frames[0], save_all=True, append_images=frames[1:], duration=100)
    for name, tags in {"p3": (12, 13), "srgb": (1, 13), "pq": (9, 16)}.items():
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([*tags, 0, 1]))
        put(root / f"pictures/{name}.png", 0, (64, 48), pnginfo=chunks)
    put(root / "pictures/clear.png", np.dstack([noise(1, (64, 48)), noise(2, (64, 48))[..., 0]]))
    whole = put(root / "pictures/whole.jpg", 3, (64, 48)).read_bytes()
    (root / "pictures/half.jpg").write_bytes(whole[: len(whole) // 2] + b"\xff\xd9")
    (root / "pictures/flawed.jpg").write_bytes(whole[:-2] + bytes(40) + b"\xff\xd9")


@pytest.fixture(scope="module")
def first(tmp_path_factory, release_1):
    root = tmp_path_factory.mktemp("corrections")
    names = [*REASONS, "late", "animated"]
    for name in [*names, "parts", "guides"]:
        (root / name).mkdir()
    write_videos(root)
    write_late_start(root)
    write_pictures(root)
    settle()  # so that release 1's memo has every file
    return SimpleNamespace(root=root, rejected=json.loads(release_1(_BUILD, root, *names)))


def build(root, name, cache):
    """As release 1 was asked to."""
    scope = {"prebake": prebake}
    exec(_BUILD.partition("root = Path")[0], scope)
    return scope["build"](root, name, cache)


def rebuild(first, name, cache):
    shutil.copytree(first.root / "first" / name, cache)
    return build(first.root, name, cache)


@pytest.mark.parametrize("name", REASONS)
def test_a_key_changes_where_the_values_do_and_the_plan_says_why(first, name, cache, tmp_path):
    report = rebuild(first, name, cache)
    assert report.reasons["pixels"] == REASONS[name]
    build(first.root, name, tmp_path / "fresh")
    before, after, fresh = rows(first.root / "first" / name), rows(cache), rows(tmp_path / "fresh")
    assert after.keys() == fresh.keys()
    assert all(torch.equal(row["pixels"], fresh[id]["pixels"]) for id, row in after.items())
    changed = [
        id for id, row in after.items() if id not in before or not torch.equal(row["pixels"], before[id]["pixels"])
    ]
    assert len(changed) == report.encoded["pixels"]
    assert build(first.root, name, cache).encoded == {"pixels": 0}


def test_half_a_jpeg_that_was_stored_is_rejected(first, cache):
    assert "half.jpg" in rows(first.root / "first/pictures")
    assert [(id, "ends early" in why) for id, why in rebuild(first, "pictures", cache).rejected] == [("half.jpg", True)]


def test_only_a_cache_that_release_1_may_have_begun_is_searched_for_them(first, cache):
    inherited, storage = storage_at(first.root / "first/pictures"), storage_at(cache)
    assert may_hold_cut_jpegs(inherited, Memo.load(inherited))
    assert not may_hold_cut_jpegs(storage, memo := Memo.load(storage))
    build(first.root, "pictures", cache)
    assert not may_hold_cut_jpegs(storage, memo)


def test_a_rejection_that_a_shard_remembers_does_not_outlive_its_cause(first, cache):
    assert reasons(first.rejected["late"], "a.mp4#0")
    report = rebuild(first, "late", cache)
    assert (report.rejected, report.encoded) == ([], {"pixels": 1})
    assert list(rows(cache)) == ["a.mp4#0", "b.mp4#0"]


def test_an_animation_becomes_a_clip_and_its_first_frame_keeps_its_key(first, cache):
    shutil.copytree(first.root / "first/animated", cache)
    options = {"encoders": encoders.Pixels(), "size": (64, 48)}
    source = sources.Folder(first.root / "animated")
    assert prebake.build(source, cache, clips=Clips(1), **options).encoded == {"pixels": 0}
    assert prebake.build(source, cache, clips=Clips(5), **options).reasons == {"pixels": {"animation now a clip": 1}}


def test_a_correction_is_not_blamed_for_another_size(first, cache):
    rebuild(first, "interlaced", cache)
    options = {"encoders": encoders.Pixels(), "size": 32, "clips": Clips(5, take="chunks")}
    report = prebake.build(first.root / "interlaced", cache, **options)
    assert report.reasons == {"pixels": {"size, crop, flip or clip changed": 3}}
