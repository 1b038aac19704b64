"""Sana: Gemma reads an instruction before each caption, but not before the unconditional one."""

from prebake.encoders.pipelines.families.base import Family, TextRule

_TEXT = TextRule(
    ("text", "mask"), "masked", cleaners=("bs4", "ftfy"), empty_options={"complex_human_instruction": None}
)
FAMILY = Family(("SanaPipeline",), _TEXT)
