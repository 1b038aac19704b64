"""Casting rays: at the objects through Embree, and at a room's walls by arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prebake.errors import import_extra
from prebake.scenes.chance import apply, unit
from prebake.scenes.meshes import Mesh, join
from prebake.store.tensor import Array

FIRST_OBJECT = 7  # 0 is nothing, and 1 to 6 are the walls
_SHADOW_CELLS = 64


class Hits(NamedTuple):
    """For each ray. Vectors are (axes, N)."""

    distance: Array  # in lengths of the ray's direction
    instance: Array
    normal: Array
    uv: Array

    @classmethod
    def none(cls, count: int) -> "Hits":
        normal = np.zeros((3, count), np.float32)
        uv = np.zeros((2, count), np.float32)
        return cls(np.zeros(count, np.float32), np.zeros(count, np.int32), normal, uv)


def walls(size: Array, origin: Array, directions: Array) -> Hits:
    """From within a room whose floor is centred on the origin."""
    low = np.array([-size[0] / 2, 0, -size[2] / 2])
    high = np.array([size[0] / 2, size[1], size[2] / 2])
    behind, ahead = ((1 / (corner - origin)).astype(np.float32)[:, None] for corner in (low, high))
    nearness = np.maximum(directions * behind, directions * ahead)
    most = np.maximum(np.maximum(nearness[0], nearness[1]), nearness[2])
    side = nearness[0] == most
    level = (nearness[1] == most) & ~side
    end = ~(side | level)
    normal = np.sign(directions) * np.stack([side, level, end]) * -1 + 0
    distance = 1 / most
    x, y, z = directions * distance + origin.astype(np.float32)[:, None]
    instance = (1 + 2 * level.view(np.int8) + 4 * end.view(np.int8) + (normal.sum(0) < 0)).astype(np.int32)
    # Seen from inside, a picture on any wall is upright and not mirrored.
    uv = np.stack([x * (normal[2] + level) - z * normal[0], np.where(level, z * normal[1], -y)])
    return Hits(distance, instance, normal, uv)


class Objects:
    def __init__(self, meshes: Sequence[Mesh], light: Array) -> None:
        self.solids = [mesh.points for mesh in meshes]
        self._light = light.astype(np.float32)
        whole = join(meshes)
        self._scene = import_extra("embreex.rtcore_scene", "scenes").EmbreeScene()
        vertices = np.ascontiguousarray(whole.points.T)
        import_extra("embreex.mesh_construction", "scenes").TriangleMesh(self._scene, vertices, whole.triangles)
        self._corners = np.ascontiguousarray(whole.triangles.T)
        self._values = np.vstack([whole.normals, whole.uv])
        counts = [len(mesh.triangles) for mesh in meshes]
        self._instances = np.repeat(np.arange(len(meshes), dtype=np.int32) + FIRST_OBJECT, counts)
        self._outline_shadows(whole.points)

    def cast(self, origin: Array, directions: Array) -> tuple[Array, Hits]:
        """Which rays hit, and their hits."""
        origins = np.tile(origin.astype(np.float32), (directions.shape[1], 1))
        found = self._scene.run(origins, np.ascontiguousarray(directions.T), output=1)
        rays = np.flatnonzero(found["primID"] >= 0)
        triangles, u, v = (found[name].take(rays) for name in ("primID", "u", "v"))
        a, b, c = (self._values.take(corner.take(triangles), 1) for corner in self._corners)
        values = a + (b - a) * u + (c - a) * v
        return rays, Hits(found["tfar"].take(rays), self._instances.take(triangles), unit(values[:3], 0), values[3:])

    def shadowed(self, points: Array, facing: Array) -> Array:
        """The indices of the points, of those `facing` the light, that an object hides from it."""
        x, y = self._cells(points)
        asked = np.flatnonzero(self._may_shadow.take(y * _SHADOW_CELLS + x) & facing)
        origins = np.ascontiguousarray(points.take(asked, 1).T)
        return np.compress(
            self._scene.run(origins, np.tile(self._light, (len(asked), 1)), query="OCCLUDED") >= 0, asked
        )

    def _outline_shadows(self, points: Array) -> None:
        """The objects' boxes as the light sees them, which spare most shadow rays."""
        first = unit(np.cross(self._light, [1.0, 0.0, 0.0] if abs(self._light[0]) < 0.9 else [0.0, 1.0, 0.0]))
        axes = np.stack([first, np.cross(self._light, first)])
        flat = apply(axes, points)
        scale = (_SHADOW_CELLS - 4) / np.ptp(flat, axis=1, keepdims=True)
        self._axes = axes * scale
        self._shift = 2 - flat.min(1, keepdims=True) * scale
        self._may_shadow = np.zeros((_SHADOW_CELLS, _SHADOW_CELLS), bool)
        for x, y in map(self._cells, self.solids):
            self._may_shadow[y.min() : y.max() + 1, x.min() : x.max() + 1] = True

    def _cells(self, points: Array) -> Array:
        cells: Array = (apply(self._axes, points) + self._shift).clip(0, _SHADOW_CELLS - 1).astype(np.int32)
        return cells
