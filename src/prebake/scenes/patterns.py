"""Procedural textures that tile: a pattern from 0 to 1, through a ramp of colours."""

import colorsys
import math
from collections.abc import Callable
from functools import cache

import numpy as np

from prebake.scenes.chance import Chance
from prebake.store.tensor import Array

SIDE = 128
_X = np.broadcast_to((np.arange(SIDE, dtype=np.float32) + 0.5) / SIDE, (SIDE, SIDE))
_Y = _X.T


@cache
def _lattice(cells: int) -> tuple[Array, Array, Array]:
    before, part = np.divmod(_X[0] * cells, 1)
    return before.astype(np.intp), (before.astype(np.intp) + 1) % cells, part * part * (3 - 2 * part)


def _noise(chance: Chance, across: int, down: int, octaves: int = 3) -> Array:
    total = np.zeros((SIDE, SIDE), np.float32)
    for octave in range(octaves):
        values = chance.numbers((across << octave, down << octave), 0, 0.55**octave).astype(np.float32)
        for _ in range(2):
            before, after, part = _lattice(len(values))
            values = (values[before] + (values[after] - values[before]) * part[:, None]).T
        total += values.T
    stretched: Array = (total - total.min()) / np.ptp(total)
    return stretched


def _edge(distance: Array, sharpness: float) -> Array:
    step: Array = (0.5 + distance * sharpness).clip(0, 1)
    return step


def _clouds(chance: Chance) -> Array:
    cells = chance.whole(2, 6)
    return _noise(chance, cells, cells, 4)


def _blotches(chance: Chance) -> Array:
    cells = chance.whole(3, 8)
    return _edge(_noise(chance, cells, cells) - chance.number(0.4, 0.6), 14)


def _marble(chance: Chance) -> Array:
    phase = chance.whole(1, 3) * _X + chance.whole(0, 2) * _Y + chance.number(0.8, 2) * _noise(chance, 3, 3, 4)
    veins: Array = 1 - np.sqrt(np.abs(np.sin(math.pi * phase)))
    return veins


def _wood(chance: Chance) -> Array:
    rings: Array = (chance.whole(3, 8) * _Y + 2 * _noise(chance, 2, 5)) % 1
    return rings


def _stripes(chance: Chance) -> Array:
    across, down = chance.whole(0, 4), chance.whole(1, 5)
    return _edge(np.sin(math.tau * (across * _X + down * _Y)) + chance.number(-0.6, 0.6), 14 / max(across, down))


def _checks(chance: Chance) -> Array:
    count = chance.whole(1, 4)
    across, down = (_edge(np.sin(math.tau * count * axis), 14 / count) for axis in (_X, _Y))
    mixed: Array = (across + down) / 2 if chance.number() < 0.5 else np.abs(across - down)
    return mixed


def _dots(chance: Chance) -> Array:
    count = chance.whole(2, 6)
    return _edge(chance.number(0.15, 0.42) - np.hypot(_X * count % 1 - 0.5, _Y * count % 1 - 0.5), 90 / count)


def _bricks(chance: Chance) -> Array:
    rows, columns = 2 * chance.whole(2, 4), chance.whole(2, 4)
    row, down = np.divmod(_Y * rows, 1)
    column, across = np.divmod(_X * columns + row * (chance.whole(0, 1) / 2), 1)
    shades = chance.numbers((rows, columns), 0.5, 1)[row.astype(np.intp), column.astype(np.intp) % columns]
    gap = np.minimum((0.5 - np.abs(down - 0.5)) / rows, (0.5 - np.abs(across - 0.5)) / columns)
    laid: Array = shades * _edge(gap - 0.012, 110)
    return laid


def _cells(chance: Chance) -> Array:
    count = chance.whole(6, 14)
    x, y, shades = chance.numbers((3, count)).astype(np.float32)
    across, down = (((_X[0] - centres[:, None] + 0.5) % 1 - 0.5) ** 2 for centres in (x, y))
    squares = across[:, None, :] + down[:, :, None]
    shaded: Array = shades[squares.argmin(0)] * (1 - 6 * squares.min(0)).clip(0, 1)
    return shaded


PATTERNS: tuple[Callable[[Chance], Array], ...] = (
    _clouds,
    _blotches,
    _marble,
    _wood,
    _stripes,
    _checks,
    _dots,
    _bricks,
    _cells,
)


def procedural(chance: Chance) -> Array:
    """uint8 sRGB (SIDE, SIDE, 3)."""
    pattern = PATTERNS[chance.whole(0, len(PATTERNS) - 1)](chance)
    grain = _noise(chance, 16, 16, 2)  # so that flat areas, too, can be matched between views
    hue = chance.number()
    spread = chance.number(-0.2, 0.2)
    vivid = chance.number(0.2, 0.85)
    values = [chance.number(0.25, 0.6), chance.number(0.55, 0.85), chance.number(0.85, 1)]
    if not chance.whole(0, 1):
        values.reverse()
    stops = [colorsys.hsv_to_rgb((hue + at * spread) % 1, vivid * chance.number(0.4, 1), values[at]) for at in range(3)]
    channels = zip(*stops, strict=True)
    ramp = np.column_stack([np.interp(np.linspace(0, 2, 256), range(3), channel) for channel in channels])
    levels = (pattern * 215 + grain * 40).astype(np.intp)
    colours: Array = (ramp * 255).astype(np.uint8).take(levels, 0)
    return colours
