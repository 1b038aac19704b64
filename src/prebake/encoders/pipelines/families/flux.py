"""Flux: T5's rows, padding and all, and CLIP's pooled vector."""

from prebake.encoders.pipelines.families.base import Family, TextRule

FAMILY = Family(("FluxPipeline",), TextRule(("text", "pooled")), patch=2, offset="shift_factor")
