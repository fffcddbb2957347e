"""Times a workload, stock and ours, each in a process of its own."""

import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np
import torch

from ckbuilder.backends import cache_info
from ckbuilder.bench.workloads import Factory
from ckbuilder.torch import convert, precompile

_COMPARED_VALUES = 2**16
_WARM_UP_STEPS = 3
_TIMED_STEPS = 11


@dataclass(frozen=True)
class StreamTiming:
    """Of calls that each have a new size. The means and medians include the first call."""

    calls: int
    stock_mean_ms: float
    ours_mean_ms: float
    stock_median_ms: float
    ours_median_ms: float
    stock_first_ms: float
    ours_first_ms: float
    kernels: int
    """How many the stream needs."""
    difference: float
    """Between the last call's results, relative to the stock one's norm."""


@dataclass(frozen=True)
class ColdTiming:
    stock_s: float
    """Stock PyTorch's first step."""
    precompile_s: float
    ours_s: float
    """Our first step, after `precompile`."""
    kernels: int
    difference: float


@dataclass(frozen=True)
class JobTiming:
    """The median step after a warm-up, and the most memory that those steps held. Without a GPU that is 0."""

    stock_ms: float
    compiled_ms: float
    """Stock PyTorch under `torch.compile`."""
    ours_ms: float
    stock_peak_bytes: int
    ours_peak_bytes: int
    kernels: int
    difference: float


class _Run(NamedTuple):
    precompile_seconds: float
    seconds: list[float]
    kernels: int
    sample: Any
    """Of the last result."""
    peak_bytes: int


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _timed(call: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    result = call()
    synchronize()
    return time.perf_counter() - start, result


def _run(
    factory: Factory,
    cache: str,
    converts: bool = False,
    fuse: bool = False,
    precompiles: bool = False,
    compiles: bool = False,
    repeats: bool = False,
) -> _Run:
    os.environ["CKBUILDER_CACHE_DIR"], device = cache, default_device()
    torch.manual_seed(0)
    with device:
        model, step, sizes = factory()
    torch.backends.cudnn.benchmark = sizes is None
    if converts:
        convert(model, fuse=fuse)
    if compiles:
        model.compile()
    examples = [()] if sizes is None else [(size,) for size in sizes]
    ahead = _timed(partial(precompile, step, *examples), device)[0] if precompiles else 0.0
    if repeats:
        examples *= _TIMED_STEPS
        for _ in range(_WARM_UP_STEPS):
            step()
    is_gpu, seconds = device.type == "cuda", []
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    for example in examples:
        taken, result = _timed(partial(step, *example), device)
        seconds.append(taken)
    peak_bytes = torch.cuda.max_memory_allocated() if is_gpu else 0
    sample = result.flatten()[:: 1 + result.numel() // _COMPARED_VALUES].double().cpu().numpy()
    return _Run(ahead, seconds, cache_info().entries, sample, peak_bytes)


def _in_fresh_process(factory: Factory, cache: str, **options: bool) -> _Run:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_run, factory, cache, **options).result()


def _difference(stock: _Run, ours: _Run) -> float:
    return float(np.linalg.norm(ours.sample - stock.sample) / (np.linalg.norm(stock.sample) or 1))


def time_stream(factory: Factory, fuse: bool = False) -> StreamTiming:
    """With `cudnn.benchmark` off. An earlier process has put our kernels on the disk."""
    with tempfile.TemporaryDirectory(prefix="ckbuilder-") as cache:
        stock = _in_fresh_process(factory, cache)
        _in_fresh_process(factory, cache, converts=True, fuse=fuse, precompiles=True)
        ours = _in_fresh_process(factory, cache, converts=True, fuse=fuse)
    theirs, mine = ([1e3 * each for each in run.seconds] for run in (stock, ours))
    figures = mean(theirs), mean(mine), median(theirs), median(mine), theirs[0], mine[0]
    return StreamTiming(len(mine), *figures, ours.kernels, _difference(stock, ours))


def time_cold_start(factory: Factory, fuse: bool = False) -> ColdTiming:
    """From an empty cache, with `cudnn.benchmark` on."""
    with tempfile.TemporaryDirectory(prefix="ckbuilder-") as cache:
        stock = _in_fresh_process(factory, cache)
        ours = _in_fresh_process(factory, cache, converts=True, fuse=fuse, precompiles=True)
    return ColdTiming(
        stock.seconds[0], ours.precompile_seconds, ours.seconds[0], ours.kernels, _difference(stock, ours)
    )


def time_job(factory: Factory, fuse: bool = False) -> JobTiming:
    """With `cudnn.benchmark` on."""
    with tempfile.TemporaryDirectory(prefix="ckbuilder-") as cache:
        stock = _in_fresh_process(factory, cache, repeats=True)
        compiled = _in_fresh_process(factory, cache, repeats=True, compiles=True)
        ours = _in_fresh_process(factory, cache, repeats=True, converts=True, fuse=fuse, precompiles=True)
    stock_ms, compiled_ms, ours_ms = (1e3 * median(run.seconds) for run in (stock, compiled, ours))
    return JobTiming(
        stock_ms, compiled_ms, ours_ms, stock.peak_bytes, ours.peak_bytes, ours.kernels, _difference(stock, ours)
    )
