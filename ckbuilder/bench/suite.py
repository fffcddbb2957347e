"""Benchmarking a set of layers, and summing it up."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, TypeVar

from ckbuilder.backends.code import cores
from ckbuilder.bench.layer import Layer, peer_arrays, resolve
from ckbuilder.builder import ConvolutionBuilder
from ckbuilder.errors import CkBuilderError
from ckbuilder.problem import Entry, Problem

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Row:
    """One layer's outcome. Times are in microseconds, and rates are per microsecond."""

    name: str
    job: str
    count: int
    kernels: Sequence[str] = ()
    ours: float | None = None
    peer: float | None = None
    floor: float | None = None
    flop: int = 0
    bytes: int = 0
    matmul_rate: float | None = None
    copy_rate: float | None = None
    failure: str = ""
    note: str = ""

    @property
    def speedup(self) -> float | None:
        return self.peer / self.ours if self.peer and self.ours else None

    @property
    def floor_share(self) -> float | None:
        return self.floor / self.ours if self.floor and self.ours else None


@dataclass(frozen=True)
class Summary:
    """A set's figures. Those that involve the peer are over the layers that have both times."""

    job: str
    layers: int
    failures: int
    speedup: float | None
    """The geometric mean of the peer's time over ours."""
    ours_total: float
    """Weighted by count, as is the peer's."""
    peer_total: float | None
    worst: str | None
    worst_speedup: float | None
    floor_share: float | None


def job_of(problem: Problem) -> str:
    """A convolution's direction, or another problem's `op`."""
    return str(getattr(problem, "direction", problem.op))


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, CkBuilderError) else f"{type(error).__name__}: {error}"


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


def build_all(entries: Sequence[Entry], target: str | None) -> list[Any]:
    """An instance for each entry, or the message of its failure."""
    return in_parallel(lambda entry: ConvolutionBuilder(entry.problem, target).build(), entries)


def benchmark(entries: Sequence[Entry], target: str | None = None) -> Iterator[Row]:
    """Compile everything, then check and time each layer beside the peer. A failure ends only its own row."""
    peer_arrays(resolve(target))  # Fail before compiling.
    for entry, instance in zip(entries, build_all(entries, target), strict=True):
        row = Row(entry.name, job_of(entry.problem), entry.count)
        if isinstance(instance, str):
            row.failure = instance
        else:
            try:
                _measure(row, Layer(entry.problem, target), instance)
            except Exception as error:
                row.failure = describe(error)
        yield row


def _measure(row: Row, layer: Layer, instance: Any) -> None:
    row.flop, row.bytes, row.floor, row.copy_rate = layer.flop, layer.bytes, layer.floor, layer.copy_rate
    row.matmul_rate = layer.matmul_rate if layer.flop else None
    try:
        row.peer = layer.time_peer()
        row.note = "" if layer.is_plain or row.peer is None else "the peer computes only the plain operation"
    except Exception as error:
        row.note = f"the peer failed: {describe(error)}"
    row.failure = layer.check(instance)
    row.kernels = list(instance.kernel_names())
    if not row.failure:
        row.ours = layer.time(instance)


def summarise(rows: Sequence[Row]) -> list[Summary]:
    """One summary for each direction or operation among the rows."""
    summaries = []
    for job in dict.fromkeys(row.job for row in rows):
        own = [row for row in rows if row.job == job]
        compared = [row for row in own if row.speedup]
        worst = min(compared, key=lambda row: row.speedup or 0.0, default=None)
        summaries.append(
            Summary(
                job=job,
                layers=len(own),
                failures=sum(bool(row.failure) for row in own),
                speedup=_mean([row.speedup for row in own]),
                ours_total=sum(row.count * (row.ours or 0.0) for row in compared or own),
                peer_total=sum(row.count * (row.peer or 0.0) for row in compared) or None,
                worst=worst.name if worst else None,
                worst_speedup=worst.speedup if worst else None,
                floor_share=_mean([row.floor_share for row in own]),
            )
        )
    return summaries


def _mean(ratios: list[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return geometric_mean(known) if known else None
