"""Which library an array or stream belongs to. None is imported until one of its objects turns up."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from ckbuilder.backends.library import Library
from ckbuilder.backends.numpy_arrays import CuPy, NumPy
from ckbuilder.backends.torch_arrays import PyTorch
from ckbuilder.errors import ArgumentError

LIBRARIES: dict[type, Library] = {}
"""The library of each array type seen so far."""

_KINDS: dict[str, tuple[str, Callable[[], Library]]] = {
    "numpy": ("ndarray", NumPy),
    "torch": ("Tensor", PyTorch),
    "cupy": ("ndarray", CuPy),
}
_DLPACK_CPU = 1
_libraries: dict[str, Library] = {}


def _recognise(array: object) -> Library | None:
    for module, (type_name, make) in _KINDS.items():
        if isinstance(array, getattr(sys.modules.get(module), type_name, ())):
            library = LIBRARIES[type(array)] = _libraries.setdefault(module, make())
            return library
    return None


def library_of(array: object, name: str) -> Library:
    """The library of the argument `name`. Other libraries' arrays must go through `adopt` first."""
    library = LIBRARIES.get(type(array)) or _recognise(array)
    if library is None:
        raise ArgumentError(f"{name}: expected a NumPy, PyTorch or CuPy array; got {type(array).__name__}")
    return library


@cache
def _gpu_module() -> Any:
    return import_module("cupy" if find_spec("cupy") else "torch")


def adopt(array: Any, name: str = "array") -> Any:
    """A view, with no copy, of another library's array: NumPy's on the CPU, else CuPy's or PyTorch's.

    An array of those three comes back as it is, and so does anything that is no array.
    """
    if type(array) in LIBRARIES or _recognise(array):
        return array
    try:
        if hasattr(array, "__dlpack__"):
            return (np if array.__dlpack_device__()[0] == _DLPACK_CPU else _gpu_module()).from_dlpack(array)
        if hasattr(array, "__cuda_array_interface__"):
            module = _gpu_module()
            return module.asarray(array) if module.__name__ == "cupy" else module.as_tensor(array)
    except Exception as error:  # Each exporter has errors of its own.
        raise ArgumentError(f"{name}: could not view this {type(array).__name__} without a copy: {error}") from error
    return array


def stream_handle(stream: Any, name: str) -> int:
    """The raw handle of PyTorch's or CuPy's stream, of an object with `__cuda_stream__`, or given as an int."""
    handle = stream
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    if type(handle) is not int or not 0 <= handle < 1 << 64:
        got = "an int out of range" if type(handle) is int else type(stream).__name__
        raise ArgumentError(f"{name}: expected a PyTorch or CuPy stream, or a stream's handle; got {got}")
    return handle
