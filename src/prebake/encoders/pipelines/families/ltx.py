"""LTX-Video: T5 is given no mask, so its padding can go only after it has run."""

from prebake.encoders.pipelines.families.base import Family, TextRule

FAMILY = Family(("LTXPipeline",), TextRule(("text", "mask"), "masked"), size=lambda *_: (704, 512), frames=161)
