"""Picking entries by name, and changing them for one run."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, Protocol, TypeVar

from pydantic import ValidationError

from ckbuilder.bench.peer import FUSED
from ckbuilder.errors import ArgumentError
from ckbuilder.problem import Direction, Entry, Layout
from ckbuilder.problem.entries import explain
from ckbuilder.problem.spelling import quote


class _Named(Protocol):
    @property
    def name(self) -> str: ...


N = TypeVar("N", bound=_Named)


def select(entries: Sequence[N], patterns: Sequence[str]) -> list[N]:
    """The entries that some pattern names: in whole, or else as a part of the name, with `*` and `?` as wildcards."""
    names = {entry.name for entry in entries}
    chosen: set[str] = set()
    for pattern in patterns:
        wildcards = f"*{pattern.replace('[', '[[]')}*"
        matched = {pattern} & names or {name for name in names if fnmatchcase(name, wildcards)}
        if not matched:
            raise ArgumentError(f"filter: no name holds {quote(pattern)}; the first is {quote(entries[0].name)}")
        chosen |= matched
    return [entry for entry in entries if entry.name in chosen or not patterns]


def vary(
    entries: Sequence[Entry],
    *,
    direction: str | None = None,
    dtype: str | None = None,
    gemm: str | None = None,
    batch: int | None = None,
    channels_first: bool = False,
    fused: bool = False,
    portable: bool = False,
    precision: str | None = None,
) -> list[Entry]:
    """The entries with these fields replaced, where they have them. Direction `all` makes three of a convolution.

    `fused` means forward, with a bias, a residual and a ReLU. `portable` keeps to the tiled and halo families.
    `precision` is a flag of `implementation` to set: `tf32` or `fast_sums`.
    """
    direction = "forward" if fused else direction
    directions = list(Direction) if direction and direction.lower() == "all" else [direction]
    varied = []
    for position, each_direction in enumerate(directions):
        for entry in entries:
            problem = entry.problem
            if position and problem.op != "conv":
                continue
            changes: dict[str, Any] = {"dtype": dtype, "gemm": gemm, "batch": batch}
            changes["direction"] = each_direction if problem.op == "conv" else None
            changes = {
                field: value for field, value in changes.items() if value is not None and hasattr(problem, field)
            }
            if fused and problem.op == "conv":
                changes["epilogue"] = FUSED
            if problem.op == "conv" and each_direction and Direction(each_direction) is not problem.direction:
                changes["statistics"] = None  # They belong to the problem's own direction.
            how: dict[str, Any] = {precision: True} if precision else {}
            how |= {"scheduler": "intrawave"} if portable else {}  # Only those take a scheduler.
            if how and hasattr(problem, "implementation"):
                changes["implementation"] = how
            if channels_first and isinstance(problem.layout, Layout):
                changes["layout"] = ("NGC" if problem.layout.has_groups else "NC") + "DHW"[-problem.layout.rank :]
                changes |= {"weight_layout": None} if problem.op == "conv" else {}
            try:
                varied.append(replace(entry, problem=problem.model_copy(update=changes) if changes else problem))
            except ValidationError as error:
                raise ArgumentError(explain(error)) from None
    return varied
