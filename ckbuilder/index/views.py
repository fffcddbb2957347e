"""Tensors seen as matrices.

CK's three transforms are all affine, so one description holds them: `merge` is a side's list of dimensions, `embed`
is a dimension that steps along several axes, and `pad` is an origin outside an axis that has a bound. Upsampling
and other padding than zeros are not, so such an axis has a `PixelMap`, which is applied to the finished coordinate.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import eq, ge, lt
from typing import NamedTuple

from ckbuilder.index.dynamic import Dynamic, for_all_sizes, gcd
from ckbuilder.index.tensors import Operand, Tensor
from ckbuilder.index.values import Expr, Value, is_constant, multiple, product, value_range

VECTOR_BYTES = 16
SECTOR_BYTES = 32
"""The least that L2 and DRAM exchange."""
LINE_BYTES = 128
"""The size of a cache line, and what shared memory moves in a cycle."""


class Dim(NamedTuple):
    """One digit of a row or column number, and how far it moves along each logical axis."""

    extent: Value
    steps: Mapping[str, Value]


class Mode(NamedTuple):
    """A dimension as the device sees it: its step in each tensor's offset, and then along each guarded axis."""

    extent: Value
    steps: tuple[Value, ...]


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a matrix. The last dimension is the fastest."""

    dims: tuple[Dim, ...] = ()
    window: tuple[Value, Value] | None = None
    """The first index and the count, where only a part is wanted."""

    @cached_property
    def extent(self) -> Value:
        return self.window[1] if self.window else product(dim.extent for dim in self.dims)

    def __add__(self, inner: "Side") -> "Side":
        """Both sides as one, with `inner` the faster."""
        window = self.window and (self.window[0] * inner.extent, self.window[1] * inner.extent)
        return Side(self.dims + inner.dims, window)


class PixelMap(NamedTuple):
    """Makes an axis count positions in the upsampled and padded image, while the tensor holds the `size` pixels.

    With `number_axis` it is the adjoint. The tensor then holds the positions, from `-before` on. The axis counts
    pixels, and `number_axis` the positions at which each might be seen. The others are outside.
    """

    padding_mode: str
    upsample: int
    size: int
    number_axis: str | None = None
    before: int = 0


class Lookup(NamedTuple):
    """Makes one side of a view gather: its row or column i is the one that entry `first + i` of `indices` names.

    That side has one dimension, along `axis`. The view's bound on the axis keeps wrong indices out of memory.
    """

    axis: str
    indices: Tensor
    first: Value


def _always_equal(a: Value, b: Value) -> bool:
    return a is b if isinstance(a, Expr) or isinstance(b, Expr) else for_all_sizes(eq, a, b)


def common_width(factors: Sequence[int], element_bytes: int) -> int:
    """The widest vector whose count of elements divides all these numbers. One of them is a constant power of two.

    Each width is another kernel, so an open size that allows less than 8 bytes gets single elements.
    """
    widest, common = gcd(*(each for each in factors if not isinstance(each, Dynamic))), gcd(*factors)
    if common == widest:
        return widest
    return int(common) if common * element_bytes >= 8 else 1


def along(axis: str, extent: Value) -> Side:
    return Side((Dim(extent, {axis: 1}),))


@dataclass(frozen=True)
class View:
    operand: Operand
    rows: Side
    cols: Side = Side()
    origin: Mapping[str, Value] = field(default_factory=dict)
    bounds: Mapping[str, Value] = field(default_factory=dict)
    """The extents of the axes that a coordinate might leave. Outside them a load gives zero and a store is dropped."""
    reuse: float = 1
    """How often the matrix repeats each of the tensor's elements in a large image, because windows overlap."""
    maps: Mapping[str, PixelMap] = field(default_factory=dict)
    lookup: Lookup | None = None

    @property
    def tensor(self) -> Tensor:
        return self.operand.tensor

    def transposed(self) -> "View":
        return replace(self, rows=self.cols, cols=self.rows)

    def gathers(self, side: Side) -> bool:
        """Whether its rows, or its columns, are looked up."""
        return self.lookup is not None and any(self.lookup.axis in dim.steps for dim in side.dims)

    def reach(self, axis: str) -> tuple[int, int]:
        """The lowest and highest coordinate on an axis."""
        low, high = value_range(self.origin.get(axis, 0))
        for dim in self.rows.dims + self.cols.dims:
            ends = [step * max(value_range(dim.extent)[1] - 1, 0) for step in value_range(dim.steps.get(axis, 0))]
            low, high = low + min(0, *ends), high + max(0, *ends)
        return low, high

    @cached_property
    def guards(self) -> tuple[str, ...]:
        """The axes whose coordinates the device keeps: bounded ones that they can leave, and those of the maps."""

        def stays_inside(axis: str) -> bool:
            if self.lookup and axis == self.lookup.axis:
                return False
            (low, high), (bound, _) = self.reach(axis), value_range(self.bounds[axis])
            return for_all_sizes(ge, low, 0) and for_all_sizes(lt, high, bound)

        numbers = (each.number_axis for each in self.maps.values() if each.number_axis)
        return (
            *(axis for axis in self.bounds if axis not in self.maps and not stays_inside(axis)),
            *self.maps,
            *numbers,
        )

    def stride(self, tensor: Tensor, axis: str) -> Value:
        """What a step along the axis adds to an offset before the maps are applied."""
        return 0 if axis in self.maps else tensor.strides.get(axis, 0)

    def _modes(self, side: Side) -> tuple[Mode, ...]:
        """Dimensions that continue one another everywhere become one, which saves the device a division."""
        modes: list[Mode] = []
        for extent, moves in side.dims:
            if is_constant(extent, 1):
                continue
            offsets = [
                sum((step * self.stride(tensor, axis) for axis, step in moves.items()), 0)
                for tensor in self.operand.tensors
            ]
            steps = (*offsets, *(moves.get(axis, 0) for axis in self.guards))
            if modes and all(
                _always_equal(outer, step * extent) for outer, step in zip(modes[-1].steps, steps, strict=True)
            ):
                extent = modes.pop().extent * extent
            modes.append(Mode(extent, steps))
        return tuple(modes) or (Mode(1, (0,) * (len(self.operand.tensors) + len(self.guards))),)

    @cached_property
    def row_modes(self) -> tuple[Mode, ...]:
        return self._modes(self.rows)

    @cached_property
    def col_modes(self) -> tuple[Mode, ...]:
        return self._modes(self.cols)

    def vector(self, along_rows: bool, index: int = 0) -> int:
        """How many elements of one tensor an aligned access can take along a side, all inside or all outside."""
        tensor, first_guard = self.operand.tensors[index], len(self.operand.tensors)
        *others, inner = (self.col_modes + self.row_modes) if along_rows else (self.row_modes + self.col_modes)
        if inner.steps[index] != 1 or self.gathers(self.rows if along_rows else self.cols):
            return 1
        factors = [VECTOR_BYTES // tensor.element.bytes, tensor.alignment // tensor.element.bytes]
        factors += [multiple(value) for value in (inner.extent, *(mode.steps[index] for mode in others))]
        factors += [multiple(start) * multiple(tensor.strides.get(axis, 0)) for axis, start in self.origin.items()]
        factors += [multiple(value) for value in (self.rows if along_rows else self.cols).window or ()]
        factors += [multiple(tensor.strides.get(axis, 0)) for axis in self.maps]
        for guard, axis in enumerate(self.guards, first_guard):
            if inner.steps[guard] == 1 and axis in self.bounds and axis not in self.maps:
                edges = (self.origin.get(axis, 0), self.bounds[axis], *(mode.steps[guard] for mode in others))
                factors += map(multiple, edges)
            elif inner.steps[guard] != 0:
                return 1
        return common_width(factors, tensor.element.bytes)

    @cached_property
    def along_rows(self) -> bool:
        """Whether memory runs along the rows rather than the columns."""

        def merit(along_rows: bool) -> tuple[int, float]:
            step = (self.row_modes if along_rows else self.col_modes)[-1].steps[0]
            distance = max(map(abs, value_range(step))) if isinstance(step, Expr) else abs(step)
            return self.vector(along_rows), -(distance or math.inf)

        return merit(True) > merit(False)

    @property
    def inner_mode(self) -> Mode:
        """The innermost mode of the side that memory runs along."""
        return (self.row_modes if self.along_rows else self.col_modes)[-1]

    @property
    def inner_rows_share_guards(self) -> bool:
        """Whether the guarded coordinates stay the same along the innermost mode of the rows."""
        guard_steps = self.row_modes[-1].steps[len(self.operand.tensors) :]
        return not self.rows.window and all(is_constant(step, 0) for step in guard_steps)

    @cached_property
    def width(self) -> int:
        """The elements in each vector by which it is read or written."""
        return self.vector(self.along_rows)
