"""From a scene and a camera to pictures."""

import numpy as np

from prebake.scenes.camera import Camera
from prebake.scenes.chance import apply, unit
from prebake.scenes.layout import Scene, Settings, draw_scene
from prebake.scenes.tracing import Hits, walls
from prebake.store.tensor import Array

# Part of every sample's key: raise it when a change in this package alters any value.
RENDERER = 1
_SUBSAMPLES = ((0.375, 0.125), (0.875, 0.375), (0.125, 0.625), (0.625, 0.875))
_BAND = 1 << 14  # pixels at a time, so that the temporary arrays stay in the processor's cache


def render_sample(settings: Settings, index: int) -> dict[str, Array]:
    scene, cameras = draw_scene(settings, index)
    views = [render_view(scene, camera, settings.antialias) for camera in cameras]
    return {name: np.stack([view[name] for view in views]) for name in views[0]}


def sample_layout(settings: Settings) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and shape of each of a sample's tensors."""
    views = settings.views
    size = (settings.height, settings.width)
    return {
        "color": ("uint8", (views, 3, *size)),
        "depth": ("float32", (views, *size)),
        "normal": ("float32", (views, 3, *size)),
        "instance": ("int32", (views, *size)),
        "world_from_view": ("float32", (views, 4, 4)),
        "view_from_world": ("float32", (views, 4, 4)),
        "fovy": ("float32", (views,)),
        "intrinsics": ("float32", (views, 3, 3)),
    }


def render_view(scene: Scene, camera: Camera, antialias: bool = False) -> dict[str, Array]:
    height, width = camera.height, camera.width
    covered = camera.covered(scene.objects.solids).reshape(height, width)
    step = max(1, _BAND // width)
    bands = [
        _band(scene, camera, np.arange(top, min(top + step, height)), covered[top : top + step].ravel(), antialias)
        for top in range(0, height, step)
    ]
    joined = {name: np.concatenate([band[name] for band in bands], -1) for name in bands[0]}
    pictures = {name: values.reshape(*values.shape[:-1], height, width) for name, values in joined.items()}
    return pictures | camera.matrices()


def _band(scene: Scene, camera: Camera, rows: Array, covered: Array, antialias: bool) -> dict[str, Array]:
    def look(x: float, y: float) -> tuple[Array, Hits]:
        directions = camera.directions(np.arange(camera.width) + x, rows + y)
        return directions, _trace(scene, camera, directions, covered)

    directions, hits = look(0.5, 0.5)
    if antialias:
        light = np.mean([_shade(scene, camera, *look(*offset)) for offset in _SUBSAMPLES], 0)
    else:
        light = _shade(scene, camera, directions, hits)
    colour = (np.sqrt(light) * 255 + 0.5).astype(np.uint8)
    normal = apply(camera.rotation.T, hits.normal) + 0  # no negative zeros
    return {"color": colour, "depth": hits.distance, "normal": normal, "instance": hits.instance}


def _trace(scene: Scene, camera: Camera, directions: Array, covered: Array) -> Hits:
    room = scene.room
    asked = np.flatnonzero(covered)
    hits = Hits.none(len(covered)) if room is None else walls(room, camera.position, directions)
    rays, found = scene.objects.cast(camera.position, directions.take(asked, 1))
    pixels = asked.take(rays)
    if room is not None:
        inside = found.distance < hits.distance.take(pixels)
        if not inside.all():
            pixels = pixels[inside]
            found = Hits(*(values.compress(inside, -1) for values in found))
    for whole, part in zip(hits, found, strict=True):
        for plane, values in zip(np.atleast_2d(whole), np.atleast_2d(part), strict=True):
            plane[pixels] = values
    return hits


def _shade(scene: Scene, camera: Camera, directions: Array, hits: Hits) -> Array:
    """Linear RGB (3, N) from 0 to 1, with a gamma of 2. The background is black."""
    if hits.instance.all():
        return _surface(scene, camera, directions, hits)
    seen = np.flatnonzero(hits.instance)
    light = np.zeros_like(directions)
    seen_hits = Hits(*(values.take(seen, -1) for values in hits))
    light[:, seen] = _surface(scene, camera, directions.take(seen, 1), seen_hits)
    return light


def _surface(scene: Scene, camera: Camera, directions: Array, hits: Hits) -> Array:
    normal = hits.normal
    away = unit(directions, 0)
    tiling, density, gloss, shininess = scene.materials.take(hits.instance, 1)
    facing = -(normal * away).sum(0)
    footprint = hits.distance * density / (camera.focal * np.sqrt(np.maximum(facing, 0.05)))
    albedo = scene.atlas.read(hits.instance - scene.first_texture, hits.uv * tiling, footprint)
    diffuse = np.maximum(apply(scene.light[None], normal)[0], 0)
    # A smooth normal can face the light where its flat triangle does not, so shadow rays start a little off it.
    lift = 0.004 if scene.room is None else 0.015
    points = directions * hits.distance + camera.position.astype(np.float32)[:, None] + normal * lift
    diffuse[scene.objects.shadowed(points, diffuse > 0)] = 0
    halfway = (diffuse + facing) / np.sqrt(np.maximum(2 - 2 * apply(scene.light[None], away)[0], 1e-6))
    highlight = np.exp(np.clip(shininess * (halfway - 1), -30, 0)) * gloss * np.minimum(4 * diffuse, 1)
    # Ambient light leans towards the camera and the sky, so that shapes show in shadow too.
    fill = 0.7 + 0.35 * facing + 0.15 * normal[1]
    sun, ambient = (colour.astype(np.float32)[:, None] for colour in (scene.sun, scene.ambient))
    light: Array = np.clip(albedo * albedo * (ambient * fill + sun * diffuse) + sun * highlight, 0, 1)
    return light
