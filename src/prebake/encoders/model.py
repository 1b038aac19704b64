"""A model given by name, folder or object: described without loading it where the memo allows."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash

from prebake.encoders.hub import SETTINGS, Location
from prebake.errors import InputError, NotFoundError, PrebakeError, gist, import_extra, listed, printable
from prebake.store.documents import digest_of
from prebake.store.memo import Memo, stamp_now

LARGE_MODEL = 1 << 30  # bytes
_log = logging.getLogger("prebake")


def as_location(given: Any) -> Location | None:
    if isinstance(given, Location):
        return given
    return Location(given) if isinstance(given, str | os.PathLike) else None


class Model:
    """`load` takes a folder and the weights' variant. `weighted` is false for a tokenizer."""

    def __init__(self, given: Any, load: Callable[[Path, str | None], Any], weighted: bool = True) -> None:
        self.location = as_location(given)
        self._load, self._object = load, None if self.location else given
        self._files: list[Path] = []
        self._variant = None
        if self.location:
            self.folder = self.location.settings()
            if not self.folder.is_dir():
                raise NotFoundError(f"{self.location} does not exist. Check that the model is complete.")
            self._files = [self.folder / name for name in SETTINGS if (self.folder / name).is_file()]
            if weighted:
                weights, self._variant = self.location.weights()
                self._files += weights
        elif weighted and not (isinstance(given, torch.nn.Module) and hasattr(given, "config")):
            raise InputError(
                f"A model must be a hub name, a folder, or a diffusers or transformers model, not "
                f"{type(given).__name__}. For anything else, use encoders.Function."
            )
        self._states = self._file_states()

    @property
    def label(self) -> str:
        return self.location.label if self.location else type(self._object).__name__

    @property
    def loaded_dtype(self) -> torch.dtype | None:
        """The dtype of a model that came as an object."""
        if self.location or self._object is None:
            return None
        return next((each.dtype for each in self._object.parameters() if each.is_floating_point()), None)

    def facts(self, memo: Memo, topic: str, inspect: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """What `inspect` says of the model, remembered under `topic` and the content of its files."""
        if not self.location:
            return inspect(self._object)
        digests = [
            memo.recall(stamp_now(os.path.abspath(file)), partial(_file_digest, file)).hex() for file in self._files
        ]
        key = digest_of([topic, [file.name for file in self._files], digests])

        def compute() -> bytes:
            model = self.take()
            if model_bytes(model) < LARGE_MODEL:
                self._object = model  # small enough to keep until it is needed
            return json.dumps(inspect(model)).encode()

        return dict(json.loads(memo.recall(bytes.fromhex(key), compute)))

    def take(self) -> Any:
        """The model. One that came by name is not kept here, so it is freed when the caller is done."""
        if not self.location:
            return self._object
        model, self._object = self._object, None
        if model is None:
            _log.debug("loading %s", printable(str(self.location)))
            try:
                model = self._load(self.folder, self._variant)
            except PrebakeError:
                raise
            except Exception as error:  # the libraries raise errors of every kind
                raise InputError(f"{self.location}: the model cannot be loaded ({gist(error)}).") from error
        if self._file_states() != self._states:
            raise InputError(f"{self.location} changed during the build. Run the build again.")
        return model

    def _file_states(self) -> list[Any]:
        stats = [file.stat() if file.exists() else None for file in self._files]
        return [stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _file_digest(path: Path) -> bytes:
    hasher = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 22):
            hasher.update(chunk)
    return hasher.digest()


def model_bytes(model: Any) -> int:
    return sum(each.nbytes for each in model.parameters()) if isinstance(model, torch.nn.Module) else 0


@contextmanager
def quiet(library: str) -> Iterator[Any]:
    """diffusers or transformers, without its progress bars and its reports of unused weights."""
    module = import_extra(library, "models")
    logs = module.utils.logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield module
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()


def load_pretrained(kind: Any, folder: Path, variant: str | None, **options: Any) -> Any:
    """Weights that the files lack would be random, and so is never accepted, except for a pooler's."""
    model, report = kind.from_pretrained(str(folder), variant=variant, output_loading_info=True, **options)
    missing = sorted(name for name in report["missing_keys"] if not name.startswith("pooler."))
    if missing:
        raise InputError(f"{folder}: the files lack weights that {type(model).__name__} needs: {listed(missing, 3)}.")
    if len(missing) < len(report["missing_keys"]):
        model.pooler = None
    return model
