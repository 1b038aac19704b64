"""From a model's name to a local folder, downloading only what is needed."""

import json
import logging
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from prebake.encoders.models.hub import Repository
from prebake.encoders.models.pinning import Reading, before_large_download
from prebake.encoders.models.requirements import check_libraries
from prebake.encoders.models.variants import PREFERRED, heads, is_index, is_shard, variants_among
from prebake.errors import InputError, NotFoundError, PrebakeError, gist, import_extra, listed, printable

SETTINGS_FILES = (
    "config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "model_index.json",
    "modular_model_index.json",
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
# transformers downloads only those files of a repository that it is asked for, so offline the others may be absent.
_ALWAYS_NEEDED = ("config.json", "preprocessor_config.json", "model_index.json")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_LARGEST_SETTINGS = 128 << 20  # bytes; the largest vocabularies have about 35 MB
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_REVISION = re.compile(r"(?!.*\.\.)[^\s/\\:][^\s\\:]*")  # it also names a file in the hub's cache
_log = logging.getLogger("prebake")


@dataclass(frozen=True)
class Location:
    """A hub name or a folder, and optionally a folder inside it."""

    name: str | os.PathLike[str]
    subfolder: str = ""
    revision: str | None = None  # a branch, tag or commit on the hub
    variant: str | None = None  # of the weights, such as "fp16"
    _reading: Reading = field(default_factory=Reading, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.revision is not None and not (isinstance(self.revision, str) and _REVISION.fullmatch(self.revision)):
            raise InputError(f"revision must be the name of a branch, a tag or a commit, not {self.revision!r}.")
        if self.variant is not None and not (isinstance(self.variant, str) and self.variant):
            raise InputError(f'variant must be a name such as "fp16", not {self.variant!r}.')

    def inside(self, subfolder: str) -> "Location":
        return replace(self, subfolder=subfolder)

    def __str__(self) -> str:
        return "/".join(piece for piece in (os.fspath(self.name), self.subfolder) if piece)

    @property
    def label(self) -> str:
        """How a cache remembers it: never by a path of this machine."""
        if self._local().is_dir():
            return str(Location(self._local().absolute().name, self.subfolder))
        return f"{self}@{self.revision}" if self.revision else str(self)

    @property
    def folder(self) -> Path | None:
        """None for a model on the hub."""
        return self._local() / self.subfolder if self._local().is_dir() else None

    def settings(self) -> Path:
        """The folder, with its configuration and tokenizer files."""
        repository = self._repository()
        if repository is None:
            return self._local() / self.subfolder
        names = [name for name in SETTINGS_FILES if self._path(name) in repository.files]
        if repository.offline and not self.subfolder:
            names = [name for name in names if name in _ALWAYS_NEEDED]
        files = [self._path(name) for name in names]
        repository.download(files)
        self._reading.note(repository, files)
        return repository.folder / self.subfolder

    def weights(self) -> tuple[list[Path], str | None]:
        """The weight files, and the variant that they are of.

        With a connection the choice depends on the commit alone, so that every machine comes to the same key.
        """
        folder, repository = self.settings(), self._repository()
        config = read_json(folder / "config.json")
        names = repository.names_in(self.subfolder) if repository else [file.name for file in folder.glob("*")]
        found = heads(names, of_transformers="model_type" in config)
        if not found:
            if any(map(is_shard, names)):
                raise NotFoundError(f"{self} has shards of weights but not their index. Download or save it again.")
            raise NotFoundError(f"{self} holds no weights. Give a hub name, or a folder made by save_pretrained.")
        choices = self._choices(found, repository)
        if repository and not repository.offline:
            self._download(repository, config, found, choices[0])
            choices = choices[:1]
        for variant in choices:
            if not _lacking(folder, found[variant]):
                if variant != choices[0]:
                    _log.warning(
                        "%s: using the %s weights, since the others are not all here. Keep to them with --variant %s",
                        *(printable(str(self)), variant, variant),
                    )
                return [folder / name for name in _copy(folder, found[variant])], variant
        lacking = listed(_lacking(folder, found[choices[0]]), 3)
        if repository and repository.offline:
            raise NotFoundError(f"{self} lacks {lacking}, and {repository.offline}. Build once with a connection.")
        raise NotFoundError(f"{self} lacks {lacking} (half a download?). Download or save the model again.")

    def _choices(self, found: Collection[str | None], repository: Repository | None) -> list[str | None]:
        """Of the variants in this folder, those that will do, best first."""
        if self.variant is not None:
            if self.variant in found:
                return [self.variant]
            if self.variant not in (variants := self._variants(repository)):
                remedy = f"It has {listed(variants)}" if variants else "It has only plain ones, so leave variant out"
                raise InputError(f"{self.name} has no weights of the variant {self.variant!r}. {remedy}.")
            choices: list[str | None] = [None] if None in found else []  # as diffusers has it
        else:
            choices = list(found) if len(found) == 1 else [variant for variant in PREFERRED if variant in found]
        if not choices:
            raise InputError(
                f"{self} has weights only of the variants {listed(sorted(filter(None, found)))}. "
                "Choose one with variant= (--variant)."
            )
        return choices

    def _download(
        self, repository: Repository, config: dict[str, Any], found: dict[str | None, str], variant: str | None
    ) -> None:
        folder, head = repository.folder / self.subfolder, found[variant]
        if is_index(head):
            repository.download([self._path(head)])
        files = [self._path(name) for name in _copy(folder, head)]
        if unlisted := [file for file in files if file not in repository.files]:
            raise NotFoundError(f"{self.name} lacks {listed(unlisted, 3)} on the hub. Try another variant or revision.")
        if repository.absent(files):
            check_libraries(repository, self.subfolder, config)
            before_large_download()
            here = [other for other in found if other and not _lacking(folder, found[other])]
            if here and self.variant is None:
                _log.warning(
                    "%s: fetching its usual weights. --variant %s would use those that are here", self, here[0]
                )
            repository.download(files, large=True)

    def _local(self) -> Path:
        return Path(self.name).expanduser()

    def _variants(self, repository: Repository | None) -> list[str]:
        """That any component has."""
        if repository:
            return variants_among(file.rpartition("/")[2] for file in repository.files)
        return variants_among(file.name for pattern in ("*", "*/*") for file in self._local().glob(pattern))

    def _path(self, name: str) -> str:
        return f"{self.subfolder}/{name}" if self.subfolder else name

    def _repository(self) -> Repository | None:
        """None for a folder."""
        local = self._local()
        if local.is_dir():
            if self.revision is not None:
                raise InputError(f"{self.name} is a folder, and revision is for models on the hub. Leave it out.")
            return None
        if local.exists():
            raise InputError(
                f"{self.name} is a single file. Give a folder made by save_pretrained, or load the model "
                "with from_single_file and pass the object."
            )
        if not isinstance(self.name, str) or not _HUB_NAME.fullmatch(self.name):
            raise NotFoundError(f"The model folder {self.name} does not exist. Check the path.")
        return self._reading.current(self.name, self.revision or "main")


def _copy(folder: Path, head: str) -> list[str]:
    """The names of one copy of the weights: a file, or an index and its shards."""
    shards = read_json(folder / head).get("weight_map", {}).values() if is_index(head) else ()
    return sorted({head, *map(str, shards)})


def _lacking(folder: Path, head: str) -> list[str]:
    return [name for name in _copy(folder, head) if not (folder / name).is_file()]


def as_location(given: Any) -> Location | None:
    """None for a model that is given as an object."""
    if isinstance(given, Location):
        return given
    return Location(given) if isinstance(given, str | os.PathLike) else None


def in_hub_cache(label: str) -> Path | None:
    """The folder of a model that is downloaded already. A cache's word is no reason to download anything."""
    place, _, revision = label.partition("@")
    pieces, revision = place.split("/"), revision or "main"
    if len(pieces) not in (2, 3) or ".." in pieces or not _REVISION.fullmatch(revision) or os.path.exists(label):
        return None
    owner, name, *subfolder = pieces
    with suppress(OSError, ValueError, PrebakeError):
        hub = import_extra("huggingface_hub", "models")
        for config in ("model_index.json", "modular_model_index.json", "config.json"):
            file = hub.try_to_load_from_cache(f"{owner}/{name}", "/".join([*subfolder, config]), revision=revision)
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
