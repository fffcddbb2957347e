"""NVIDIA's run-time compiler, through cuda-bindings."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckbuilder.backends.code import CodeObject, Resources, Stamp, folders_in, settings, stamps
from ckbuilder.errors import CompilerError
from ckbuilder.kernel import Kernel
from ckbuilder.targets import Target


@dataclass(frozen=True)
class Nvrtc:
    options: tuple[str, ...]
    libraries: tuple[Stamp, ...]
    environment: tuple[tuple[str, str], ...]

    def compile(self, kernel: Kernel, headers: Mapping[str, str]) -> CodeObject:
        nvrtc, version = _bindings()
        # NVRTC's own cache would leave the resources out of the log, and starts the driver.
        options = [option.encode() for option in self.options] + [b"--no-cache"] * (version >= (12, 9))
        texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
        status, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"kernel.cu", len(names), texts, names)
        if status:
            raise CompilerError(f"NVRTC could not read {kernel.entry}: {status.name}")
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            text = log.rstrip(b"\0").decode(errors="replace")
            if status:
                raise CompilerError(f"NVRTC {version[0]}.{version[1]} could not compile {kernel.entry}", text)
            return CodeObject(_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), _resources(kernel, text))
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def _bindings() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()  # The first call loads the library.
    except (ImportError, RuntimeError) as error:
        raise CompilerError(
            "NVIDIA targets need NVRTC: install ckbuilder's `cuda` extra, or `pip install cuda-bindings "
            f"nvidia-cuda-nvrtc` ({error})"
        ) from error
    return nvrtc, (major, minor)


def _output(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return bytes(buffer)


def _resources(kernel: Kernel, log: str) -> Resources:
    def figure(words: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {words}", log)), default=0)

    return Resources(
        registers=figure("registers"),
        spills=figure("bytes spill stores") // 4,
        scratch_bytes=figure("bytes stack frame"),
        shared_bytes=figure("bytes smem") + kernel.shared_bytes,
    )


def find(target: Target) -> Nvrtc:
    """NVRTC for this architecture. The bindings choose the library, so every one that they might choose is noted."""
    wheels = [f"{root}/nvidia/{package}/lib" for root in sys.path for package in ("cu13", "cuda_nvrtc")]
    roots = [*folders_in("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda", "/usr"]
    system = [f"{root}/{lib}" for root in roots for lib in ("lib", "lib64", "lib/x86_64-linux-gnu")]
    folders = [*wheels, *folders_in("LD_LIBRARY_PATH"), *system]
    return Nvrtc(
        (f"-arch={target.compiler_arch}", "-std=c++17", "-default-device", "--ptxas-options=-v"),
        stamps(f"{folder}/libnvrtc.so.{major}" for folder in folders for major in (12, 13)),
        settings("NVRTC_APPEND_FLAGS", "NVRTC_PREPEND_FLAGS"),
    )
