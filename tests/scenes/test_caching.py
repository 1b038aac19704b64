import multiprocessing
import signal

import pytest
import torch
from support import models
from support.files import assert_same, cli, shards

import prebake
from prebake import encoders, transforms
from prebake.scenes import Scenes, plucker, processes, world_points

SMALL = {"width": 48, "height": 32, "views": 3}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    chosen = [encoders.Latents(models.vae(), dtype="fp32"), encoders.Features(models.vision("dinov2"), dtype="fp32")]
    prebake.build(Scenes(6, **SMALL, processes=1), folder, encoders=chosen)
    return folder


def first_batch(folder, *several, **options):
    return next(iter(prebake.Loader(prebake.open(folder), 6, shuffle=False, transforms=several, **options)))


def test_one_and_two_processes_give_identical_bytes(tmp_path):
    for count in (1, 2):
        prebake.build(Scenes(9, **SMALL, processes=count), tmp_path / str(count))
    files = [{path.name: path.read_bytes() for path in tmp_path.glob(f"{n}/shards/*/*")} for n in (1, 2)]
    assert len(files[0]) == 8
    assert files[0] == files[1]
    row, sample = prebake.open(tmp_path / "2")[7], Scenes(9, **SMALL)[7]
    assert_same({name: row[name] for name in sample}, sample)


def test_each_scene_is_rendered_once_and_a_larger_count_renders_the_new(cache, monkeypatch):
    rendered, render = [], processes.render_sample
    monkeypatch.setattr(processes, "render_sample", lambda *given: rendered.append(given[1]) or render(*given))
    for count in (3, 3, 5):
        report = prebake.build(Scenes(count, **SMALL, processes=1), cache, encoders=encoders.Pixels())
    assert sorted(rendered) == [0, 1, 2, 3, 4]
    assert set(report.encoded.values()) == {2}
    assert set(prebake.build(Scenes(5, **SMALL, seed=1, processes=1), cache).encoded.values()) == {5}


