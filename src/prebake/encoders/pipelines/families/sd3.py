"""Stable Diffusion 3 and 3.5: two CLIPs' rows, and then T5's."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from prebake.encoders.pipelines.families.base import Family, TextRule
from prebake.encoders.pipelines.parts import Parts


def _tell_width(pipeline: Any, parts: Parts, options: Mapping[str, Any]) -> None:
    """Without T5, the pipeline asks the denoiser how wide its zeros should be."""
    width = parts.denoiser.get("joint_attention_dim", 4096)
    vars(pipeline)["transformer"] = SimpleNamespace(config=SimpleNamespace(joint_attention_dim=width))


FAMILY = Family(
    ("StableDiffusion3Pipeline",),
    TextRule(("text", "", "pooled"), denoiser_keys=("joint_attention_dim",), adjust=_tell_width),
    patch=2,
    offset="shift_factor",
)
