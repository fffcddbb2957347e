"""A benchmark's figures: a row for each layer, and a summary for each set."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from statistics import geometric_mean

from ckbuilder.problem import Entry, Problem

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
    open_sizes: float | None = None
    """Our time with the sizes left open."""
    open_kernels: Sequence[str] = ()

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
    open_speedup: float | None = None
    open_worst_speedup: float | None = None
    """These two are with the sizes left open."""


def job_of(problem: Problem) -> str:
    """A convolution's direction, or another problem's `op`."""
    if problem.op == "normalization":
        return f"{problem.kind}_norm_{problem.direction}"
    if problem.op == "causal_conv":
        return f"causal_{problem.direction}"
    return str(getattr(problem, "direction", problem.op))


def summarise(rows: Sequence[Row]) -> list[Summary]:
    """One summary for each set's direction or operation. A sweep counts as one."""
    summaries = []
    for part in dict.fromkeys(row.part for row in rows):
        own = [row for row in rows if row.part == part]
        compared = [row for row in own if row.speedup]
        worst = min(compared, key=lambda row: row.speedup or 0.0, default=None)
        open_speedups = [row.peer / row.open_sizes for row in own if row.peer and row.open_sizes]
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
                open_speedup=_mean(open_speedups),
                open_worst_speedup=min(open_speedups, default=None),
            )
        )
    return summaries


def _mean(ratios: Sequence[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return geometric_mean(known) if known else None
