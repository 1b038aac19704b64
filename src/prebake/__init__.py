"""Encode a data set once, keep it safely, and train from it at memory speed."""

from typing import TYPE_CHECKING

from prebake._lazy import resolve as _resolve
from prebake.errors import CorruptCacheError, IncompleteCacheError, InputError, PrebakeError

if TYPE_CHECKING:
    from prebake import denoisers, encoders, geometry, scenes, sources, transforms
    from prebake.builder.build import build
    from prebake.builder.report import Report
    from prebake.loading.cache import Cache, open
    from prebake.loading.loader import Loader
    from prebake.loading.mix import mix
    from prebake.maintenance.copying import copy
    from prebake.maintenance.updating import update
    from prebake.media.caption_rules import CaptionRules
    from prebake.media.clips import Clips
    from prebake.media.sizing import Buckets

__version__ = "0.1.0"

__all__ = [
    "Buckets",
    "Cache",
    "CaptionRules",
    "Clips",
    "CorruptCacheError",
    "IncompleteCacheError",
    "InputError",
    "Loader",
    "PrebakeError",
    "Report",
    "build",
    "copy",
    "denoisers",
    "encoders",
    "geometry",
    "mix",
    "open",
    "scenes",
    "sources",
    "transforms",
    "update",
]

# Resolved on first use, so that `prebake --help` and `prebake info` do not wait for torch.
_HOMES = {
    "Buckets": "media.sizing",
    "Cache": "loading.cache",
    "CaptionRules": "media.caption_rules",
    "Clips": "media.clips",
    "Loader": "loading.loader",
    "Report": "builder.report",
    "build": "builder.build",
    "copy": "maintenance.copying",
    "mix": "loading.mix",
    "open": "loading.cache",
    "update": "maintenance.updating",
    **dict.fromkeys(("denoisers", "encoders", "geometry", "scenes", "sources", "transforms"), ""),
}


def __getattr__(name: str) -> object:
    return _resolve(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return sorted(__all__)
