"""A model given by name, folder, file or object: described without loading it where the memo allows."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

import torch
import xxhash

from prebake._devices import is_out_of_memory
from prebake._file_state import file_state
from prebake.encoders.files.building import DEPTH
from prebake.encoders.files.opening import file_named
from prebake.encoders.files.part import FilePart
from prebake.encoders.models.finding import SETTINGS_FILES, as_location, files_read
from prebake.encoders.models.progress import megabytes
from prebake.encoders.models.weights import activation_dtype, is_quantised, model_bytes
from prebake.errors import EncoderError, InputError, NotFoundError, PrebakeError, gist, import_extra, listed, printable
from prebake.store.format.documents import digest_of
from prebake.store.memo import Memo, settled_stamp, stamp_now

Load: TypeAlias = Callable[[Path, str | None], Any]  # takes a folder and the weights' variant
Description: TypeAlias = dict[str, Any]  # what an encoder must know of a model, as JSON values

LARGE_MODEL = 1 << 30  # bytes
_LIBRARIES = ("prebake", "torch", "transformers", "tokenizers", "sentencepiece", "diffusers", "peft", "bitsandbytes")
_log = logging.getLogger("prebake")


class Model:
    """A network, tokenizer or processor. `location` is None if it came as an object.

    `kind` is whatever else decides what `load` makes of the files, such as the class that a pipeline names.
    """

    def __init__(self, given: Any, load: Load, has_weights: bool = True, kind: object = None) -> None:
        if has_weights:
            refuse_bare_file(given)
        self.location = as_location(given)
        self._part = given if has_weights and isinstance(given, FilePart) else None
        self._load = load
        self._has_weights = has_weights
        self._kind = kind
        self._object = None if self.location else unwrapped(given)
        self._weights: list[Path] = []
        self._variant = None
        self._digests: dict[str, str] = {}
        if self.location:
            self.folder = self.location.settings()
            if not self.folder.is_dir():
                raise NotFoundError(f"{self.location} does not exist. Check that the model is complete.")
            if has_weights:
                self._weights, self._variant = self.location.weights()
            self._files = [self.folder / "config.json"] if self._part else files_read(self.folder, self._weights)
            self._first_file_states = self._file_states()
        elif has_weights and not (isinstance(self._object, torch.nn.Module) and hasattr(self._object, "config")):
            raise InputError(
                f"A model must be a hub name, a folder, or a diffusers or transformers model, not "
                f"{type(given).__name__}. For anything else, use encoders.Module."
            )

    @classmethod
    def of_object(cls, module: torch.nn.Module) -> "Model":
        """Any module, which needs no config and no files."""
        return cls(module, lambda *_: module, has_weights=False)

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
        return next((weight.dtype for weight in self._object.parameters() if weight.is_floating_point()), None)

    def take(self, dtype: torch.dtype | None = None) -> Any:
        """The model. A large one that came by name is not kept here, so it is freed when the caller is done.

        `dtype` is what it will run in. A file's quantised weights are expanded straight to that, and otherwise to fp32.
        """
        return self._take(dtype, expand=True)

    def _take(self, dtype: torch.dtype | None, *, expand: bool) -> Any:
        if not self.location:
            return self._object
        model = self._object
        if model is None:
            _log.debug("loading %s", printable(str(self.location)))
            try:
                if self._part:
                    with quiet(self._part.library) as library:
                        model = self._part.load(library, dtype, expand)
                else:
                    model = self._load(self.folder, self._variant)
            except PrebakeError:
                raise
            except Exception as error:  # the libraries raise errors of every kind
                raise self._failure(error) from error
        if self._file_states() != self._first_file_states:
            raise InputError(f"{self.location} changed during the build. Run the build again.")
        if not self._part and model_bytes(model) < LARGE_MODEL:
            self._object = model
        return model

    def _failure(self, error: Exception) -> PrebakeError:
        if is_out_of_memory(error):
            return EncoderError(
                f"{self.location} does not fit in this machine's own memory as it loads. Close other programs, or "
                "for a quantised file run in half precision (--precision bf16)."
            )
        config = f" with {self._part.config}/config.json" if self._part else ""
        return InputError(f"{self.location}: the model cannot be loaded{config} ({gist(error)}).")

    def check_depth(self, description: Description, deepest: int | None) -> None:
        """Refuses a file without last layers that are read. `deepest` indexes `hidden_states`; None is the output."""
        if "depth" not in description:
            return
        held, layers = description["depth"]
        needed = layers if deepest is None else deepest % (layers + 1)
        if needed > held or needed == layers:  # the last is after the final norm
            lacking = f"layers.{held} and all after it" if held < layers else "its final norm"
            raise InputError(
                f"{self.location} lacks {lacking}, which this pipeline reads. Give the whole model's file."
            )

    def describe(self, memo: Memo, topic: str, inspect: Callable[[Any], Description]) -> Description:
        """What `inspect` says of the model, remembered under `topic` and the content of its files.

        Change the number in `topic` when `inspect` changes. The key `quantised` is added: None, or the dtype that a
        quantised model computes in. So is `depth`, for a file that lacks its model's last layers.
        """
        if not self.location:
            return _description(self._object, inspect)
        # Libraries make different tokenizers of the same files. Weights are too slow to read again for every upgrade.
        depends_on = self._contents(memo) if self._has_weights else self.provenance(memo)
        key = bytes.fromhex(digest_of([topic, depends_on]))

        def load_and_inspect() -> bytes:
            return json.dumps(_description(self._take(None, expand=False), inspect)).encode()

        return dict(json.loads(memo.recall(key, load_and_inspect)))

    def provenance(self, memo: Memo) -> str:
        """For a named model, a digest of all that goes into loading and running it: its files and the libraries."""
        return digest_of([self._contents(memo), _library_versions()])

    def is_surely(self, other: "Model") -> bool:
        """For two of one identity: whether nothing outside that, such as a hook, can set them apart."""
        if self.location and other.location:
            return True
        return self._object is not None and self._object is other._object

    def _contents(self, memo: Memo) -> list[object]:
        if not self._digests:
            digests = {}
            for file in self._files:
                with suppress(FileNotFoundError):
                    digest = memo.recall(stamp_now(os.path.abspath(file)), partial(_file_digest, file))
                    digests[Path(os.path.relpath(file, self.folder)).as_posix()] = digest.hex()
            if self._part:
                digests[self._part.class_name] = _part_digest(self._part, memo).hex()
            self._digests = digests
        contents = [self._kind, self._digests]
        if self._part and self._part.unprojected:
            contents.append("unprojected")
        if self._part and self._part.sees:
            contents.append("sees")
        if self._variant:  # a small model's variants are all among its files, which then do not tell them apart
            contents.append(self._variant)
        return contents

    def _file_states(self) -> list[tuple[int, int, int]]:
        """Of the files that surely matter. A log beside them may grow."""
        adapters = sorted(self.folder.glob("adapter_*"))
        settings = [self.folder / name for name in SETTINGS_FILES]
        stats = [file_state(file) for file in self._weights + adapters + settings if file.exists()]
        return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def refuse_bare_file(given: Any) -> None:
    if file := file_named(given):
        raise InputError(
            f"{file} is a single file, which holds weights but not the settings that they need. Name its family: "
            "--family with --vae and --text, or encoders.from_files(family, vae=, text=[...]). Or give its folder."
        )


def unwrapped(model: Any) -> Any:
    """What torch.compile and the data-parallel wrappers hold."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrapped(model.module)
    if isinstance(model, torch.nn.Module) and "_orig_mod" in dict(model.named_children()):
        return unwrapped(model._orig_mod)
    return model


