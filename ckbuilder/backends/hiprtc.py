"""AMD's run-time compiler, which `hiprtc_worker.py` calls in a process of its own."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ckbuilder.backends import amdgpu
from ckbuilder.backends.code import CodeObject, Settings, Stamp, folders_in, recent_stamps, settings
from ckbuilder.backends.processes import Crash, Worker, borrow_worker, temporary_folder
from ckbuilder.errors import CompilerError
from ckbuilder.kernel import Kernel
from ckbuilder.targets import Target

OPTIONS = ("-O3", "-std=c++17", "-nogpuinc", "-fuse-cuid=none", "-Rpass-analysis=kernel-resource-usage")
_WORKER = Path(__file__).with_name("hiprtc_worker.py")
_HIPRTC = ("libhiprtc.so", "libhiprtc.so.7", "libhiprtc.so.6")
_COMGR = ("libamd_comgr.so", "libamd_comgr.so.3", "libamd_comgr.so.2")


@dataclass(frozen=True)
class _Installation:
    hiprtc: Stamp
    comgr: Stamp
    environment: Settings

    def start(self) -> Worker:
        hiprtc = Path(self.hiprtc[0])
        # hip-python opens only "libhiprtc.so", which a ROCm without its development packages lacks. A link of that
        # name lies on the worker's library path until the worker has loaded it.
        with temporary_folder() as links:
            (links / "libhiprtc.so").symlink_to(hiprtc)
            paths = {
                # hip-python 10 goes by the first of these, and older ones by the second.
                "ROCM_PATH": str(hiprtc.parent.parent),
                "LD_LIBRARY_PATH": os.pathsep.join([str(hiprtc.parent), str(links), *folders_in("LD_LIBRARY_PATH")]),
                "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            }
            worker = Worker(_WORKER, (*self.environment, *paths.items()))
            try:
                worker.call("load", str(hiprtc))
            except Crash as crash:
                raise CompilerError(f"could not load {hiprtc}: set ROCM_PATH to a complete ROCm", crash.log) from None
        return worker


@dataclass(frozen=True)
class Hiprtc:
    installation: _Installation
    arch: str
    options: tuple[str, ...]

    def compile(self, kernel: Kernel, headers: Mapping[str, str]) -> CodeObject:
        request = self.installation.comgr[0], kernel.source, dict(headers), self.arch, self.options
        failed = f"could not compile {kernel.entry} for {self.arch}"
        with borrow_worker(self.installation) as worker:
            try:
                failure, binary, log, instructions = worker.call("build", *request)
            except Crash as crash:
                raise CompilerError(f"{failed}: hiprtc crashed with status {crash.status}", crash.log) from None
            log += worker.take_output()
            if failure:
                raise CompilerError(f"{failed}: {failure}", log)
        return CodeObject(binary, amdgpu.resources(binary, kernel.entry, log, instructions))


def _library_folders() -> list[str]:
    """Where ROCm's libraries may be, in order of preference.

    hip-python insists on AMD's wheels if they are installed. PyTorch's copy goes before the system's, because it
    matches the runtime that will load the code.
    """
    return [
        *(f"{root}/_rocm_sdk_core/lib" for root in sys.path),
        *(f"{root}/lib" for root in folders_in("ROCM_PATH", "ROCM_HOME")),
        *(f"{root}/torch/lib" for root in sys.path),
        "/opt/rocm/lib",
        *folders_in("LD_LIBRARY_PATH"),
        f"{sys.prefix}/lib",
        "/usr/lib64",
        "/usr/lib/x86_64-linux-gnu",
    ]


def find(target: Target) -> Hiprtc:
    """The first hiprtc that has comgr, which holds the compiler proper, beside it."""
    found = recent_stamps(tuple(f"{folder}/{name}" for folder in _library_folders() for name in _HIPRTC + _COMGR))
    for hiprtc in found:
        folder, name = os.path.split(hiprtc[0])
        beside = [f"{folder}/{each}" for each in _COMGR]
        if name in _HIPRTC and (comgr := [stamp for stamp in found if stamp[0] in beside]):
            environment = settings(
                "HIPRTC_COMPILE_OPTIONS_APPEND",
                "HIPRTC_LINK_OPTIONS_APPEND",
                "GPU_ENABLE_WGP_MODE",
                "AMD_COMGR_DRIVER_OPTIONS_APPEND",
            )
            options = (f"--offload-arch={target.compiler_arch}", "--hiprtc-no-builtin-header", *OPTIONS)
            return Hiprtc(_Installation(hiprtc, comgr[0], environment), target.arch, options)
    raise CompilerError(
        f"target {target.name} needs hiprtc, and libhiprtc.so was not found: install ROCm, or conda-forge's "
        "hip-runtime-amd, and set ROCM_PATH to the folder that holds its lib/"
    )
