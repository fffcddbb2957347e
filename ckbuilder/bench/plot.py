"""A picture of a benchmark: each layer's speed-up, and a roofline."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from ckbuilder.bench.rows import Row
from ckbuilder.errors import ArgumentError
from ckbuilder.problem.spelling import printable, quote

_FORMATS = (".png", ".svg", ".pdf")
_MAX_LABELS = 90


def check_plot(path: Path) -> None:
    """Refuse before the benchmark what would fail after it."""
    if path.suffix.lower() not in _FORMATS or not path.parent.is_dir():
        raise ArgumentError(
            f"plot: expected a {', '.join(_FORMATS)} file in an existing folder; got {quote(str(path))}"
        )
    if find_spec("matplotlib") is None:
        raise ArgumentError("plot: needs matplotlib; install it with `pip install 'ckbuilder[plot]'`")


def _draw_layers(bars: Any, rows: Sequence[Row], colours: dict[str, str]) -> None:
    for job, colour in colours.items():
        if own := {index: row.speedup or 0.0 for index, row in enumerate(rows) if row.job == job}:
            bars.bar(list(own), [speedup - 1 for speedup in own.values()], bottom=1, color=colour, label=job)
    labels = [printable(row.name)[-40:] for row in rows] if len(rows) <= _MAX_LABELS else []
    bars.set_xticks(range(len(labels)), labels, rotation=90, fontsize=6, parse_math=False)


def _draw_sets(bars: Any, rows: Sequence[Row], colours: dict[str, str]) -> None:
    """A bar for each geometric mean, and a dot for each layer."""
    sets = list(dict.fromkeys(row.set for row in rows))
    labelled = set()
    for position, name in enumerate(sets):
        jobs = list(dict.fromkeys(row.job for row in rows if row.set == name))
        for index, job in enumerate(jobs):
            x = position + 0.27 * (index - (len(jobs) - 1) / 2)
            own = [row.speedup or 0.0 for row in rows if (row.set, row.job) == (name, job)]
            label = None if job in labelled else job
            bars.bar(x, geometric_mean(own) - 1, 0.25, bottom=1, color=colours[job], label=label)
            bars.scatter([x] * len(own), own, s=3, color="black", alpha=0.4, linewidths=0)
            labelled.add(job)
    labels = [printable(name)[-40:] for name in sets]
    bars.set_xticks(range(len(sets)), labels, rotation=40, ha="right", fontsize=8, parse_math=False)


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    figure = import_module("matplotlib.figure").Figure(figsize=(13, 5), layout="constrained")
    bars, roofline = figure.subplots(1, 2, width_ratios=(3, 2))
    figure.suptitle(printable(title), parse_math=False)
    colours = {job: f"C{index}" for index, job in enumerate(dict.fromkeys(row.job for row in rows))}

    compared = [row for row in rows if row.speedup]
    (_draw_sets if len({row.set for row in compared}) > 1 else _draw_layers)(bars, compared, colours)
    bars.axhline(1, color="black", linewidth=0.8)
    bars.set_yscale("log", base=2)
    bars.yaxis.set_major_formatter("{x:g}")
    bars.set_ylabel("speed-up over PyTorch")
    if compared:
        bars.legend()

    # A rearrangement has no arithmetic, so a set of them is drawn as bandwidth against size.
    has_flop = any(row.flop for row in rows)
    timed = [row for row in rows if row.ours and (row.flop if has_flop else row.bytes)]
    x = np.array([row.flop / row.bytes if has_flop else row.bytes for row in timed])
    amounts = np.array([row.flop if has_flop else row.bytes for row in timed]) / 1e6
    size = 36 if len(timed) <= _MAX_LABELS else 8
    roofline.scatter(x, amounts / [row.peer or np.nan for row in timed], size, "grey", marker="x", label="PyTorch")
    roofline.scatter(x, amounts / [row.ours for row in timed], size, [colours[r.job] for r in timed], label="ckbuilder")
    for matmul, copy in {(row.matmul_rate or 0.0, row.copy_rate or 0.0) for row in timed}:
        span = np.geomspace(x.min() / 2, x.max() * 2, 200)
        roof = np.minimum(span * copy, matmul) if has_flop else np.full_like(span, copy)
        roofline.plot(span, roof / 1e6, color="black", linewidth=0.8)
    roofline.set(xlabel="FLOP per byte" if has_flop else "bytes", ylabel="TFLOP/s" if has_flop else "TB/s")
    if timed:
        roofline.set(xscale="log", yscale="log")
    roofline.legend()
    figure.savefig(path, dpi=120)
