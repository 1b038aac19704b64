"""Checking the folder that a build is to write to, and claiming it."""

from contextlib import suppress

from prebake.errors import CorruptCacheError, InputError, listed
from prebake.store.format.documents import write_document
from prebake.store.format.recognition import foreign_files, is_cache
from prebake.store.format.snapshot import cache_format, read_build_record, require_understood
from prebake.store.storage.base import BUILD_RECORD, Storage


def check_destination(storage: Storage) -> None:
    storage.require_listing("build it")
    if (
        storage.exists("")
        and not storage.names()
        and (storage.is_file("") or (storage.root and not storage.root.is_dir()))
    ):
        raise InputError(f"{storage.label} is a file. Give a new or empty folder for the cache.")
    if is_cache(storage):
        require_understood(storage)
    elif foreign := foreign_files(storage):
        raise InputError(
            f"{storage.label} is not a prebake cache and holds other files ({listed(foreign, 3)}). "
            "Give a new or empty folder for the cache."
        )


def recorded_precisions(storage: Storage) -> dict[str, str]:
    """Each encoder's precision in the last build that began."""
    with suppress(CorruptCacheError):
        return read_build_record(storage).precisions
    return {}


def claim(storage: Storage, precisions: dict[str, str], hints: dict[str, str], needs: int = 1) -> None:
    """`needs` is the format of what the build is about to write, if older releases would harm its shards."""
    body = {"precisions": precisions, "hints": hints}
    write_document(storage, BUILD_RECORD, body, max(needs, cache_format(storage)))
