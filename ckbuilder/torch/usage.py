"""Counts the calls that `enable` has seen, by their shapes and by whose kernel served them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckbuilder.problem.spelling import printable
from ckbuilder.torch.calls import Tensors

MAX_ROWS = 4096
"""Calls of further shapes are counted together, in a row for each operator."""


@dataclass(slots=True)
class Served:
    """The calls of one operator with one set of shapes, types and settings."""

    operator: str
    shapes: tuple[tuple[int, ...] | None, ...]
    """Those of its tensors, in the operator's order."""
    dtype: str
    settings: str
    ours: int = 0
    pytorch: int = 0
    kernels: Sequence[str] = ()
    """Ours, in launch order."""
    reason: str = ""
    """Why PyTorch's kernel last served one."""


class Usage(tuple[Served, ...]):
    """Prints as a table."""

    def __str__(self) -> str:
        if not self:
            return "No call has been seen. Calls are counted from ckbuilder.torch.enable() on."
        rows = [("operator", "shapes", "ours", "PyTorch's", "kernels, and why not ours")]
        for each in self:
            tensors = " ".join("x".join(map(str, shape)) for shape in each.shapes if shape is not None)
            remarks = "; ".join(filter(None, [", ".join(each.kernels), printable(each.reason)]))
            described = f"{each.dtype} {tensors} {each.settings}".strip()
            rows.append((each.operator, described, str(each.ours), str(each.pytorch), remarks))
        name, shapes, ours, theirs, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = (f"{a:{name}}  {b:{shapes}}  {c:>{ours}}  {d:>{theirs}}  {e}" for a, b, c, d, e in rows)
        return "\n".join(map(str.rstrip, lines))


_rows: dict[tuple[Any, ...], Served] = {}


def row_for(operator: str, tensors: Tensors, settings: str) -> Served:
    shapes = tuple(None if tensor is None else tuple(tensor.shape) for tensor in tensors)
    key: tuple[Any, ...] = operator, shapes, str(tensors[0].dtype).removeprefix("torch."), settings
    if key not in _rows and len(_rows) >= MAX_ROWS:
        key = operator, (), "", "(other shapes)"
    return _rows.get(key) or _rows.setdefault(key, Served(*key))


def snapshot() -> Usage:
    return Usage(replace(row) for row in list(_rows.values()) if row.ours or row.pytorch)


def reset() -> None:
    _rows.clear()
