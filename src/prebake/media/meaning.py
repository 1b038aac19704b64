"""A mask's meaning as the user states it, where `coverage` would guess."""

import operator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from prebake.errors import InputError, one_of
from prebake.media.colour import Colour, parse_colour, split_alpha
from prebake.media.limits import Unusable
from prebake.store.tensor import Array


class Meaning(NamedTuple):
    """Labels, if anything is background, and otherwise weights."""

    numbers: tuple[int, ...] = ()  # the classes that are background
    colours: tuple[Colour, ...] = ()

    @property
    def is_labels(self) -> bool:
        return bool(self.numbers or self.colours)


def parse_meaning(values: str, background: Any) -> Meaning | None:
    """None leaves it to the guess."""
    one_of("values", values, ("auto", "labels", "weights"))
    if background is None:
        return {"auto": None, "labels": Meaning((0,)), "weights": Meaning()}[values]
    if values == "weights":
        raise InputError("A mask's background goes with labels. Among weights, 0 is the background.")
    numbers, colours = set(), set()
    given = background if isinstance(background, list | tuple | set | range) else [background]
    with suppress(TypeError, InputError):
        for value in given:
            if isinstance(value, str) and not value.strip().removeprefix("-").isdecimal():
                colours.add(parse_colour(value.strip()))
            else:
                numbers.add(int(value) if isinstance(value, str) else operator.index(value))
        if numbers or colours:
            return Meaning(tuple(sorted(numbers)), tuple(sorted(colours)))
    raise InputError(
        f"A mask's background must be class numbers or colours, such as [0, 255] or '#ffffff', not {background!r}."
    )


def level_shares(levels: Array, meaning: Meaning) -> Array:
    """float32 from 0 to 1, of one number for each pixel."""
    if not np.isfinite(levels).all():
        raise Unusable("some of its values are NaN or infinite")
    if meaning.is_labels:
        greys = [red for red, green, blue in meaning.colours if red == green == blue]
        return np.isin(levels, [*meaning.numbers, *greys], invert=True).astype(np.float32)
    full = 65535 if levels.dtype.name == "uint16" else 255
    if levels.dtype.kind in "fb":  # floats and booleans
        full = 1
    if not 0 <= levels.min() <= levels.max() <= full:
        raise Unusable(f"its values run from {levels.min()} to {levels.max()}, and its weights must be 0 to {full}")
    return levels.astype(np.float32) / full


def picture_shares(image: Image.Image, meaning: Meaning) -> Array:
    if image.mode.startswith("I") or image.mode == "F":
        levels = np.asarray(image)
        # 32 bits are only ever a container, of 8 or of 16.
        is_16_bits = image.mode == "I" and 255 < levels.max() <= 65535 and levels.min() >= 0
        return level_shares(levels.astype(np.uint16) if is_16_bits else levels, meaning)
    colour, alpha = split_alpha(image)
    pixels = np.asarray(colour.convert("RGB"))
    shares = _covered(image, pixels, meaning) if meaning.is_labels else level_shares(pixels.max(axis=2), meaning)
    if alpha is None or (opacity := np.asarray(alpha)).min() == 255:
        return shares
    if not pixels[opacity > 0].any():  # black on a clear layer has its shape in the alpha
        shares = np.ones_like(shares)
    limited: Array = np.minimum(shares, opacity > 0 if meaning.is_labels else opacity / np.float32(255))
    return limited


def _covered(image: Image.Image, pixels: Array, meaning: Meaning) -> Array:
    """A class's number is its index in a palette, and elsewhere its grey."""
    colours = list(meaning.colours)
    is_background = np.zeros(pixels.shape[:2], bool)
    # A palette of distinct greys is only a way to store them, in any order.
    is_grey = not np.ptp(pixels, axis=2).any()
    if image.mode == "P" and not (is_grey and len(np.unique(pixels)) == len(image.getcolors() or ())):
        is_background = np.isin(np.asarray(image), meaning.numbers)
    else:
        colours += [(number, number, number) for number in meaning.numbers]
    for colour in colours:
        is_background |= (pixels == np.array(colour)).all(axis=2)
    return (~is_background).astype(np.float32)
