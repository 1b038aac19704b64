"""Encoders turn some of an item's inputs into named tensors."""

from prebake.encoders.features import Features
from prebake.encoders.function import Function
from prebake.encoders.latents import Latents
from prebake.encoders.mask import Mask
from prebake.encoders.pipeline import from_pipeline
from prebake.encoders.pixels import Pixels
from prebake.encoders.pyramid import Pyramid
from prebake.encoders.text import Text

__all__ = ["Features", "Function", "Latents", "Mask", "Pixels", "Pyramid", "Text", "from_pipeline"]
