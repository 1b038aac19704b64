"""Encode a data set once, keep it safely, and train from it at memory speed."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from prebake.errors import CorruptCacheError, IncompleteCacheError, InputError, PrebakeError

if TYPE_CHECKING:
    from prebake import encoders, sources, transforms
    from prebake.builder.build import build
    from prebake.builder.report import Report
    from prebake.loading.cache import Cache, open
    from prebake.loading.loader import Loader
    from prebake.loading.mixture import mix
    from prebake.media.clips import Clips
    from prebake.media.sizing import Buckets

__version__ = "0.1.0"

__all__ = [
    "Buckets",
    "Cache",
    "Clips",
    "CorruptCacheError",
    "IncompleteCacheError",
    "InputError",
    "Loader",
    "PrebakeError",
    "Report",
    "build",
    "encoders",
    "mix",
    "open",
    "sources",
    "transforms",
]

# Resolved on first use, so that `prebake --help` and `prebake info` do not wait for torch.
_HOMES = {
    "Buckets": "media.sizing",
    "Cache": "loading.cache",
    "Clips": "media.clips",
    "Loader": "loading.loader",
    "Report": "builder.report",
    "build": "builder.build",
    "mix": "loading.mixture",
    "open": "loading.cache",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(_import_module(f"prebake.{_HOMES[name]}"), name)
    if name in __all__:
        return _import_module(f"prebake.{name}")
    raise AttributeError(f"module 'prebake' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
