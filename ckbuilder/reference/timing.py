"""Timing a callable over rotating inputs: in a graph on a GPU, by the wall clock on the CPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from statistics import median
from typing import Any, TypeVar

from ckbuilder.reference.arrays import Arrays, TorchArrays
from ckbuilder.reference.case import Case

T = TypeVar("T")

_ROTATION_BYTES = 200_000_000  # More than an L2 cache holds.
_MAX_COPIES = 2048
_REPLAYS = 5
_SHORTEST_REPLAY = 1e-3  # Seconds; below it the gap between two replays would show.
_CLEARED_BYTES_PER_SECOND = 120e9  # An H100 is somewhat faster.
_LONG_HOST_CALL = 0.25  # Seconds; above it one call is measure enough.


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _leaves(member)
    elif hasattr(value, "nbytes"):
        yield value


def _copy(arrays: Arrays, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(arrays, member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_copy(arrays, member) for member in value)
    if not hasattr(value, "nbytes"):
        return value
    if isinstance(arrays, TorchArrays):
        return value.clone()
    return value.view(f"int{8 * value.itemsize}").copy().view(value.dtype)  # CuPy cannot copy fp8 as such.


def rotate(arrays: Arrays, inputs: T) -> list[T]:
    """Enough copies of some arrays (in tuples, lists and dicts) that a GPU's cache cannot hold them all."""
    if not arrays.on_gpu:
        return [inputs]
    sizes = [leaf.nbytes for leaf in _leaves(inputs)]
    copies = min(-(-_ROTATION_BYTES // max(sum(sizes), 1)), 4 * _MAX_COPIES // max(len(sizes), 4))
    return [inputs, *(_copy(arrays, inputs) for _ in range(copies - 1))]


def time_calls(arrays: Arrays, call: Callable[[T], object], inputs: Sequence[T]) -> float:
    """Microseconds for one `call(each)`: the median of five passes over `inputs`, after a warm-up."""
    if not arrays.on_gpu:
        return _on_host(call, inputs)
    return (
        _in_graph(arrays.xp, call, inputs) if isinstance(arrays, TorchArrays) else _in_stream(arrays.xp, call, inputs)
    )


def time_run(case: Case, instance: Any, inputs: Sequence[Any] | None = None) -> float:
    """Microseconds for `instance.run`. Pass `rotate(case.arrays, (case.operands, case.arguments))` to reuse it."""
    inputs = inputs or rotate(case.arrays, (case.operands, case.arguments))
    return time_calls(case.arrays, lambda each: instance.run(*each[0], **each[1]), inputs)


def _on_host(call: Callable[[T], object], inputs: Sequence[T]) -> float:
    seconds = []
    for index in range(1 + _REPLAYS):
        start = time.perf_counter()
        call(inputs[index % len(inputs)])
        seconds.append(time.perf_counter() - start)
        if index and seconds[-1] > _LONG_HOST_CALL:
            break
    return median(seconds[1:]) * 1e6


@cache
def _capture_stream(torch: Any, device: int) -> Any:
    """One for all timings, since libraries keep a workspace for each stream that they see."""
    return torch.cuda.Stream(device)


def _freed_bytes(torch: Any) -> int:
    """All that PyTorch has given back to the driver so far."""
    return int(torch.cuda.memory_stats().get("reserved_bytes.all.freed", 0))


def _in_graph(torch: Any, call: Callable[[T], object], inputs: Sequence[T]) -> float:
    torch.cuda.synchronize()
    freed_before = _freed_bytes(torch)
    with torch.cuda.stream(_capture_stream(torch, torch.cuda.current_device())):
        call(inputs[0])  # Compiles, loads, and lets a peer search for its algorithm.
        torch.cuda.synchronize()
        start = time.perf_counter()
        call(inputs[0])
        torch.cuda.synchronize()
        rounds = int(_SHORTEST_REPLAY / (time.perf_counter() - start) / len(inputs)) + 1

        torch.cuda.empty_cache()  # A capture cannot reclaim what earlier graphs left with the allocator.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")  # `torch.cuda.graph` may add a garbage collection.
        try:
            for each in list(inputs) * rounds:
                call(each)
        finally:
            graph.capture_end()
        # The driver clears freed memory in the background, which takes a seventh of DRAM's rate from the kernels.
        time.sleep((_freed_bytes(torch) - freed_before) / _CLEARED_BYTES_PER_SECOND)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(1 + _REPLAYS)]
        for mark in marks:  # Queued back to back, so that the GPU does not wait for the host. The first is a warm-up.
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
    milliseconds = median(float(before.elapsed_time(after)) for before, after in pairwise(marks))
    return milliseconds * 1e3 / (rounds * len(inputs))


def _in_stream(cupy: Any, call: Callable[[T], object], inputs: Sequence[T]) -> float:
    """CuPy cannot capture graphs on every stack, so a kernel shorter than its Python call reads as that call."""
    marks = [cupy.cuda.Event() for _ in range(1 + _REPLAYS)]
    for mark in marks:
        for each in inputs:
            call(each)
        mark.record()
    marks[-1].synchronize()
    return median(float(cupy.cuda.get_elapsed_time(*pair)) for pair in pairwise(marks)) * 1e3 / len(inputs)
