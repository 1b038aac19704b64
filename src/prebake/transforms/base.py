"""What the built-in transforms share: finding their columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from prebake.errors import InputError, listed
from prebake.store.schema import role_by_name
from prebake.transforms.random import Random

Batch: TypeAlias = dict[str, Any]
BatchFunction: TypeAlias = Callable[[Batch, Random], Batch]
Roles: TypeAlias = Mapping[str, str]
Names: TypeAlias = str | Sequence[str] | None

NO_POSTERIOR = "none"  # the role of the std that a deterministic autoencoder does not have


class Transform(ABC):
    """A loader binds one to its columns' roles, so that a misfit fails before the first batch."""

    @abstractmethod
    def _bind(self, roles: Roles) -> BatchFunction: ...

    def __call__(self, batch: Batch, random: Random) -> Batch:
        return self._bind({name: role_by_name(name) for name in batch})(batch, random)

    def _columns(self, named: Names, roles: Roles, role: str) -> list[str]:
        """The named columns, which an earlier transform may have made, or else all that have `role`."""
        if named is not None:
            return [named] if isinstance(named, str) else list(named)
        if found := [name for name in roles if roles[name] == role]:
            return found
        raise InputError(f"{type(self).__name__} found no {role} among {listed(list(roles), 20)}. Name its columns=.")

    def _take(self, batch: Batch, name: str) -> Any:
        if name not in batch:
            raise InputError(f"{type(self).__name__} needs {name}, but the batch has {listed(list(batch), 20)}.")
        return batch[name]
