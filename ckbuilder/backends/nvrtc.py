"""NVIDIA's run-time compiler.

It is called through ctypes, because the library has to match the driver: each release of NVIDIA's Python bindings
loads only its own major release of NVRTC, and PyTorch pins the bindings.
"""

import ctypes
import re
import sys
from collections.abc import Iterable, Mapping
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ckbuilder.backends.code import CodeObject, Resources, Stamp, folders_in, settings, stamps
from ckbuilder.backends.cuda_versions import MIN_NVRTC, Version, dotted, driver_version
from ckbuilder.errors import CompilerError
from ckbuilder.kernel import Kernel
from ckbuilder.targets import Target

OPTIONS = ("-std=c++17", "-default-device", "--ptxas-options=-v")
_MAJOR_RELEASES = (13, 12)
_REMEDY = "install ckbuilder's `cuda` extra"


@dataclass(frozen=True)
class Nvrtc:
    library: Stamp
    arch: str
    options: tuple[str, ...]
    environment: tuple[tuple[str, str], ...]

    @property
    def version(self) -> Version:
        return _load(self.library[0])[1]

    def compile(self, kernel: Kernel, headers: Mapping[str, str]) -> CodeObject:
        nvrtc, version = _load(self.library[0])
        arch = _nearest_architecture(nvrtc, self.arch)
        options = [f"-arch={arch}", *self.options]
        if version >= (12, 9):
            options.append("--no-cache")  # Its own cache leaves the resources out of the log, and starts the driver.
        program, texts, names = c_void_p(), _strings(headers.values()), _strings(headers)
        status = nvrtc.nvrtcCreateProgram(
            byref(program), kernel.source.encode(), b"kernel.cu", len(names), texts, names
        )
        if status:
            raise CompilerError(f"NVRTC could not read {kernel.entry}: status {status}")
        try:
            status = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
            log = _output(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise CompilerError(f"NVRTC {dotted(version)} could not compile {kernel.entry}", log)
            if arch.startswith("compute_"):  # Registers are allocated only when the driver compiles the PTX.
                return CodeObject(_output(nvrtc, program, "PTX"), Resources(shared_bytes=kernel.shared_bytes))
            return CodeObject(_output(nvrtc, program, "CUBIN"), _resources(kernel, log))
        finally:
            nvrtc.nvrtcDestroyProgram(byref(program))


@cache
def _load(path: str) -> tuple[ctypes.CDLL, Version]:
    try:
        nvrtc, major, minor = ctypes.CDLL(path), c_int(), c_int()
        nvrtc.nvrtcVersion(byref(major), byref(minor))
        version = major.value, minor.value
        if version < MIN_NVRTC:
            raise CompilerError(
                f"{path} is NVRTC {dotted(version)}, and ckbuilder needs {dotted(MIN_NVRTC)}: {_REMEDY}"
            )
        # NVRTC opens this library by its bare name, and a wheel's folder is not on the loader's path.
        ctypes.CDLL(str(Path(path).with_name(f"libnvrtc-builtins.so.{dotted(version)}")))
    except OSError as error:
        raise CompilerError(f"could not load NVRTC ({error}): {_REMEDY}") from error
    return nvrtc, version


def _nearest_architecture(nvrtc: ctypes.CDLL, arch: str) -> str:
    """`arch` if this NVRTC knows it. Otherwise the newest earlier one as PTX, which the driver compiles on loading."""
    count = c_int()
    nvrtc.nvrtcGetNumSupportedArchs(byref(count))
    supported = (c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(supported)
    wanted = int(arch.removeprefix("sm_").removesuffix("a"))
    nearest = max(each for each in supported if each <= wanted)
    return arch if nearest == wanted else f"compute_{nearest}"


def _strings(texts: Iterable[str]) -> "ctypes.Array[c_char_p]":
    encoded = [text.encode() for text in texts]
    return (c_char_p * len(encoded))(*encoded)


def _output(nvrtc: ctypes.CDLL, program: c_void_p, name: str) -> bytes:
    size = c_size_t()
    getattr(nvrtc, f"nvrtcGet{name}Size")(program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{name}")(program, buffer)
    return buffer.raw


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
    found = stamps(f"{folder}/libnvrtc.so.{major}" for folder in _library_folders() for major in _MAJOR_RELEASES)
    if not found:
        raise CompilerError(f"NVIDIA targets need NVRTC, and libnvrtc.so.13 or .12 was not found: {_REMEDY}")
    driver = driver_version()
    loadable = [stamp for stamp in found if driver and int(stamp[0].rpartition(".")[2]) <= driver[0]]
    environment = settings("NVRTC_APPEND_FLAGS", "NVRTC_PREPEND_FLAGS")
    return Nvrtc((loadable or found)[0], target.compiler_arch, OPTIONS, environment)
