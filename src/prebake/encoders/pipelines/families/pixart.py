"""PixArt alpha and sigma."""

from prebake.encoders.pipelines.families.base import Family, TextRule

_TEXT = TextRule(("text", "mask"), "masked", unpadded=True, cleaners=("bs4", "ftfy"))
FAMILY = Family(("PixArtAlphaPipeline", "PixArtSigmaPipeline"), _TEXT, patch=2)
