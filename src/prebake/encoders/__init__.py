"""Encoders turn some of an item's inputs into named tensors."""

from prebake.encoders.features import Features
from prebake.encoders.function import Function
from prebake.encoders.latents import Latents
from prebake.encoders.module import Module
from prebake.encoders.pipelines.from_pipeline import from_files, from_pipeline
from prebake.encoders.pipelines.outside import Family
from prebake.encoders.simple import Mask, Pixels, Pyramid
from prebake.encoders.text import Text

__all__ = [
    "Family",
    "Features",
    "Function",
    "Latents",
    "Mask",
    "Module",
    "Pixels",
    "Pyramid",
    "Text",
    "from_files",
    "from_pipeline",
]
