"""Which of a pipeline's components a file holds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from prebake.encoders.models.finding import Location


class Place(NamedTuple):
    """A component of a pipeline, which lacks only its weights."""

    config: Location  # the folder of its config.json
    class_name: str  # in diffusers for a VAE, and otherwise in transformers


class Checkpoint(NamedTuple):
    """What the names and shapes of a denoiser's weights say of a file."""

    family: str
    repository: str | None  # of its configs, where that is not the family's usual one


def as_file(given: Any) -> Path | None:
    """None unless `given` names a file of weights."""
    return Path(given) if isinstance(given, str | Path) and Path(given).is_file() else None


def recognise(file: Path) -> Checkpoint | None:
    """None if it holds no denoiser that is known."""
    raise NotImplementedError


def parts_of_checkpoint(file: Path, places: Mapping[str, Place]) -> dict[str, Location]:
    """The components that it holds, by their places' names. It may hold any of them, or none."""
    raise NotImplementedError


def parts_of_files(files: Sequence[Path], places: Mapping[str, Place]) -> dict[str, Location]:
    """Each file in the place that it fits. One that fits none is refused."""
    raise NotImplementedError
