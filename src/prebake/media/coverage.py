"""A guess at what a mask's values mean: shares of each pixel, or the numbers or colours of classes."""

import numpy as np
from PIL import Image

from prebake.media.limits import Unusable
from prebake.store.tensor import Array

_LAST_CLASS = 40  # VOC, Cityscapes and NYU fit, and as a weight it would be under a sixth
_SURELY_A_CLASS = 8


def coverage(levels: Array) -> Array:
    """float32 from 0 to 1. The scale follows the values, and every class of a label map but 0 is covered."""
    if levels.dtype.kind == "f":
        if not np.isfinite(levels).all():
            raise Unusable("some of its values are NaN or infinite")
        if levels.max() < 1.5:
            return levels.astype(np.float32)
        levels = np.rint(levels)
    full = 255 if levels.max() <= 255 else 65535
    if _is_label_map(levels, full):
        return (levels > 0).astype(np.float32)
    return levels.astype(np.float32) / full


def _is_label_map(levels: Array, void: int) -> bool:
    last = int(levels.max(where=levels != void, initial=0))
    if last <= _SURELY_A_CLASS:
        return True
    if last > _LAST_CLASS:
        return False
    if levels.max() == void:
        return bool(levels.min() <= 0)  # with no background, it is a white subject on a low weight
    if levels.min() == last:
        return True
    # Classes meet in steps, where a soft mask fades.
    signed = levels.astype(np.int16)
    return any(np.abs(np.diff(signed, axis=axis)).max(initial=0) * 2 >= last for axis in (0, 1))


def coloured_classes(image: Image.Image, pixels: Array) -> Array | None:
    """What a label map in colours covers, or None for another kind of mask. `pixels` is the image as RGB."""
    counts = Image.fromarray(pixels).getcolors()
    if counts is None or len(counts) * 4 > image.width * image.height:  # classes come in patches
        return None
    colours = np.array([colour for _, colour in counts])
    painted = colours[colours.any(axis=1)]
    indexed = image.mode == "P"
    numbered = indexed and len(image.getcolors() or ()) > 1
    if not len(painted):
        return np.asarray(image) > 0 if numbered and not image.has_transparency_data else None
    palette = np.reshape(image.getpalette() or colours, (-1, 3)) if indexed else colours
    brightness = painted.max(axis=1, keepdims=True)
    hues = np.unique(np.rint(painted / brightness * 4), axis=0)
    # Greys, near blacks and many shades of a hue are what soft edges and compression leave.
    if np.ptp(palette, axis=1).max() <= 16 or brightness.min() < 32 or len(painted) > 3 * len(hues):
        return None
    if numbered and len(painted) == len(colours):  # no colour is black, so the background is the palette's first
        return np.asarray(image) > 0
    return np.asarray(pixels.any(axis=2))


def faintness(shares: Array) -> str:
    """A warning for a mask that may have been meant to cover fully, or ""."""
    covered = shares[shares > 0]
    if not covered.size:
        return ""
    level = float(covered.max())
    if level >= 0.75:
        # High class numbers beside a white border: mostly dim, in a few flat levels.
        dim = covered[covered < 0.5]
        if covered.size == shares.size or dim.size * 2 <= covered.size or len(np.unique(dim)) > 16:
            return ""
        level = float(dim.max())
    return (
        f"its mask is faint, and is stored as weights of about {level:.2g}. "
        "Say whether it has labels or weights (--mask-values)"
    )
