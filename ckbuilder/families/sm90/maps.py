"""Tensors as TMA sees them, and its limits."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

from ckbuilder.families.base import Decline
from ckbuilder.index.tensors import Tensor
from ckbuilder.index.values import Value, digits, is_constant
from ckbuilder.index.views import Side
from ckbuilder.kernel import TensorMap

T = TypeVar("T")

LARGEST_BOX = 256
_LARGEST_STRIDE = 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}


class Slide(NamedTuple):
    """An axis of im2col mode: `places` windows start at `lower`, `stride` apart; taps lie up to `reach` further."""

    axis: str
    lower: int
    places: int
    stride: int
    reach: int


def attempt(make: Callable[[], T]) -> T | None:
    """None if TMA cannot address a tensor in that way."""
    with suppress(Decline):
        return make()
    return None


def coordinates(side: Side, index: Value) -> dict[str, Value]:
    """Where an index of a side lies on each logical axis."""
    found: dict[str, Value] = {}
    dims = [dim for position, dim in enumerate(side.dims) if not position or not is_constant(dim.extent, 1)]
    split = digits([dim.extent for dim in dims], index)
    for dim, digit in zip(reversed(dims), reversed(split), strict=False):
        for axis, step in dim.steps.items():
            found[axis] = found.get(axis, 0) + digit * step
    return found


def is_dense(tensor: Tensor, axes: str, extents: Mapping[str, int]) -> bool:
    """Whether these axes, from the slowest, can be one."""
    kept = [axis for axis in axes if extents[axis] > 1 or axis == axes[-1]]
    strides = {axis: tensor.strides.get(axis, 0) for axis in kept}
    return all(strides[outer] == strides[inner] * extents[inner] for outer, inner in pairwise(kept))


@dataclass(frozen=True)
class Map:
    tensor: Tensor
    dims: tuple[str, ...]
    """For each of the map's axes, from the contiguous one, the logical axes that it merges, from the slowest."""
    extents: Mapping[str, int]
    slides: tuple[Slide, ...] = ()
    """Set in im2col mode, from the fastest axis."""

    @staticmethod
    def of(
        name: str, tensor: Tensor, dims: Sequence[str], extents: Mapping[str, int], slides: Sequence[Slide] = ()
    ) -> "Map":
        """Raises `Decline` if TMA cannot address the tensor in this way."""
        needed = [dim for i, dim in enumerate(dims) if i < 2 or dim != "g" or extents["g"] > 1]
        made = Map(tensor, tuple(needed), extents, tuple(slides))
        if tensor.strides[dims[0][-1]] != 1 or not all(is_dense(tensor, dim, extents) for dim in dims):
            raise Decline(
                f"TMA needs {name} dense along {dims[0][-1].upper()}, as channels-last and row-major arrays are"
            )
        if tensor.alignment < 16 or any(stride % 16 or not 0 < stride < 2**40 for stride in made.byte_strides):
            raise Decline(
                f"TMA needs the address and strides of {name} positive multiples of 16 bytes; got {made.byte_strides}"
            )
        if len(made.dims) > 5 or not all(0 < extent < 2**31 - 2**20 for extent in made.sizes):
            raise Decline(f"TMA needs at most 5 axes of {name}, of 1 to 2**31 elements each; got {made.sizes}")
        for slide, *corners in zip(slides, *made.corners or ((), ()), strict=True):
            limit = 2 ** (_CORNER_BITS[len(slides)] - 1)
            if (
                slide.stride > _LARGEST_STRIDE
                or slide.reach >= 2 * limit - 1
                or not all(-limit <= c < limit for c in corners)
            ):
                raise Decline(
                    f"TMA's im2col takes strides up to {_LARGEST_STRIDE}, and windows that reach under {limit}"
                )
        return made

    @property
    def sizes(self) -> tuple[int, ...]:
        sizes = []
        for dim in self.dims:
            sizes.append(1)
            for axis in dim:
                sizes[-1] *= int(self.extents[axis])
        return tuple(sizes)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """An axis of one element may have any stride, and gets one that TMA takes."""
        strides = (self.tensor.strides[dim[-1]] for dim in self.dims[1:])
        size = self.tensor.element.bytes
        return tuple(
            int(s) * size if n > 1 else 16 for s, n in zip(strides, self.sizes[1:], strict=True) if isinstance(s, int)
        )

    @property
    def corners(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        upper = (s.lower + (s.places - 1) * s.stride - (self.extents[s.axis] - 1) for s in self.slides)
        return (tuple(int(s.lower) for s in self.slides), tuple(map(int, upper))) if self.slides else None

    def position(self, at: Mapping[str, Value]) -> list[Value]:
        """The map's coordinates for these logical ones."""
        position: list[Value] = []
        for dim in self.dims:
            position.append(0)
            for axis in dim:
                position[-1] = position[-1] * self.extents[axis] + at.get(axis, 0)
        return position

    def descriptor(self, line_bytes: int, lines: Mapping[str, int]) -> TensorMap:
        """For boxes that have this many lines along these axes. In im2col mode they are one run of pixels."""
        element, strides = self.tensor.element, {slide.axis: slide.stride for slide in self.slides}
        outer = lines.values() if self.slides else (lines.get(dim[-1], 1) for dim in self.dims[1:])
        steps = tuple(strides.get(dim, 1) for dim in self.dims)
        return TensorMap(
            element,
            self.sizes,
            self.byte_strides,
            (line_bytes // element.bytes, *outer),
            steps,
            line_bytes,
            self.corners,
        )
