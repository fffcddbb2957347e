"""What CUDA's driver and HIP's runtime have in common.

Both are called through ctypes, whichever library owns the arrays. No argument types are declared, which is faster:
a Python int goes as a C int, so every handle, address and size must be wrapped in its C type.
"""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from ckbuilder.backends.code import CodeObject
from ckbuilder.backends.device import Device, Function, Start
from ckbuilder.errors import ArgumentError, DeviceError
from ckbuilder.kernel import GRID_ROW, Kernel
from ckbuilder.targets import Target, parse_target

T = TypeVar("T")

_RELAXED_CAPTURE = 2
_PORTABLE_MEMORY = 1
_EVENT_BLOCKING_SYNC, _EVENT_DISABLE_TIMING = 1, 2
_POINTER_DEVICE_ORDINAL = 9


@dataclass(frozen=True)
class Calls:
    """A vendor's names for the calls that take the same arguments on both."""

    get_current: str
    set_current: str
    exchange_capture_mode: str
    is_capturing: str
    load_module: str
    get_function: str
    launch: str
    allocate_pinned: str
    upload: str
    create_event: str
    record_event: str
    wait_event: str
    synchronize_event: str
    destroy_event: str
    pointer_attribute: str


def grid(blocks: int) -> tuple[int, int]:
    return min(blocks, GRID_ROW), -(-blocks // GRID_ROW)


class Gpu(Device):
    calls: Calls

    def __init__(self, kind: str, index: int, library: ctypes.CDLL) -> None:
        super().__init__(kind, index)
        self.library = library
        self.launch = getattr(library, self.calls.launch)
        self._get_current = getattr(library, self.calls.get_current)
        # Modules and captured uploads are never freed. A graph may refer to them for ever, and waiting for running
        # launches means synchronising the device, which would ruin a capture in another thread.
        self._functions: dict[tuple[Kernel, CodeObject], Function] = {}
        self._pinned: dict[bytes, c_void_p] = {}

    @property
    @abstractmethod
    def context(self) -> int:
        """What `get_current` gives while this device is current."""

    @abstractmethod
    def explain(self, status: int) -> str: ...

    @abstractmethod
    def _function(self, kernel: Kernel, code: CodeObject, handle: c_void_p) -> Function: ...

    def _target_for(self, arch: str, units: int) -> Target:
        try:
            return replace(parse_target(arch), multiprocessors=units)
        except ArgumentError as error:
            raise ArgumentError(f"{self} is {arch}, for which ckbuilder has no kernels ({error})") from None

    def call(self, name: str, *arguments: Any) -> None:
        self.submit([partial(getattr(self.library, name), *arguments)], name)

    def submit(self, starts: Iterable[Start], name: str = "") -> None:
        """Make the calls with this device current, and then restore the thread's previous device."""
        previous = c_size_t()
        self._get_current(byref(previous))
        switch = previous.value != self.context
        if switch:
            self.check(self.calls.set_current, getattr(self.library, self.calls.set_current)(c_size_t(self.context)))
        try:
            for start in starts:
                if status := start():
                    self.check(name or self.calls.launch, status)
        finally:
            if switch:
                getattr(self.library, self.calls.set_current)(previous)

    def check(self, name: str, status: int) -> None:
        if status:
            raise DeviceError(f"{name} failed on {self}: {self.explain(status)} ({status})")

    @contextmanager
    def _relaxed_capture_mode(self) -> Iterator[None]:
        """Allows calls that would otherwise invalidate a capture in progress."""
        mode = c_int(_RELAXED_CAPTURE)
        self.call(self.calls.exchange_capture_mode, byref(mode))
        try:
            yield
        finally:
            self.call(self.calls.exchange_capture_mode, byref(mode))

    def _load(self, kernel: Kernel, code: CodeObject) -> Function:
        function = self._functions.get((kernel, code))
        if function is None:
            module, handle = c_void_p(), c_void_p()
            with self._relaxed_capture_mode():
                self.call(self.calls.load_module, byref(module), code.binary)
                self.call(self.calls.get_function, byref(handle), module, kernel.entry.encode())
                function = self._functions.setdefault((kernel, code), self._function(kernel, code, handle))
        return function

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        self.call(self.calls.is_capturing, c_void_p(stream), byref(status))
        return status.value != 0

    def record_event(self, stream: int) -> c_void_p:
        """A new event that marks the work now on this stream. A thread that waits for it sleeps, and does not spin."""
        event = c_void_p()
        self.call(self.calls.create_event, byref(event), _EVENT_BLOCKING_SYNC | _EVENT_DISABLE_TIMING)
        self.call(self.calls.record_event, event, c_void_p(stream))
        return event

    def wait_for_stream(self, stream: int, other: int) -> None:
        """Makes later work on `stream` wait for the work now on `other`. The host does not wait."""
        event = self.record_event(other)
        self.call(self.calls.wait_event, c_void_p(stream), event, 0)
        self.call(self.calls.destroy_event, event)

    def after_event(self, event: c_void_p, function: Callable[[], None]) -> None:
        """Blocks until the event, destroys it and calls `function`. None of this disturbs another thread's capture."""
        with self._relaxed_capture_mode():
            self.call(self.calls.synchronize_event, event)
            self.call(self.calls.destroy_event, event)
        self.call_other_library(function)

    def call_other_library(self, function: Callable[[], T]) -> T:
        """Calls `function` with this device current. It may query events or free memory while a graph is captured."""
        results: list[T] = []
        with self._relaxed_capture_mode():
            self.submit([lambda: results.append(function())])
        return results[0]

    def device_index_of(self, address: int) -> int:
        """The index of the GPU, this one or another, that holds this address."""
        index = c_int()
        self.call(self.calls.pointer_attribute, byref(index), _POINTER_DEVICE_ORDINAL, c_void_p(address))
        return index.value

    def _pin(self, data: bytes) -> c_void_p:
        if data not in self._pinned:
            pinned = c_void_p()
            with self._relaxed_capture_mode():
                self.call(self.calls.allocate_pinned, byref(pinned), c_size_t(len(data)), _PORTABLE_MEMORY)
            ctypes.memmove(pinned, data, len(data))
            self._pinned[data] = pinned
        return self._pinned[data]

    def upload(self, address: int, data: bytes, stream: int) -> None:
        if data:
            # The runtime has read pageable memory by the time that it returns; a graph reads at each replay.
            source = self._pin(data) if self.is_capturing(stream) else data
            self.call(self.calls.upload, c_void_p(address), source, c_size_t(len(data)), c_void_p(stream))
