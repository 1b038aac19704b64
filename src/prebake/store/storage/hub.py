"""The Hugging Face hub's file system, made to answer as an object store does: with what is there now.

`HfFileSystem` keeps every listing for good, whatever `use_listings_cache` says, and takes a file's size from its
folder's listing whenever it opens one. Listing anew for each read would be far too slow in a large folder, so a
listing is dropped when it is asked for again, or is found to be out of date.
"""

import posixpath
from collections.abc import Callable
from typing import Any, TypeVar

_Out = TypeVar("_Out")


class Hub:
    def __init__(self, system: Any) -> None:
        self._system = system

    def __getattr__(self, name: str) -> Any:
        return getattr(self._system, name)

    def info(self, url: str) -> dict[str, Any]:
        resolved = self._again_if_missing(url, lambda: self._system.resolve_path(url))
        # Without `expand_info`, a fresh answer leaves out the file's hashes. With it, the root's lists all commits.
        found: dict[str, Any] = self._again_if_missing(
            url, lambda: self._system.info(url, refresh=True, expand_info=bool(resolved.path))
        )
        listing = self._system.dircache.get(posixpath.dirname(found["name"]), [])
        if any(kept["name"] == found["name"] and _hashes(kept) != _hashes(found) for kept in listing):
            self._system.invalidate_cache(url)
        return found

    def ls(self, url: str, detail: bool) -> Any:
        self._system.invalidate_cache(url)
        return self._system.ls(url, detail=detail)

    def glob(self, url: str) -> Any:
        self._system.invalidate_cache()
        return self._system.glob(url)

    def cat_file(self, url: str, **span: int) -> Any:
        # Its default is to fetch megabytes beyond what is asked for.
        return self._again_if_missing(url, lambda: self._system.cat_file(url, cache_type="none", **span))

    def get_file(self, url: str, path: str) -> None:
        self._again_if_missing(url, lambda: self._system.get_file(url, path))

    def _again_if_missing(self, url: str, ask: Callable[[], _Out]) -> _Out:
        """A file or a repository may be newer than what is remembered."""
        try:
            return ask()
        except FileNotFoundError:
            self._system.invalidate_cache(url)
            return ask()


def _hashes(info: dict[str, Any]) -> tuple[Any, Any]:
    return info.get("blob_id"), info.get("xet_hash")
