"""Finds the library that an array belongs to. No library is imported until one of its arrays turns up."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from ckbuilder.backends.library import Library
from ckbuilder.backends.numpy_arrays import CuPy, NumPy
from ckbuilder.backends.torch_arrays import PyTorch
from ckbuilder.errors import ArgumentError

LIBRARIES: dict[type, Library] = {}
"""The library of each array type seen so far."""

_ARRAY_TYPES: dict[str, tuple[str, Callable[[], Library]]] = {
    "numpy": ("ndarray", NumPy),
    "torch": ("Tensor", PyTorch),
    "cupy": ("ndarray", CuPy),
}


class ForeignArrayFound(Exception):
    """An argument must go through an `Importer` first. As an exception, this costs other calls nothing."""


@cache
def _library(module: str) -> Library:
    return _ARRAY_TYPES[module][1]()


def _recognise(array: object) -> Library | None:
    if type(array) not in LIBRARIES:
        for module, (type_name, _) in _ARRAY_TYPES.items():
            if isinstance(array, getattr(sys.modules.get(module), type_name, ())):
                LIBRARIES.setdefault(type(array), _library(module))
    return LIBRARIES.get(type(array))


def is_foreign(value: object) -> bool:
    """Whether this is an array of some other library, which offers DLPack or the CUDA array interface."""
    if _recognise(value):
        return False
    # The type is asked first, because evaluating the interface's property may be slow, or raise.
    interface = "__cuda_array_interface__"
    return hasattr(value, "__dlpack__") or hasattr(type(value), interface) or hasattr(value, interface)


def library_of(array: object, name: str) -> Library:
    """The library of the argument `name`. Raises `ForeignArrayFound` for a foreign array that is not yet imported."""
    library = LIBRARIES.get(type(array)) or _recognise(array)
    if library is None:
        if is_foreign(array):
            raise ForeignArrayFound(name)
        raise ArgumentError(f"{name}: expected a NumPy, PyTorch or CuPy array; got {type(array).__name__}")
    return library


@cache
def default_library(on_host: bool) -> Library:
    """The library that allocates results, and gives the current stream, when the first operand is foreign."""
    if on_host:
        return _library("numpy")
    if find_spec("cupy"):
        return _library("cupy")
    if not find_spec("torch") or not import_module("torch").cuda.is_available():
        raise ImportError("other libraries' GPU arrays need CuPy, or PyTorch built for that GPU")
    import_module("torch").cuda.init()
    return _library("torch")
