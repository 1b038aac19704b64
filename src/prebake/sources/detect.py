"""The source that a path stands for."""

import os

from prebake.errors import InputError
from prebake.sources.base import Source
from prebake.sources.folder import Folder
from prebake.store.storage import PathLike


def as_source(source: Source | PathLike) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, str | os.PathLike):
        return Folder(source)
    raise InputError(f"source must be a path or one of prebake.sources, not {type(source).__name__}.")
