"""The CPU as a device: kernels are shared libraries, and their blocks are spread over the cores."""

import ctypes
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from time import perf_counter

from ckbuilder.backends.code import CodeObject, cores
from ckbuilder.backends.device import Device, Function, Parameters, Start
from ckbuilder.backends.host_tma import encode_tensor_map
from ckbuilder.errors import ArgumentError, DeviceError
from ckbuilder.kernel import Kernel, TensorMap
from ckbuilder.targets import HOST, Target

_ORDERS = {"": 0, "reverse": 1, "shuffle": 2}
_FAILURES = {1: "ran out of memory", 2: "deadlocked: its threads wait at different barriers"}
_MAX_MESSAGE_BYTES = 256  # As in kernel_src/fibers.hpp.
_INLINE_SECONDS = 0.001  # Less work than this does not pay for starting threads.
_CHUNK_SECONDS = 0.02  # Python sees Ctrl-C only between chunks.
_LONGEST_CHUNK = 1024  # In blocks, since costly ones may follow a run of empty ones.

_dlclose = ctypes.CDLL(None).dlclose
_dlclose.argtypes = [ctypes.c_void_p]


class _Launch:
    """Deals out blocks in chunks, whose length follows the time that a block is seen to take.

    The blocks of a cluster run together, and count as one here. `run` returns why its chunk failed, or None.
    """

    def __init__(self, run: Callable[[int, int], str | None], blocks: int, block_seconds: float) -> None:
        self.run, self.blocks, self.block_seconds = run, blocks, block_seconds
        self.dealt = 0
        self.failure: str | None = None
        self.stopped = False
        self.lock = threading.Lock()
        self.helpers: list[threading.Thread] = []

    def _run_chunk(self, length: int) -> int:
        """Returns the length for this thread's next chunk, or 0 at the end."""
        with self.lock:
            first = self.dealt
            fair_share = (self.blocks - first) // (2 * len(self.helpers) + 1)
            self.dealt = end = min(self.blocks, first + max(1, min(length, fair_share)))
        if first == end or self.stopped:
            return 0
        start = perf_counter()
        if failure := self.run(first, end):
            self.failure, self.stopped = failure, True
        self.block_seconds = seconds = max(perf_counter() - start, 1e-9) / (end - first)
        return min(8 * length, _LONGEST_CHUNK, 1 + int(_CHUNK_SECONDS / seconds))

    def _help(self) -> None:
        length = 1
        while length:
            length = self._run_chunk(length)

    def complete(self) -> None:
        """Threads last for one launch, so a fork inherits no pool without its threads."""
        length = 1
        try:
            while length:
                left = self.blocks - self.dealt
                if not self.helpers and left * self.block_seconds > _INLINE_SECONDS:
                    self.helpers = [threading.Thread(target=self._help) for _ in range(min(cores(), left) - 1)]
                    for helper in self.helpers:
                        helper.start()
                length = self._run_chunk(length)
        except BaseException:
            self.stopped = True
            raise
        finally:
            # Even after Ctrl-C: the caller is about to free the arrays.
            for helper in self.helpers:
                if helper.is_alive():
                    helper.join()


class _HostFunction(Function):
    def __init__(self, kernel: Kernel, code: CodeObject) -> None:
        super().__init__(kernel, code, CPU)
        try:
            # The loader takes libraries of one name for the same library, so names must differ when contents do.
            with tempfile.NamedTemporaryFile(prefix=f"ckbuilder-{hash(code):x}-", suffix=".so") as file:
                file.write(code.binary)
                file.flush()
                library = ctypes.CDLL(file.name)
            self._entry = library[kernel.entry]
        except (OSError, AttributeError) as error:
            raise DeviceError(f"could not load {kernel.entry} from a temporary folder (TMPDIR): {error}") from error
        self._entry.argtypes = [
            ctypes.c_char_p,
            ctypes.c_long,
            ctypes.c_long,
            ctypes.c_int,
            ctypes.c_long,
            ctypes.c_char_p,
        ]
        self._block_seconds = _INLINE_SECONDS
        weakref.finalize(self, _dlclose, library._handle).atexit = False

    def bind(self, blocks: int, parameters: Parameters, stream: int) -> Start:
        return partial(self._run, blocks, parameters)

    def _run(self, blocks: int, parameters: Parameters) -> None:
        setting = os.environ.get("CKBUILDER_HOST_ORDER", "")
        order = _ORDERS.get(setting.strip().lower())
        if order is None:
            raise ArgumentError(f"CKBUILDER_HOST_ORDER: expected 'reverse' or 'shuffle'; got {setting[:80]!r}")
        clusters, spare_blocks = divmod(blocks, self.kernel.cluster)
        if spare_blocks:
            raise DeviceError(f"{self.kernel.entry} needs whole clusters of {self.kernel.cluster} blocks; got {blocks}")

        def run_chunk(first: int, end: int) -> str | None:
            message = ctypes.create_string_buffer(_MAX_MESSAGE_BYTES)
            if status := self._entry(parameters, first, end, order, blocks, message):
                return message.value.decode() or _FAILURES.get(status, f"failed ({status})")
            return None

        launch = _Launch(run_chunk, clusters, self._block_seconds)
        launch.complete()
        self._block_seconds = launch.block_seconds
        if launch.failure:
            raise DeviceError(f"{self.kernel.entry} {launch.failure}")


_load = lru_cache(maxsize=256)(_HostFunction)


class _Cpu(Device):
    @property
    def target(self) -> Target:
        return HOST

    def _load(self, kernel: Kernel, code: CodeObject) -> Function:
        return _load(kernel, code)

    def submit(self, starts: Iterable[Start]) -> None:
        for start in starts:
            start()

    def upload(self, address: int, data: bytes, stream: int) -> None:
        ctypes.memmove(address, data, len(data))

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        return encode_tensor_map(tensor_map, address)


CPU: Device = _Cpu("host", 0)
