"""Stable Diffusion 1 and 2."""

from prebake.encoders.pipelines.families.base import Family

FAMILY = Family(("StableDiffusionPipeline",), text=None)
