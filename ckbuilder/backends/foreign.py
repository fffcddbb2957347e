"""Arrays of other libraries, such as JAX's, which come through DLPack or the CUDA array interface.

Their producers have streams and allocators of their own. So a call must wait for the producer's work, and must keep
the memory from being reused until its kernels have finished.
"""

import math
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import index
from typing import Any

import numpy as np

from ckbuilder.backends import cuda, dlpack, hip
from ckbuilder.backends.arrays import LIBRARIES, default_library, is_foreign, library_of
from ckbuilder.backends.device import Device
from ckbuilder.backends.gpu import Gpu
from ckbuilder.backends.host import CPU
from ckbuilder.backends.library import Library, Memory
from ckbuilder.backends.numpy_arrays import check_dtype
from ckbuilder.backends.streams import keep_for_graph, keep_until_done, stream_handle
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError

# Both protocols number CUDA's default streams like this. The handle 0 is the legacy one too.
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_BACKENDS = {dlpack.CUDA: "cuda", dlpack.CUDA_MANAGED: "cuda", dlpack.ROCM: "hip"}


@dataclass(frozen=True)
class ForeignArray:
    """A view of another library's array. Its memory is valid for as long as the view lives."""

    address: int
    memory: Memory
    owner: object
    producer_stream: int | None
    """The handle of the stream that the CUDA array interface names, on which the producer uses the array."""


class _Foreign(Library):
    name = "foreign"

    def address(self, array: ForeignArray) -> int:
        return array.address

    def inspect(self, array: ForeignArray) -> tuple[int, Hashable]:
        shape, byte_strides, *description = memory = array.memory
        return array.address, (shape, byte_strides, memory.item_bytes or 1, (*description, array.address & 15))

    def memory(self, array: ForeignArray, name: str) -> Memory:
        return array.memory

    def for_results(self, device: Device) -> Library:
        return default_library(device.is_host)

    def _allocator(self, shape: tuple[int, ...], element: Element, device: Device) -> Callable[[], Any]:
        return self.for_results(device)._allocator(shape, element, device)


LIBRARIES[ForeignArray] = _Foreign()