def test_a_renderer_that_dies_fails_the_build_and_keeps_its_work(cache, monkeypatch):
    call = processes.ProcessPool.call

    def fatal(pool, function, *arguments, **options):
        if function.__module__ == processes.__name__ and arguments[-1] == 4:
            return call(pool, signal.raise_signal, signal.SIGKILL)
        return call(pool, function, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(processes.ProcessPool, "call", fatal)
        with pytest.raises(prebake.PrebakeError, match="scene 4 ended"):
            prebake.build(Scenes(5, **SMALL, processes=2), cache)
    assert shards(cache)
    assert prebake.build(Scenes(5, **SMALL, processes=1), cache).encoded["world_from_view"] == 1


def test_encoded_views_equal_those_of_the_pictures(built, cache):
    scenes = prebake.open(built).to_dict()
    chosen = [encoders.Latents(models.vae(), dtype="fp32"), encoders.Features(models.vision("dinov2"), dtype="fp32")]
    prebake.build(prebake.sources.Tensors({"image": scenes["color"].flatten(0, 1)}), cache, encoders=chosen)
    pictures = prebake.open(cache).to_dict()
    for name in ("latents", "latents_std", "features", "features_pooled"):
        assert_same(scenes[name].flatten(0, 1), pictures[name], atol=1e-4, rtol=1e-4)
    raw = prebake.open(built).denormalize(scenes["latents"]).flatten(0, 1)
    assert_same(raw, prebake.open(cache).denormalize(pictures["latents"]), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("options", [{"flip": True}, {"crops": 2}, {"size": 16}, {"encoders": encoders.Mask()}])
def test_what_would_break_the_geometry_is_refused(cache, options):
    with pytest.raises(prebake.InputError, match=r"(?i)scene"):
        prebake.build(Scenes(1, **SMALL), cache, **options)
    assert not cache.exists()


def test_a_flip_at_load_is_refused(built):
    with pytest.raises(prebake.InputError, match="cameras"):
        first_batch(built, transforms.RandomFlip(), columns=["color"])


@pytest.mark.parametrize("yaw_only", [True, False])
def test_a_world_rotation_leaves_relative_poses_unchanged(built, yaw_only):
    def points(batch):
        return world_points(batch["depth"], batch["world_from_view"], batch["intrinsics"]).movedim(2, -1)

    rotation = transforms.RandomWorldRotation(yaw_only, vectors="points")
    before, after = first_batch(built), first_batch(built, lambda batch, _: batch | {"points": points(batch)}, rotation)
    relative = [each["view_from_world"][:, :, None] @ each["world_from_view"][:, None] for each in (before, after)]
    assert_same(*relative, atol=1e-4, rtol=0)
    turns = after["world_from_view"] @ before["view_from_world"]
    assert torch.allclose(turns, turns[:, :1], atol=1e-4)
    assert torch.allclose(turns.det(), torch.ones(1))
    assert len(turns[:, 0, 0].round(decimals=3).unique(dim=0)) == 6
    assert torch.allclose(turns[..., 1, 1], torch.ones(1)) == yaw_only
    assert_same(after["points"], points(after), atol=1e-4, rtol=0)
    assert_same(*({name: each[name] for name in ("depth", "normal", "color")} for each in (before, after)))


def test_any_rotation_is_uniform():
    poses = {"world_from_view": torch.eye(4).expand(20000, 1, 4, 4)}
    turns = transforms.RandomWorldRotation(False)(poses, transforms.Random((0,), 0, 20000))["world_from_view"]
    assert turns[..., :3, :3].mean(0).abs().max() < 0.02
    assert (turns[..., :3, :3].square().mean(0) - 1 / 3).abs().max() < 0.01


def test_sample_views_takes_the_same_views_of_every_column(built):
    def lines(batch, _):
        return batch | {"lines": plucker(batch["world_from_view"], batch["intrinsics"], (32, 48), 8)}

    whole, some = first_batch(built, lines), first_batch(built, lines, transforms.SampleViews(2))
    same_pose = (some["world_from_view"][:, :, None] == whole["world_from_view"][:, None]).flatten(3).all(3)
    chosen = same_pose.byte().argmax(2)
    assert (chosen[:, 0] != chosen[:, 1]).all()
    assert len(chosen.unique(dim=0)) > 2
    for name, values in whole.items():
        expected = values[torch.arange(6)[:, None], chosen] if getattr(values, "ndim", 0) > 1 else values
        assert_same(some[name], expected)
    assert_same(first_batch(built, transforms.SampleViews(2), columns=["latents"])["latents"], some["latents"])
    assert transforms.SampleViews(1)(whole, transforms.Random((0,), 0, 6))["features"].shape[:2] == (6, 1)
    with pytest.raises(prebake.InputError, match="4 of 3"):
        first_batch(built, transforms.SampleViews(4))


def test_colour_is_normalised_by_channel_and_geometry_keeps_its_precision(built):
    batch = first_batch(built, transforms.Normalize((0, 0.5, 1), 1), dtype=torch.float64)
    expected = first_batch(built)["color"] / 255 - torch.tensor([0, 0.5, 1]).view(3, 1, 1)
    assert_same(batch["color"], expected.double())
    assert {batch[name].dtype for name in ("depth", "normal", "world_from_view")} == {torch.float32}


def test_the_command_and_the_report(built, cache, tmp_path):
    done = cli("scenes", cache, "--count=2", "--seed=4", "--views=2", "--size=30x20", "--kind=object", "--fov=40,60")
    assert done.exit_code == 0
    expected = Scenes(2, seed=4, views=2, width=30, height=20, kind="object", fovy=(torch.pi / 4.5, torch.pi / 3))[1]
    assert_same(prebake.open(cache)[1]["depth"], expected["depth"])
    for flag, value in (("--fov", "1"), ("--size", "auto"), ("--kind", "cave"), ("--views", "0")):
        assert cli("scenes", cache, "--count", "1", flag, value).exit_code == 2
    assert cli("report", built, "-o", tmp_path / "page.html").exit_code == 0
    page = (tmp_path / "page.html").read_text()
    for name in ("color", "depth", "normal", "latents", "features"):
        assert page.count(f'alt="{name}, view 2"') == 6


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process.*multi-threaded")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods()[:2])
def test_workers_of_a_dataloader_render_the_same(method):
    scenes = Scenes(3, **SMALL)
    expected = list(scenes)  # so Embree's threads are running before the fork
    loader = torch.utils.data.DataLoader(scenes, None, num_workers=1, multiprocessing_context=method, timeout=120)
    assert_same(list(loader), expected)
