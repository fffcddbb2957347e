"""`ckbuilder run`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ckbuilder.bench import time_run
from ckbuilder.bench.layer import resolve
from ckbuilder.bench.rows import job_of
from ckbuilder.bench.suite import build_all
from ckbuilder.cli import options
from ckbuilder.cli.output import complain_about, figure, say, show_json, show_table, with_progress
from ckbuilder.problem import Entry
from ckbuilder.reference import arrays_for, make_case
from ckbuilder.tuning.batches import describe
from ckbuilder.tuning.declared import usual_form


def run(
    source: options.Source,
    variation: options.Variation,
    target: options.TargetName = None,
    as_json: options.AsJson = False,
    bundle: Annotated[Path | None, typer.Option(help="Run from this folder, which `compile` made.")] = None,
) -> None:
    """Run each problem, check it against float64, and time it."""
    entries = variation.read(source)
    outcomes = list(with_progress(_outcomes(entries, target, bundle), len(entries), "running"))
    failed = [outcome for outcome in outcomes if outcome["failure"]]
    if as_json:
        show_json(target=resolve(target).name, problems=outcomes)
    else:
        show_table(
            ("problem", "job", "result", ">error", ">time (us)", "kernels"),
            (
                (
                    each["name"],
                    each["job"],
                    "FAILED" if each["failure"] else "ok",
                    figure(each["error"], ".1e"),
                    figure(each["microseconds"]),
                    ", ".join(each["kernels"]),
                )
                for each in outcomes
            ),
        )
        say(f"{len(outcomes) - len(failed)} of {len(outcomes)} correct on {resolve(target).name}")
        complain_about((each["name"], each["job"], each["failure"]) for each in failed)
    raise typer.Exit(int(bool(failed)))


def _outcomes(entries: Sequence[Entry], target: str | None, bundle: Path | None) -> Iterator[dict[str, Any]]:
    resolved = resolve(target)
    arrays = arrays_for(resolved)

    def measure(entry: Entry, instance: Any) -> dict[str, Any]:
        case = make_case(entry.problem, resolved.name, arrays=arrays, form=usual_form(entry.problem))
        verdict = case.check(instance)
        return {
            "kernels": list(instance.kernel_names()),
            "failure": verdict.complaint,
            "error": verdict.error if math.isfinite(verdict.error) else None,
            "microseconds": time_run(case, instance) if verdict else None,
        }

    for entry, instance in zip(entries, build_all(entries, target, bundle), strict=True):
        try:
            found = {"failure": instance} if isinstance(instance, str) else measure(entry, instance)
        except Exception as error:
            found = {"failure": describe(error)}
        yield {
            "name": entry.name,
            "job": job_of(entry.problem),
            "kernels": [],
            "error": None,
            "microseconds": None,
            **found,
        }
