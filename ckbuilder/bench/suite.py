"""Building a set of layers in parallel, and benchmarking them."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

from ckbuilder.backends import compile_kernels
from ckbuilder.backends.code import cores
from ckbuilder.backends.service import compile_pool
from ckbuilder.bench.layer import Layer, peer_arrays, resolve
from ckbuilder.bench.rows import Row
from ckbuilder.binding import bind
from ckbuilder.builder import ConvolutionBuilder
from ckbuilder.errors import DeviceError
from ckbuilder.instance import Instance
from ckbuilder.problem import Entry, Problem
from ckbuilder.selection.plan_cache import choose_for_class
from ckbuilder.targets import Target
from ckbuilder.tuning.batches import describe
from ckbuilder.tuning.declared import dense_arguments, usual_form, with_open_sizes

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R | str]:
    """Each item's result, or the message of its failure. For builds: compilers run outside the interpreter's lock."""

    def attempt(item: T) -> R | str:
        try:
            return function(item)
        except Exception as error:
            return describe(error)

    with compile_pool() as pool:
        return list(pool.map(attempt, items))


def build_all(entries: Sequence[Entry], target: str | None, bundle: Path | None = None) -> list[Any]:
    """An instance for each entry, or the message of its failure."""
    return in_parallel(lambda entry: ConvolutionBuilder(entry.problem, target).build(bundle=bundle), entries)


@contextmanager
def processes() -> Iterator[Executor]:
    """Workers that share no interpreter's lock with the caller, inherit no GPU context, and yield their cores to it."""
    pool = ProcessPoolExecutor(cores(), get_context("spawn"), os.nice, (10,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _fill_cache(problem: Problem, target: Target, open_sizes: bool) -> None:
    """Plans and compiles the calls that `_measure` will make."""
    arguments = dense_arguments(problem, target, usual_form(problem))
    calls = [(problem, arguments), (problem, replace(arguments, out=None))]
    calls += [(with_open_sizes(problem), arguments)] if open_sizes else []
    for each, given in calls:
        compile_kernels(choose_for_class(bind(each, target.fp8, given), given, target, None)[0].kernels, target)


def benchmark(
    entries: Sequence[Entry], target: str | None = None, executor: Executor | None = None, open_sizes: bool = False
) -> Iterator[Row]:
    """Check and time each layer beside the peer. A failure ends only its own row, unless it takes the GPU with it.

    The executor starts at once to compile into the cache, ahead of the timing. Equal problems are measured once.
    With `open_sizes` each is also checked and timed with its sizes left open.
    """
    resolved, pool = resolve(target), executor or ThreadPoolExecutor(cores())
    problems = dict.fromkeys(entry.problem for entry in entries)
    compiled = {problem: pool.submit(_fill_cache, problem, resolved, open_sizes) for problem in problems}
    if executor is None:
        pool.shutdown(wait=False)
    return _rows(entries, resolved, compiled, open_sizes)


def _rows(
    entries: Sequence[Entry], target: Target, compiled: dict[Problem, Future[None]], open_sizes: bool
) -> Iterator[Row]:
    measured: dict[Problem, Row] = {}
    try:
        arrays = peer_arrays(target)
        if target.on_host:  # Compilers would take the cores that are being timed.
            wait(compiled.values())
        for entry in entries:
            row = measured.get(entry.problem)
            if row is None:
                row = measured[entry.problem] = Row.of(entry)
                try:
                    _measure(row, Layer(entry.problem, target.name), compiled[entry.problem], open_sizes)
                except Exception as error:
                    row.failure = describe(error)
            yield replace(row, name=entry.name, count=entry.count)
            if row.failure and arrays.on_gpu:
                try:
                    arrays.xp.cuda.synchronize()
                except RuntimeError as error:
                    raise DeviceError(f"the GPU is unusable after {entry.name} ({row.job}): {error}") from None
    finally:
        for future in compiled.values():
            future.cancel()


def _measure(row: Row, layer: Layer, compiled: Future[None], open_sizes: bool) -> None:
    row.flop, row.bytes, row.floor, row.copy_rate = layer.flop, layer.bytes, layer.floor, layer.copy_rate
    row.matmul_rate = layer.matmul_rate if layer.flop else None
    try:
        row.peer = layer.time_peer()
        row.note = "" if layer.is_plain or row.peer is None else "the peer computes only the plain operation"
        row.fused_peer = layer.time_fused_peer()
    except Exception as error:
        row.note = f"the {'fused ' * bool(row.peer)}peer failed: {describe(error)}"
    wait([compiled])  # If that failed, the run below says why.
    # `build` would compile a grouped GEMM's list form too.
    instance = Instance(layer.problem, layer.target, None)
    row.failure = layer.check(instance)
    row.kernels = list(instance.kernel_names())
    if not row.failure:
        row.check, row.ours = layer.judge, layer.time(instance)
    if open_sizes and not row.failure:
        instance = Instance(with_open_sizes(layer.problem), layer.target, None)
        row.failure = layer.check(instance)
        row.open_kernels = list(instance.kernel_names())
        row.open_sizes = None if row.failure else layer.time_into_out(instance)
