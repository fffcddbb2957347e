"""`ckbuilder calibrate`."""

import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from ckbuilder.backends import Device
from ckbuilder.bench.layer import resolve
from ckbuilder.bench.rows import job_of
from ckbuilder.bench.suite import processes
from ckbuilder.calibration.fit import Models, Report, fit, observe, shipped_models
from ckbuilder.calibration.measuring import measure
from ckbuilder.calibration.sampling import MAX_MICROSECONDS, default_problems, samples
from ckbuilder.calibration.timings import TimingsFile
from ckbuilder.cli import options
from ckbuilder.cli.output import complain, figure, say, show_json, show_table, with_progress
from ckbuilder.errors import ArgumentError, DeviceError
from ckbuilder.families.common.coefficients import read_sections, user_file
from ckbuilder.problem import Problem, load_problems
from ckbuilder.targets import Target, parse_target
from ckbuilder.tuning.declared import bind_usual
from ckbuilder.tuning.trials import check_usable, local_device

_MAX_MINUTES = 24 * 60
_MAX_FAILURES_IN_A_ROW = 5


def calibrate(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROBLEMS]...",
            help="Files, MIOpenDriver lines or bundled names. Default: the bundled sets and a seeded sweep.",
        ),
    ] = None,
    target: options.TargetName = None,
    as_json: options.AsJson = False,
    minutes: Annotated[float, typer.Option(help="How long to time kernels. With 0 it only fits, with no GPU.")] = 30,
    timings: Annotated[
        Path | None, typer.Option(help="The JSON-lines file to add timings to, and to fit. Default: in the cache.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The coefficients' file. Default: where later builds look for it.")
    ] = None,
) -> None:
    """Time kernels of every family, and refit the cost models."""
    if not 0 <= minutes <= _MAX_MINUTES:
        raise ArgumentError(f"minutes: expected 0 to {_MAX_MINUTES}; got {minutes}")
    if sources and not minutes:
        raise ArgumentError("--minutes 0 fits every timing in the file, so it takes no PROBLEMS")
    if find_spec("scipy") is None:
        raise ArgumentError("fitting needs SciPy; install it with `pip install 'ckbuilder[calibrate]'`")
    named = None if target is None else parse_target(target)
    file = TimingsFile(timings or user_file(resolve(target)).with_suffix(".timings.jsonl"))
    if out and (out.is_dir() or not out.parent.is_dir() or out.resolve() == file.path.resolve()):
        raise ArgumentError(f"out: expected a file other than the timings', in a folder that exists; got {out}")
    if file.unreadable_lines:
        skipped = file.unreadable_lines[:10]
        complain(f"warning: {file.path}: skipped lines that are damaged or of a later version: {skipped}")

    failed = False
    if minutes:
        problems = [entry.problem for source in sources or () for entry in load_problems(source)]
        failed = _add_timings(file, problems, *local_device(named), minutes)
    elif named and file.target and named.on_device(file.target) is None:
        raise ArgumentError(f"target: {file.path} has timings of {file.target.name}; got {named.name}")

    observations = observe(file.problems.values(), file.target) if file.target else []
    if not (file.target and observations):
        raise ArgumentError(f"timings: {file.path} has none to fit")
    unlisted = sum(len(x.timings) for x in file.problems.values()) - sum(len(x.points) for x in observations)
    if unlisted:
        complain(f"warning: left out {unlisted} timings of configurations that this release cannot make")
    models, reports = fit(observations, shipped_models(file.target))
    out = out or user_file(file.target)
    _write(out, models)

    if as_json:
        show_json(target=file.target.name, timings=str(file.path), file=str(out), models=list(map(asdict, reports)))
    else:
        _show(reports)
        say(f"timings are in {file.path}")
        is_in_force = out.resolve() == user_file(file.target).resolve()
        use = "later builds use them" if is_in_force else f"to use them, copy it to {user_file(file.target)}"
        say(f"coefficients are in {out}; {use}")
    raise typer.Exit(int(failed))


def _add_timings(file: TimingsFile, named: Sequence[Problem], target: Target, device: Device, minutes: float) -> bool:
    """Time the named problems, or else the default ones, that the file lacks. Returns whether any candidate failed."""
    if target.on_host and not named:
        raise ArgumentError("the default problems need a GPU; for the host, name a file of small ones")
    for problem in named:
        bind_usual(problem, target)  # It refuses open sizes, before any time is spent.
    file.check_target(target)
    file.check_writable()
    deadline = time.monotonic() + 60 * minutes
    left = [problem for problem in named or default_problems() if problem not in file.problems]
    timed_families = {timing.family for each in file.problems.values() for timing in each.timings}
    chosen = samples(left, target, timed_families, math.inf if named else MAX_MICROSECONDS)

    failed, failures_in_a_row = False, 0
    with processes() as compilers:
        for timed in with_progress(measure(chosen, target, device, compilers), len(left), f"for {minutes:g} minutes"):
            if timed.timings:
                file.add(timed)
            for reason in timed.rejected:
                complain(f"{job_of(timed.problem)}: rejected {reason}")
            failed |= bool(timed.rejected)
            try:
                check_usable(target, device)
            except DeviceError as error:
                file.add(timed)  # With this line, the next run does not meet the same fault.
                raise DeviceError(f"{error}\nRun the command again to go on after that problem") from None
            failures_in_a_row = 0 if timed.timings else failures_in_a_row + 1
            if failures_in_a_row == _MAX_FAILURES_IN_A_ROW:
                raise DeviceError(f"no kernel ran for {failures_in_a_row} problems in a row: try `ckbuilder doctor`")
            if time.monotonic() > deadline:
                break
    return failed


def _write(path: Path, models: Models) -> None:
    """The file appears by rename, so that no build reads half of it."""
    sections = {name: {key: float(f"{x:.5g}") for key, x in asdict(model).items()} for name, model in models.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(json.dumps(sections, indent=2) + "\n", encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    read_sections.cache_clear()


def _show(reports: Sequence[Report]) -> None:
    def row(report: Report) -> Iterator[str]:
        yield from (report.model, str(report.problems), str(report.timings))
        for name in ("error", "regret", "worst_regret"):
            yield from (figure(getattr(score, name), ".1%") for score in (report.before, report.after))
        yield "refitted" if report.is_refitted else "kept"

    pairs = (">error", ">after", ">regret", ">after", ">worst", ">after")
    show_table(("model", ">problems", ">timings", *pairs, "values"), (list(row(each)) for each in reports))
