"""The timings file: a line of JSON for each problem, appended as soon as the problem is measured."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, PositiveFloat, PositiveInt, ValidationError

from ckbuilder.errors import ArgumentError, ProblemFileError
from ckbuilder.families.base import Settings
from ckbuilder.json_lines import append_lines, pieces
from ckbuilder.problem import Problem, parse_problem
from ckbuilder.targets import Target, parse_target

_LINE_START = b'{"version":1,'


class Timing(BaseModel, frozen=True, defer_build=True, allow_inf_nan=False):
    family: str
    settings: Settings
    microseconds: PositiveFloat


class TimedProblem(BaseModel, frozen=True, defer_build=True):
    """One line. Each stands alone, so that files of one kind of device can be joined with `cat`."""

    version: Literal[1]
    target: str
    units: PositiveInt
    problem: Annotated[Problem, BeforeValidator(parse_problem)]
    timings: tuple[Timing, ...]
    rejected: tuple[str, ...] = ()
    """Why other candidates have no time: they failed to compile or to run, or gave a wrong result."""


class TimingsFile:
    """The timings of one kind of device. Of several lines for a problem, the last holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problems: dict[Problem, TimedProblem] = {}
        self.unreadable_lines: list[int] = []
        """The numbers of those that are torn, mistyped or of a later version."""
        self.target: Target | None = None
        """None until the file has a line."""
        try:
            data = path.read_bytes() if path.exists() else b""
        except OSError as error:
            raise ProblemFileError(f"cannot read the timings: {error}") from None
        self._read(data)

    def _read(self, data: bytes) -> None:
        for number, line in enumerate(data.splitlines(), 1):
            for piece in pieces(line):
                try:
                    timed = TimedProblem.model_validate_json(piece.data)
                    target = replace(parse_target(timed.target), multiprocessors=timed.units)
                except (ValidationError, ArgumentError):
                    self.unreadable_lines += [number] * (number not in self.unreadable_lines[-1:])
                else:
                    self.check_target(target)
                    self.problems[timed.problem] = timed
        # A run that was killed in its first line can resume, but nothing is appended to a file of another kind.
        if self.unreadable_lines and not self.problems and not _LINE_START.startswith(data[: len(_LINE_START)]):
            raise ProblemFileError(
                f"{self.path}: expected what `ckbuilder calibrate` writes: UTF-8 JSON, one object a line, in version 1"
            )

    def check_target(self, target: Target) -> None:
        """Raises unless all timings so far are of this architecture and count of SMs or CUs."""
        target = replace(target, features="")
        if self.target not in (None, target):
            ours, theirs = (f"{each.name} with {each.multiprocessors} units" for each in (self.target, target) if each)
            raise ProblemFileError(
                f"{self.path} has timings of {ours}, which do not go with {theirs}: keep a file for each kind of device"
            )
        self.target = target

    def check_writable(self) -> None:
        self._append(b"")

    def add(self, timed: TimedProblem) -> None:
        self.problems[timed.problem] = timed
        line: dict[str, Any] = timed.model_dump(mode="json", exclude_defaults=True)
        line["problem"]["op"] = timed.problem.op
        self._append(json.dumps(line, separators=(",", ":")).encode() + b"\n")

    def _append(self, lines: bytes) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                append_lines(file, lines)
        except OSError as error:
            raise ProblemFileError(f"cannot write the timings: {error}. Name another file with --timings") from None
