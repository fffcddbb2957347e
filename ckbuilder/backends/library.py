"""What ckbuilder needs of an array library, and the checks that are the same for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckbuilder.backends.device import Device
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError, DeviceError

_ELEMENTS = {element.value: element for element in Element if element is not Element.INT64}


@dataclass(frozen=True)
class Array:
    """An array's layout, type and device: everything that selects a kernel, except its alignment."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements. They may be negative or zero."""
    element: Element
    device: Device
    writable: bool


class Memory(NamedTuple):
    """An array of any type, as its library reports it."""

    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    type_name: str
    item_bytes: int
    device: Device
    writable: bool


class Library(ABC):
    """NumPy, PyTorch or CuPy."""

    name: str
    backend = "host"
    """The back end of the library's GPU arrays, if it has any: `cuda` or `hip`."""

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def inspect(self, array: Any) -> tuple[int, Hashable]:
        """The address and a key. Arrays with equal keys have the same alignment and description. It never raises.

        A key is None, or else the shape, the strides, the strides' units in an element, and a tuple of all the rest.
        """

    @abstractmethod
    def memory(self, array: Any, name: str) -> Memory:
        """Raises ArgumentError, naming the argument, unless the array is plain strided memory."""

    @abstractmethod
    def _allocator(self, shape: tuple[int, ...], element: Element, device: Device) -> Callable[[], Any]: ...

    def for_results(self, device: Device) -> "Library":
        """The library that allocates a call's results, if its first operand is of this one."""
        return self

    def current_stream(self, device: Device) -> Callable[[], int]:
        """A function that gives the calling thread's current stream on this device."""
        return lambda: 0

    def on_stream(self, stream: int, device: Device) -> AbstractContextManager[Any]:
        """Makes a stream current, so that what is allocated meanwhile belongs to it."""
        return nullcontext()

    def mark_written(self, array: Any) -> None:  # noqa: B027 (most libraries keep no record)
        """Tell the library that a kernel wrote to this array."""

    def describe(self, array: Any, name: str, wanted: str = "") -> Array:
        """Raises ArgumentError, naming the argument and any `wanted` type, if kernels cannot address the array.

        int64 is taken only where it is `wanted`.
        """
        shape, byte_strides, type_name, size, device, writable = self.memory(array, name)
        if type_name not in _ELEMENTS and type_name not in wanted.split():
            raise ArgumentError(f"{name}: expected {wanted or 'elements of ' + ', '.join(_ELEMENTS)}; got {type_name}")
        steps = [stride for extent, stride in zip(shape, byte_strides, strict=True) if extent > 1]
        if all(shape) and any(offset % size for offset in (self.address(array), *steps)):
            raise ArgumentError(
                f"{name}: expected an address and strides that are multiples of the element's {size} bytes; "
                f"got {self.address(array):#x} and {byte_strides}. Pass a copy"
            )
        return Array(shape, tuple(stride // size for stride in byte_strides), Element(type_name), device, writable)

    def buffer(self, array: Any, name: str) -> tuple[int, int, Device]:
        """The address, size in bytes and device of a caller's workspace, which may be of any plain type."""
        shape, byte_strides, _, size, device, writable = self.memory(array, name)
        if not writable:
            raise ArgumentError(f"{name}: expected a writable array; got a read-only one")
        axes = sorted((stride, extent) for extent, stride in zip(shape, byte_strides, strict=True) if extent > 1)
        for stride, extent in axes:
            if stride != size and all(shape):
                raise ArgumentError(f"{name}: expected a contiguous array; got byte strides {byte_strides} for {shape}")
            size *= extent
        return self.address(array), size if all(shape) else 0, device

    def _allocation_error(self, cause: Exception) -> type[DeviceError]:
        return DeviceError

    def allocator(self, shape: Sequence[int], element: Element, device: Device) -> Callable[[], Any]:
        """A function that makes uninitialised contiguous arrays."""
        shape = tuple(map(int, shape))
        empty = self._allocator(shape, element, device)

        def allocate() -> Any:
            try:
                return empty()
            except (MemoryError, RuntimeError, ValueError, TypeError, OverflowError) as error:
                kind = self._allocation_error(error)
                raise kind(f"could not allocate {shape} of {element.value} on {device}: {error}") from error

        return allocate
