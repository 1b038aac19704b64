"""One small file for each model family."""

import re

from prebake.encoders.pipelines.families import (
    cogvideox,
    flux,
    flux2,
    hunyuan,
    ltx,
    pixart,
    qwen,
    sana,
    sd,
    sd3,
    sdxl,
    wan,
)
from prebake.encoders.pipelines.families.base import Family
from prebake.errors import InputError

_MODULES = (sd, sdxl, sd3, flux, flux2, pixart, sana, qwen, wan, ltx, hunyuan, cogvideox)
FAMILIES = {name: module.FAMILY for module in _MODULES for name in module.FAMILY.pipelines}
_CONDITIONED = re.compile("Edit|Inpaint|Fill|Kontext|Control|Pix2Pix|Upscale|Depth|Image2|ImageTo|VideoTo|VACE|Animate")


def find_family(kinds: list[str]) -> tuple[str, Family]:
    """`kinds` are a pipeline's class and its ancestors."""
    for kind in kinds:
        if kind in FAMILIES:
            return kind, FAMILIES[kind]
        if _CONDITIONED.search(kind):
            raise InputError(
                f"{kind} is conditioned on a picture, and prebake does not make its conditioning columns. "
                "Use encoders.Latents (with input='control' for a second picture) and encoders.Function."
            )
    raise InputError(
        f"{kinds[0]} is not a known family. The known ones are {', '.join(FAMILIES)}.\n"
        "For this one, use encoders.Latents(vae) and encoders.Function('text', fn, inputs=('caption',)); or add it, as "
        "one file like flux.py in prebake/encoders/pipelines/families/ and its name in the __init__.py there."
    )
