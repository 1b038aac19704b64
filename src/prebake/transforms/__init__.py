"""Transforms of whole batches at load: `fn(batch, random) -> batch`."""

from prebake.transforms.flip import RandomFlip
from prebake.transforms.posterior import SamplePosterior
from prebake.transforms.random import Random
from prebake.transforms.scales import Foveate, Pyramid
from prebake.transforms.values import Dequantize, Normalize, ToRange
from prebake.transforms.views import RandomWorldRotation, SampleViews

__all__ = [
    "Dequantize",
    "Foveate",
    "Normalize",
    "Pyramid",
    "Random",
    "RandomFlip",
    "RandomWorldRotation",
    "SamplePosterior",
    "SampleViews",
    "ToRange",
]
