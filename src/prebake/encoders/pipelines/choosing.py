"""Which family a pipeline is of."""

import logging
import re
from collections.abc import Iterator
from itertools import chain

from prebake.encoders.pipelines.components import Components
from prebake.encoders.pipelines.families import FAMILIES
from prebake.encoders.pipelines.outside import Family, installed_families
from prebake.encoders.pipelines.rules import FamilyRule
from prebake.errors import InputError

_log = logging.getLogger("prebake")
_CONDITIONED = re.compile("Edit|Inpaint|Fill|Kontext|Control|Pix2Pix|Upscale|Depth|Image2|ImageTo|VideoTo|VACE|Animate")


def _all_families() -> Iterator[FamilyRule]:
    """Other packages are imported only when none of ours will do."""
    return chain(FAMILIES, installed_families())


def family_named(given: str | Family) -> FamilyRule:
    if isinstance(given, Family):
        return given._rule
    if not isinstance(given, str):
        raise InputError(f"family must be a name or an encoders.Family, not {type(given).__name__}.")
    names = []
    for family in _all_families():
        if _letters(family.name) == _letters(given):
            return family
        names.append(family.name)
    raise InputError(f"{given!r} is not a known family. The known ones are {', '.join(dict.fromkeys(names))}.")


def _letters(name: str) -> str:
    """People write Z-Image, zimage and z_image."""
    return re.sub(r"[-_. ]", "", name.lower())


def family_of(components: Components, stated: FamilyRule | None) -> FamilyRule:
    """`stated` is the user's word or a checkpoint's. It must not contradict a pipeline that is known."""
    if stated is None:
        return _detected(components)
    if not stated.built_in:
        _warn_if_unrelated(components, stated)
        return stated
    found = _by_denoiser(components) or next(filter(None, map(_by_class, components.class_names)), None)
    if found and found.name != stated.name:
        if are_akin(found, stated):
            return stated
        place = components.location or "The pipeline"
        raise InputError(f"{place} is of the family {found.name}, not {stated.name}.")
    return found or stated


def are_akin(one: FamilyRule, other: FamilyRule) -> bool:
    """Whether their weights look alike, as an edit model's and its base's do."""
    return (one.based_on or one.name) == (other.based_on or other.name)


def _warn_if_unrelated(components: Components, family: FamilyRule) -> None:
    own = {family.class_name, *(ancestor.__name__ for ancestor in getattr(family.pipeline, "__mro__", ()))}
    if (
        components.class_names
        and components.class_names[0] not in own
        and family.class_name not in components.class_names
    ):
        _log.warning(
            "warning: the pipeline's class is %s, but it is encoded as %s does, since the family is %s.",
            components.class_names[0],
            family.class_name,
            family.name,
        )


def _detected(components: Components) -> FamilyRule:
    by_denoiser = _by_denoiser(components)
    if not components.class_names:
        if by_denoiser is None:
            raise InputError(
                f"{components.location} is not a diffusers pipeline: no model_index.json names its class. "
                "If it has a pipeline's folders, name its family (--family)."
            )
        _log.info("family: %s, by its denoiser, since no model_index.json names its class", by_denoiser.name)
        return by_denoiser
    for class_name in components.class_names:
        if family := _by_class(class_name):
            # Chroma has been published with an index that names Flux's pipeline.
            return by_denoiser if by_denoiser and family.built_in and not are_akin(by_denoiser, family) else family
        if _CONDITIONED.search(class_name):
            raise InputError(
                f"{class_name} is conditioned on a picture, and prebake does not make its conditioning columns. "
                "Use encoders.Latents (with input='control' for a second picture) and encoders.Module."
            )
    known = ", ".join(dict.fromkeys(family.classes[0] for family in FAMILIES))
    raise InputError(
        f"{components.class_names[0]} is not a known family. The known ones are {known}.\n"
        "If it encodes as one of those does, name that one (--family). Otherwise add it with encoders.Family."
    )


def _by_class(class_name: str) -> FamilyRule | None:
    return next((family for family in _all_families() if class_name in family.classes), None)


def _by_denoiser(components: Components) -> FamilyRule | None:
    class_name = components.denoiser_class
    return next((family for family in FAMILIES if class_name and family.denoiser == class_name), None)
