"""From a model's name to a local folder, downloading only what is needed."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prebake.errors import InputError, NotFoundError, PrebakeError, gist, import_extra

SETTINGS = (
    *("config.json", "preprocessor_config.json", "processor_config.json", "model_index.json", "tekken.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
    *("spiece.model", "tokenizer.model", "sentencepiece.bpe.model"),
)
_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model")
# In order of preference. The libraries read .bin files with weights_only.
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

    def __str__(self) -> str:
        return "/".join(filter(None, (os.fspath(self.name), self.subfolder)))

    @property
    def label(self) -> str:
        """How a cache remembers it: never by a path of this machine."""
        return str(Location(self._local().absolute().name, self.subfolder) if self._local().is_dir() else self)

    @property
    def folder(self) -> Path | None:
        """None for a model on the hub."""
        return self._local() / self.subfolder if self._local().is_dir() else None

    def settings(self) -> Path:
        """The folder, with its configuration and tokenizer files."""
        return self._fetch(SETTINGS)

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
        if patterns is SETTINGS or sys.stderr is None or not sys.stderr.isatty():
            return False
        with suppress(OSError):
            folder = Path(hub.snapshot_download(self.name, local_files_only=True)) / self.subfolder
            return not any(any(folder.glob(f"{stem}[.-]*")) for stem in _STEMS)
        return True


def in_hub_cache(label: str) -> Path | None:
    """The folder of a model that is downloaded already. A cache's word is no reason to download anything."""
    parts = label.split("/")
    with suppress(OSError, ValueError, PrebakeError):
        if len(parts) in (2, 3) and ".." not in parts and not os.path.exists(label):
            hub = import_extra("huggingface_hub", "models")
            for name in ("model_index.json", "config.json"):
                if isinstance(
                    file := hub.try_to_load_from_cache("/".join(parts[:2]), "/".join([*parts[2:], name])), str
                ):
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
        named = [*_ADAPTERS, read_json(folder / "config.json").get("transformers_weights", "")]
        for index in [folder / str(name) for name in named] + list(weights):
            if ".index." in index.name:
                named += set(read_json(index).get("weight_map", {}).values())
        found.update(file for name in named if (file := folder / str(name)).is_file())
    return sorted(found)


def read_json(path: Path) -> dict[str, Any]:
    """A model's configuration file, or {} if it has none."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path}: cannot be read ({gist(error)}). Download or save the model again.") from error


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
