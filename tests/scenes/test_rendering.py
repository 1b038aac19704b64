import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.files import assert_same, put

import prebake
from prebake.scenes import Scenes, layout, meshes, plucker, rays, to_opencv, world_points
from prebake.scenes.camera import Camera
from prebake.scenes.chance import Chance
from prebake.scenes.render import render_view, sample_layout
from prebake.scenes.textures import Atlas
from prebake.scenes.tracing import Objects

SETTINGS = layout.Settings(0, 1, 8, 8, "room", (1, 1), False)
REFERENCE = Camera.aimed(np.array([0, 0, 3.25]), np.zeros(3), math.pi / 4, 640, 480)


@pytest.fixture(scope="module", params=layout.KINDS)
def samples(request):
    return list(Scenes(6, seed=3, width=150, height=110, kind=request.param, fovy=(0.6, 1.2)))


def staged(solid, light, room=None):
    """A grey, matte scene of one object."""
    scene, light = layout.draw_scene(SETTINGS, 0)[0], np.array(light, float)
    materials = scene.materials * np.array([[1], [1], [0], [1]], np.float32)
    atlas = Atlas([np.full((4, 4, 3), 200, np.uint8)] * 16)
    return replace(scene, objects=Objects([solid], light), room=room, light=light, atlas=atlas, materials=materials)


def project(points, sample, view):
    """Through the helper's OpenCV pose and the intrinsics: (column, row, depth) of (3, N) points."""
    inverse = to_opencv(sample["world_from_view"][view]).double().inverse()
    x, y, z = sample["intrinsics"][view].double() @ (inverse[:3, :3] @ points.double() + inverse[:3, 3:])
    return x / z, y / z, z


def test_the_fields(samples):
    for sample in samples:
        found = {name: (str(each.dtype)[6:], tuple(each.shape)) for name, each in sample.items()}
        assert found == sample_layout(replace(SETTINGS, views=4, width=150, height=110))
        hit = sample["instance"] > 0
        assert torch.equal(sample["depth"] > 0, hit)
        assert torch.allclose(sample["normal"].norm(dim=1), hit.float(), atol=1e-5)
        assert torch.allclose(sample["world_from_view"] @ sample["view_from_world"], torch.eye(4), atol=1e-5)
        assert torch.allclose(sample["world_from_view"].det(), torch.ones(4))
        assert 0.6 <= sample["fovy"].min() < sample["fovy"].max() <= 1.2


def test_an_unprojected_pixel_lands_at_another_views_depth(samples):
    agreeing = 0
    for sample in samples:
        points = world_points(sample["depth"], sample["world_from_view"], sample["intrinsics"])
        for own, other in ((0, 1), (1, 2), (2, 3), (3, 0)):
            hit = sample["depth"][own] > 0
            x, y, z = project(points[own][:, hit], sample, other)
            inside = (z > 0) & (x > 1) & (x < 149) & (y > 1) & (y < 109)
            left, top, z = (x[inside] - 0.5).long(), (y[inside] - 0.5).long(), z[inside]
            around = [(top + down, left + across) for down in (0, 1) for across in (0, 1)]
            depths, ids = (torch.stack([sample[name][other][at] for at in around]) for name in ("depth", "instance"))
            # Nothing floats in front of what the other view sees, apart from slivers between its pixels.
            assert ((z < depths.amin(0) * 0.99) & (depths.amin(0) > 0)).sum() <= 0.02 * len(z) + 2
            walls = (ids == sample["instance"][own][hit][inside]).all(0) & (ids[0] < 7)
            assert ((depths.amin(0) - 1e-3 <= z) & (z <= depths.amax(0) + 1e-3))[walls].all()
            agreeing += int(((depths.amin(0) <= z) & (z <= depths.amax(0)) & (ids[0] >= 7)).sum())
    assert agreeing > 3000


def test_normals_agree_with_the_depths_gradient(samples):
    cosines = []
    for sample in samples:
        points = world_points(sample["depth"], torch.eye(4).expand(4, 4, 4), sample["intrinsics"])
        across, down = points[..., 1:-1, 2:] - points[..., 1:-1, :-2], points[..., 2:, 1:-1] - points[..., :-2, 1:-1]
        normals = torch.nn.functional.normalize(torch.linalg.cross(down, across, dim=1), dim=1)
        cosine, ids = (normals * sample["normal"][..., 1:-1, 1:-1]).sum(1), sample["instance"].float()
        level = torch.max_pool2d(ids, 3, 1) == -torch.max_pool2d(-ids, 3, 1)
        ids = ids[..., 1:-1, 1:-1]
        assert (cosine[level & (ids > 0) & (ids < 7)] > 0.9999).all()
        cosines.append(cosine[level & (ids >= 7)])
    assert (torch.cat(cosines) > 0.98).float().mean() > 0.85
    assert torch.cat(cosines).median() > 0.998


