"""A model given by name, folder or object: described without loading it where the memo allows."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import xxhash

from prebake.encoders.models.finding import SETTINGS, Location, files_read
from prebake.encoders.models.weights import compute_dtype, is_quantised
from prebake.errors import InputError, NotFoundError, PrebakeError, gist, import_extra, listed, printable
from prebake.store.format.documents import digest_of
from prebake.store.memo import Memo, stamp_now

LARGE_MODEL = 1 << 30  # bytes
_LIBRARIES = ("prebake", "torch", "transformers", "tokenizers", "sentencepiece", "diffusers", "peft", "bitsandbytes")
_log = logging.getLogger("prebake")


def as_location(given: Any) -> Location | None:
    if isinstance(given, Location):
        return given
    return Location(given) if isinstance(given, str | os.PathLike) else None


class Model:
    """`load` takes a folder and the weights' variant. `weighted` is false for a tokenizer.

    `kind` is whatever else decides what `load` makes of the files, such as the class that a pipeline names.
    """

    def __init__(
        self, given: Any, load: Callable[[Path, str | None], Any], weighted: bool = True, kind: object = None
    ) -> None:
        self.location = as_location(given)
        self._load, self._object = load, None if self.location else unwrapped(given)
        self._weighted, self._kind = weighted, kind
        self._weights: list[Path] = []
        self._digests: dict[str, str] = {}
        self._variant = None
        if self.location:
            self.folder = self.location.settings()
            if not self.folder.is_dir():
                raise NotFoundError(f"{self.location} does not exist. Check that the model is complete.")
            if weighted:
                self._weights, self._variant = self.location.weights()
            self._files = files_read(self.folder, self._weights)
            self._states = self._file_states()
        elif weighted and not (isinstance(self._object, torch.nn.Module) and hasattr(self._object, "config")):
            raise InputError(
                f"A model must be a hub name, a folder, or a diffusers or transformers model, not "
                f"{type(given).__name__}. For anything else, use encoders.Function."
            )

    @property
    def label(self) -> str:
        return self.location.label if self.location else type(self._object).__name__

    @property
    def own_folder(self) -> Path | None:
        """The folder that it was named by, if it was."""
        return self.location.folder if self.location else None

    @property
    def loaded_dtype(self) -> torch.dtype | None:
        """The dtype of a model that came as an object."""
        if self.location or self._object is None:
            return None
        return next((each.dtype for each in self._object.parameters() if each.is_floating_point()), None)

    def is_surely(self, other: "Model") -> bool:
        """For two of one identity: whether nothing outside that can set them apart."""
        return bool(self.location and other.location) or self._object is other._object is not None

    def provenance(self, memo: Memo) -> str:
        """For a named model, a digest of all that goes into loading and running it: its files and the libraries."""
        return digest_of([self._contents(memo), _versions()])

    def facts(self, memo: Memo, topic: str, inspect: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """What `inspect` says of the model, remembered under `topic` and the content of its files.

        `quantised` is added: None, or the dtype that a quantised model computes in.
        """
        if not self.location:
            return _described(self._object, inspect)
        # Libraries make different tokenizers of the same files. Weights are too slow to read again for every upgrade.
        key = digest_of([topic, self._contents(memo) if self._weighted else self.provenance(memo)])

        def compute() -> bytes:
            return json.dumps(_described(self.take(), inspect)).encode()

        return dict(json.loads(memo.recall(bytes.fromhex(key), compute)))

    def _contents(self, memo: Memo) -> list[object]:
        if not self._digests:
            for file in self._files:
                with suppress(FileNotFoundError):
                    digest = memo.recall(stamp_now(os.path.abspath(file)), partial(_file_digest, file))
                    self._digests[os.path.relpath(file, self.folder)] = digest.hex()
        return [self._kind, self._digests]

    def take(self) -> Any:
        """The model. A large one that came by name is not kept here, so it is freed when the caller is done."""
        if not self.location:
            return self._object
        model = self._object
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
        if model_bytes(model) < LARGE_MODEL:
            self._object = model
        return model

    def _file_states(self) -> list[Any]:
        """Of the files that surely matter. A log beside them may grow."""
        adapters = self.folder.glob("adapter_*")
        files = [*self._weights, *sorted(adapters), *(self.folder / name for name in SETTINGS)]
        stats = [file.stat() for file in files if file.exists()]
        return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def unwrapped(model: Any) -> Any:
    """What torch.compile and the data-parallel wrappers hold."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrapped(model.module)
    if isinstance(model, torch.nn.Module) and "_orig_mod" in dict(model.named_children()):
        return unwrapped(model._orig_mod)
    return model


def _described(model: Any, inspect: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    quantised = isinstance(model, torch.nn.Module) and is_quantised(model)
    return inspect(model) | {"quantised": str(compute_dtype(model)).removeprefix("torch.") if quantised else None}


def _versions() -> dict[str, str]:
    found = {}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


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
