"""From a model's name to a local folder, downloading only what is needed."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prebake.errors import InputError, NotFoundError, PrebakeError, gist, import_extra

SETTINGS_FILES = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "model_index.json",
    "tekken.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)
_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model")
# Each variant and its files' endings, in order of preference. The libraries read .bin files with weights_only.
_WEIGHTS = (
    (None, (".safetensors", "-*.safetensors", ".safetensors.index.json")),
    (None, (".bin", "-*.bin", ".bin.index.json")),
    ("fp16", (".fp16.safetensors", ".fp16-*.safetensors", ".safetensors.index.fp16.json")),
)
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_LARGEST_SETTINGS = 128 << 20  # bytes; the largest vocabularies have about 35 MB
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Location:
    """A hub name or a folder, and optionally a folder inside it."""

    name: str | os.PathLike[str]
    subfolder: str = ""
    revision: str | None = None  # a branch, tag or commit on the hub
    variant: str | None = None  # of the weights, such as "fp16"

    def inside(self, subfolder: str) -> "Location":
        return replace(self, subfolder=subfolder)

    def __str__(self) -> str:
        return "/".join(piece for piece in (os.fspath(self.name), self.subfolder) if piece)

    @property
    def label(self) -> str:
        """How a cache remembers it: never by a path of this machine."""
        if self._local().is_dir():
            return str(Location(self._local().absolute().name, self.subfolder))
        return str(self)

    @property
    def folder(self) -> Path | None:
        """None for a model on the hub."""
        return self._local() / self.subfolder if self._local().is_dir() else None

    def settings(self) -> Path:
        """The folder, with its configuration and tokenizer files."""
        return self._fetch(SETTINGS_FILES)

    def weights(self) -> tuple[list[Path], str | None]:
        """The weight files, and the variant that they are of."""
        for variant, endings in _WEIGHTS:
            patterns = [stem + ending for stem in _STEMS for ending in endings]
            folder = self._fetch(patterns)
            if files := sorted({file for pattern in patterns for file in folder.glob(pattern)}):
                return files, variant
        raise NotFoundError(f"{self} holds no weights. Give a hub name, or a folder made by save_pretrained.")

    def _local(self) -> Path:
        return Path(self.name).expanduser()

    def _fetch(self, patterns: Sequence[str]) -> Path:
        local = self._local()
        if local.is_dir():
            return local / self.subfolder
        if local.exists():
            raise InputError(
                f"{self.name} is a single file. Give a folder made by save_pretrained, or load the model "
                "with from_single_file and pass the object."
            )
        if not isinstance(self.name, str) or not _HUB_NAME.fullmatch(self.name):
            raise NotFoundError(f"The model folder {self.name} does not exist. Check the path.")
        hub = import_extra("huggingface_hub", "models")
        wanted = [f"{self.subfolder}/{pattern}".lstrip("/") for pattern in patterns]
        try:
            with _hub_bars(self._worth_a_bar(hub, patterns)):
                return Path(hub.snapshot_download(self.name, allow_patterns=wanted)) / self.subfolder
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            raise NotFoundError(
                f"The model {self.name} is not a folder here, and the hub did not give it ({gist(error)}). "
                "Check the name, the connection and, for a gated model, `hf auth login`."
            ) from error

    def _worth_a_bar(self, hub: Any, patterns: Sequence[str]) -> bool:
        """Whether someone is watching weights that are not here yet."""
        if patterns is SETTINGS_FILES or sys.stderr is None or not sys.stderr.isatty():
            return False
        with suppress(OSError):
            folder = Path(hub.snapshot_download(self.name, local_files_only=True)) / self.subfolder
            return not any(any(folder.glob(f"{stem}[.-]*")) for stem in _STEMS)
        return True


@contextmanager
def _hub_bars(wanted: bool) -> Iterator[None]:
    bars = import_extra("huggingface_hub.utils", "models")
    hide = not wanted and not bars.are_progress_bars_disabled()
    if hide:
        bars.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            bars.enable_progress_bars()


def as_location(given: Any) -> Location | None:
    """None for a model that is given as an object."""
    if isinstance(given, Location):
        return given
    return Location(given) if isinstance(given, str | os.PathLike) else None


def in_hub_cache(label: str) -> Path | None:
    """The folder of a model that is downloaded already. A cache's word is no reason to download anything."""
    pieces = label.split("/")
    if len(pieces) not in (2, 3) or ".." in pieces or os.path.exists(label):
        return None
    owner, name, *subfolder = pieces
    with suppress(OSError, ValueError, PrebakeError):
        hub = import_extra("huggingface_hub", "models")
        for config in ("model_index.json", "config.json"):
            file = hub.try_to_load_from_cache(f"{owner}/{name}", "/".join([*subfolder, config]))
            if isinstance(file, str):
                return Path(file).parent
    return None


def files_read(folder: Path, weights: Sequence[Path]) -> list[Path]:
    """All that a library may read as it loads this folder. No list of names stays whole, so every small file counts."""
    found = set(weights)
    for file in (*folder.iterdir(), *folder.glob("additional_chat_templates/*")):
        with suppress(OSError):  # a file that has gone, or is not ours to read, is not loaded either
            if file.is_file() and file.stat().st_size <= _LARGEST_SETTINGS and os.access(file, os.R_OK):
                found.add(file)
    if weights:
        found.update(_further_weights(folder, weights))
    return sorted(found)


def _further_weights(folder: Path, weights: Sequence[Path]) -> list[Path]:
    """Adapters, and the files that the config or an index of weights points to."""
    names = [*_ADAPTERS, read_json(folder / "config.json").get("transformers_weights", "")]
    files = [folder / str(name) for name in names]
    indexes = [file for file in (*files, *weights) if ".index." in file.name]
    for index in indexes:
        files += [folder / str(name) for name in set(read_json(index).get("weight_map", {}).values())]
    return [file for file in files if file.is_file()]


def read_json(path: Path) -> dict[str, Any]:
    """A model's configuration file, or {} if it has none."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path}: cannot be read ({gist(error)}). Download or save the model again.") from error
