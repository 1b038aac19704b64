"""Telling a cache from someone else's folder, and claiming an empty one."""

from prebake.errors import CorruptCacheError, InputError, NotFoundError, listed
from prebake.store.beacons import NOTE
from prebake.store.documents import parsing, read_document, write_document
from prebake.store.shard import shard_paths
from prebake.store.storage import LOCK, MANIFEST, TEMPORARY, Storage

BUILD_RECORD = "prebake-build.json"
# What systems leave in a folder that its owner would call empty.
_HARMLESS = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", ".gitkeep", ".gitignore"}


def is_cache(storage: Storage) -> bool:
    if storage.exists(BUILD_RECORD) or next(shard_paths(storage), None):
        return True
    return storage.is_file(MANIFEST) and b'"format"' in storage.read(MANIFEST, 0, 4096)


def require_cache(storage: Storage) -> None:
    if not is_cache(storage):
        cause = "is not a prebake cache" if storage.exists("") else "does not exist"
        raise NotFoundError(f"{storage.label} {cause}. Check the path, or make it with `prebake build`.")


def check_destination(storage: Storage) -> None:
    storage.require_listing("build it")
    if (
        storage.exists("")
        and not storage.names()
        and (storage.is_file("") or (storage.root and not storage.root.is_dir()))
    ):
        raise InputError(f"{storage.label} is a file. Give a new or empty folder for the cache.")
    if is_cache(storage):
        return
    names = set(storage.names()) - _HARMLESS
    if LOCK in names or any(map(NOTE.fullmatch, storage.names(TEMPORARY))):  # a build that has only just begun
        names -= {LOCK, TEMPORARY}
    if names and not is_cache(storage):  # which another builder may have made it by now
        raise InputError(
            f"{storage.label} is not a prebake cache and holds other files ({listed(sorted(names), 3)}). "
            "Give a new or empty folder for the cache."
        )


def recorded_precisions(storage: Storage) -> dict[str, str]:
    """Each encoder's precision in the last build that began."""
    try:
        with parsing(storage, BUILD_RECORD):
            return {name: str(each) for name, each in read_document(storage, BUILD_RECORD)["precisions"].items()}
    except CorruptCacheError:
        return {}


def claim(storage: Storage, precisions: dict[str, str], hints: dict[str, str]) -> None:
    write_document(storage, BUILD_RECORD, {"precisions": precisions, "hints": hints})
