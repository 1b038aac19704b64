"""The source that a path stands for."""

import os

from prebake.errors import InputError
from prebake.sources.base import Source
from prebake.sources.cifar import Cifar, is_cifar
from prebake.sources.folder import Folder
from prebake.store.storage import PathLike, local_path


def as_source(source: Source | PathLike) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, str | os.PathLike):
        return Cifar(source) if is_cifar(local_path("The source", source)) else Folder(source)
    raise InputError(f"source must be a path or one of prebake.sources, not {type(source).__name__}.")
