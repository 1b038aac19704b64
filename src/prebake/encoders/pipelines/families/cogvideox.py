"""CogVideoX. Its denoiser wants frames before channels, so transpose the latents' first two axes."""

from prebake.encoders.pipelines.families.base import Config, Family, TextRule
from prebake.media.sizing import Size


def _size(config: Config, factor: int) -> Size:
    return config.get("sample_width", 90) * factor, config.get("sample_height", 60) * factor


FAMILY = Family(("CogVideoXPipeline",), TextRule(("text",)), patch=2, size=_size, frames=49)
