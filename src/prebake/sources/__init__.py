"""Where items come from: one layout a file."""

from prebake.sources.folder import Folder
from prebake.sources.tensors import Tensors

__all__ = ["Folder", "Tensors"]
