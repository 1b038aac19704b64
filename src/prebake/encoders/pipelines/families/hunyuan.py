"""HunyuanVideo: Llama's rows after a template, and CLIP's pooled vector."""

from prebake.encoders.pipelines.families.base import Family, TextRule

_TEXT = TextRule(("text", "pooled", "mask"), "masked", unpadded=True)
FAMILY = Family(("HunyuanVideoPipeline",), _TEXT, patch=2, size=lambda *_: (1280, 720), frames=129)
