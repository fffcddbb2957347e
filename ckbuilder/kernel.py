"""What families hand to back ends: a kernel's source and how to launch it."""

from dataclasses import dataclass, field
from typing import Any

from ckbuilder.elements import Element

# Launches are one-dimensional. Back ends fold them into rows of this many blocks, which keeps both
# grid axes within every runtime's limits; kernels unfold them and skip the blocks past the end.
GRID_ROW = 1 << 20


@dataclass(frozen=True)
class Kernel:
    """One translation unit with one `extern "C"` entry point, which takes one struct by value."""

    entry: str
    source: str
    threads: int
    shared_bytes: int
    """Static in the code object on AMD and the host; requested at launch on NVIDIA."""
    cluster: int = 1
    """Blocks in a cluster (sm_90 and up)."""
    overlaps: bool = False
    """Whether it may start before the stream's previous kernel ends, and waits for it itself (sm_90 and up)."""
    is_long: bool = field(default=False, repr=False)
    """Whether an even spread of its blocks is worth more than that early start. The cache's key leaves it out."""


@dataclass(frozen=True)
class TensorMap:
    """Everything in a TMA descriptor but the address. Axes are listed from the contiguous one outward."""

    element: Element
    extents: tuple[int, ...]
    byte_strides: tuple[int, ...]
    """Of every axis but the first."""
    box: tuple[int, ...]
    """One extent an axis; in im2col mode, (channels, pixels)."""
    steps: tuple[int, ...]
    """The traversal stride of each axis."""
    swizzle: int
    """0, 32, 64 or 128 bytes."""
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """The lower and upper corners of im2col mode, in W, H, D order. None means tiled mode."""

    @property
    def sizes(self) -> tuple[Any, ...]:
        """The fields that can change with a call's sizes."""
        return self.extents, self.byte_strides, self.box, self.corners

    def resized(self, sizes: tuple[Any, ...]) -> "TensorMap":
        extents, byte_strides, box, corners = sizes
        return TensorMap(self.element, extents, byte_strides, box, self.steps, self.swizzle, corners)
