"""Tensors as TMA addresses them, in tiled or im2col mode, and the limits of its tensor maps.

TMA copies a box of a tensor to or from shared memory. There the box is a sequence of *lines*: a line is the box's
extent along the contiguous axis, and is as wide as the swizzle (32, 64 or 128 bytes).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

from ckbuilder.families.base import Decline
from ckbuilder.index.tensors import Tensor
from ckbuilder.index.values import Expr, Value, digits, is_constant
from ckbuilder.index.views import Side
from ckbuilder.kernel import TensorMap

T = TypeVar("T")

MAX_BOX_EXTENT = 256
_MAX_RANK = 5
_MAX_EXTENT = 2**31 - 2**20
"""Coordinates are 32-bit integers, and a tile may start a little past the end."""
_MAX_IM2COL_STRIDE = 8
_IM2COL_CORNER_BITS = {1: 16, 2: 8, 3: 5}
"""The width of a corner's coordinate and of a tap's offset, by the number of spatial axes."""


class Im2colAxis(NamedTuple):
    """A spatial axis in im2col mode. Window i starts at pixel `first + i * stride`, for i below `windows`."""

    axis: str
    first: int
    windows: int
    stride: int
    reach: int
    """The offset of a window's last tap."""


@dataclass(frozen=True)
class TmaTensor:
    """A tensor map without its box, which depends on the tile."""

    tensor: Tensor
    dims: tuple[str, ...]
    """The map's axes, from the contiguous one. Each merges one or more logical axes, from the slowest: "nhw"."""
    extents: Mapping[str, int]
    im2col: tuple[Im2colAxis, ...] = ()
    """The spatial axes from the fastest, or none in tiled mode."""

    @staticmethod
    def of(
        name: str, tensor: Tensor, dims: Sequence[str], extents: Mapping[str, int], im2col: Sequence[Im2colAxis] = ()
    ) -> "TmaTensor":
        """Raises `Decline` if TMA cannot address the tensor in this way. A single group gets no axis."""
        needed = [dim for i, dim in enumerate(dims) if i < 2 or dim != "g" or extents["g"] > 1]
        mapped, contiguous = TmaTensor(tensor, tuple(needed), extents, tuple(im2col)), dims[0][-1]
        if tensor.strides[contiguous] != 1 or not all(is_dense(tensor, dim, extents) for dim in dims):
            raise Decline(
                f"TMA needs {name} dense along {contiguous.upper()}, as channels-last and row-major arrays are"
            )
        strides, sizes = mapped.byte_strides, mapped.sizes
        if tensor.alignment < 16 or any(stride % 16 or not 0 < stride < 2**40 for stride in strides):
            raise Decline(f"TMA needs the address and the strides of {name} to be positive multiples of 16 bytes")
        if len(sizes) > _MAX_RANK or not all(0 < size < _MAX_EXTENT for size in sizes):
            raise Decline(f"TMA needs at most {_MAX_RANK} axes of {name}, of 1 to 2**31 elements each; got {sizes}")
        if mapped.corners:
            limit = 2 ** (_IM2COL_CORNER_BITS[len(im2col)] - 1)
            corners_fit = all(-limit <= coordinate < limit for corner in mapped.corners for coordinate in corner)
            if not corners_fit or any(
                each.stride > _MAX_IM2COL_STRIDE or each.reach >= 2 * limit - 1 for each in im2col
            ):
                raise Decline(
                    f"TMA's im2col takes strides up to {_MAX_IM2COL_STRIDE}, and windows that reach under {limit}"
                )
        return mapped

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(math.prod(self.extents[axis] for axis in dim) for dim in self.dims)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """The strides of all axes but the first. An axis of one element may have any, and gets one that TMA takes."""
        byte_strides = []
        for dim, size in zip(self.dims[1:], self.sizes[1:], strict=True):
            stride = self.tensor.strides[dim[-1]]
            assert not isinstance(stride, Expr), "only the groups of a list have strides that differ between blocks"
            byte_strides.append(stride * self.tensor.element.bytes if size > 1 else 16)
        return tuple(byte_strides)

    @property
    def corners(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """Im2col's bounding box: the first window's start from the first pixel, and the last one's from the last."""
        if not self.im2col:
            return None
        lower = (each.first for each in self.im2col)
        upper = (each.first + (each.windows - 1) * each.stride - (self.extents[each.axis] - 1) for each in self.im2col)
        return tuple(lower), tuple(upper)

    def coordinates(self, logical: Mapping[str, Value]) -> list[Value]:
        """The map's coordinates for these logical ones."""
        coordinates = []
        for dim in self.dims:
            coordinate: Value = 0
            for axis in dim:
                coordinate = coordinate * self.extents[axis] + logical.get(axis, 0)
            coordinates.append(coordinate)
        return coordinates

    def tensor_map(self, line_bytes: int, lines: Mapping[str, int]) -> TensorMap:
        """The map whose box has so many lines along these logical axes. In im2col mode they are one run of pixels."""
        element, strides = self.tensor.element, {each.axis: each.stride for each in self.im2col}
        outer_box = lines.values() if self.im2col else (lines.get(dim[-1], 1) for dim in self.dims[1:])
        box = (line_bytes // element.bytes, *outer_box)
        traversal_strides = tuple(strides.get(dim, 1) for dim in self.dims)
        return TensorMap(element, self.sizes, self.byte_strides, box, traversal_strides, line_bytes, self.corners)


@dataclass(frozen=True)
class TmaMatrix:
    """One matrix of a GEMM, and how its tiles are boxes of a tensor."""

    source: TmaTensor
    lines_along_cols: bool
    """Whether a line runs along the matrix's columns. An operand's columns are K, so it is then K-major."""
    line_axes: str
    """The logical axis along which lines follow one another, or several if a tile is a patch of pixels."""
    has_halo: bool = False
    """Whether a box also holds the border around its patch that the filter's taps reach."""


def if_addressable(make: Callable[[], T]) -> T | None:
    """What `make` returns, or None if TMA cannot address a tensor in the way that it tries."""
    try:
        return make()
    except Decline:
        return None


def if_storable(make: Callable[[], TmaMatrix]) -> TmaMatrix | None:
    """The same for a result.

    A TMA store writes whole 16-byte chunks of the contiguous axis, so it would run past a row that ends inside one.
    """
    result = if_addressable(make)
    return result if result and has_whole_chunks(result.source) else None


def has_whole_chunks(mapped: TmaTensor) -> bool:
    return mapped.sizes[0] * mapped.tensor.element.bytes % 16 == 0


def is_dense(tensor: Tensor, axes: str, extents: Mapping[str, int]) -> bool:
    """Whether these logical axes, from the slowest, can merge into one."""
    kept = [axis for axis in axes if extents[axis] > 1 or axis == axes[-1]]
    strides = {axis: tensor.strides.get(axis, 0) for axis in kept}
    return all(strides[outer] == strides[inner] * extents[inner] for outer, inner in pairwise(kept))


def logical_coordinates(side: Side, index: Value) -> dict[str, Value]:
    """How far a row or column of a matrix lies along each logical axis."""
    coordinates: dict[str, Value] = {}
    dims = [dim for i, dim in enumerate(side.dims) if i == 0 or not is_constant(dim.extent, 1)]
    split = digits([dim.extent for dim in dims], index)
    for dim, digit in zip(reversed(dims), reversed(split), strict=False):
        for axis, step in dim.steps.items():
            coordinates[axis] = coordinates.get(axis, 0) + digit * step
    return coordinates
