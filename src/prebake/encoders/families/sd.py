"""Stable Diffusion 1 and 2."""

from prebake.encoders.families.base import Family

FAMILY = Family(("StableDiffusionPipeline",), text=None)
