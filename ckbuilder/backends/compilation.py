"""From a kernel's source to its code object, by way of the caches."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from ckbuilder import folders
from ckbuilder.backends import cache, cxx, hiprtc, nvrtc
from ckbuilder.backends.code import CodeObject, Compiler, Stamp, compile_pool, stamps
from ckbuilder.kernel import Kernel
from ckbuilder.targets import Target

_COMPILERS: dict[str, Callable[[Target], Compiler]] = {"hip": hiprtc.find, "cuda": nvrtc.find, "host": cxx.find}
_MAX_PARALLEL_COMPILES = 16


@dataclass(frozen=True, kw_only=True)
class Precompiled(Kernel):
    """A kernel that brings its code, and so needs neither source nor compiler."""

    code: CodeObject


@dataclass(frozen=True)
class _Job:
    """One compilation. Jobs compare by their cache entry, whose name is a hash of the other fields."""

    entry: Path
    kernel: Kernel = field(compare=False)
    compiler: Compiler = field(compare=False)
    headers: Mapping[str, str] = field(compare=False)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@lru_cache(maxsize=1)
def _read_headers(folder: Path, files: tuple[Stamp, ...]) -> tuple[Mapping[str, str], str]:
    texts = {os.path.relpath(path, folder): Path(path).read_text(encoding="utf-8") for path, _, _ in files}
    return texts, _digest(*(hashlib.sha256(f"{name}\0{text}".encode()).digest() for name, text in texts.items()))


def _headers() -> tuple[Mapping[str, str], str]:
    """Each header's text by name, and their hash. Compilers get this very text, so it always matches the key."""
    folder = folders.KERNEL_SOURCES
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names if name.endswith(".hpp"))
    return _read_headers(folder, stamps(sorted(paths)))


@lru_cache(maxsize=256)
def _obtain(job: _Job) -> CodeObject:
    code = cache.read(job.entry)
    if code is None:
        code = job.compiler.compile(job.kernel, job.headers)
        cache.write(job.entry, code)
    return code


def source_digest(kernel: Kernel) -> str:
    """A hash of the kernel and of every header. It is the same on every machine."""
    return _digest(kernel, _headers()[1])


def compile_kernel(kernel: Kernel, target: Target) -> CodeObject:
    """Compile a kernel, unless the memory or the disk has it already. Needs no GPU."""
    if isinstance(kernel, Precompiled):
        return kernel.code
    compiler = _COMPILERS[target.backend](target)
    headers, headers_digest = _headers()
    key = _digest(cache.FORMAT, kernel, headers_digest, compiler)
    return _obtain(_Job(cache.entry_path(key), kernel, compiler, headers))


def compile_kernels(kernels: Iterable[Kernel], target: Target) -> list[CodeObject]:
    """Compile several kernels at once. The first failure is raised."""
    kernels = list(kernels)
    distinct = list(dict.fromkeys(kernels))
    if len(distinct) == 1:
        return [compile_kernel(distinct[0], target)] * len(kernels)
    with compile_pool(_MAX_PARALLEL_COMPILES) as pool:
        codes = dict(zip(distinct, pool.map(lambda kernel: compile_kernel(kernel, target), distinct), strict=True))
    return [codes[kernel] for kernel in kernels]
