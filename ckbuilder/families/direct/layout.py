"""A block's tile and channels, and where its patch, results and filters lie in shared memory."""

import math
from collections.abc import Sequence

from ckbuilder.families.direct.stencil import CHUNK, SIDE, Stencil
from ckbuilder.index.values import Value, ceil_div, digits, round_up

_BANKS = 8 * CHUNK


def position(dims: Sequence[tuple[Value, Value]], index: Value) -> Value:
    """Where an index lies, given the extent and the step of each of its digits."""
    dims = [(extent, step) for extent, step in dims if extent != 1]
    found = digits([extent for extent, _ in dims], index)
    return sum((digit * step for digit, (_, step) in zip(found, dims, strict=False)), 0)


def _odd_chunks(elements: int) -> int:
    """The next pitch at which eight lines lie in different banks."""
    return (ceil_div(elements, CHUNK) | 1) * CHUNK


class Layout:
    """`tile` counts images, and then places on each axis. A block takes so many `bundles`, each with `span` result
    channels; without groups there is one, which may have a part of the channels. One product is `step_chunks` deep.

    Pitches and places count elements.
    """

    def __init__(self, stencil: Stencil, tile: tuple[int, ...], bundles: int, span: int, step_chunks: int) -> None:
        self.stencil, self.tile, self.bundles, self.span, self.step_chunks = stencil, tile, bundles, span, step_chunks
        self.pixels, self.columns = math.prod(tile), stencil.phases * span
        self.steps = ceil_div(stencil.chunks, step_chunks)
        self.teams = ceil_div(stencil.groups * stencil.outputs, bundles * span)
        """Sets of blocks that differ in their channels."""

        self.result_pitch = _odd_chunks(bundles * round_up(self.columns, SIDE))
        """Of a pixel's results."""
        self.filter_pitch = _odd_chunks(self.steps * step_chunks * CHUNK)
        """Of a column of the filters."""
        self.sum_pitch = stencil.chunks * CHUNK + 4
        """Of a column of a gradient's fp32 sums. At 4 more than a multiple of 8, a wave's lie in different banks."""
        self.filter_elements = bundles * self.columns * self.filter_pitch
        self.sum_bytes = 4 * bundles * self.columns * self.sum_pitch
        self._lay_out_patch()

    def _lay_out_patch(self) -> None:
        """Its axes are the images, the outer axes, a remainder, the last axis and the chunks of a pixel.

        The last axis is sorted by the remainder of its stride, so that adjacent places read adjacent pixels. Outer
        pitches are padded so that places go on through the banks from the end of one row to the start of the next.
        """
        *outer, last = self.stencil.slides
        self.pixel_chunks = self.bundles * self.stencil.bundle_chunks
        self.pixel_pitch = _odd_chunks(self.pixel_chunks * CHUNK)
        self.remainder_step = math.gcd(last.stride, last.dilation)
        """Only the remainders that are multiples of this are read."""
        self.remainders = min(last.stride // self.remainder_step, last.reach // self.remainder_step + 1)
        self.row_length = self.tile[-1] + last.reach // last.stride

        self.outer: list[tuple[int, int]] = []
        """The extent and the pitch of the images and of each outer axis."""
        size, passed = self.remainders * self.row_length * self.pixel_pitch, self.tile[-1] * self.pixel_pitch
        axes = [(1, 0), *((slide.stride, slide.reach) for slide in outer)]
        for (stride, reach), side in zip(axes[::-1], self.tile[-2::-1], strict=True):
            padded = range(size, size + _BANKS, CHUNK)
            pitch = next((each for each in padded if (each * stride - passed) % _BANKS == 0), size)
            extent = (side - 1) * stride + reach + 1
            self.outer.insert(0, (extent, pitch))
            size, passed = pitch * extent, passed * side
        self.patch_elements = size
        self.patch_chunks = math.prod(n for n, _ in self.outer) * self.remainders * self.row_length * self.pixel_chunks

    def corner(self, pixel: Value) -> Value:
        """Where a pixel's window starts in the patch."""
        strides = (1, *(slide.stride for slide in self.stencil.slides[:-1]))
        steps = [stride * pitch for stride, (_, pitch) in zip(strides, self.outer, strict=True)]
        return position(list(zip(self.tile, [*steps, self.pixel_pitch], strict=True)), pixel)

    def reach(self, chunk: Value) -> Value:
        """How far on from there a chunk of the window lies."""
        *outer, last = slides = self.stencil.slides
        *taps, last_tap, within = digits([*(slide.taps for slide in slides), self.stencil.bundle_chunks], chunk)
        column, remainder = last_tap * last.dilation // last.stride, last_tap * last.dilation % last.stride
        found = column * self.pixel_pitch + remainder // self.remainder_step * (self.row_length * self.pixel_pitch)
        found += within * CHUNK
        for tap, slide, (_, pitch) in zip(taps, outer, self.outer[1:], strict=True):
            found += tap * (slide.dilation * pitch)
        return found

    def sum_at(self, weight: Value) -> Value:
        """Where one of the block's weights, counted as in KYXC, lies among a gradient's sums."""
        stencil, (*outer, last) = self.stencil, self.stencil.work.window.axes
        tap, outputs = stencil.bundle_chunks * CHUNK, self.span // stencil.merged
        dims = [
            (self.bundles, self.columns * self.sum_pitch),
            (stencil.merged, outputs * self.sum_pitch + stencil.inputs),  # Groups lie along the diagonal.
            (outputs, self.sum_pitch),
            (math.prod(axis.taps for axis in outer), stencil.slides[-1].taps * tap),
            (last.taps, tap // stencil.abreast),
            (stencil.inputs, 1),
        ]
        return position(dims, weight)
