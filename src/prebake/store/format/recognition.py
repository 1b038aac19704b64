"""Telling a cache, or whatever a kill or a half-done copy left of one, from someone else's folder."""

import re
from collections.abc import Iterator

from prebake.errors import NotFoundError
from prebake.store.format.documents import DIGEST
from prebake.store.format.shard import NAME, SHARD_PATH, shard_paths
from prebake.store.storage.base import BUILD_RECORD, LOCK, MANIFEST, TEMPORARY, Storage
from prebake.store.storage.locks import NOTE

CARD = "README.md"
CARD_OPENING = "---\nviewer: false\ntags:\n- prebake\n"
CARD_MARK = "<!-- Written by prebake copy"
_LONGEST_CARD = 1 << 20
_FOLDER = re.compile(rf"{TEMPORARY}|memo|index|snapshots|snapshots/parts|shards|shards/{NAME}")
# In the folder of temporary files: what is being written, and all that a killed writer can leave.
PARTIAL = re.compile(rf"{DIGEST}\.partial")
LEFTOVER = re.compile(rf"{DIGEST}\.(partial|note)|{NOTE.pattern}")
_FILES = (
    re.escape(BUILD_RECORD),
    re.escape(LOCK),
    SHARD_PATH.pattern,
    rf"snapshots/({DIGEST}\.(json|gone)|dropped\.bin|parts/{DIGEST}\.arrow)",
    rf"index/{DIGEST}\.safetensors",
    r"memo/\d+\.bin",
    rf"{TEMPORARY}/({LEFTOVER.pattern})",
)
_FILE = re.compile("|".join(_FILES))
# The names under which rsync, rclone and the AWS command line write a file until it is whole.
_IN_TRANSIT = (r"\.(.+)\.[A-Za-z0-9]{6}", r"(.+)\.[a-z0-9]{8}\.partial", r"(.+)\.[A-Fa-f0-9]{8}")
# Python's scratch files have a name for a moment, where the system has no nameless ones.
_SCRATCH = re.compile(rf"{TEMPORARY}/(tmp[a-z0-9_]{{8}}|\.nfs[0-9a-f]+)")
# What systems, git and the hub leave in a folder that its owner would call empty.
_HARMLESS = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", ".gitkeep", ".gitignore", ".gitattributes"}
_OPENING = b'{\n "format"'


def is_cache(storage: Storage) -> bool:
    if storage.exists(BUILD_RECORD) or next(shard_paths(storage), None):
        return True
    if storage.is_file(MANIFEST) and b'"format"' in storage.read(MANIFEST, 0, 4096):
        return True
    found = False
    for _, ours in _files(storage):
        if not ours:
            return False
        found = True
    return found


def require_cache(storage: Storage) -> None:
    if not is_cache(storage):
        cause = "is not a prebake cache" if storage.exists("") else "does not exist"
        raise NotFoundError(f"{storage.label} {cause}. Check the path, or make it with `prebake build`.")


def foreign_files(storage: Storage) -> list[str]:
    return [path for path, ours in _files(storage) if not ours]


def _files(storage: Storage, folder: str = "") -> Iterator[tuple[str, bool]]:
    """Each file, and whether it could be a cache's. A folder that no cache has counts as one file."""
    prefix = f"{folder}/" if folder else ""
    for name in storage.names(folder):
        path = prefix + name
        if _FOLDER.fullmatch(path) and not storage.is_file(path):
            yield from _files(storage, path)
        elif path == MANIFEST:
            yield path, storage.is_file(path) and _OPENING.startswith(storage.read(path, 0, len(_OPENING)))
        elif path == CARD:
            yield path, storage.is_file(path) and _is_card(storage.read(path, 0, _LONGEST_CARD))
        elif path == ".cache" and storage.names(path) == ["huggingface"]:  # `hf download` keeps its notes there
            continue
        elif name not in _HARMLESS:
            yield path, bool(_FILE.fullmatch(path) or _SCRATCH.fullmatch(path)) or _in_transit(prefix, name)


def _is_card(content: bytes) -> bool:
    """Whether a copy wrote it, though it may be cut short or edited."""
    return content.replace(b"\r\n", b"\n").startswith(CARD_OPENING.encode()) or CARD_MARK.encode() in content


def _in_transit(prefix: str, name: str) -> bool:
    paths = [prefix + found[1] for pattern in _IN_TRANSIT if (found := re.fullmatch(pattern, name))]
    return any(path in (MANIFEST, CARD) or _FILE.fullmatch(path) for path in paths)
