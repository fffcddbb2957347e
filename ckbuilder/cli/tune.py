"""`ckbuilder tune` and `ckbuilder compile`."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import typer

from ckbuilder.bench.rows import job_of
from ckbuilder.bench.suite import processes
from ckbuilder.cli import options
from ckbuilder.cli.output import complain, complain_about, figure, say, show_json, show_table, with_progress
from ckbuilder.errors import ArgumentError
from ckbuilder.problem import Entry
from ckbuilder.problem.spelling import quote
from ckbuilder.selection.winners import tuning_file, unreadable_lines
from ckbuilder.tuning.batches import Outcome, compile_each, tune_each

Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use the workers of this Dask scheduler, one for each GPU.")
]


@contextmanager
def _workers(scheduler: str | None) -> Iterator[Executor]:
    if scheduler is None:
        with processes() as pool:
            yield pool
        return
    if find_spec("distributed") is None:
        raise ArgumentError("scheduler: needs Dask; install it with `pip install 'ckbuilder[dask]'`")
    try:
        client = import_module("distributed").Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"scheduler: found none at {quote(scheduler)}: {error}") from None
    with client:
        yield client.get_executor(pure=False)


def _collect(entries: Sequence[Entry], outcomes: Iterable[Outcome], description: str) -> list[dict[str, Any]]:
    total = len({entry.problem for entry in entries})
    found = {outcome.problem: vars(outcome) for outcome in with_progress(outcomes, total, description)}
    rows = [{"name": entry.name, "job": job_of(entry.problem), **found[entry.problem]} for entry in entries]
    for row in rows:
        del row["problem"]
    complain_about((row["name"], row["job"], row["failure"]) for row in rows)
    complain_about((row["name"], row["job"], f"rejected {each}") for row in rows for each in row["rejected"])
    return rows


def tune(
    source: options.Source,
    variation: options.Variation,
    target: options.TargetName = None,
    as_json: options.AsJson = False,
    open_sizes: Annotated[
        bool, typer.Option("--open-sizes", help="Tune for descriptors that leave batch and image open.")
    ] = False,
    scheduler: Scheduler = None,
) -> None:
    """Time each problem's best candidates, and keep the winners."""
    entries = variation.read(source)
    if skipped := unreadable_lines():
        complain(f"warning: {tuning_file()}: skipped lines that are damaged or of a later version: {skipped[:10]}")
    with _workers(scheduler) as pool:
        timers, compilers = (pool, None) if scheduler else (None, pool)
        outcomes = tune_each([each.problem for each in entries], target, open_sizes, timers, compilers)
        rows = _collect(entries, outcomes, "tuning")
    for row in rows:
        row["loss"] = row["default_microseconds"] and row["default_microseconds"] / row["microseconds"] - 1
    losses = [row["loss"] for row in rows if row["loss"] is not None]
    mean = geometric_mean(1 + loss for loss in losses) - 1 if losses else None
    if as_json:
        show_json(file=str(tuning_file()), problems=rows, default_loss=mean)
    else:
        show_table(
            ("problem", "job", ">default (us)", ">winner (us)", ">default loses", "winner"),
            (
                (
                    row["name"],
                    row["job"],
                    figure(row["default_microseconds"]),
                    "FAILED" if row["failure"] else figure(row["microseconds"]),
                    figure(row["loss"], ".1%"),
                    row["kernel"],
                )
                for row in rows
            ),
        )
        if losses:
            say(f"the default takes {mean:.1%} longer than the winner (geometric mean), at worst {max(losses):.1%}")
        say(f"winners are in {tuning_file()}")
    raise typer.Exit(int(any(row["failure"] for row in rows)))


def compile_bundle(
    source: options.Source,
    variation: options.Variation,
    target: Annotated[str, typer.Option(help="gfx942, sm_90, host and so on.")],
    out: Annotated[Path, typer.Option(help="The bundle's folder. What it holds already is kept.")],
    as_json: options.AsJson = False,
    units: Annotated[int | None, typer.Option(help="The device's compute units. Default: the usual count.")] = None,
    scheduler: Scheduler = None,
) -> None:
    """Compile a bundle that runs without a compiler. Needs no GPU."""
    entries = variation.read(source)
    with _workers(scheduler) as pool:
        outcomes = compile_each([each.problem for each in entries], target, out, units, pool)
        rows = _collect(entries, outcomes, "compiling")
    done = sum(not row["failure"] for row in rows)
    if as_json:
        show_json(problems=[{key: row[key] for key in ("name", "job", "kernel", "failure")} for row in rows])
    else:
        show_table(("problem", "job", "kernel"), ((x["name"], x["job"], x["kernel"] or "FAILED") for x in rows))
        say(f"{done} of {len(rows)} are in {out}")
    raise typer.Exit(int(done < len(rows)))
