"""From a kernel's source to its code object, by way of the caches."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path

from ckbuilder import folders
from ckbuilder.backends import cache, cxx, hiprtc, nvrtc
from ckbuilder.backends.code import CodeObject, Compiler, Stamp, recent_stamps
from ckbuilder.backends.service import MAX_FINISHED, SERVICE, Poll
from ckbuilder.errors import CompilerError
from ckbuilder.kernel import Kernel
from ckbuilder.targets import Target

_COMPILERS: dict[str, Callable[[Target], Compiler]] = {"hip": hiprtc.find, "cuda": nvrtc.find, "host": cxx.find}


@dataclass(frozen=True, kw_only=True)
class Precompiled(Kernel):
    """A kernel that brings its code, and so needs neither source nor compiler."""

    code: CodeObject


@dataclass(frozen=True)
class _Headers:
    texts: Mapping[str, str]
    """By name. Compilers get this very text, so it always matches the key."""
    digest: str
    paths: tuple[str, ...]
    """Of the headers, and of their folders, whose times show a new header."""
    stamps: tuple[Stamp, ...]


@dataclass(frozen=True)
class _Compilation:
    """These compare by their cache entry, whose name is a hash of the other fields."""

    entry: Path
    kernel: Kernel = field(compare=False)
    compiler: Compiler = field(compare=False)
    headers: Mapping[str, str] = field(compare=False)

    def cached(self) -> CodeObject | None:
        return cache.read(self.entry)

    def run(self) -> CodeObject:
        code = self.compiler.compile(self.kernel, self.headers)
        cache.write(self.entry, code)
        return code


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@lru_cache(maxsize=1)
def _read_headers(folder: Path) -> _Headers:
    tree = list(os.walk(folder))
    files = sorted(f"{parent}/{name}" for parent, _, names in tree for name in names if name.endswith(".hpp"))
    paths = (*files, *(parent for parent, _, _ in tree))
    stamps, texts = recent_stamps(paths), {}
    for path in files:
        with open(path, encoding="utf-8") as file:
            texts[path.removeprefix(f"{folder}/")] = file.read()
    digest = _digest(*(hashlib.sha256(f"{name}\0{text}".encode()).digest() for name, text in texts.items()))
    return _Headers(texts, digest, paths, stamps)


def _headers() -> _Headers:
    headers = _read_headers(folders.KERNEL_SOURCES)
    if recent_stamps(headers.paths) != headers.stamps:
        _read_headers.cache_clear()
    return _read_headers(folders.KERNEL_SOURCES)


@lru_cache(maxsize=MAX_FINISHED)
def _key(kernel: Kernel, headers_digest: str, compiler: Compiler) -> str:
    return _digest(cache.FORMAT, kernel, headers_digest, compiler)


def _jobs(kernels: Iterable[Kernel], target: Target) -> list[_Compilation]:
    """One for each distinct kernel that does not bring its code."""
    distinct = dict.fromkeys(kernel for kernel in kernels if not isinstance(kernel, Precompiled))
    if not distinct:
        return []
    compiler, headers = _COMPILERS[target.backend](target), _headers()
    return [
        _Compilation(cache.entry_path(_key(each, headers.digest, compiler)), each, compiler, headers.texts)
        for each in distinct
    ]


def source_digest(kernel: Kernel) -> str:
    """A hash of the kernel and of every header. It is the same on every machine."""
    return _digest(kernel, _headers().digest)


def start_kernels(kernels: Iterable[Kernel], target: Target) -> bool:
    """Start compiling in the background what neither the memory nor the disk has, and return at once.

    The result says whether the kernels are finished, so calling this again is the way to poll. A failure counts as
    finished, and is left for `compile_kernels` to raise.
    """
    return poll_for_kernels(kernels, target)()


def poll_for_kernels(kernels: Iterable[Kernel], target: Target) -> Poll:
    """`start_kernels`, for a caller that will ask many times."""
    try:
        return partial(SERVICE.start, _jobs(kernels, target))
    except CompilerError:  # There is no compiler.
        return lambda: True


def compile_kernels(kernels: Iterable[Kernel], target: Target) -> list[CodeObject]:
    """Compile kernels side by side and ahead of the background's, and wait for them. The first failure is raised."""
    kernels = list(kernels)
    jobs = _jobs(kernels, target)
    codes = {job.kernel: code for job, code in zip(jobs, SERVICE.wait(jobs), strict=True)}
    return [kernel.code if isinstance(kernel, Precompiled) else codes[kernel] for kernel in kernels]


def compile_kernel(kernel: Kernel, target: Target) -> CodeObject:
    """Compile a kernel, unless the memory or the disk has it already. Needs no GPU."""
    return compile_kernels([kernel], target)[0]
