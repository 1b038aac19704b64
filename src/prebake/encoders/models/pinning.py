"""How a build uses the hub: one commit of each repository, and every cheap check before the first large download."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from prebake.encoders.models.hub import Repository, resolve
from prebake.errors import InputError

Pins: TypeAlias = dict[tuple[str, str], Repository]  # by name and revision
T = TypeVar("T")

_PIPELINE_CONFIGS = ("model_index.json", "modular_model_index.json", "config.json")


@dataclass
class _Build:
    pins: Pins
    postpones: bool = True


class _Postponed(Exception):
    """A step needs a large download, and later steps have not had their checks."""


_build: ContextVar[_Build | None] = ContextVar("build", default=None)


def run_pinned(steps: Sequence[Callable[[], T]], pins: Pins) -> list[T]:
    """The steps' results. They read repositories at the commits in `pins`, which gains those that it lacks.

    A step that comes to a large download is stopped there, and run again after all the others have had their turn.
    """
    build = _Build(pins)
    token = _build.set(build)
    try:
        results = {}
        for number, step in enumerate(steps):
            with suppress(_Postponed):
                results[number] = step()
        build.postpones = False
        return [results[number] if number in results else step() for number, step in enumerate(steps)]
    finally:
        _build.reset(token)


def before_large_download() -> None:
    if (build := _build.get()) and build.postpones:
        raise _Postponed


@dataclass
class Reading:
    """What a location and those inside it have read of their repository.

    `from_pipeline` reads configs before any build. The first build takes over that commit, and each later one looks
    the revision up again.
    """

    repository: Repository | None = None
    built: bool = False
    configs: dict[str, bytes] = field(default_factory=dict)  # that were read before the first build

    def current(self, name: str, revision: str) -> Repository:
        known = self.repository
        if known and (known.name, known.revision) != (name, revision):  # a location made with `replace`
            known, self.configs = None, {}
        if (build := _build.get()) is None:
            self.repository = known or resolve(name, revision)
            return self.repository
        if (name, revision) not in build.pins:
            build.pins[name, revision] = known if known and not self.built else resolve(name, revision)
        pinned = build.pins[name, revision]
        self.built = True
        if known and known.commit != pinned.commit:
            self._check_configs(pinned)
        self.repository = pinned
        return pinned

    def note(self, repository: Repository, files: Sequence[str]) -> None:
        if not self.built:
            configs = [file for file in files if file.rpartition("/")[2] in _PIPELINE_CONFIGS]
            self.configs |= {file: (repository.folder / file).read_bytes() for file in configs}

    def _check_configs(self, repository: Repository) -> None:
        """The encoders hold what those said, which must not be mixed with another commit's weights."""
        repository.download([file for file in self.configs if file in repository.files])
        for file, content in self.configs.items():
            if file not in repository.files or (repository.folder / file).read_bytes() != content:
                raise InputError(
                    f"{repository.name}: {file} has changed on the hub since these encoders were made. "
                    "Make them again, or name a commit with revision=."
                )
