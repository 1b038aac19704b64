"""Bounded caches of shape-keyed tensor tables, and the pyramids and foveation made from them.

Points are (x, y) from 0 to 1 with y down, grids are (height, width), and tokens run row by row.
"""

from prebake.geometry.cache import TensorCache
from prebake.geometry.foveation import FoveatedSampler, token_weights
from prebake.geometry.pyramids import (
    gaussian_pyramid,
    laplacian_pyramid,
    laplacian_tokens,
    recompose,
    recompose_tokens,
    upsample_tokens,
)
from prebake.geometry.tables import fovea_grid, fovea_jitter, level_coords, upsample_factors, upsample_weights

__all__ = [
    "FoveatedSampler",
    "TensorCache",
    "fovea_grid",
    "fovea_jitter",
    "gaussian_pyramid",
    "laplacian_pyramid",
    "laplacian_tokens",
    "level_coords",
    "recompose",
    "recompose_tokens",
    "token_weights",
    "upsample_factors",
    "upsample_tokens",
    "upsample_weights",
]
