"""A convolution in any direction as filters that slide over a source, in the terms of a matrix product.

The product's rows are places. Its depth is a window of the source, in chunks of 8 elements, and its columns are the
result's channels. Backward data slides over dy with stride 1, and has columns for each pixel of a stride's square.
Backward weight has the geometry of the forward pass, but reads the result and sums over the places.
"""

import math
from dataclasses import dataclass, replace

from ckbuilder.families.base import Decline
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import ceil_div
from ckbuilder.index.work import Axis, Convolution
from ckbuilder.problem import Direction

CHUNK = 8
SIDE = 16
"""Of the matrix instruction."""


@dataclass(frozen=True)
class Slide:
    """One axis, with its names in the source, the result and the filter.

    Coord i makes the results `phases * i + a`. Its tap t reads the source at `start + stride * i + dilation * t`, and
    the filter at `first_tap + tap_step * t + a`.
    """

    source: str
    source_size: int
    result: str
    result_size: int
    filter: str
    start: int
    stride: int
    dilation: int
    taps: int
    first_tap: int = 0
    tap_step: int = 1
    phases: int = 1

    @staticmethod
    def forward(a: Axis) -> "Slide":
        return Slide(a.image, a.size, a.output, a.output_size, a.filter, -a.before, a.stride, a.dilation, a.taps)

    @staticmethod
    def backward(a: Axis) -> "Slide":
        ends, before = (a.output, a.output_size, a.image, a.size, a.filter), int(a.before)
        if a.stride == 1:
            start = before - (a.taps - 1) * a.dilation
            return Slide(*ends, start, 1, a.dilation, a.taps, first_tap=a.taps - 1, tap_step=-1)
        if a.dilation > 1:
            raise Decline("its backward data takes a stride or a dilation on an axis, and not both")
        # The window holds every pixel of dy that any of the phases reads.
        back, ahead = (a.taps - 1 - before) // a.stride, ceil_div(before, a.stride)
        first_tap = before + a.stride * back
        return Slide(*ends, -back, 1, 1, back + ahead + 1, first_tap=first_tap, tap_step=-a.stride, phases=a.stride)

    @property
    def output_size(self) -> int:
        return ceil_div(self.result_size, self.phases)

    @property
    def reach(self) -> int:
        """From a window's first pixel to its last."""
        return (self.taps - 1) * self.dilation


def adjoins(operand: Operand, outer: str, inner: str, extent: int) -> bool:
    """Whether one axis goes on where another ends, in all the operand's arrays."""
    return all(each.strides.get(outer, 0) == extent * each.strides.get(inner, 0) for each in operand.tensors)


class Stencil:
    """What does not depend on the tile. `inputs` and `outputs` count one group's channels in source and result."""

    def __init__(self, work: Convolution) -> None:
        self.work, window = work, work.window
        backward = work.problem.direction is Direction.BACKWARD_DATA
        self.is_wgrad = work.problem.direction is Direction.BACKWARD_WEIGHT
        self.channels_first = work.problem.layout.channels_first
        self.source, self.result = (work.output, work.image) if backward else (work.image, work.output)
        self.depth_axis, self.column_axis = ("k", "c") if backward else ("c", "k")
        self.inputs, self.outputs = (window.k, window.c) if backward else (window.c, window.k)
        self.groups = window.groups
        ends = (self.source, self.depth_axis, self.inputs), (self.result, self.column_axis, self.outputs)
        if self.groups > 1 and not all(adjoins(operand, "g", axis, count) for operand, axis, count in ends):
            raise Decline("each group's channels must follow those of the group before, as in NHWGC and NGCHW")

        merged = CHUNK // math.gcd(self.inputs, CHUNK)
        while merged * max(self.inputs, self.outputs) < SIDE:
            merged *= 2
        self.merged = min(merged, self.groups)
        """The groups in a bundle, which share a product. They fill whole chunks, and the instruction if they can."""
        self.bundle_chunks = ceil_div(self.merged * self.inputs, CHUNK)
        self.abreast = max(CHUNK >> (self.inputs - 1).bit_length(), 1) if self.groups == 1 else 1
        """The last axis's taps in one chunk: several, if there are up to four channels."""

        *outer, self.within_chunk = map(Slide.backward if backward else Slide.forward, window.axes)
        last, abreast = self.within_chunk, self.abreast
        taps, dilation, tap_step = ceil_div(last.taps, abreast), last.dilation * abreast, last.tap_step * abreast
        self.slides = (*outer, replace(last, taps=taps, dilation=dilation, tap_step=tap_step))
        """The last one's taps are whole chunks apart; `within_chunk` is that axis tap by tap."""
        self.chunks = math.prod(slide.taps for slide in self.slides) * self.bundle_chunks
        """A bundle's window."""
        self.phases = math.prod(slide.phases for slide in self.slides)

        self.filter_weights = self.inputs * math.prod(axis.taps for axis in window.axes)
        """Those that make one result channel."""
        read = math.prod(min(slide.stride, slide.taps * abreast) for slide in self.slides) * self.inputs
        written = self.phases * self.outputs * self.result.tensor.element.bytes
        self.place_bytes = self.groups * (2 * read + written)
        """What has to cross device memory for each place."""
