"""The process that `hiprtc.py` starts. It is run by path and imports nothing of ckbuilder, so it starts quickly.

Arguments: the descriptor of a connection, and the path of comgr. It answers each request with (what failed or "", the
code object, the log), until the connection closes.
"""

import ctypes
import sys
from multiprocessing.connection import Connection
from typing import Any


def _known_architectures(comgr_path: str) -> list[str]:
    comgr = ctypes.CDLL(comgr_path)
    count, name = ctypes.c_size_t(), ctypes.c_char_p()
    comgr.amd_comgr_get_isa_count(ctypes.byref(count))
    names = []
    for index in range(count.value):
        comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
        names.append((name.value or b"").decode().partition("--")[2])
    return names


def _output(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    if buffer:
        get(program, buffer)
    return bytes(buffer)


def _compile(source: str, headers: dict[str, str], arch: str, options: tuple[str, ...]) -> tuple[str, bytes, str]:
    try:
        from hip import hiprtc
    except ImportError as error:
        return "hip-python is missing: install ckbuilder's `rocm` extra, or `pip install hip-python`", b"", str(error)
    if arch not in _known_architectures(sys.argv[2]):  # hiprtc would crash.
        return f"this hiprtc ({sys.argv[2]}) does not know {arch}: set ROCM_PATH to a newer ROCm", b"", ""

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


def _serve(connection: Connection) -> None:
    try:
        while True:
            connection.send(_compile(*connection.recv()))
    except (EOFError, ConnectionError):
        pass  # The parent has gone.


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
