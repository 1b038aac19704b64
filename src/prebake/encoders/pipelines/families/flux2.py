"""Flux2 and Klein: three layers of a language model, side by side. The VAE's rule does the folding."""

from prebake.encoders.pipelines.families.base import Family, TextRule

FAMILY = Family(("Flux2Pipeline", "Flux2KleinPipeline"), TextRule(("text",), attributes=("system_message",)))