def _description(model: Any, inspect: Callable[[Any], Description]) -> Description:
    quantised = None
    if isinstance(model, torch.nn.Module) and is_quantised(model):
        quantised = str(activation_dtype(model)).removeprefix("torch.")
    description = inspect(model) | {"quantised": quantised}
    if isinstance(model, torch.nn.Module) and hasattr(model, DEPTH):
        description["depth"] = getattr(model, DEPTH)
    return description


@cache
def _library_versions() -> dict[str, str]:
    versions = {}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def _file_digest(path: Path) -> bytes:
    hasher = xxhash.xxh3_128()
    with open(path, "rb") as file, megabytes(f"hashing {path.name}", path.stat().st_size) as advance:
        while chunk := file.read(1 << 22):
            hasher.update(chunk)
            advance(len(chunk))
    return hasher.digest()


def _part_digest(part: FilePart, memo: Memo) -> bytes:
    stamp = settled_stamp(os.path.abspath(part.file))
    key = bytes.fromhex(digest_of(["file's part 1", stamp.hex(), part.layout, part.prefix])) if stamp else None
    return memo.recall(key, part.digest)


@contextmanager
def quiet(library: str) -> Iterator[Any]:
    """diffusers or transformers, without its progress bars and its reports of unused weights."""
    module = import_extra(library, "models")
    logs = module.utils.logging
    level = logs.get_verbosity()
    had_bars = logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield module
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def load_pretrained(model_class: Any, folder: Path, variant: str | None, **options: Any) -> Any:
    """Weights that the files lack would be random. A pooler without weights is dropped, and any other is an error."""
    model, report = model_class.from_pretrained(str(folder), variant=variant, output_loading_info=True, **options)
    absent = set(report["missing_keys"])
    missing = sorted(name for name in absent if not name.startswith("pooler."))
    if missing:
        raise InputError(f"{folder}: the files lack weights that {type(model).__name__} needs: {listed(missing, 3)}.")
    if absent:
        model.pooler = None
    return model
