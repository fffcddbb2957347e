"""What every compiler is given, and what it gives back."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ckbuilder.bounded import put_bounded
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

    def __hash__(self) -> int: ...


Stamp = tuple[str, int, int]
Settings = tuple[tuple[str, str | None], ...]
"""Environment variables and their values. None means unset."""

_RECENT_SECONDS, _SETTLED_SECONDS, _MAX_RECENT = 1, 60, 16
_recent: dict[tuple[str, ...], tuple[float, tuple[Stamp, ...]]] = {}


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


def recent_stamps(paths: tuple[str, ...]) -> tuple[Stamp, ...]:
    """`stamps`, up to a second old, so that a model's kernels do not each examine the same installed files.

    Files that have changed in the last minute are being worked on, and are examined every time.
    """
    expiry, found = _recent.get(paths, (0.0, ()))
    if time.monotonic() < expiry:
        return found
    found = stamps(paths)
    with suppress(OSError):
        if found and max(os.stat(path).st_ctime for path, _, _ in found) < time.time() - _SETTLED_SECONDS:
            put_bounded(_recent, paths, (time.monotonic() + _RECENT_SECONDS, found), _MAX_RECENT)
    return found


def settings(*names: str) -> Settings:
    return tuple((name, os.environ.get(name)) for name in names)


def folders_in(*names: str) -> list[str]:
    """The folders that these environment variables list."""
    return [folder for name in names for folder in os.environ.get(name, "").split(os.pathsep) if folder]


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0))
