"""A repository on the hub at one commit: finding that commit, and downloading its files."""

import glob
import logging
import os
import posixpath
import re
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prebake.errors import NotFoundError, gist, import_extra, listed, printable

_COMMIT = re.compile(r"[0-9a-f]{40}")
_log = logging.getLogger("prebake")


@dataclass(frozen=True)
class Repository:
    """It holds no path of this machine, since workers are given it."""

    name: str
    revision: str
    commit: str
    files: frozenset[str]  # downloaded or not
    offline: str | None = None  # why nothing can be downloaded

    @property
    def folder(self) -> Path:
        return _home(self.name) / "snapshots" / self.commit

    def names_in(self, subfolder: str) -> list[str]:
        return [name for folder, name in map(posixpath.split, self.files) if folder == subfolder]

    def absent(self, files: Sequence[str]) -> list[str]:
        """Those that are not downloaded. The hub's client gives a file its name only when it is whole."""
        folder = self.folder
        return [file for file in files if not (folder / file).is_file()]

    def download(self, files: Sequence[str], large: bool = False) -> None:
        """It makes no request for files that are here already."""
        if absent := self.absent(files):
            if self.offline:
                raise NotFoundError(
                    f"The model {self.name} is not downloaded whole, and {self.offline}. "
                    f"Build once with a connection, to fetch {listed(absent, 3)}."
                )
            patterns = [glob.escape(file) for file in absent]
            try:
                with _bars(large and sys.stderr is not None and sys.stderr.isatty()):
                    _client().snapshot_download(self.name, revision=self.commit, allow_patterns=patterns)
            except Exception as error:  # the hub's client raises its HTTP library's errors too
                raise _refusal(self.name, self.revision, error) from error
            if absent := self.absent(files):
                raise NotFoundError(f"The hub did not give {listed(absent, 3)} of {self.name}. Try again.")
        if files and not self.offline:
            self._note_commit()

    def _note_commit(self) -> None:
        """A download by commit leaves no word of the branch, which is what offline runs ask for."""
        if self.revision != self.commit and _noted_commit(self.name, self.revision) != self.commit:
            note = _home(self.name) / "refs" / self.revision
            with suppress(OSError):  # a shared cache may be read-only
                note.parent.mkdir(parents=True, exist_ok=True)
                draft = _home(self.name) / f"{uuid.uuid4().hex}.tmp"
                draft.write_text(self.commit)
                os.replace(draft, note)


def resolve(name: str, revision: str) -> Repository:
    """With one request, or else from what is downloaded."""
    hub = _client()
    try:
        info = hub.HfApi().model_info(name, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except hub.errors.RevisionNotFoundError as error:
        raise _refusal(name, revision, error) from error
    except Exception as error:
        if repository := _downloaded(name, revision, _why_offline(error)):
            if not isinstance(error, hub.errors.OfflineModeIsEnabled):
                _log.warning("%s: using what is downloaded, since %s", name, printable(_why_offline(error)))
            return repository
        raise _refusal(name, revision, error) from error
    return Repository(name, revision, info.sha, frozenset(file.rfilename for file in info.siblings))


def _downloaded(name: str, revision: str, why: str) -> Repository | None:
    commit = revision if _COMMIT.fullmatch(revision) else _noted_commit(name, revision)
    if commit is None or not (folder := _home(name) / "snapshots" / commit).is_dir():
        return None
    files = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}
    hub = _client()
    with suppress(hub.errors.CachedRepoTreeNotFoundError):  # a download of single files keeps no list
        files.update(file.path for file in hub.get_cached_repo_tree(name, revision=commit))
    return Repository(name, revision, commit, frozenset(files), offline=why)


def _noted_commit(name: str, revision: str) -> str | None:
    with suppress(OSError):
        return (_home(name) / "refs" / revision).read_text().strip()
    return None


def _why_offline(error: Exception) -> str:
    if isinstance(error, _client().errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    return f"the hub did not give it ({gist(error)})"


def _refusal(name: str, revision: str, error: Exception) -> NotFoundError:
    hub = _client()
    if isinstance(error, hub.errors.GatedRepoError):
        return NotFoundError(
            f"The model {name} is gated. Accept its terms at {hub.constants.ENDPOINT}/{name}, "
            "and log in to that account with `hf auth login` or HF_TOKEN."
        )
    if isinstance(error, hub.errors.RepositoryNotFoundError):
        return NotFoundError(
            f"The model {name} is not a folder here, and the hub has none of that name. "
            "Check the name and, for a private model, `hf auth login`."
        )
    if isinstance(error, hub.errors.RevisionNotFoundError):
        return NotFoundError(f"The model {name} has no branch, tag or commit {revision!r}. Check the revision.")
    model = name if revision == "main" else f"{name} at {revision!r}"
    if isinstance(error, hub.errors.OfflineModeIsEnabled):
        return NotFoundError(
            f"The model {model} is neither a folder here nor downloaded, and HF_HUB_OFFLINE is set. "
            "Check the name, or build once with a connection."
        )
    return NotFoundError(
        f"The model {model} is not a folder here, and {_why_offline(error)}. "
        "Check the name, the connection, the room on the disk and `hf auth login`."
    )


def _client() -> Any:
    import_extra("huggingface_hub.hf_api", "models")  # which brings in `constants` and `errors`
    return import_extra("huggingface_hub", "models")


def _home(name: str) -> Path:
    """By the documented layout of the hub's cache."""
    cache = import_extra("huggingface_hub.constants", "models").HF_HUB_CACHE
    return Path(cache).expanduser().resolve() / f"models--{name.replace('/', '--')}"


@contextmanager
def _bars(wanted: bool) -> Iterator[None]:
    bars = import_extra("huggingface_hub.utils", "models")
    hide = not wanted and not bars.are_progress_bars_disabled()
    if hide:
        bars.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            bars.enable_progress_bars()
