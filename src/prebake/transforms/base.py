"""What the built-in transforms share: finding their columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from prebake.errors import InputError, listed
from prebake.store.format.schema import RESERVED, reference_number, role_by_name
from prebake.transforms.random import Random

Batch: TypeAlias = dict[str, Any]
BatchFunction: TypeAlias = Callable[[Batch, Random], Batch]
Names: TypeAlias = str | Sequence[str] | None

NO_POSTERIOR = "none"  # the role of the std that a deterministic autoencoder does not have


class Roles(dict[str, str]):
    """Each column's role, by its name."""

    def __init__(self, roles: Mapping[str, str], views: Sequence[str]) -> None:
        super().__init__(roles)
        self.views = list(views)  # the columns that have a scene's views after the batch axis


def as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


class Transform(ABC):
    """A loader binds one to its columns' roles, so that a misfit fails before the first batch."""

    @abstractmethod
    def _bind(self, roles: Roles) -> BatchFunction: ...

    def __call__(self, batch: Batch, random: Random) -> Batch:
        # With no cache to ask, a batch's poses tell that it is of scenes, and how many views they have.
        poses = batch.get("world_from_view", batch.get("view_from_world"))
        shapes = {name: getattr(value, "shape", ())[:2] for name, value in batch.items() if name not in RESERVED}
        views = [name for name, shape in shapes.items() if poses is not None and shape == poses.shape[:-2]]
        roles = {name: "pixels" if name == "color" else role_by_name(name) for name in batch}
        return self._bind(Roles(roles, views))(batch, random)

    def _columns(self, named: Names, roles: Roles, role: str) -> list[str]:
        """The named columns, which an earlier transform may have made, or else all that have `role`."""
        if named is not None:
            return as_list(named)
        if found := [name for name in roles if roles[name] == role]:
            return found
        raise InputError(f"{type(self).__name__} found no {role} among {listed(list(roles), 20)}. Name its columns=.")

    def _present(self, names: Sequence[str], batch: Batch, roles: Roles) -> list[str]:
        """Without the references that this batch's rows lack."""
        return [name for name in names if name in batch or name not in roles or reference_number(name) is None]

    def _take(self, batch: Batch, name: str) -> Any:
        if name not in batch:
            raise InputError(f"{type(self).__name__} needs {name}, but the batch has {listed(list(batch), 20)}.")
        return batch[name]
