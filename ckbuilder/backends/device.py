"""What the rest of the library sees of a processor, and of a kernel loaded on it."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from ckbuilder.backends.code import CodeObject
from ckbuilder.backends.compilation import compile_kernels
from ckbuilder.errors import ArgumentError, DeviceError
from ckbuilder.kernel import Kernel, TensorMap
from ckbuilder.targets import Target

Parameters: TypeAlias = "ctypes.Array[ctypes.c_char]"
"""A kernel's one struct."""
Start: TypeAlias = Callable[[], int | None]
"""A launch with all its arguments, for `Device.submit`. It gives the runtime's status."""


class Function(ABC):
    """A loaded kernel. It stays usable for as long as it is referred to."""

    def __init__(self, kernel: Kernel, code: CodeObject, device: "Device") -> None:
        self.kernel, self.code, self.device = kernel, code, device

    @abstractmethod
    def bind(self, blocks: int, parameters: Parameters, stream: int) -> Start:
        """A launch of one or more blocks. It may be submitted any number of times, and reads `parameters` each time."""

    def launch(self, blocks: int, parameters: bytes, stream: int) -> None:
        if blocks:
            self.device.submit([self.bind(blocks, ctypes.create_string_buffer(parameters, len(parameters)), stream)])


class Device(ABC):
    """The CPU or one GPU. There is one object for each, so they compare and hash by identity."""

    def __init__(self, kind: str, index: int) -> None:
        self.kind = kind
        """The back end: `host`, `cuda` or `hip`."""
        self.index = index
        self.is_host = kind == "host"

    def __repr__(self) -> str:
        return "cpu" if self.is_host else f"{self.kind}:{self.index}"

    @property
    @abstractmethod
    def target(self) -> Target:
        """The device's own architecture and number of units."""

    def load(self, kernel: Kernel, target: Target) -> Function:
        """Compile a kernel, through the caches, and make it ready to launch here."""
        return self.load_all([kernel], target)[kernel]

    def load_all(self, kernels: Sequence[Kernel], target: Target) -> dict[Kernel, Function]:
        """The same for several kernels, which compile side by side."""
        if target.backend != self.kind:
            raise ArgumentError(f"target: arrays on {self} need one like {self.target.name}; got {target.name}")
        codes = compile_kernels(kernels, target)
        return {kernel: self._load(kernel, code) for kernel, code in zip(kernels, codes, strict=True)}

    @abstractmethod
    def _load(self, kernel: Kernel, code: CodeObject) -> Function: ...

    @abstractmethod
    def submit(self, starts: Iterable[Start]) -> None:
        """Launch these in turn. Safe from any thread, whichever device is current."""

    @abstractmethod
    def upload(self, address: int, data: bytes, stream: int) -> None:
        """Copy bytes to the device, in the stream's order. A captured copy stays valid for every replay."""

    def is_capturing(self, stream: int) -> bool:
        """Whether work on this stream is being recorded into a graph."""
        return False

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        """The 128 bytes of a TMA descriptor. The first 8 are the address, and the rest hold for any other."""
        raise DeviceError(f"only NVIDIA GPUs and the host have tensor maps; got {self}")
