"""Chunks as bevy_zeroverse has written them since March 2025."""

import gzip
import io
import json
import weakref

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from PIL import Image
from support.files import assert_same, cli

import prebake
from prebake import InputError, transforms
from prebake.compat import _chunk_layouts
from prebake.compat.importers import import_cache
from prebake.compat.zeroverse import ChunkedDataset
from prebake.maintenance.report.scenes import _pictures

T, V, H, W = 2, 3, 8, 12  # (T, V) is also the shape of aabb
ENDINGS = {None: "", "lz4": ".lz4", "zstd": ".zst"}


def as_tensor(content):
    return torch.tensor(list(content), dtype=torch.uint8)


def as_json(names):
    return as_tensor(json.dumps(names).encode())


def cameras(count):
    poses = torch.eye(4).repeat(count, T, V, 1, 1)
    poses[..., 3, :3] = torch.rand(count, T, V, 3)
    numbers = {name: torch.rand(count, T, V, 1) + 0.5 for name in ("fovy", "near", "far", "time")}
    return numbers | {"world_from_view": poses, "aabb": torch.rand(count, 2, 3)}


def jpegs(*sizes):
    """The tensors of a sample for each size, and each sample's pixels as Pillow decodes them."""
    tensors, pixels = {}, []
    for height, width in sizes:
        views = []
        for _ in range(T * V):
            file = io.BytesIO()
            Image.fromarray(torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy()).save(file, "JPEG")
            tensors[f"color_jpg_{len(tensors)}"] = as_tensor(file.getvalue())
            views.append(torch.from_numpy(np.array(Image.open(file))))
        pixels.append(torch.stack(views).view(T, V, height, width, 3))
    return tensors | {"color_shape": torch.tensor([len(sizes), T, V, *sizes[0], 3])}, pixels


def plain(count):
    return cameras(count) | jpegs(*[(H, W)] * count)[0]


def write(folder, number, tensors, codec=None):
    path = folder / f"{number:06d}.safetensors{ENDINGS[codec]}"
    content = safetensors.torch.save(tensors)
    path.write_bytes(pa.compress(content, codec, asbytes=True) if codec else content)
    return path


def planes(pictures):
    return pictures.flatten(-5, -4).movedim(-1, -3)


@pytest.mark.parametrize("codec", ENDINGS)
def test_jpeg_colour_and_a_time_axis(src, cache, codec):
    colour, pixels = jpegs((H, W), (H, W))  # twelve files, so that their order is not the alphabet's
    rest = cameras(2) | {"depth": torch.rand(2, T, V, H, W, 1)}
    rest |= {name: torch.rand(2, T, V, H, W, 3) for name in ("normal", "position", "optical_flow")}
    write(src, 0, colour | rest, codec)
    assert_same(ChunkedDataset(src)[0], rest | {"color": torch.stack(pixels) / 255})

    report = import_cache(src, cache)
    assert (report.rejected, sorted(dict(report.warnings))) == ([], ["depth", "normal", "optical_flow", "position"])
    found = prebake.open(cache).to_dict()
    wanted = {name: planes(rest[name]) for name in ("normal", "position", "optical_flow")}
    wanted |= {name: rest[name].view(2, 6, 1) for name in ("near", "far", "time")}
    wanted["color"] = planes(torch.stack(pixels))
    wanted["depth"] = rest["depth"].view(2, 6, H, W)
    wanted["fovy"] = rest["fovy"].view(2, 6)
    wanted["aabb"] = rest["aabb"]
    wanted["world_from_view"] = rest["world_from_view"].view(2, 6, 4, 4).mT
    assert_same({name: found[name] for name in wanted}, wanted)
    assert_same(found["intrinsics"][..., 1, 1], H / 2 / (wanted["fovy"] / 2).tan(), atol=1e-4, rtol=0)
    assert prebake.open(cache).table["time_steps"].to_pylist() == [T, T]
    assert not any(import_cache(src, cache).encoded.values())


def test_raw_colour_beside_jpeg(src, cache):
    raw = torch.rand(1, T, V, H, W, 3)
    colour, pixels = jpegs((H, W))
    write(src, 0, cameras(1) | {"color": raw})
    write(src, 1, cameras(1) | colour)
    import_cache(src, cache)
    assert_same(prebake.open(cache).to_dict()["color"], planes(torch.stack([raw[0], pixels[0] / 255])))


