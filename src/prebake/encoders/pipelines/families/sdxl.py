"""SDXL: the second-last layers of two CLIPs, side by side."""

from prebake.encoders.pipelines.families.base import Family, TextRule

FAMILY = Family(("StableDiffusionXLPipeline",), TextRule(("text", "", "pooled")), offset="latents_mean")
