"""What stands where: a scene and its cameras, drawn from the seed and the index."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prebake.scenes import meshes
from prebake.scenes.camera import Camera
from prebake.scenes.chance import Chance
from prebake.scenes.patterns import procedural
from prebake.scenes.textures import Atlas, Picture, picture_texture
from prebake.scenes.tracing import FIRST_OBJECT, Objects
from prebake.store.tensor import Array

KINDS = ("room", "object")
_ORBIT = 3.25
_PROBES = (np.arange(15) + 0.5) / 15
_TRIES = 100  # for one camera, before the scene is drawn anew


@dataclass(frozen=True)
class Settings:
    """With the index, all that a sample depends on."""

    seed: int
    views: int
    width: int
    height: int
    kind: str
    fovy: tuple[float, float]
    antialias: bool
    pictures: tuple[Picture, ...] = ()


class Material(NamedTuple):
    tiling: float  # tiles to a unit of uv
    density: float  # tiles to a unit of the world
    gloss: float
    shininess: float


@dataclass(frozen=True)
class Scene:
    objects: Objects
    room: Array | None  # width, height and depth
    materials: Array  # a Material's fields, by instance
    atlas: Atlas
    first_texture: int  # the instance that has the atlas's first
    light: Array  # towards it
    sun: Array  # linear RGB, as is the ambient light
    ambient: Array


def draw_scene(settings: Settings, index: int) -> tuple[Scene, list[Camera]]:
    for attempt in itertools.count():
        key = settings.seed, settings.kind, index, attempt
        scene = _scene(settings, key)
        if cameras := _cameras(scene, settings, key):
            break
    return scene, cameras


def _cameras(scene: Scene, settings: Settings, key: tuple[object, ...]) -> list[Camera]:
    """Empty if some view finds no place."""
    cameras = []
    for view in range(settings.views):
        camera = _camera(scene, settings, Chance(*key, "view", view))
        if camera is None:
            return []
        cameras.append(camera)
    return cameras


def _scene(settings: Settings, key: tuple[object, ...]) -> Scene:
    chance = Chance(*key, "layout")
    room = None
    if settings.kind == "room":
        room = np.array([chance.number(12, 25), chance.number(8, 15), chance.number(12, 25)])
    count = chance.whole(4, 5 if room is None else 9)
    solids, sizes = zip(*(_object(chance, room) for _ in range(count)), strict=True)
    turn, rise = chance.number(0, math.tau), chance.number(0.55, 1.3)
    light = np.array([math.cos(turn) * math.cos(rise), math.sin(rise), math.sin(turn) * math.cos(rise)])
    warmth = chance.number(-0.1, 0.15) * np.array([1, 0, -1])
    sun = chance.number(0.7, 1) * (1 + warmth)
    ambient = chance.number(0.28, 0.42) * (1 - warmth)
    first = FIRST_OBJECT if room is None else 1
    atlas = Atlas([_texture(Chance(*key, at), settings.pictures) for at in range(first, FIRST_OBJECT + count)])
    return Scene(
        objects=Objects(solids, light),
        room=room,
        materials=_materials(chance, sizes),
        atlas=atlas,
        first_texture=first,
        light=light,
        sun=sun,
        ambient=ambient,
    )


def _object(chance: Chance, room: Array | None) -> tuple[meshes.Mesh, float]:
    name = list(meshes.PRIMITIVES)[chance.whole(0, len(meshes.PRIMITIVES) - 1)]
    rough = chance.number() < 0.3
    mesh = meshes.displaced(meshes.primitive(name, True), chance) if rough else meshes.primitive(name)
    if room is None:
        scale = chance.numbers(3, 0.05, 1)
        position = chance.numbers(3, -0.25, 0.25)
    else:
        scale = chance.numbers(3, 0.5, 3)
        position = chance.numbers(3, -0.5, 0.5) * (room - 7)
        position[1] = chance.number(0.5, room[1] / 2)
    return meshes.placed(mesh, scale, chance.rotation(), position), float(scale.mean())


def _materials(chance: Chance, sizes: Sequence[float]) -> Array:
    rows = []
    for _ in range(FIRST_OBJECT):
        tiling = 1 / chance.number(4, 9)
        rows.append(Material(tiling, tiling, chance.number(0, 0.06), 12))
    for size in sizes:
        tiling = chance.whole(1, 3) / 4  # a whole number of tiles goes round
        rows.append(Material(tiling, tiling / size, chance.number(0.05, 0.7), 2 ** chance.number(3, 7.5)))
    return np.array(rows, np.float32).T.copy()


def _texture(chance: Chance, pictures: Sequence[Picture]) -> Array:
    return picture_texture(pictures[chance.whole(0, len(pictures) - 1)]) if pictures else procedural(chance)


def _camera(scene: Scene, settings: Settings, chance: Chance) -> Camera | None:
    """Clear of every object, and with a fair share of its picture on some."""
    fovy = chance.number(*settings.fovy)
    wanted = 0.12
    for _ in range(_TRIES):
        position, target = _viewpoint(scene.room, chance)
        camera = Camera.aimed(position, target, fovy, settings.width, settings.height)
        if not any(_near(position, points) for points in scene.objects.solids):
            probes = camera.directions(_PROBES * camera.width, _PROBES * camera.height)
            if len(scene.objects.cast(position, probes)[0]) >= wanted * probes.shape[1]:
                return camera
        wanted *= 0.9  # a wide lens, or thin objects, may never fill so much
    return None


def _near(position: Array, points: Array) -> bool:
    return bool(((points.min(1) - 0.75 < position) & (position < points.max(1) + 0.75)).all())


def _viewpoint(room: Array | None, chance: Chance) -> tuple[Array, Array]:
    if room is None:
        return chance.direction() * _ORBIT, np.zeros(3)
    wall = chance.whole(0, 3)
    position = chance.numbers(3, -0.5, 0.5) * (room - 2)
    axis = 0 if wall < 2 else 2
    position[axis] = (room[axis] / 2 - 1) * (-1) ** wall
    position[1] = chance.number(3, room[1] - 1)
    return position, np.array([0, 3, 0]) + chance.direction() * 4 * chance.number() ** (1 / 3)
