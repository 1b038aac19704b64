"""Qwen-Image."""

from collections.abc import Mapping
from typing import Any

from prebake.encoders.pipelines.families.base import Family, TextRule
from prebake.encoders.pipelines.parts import Parts


def _cut_early(pipeline: Any, parts: Parts, options: Mapping[str, Any]) -> None:
    """The model is causal, so cutting the tokens equals cutting the result, and shows which captions were cut."""
    pipeline.tokenizer_max_length = min(pipeline.tokenizer_max_length, options["max_sequence_length"])


_ATTRIBUTES = ("prompt_template_encode", "prompt_template_encode_start_idx", "tokenizer_max_length")
_TEXT = TextRule(("text", "mask"), "masked", attributes=_ATTRIBUTES, adjust=_cut_early)
FAMILY = Family(("QwenImagePipeline",), _TEXT, patch=2)
