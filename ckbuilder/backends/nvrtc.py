"""NVIDIA's run-time compiler, which `nvrtc_worker.py` calls in a process of its own."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ckbuilder.backends.code import CodeObject, Resources, Settings, Stamp, folders_in, recent_stamps, settings
from ckbuilder.backends.cuda_versions import MIN_NVRTC, Version, dotted, driver_version
from ckbuilder.backends.processes import Crash, Worker, borrow_worker
from ckbuilder.errors import CompilerError
from ckbuilder.kernel import Kernel
from ckbuilder.targets import Target

OPTIONS = ("-std=c++17", "-default-device", "--ptxas-options=-v")
_WORKER = Path(__file__).with_name("nvrtc_worker.py")
_MAJOR_RELEASES = (13, 12)
_REMEDY = "install ckbuilder's `cuda` extra"


@dataclass(frozen=True)
class _Installation:
    library: Stamp
    environment: Settings

    def start(self) -> Worker:
        path, worker = self.library[0], Worker(_WORKER, self.environment, "-S")
        try:
            version = worker.call("version", path)
            if version < MIN_NVRTC:
                worker.stop()
                needed = dotted(MIN_NVRTC)
                raise CompilerError(f"{path} is NVRTC {dotted(version)}, and ckbuilder needs {needed}: {_REMEDY}")
            # NVRTC opens this library by its bare name, and a wheel's folder is not on the loader's path.
            worker.call("load", str(Path(path).with_name(f"libnvrtc-builtins.so.{dotted(version)}")))
        except Crash as crash:
            raise CompilerError(f"could not load NVRTC ({path}): {_REMEDY}", crash.log) from None
        return worker


@dataclass(frozen=True)
class Nvrtc:
    library: Stamp
    arch: str
    options: tuple[str, ...]
    environment: Settings

    @property
    def _installation(self) -> _Installation:
        return _Installation(self.library, self.environment)

    @property
    def version(self) -> Version:
        with borrow_worker(self._installation) as worker:
            version: Version = worker.call("version", self.library[0])
        return version

    def compile(self, kernel: Kernel, headers: Mapping[str, str]) -> CodeObject:
        request = self.library[0], kernel.source, dict(headers), self.arch, self.options
        try:
            with borrow_worker(self._installation) as worker:
                binary, is_ptx, log = worker.call("build", *request)
        except Crash as crash:
            raise CompilerError(f"NVRTC crashed on {kernel.entry} with status {crash.status}", crash.log) from None
        if not binary:
            raise CompilerError(f"NVRTC {dotted(self.version)} could not compile {kernel.entry}", log)
        # The registers of PTX are allocated only when the driver compiles it.
        return CodeObject(binary, Resources(shared_bytes=kernel.shared_bytes) if is_ptx else _resources(kernel, log))


def _resources(kernel: Kernel, log: str) -> Resources:
    def figure(words: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {words}", log)), default=0)

    return Resources(
        registers=figure("registers"),
        spills=figure("bytes spill stores") // 4,
        scratch_bytes=figure("bytes stack frame"),
        shared_bytes=figure("bytes smem") + kernel.shared_bytes,
    )


def _library_folders() -> list[str]:
    wheels = [f"{root}/nvidia/{package}/lib" for root in sys.path for package in ("cu13", "cuda_nvrtc")]
    roots = [sys.prefix, *folders_in("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda", "/usr"]
    subfolders = ("lib", "lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu")
    return [*wheels, *folders_in("LD_LIBRARY_PATH"), *(f"{root}/{lib}" for root in roots for lib in subfolders)]


def find(target: Target) -> Nvrtc:
    """The first NVRTC whose code the driver can load.

    Failing that, the first of any release, since the code may be meant for another machine.
    """
    paths = (f"{folder}/libnvrtc.so.{major}" for folder in _library_folders() for major in _MAJOR_RELEASES)
    found = recent_stamps(tuple(paths))
    if not found:
        raise CompilerError(f"NVIDIA targets need NVRTC, and libnvrtc.so.13 or .12 was not found: {_REMEDY}")
    driver = driver_version()
    loadable = [stamp for stamp in found if driver and int(stamp[0].rpartition(".")[2]) <= driver[0]]
    environment = settings("NVRTC_APPEND_FLAGS", "NVRTC_PREPEND_FLAGS")
    return Nvrtc((loadable or found)[0], target.compiler_arch, OPTIONS, environment)
