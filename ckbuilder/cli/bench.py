"""`ckbuilder bench`."""

import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ckbuilder.bench import Row, benchmark, summarise
from ckbuilder.bench.layer import peer_arrays, resolve
from ckbuilder.bench.plot import check_plot, plot
from ckbuilder.cli import options
from ckbuilder.cli.output import complain, figure, say, show_json, show_table, with_progress
from ckbuilder.problem.spelling import printable


def bench(
    source: options.Source,
    target: options.TargetName = None,
    as_json: options.AsJson = False,
    patterns: options.Filter = None,
    direction: options.Direction = None,
    dtype: options.Dtype = None,
    gemm: options.Gemm = None,
    batch: options.Batch = None,
    channels_first: options.ChannelsFirst = False,
    picture: Annotated[
        Path | None, typer.Option("--plot", help="Draw speed-ups and a roofline into this .png, .svg or .pdf file.")
    ] = None,
) -> None:
    """Time each problem beside PyTorch and the hardware's floor."""
    entries = options.read_entries(
        source, patterns, direction=direction, dtype=dtype, gemm=gemm, batch=batch, channels_first=channels_first
    )
    if picture:
        check_plot(picture)
    resolved = resolve(target)
    torch = peer_arrays(resolved).xp
    device = f"{platform.machine()} CPU" if resolved.on_host else torch.cuda.get_device_name()
    title = f"{resolved.name} ({device}), beside PyTorch {torch.__version__}"
    rows = list(with_progress(benchmark(entries, target), len(entries), "timing"))
    if as_json:
        show_json(
            target=resolved.name,
            device=device,
            peer=f"PyTorch {torch.__version__}",
            problems=[asdict(row) | {"speedup": row.speedup, "floor_share": row.floor_share} for row in rows],
            summaries=[asdict(summary) for summary in summarise(rows)],
        )
    else:
        say(title)
        _show(rows)
    if picture:
        plot(rows, title, picture)
    raise typer.Exit(int(any(row.failure for row in rows)))


def _show(rows: Sequence[Row]) -> None:
    rates = [f"copy {rate / 1e6:.3g} TB/s" for rate in {row.copy_rate for row in rows} if rate]
    rates += [f"matmul {rate / 1e6:.3g} TFLOP/s" for rate in {row.matmul_rate for row in rows} if rate]
    say(", ".join(rates))
    for summary in summarise(rows):
        say(f"\n{summary.job}", "bold")
        show_table(
            ("problem", ">count", ">ours (us)", ">peer (us)", ">speed-up", ">floor (us)", ">of floor", "kernels"),
            (
                (
                    row.name,
                    str(row.count),
                    "FAILED" if row.failure else figure(row.ours),
                    figure(row.peer),
                    figure(row.speedup, ".2f"),
                    figure(row.floor),
                    figure(row.floor_share, ".0%"),
                    ", ".join(row.kernels),
                )
                for row in rows
                if row.job == summary.job
            ),
        )
        total = f"total {summary.ours_total / 1e3:.3f} ms"
        if summary.peer_total:
            total = (
                f"speed-up {summary.speedup:.3f} (geometric mean); {total}, peer {summary.peer_total / 1e3:.3f} ms; "
                f"worst {printable(summary.worst or '')} at {summary.worst_speedup:.2f}"
            )
        failures = f"; {summary.failures} FAILED and left out" if summary.failures else ""
        say(f"{summary.job}: {total}; {figure(summary.floor_share, '.0%')} of the floor{failures}", "bold")
    for row in rows:
        for message in filter(None, (row.failure, row.note)):
            complain(f"{printable(row.name)} ({row.job}): {message}")
