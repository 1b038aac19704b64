"""Masks, reduced to the share of each cell that they cover."""

import numpy as np
from PIL import Image

from prebake.media.colour import split_alpha
from prebake.media.coverage import coloured_classes, coverage
from prebake.media.images import Content, opened
from prebake.media.limits import Unusable
from prebake.media.meaning import Meaning, level_shares, picture_shares
from prebake.media.orientation import upright
from prebake.media.sizing import Placement
from prebake.store.tensor import Array, RawTensor


def mask_cells(shares: Array | None, placements: list[Placement], stride: int, turn: int | None = None) -> list[Array]:
    """float32 (height / stride, width / stride) for each placement. A missing mask covers nothing."""
    values = np.zeros((1, 1), np.float32) if shares is None else shares
    if turn:
        values = np.asarray(upright(Image.fromarray(values), turn))
    return [_cells(values, placement, stride) for placement in placements]


def mask_shares(content: Content, meaning: Meaning | None = None) -> Array:
    """Without a meaning, the values decide."""
    if isinstance(content, RawTensor):
        levels = _tensor_levels(content)
        return coverage(levels) if meaning is None else level_shares(levels, meaning)
    with opened(content) as (image, orientation):
        image = upright(image, orientation)
        return coverage(mask_levels(image)) if meaning is None else picture_shares(image, meaning)


def _tensor_levels(tensor: RawTensor) -> Array:
    if tensor.shape[:-2] not in ((), (1,)) or tensor.dtype == "bfloat16":
        raise Unusable(f"a mask must be (H, W) or (1, H, W), not {tensor.dtype} {tensor.shape}")
    return tensor.array().reshape(tensor.shape[-2:])


def decode_alpha(content: object) -> Array:
    """A picture's opacity from 0 to 1. One that has none is opaque."""
    if not isinstance(content, bytes):
        raise Unusable("only a picture's file has an alpha channel")
    with opened(content) as (image, orientation):
        image = upright(image, orientation)
        alpha = split_alpha(image)[1]
    if alpha is None:
        return np.ones((image.height, image.width), np.float32)
    opacity: Array = np.asarray(alpha) / np.float32(255)
    return opacity


def mask_levels(image: Image.Image) -> Array:
    if image.mode.startswith("I") or image.mode == "F":
        return np.asarray(image)
    colour, alpha = split_alpha(image)
    levels = np.asarray(colour if colour.mode == "L" else colour.convert("RGB"))
    if levels.ndim == 3:
        classes = coloured_classes(image, levels)
        # A shape painted pure red is covered as fully as a white one.
        levels = levels.max(axis=2) if classes is None else classes * np.uint8(255)
    if alpha is None or np.asarray(alpha).min() == 255:
        return levels
    opacity = np.asarray(alpha)
    visible = levels[opacity > 0]
    shares: Array = opacity / np.float32(255)  # floats, so that a low opacity is never taken for a class
    # One colour painted on a clear layer: the shape is in the alpha alone.
    if not visible.size or visible.min() == visible.max():
        return shares
    return np.minimum(coverage(levels), shares)


def _cells(values: Array, placement: Placement, stride: int) -> Array:
    resized_width, resized_height = placement.resized
    width, height = placement.target
    down = _shares(values.shape[0], resized_height, placement.top, height // stride, stride)
    across = _shares(values.shape[1], resized_width, placement.left, width // stride, stride)
    cells = np.clip(np.round(down @ values @ across.T, 6), 0, 1)
    return np.ascontiguousarray(cells[:, ::-1] if placement.flip else cells)


def _shares(pixels: int, resized: int, start: int, cells: int, stride: int) -> Array:
    """(cells, pixels): how much of each cell each pixel fills. Exact areas keep a thin shape alive."""
    edges = (start + np.arange(cells + 1) * stride) * (pixels / resized)
    starts = np.arange(pixels)
    overlap = np.minimum(edges[1:, None], starts + 1) - np.maximum(edges[:-1, None], starts)
    overlap = overlap.clip(min=0)
    shares: Array = (overlap / overlap.sum(axis=1, keepdims=True)).astype(np.float32)
    return shares
