"""Times a workload, stock and ours, each in a process of its own."""

import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from multiprocessing import get_context
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np
import torch

from ckbuilder.backends import cache_info
from ckbuilder.bench.workloads import Factory
from ckbuilder.torch import convert, enable, precompile

_COMPARED_VALUES = 2**16
_WARM_UP_STEPS = 3
_ROUNDS, _STEPS_PER_ROUND = 5, 5


class Setup(StrEnum):
    """How a workload gets onto our kernels."""

    ENABLE = "enable"
    CONVERT = "convert"
    FUSE = "fuse"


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
    stock_worst_ms: float
    ours_worst_ms: float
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


def _timed(call: Callable[[], Any], device: torch.device, calls: int = 1) -> tuple[float, Any]:
    """The seconds for one of so many calls, which follow each other as a program's do. And the last one's result."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    result = call()
    synchronize()
    return (time.perf_counter() - start) / calls, result


def _run(
    factory: Factory,
    cache: str,
    setup: Setup | None = None,
    precompiles: bool = False,
    compiles: bool = False,
    repeats: bool = False,
) -> _Run:
    os.environ["CKBUILDER_CACHE_DIR"], device = cache, default_device()
    torch.manual_seed(0)
    with device:
        model, step, sizes = factory()
    torch.backends.cudnn.benchmark = sizes is None
    if setup is Setup.ENABLE:
        enable(wait=precompiles, cpu=device.type == "cpu")
    elif setup:
        convert(model, fuse=setup is Setup.FUSE)
    if compiles:
        model.compile()
    examples = [()] if sizes is None else [(size,) for size in sizes]
    ahead = _timed(partial(precompile, step, *examples), device)[0] if precompiles else 0.0
    if repeats:
        examples *= _ROUNDS
        for _ in range(_WARM_UP_STEPS):
            step()
    is_gpu, seconds = device.type == "cuda", []
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    for example in examples:
        taken, result = _timed(partial(step, *example), device, _STEPS_PER_ROUND if repeats else 1)
        seconds.append(taken)
    peak_bytes = torch.cuda.max_memory_allocated() if is_gpu else 0
    sample = result.flatten()[:: 1 + result.numel() // _COMPARED_VALUES].double().cpu().numpy()
    return _Run(ahead, seconds, cache_info().entries, sample, peak_bytes)


def _in_fresh_process(factory: Factory, cache: str, setup: Setup | None = None, **options: bool) -> _Run:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_run, factory, cache, setup, **options).result()


def _difference(stock: _Run, ours: _Run) -> float:
    return float(np.linalg.norm(ours.sample - stock.sample) / (np.linalg.norm(stock.sample) or 1))


def time_stream(factory: Factory, setup: Setup = Setup.CONVERT) -> StreamTiming:
    """With `cudnn.benchmark` off. A converted model finds its kernels on the disk, and `enable` an empty cache."""
    with tempfile.TemporaryDirectory(prefix="ckbuilder-") as cache:
        stock = _in_fresh_process(factory, cache)
        if setup is not Setup.ENABLE:
            _in_fresh_process(factory, cache, setup, precompiles=True)
        ours = _in_fresh_process(factory, cache, setup)
    theirs, mine = ([1e3 * each for each in run.seconds] for run in (stock, ours))
    figures = mean(theirs), mean(mine), median(theirs), median(mine), theirs[0], mine[0], max(theirs), max(mine)
    return StreamTiming(len(mine), *figures, ours.kernels, _difference(stock, ours))


def time_cold_start(factory: Factory, setup: Setup = Setup.CONVERT) -> ColdTiming:
    """From an empty cache, with `cudnn.benchmark` on."""
    with tempfile.TemporaryDirectory(prefix="ckbuilder-") as cache:
        stock = _in_fresh_process(factory, cache)
        ours = _in_fresh_process(factory, cache, setup, precompiles=True)
    return ColdTiming(
        stock.seconds[0], ours.precompile_seconds, ours.seconds[0], ours.kernels, _difference(stock, ours)
    )


def time_job(factory: Factory, setup: Setup = Setup.CONVERT) -> JobTiming:
    """With `cudnn.benchmark` on."""
    with tempfile.TemporaryDirectory(prefix="ckbuilder-") as cache:
        stock = _in_fresh_process(factory, cache, repeats=True)
        compiled = _in_fresh_process(factory, cache, repeats=True, compiles=True)
        ours = _in_fresh_process(factory, cache, setup, repeats=True, precompiles=True)
    stock_ms, compiled_ms, ours_ms = (1e3 * median(run.seconds) for run in (stock, compiled, ours))
    return JobTiming(
        stock_ms, compiled_ms, ours_ms, stock.peak_bytes, ours.peak_bytes, ours.kernels, _difference(stock, ours)
    )
