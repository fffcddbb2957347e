"""What every compiler is given, and what it gives back."""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ckbuilder.kernel import Kernel


@dataclass(frozen=True)
class Resources:
    """What a compiled kernel takes of the hardware. A figure that the back end does not have is None."""

    registers: int | None = None
    """Vector registers of a thread, accumulators included."""
    scalar_registers: int | None = None
    spills: int | None = None
    """Registers spilled to memory."""
    scratch_bytes: int | None = None
    """Stack of a thread, in device memory."""
    shared_bytes: int | None = None
    waves_per_simd: int | None = None
    loop_matrix_instructions: int | None = None
    """Each `loop_` figure is for one iteration of the main loop. Only AMD's tiled kernels have them."""
    loop_vector_instructions: int | None = None
    """Vector instructions other than matrix instructions."""
    loop_load_bytes: int | None = None
    """The width of the narrowest global load."""
    loop_divisions: int | None = None


@dataclass(frozen=True)
class CodeObject:
    """An AMD code object, an NVIDIA cubin or PTX, or a shared library of the host."""

    binary: bytes = field(repr=False)
    resources: Resources


class Compiler(Protocol):
    """A compiler, set up for one target.

    Each is a frozen dataclass whose fields hold all that decides its output, since its `repr` goes into the cache's
    key. Making one imports nothing and starts no process, which keeps cached builds fast.
    """

    def compile(self, kernel: Kernel, headers: Mapping[str, str]) -> CodeObject: ...


Stamp = tuple[str, int, int]


def stamps(paths: Iterable[str | Path]) -> tuple[Stamp, ...]:
    """The path, size and time of each file that exists: enough to notice an upgrade without running anything."""
    found = {}
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            continue
        found[os.path.abspath(path)] = (status.st_size, status.st_mtime_ns)
    return tuple((path, *marks) for path, marks in found.items())


def settings(*names: str) -> tuple[tuple[str, str], ...]:
    """Those of these environment variables that are set."""
    return tuple((name, os.environ[name]) for name in names if name in os.environ)


def folders_in(*names: str) -> list[str]:
    """The folders that these environment variables list."""
    return [folder for _, value in settings(*names) for folder in value.split(os.pathsep) if folder]


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0))


@contextmanager
def compile_pool(max_threads: int | None = None) -> Iterator[Executor]:
    """A thread for each core. Leaving the block cancels the queued jobs, so that Ctrl-C or an error stops promptly."""
    pool = ThreadPoolExecutor(min(cores(), max_threads or cores()))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
