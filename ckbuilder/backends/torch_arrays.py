"""PyTorch's tensors, on the CPU, CUDA or ROCm."""

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from importlib import import_module
from typing import Any

from ckbuilder.backends import cuda, hip
from ckbuilder.backends.device import Device
from ckbuilder.backends.host import CPU
from ckbuilder.backends.library import Library, Memory
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError, DeviceError


class PyTorch(Library):
    name = "PyTorch"

    def __init__(self) -> None:
        self._torch = import_module("torch")
        self._private = import_module("ckbuilder.backends.torch_private")
        self.backend = "hip" if self._torch.version.hip else "cuda"
        self._gpu = hip.device if self.backend == "hip" else cuda.device

    @cached_property
    def _has_one_gpu(self) -> bool:
        return bool(self._torch.cuda.device_count() == 1)

    def address(self, array: Any) -> int:
        address: int = array.data_ptr()
        return address

    def inspect(self, array: Any) -> tuple[int, Hashable]:
        try:
            address = array.data_ptr()
            # Fake tensors and wrapper subclasses have no storage, and give the address 0.
            alignment = address & 15 if address else None
            return address, (array.shape, array.stride(), 1, (array.dtype, array.device, array.is_neg(), alignment))
        except RuntimeError:
            return 0, None  # `describe` will refuse the tensor, with the reason.

    def check_dense(self, array: Any, name: str) -> None:
        if array.is_nested or array.layout != self._torch.strided:
            kind = "a nested one" if array.is_nested else array.layout
            raise ArgumentError(f"{name}: expected a dense tensor; got {kind}")

    def memory(self, array: Any, name: str) -> Memory:
        self.check_dense(array, name)
        if not (array.is_cpu or array.is_cuda):
            raise ArgumentError(f"{name}: expected a tensor on the CPU or a GPU; got one on {array.device}")
        if array.is_neg():
            raise ArgumentError(f"{name}: expected stored values; got a lazily negated view. Pass its .resolve_neg()")
        address, key = self.inspect(array)
        if key is None or (array.numel() and not address):
            raise ArgumentError(f"{name}: expected a tensor in memory; got a {type(array).__name__} with no storage")
        size, device = array.element_size(), CPU if array.is_cpu else self._gpu(array.device.index)
        byte_strides = tuple(stride * size for stride in array.stride())
        return Memory(tuple(array.shape), byte_strides, str(array.dtype).removeprefix("torch."), size, device, True)

    def _allocator(self, shape: tuple[int, ...], element: Element, device: Device) -> Callable[[], Any]:
        strides = tuple(math.prod(extent or 1 for extent in shape[axis + 1 :]) for axis in range(len(shape)))
        return self._strided(shape, strides, getattr(self._torch, element.value), device)

    def _allocation_error(self, cause: Exception) -> type[DeviceError]:
        """Loops that retry with a smaller batch catch PyTorch's own error, so ours is that too."""
        if not isinstance(cause, self._torch.OutOfMemoryError):
            return DeviceError
        return type("OutOfMemoryError", (DeviceError, self._torch.OutOfMemoryError), {"__module__": __name__})

    def allocator_like(self, array: Any) -> Callable[[], Any]:
        """A function that allocates tensors like this one, and with as much memory around them.

        Out of memory, it raises PyTorch's own error.
        """
        device = self._gpu(array.get_device()) if array.is_cuda else CPU
        shape, strides, size = tuple(array.shape), array.stride(), array.untyped_storage().nbytes() // array.itemsize
        if size == array.numel():
            return self._strided(shape, strides, array.dtype, device)
        allocate, offset = self._strided((size,), (1,), array.dtype, device), array.storage_offset()
        return lambda: allocate().as_strided(shape, strides, offset)

    def _strided(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, device: Device
    ) -> Callable[[], Any]:
        torch = self._torch
        if not device.is_host and self._has_one_gpu:  # It allocates on the current device.
            return partial(self._private.empty_on_current_gpu, shape, strides, dtype)
        where = torch.device("cpu") if device.is_host else torch.device("cuda", device.index)
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=where)

    def current_stream(self, device: Device) -> Callable[[], int]:
        if device.is_host:
            return super().current_stream(device)
        return partial(self._private.current_stream, device.index)

    def on_stream(self, stream: int, device: Device) -> AbstractContextManager[Any]:
        if device.is_host:
            return super().on_stream(stream, device)
        gpu = self._torch.cuda
        context: AbstractContextManager[Any] = gpu.stream(
            gpu.ExternalStream(stream, device.index) if stream else gpu.default_stream(device.index)
        )
        return context

    def mark_written(self, array: Any) -> None:
        """Bumps the tensor's version, so that autograd notices if it had saved the old values."""
        self._private.increment_version((array,))
