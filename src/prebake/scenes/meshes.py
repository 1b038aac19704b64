"""The eight primitives as triangles, each within the unit sphere, and their displacement by noise."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from prebake.scenes.chance import Chance, apply, unit
from prebake.store.tensor import Array

_AROUND, _ACROSS = 48, 12  # cells round an axis, and along a straight edge that is to be displaced


class Mesh(NamedTuple):
    points: Array  # (3, N), as are the normals
    normals: Array
    uv: Array  # (2, N), in about the points' units
    triangles: Array  # (T, 3)


def _sheet(points: Array, normals: Array, uv: Array) -> Mesh:
    """From grids of (axes, rows, columns)."""
    numbers = np.arange(points[0].size, dtype=np.int32).reshape(points.shape[1:])
    a, b, c, d = (grid.ravel() for grid in (numbers[:-1, :-1], numbers[:-1, 1:], numbers[1:, :-1], numbers[1:, 1:]))
    triangles = np.concatenate([np.column_stack([a, b, d]), np.column_stack([a, d, c])])
    points, normals, uv = (grid.reshape(len(grid), -1) for grid in (points, normals, uv))
    sides = points.T[triangles[:, 1:]] - points.T[triangles[:, :1]]
    solid = np.abs(np.cross(sides[:, 0], sides[:, 1])).sum(1) > 1e-9  # a pole's cells are triangles already
    return Mesh(points, normals, uv, triangles[solid])


def join(meshes: Sequence[Mesh]) -> Mesh:
    starts = np.cumsum([0, *(mesh.points.shape[1] for mesh in meshes)]).tolist()
    points, normals, uv = (np.concatenate([mesh[part] for mesh in meshes], 1, dtype=np.float32) for part in range(3))
    triangles = [mesh.triangles + start for mesh, start in zip(meshes, starts, strict=False)]
    return Mesh(points, normals, uv, np.concatenate(triangles))


def _revolve(profile: Array) -> Mesh:
    """About Y. `profile` has the rows radius, height, and the normal's radius and height."""
    radius, height, outward, upward = profile[:, :, None]
    turn = np.arange(_AROUND + 1) * math.tau / _AROUND
    cos = np.cos(turn % math.tau)
    sin = np.sin(turn % math.tau)
    ones = np.ones(_AROUND + 1)
    points = np.stack([radius * cos, height * ones, radius * sin])
    along = np.cumsum([0, *np.hypot(*np.diff(profile[:2]))])[:, None]
    uv = points[::2] if np.ptp(height) == 0 else np.stack(np.broadcast_arrays(turn * 4 / math.tau, along))
    return _sheet(points, np.stack([outward * cos, upward * ones, outward * sin]), uv)


def _arc(radius: float, height: float, size: float, start: float, stop: float) -> Mesh:
    """Angles are in turns."""
    angle = np.linspace(start, stop, round((stop - start) * _AROUND) + 1) * math.tau
    cos, sin = np.cos(angle), np.sin(angle)
    return _revolve(np.stack([radius + size * cos, height + size * sin, cos, sin]))


def _outline(cells: int, *corners: tuple[float, float]) -> list[Mesh]:
    """Straight edges between (radius, height) corners, from the bottom up."""
    edges = []
    for start, stop in pairwise(corners):
        normal = unit(np.array([stop[1] - start[1], start[0] - stop[0]]))
        edges.append(_revolve(np.vstack([np.linspace(start, stop, cells + 1).T, np.tile(normal[:, None], cells + 1)])))
    return edges


def _face(cells: int, a: Array, b: Array, c: Array, d: Array) -> Mesh:
    """The flat quadrilateral from edge ab to edge cd, of a solid about the origin."""
    points = np.linspace(np.linspace(a, b, cells + 1), np.linspace(c, d, cells + 1), cells + 1)
    normal = unit(np.cross(b - a, c - a))
    normal = normal * np.sign((normal * a).sum())
    across = unit(b - a)
    uv = [(points * axis).sum(-1) for axis in (across, np.cross(across, normal))]
    return _sheet(points.transpose(2, 0, 1), np.tile(normal[:, None, None], points.shape[:2]), np.stack(uv))


def _cuboid(cells: int) -> list[Mesh]:
    corners = np.array([[1, -1, -1], [1, -1, 1], [1, 1, -1], [1, 1, 1]]) / math.sqrt(3)
    return [_face(cells, *np.roll(corners * side, axis, 1)) for axis in range(3) for side in (1, -1)]


def _tetrahedron(cells: int) -> list[Mesh]:
    corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / math.sqrt(3)
    return [_face(2 * cells, a, b, c, c) for a, b, c in combinations(corners, 3)]


PRIMITIVES: dict[str, Callable[[int], list[Mesh]]] = {
    "capsule": lambda cells: [
        _arc(0, -0.5, 0.5, -0.25, 0),
        *_outline(cells, (0.5, -0.5), (0.5, 0.5)),
        _arc(0, 0.5, 0.5, 0, 0.25),
    ],
    "cone": lambda cells: _outline(max(cells, 6), (0, -0.6), (0.8, -0.6), (0, 1)),
    "frustum": lambda cells: _outline(cells, (0, -0.6), (0.8, -0.6), (0.4, 0.6), (0, 0.6)),
    "cuboid": _cuboid,
    "cylinder": lambda cells: _outline(cells, (0, -0.8), (0.6, -0.8), (0.6, 0.8), (0, 0.8)),
    "sphere": lambda _: [_arc(0, 0, 1, -0.25, 0.25)],
    "tetrahedron": _tetrahedron,
    "torus": lambda _: [_arc(0.7, 0, 0.3, 0, 1)],
}


@cache
def primitive(name: str, fine: bool = False) -> Mesh:
    return join(PRIMITIVES[name](_ACROSS if fine else 1))


def displaced(mesh: Mesh, chance: Chance) -> Mesh:
    """Moved by a smooth random field. That depends on position alone, so seams and edges stay closed."""
    points = mesh.points.copy()
    normals = mesh.normals
    for _ in range(6):
        heading = chance.direction()
        frequency = chance.number(3, 9)
        wave = heading * frequency
        push = (chance.direction() * chance.number(0.2, 0.45) / frequency).astype(np.float32)
        phase = apply(wave[None], points)[0] + chance.number(0, math.tau)
        points += push[:, None] * np.sin(phase)
        # One wave's Jacobian is I + cos(phase) push wave^T, which never folds, and has a simple inverse.
        slope = np.cos(phase)
        share = slope * apply(push[None], normals)[0] / (1 + slope * float((push * wave).sum()))
        normals = normals - wave.astype(np.float32)[:, None] * share
    return mesh._replace(points=points, normals=unit(normals, 0))


def placed(mesh: Mesh, scale: Array, rotation: Array, position: Array) -> Mesh:
    points = apply(rotation * scale, mesh.points) + position.astype(np.float32)[:, None]
    normals = unit(apply(rotation / scale, mesh.normals), 0)
    return Mesh(points, normals, mesh.uv, mesh.triangles)
