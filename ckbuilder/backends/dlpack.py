"""Reads DLPack capsules. The structs and constants are those of `dlpack.h`, version 1.1.

NumPy's and CuPy's `from_dlpack` will not do: they lack bf16 or fp8, and CuPy's ignores the read-only flag.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any, NamedTuple

CPU, CUDA, ROCM, CUDA_MANAGED = 1, 2, 10, 13
"""Device types."""
NO_SYNCHRONISATION = -1
"""The `stream` that asks a producer to order nothing."""

_VERSION = (1, 1)
_READ_ONLY, _IS_COPIED = 1, 2
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_FP8_TYPES = {10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz"}

# Prototypes of our own, because the attributes of `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("dl_tensor", _DLTensor),
    )


class Export(NamedTuple):
    """What a producer exported."""

    capsule: object
    """It is never marked as consumed, so it owns the memory and calls the producer's deleter when it is dropped."""
    address: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...] | None
    """None means row-major and contiguous."""
    type_name: str
    item_bytes: int
    writable: bool | None
    """None for an unversioned capsule, which has no flags."""


def export(array: Any, stream: int | None) -> Export:
    """Exports an array. Its producer makes `stream`, in DLPack's numbering, wait until the values are ready."""
    keywords = {} if stream is None else {"stream": stream}
    try:
        capsule = array.__dlpack__(**keywords, max_version=_VERSION)
    except TypeError:  # The producer predates DLPack 1.0.
        capsule = array.__dlpack__(**keywords)

    name, writable = _capsule_name(capsule), None
    if name == b"dltensor":
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, name))
    elif name == b"dltensor_versioned":
        managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, name))
        if managed.major != _VERSION[0]:
            raise BufferError(f"expected DLPack {_VERSION[0]}; got version {managed.major}.{managed.minor}")
        tensor = managed.dl_tensor
        writable = not managed.flags & (_READ_ONLY | _IS_COPIED)  # What is written to a copy would be lost.
    else:
        raise BufferError(f"expected an unused DLPack capsule; got one named {name!r}")

    if tensor.lanes != 1 or tensor.bits % 8:
        raise BufferError(f"expected scalar elements of whole bytes; got {tensor.lanes} x {tensor.bits} bits")
    item_bytes = tensor.bits // 8
    shape = tuple(tensor.shape[: tensor.ndim])
    byte_strides = tuple(stride * item_bytes for stride in tensor.strides[: tensor.ndim]) if tensor.strides else None
    address = tensor.data + tensor.byte_offset
    return Export(capsule, address, shape, byte_strides, _type_name(tensor.code, tensor.bits), item_bytes, writable)


def _type_name(code: int, bits: int) -> str:
    if code in _SIZED_TYPES:
        return f"{_SIZED_TYPES[code]}{bits}"
    return _FP8_TYPES.get(code, f"DLPack's type code {code}")