class Importer:
    """Imports the foreign arrays of one call, for the stream that it launches on."""

    def __init__(self, stream: Any) -> None:
        self._given_stream = None if stream is None else stream_handle(stream, "stream")
        self._first_argument: tuple[Any, str] | None = None
        self._device: Device | None = None
        self._stream, self._is_capturing = 0, False
        self._views: list[ForeignArray] = []

    def view(self, value: Any, name: str) -> Any:
        """A `ForeignArray` for a foreign array, and any other value as it is. The first operand must come first."""
        self._first_argument = self._first_argument or (value, name)
        if not is_foreign(value):
            return value
        try:
            view = self._from_dlpack(value) if hasattr(value, "__dlpack__") else self._from_interface(value, name)
        except ArgumentError:
            raise
        except Exception as error:  # Each producer has errors of its own.
            raise ArgumentError(
                f"{name}: could not view this {type(value).__name__} without a copy: {error}"
            ) from error
        self._views.append(view)
        return view

    @contextmanager
    def launching(self) -> Iterator[None]:
        """Surrounds the call's launches, which then come after the producers' earlier work and before their later."""
        device, stream = self._device, self._stream
        if not isinstance(device, Gpu):
            yield
            return
        named_streams = {view.producer_stream for view in self._views if view.memory.device is device}
        producers = [each for each in named_streams if each is not None and self._can_order(device, each)]
        for producer in producers:
            device.wait_for_stream(stream, producer)
        try:
            yield
        finally:  # A call may fail after its first launch.
            if self._is_capturing:
                keep_for_graph(self._views)
            else:
                keep_until_done([*self._views], device, stream)
            for producer in producers:
                device.wait_for_stream(producer, stream)

    def _can_order(self, device: Gpu, producer: int) -> bool:
        """A dependency may not cross the boundary of a capture, and the legacy stream is never captured."""
        if producer == self._stream or (producer, self._stream) == (0, _LEGACY_STREAM):
            return False
        return self._is_capturing == (producer != 0 and device.is_capturing(producer))

    def _find_stream(self, device: Device) -> None:
        """Finds the call's device and stream, which follow the first operand. `device` is the first foreign array's."""
        if self._device is not None:
            return
        assert self._first_argument is not None
        first, name = self._first_argument
        if is_foreign(first):
            library = default_library(device.is_host)
        else:
            library = library_of(first, name)
            device = library.memory(first, name).device
        self._device = device
        self._stream = library.current_stream(device)() if self._given_stream is None else self._given_stream
        self._is_capturing = device.is_capturing(self._stream)

    def _from_dlpack(self, array: Any) -> ForeignArray:
        device_type, device_index = array.__dlpack_device__()
        if device_type == dlpack.CPU:
            self._find_stream(CPU)
            return self._export(array, CPU)
        gpu = _dlpack_gpu(device_type, device_index)
        self._find_stream(gpu)
        # Producers look up their own stream on the current device, which must therefore be the array's.
        return gpu.call_other_library(lambda: self._export(array, gpu))

    def _export(self, array: Any, device: Device) -> ForeignArray:
        exported = dlpack.export(array, self._dlpack_stream(array, device))

        # An unversioned capsule cannot say that it is read-only. NumPy assumes that it is, and GPU libraries that it
        # is not. We follow each, unless the array's type or its CUDA array interface says read-only.
        writable = not device.is_host if exported.writable is None else exported.writable
        producer_stream = None
        if _is_instance(array, "jax", "Array") or _is_instance(array, "tensorflow", "Tensor"):
            writable = False
        elif interface := None if device.is_host else _optional_interface(array):
            writable = writable and not interface["data"][1]
            producer_stream = _interface_stream(interface)

        byte_strides = exported.byte_strides or _contiguous_strides(exported.shape, exported.item_bytes)
        memory = Memory(exported.shape, byte_strides, exported.type_name, exported.item_bytes, device, writable)
        return ForeignArray(exported.address, memory, (array, exported.capsule), producer_stream)

    def _dlpack_stream(self, array: Any, device: Device) -> int | None:
        """The call's stream in DLPack's numbering."""
        if device.is_host or device is not self._device:  # An array on another device is refused later, by name.
            return None
        if self._is_capturing:
            # A captured stream cannot wait for work outside its graph. JAX would take -1 for a handle; with no
            # stream, it finishes computing the array first.
            return None if _is_instance(array, "jax", "Array") else dlpack.NO_SYNCHRONISATION
        if device.kind == "hip":
            # ROCm's only default stream is 0. The per-thread stream waits for that one implicitly.
            return 0 if self._stream in (_LEGACY_STREAM, _PER_THREAD_STREAM) else self._stream
        return self._stream or _LEGACY_STREAM

    def _from_interface(self, array: Any, name: str) -> ForeignArray:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise ArgumentError(f"{name}: expected a plain array; got a masked one")
        dtype = np.dtype(interface["typestr"])
        check_dtype(dtype, name)
        shape = tuple(map(index, interface["shape"]))
        byte_strides = tuple(map(index, interface.get("strides") or _contiguous_strides(shape, dtype.itemsize)))
        address, is_read_only = index(interface["data"][0] or 0), interface["data"][1]
        if len(byte_strides) != len(shape) or min(shape, default=0) < 0 or (all(shape) and not address):
            raise BufferError(f"its interface gives shape {shape} and strides {byte_strides} at {address:#x}")

        # The interface names neither the vendor nor the device. An empty array has no address to ask about.
        backend = hip if default_library(on_host=False).backend == "hip" else cuda
        current = backend.current()
        if current is None:
            raise BufferError("no GPU was found")
        device = backend.device(current.device_index_of(address)) if all(shape) else self._device or current
        self._find_stream(device)
        memory = Memory(shape, byte_strides, dtype.name, dtype.itemsize, device, not is_read_only)
        return ForeignArray(address, memory, array, _interface_stream(interface))


def _dlpack_gpu(device_type: int, device_index: int) -> Gpu:
    if device_type not in _BACKENDS:
        raise BufferError(f"expected it on the CPU or a CUDA or ROCm GPU; got DLPack's device type {device_type}")
    library = default_library(on_host=False)  # Importing it loads the HIP runtime.
    if library.backend != _BACKENDS[device_type]:
        raise BufferError(f"it is on a {_BACKENDS[device_type]} device, and {library.name} is for {library.backend}")
    return hip.device(device_index) if library.backend == "hip" else cuda.device(device_index)


def _is_instance(array: object, module: str, type_name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), type_name, ()))


def _optional_interface(array: Any) -> Any:
    """The CUDA array interface of an array that came by DLPack, or None."""
    with suppress(Exception):  # Producers refuse the types that the interface cannot name, each with its own error.
        return array.__cuda_array_interface__
    return None


def _interface_stream(interface: Mapping[str, Any]) -> int | None:
    """The producer's stream as a handle. CuPy calls the default stream 1 on ROCm too, where only 0 is its handle."""
    if interface.get("stream") is None:
        return None
    stream = index(interface["stream"])
    if not 0 <= stream < 1 << 64:
        raise BufferError(f"its interface gives the stream {stream}")
    return 0 if stream == _LEGACY_STREAM else stream


def _contiguous_strides(shape: tuple[int, ...], item_bytes: int) -> tuple[int, ...]:
    return tuple(item_bytes * math.prod(extent or 1 for extent in shape[axis + 1 :]) for axis in range(len(shape)))
