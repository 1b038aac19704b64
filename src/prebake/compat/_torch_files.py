"""Files written by `torch.save`, read without running anything in them."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch

from prebake.errors import gist
from prebake.media.limits import Unusable
from prebake.sources.inputs import failure


def is_mappable(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"PK\3\4"


def load_weights(path: Path) -> Any:
    """Its tensors are mapped, unless the file is from before torch 1.6. Raises Unusable."""
    try:
        mappable = is_mappable(path)
    except OSError as error:
        raise Unusable(failure(error)) from error
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, "cpu", weights_only=True, mmap=mappable)
    except pickle.UnpicklingError as error:
        raise Unusable("it is damaged, or holds more than tensors and plain values, which is never loaded") from error
    except Exception as error:  # torch raises errors of every kind
        cause = gist(error).partition(". ")[0] if path.stat().st_size else "it is empty"
        raise Unusable(f"it is not a whole torch file ({cause})") from error