def test_a_sphere_through_the_reference_camera():
    view = render_view(staged(meshes.primitive("sphere"), (0, 0, 1)), REFERENCE)
    sample = {name: torch.from_numpy(each)[None] for name, each in view.items()}
    assert view["intrinsics"][0, 0] == pytest.approx(579.411, abs=1e-3)
    assert torch.cat(project(torch.tensor([[1], [0.5], [0]]), sample, 0)).tolist() == pytest.approx(
        [498.28, 150.86, 3.25], abs=0.01
    )
    rows, columns = np.mgrid[:480, :640]
    ray = np.stack([(columns + 0.5 - 320) / 579.411, -(rows + 0.5 - 240) / 579.411, -np.ones((480, 640))])
    square = (ray * ray).sum(0)
    gap = 3.25**2 - square * (3.25**2 - 1)
    depth, within = (3.25 - np.sqrt(gap.clip(0))) / square, gap > 0.1
    assert np.abs(view["depth"] - depth)[within].max() < 0.015
    assert np.abs(view["normal"] - ray * depth - np.array([0, 0, 3.25])[:, None, None])[:, within].max() < 0.02
    assert not view["depth"][gap < 0].any()
    assert not view["color"][:, gap < 0].any()


def test_a_sphere_casts_its_shadow_on_the_floor():
    ball = meshes.placed(meshes.primitive("sphere"), np.ones(3), np.eye(3), np.array([0, 3, 0]))
    light = np.array([0.6, 0.8, 0])
    camera = Camera.aimed(np.array([0.0, 5, 9]), np.zeros(3), 1, 200, 200)
    view = {k: torch.from_numpy(v) for k, v in render_view(staged(ball, light, np.full(3, 20.0)), camera).items()}
    floor = view["instance"] == 3
    points = world_points(view["depth"], view["world_from_view"], view["intrinsics"])[:, floor].T.numpy()
    distance, red = np.linalg.norm(np.cross(points - [0, 3, 0], light), axis=1), view["color"][0][floor]
    assert (distance < 0.97).sum() > 300
    assert red[distance < 0.97].max() < 0.7 * red[distance > 1.03].min()


def test_a_highlight_lies_halfway_between_the_light_and_the_eye():
    matte = staged(meshes.primitive("sphere"), (0.8, 0, 0.6))
    glossy = replace(matte, materials=np.tile(np.array([[1], [1], [0.2], [100]], np.float32), 8))
    views = [render_view(scene, REFERENCE) for scene in (matte, glossy)]
    gain = (views[1]["color"][1] / 255) ** 2 - (views[0]["color"][1] / 255) ** 2
    normal = views[0]["normal"].reshape(3, -1)[:, gain.argmax()]
    halfway = np.array([0.8, 0, 0.6]) + (eye := np.array([0, 0, 3.25]) - normal) / np.linalg.norm(eye)
    assert normal @ halfway / np.linalg.norm(halfway) > 0.998


VOLUMES = {
    "capsule": math.pi * (0.25 + 1 / 6),
    "cone": math.pi * 0.64 * 1.6 / 3,
    "frustum": math.pi * 0.4 * (0.64 + 0.32 + 0.16),
    "cuboid": 8 / 27**0.5,
    "cylinder": math.pi * 0.36 * 1.6,
    "sphere": math.pi * 4 / 3,
    "tetrahedron": 8 / 3 / 27**0.5,
    "torus": 2 * math.pi**2 * 0.7 * 0.09,
}


def faces(mesh):
    a, b, c = (mesh.points.T[corner].astype(float) for corner in mesh.triangles.T)
    areas, normals = np.cross(b - a, c - a) / 2, mesh.normals.T[mesh.triangles].mean(1)
    return a, areas * np.sign((areas * normals).sum(1))[:, None], normals


@pytest.mark.parametrize("name", VOLUMES)
def test_each_primitive_is_closed_with_outward_normals_also_when_displaced(name):
    for fine in (False, True):
        corner, areas, _ = faces(meshes.primitive(name, fine))
        assert (corner * areas).sum() / 3 == pytest.approx(VOLUMES[name], rel=0.01)
    rough = meshes.displaced(meshes.primitive(name, True), Chance(name))
    _, areas, normals = faces(meshes.placed(rough, np.array([1, 2, 0.5]), Chance(1).rotation(), np.ones(3)))
    assert np.abs(rough.points - meshes.primitive(name, True).points).max() > 0.05
    assert np.abs(areas.sum(0)).max() < 1e-3
    assert (areas * normals).sum() > 0.985 * np.linalg.norm(areas, axis=1).sum()