def test_chunks_with_no_colour(src, cache):
    depth = torch.rand(2, T, V, H, W, 1)
    write(src, 0, cameras(1) | {"depth": depth[:1]})
    write(src, 1, cameras(1) | {"depth": depth[1:], "color_shape": torch.tensor([1, T, V, H, W, 3])})  # as in Rust
    assert list(dict(import_cache(src, cache).warnings)) == ["depth"]
    assert_same(prebake.open(cache).to_dict()["depth"], depth.view(2, 6, H, W))
    (batch,) = prebake.Loader(prebake.open(cache), 2, transforms=[transforms.SampleViews(4)])
    assert (batch["depth"].shape, batch["fovy"].shape) == ((2, 4, H, W), (2, 4))


def test_samples_of_two_sizes(src, cache):
    colour, (large, small) = jpegs((H + 4, W + 2), (H, W))
    write(src, 0, cameras(2) | colour)
    assert_same(ChunkedDataset(src)[0]["color"], torch.stack([large[:, :, 2:-2, 1:-1], small]) / 255)
    import_cache(src, cache)
    rows = [prebake.open(cache)[at] for at in (0, 1)]
    assert_same([row["color"] for row in rows], [planes(large), planes(small)])
    assert [row["intrinsics"][0, :2, 2].tolist() for row in rows] == [[7, 6], [6, 4]]


def real(row, name):
    return row[name][row[f"{name}_mask"]]


def test_boxes_people_and_voxels_go_to_their_own_rows(src, cache):
    pytest.importorskip("safetensors", minversion="0.6.1")  # for uint16 and uint32
    centres, joints = torch.rand(2, 3, 3), torch.rand(2, T, 2, 4, 3)
    rotations = torch.ones(2, T, 2, 4, 4)
    rotations[0, :, 1] = 0
    annotated = {
        "object_obb_center": centres,
        "object_obb_class_idx": torch.tensor([[1, -1, -1], [0, 0, 1]]),
        "object_obb_class_names": as_json(["chair", "lamp"]),
        "human_pose_position": joints,
        "human_pose_rotation": rotations,
        "human_pose_bone_parents": torch.tensor([-1, 0]),  # as many as there are samples
        "ovoxel_coords": torch.arange(9, dtype=torch.uint8).view(3, 3),
        "ovoxel_offsets": torch.tensor([[0, 1], [3, 2]]),  # one Rust writer's starts count numbers, not voxels
        "ovoxel_resolution": torch.tensor([16, 32], dtype=torch.uint32),
        "ovoxel_semantic_labels": as_tensor(b'["a"]["b"]'),
        "ovoxel_semantic_label_offsets": torch.tensor([[0, 5], [5, 5]]),
    }
    wide = {"ovoxel_coords": torch.tensor([[300, 0, 1]], dtype=torch.uint16), "ovoxel_offsets": torch.tensor([[0, 1]])}
    write(src, 0, plain(1))
    write(src, 1, plain(2) | annotated)
    write(src, 2, plain(1) | wide)
    assert import_cache(src, cache).rejected == []
    opened = prebake.open(cache)
    rows = [opened[at] for at in range(4)]
    assert [real(row, "object_obb_class_idx").tolist() for row in rows] == [[], [1], [0, 0, 1], []]
    assert_same(real(rows[1], "object_obb_center"), centres[0, :1])
    assert [len(real(row, "human_pose_position")) for row in rows] == [0, 1, 2, 0]
    assert_same(rows[2]["human_pose_position"], joints[1].transpose(0, 1))
    assert [real(row, "ovoxel_coords")[:, 0].tolist() for row in rows] == [[], [0], [3, 6], [300]]
    assert [int(row["ovoxel_resolution"]) for row in rows] == [0, 16, 32, 0]
    assert opened.table["ovoxel_semantic_labels"].to_pylist() == [None, ["a"], ["b"], None]
    assert opened.table["object_obb_class_names"].to_pylist()[1:3] == [["chair", "lamp"]] * 2
    assert opened.table["human_pose_bone_parents"].to_pylist()[1:3] == [[-1, 0]] * 2


