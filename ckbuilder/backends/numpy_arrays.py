"""NumPy's arrays, and CuPy's, which describe themselves in the same way."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np

from ckbuilder.backends import cuda, hip
from ckbuilder.backends.device import Device
from ckbuilder.backends.host import CPU
from ckbuilder.backends.library import Library, Memory
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError


def check_dtype(dtype: np.dtype[Any], name: str) -> None:
    if dtype.hasobject:
        raise ArgumentError(f"{name}: expected an array of numbers; got one of Python objects")
    if not dtype.isnative:
        raise ArgumentError(f"{name}: expected this machine's byte order; got byte-swapped {dtype.name}. Use astype")


def _memory(array: Any, name: str, device: Device, writable: bool) -> Memory:
    dtype = array.dtype
    check_dtype(dtype, name)
    return Memory(array.shape, array.strides, dtype.name, dtype.itemsize, device, writable)


class NumPy(Library):
    name = "NumPy"

    def address(self, array: Any) -> int:
        address: int = array.ctypes.data
        return address

    def inspect(self, array: Any) -> tuple[int, Hashable]:
        address = array.ctypes.data
        description = array.dtype, array.flags.writeable, address & 15, array.__class__
        return address, (array.shape, array.strides, array.itemsize or 1, description)

    def memory(self, array: Any, name: str) -> Memory:
        if hasattr(array, "mask"):
            raise ArgumentError(f"{name}: expected a plain array; got a masked one. Pass its .filled(0)")
        return _memory(array, name, CPU, array.flags.writeable)

    def _allocator(self, shape: tuple[int, ...], element: Element, device: Device) -> Callable[[], Any]:
        return partial(np.empty, shape, element.numpy)


class CuPy(Library):
    """Only allocation and views are used: CuPy's own kernels would need a whole toolkit."""

    name = "CuPy"

    def __init__(self) -> None:
        self._cupy = import_module("cupy")
        self.backend = "hip" if self._cupy.cuda.runtime.is_hip else "cuda"
        self._device = hip.device if self.backend == "hip" else cuda.device

    def address(self, array: Any) -> int:
        address: int = array.data.ptr
        return address

    def inspect(self, array: Any) -> tuple[int, Hashable]:
        data = array.data
        address = data.ptr
        return address, (array.shape, array.strides, array.itemsize, (array.dtype, data.device_id, address & 15))

    def memory(self, array: Any, name: str) -> Memory:
        return _memory(array, name, self._device(array.data.device_id), True)

    def _allocator(self, shape: tuple[int, ...], element: Element, device: Device) -> Callable[[], Any]:
        cupy, index, dtype = self._cupy, device.index, element.numpy
        is_fp8 = element.is_float8  # CuPy can view these, but not allocate them.
        stored = partial(cupy.ndarray, shape, np.uint8 if is_fp8 else dtype)
        current_index = cupy.cuda.runtime.getDevice

        def empty() -> Any:
            if current_index() == index:
                array = stored()
            else:
                with cupy.cuda.Device(index):
                    array = stored()
            return array.view(dtype) if is_fp8 else array

        return empty

    def current_stream(self, device: Device) -> Callable[[], int]:
        get, index = self._cupy.cuda.get_current_stream, device.index
        return lambda: get(index).ptr

    @contextmanager
    def on_stream(self, stream: int, device: Device) -> Iterator[None]:
        with self._cupy.cuda.Device(device.index), self._wrap_stream(stream, device):
            yield

    def _wrap_stream(self, stream: int, device: Device) -> Any:
        streams = self._cupy.cuda.Stream
        if not stream:
            return streams.null
        if hasattr(streams, "from_external"):  # CuPy 14 added it, and deprecated ExternalStream.
            return streams.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
        return self._cupy.cuda.ExternalStream(stream, device.index)
