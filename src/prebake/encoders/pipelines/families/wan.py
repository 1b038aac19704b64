"""Wan 2.1 and 2.2, from text or from a first frame."""

from prebake.encoders.pipelines.families.base import Family, TextRule
from prebake.encoders.pipelines.families.wan_conditions import conditions

FAMILY = Family(
    ("WanPipeline", "WanImageToVideoPipeline"),
    # The image-to-video pipeline has a copy of the same text code, but one that fails without ftfy.
    TextRule(("text",), "zeros", unpadded=True, cleaners=("ftfy",), pipeline="WanPipeline"),
    patch=2,
    size=lambda *_: (832, 480),
    frames=81,
    conditions=conditions,
)