def test_downstream_views_are_drawn_together_and_boxes_are_not_views(src, cache, tmp_path):
    classes = torch.tensor([[0] * 6, [0] * 2 + [-1] * 4])  # as many boxes as views
    tensors = plain(2) | {"object_obb_class_idx": classes, "normal": torch.rand(2, T, V, H, W, 3)}
    write(src, 0, tensors | {"time": torch.arange(6.0).view(1, T, V, 1).repeat(2, 1, 1, 1)}, "lz4")
    import_cache(src, cache)
    whole = prebake.open(cache).to_dict()
    steps = [transforms.RandomWorldRotation(), transforms.SampleViews(4), transforms.ToRange()]
    (batch,) = prebake.Loader(prebake.open(cache), 2, shuffle=False, transforms=steps)
    chosen = torch.arange(2)[:, None], batch["time"][..., 0].long()
    assert_same([batch["color"], batch["normal"]], [whole["color"][chosen] / 255, whole["normal"][chosen]])
    assert_same([batch["object_obb_class_idx_mask"], batch["aabb"]], [classes >= 0, tensors["aabb"]])
    for command in (["info"], ["verify"], ["report", "-o", tmp_path / "page.html"]):
        assert cli(*command, cache).exit_code == 0
    assert "normal, view 5" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_the_report_draws_a_normal_alike_as_a_vector_and_as_a_colour():
    vectors = torch.tensor([0.6, 0, 0.8]).view(1, 3, 1, 1)
    for views in (vectors, vectors / 2 + 0.5):
        assert _pictures("normal", views)[0].getpixel((0, 0)) == (204, 128, 230)


def test_what_is_cut_is_rejected_and_what_is_unknown_is_unsupported(src, cache):
    write(src, 0, plain(1), "lz4").rename(src / "000000.safetensors")  # good, under the wrong ending
    for number, codec in enumerate(ENDINGS, 1):
        path = write(src, number, plain(1), codec)
        path.write_bytes(path.read_bytes()[:-9])
    broken = plain(2)
    write(src, 4, broken | {"color_jpg_7": broken["color_jpg_7"][:-30]})
    write(src, 5, plain(1) | {"color_shape": torch.tensor([1, V, H, W, 3])})
    write(src, 6, plain(1) | {"color_shape": torch.tensor([1, T, V + 1, H, W, 3])})
    write(src, 7, cameras(1) | {"color": torch.rand(1, T, V, 3, H, W)})
    write(src, 8, {"weights": torch.rand(2)})
    (src / "000009.safetensors").write_bytes(gzip.compress(safetensors.torch.save(plain(1))))
    rejected = {id.removesuffix(".lz4").removesuffix(".zst"): why for id, why in import_cache(src, cache).rejected}
    assert prebake.open(cache).table["id"].to_pylist() == ["000000/0", "000004/0"]
    assert "color_jpg_7 is not a whole JPEG" in rejected.pop("000004/1")
    for number in (1, 2, 3):
        assert "not a whole chunk" in rejected.pop(f"00000{number}.safetensors")
    assert sorted(id[5] for id in rejected) == list("56789")
    assert all("unsupported" in why and "whole" not in why for why in rejected.values())


def test_whatever_is_not_used_is_named(src, cache):
    extra = {"object_obb_center": torch.rand(1, 2, 3), "seed": torch.tensor(7), "mine": torch.rand(2, T, V, 5)}
    write(src, 0, plain(2) | extra)
    for name in ("chunk_sizes_cache.json", "notes.txt", "000001.safetensors.gz"):
        (src / name).touch()
    warnings = sorted(import_cache(src, cache).warnings)
    assert [(id, why.partition(":")[0]) for id, why in warnings] == [
        ("000000.safetensors", "its object_obb_center is left out"),
        ("000000.safetensors", "its seed is left out"),
        ("000001.safetensors.gz", "ignored"),
        ("notes.txt", "ignored"),
    ]
    assert_same(prebake.open(cache).to_dict()["mine"], extra["mine"].view(2, 6, 5))


@pytest.mark.parametrize("name", ["000000/meta.safetensors", "000000.safetensors.gz"])
def test_a_folder_in_another_layout_is_unsupported(src, cache, name):
    (src / name).parent.mkdir(exist_ok=True)
    (src / name).touch()
    with pytest.raises(InputError, match=r"000000.* unsupported"):
        import_cache(src, cache)


def test_only_a_few_chunks_are_held(src, cache, monkeypatch):
    for number in range(6):
        write(src, number, plain(1), "lz4")
    read_chunk, seen, held = _chunk_layouts.read_chunk, [], []

    def watched(path):
        held.append(sum(file() is not None for file in seen))
        tensors = read_chunk(path)
        seen.append(weakref.ref(tensors["color_jpg_0"]))
        return tensors

    monkeypatch.setattr(_chunk_layouts, "read_chunk", watched)
    assert import_cache(src, cache).rows == 6
    assert max(held) == 2
