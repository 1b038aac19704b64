"""Where items come from: one layout a file."""

from prebake.sources.cifar import Cifar
from prebake.sources.folder import Folder
from prebake.sources.tensors import Tensors

__all__ = ["Cifar", "Folder", "Tensors"]
