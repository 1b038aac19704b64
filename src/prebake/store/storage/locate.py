"""The storage that a path or a URL stands for."""

import os
from collections.abc import Mapping
from typing import Any

from prebake.errors import InputError
from prebake.store.storage.base import PathLike, Storage
from prebake.store.storage.disk_cache import LOCAL_BYTES, DiskCache
from prebake.store.storage.local import LocalStorage
from prebake.store.storage.objects import Objects, is_remote
from prebake.store.storage.remote import RemoteStorage


def storage_at(
    cache: PathLike,
    options: Mapping[str, Any] | None = None,
    local_cache: PathLike | None = None,
    local_bytes: int = LOCAL_BYTES,
) -> Storage:
    if not isinstance(options, Mapping | None):
        raise InputError(f"storage_options must be a dict of fsspec's options, not {type(options).__name__}.")
    disk_cache = DiskCache(local_cache, local_bytes)
    if not is_remote(cache):
        return LocalStorage(cache)
    return RemoteStorage(Objects(os.fspath(cache), options), disk_cache)