@pytest.mark.parametrize("kind", layout.KINDS)
@pytest.mark.parametrize("degrees", [5, 45, 150])
def test_every_camera_is_outside_the_objects_and_sees_one(kind, degrees):
    for sample in Scenes(8, kind=kind, width=45, height=45, fovy=math.radians(degrees)):
        objects = sample["instance"] >= 7
        assert objects.flatten(1).any(1).all()
        assert kind == "object" or sample["instance"].all()
        facing = -(rays(torch.eye(4), sample["intrinsics"], (45, 45))[1] * sample["normal"]).sum(1)
        assert all(view[seen].mean() > 0 for view, seen in zip(facing, objects, strict=True))


def test_a_sample_depends_on_its_seed_and_index_alone():
    few, many = (Scenes(count, width=33, height=17) for count in (3, 100))
    torch.manual_seed(1)
    assert_same([many[2], many[0]], [few[-1], few[0]])
    colours = [each["color"] for each in (few[0], few[1], Scenes(1, seed=1, width=33, height=17)[0])]
    assert len({each.numpy().tobytes() for each in colours}) == 3
    with pytest.raises(IndexError):
        few[3]


def test_the_renderers_version_stands_for_these_values():
    sample = Scenes(1, width=32, height=32)[0]
    means = [float(sample[name].double().mean()) for name in ("color", "depth", "normal", "instance")]
    assert means == pytest.approx([93.284, 14.914, 0.24755, 5.6162], rel=2e-3)


def test_antialiasing_changes_colour_alone_towards_a_finer_picture():
    plain, smooth, fine = (
        Scenes(1, width=side, height=side, antialias=on)[0] for side, on in ((64, False), (64, True), (512, False))
    )
    truth = torch.nn.functional.avg_pool2d(fine["color"].float() ** 2, 8).sqrt()
    edges = torch.max_pool2d(fine["instance"].float(), 8) != -torch.max_pool2d(-fine["instance"].float(), 8)
    errors = [(each.pop("color") - truth).abs().mean(1)[edges].mean() for each in (plain, smooth)]
    assert errors[1] < 0.7 * errors[0]
    assert_same(plain, smooth)


def test_textures_come_from_a_folder_whatever_their_names(src, caplog):
    for name, colour in (("a.png", (255, 0, 0)), ("b/c.png", (200, 0, 0))):
        put(src / name, np.full((9, 20, 3), colour, np.uint8))
    (src / "broken.jpg").write_bytes(b"x")
    first = Scenes(1, width=32, height=32, textures=src)[0]
    assert "broken.jpg" in caplog.text
    assert first["color"][:, 0].float().mean() > 4 * first["color"][:, 1].float().mean()
    (src / "a.png").rename(src / "z.png")
    assert_same(Scenes(1, width=32, height=32, textures=src)[0], first)


def test_the_atlas_is_bilinear_and_wraps():
    texture = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    uv = np.random.default_rng(1).uniform(-1, 1, (2, 500)).astype(np.float32)
    tiled = torch.from_numpy(texture[1]).permute(2, 0, 1).repeat(1, 4, 4)[None] / 255
    expected = torch.nn.functional.grid_sample(tiled, torch.from_numpy(uv.T / 2)[None, None], align_corners=False)
    near, far = (Atlas(list(texture)).read(np.ones(500, np.int32), uv, np.full(500, size)) for size in (0, 9))
    assert np.abs(near - expected[0, :, 0].numpy()).max() < 0.012
    assert np.abs(far.T - texture[1].mean((0, 1)) / 255).max() < 0.006


def test_rays_and_plucker_coordinates(samples):
    poses, lens, depth = (samples[0][name] for name in ("world_from_view", "intrinsics", "depth"))
    lines, points = plucker(poses, lens, (110, 150)), world_points(depth, poses, lens)
    assert torch.allclose(lines[:, :3].norm(dim=1), torch.ones(1))
    assert torch.allclose(torch.linalg.cross(points, lines[:, :3], dim=1), lines[:, 3:], atol=1e-4)
    assert torch.allclose(plucker(poses[None], lens[None], (110, 150), 5)[0], lines[..., 2::5, 2::5], atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"count": 0}, {"kind": "cave"}, {"fovy": 45}, {"fovy": (1, 0.5)}, {"width": 0}, {"textures": "nowhere"}]
)
def test_bad_arguments(options):
    with pytest.raises(prebake.InputError):
        Scenes(**{"count": 1} | options)
