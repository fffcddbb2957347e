"""Calls hiprtc, in a worker process. It imports nothing of ckbuilder, so that it starts quickly."""

import ctypes
import struct
from typing import Any

_NO_HEADER = "--hiprtc-no-builtin-header"


def _known_architectures(comgr_path: str) -> list[str]:
    comgr = ctypes.CDLL(comgr_path)
    count, name = ctypes.c_size_t(), ctypes.c_char_p()
    comgr.amd_comgr_get_isa_count(ctypes.byref(count))
    names = []
    for index in range(count.value):
        comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
        names.append((name.value or b"").decode().partition("--")[2])
    return names


def _disassemble(comgr_path: str, binary: bytes, arch: str) -> list[tuple[int, str]]:
    """The file offset and text of each instruction in the executable sections."""
    comgr, info, size = ctypes.CDLL(comgr_path), ctypes.c_uint64(), ctypes.c_uint64()
    instructions: list[tuple[int, str]] = []
    position = 0

    def read(start: int, to: int, count: int, _: int) -> int:
        data = binary[start : start + count]
        ctypes.memmove(to, data, len(data))
        return len(data)

    def keep(text: bytes, _: int) -> None:
        instructions.append((position, text.decode().strip()))

    number, pointer = ctypes.c_uint64, ctypes.c_void_p
    callbacks = (
        ctypes.CFUNCTYPE(number, number, pointer, number, pointer)(read),
        ctypes.CFUNCTYPE(None, ctypes.c_char_p, pointer)(keep),
        ctypes.CFUNCTYPE(None, number, pointer)(lambda *_: None),
    )
    isa = f"amdgcn-amd-amdhsa--{arch}".encode()
    if not binary or comgr.amd_comgr_create_disassembly_info(isa, *callbacks, ctypes.byref(info)):
        return []
    table, stride, count = struct.unpack_from("<40xQ10xHH", binary)
    for section in range(count):
        flags, position, length = struct.unpack_from("<8xQ8xQQ", binary, table + section * stride)
        end = position + length if flags & 4 else 0  # SHF_EXECINSTR
        while position < end:
            if comgr.amd_comgr_disassemble_instruction(info, ctypes.c_uint64(position), None, ctypes.byref(size)):
                break
            position += size.value
    comgr.amd_comgr_destroy_disassembly_info(info)
    return instructions


def _output(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    if buffer:
        get(program, buffer)
    return bytes(buffer)


def _compile(
    comgr_path: str, source: str, headers: dict[str, str], arch: str, options: tuple[str, ...]
) -> tuple[str, bytes, str]:
    try:
        from hip import hiprtc
    except ImportError as error:
        return "hip-python is missing: install ckbuilder's `rocm` extra, or `pip install hip-python`", b"", str(error)
    if arch not in _known_architectures(comgr_path):  # hiprtc would crash.
        return f"this hiprtc ({comgr_path}) does not know {arch}: set ROCM_PATH to a newer ROCm", b"", ""

    texts = [f"{text}\n".encode() for text in headers.values()]  # An empty header would be refused.
    names = [name.encode() for name in headers]
    status, program = hiprtc.hiprtcCreateProgram(source.encode(), b"kernel.hip", len(names), texts, names)
    if status:
        return status.name, b"", ""
    try:
        (status,) = hiprtc.hiprtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _output(program, hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            return status.name, b"", text
        return "", _output(program, hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode), text
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())


def load(hiprtc_path: str) -> None:
    """By its path, so that it finds its dependencies, and then by the name that hip-python asks for."""
    for library in (hiprtc_path, "libhiprtc.so"):
        ctypes.CDLL(library)


def build(
    comgr_path: str, source: str, headers: dict[str, str], arch: str, options: tuple[str, ...]
) -> tuple[str, bytes, str, list[tuple[int, str]]]:
    """An error message or "", the code object, the log and the disassembly."""
    failure, binary, log = _compile(comgr_path, source, headers, arch, options)
    if f"unsupported option '{_NO_HEADER}'" in log:  # ROCm 6.1 and earlier always include their header.
        options = tuple(option for option in options if option != _NO_HEADER)
        failure, binary, log = _compile(comgr_path, source, headers, arch, options)
    return failure, binary, log, _disassemble(comgr_path, binary, arch)
