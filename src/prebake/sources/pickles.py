"""Reading pickles of plain values and integer arrays, without letting them call anything."""

import io
import pickle
from typing import Any

import numpy as np

from prebake.store.tensor import Array


def _text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


class _DType:
    """These stand in for numpy's classes, whose own `__setstate__` trusts what it is given."""

    def __init__(self, code: Any, *_: Any) -> None:
        if _text(code) not in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8"):
            raise pickle.UnpicklingError(f"it holds an array of {code!r}, not of integers")
        self.dtype = np.dtype(_text(code))

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(">" if _text(state[1]) == ">" else "<")


class _Array:
    def __init__(self, *_: Any) -> None:
        self.values: Array = np.zeros(0)

    def __setstate__(self, state: Any) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.values = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: Any, dtype: _DType, shape: Any, order: Any = "C") -> Array:
    return np.frombuffer(bytes(memoryview(data)), dtype.dtype).reshape(shape, order=order)


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _DType,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: int(_from_buffer(data, dtype, ())),
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, _: str.encode(text, "latin-1"),  # how Python 3 writes bytes for Python 2
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _ALLOWED.get((module.replace("._core", ".core"), name))
        if found is None:
            raise pickle.UnpicklingError(f"it would call {module}.{name}, which is not allowed")
        return found


def load_dict(content: bytes) -> dict[str, Any]:
    """Raises ValueError."""
    try:
        loaded = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {_text(key): value.values if isinstance(value, _Array) else value for key, value in loaded.items()}
    except Exception as error:  # a damaged pickle raises errors of every kind
        raise ValueError(str(error) or "it is not a pickle") from error
