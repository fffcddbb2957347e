"""Benchmarking a set of layers, and summing it up."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import sha256
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean
from typing import Any, TypeVar

from ckbuilder.backends import compile_kernel
from ckbuilder.backends.code import cores
from ckbuilder.bench.layer import Layer, peer_arrays, resolve
from ckbuilder.builder import ConvolutionBuilder
from ckbuilder.errors import DeviceError
from ckbuilder.instance import Instance
from ckbuilder.problem import Entry, Problem
from ckbuilder.selection import choose
from ckbuilder.targets import Target
from ckbuilder.tuning.batches import describe
from ckbuilder.tuning.declared import bind_usual
from ckbuilder.tuning.winners import ranked

T = TypeVar("T")
R = TypeVar("R")

SWEEP = "sweep, seed "


@dataclass
class Row:
    """One layer's outcome. Times are in microseconds, and rates are per microsecond."""

    name: str
    job: str
    count: int
    set: str = ""
    dtype: str = ""
    layout: str = ""
    digest: str = ""
    """Of the whole problem, since a name may be used again for another."""
    kernels: Sequence[str] = ()
    ours: float | None = None
    peer: float | None = None
    fused_peer: float | None = None
    floor: float | None = None
    flop: int = 0
    bytes: int = 0
    matmul_rate: float | None = None
    copy_rate: float | None = None
    check: str = ""
    """What the result agreed with: `peer` or `float64`."""
    failure: str = ""
    note: str = ""

    @staticmethod
    def of(entry: Entry, set_name: str = "") -> "Row":
        problem = entry.problem
        digest = sha256(problem.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:8]
        return Row(entry.name, job_of(problem), entry.count, set_name, str(problem.dtype), str(problem.layout), digest)

    @property
    def key(self) -> tuple[str, ...]:
        return self.set, self.name, self.job, self.digest

    @property
    def part(self) -> tuple[str, str]:
        """What it is summed up with."""
        return self.set, "all" if self.set.startswith(SWEEP) else self.job

    @property
    def speedup(self) -> float | None:
        return self.peer / self.ours if self.peer and self.ours else None

    @property
    def floor_share(self) -> float | None:
        return self.floor / self.ours if self.floor and self.ours else None


@dataclass(frozen=True)
class Summary:
    """A set's figures. Those that involve the peer are over the layers that have both times."""

    set: str
    job: str
    layers: int
    failures: int
    speedup: float | None
    """The geometric mean of the peer's time over ours."""
    fused_speedup: float | None
    """The same for cuDNN's fused call."""
    ours_total: float
    """Weighted by count, as is the peer's."""
    peer_total: float | None
    worst: str | None
    worst_speedup: float | None
    floor_share: float | None


def job_of(problem: Problem) -> str:
    """A convolution's direction, or another problem's `op`."""
    return str(getattr(problem, "direction", problem.op))


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R | str]:
    """Each item's result, or the message of its failure. For builds: compilers run outside the interpreter's lock."""

    def attempt(item: T) -> R | str:
        try:
            return function(item)
        except Exception as error:
            return describe(error)

    pool = ThreadPoolExecutor(cores())
    try:
        return list(pool.map(attempt, items))
    finally:
        pool.shutdown(cancel_futures=True)  # So that Ctrl-C does not wait for the queue.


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


def _fill_cache(problem: Problem, target: Target) -> None:
    for kernel in choose(bind_usual(problem, target), target, ranking=ranked).kernels:
        compile_kernel(kernel, target)


def benchmark(entries: Sequence[Entry], target: str | None = None, executor: Executor | None = None) -> Iterator[Row]:
    """Check and time each layer beside the peer. A failure ends only its own row, unless it takes the GPU with it.

    The executor starts at once to compile into the cache, ahead of the timing. Equal problems are measured once.
    """
    resolved, pool = resolve(target), executor or ThreadPoolExecutor(cores())
    problems = dict.fromkeys(entry.problem for entry in entries)
    compiled = {problem: pool.submit(_fill_cache, problem, resolved) for problem in problems}
    if executor is None:
        pool.shutdown(wait=False)
    return _rows(entries, resolved, compiled)


def _rows(entries: Sequence[Entry], target: Target, compiled: dict[Problem, Future[None]]) -> Iterator[Row]:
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
                    _measure(row, Layer(entry.problem, target.name), compiled[entry.problem])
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


def _measure(row: Row, layer: Layer, compiled: Future[None]) -> None:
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


def summarise(rows: Sequence[Row]) -> list[Summary]:
    """One summary for each set's direction or operation. A sweep counts as one."""
    summaries = []
    for part in dict.fromkeys(row.part for row in rows):
        own = [row for row in rows if row.part == part]
        compared = [row for row in own if row.speedup]
        worst = min(compared, key=lambda row: row.speedup or 0.0, default=None)
        summaries.append(
            Summary(
                *part,
                layers=len(own),
                failures=sum(bool(row.failure) for row in own),
                speedup=_mean([row.speedup for row in own]),
                fused_speedup=_mean([row.fused_peer / row.ours for row in own if row.fused_peer and row.ours]),
                ours_total=sum(row.count * (row.ours or 0.0) for row in compared or own),
                peer_total=sum(row.count * (row.peer or 0.0) for row in compared) or None,
                worst=worst.name if worst else None,
                worst_speedup=worst.speedup if worst else None,
                floor_share=_mean([row.floor_share for row in own]),
            )
        )
    return summaries


def _mean(ratios: Sequence[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return geometric_mean(known) if known else None
