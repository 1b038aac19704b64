"""From the flags that name models to encoders. This imports torch, so commands import it late."""

import logging
from typing import Any

from prebake import encoders
from prebake.cli.declare import Settings, Target, arguments_for, flag_of
from prebake.cli.options import BUILD_OPTIONS
from prebake.encoders.files.opening import file_named
from prebake.encoders.models.finding import Location
from prebake.encoders.models.fitting import Fitting
from prebake.encoders.models.loading import refuse_bare_file
from prebake.encoders.models.precision import PRECISIONS, check_precision
from prebake.errors import InputError, listed, one_of

_log = logging.getLogger("prebake")
_LONE_MODELS = ("vae", "text", "features")


def _for(target: Target, settings: Settings) -> dict[str, Any]:
    return arguments_for(target, BUILD_OPTIONS, settings)


def _has_pipeline(settings: Settings) -> bool:
    return any(name in settings for name in ("model", "family", "model_config"))


def check_model_flags(settings: Settings) -> None:
    """All that can be checked without touching a file."""
    check_precision(settings.get("precision", "auto"), settings.get("dtype"), settings.get("codec", "raw"))
    one_of("text_precision", settings.get("text_precision", "auto"), [*PRECISIONS, "auto"])
    Fitting(**_for(Target.FITTING, settings))
    if "model_config" in settings and "model" not in settings and "family" not in settings:
        raise InputError("--model-config goes with --model FILE, or with --family.")
    for name in ("features_size", "features_layers", "features_pooled"):
        if name in settings and "features" not in settings:
            raise InputError(f"{flag_of(name)} goes with --features.")
    for name in ("quantize", "offload", "text_device", "text_precision"):
        if name in settings and "text" not in settings and not _has_pipeline(settings):
            raise InputError(f"{flag_of(name)} is for text encoders, and goes with --model or --text.")
    lone = [name for name in _LONE_MODELS if name in settings]
    if _for(Target.HUB, settings) and not _has_pipeline(settings) and len(lone) != 1:
        raise InputError("--revision and --variant go with --model or --family, or with one other model alone.")


def has_lone_text(settings: Settings) -> bool:
    """A lone text encoder replaces a pipeline's text, while files take their places in it."""
    texts = settings.get("text", [])
    if not texts or "family" in settings:
        return False
    return "model" not in settings or not any(map(file_named, [settings["model"], *texts]))


def encoders_of_flags(settings: Settings) -> list[Any]:
    models = _for(Target.MODELS, settings)
    texts = settings.get("text", [])
    is_lone = has_lone_text(settings)
    chosen: list[Any] = []
    if _has_pipeline(settings):
        own_text = not texts and "model" in settings
        chosen += _of_pipeline(settings, texts if texts and not is_lone else own_text)
    elif "vae" in settings:
        chosen.append(encoders.Latents(_named(settings["vae"], settings), **models, **_for(Target.VAE, settings)))
    if is_lone:
        chosen.append(_lone_text(settings, texts))
    if "features" in settings:
        chosen.append(_features(settings))
    if settings.get("pixels"):
        chosen.append(encoders.Pixels())
    return chosen


def _of_pipeline(settings: Settings, text: bool | list[str]) -> list[Any]:
    options: dict[str, Any] = {name: settings.get(name) for name in ("family", "vae", "text_device", "text_precision")}
    options |= {"config": settings.get("model_config"), "text": False if settings.get("no_text") else text}
    for target in (Target.MODELS, Target.TEXT, Target.VAE, Target.FITTING, Target.CODEC, Target.HUB):
        options |= _for(target, settings)
    if "model" in settings:
        return encoders.from_pipeline(settings["model"], **options)
    return encoders.from_files(**options)


def _lone_text(settings: Settings, texts: list[str]) -> Any:
    for text in texts:
        refuse_bare_file(text)
    if len(texts) > 1:
        _log.warning("warning: without --family only the last --text counts, and not %s.", listed(texts[:-1]))
    options = _for(Target.MODELS, settings) | _for(Target.TEXT, settings) | _for(Target.FITTING, settings)
    options |= _for(Target.CODEC, settings)
    options |= {name: settings[f"text_{name}"] for name in ("device", "precision") if f"text_{name}" in settings}
    return encoders.Text(_named(texts[-1], settings), **options)


def _features(settings: Settings) -> Any:
    return encoders.Features(
        _named(settings["features"], settings),
        size=settings.get("features_size"),
        layer=settings.get("features_layers", -1),
        tokens=not settings.get("features_pooled"),
        **_for(Target.MODELS, settings),
        **_for(Target.CODEC, settings),
    )


def _named(model: str, settings: Settings) -> Any:
    """With --revision and --variant, unless those are the pipeline's."""
    version = _for(Target.HUB, settings)
    return Location(model, **version) if version and not _has_pipeline(settings) else model
