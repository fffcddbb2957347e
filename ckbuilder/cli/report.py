"""`ckbuilder report`, and the tables of `bench`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ckbuilder.bench import Row, summarise
from ckbuilder.bench.plot import check_plot, plot
from ckbuilder.bench.record import Record
from ckbuilder.cli import options
from ckbuilder.cli.output import complain_about, figure, say, show_json, show_table
from ckbuilder.errors import ProblemFileError
from ckbuilder.problem.spelling import printable


def report(
    path: Annotated[Path, typer.Argument(metavar="RECORD", help="A file that `bench --record` wrote.")],
    as_json: options.AsJson = False,
    layers: Annotated[bool, typer.Option("--layers", help="Show every layer too.")] = False,
    picture: options.Plot = None,
) -> None:
    """Sum up a recorded benchmark. Needs no GPU."""
    if picture:
        check_plot(picture)
    record = Record(path)
    if not record.rows:
        raise ProblemFileError(f"{path}: expected the rows of `bench --record`; found none")
    present(record.machine, list(record.rows.values()), as_json, picture, layers)


def present(machine: dict[str, str], rows: Sequence[Row], as_json: bool, picture: Path | None, layers: bool) -> None:
    title = f"{machine.get('target')} ({machine.get('device')}), beside {machine.get('peer')}"
    title += f", {machine['selection']}" if "selection" in machine else ""
    if as_json:
        show_json(
            **machine,
            problems=[asdict(row) | {"speedup": row.speedup, "floor_share": row.floor_share} for row in rows],
            summaries=[asdict(summary) for summary in summarise(rows)],
        )
    else:
        say(title)
        rates = {f"copy {row.copy_rate / 1e6:.3g} TB/s" for row in rows if row.copy_rate}
        kinds = (("tf32" if "+tf32" in row.set else row.dtype, row.matmul_rate) for row in rows)
        rates |= {f"{kind} matmul {rate / 1e6:.4g} TFLOP/s" for kind, rate in kinds if rate}
        if rates:
            say(", ".join(sorted(rates)))
        for part in dict.fromkeys(row.part for row in rows if layers):
            say(f"\n{printable(', '.join(part))}", "bold")
            _show_layers([row for row in rows if row.part == part])
        _show_summaries(rows)
        complain_about((row.name, row.job, message) for row in rows for message in (row.failure, row.note))
    if picture:
        plot(rows, title, picture)
    raise typer.Exit(int(any(row.failure for row in rows)))


def _show_columns(rows: Sequence[dict[str, str]]) -> None:
    """Leaves out the columns that hold nothing."""
    headers = [header for header in rows[0] if any(row[header] != "-" for row in rows)]
    show_table(headers, ([row[header] for header in headers] for row in rows))


def _show_layers(rows: Sequence[Row]) -> None:
    is_mixed = len({(row.job, row.dtype, row.layout) for row in rows}) > 1
    _show_columns(
        [
            {
                "problem": row.name,
                "kind": f"{row.job} {row.dtype} {row.layout}" if is_mixed else "-",
                ">count": str(row.count),
                ">ours (us)": "FAILED" if row.failure else figure(row.ours),
                ">peer (us)": figure(row.peer),
                ">speed-up": figure(row.speedup, ".2f"),
                ">open sizes (us)": figure(row.open_sizes),
                ">cuDNN fused (us)": figure(row.fused_peer),
                ">floor (us)": figure(row.floor),
                ">of floor": figure(row.floor_share, ".0%"),
                "kernels": ", ".join(row.kernels),
            }
            for row in rows
        ]
    )


def _show_summaries(rows: Sequence[Row]) -> None:
    say("\nSpeed-ups are geometric means. Totals are weighted by count. Failed layers are left out.", "bold")
    _show_columns(
        [
            {
                "set": each.set,
                "job": each.job,
                ">layers": str(each.layers),
                ">FAILED": str(each.failures or "-"),
                ">speed-up": figure(each.speedup, ".2f"),
                ">open sizes": figure(each.open_speedup, ".2f"),
                ">open, worst": figure(each.open_worst_speedup, ".2f"),
                ">over cuDNN fused": figure(each.fused_speedup, ".2f"),
                ">ours (ms)": figure(each.ours_total / 1e3 or None, ".3f"),
                ">peer (ms)": figure(each.peer_total and each.peer_total / 1e3, ".3f"),
                ">total": figure(each.peer_total and each.peer_total / each.ours_total, ".2f"),
                ">of floor": figure(each.floor_share, ".0%"),
                ">worst": figure(each.worst_speedup, ".2f"),
                "worst layer": each.worst or "-",
            }
            for each in summarise(rows)
        ]
    )
