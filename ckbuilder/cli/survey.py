"""`ckbuilder survey`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from ckbuilder import __version__
from ckbuilder.cli import options
from ckbuilder.cli.output import complain, say
from ckbuilder.cli.redaction import Redactor
from ckbuilder.errors import ArgumentError
from ckbuilder.json_lines import pieces
from ckbuilder.problem import load_problems
from ckbuilder.targets import parse_target

_FORMAT = {"format": "ckbuilder survey", "version": 1}
_PROGRAM = (sys.executable, "-m", "ckbuilder")
_BENCHMARK = ("resnet50+all", "depthwise+forward", "moe")
_MAX_MINUTES = 24 * 60
_HUNG_MINUTES = 60.0
"""A step that takes this much longer than it was asked to is stopped."""
_MAX_LINES = 2000


def survey(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROBLEMS]...",
            help="What to time. Their names and sizes go into the file. Default: bundled sets, which need a GPU.",
        ),
    ] = None,
    target: options.TargetName = None,
    minutes: Annotated[float, typer.Option(help="How long to time kernels for the cost models.")] = 10,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("ckbuilder-survey.json"),
) -> None:
    """Run doctor, a short benchmark and calibration, and write one file to send to the maintainers."""
    sources = sources or []
    if not 0 < minutes <= _MAX_MINUTES:
        raise ArgumentError(f"minutes: expected more than 0, and at most {_MAX_MINUTES}; got {minutes}")
    on_host = target is not None and parse_target(target).on_host
    for source in sources:
        load_problems(source)
    if out.exists() or not out.parent.is_dir():
        raise ArgumentError(f"out: expected a new file in a folder that exists; got {out}")
    redact = Redactor(filter(os.path.exists, sources))
    steps: dict[str, dict[str, Any]] = {}

    def save() -> None:
        contents = _FORMAT | {"ckbuilder": __version__, "steps": redact(steps)}
        out.write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")

    save()
    with tempfile.TemporaryDirectory(prefix="ckbuilder-survey-") as folder:
        record, timings, coefficients = (Path(folder, name) for name in ("record", "timings", "coefficients"))
        fitting = ["--minutes", str(minutes), "--timings", str(timings), "--out", str(coefficients)]
        commands = {
            "doctor": ([], [], 0.0),
            "bench": (["--record", str(record), "--", *(sources or _BENCHMARK)], [record], 0.0),
            "calibrate": ([*fitting, "--", *sources], [timings, coefficients], minutes),
        }
        for name, (words, files, asked_minutes) in commands.items():
            say(f"running {name}")
            if name != "doctor" and on_host and not sources:
                step = {"failure": "not run, since the default problems need a GPU; for the host, name small ones"}
            else:
                step = _run([name, *(["--target", target] if target else []), *words], asked_minutes + _HUNG_MINUTES)
            steps[name] = step | {path.name: _read_objects(path) for path in files if path.exists()}
            save()
            if step["failure"]:
                complain(f"{name} failed: {step['failure']}")
            on_host |= "target: host" in step.get("output", ())  # That is `doctor`, if it found no usable GPU.
    say(f"Read {out}, and send it to the maintainers, even if a step failed.", "bold")
    raise typer.Exit(int(any(step["failure"] for step in steps.values())))


def _run(words: Sequence[str], limit_minutes: float) -> dict[str, Any]:
    """Each command has a process of its own, since a GPU's memory fault ends the process that caused it."""
    start = time.monotonic()
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [*_PROGRAM, *words], stdin=subprocess.DEVNULL, stdout=output, stderr=errors, start_new_session=True
        )
        try:
            failure = _explain(process.wait(60 * limit_minutes))
        except subprocess.TimeoutExpired:
            failure = f"stopped after {limit_minutes:g} minutes"
        finally:
            with suppress(ProcessLookupError):  # The command's compiling workers go with it.
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # A process that hangs in the driver cannot be killed.
                process.wait(10)
        step: dict[str, Any] = {"failure": failure, "seconds": round(time.monotonic() - start)}
        for name, file in (("output", output), ("errors", errors)):
            file.seek(0)
            step[name] = file.read().decode(errors="replace").splitlines()[-_MAX_LINES:]
    return step


def _explain(status: int) -> str:
    if status < 0:
        return f"ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exit status {status}" if status else ""


def _read_objects(path: Path) -> list[Any]:
    """The file's JSON objects, without the torn one that a killed command may leave."""
    return [json.loads(piece.data) for piece in pieces(path.read_bytes()) if piece.is_whole]
