"""One model in a file of weights, with the config that says what to make of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from prebake.encoders.files.autoencoders import autoencoders_in
from prebake.encoders.files.building import build_network, build_vae
from prebake.encoders.files.held import Held
from prebake.encoders.files.networks import networks_in
from prebake.encoders.files.opening import open_weights
from prebake.encoders.files.stored import WeightsFile
from prebake.encoders.models.finding import Location, read_json
from prebake.encoders.models.progress import megabytes
from prebake.errors import InputError
from prebake.store.format.documents import digest_of

_CHUNK = 1 << 22  # bytes


@dataclass(frozen=True, kw_only=True)
class FilePart(Location):
    """`name` is the file's path. Nothing in it is read but this model's tensors."""

    config: Location
    class_name: str
    library: str  # "diffusers" or "transformers"
    layout: str
    prefix: str
    unprojected: bool = False  # a CLIP that gets the identity for its projection
    sees: bool = False  # a language model whose vision tower is needed

    @property
    def file(self) -> Path:
        return Path(self.name)

    @property
    def label(self) -> str:
        return self.file.name

    @property
    def folder(self) -> Path | None:
        """That of its config, which lets a report make sense of the file when it is named again."""
        return self.settings()

    def settings(self) -> Path:
        return self.config.settings()

    def weights(self) -> tuple[list[Path], str | None]:
        return [self.file], None

    def digest(self) -> bytes:
        """Of its tensors as they are stored, and of what the header says about reading them."""
        file, held = self._open()
        notes = {key: value for key, value in file.metadata.items() if _decides_values(key)}
        outline = [[name, file.tensors[name].shape, str(file.tensors[name].dtype)] for name in held.names]
        hasher = xxhash.xxh3_128(digest_of([outline, notes]).encode())
        with megabytes(f"hashing {self.label}", sum(file.tensors[name].size for name in held.names)) as advance:
            for name in held.names:
                for chunk in torch.split(file.raw(name), _CHUNK):
                    hasher.update(chunk.numpy().data)
                    advance(len(chunk))
        return hasher.digest()

    def load(self, library: Any, dtype: torch.dtype | None, expand: bool) -> Any:
        """`library` is the module. See `build_network` for the rest."""
        if not hasattr(library, self.class_name):
            raise InputError(
                f"{self.config}: {self.class_name} is not part of {self.library}, and remote code is never run. "
                f"Upgrade {self.library}, if the model is new."
            )
        model_class = getattr(library, self.class_name)
        file, held = self._open()
        if self.library == "diffusers":
            return build_vae(file, held, model_class, read_json(self.settings() / "config.json"))
        return build_network(
            file,
            held,
            model_class,
            self.settings(),
            dtype=dtype,
            expand=expand,
            unprojected=self.unprojected,
            sees=self.sees,
        )

    def _open(self) -> tuple[WeightsFile, Held]:
        file = open_weights(self.file)
        for held in models_in(file):
            if (held.layout, held.prefix) == (self.layout, self.prefix):
                return file, held
        raise InputError(f"{self.file} has changed, and no longer holds this {self.class_name}. Run the build again.")


def models_in(file: WeightsFile) -> Iterator[Held]:
    yield from autoencoders_in(file)
    yield from networks_in(file)


def _decides_values(key: str) -> bool:
    return key in ("general.architecture", "_quantization_metadata") or ".attention.head_count" in key
