"""What a problem looks like to Hopper's kernel: a product whose tiles are TMA boxes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ckbuilder.families.hopper.maps import Map
from ckbuilder.index.products import Product
from ckbuilder.index.values import Value

PATCH_WIDTH = 8
"""wgmma takes lines in evenly spaced sets of 8, so tiles of this width can be read in place from a wider patch."""


class Halo(NamedTuple):
    """How the taps of a filter lie in a patch. A patch that `is_line` lies in one row, which wgmma cuts into eights."""

    is_line: bool
    across: int
    down: int
    across_step: int
    down_step: int

    def pitch(self) -> int:
        return PATCH_WIDTH + (0 if self.is_line else (self.across - 1) * self.across_step)

    def height(self, pixels: int) -> int:
        return pixels // PATCH_WIDTH + (self.down - 1) * self.down_step

    def lines(self, pixels: int) -> int:
        """Pixels in the patch of a tile."""
        return pixels + (self.across - 1) * self.across_step if self.is_line else self.pitch() * self.height(pixels)


@dataclass(frozen=True)
class Boxed:
    """One matrix of the product, with its map."""

    map: Map
    along_cols: bool
    """Whether a line of a box runs along the view's columns. In an operand those are K."""
    axes: str
    """The logical axis that lines follow one another on; with two, rows of `PATCH_WIDTH` lines on the second."""
    halo: Halo | None = None
    """Set if it is a patch."""


@dataclass(frozen=True)
class Scheme:
    product: Product
    a: Boxed
    b: Boxed
    e: Boxed | None = None
    """None if TMA cannot store the result."""
    read_once: str = ""
    """The operands, of a and b, that L2 should drop first."""
    useful_steps: Callable[[Value], tuple[Value, Value]] | None = None
    """For a tile's first row, the first step and the end of those that meet more than padding."""
