"""Calls NVRTC, in a worker process. It imports only the standard library, so that it starts quickly.

It goes through ctypes, because the library has to match the driver: each release of NVIDIA's Python bindings loads only
its own major release of NVRTC, and PyTorch pins the bindings.
"""

import ctypes
from collections.abc import Iterable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p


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


def load(path: str) -> None:
    ctypes.CDLL(path)


def version(path: str) -> tuple[int, int]:
    major, minor = c_int(), c_int()
    ctypes.CDLL(path).nvrtcVersion(byref(major), byref(minor))
    return major.value, minor.value


def build(
    path: str, source: str, headers: dict[str, str], arch: str, options: tuple[str, ...]
) -> tuple[bytes, bool, str]:
    """The code, which is empty on failure; whether it is PTX; and the log."""
    nvrtc = ctypes.CDLL(path)
    arch = _nearest_architecture(nvrtc, arch)
    options, is_ptx = (f"-arch={arch}", *options), arch.startswith("compute_")
    if version(path) >= (12, 9):
        options += ("--no-cache",)  # Its own cache leaves the resources out of the log, and starts the driver.
    program, texts, names = c_void_p(), _strings(headers.values()), _strings(headers)
    if status := nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", len(names), texts, names):
        return b"", is_ptx, f"nvrtcCreateProgram failed with status {status}"
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        log = _output(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        return b"" if status else _output(nvrtc, program, "PTX" if is_ptx else "CUBIN"), is_ptx, log
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
