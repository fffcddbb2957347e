"""What a problem looks like to Hopper's kernel: a product whose tiles are TMA boxes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckbuilder.families.sm90.maps import Map, attempt
from ckbuilder.index.products import Product
from ckbuilder.index.values import Value

PATCH_WIDTH = 8


class Halo(NamedTuple):
    """How the taps of a filter lie in a patch. wgmma takes pixels in evenly spaced sets of 8, which leaves three forms:

    line   A run of one row.
    patch  Rows of `PATCH_WIDTH` pixels.
    stack  A short run of one row in 8 or 16 images, which is the fastest axis. It fits any width and stride.
    """

    form: Literal["line", "patch", "stack"]
    across: int
    down: int
    across_step: int
    down_step: int
    images: int = 1
    stride: int = 1

    def tile(self, pixels: int) -> tuple[int, ...]:
        """The extents of a tile's pixels, from the slowest."""
        if self.form == "stack":
            return 1, pixels // self.images, self.images
        return (pixels,) if self.form == "line" else (pixels // PATCH_WIDTH, PATCH_WIDTH)

    def box(self, pixels: int) -> tuple[int, ...]:
        """The extents of all that its taps meet."""
        reach = (self.across - 1) * self.across_step
        if self.form == "line":
            return (pixels + reach,)
        height, width, *images = self.tile(pixels)
        return height + (self.down - 1) * self.down_step, (width - 1) * self.stride + 1 + reach, *images

    def distances(self, pixels: int) -> tuple[int, int, int, int]:
        """Lines of the box to the next 8 pixels, the next 16, the next tap across and the next tap down."""
        row = math.prod(self.box(pixels)[1:])
        if self.form == "stack":
            eight, sixteen = 8 * (self.stride if self.images == 8 else 1), 16 * self.stride
        else:
            eight, sixteen = (8, 16) if self.form == "line" else (row, 2 * row)
        return eight, sixteen, self.across_step * self.images, self.down_step * row


@dataclass(frozen=True)
class Boxed:
    """One matrix of the product, with its map."""

    map: Map
    along_cols: bool
    """Whether a line of a box runs along the view's columns. In an operand those are K."""
    axes: str
    """The logical axis that lines follow one another on, or those of a `Halo`'s tile."""
    halo: Halo | None = None
    """Set if it is a patch."""


def storable(make: Callable[[], Boxed]) -> Boxed | None:
    """The result's map, or None if TMA cannot store through it.

    A TMA store writes whole 16-byte chunks of the innermost axis, so it would run past a row that ends inside one.
    """
    result = attempt(make)
    if result is None or result.map.sizes[0] * result.map.tensor.element.bytes % 16:
        return None
    return result


@dataclass(frozen=True)
class Scheme:
    product: Product
    a: Boxed
    b: Boxed
    e: Boxed | None = None
    """None if TMA cannot store the result."""
    read_once: str = ""
    """The operands, of a and b, that L2 should drop first."""
    band: int = 8
    """Blocks go down this many rows of tiles before the next column."""
    useful_steps: Callable[[Value], tuple[Value, Value]] | None = None
    """For a tile's first row, the first step and the end of those that meet more than padding."""
