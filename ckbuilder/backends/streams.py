"""Reads users' streams, and keeps objects alive until a stream has finished with them."""

import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p
from functools import lru_cache
from typing import Any

from ckbuilder.backends.gpu import Gpu
from ckbuilder.errors import ArgumentError, DeviceError

MAX_STREAMS = 16
"""How many streams a cache keeps state for."""

_kept_until_exit: list[object] = []


def stream_handle(stream: Any, name: str) -> int:
    """The raw handle of PyTorch's or CuPy's stream, of an object with `__cuda_stream__`, or given as an int."""
    handle = stream
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = _protocol_handle(stream.__cuda_stream__, name)
    elif hasattr(stream, "ptr") and hasattr(stream, "wait_event"):  # CuPy 13. Its events and memory have `ptr` too.
        handle = stream.ptr
    elif isinstance(stream, getattr(sys.modules.get("torch"), "Stream", ())):
        handle = _generic_torch_handle(stream, name)
    if type(handle) is not int or not 0 <= handle < 1 << 64:
        got = "an int out of range" if type(handle) is int else type(stream).__name__
        raise ArgumentError(f"{name}: expected a PyTorch or CuPy stream, or a stream's handle; got {got}")
    return handle


def _protocol_handle(protocol: Any, name: str) -> Any:
    """`__cuda_stream__` is a method, but was an attribute in the protocol's first releases."""
    match protocol() if callable(protocol) else protocol:
        case (0, handle):
            return handle
        case other:
            raise ArgumentError(f"{name}: expected __cuda_stream__ to give (0, handle); got {other!r}")


def _generic_torch_handle(stream: Any, name: str) -> Any:
    if stream.device.type == "cpu":
        return 0
    if stream.device.type != "cuda":
        raise ArgumentError(f"{name}: expected a CUDA or ROCm stream; got one on {stream.device}")
    identity = {key: getattr(stream, key) for key in ("stream_id", "device_index", "device_type")}
    return sys.modules["torch"].cuda.Stream(**identity).cuda_stream


def keep_for_graph(owner: object) -> None:
    """Keeps memory that a captured launch uses. A graph may be replayed even after its instance is gone."""
    _kept_until_exit.append(owner)


def keep_until_done(owners: list[object], device: Gpu, stream: int) -> None:
    """Empties `owners` once the work that is now on the stream has finished. The caller does not wait.

    A thread does the waiting, so that memory goes back to its library even if no other call follows.
    """
    event = device.record_event(stream)
    try:
        _release_thread(device, stream).submit(_release, owners, device, event)
    except RuntimeError:  # The interpreter is exiting, and takes no more work for threads.
        _release(owners, device, event)


@lru_cache(MAX_STREAMS)
def _release_thread(device: Gpu, stream: int) -> ThreadPoolExecutor:
    """Each stream has its own, so that its backlog delays no other's releases. An evicted one finishes its work."""
    return ThreadPoolExecutor(1, "ckbuilder-release")


def _release(owners: list[object], device: Gpu, event: c_void_p) -> None:
    try:
        device.after_event(event, owners.clear)
    except DeviceError:  # The kernels may still be running. The stream's next user is told of the error.
        _kept_until_exit.append(owners)
