"""A depthwise convolution cut into strips: the views that the depthwise kernels slide over.

A strip is a few columns wide. A thread takes it from top to bottom in steps, with a window of the input in registers.
The input is whatever the window slides over, which in backward data is the output's gradient.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from ckbuilder.families.common.cost import size_class
from ckbuilder.index.products import phase_count, phases_of
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import Value, ceil_div, is_constant, named, round_up, upper_bound, variable
from ckbuilder.index.views import VECTOR_BYTES, Dim, Side, View, along
from ckbuilder.index.work import Axis, Convolution, Window
from ckbuilder.problem import Direction
from ckbuilder.targets import Target

INPUT, OUTPUT = 0, 1
"""The order of every pair below."""


class Slide:
    """An axis along which the window moves, by `count` places of the filter in each step.

    With dilation a thread takes every so-manyth pixel, and to it the filter is dense. Backward, the input counts as
    spread out by the stride, so that each place makes `up` outputs. The window's ends are multiples of `piece`.
    """

    def __init__(self, axis: Axis, is_backward: bool, count: int = 1, piece: int = 1) -> None:
        self.axis, self.piece, common = axis, piece, math.gcd(axis.stride, axis.dilation)
        if is_backward:
            self.names, self.sizes = (axis.output, axis.image), (axis.output_size, axis.size)
            self.stride, self.up, first_tap = 1, axis.stride, int(axis.before) - (axis.taps - 1) * axis.dilation
        else:
            self.names, self.sizes = (axis.image, axis.output), (axis.size, axis.output_size)
            self.stride, self.up, first_tap = axis.stride // common, 1, -int(axis.before)
        self.outputs, self.advance = count * self.up, count * self.stride
        """What a step makes, and the pixels by which it moves the window."""
        self.spacing = axis.dilation // common
        """Of a thread's outputs. That of its inputs is the dilation."""
        self.length = ceil_div(self.sizes[OUTPUT], self.spacing * self.outputs)
        """The steps that cover the axis."""
        self.is_whole = is_constant(self.length, 1) and axis.dilation == 1

        self.start = ceil_div(first_tap, self.up) // piece * piece
        """The first window's first pixel."""
        self.shift = first_tap - self.start * self.up
        """How far beyond that the first tap lies."""
        last = ((self.outputs - 1) * self.stride + axis.taps - 1 + self.shift) // self.up
        self.span = round_up(max(last + 1, self.advance), piece)
        """The window's pixels."""
        self.real = range(self.span)
        """Those of them that can be other than padding."""
        if self.is_whole:
            self.real = range(max(-self.start, 0), min(self.sizes[INPUT] - self.start, self.span))

    @cached_property
    def links(self) -> list[int]:
        """For each product of a step, the window's pixel."""
        up, real, taps = self.up, self.real, range(self.shift, self.shift + self.axis.taps)
        spread = [first + tap for first in range(0, self.outputs * self.stride, self.stride) for tap in taps]
        return [each // up for each in spread if each % up == 0 and each // up in real]

    def stepping(self, extent: int, steps: int = 1) -> Side:
        """So many windows, `steps` apart."""
        moves = (steps * self.advance * self.axis.dilation, steps * self.outputs * self.spacing)
        return Side((Dim(extent, dict(zip(self.names, moves, strict=True))),))

    def tasks(self, steps: int) -> Side:
        """The runs of so many steps that cover the axis. Under dilation, several interleave."""
        interleaved = Dim(self.spacing, {self.axis.output: 1, self.axis.image: self.axis.stride})
        return self.stepping(ceil_div(self.length, steps), steps) + Side((interleaved,))


@dataclass(frozen=True)
class Sizes:
    """All that a cost needs of the sizes that may be open, as plain numbers."""

    batch: int
    length: int
    """Steps from top to bottom."""
    lines: int
    """Strips, if each were as wide as the image."""
    width: int
    """Of the output."""
    planes: tuple[int, int]
    """Pixels in a channel."""

    def strips(self, cols: Slide) -> int:
        """If none is cut from top to bottom."""
        return self.lines * ceil_div(self.width, cols.spacing * cols.outputs) * cols.spacing


class Frame:
    """What does not depend on a strip's width.

    The rows are the last axis but one or, if `flat`, the batch; a step takes `height` of them. The taps of the axes
    that are left, the outer ones, are layers of the window.
    """

    def __init__(self, work: Convolution, flat: bool, height: int = 1) -> None:
        self.work, self.flat, window = work, flat, work.window
        self.is_backward = work.problem.direction is Direction.BACKWARD_DATA
        self.is_wgrad = work.problem.direction is Direction.BACKWARD_WEIGHT
        self.operands = (work.output, work.image) if self.is_backward else (work.image, work.output)
        self.element = self.operands[INPUT].tensor.element
        self.formula_arrays = sum(len(operand.tensors) - 1 for operand in self.operands)
        self.channels_last = self.operands[INPUT].tensor.strides["g"] == 1
        # Backward data sums over a multiplier's channels, so there they are layers.
        self.channels = along("g", window.groups) + along("k", 1 if self.is_backward else window.k)
        self.channel_count = int(upper_bound(self.channels.extent))

        self.slides = [Slide(axis, self.is_backward) for axis in window.axes]
        self.rows = Slide(self._row_axis(window), self.is_backward, height)
        self.outer = self.slides[: -1 if flat else -2]
        self.batches, self.outer_tasks, self.layers, self.origin = (
            self._share_phases() if self.is_backward else self._share_taps()
        )
        for axis in (self.rows.axis, window.axes[-1]):
            self.origin[axis.filter] = axis.taps - 1 if self.is_backward else 0
        self.layer_count = int(upper_bound(self.layers.extent))
        self.taps = self.layer_count * self.rows.axis.taps * window.axes[-1].taps
        self.looped = flat and not self.is_wgrad and (self.layer_count > 1 or self.batches > 1)
        """Whether the layers are taken one at a time."""

    def _row_axis(self, window: Window) -> Axis:
        return Axis("n", "n", "none", window.batch, window.batch, 1, 1, 1, 0) if self.flat else window.axes[-2]

    def _share_phases(self) -> tuple[int, Side, Side, dict[str, Value]]:
        """In backward data, each phase of the outer axes' strides is a batch of blocks."""
        axes = [slide.axis for slide in self.outer]
        batches = math.prod(map(phase_count, axes))
        tasks, layers = Side(), along("k", self.work.window.k)
        origin: dict[str, Value] = {}
        for axis, phase in zip(axes, phases_of(axes, variable("t.batch", batches)), strict=True):
            tasks, layers = tasks + Side((phase.pixels(axis),)), layers + Side((phase.reaching(axis),))
            origin |= phase.origin(axis)
        return batches, tasks, layers, origin

    def _share_taps(self) -> tuple[int, Side, Side, dict[str, Value]]:
        """In a flat gradient, each of the outer axes' taps is a batch of blocks. Else there is one batch."""
        shares = [slide.axis.taps if self.is_wgrad and self.flat else 1 for slide in self.outer]
        tasks, layers, number = Side(), Side(), variable("t.batch", math.prod(shares))
        origin: dict[str, Value] = {}
        for slide, count in zip(self.outer[::-1], shares[::-1], strict=True):
            axis = slide.axis
            tap, number = named(number % count, f"tap_{axis.filter}"), number // count
            tasks = Side((Dim(axis.output_size, {axis.image: axis.stride, axis.output: 1}),)) + tasks
            layers = Side((Dim(axis.taps // count, {axis.filter: 1, axis.image: axis.dilation}),)) + layers
            origin |= {axis.image: tap * axis.dilation - axis.before, axis.filter: tap}
        return math.prod(shares), tasks, layers, origin

    def _pixels(self, side: int) -> Side:
        return Side(tuple(Dim(slide.sizes[side], {slide.names[side]: 1}) for slide in self.slides))

    def planes(self, side: int) -> View:
        """Each image as one row."""
        images = along("n", self.work.window.batch)
        return View(Operand(self.operands[side].tensor), images, self.channels + self._pixels(side))

    def plane_size(self, side: int) -> int:
        return upper_bound(self._pixels(side).extent)

    def _vector(self, side: int, axis: str) -> int:
        """The widest access along an axis that is aligned wherever it lies on the others."""
        window = self.work.window
        extents = {"n": window.batch, "g": window.groups, "k": window.k}
        extents |= {slide.names[side]: slide.sizes[side] for slide in self.slides}
        others = Side(tuple(Dim(extent, {name: 1}) for name, extent in extents.items() if name != axis))
        return View(self.operands[side], others, along(axis, extents[axis])).vector(False)

    @cached_property
    def row_vectors(self) -> list[int]:
        return [self._vector(side, self.slides[-1].names[side]) for side in (INPUT, OUTPUT)]

    @cached_property
    def channel_vector(self) -> int:
        """For input and output alike."""
        is_possible = self.channels_last and self.work.window.k == 1
        return math.gcd(self._vector(INPUT, "g"), self._vector(OUTPUT, "g")) if is_possible else 1

    def sizes(self, selecting_for: Target | None = None) -> Sizes:
        """The call's own or, given a target, with open ones replaced by the classes that selection goes by."""
        window = self.work.window
        if selecting_for is not None:
            window = _typical(window, selecting_for)
        *slides, last = every = [Slide(axis, self.is_backward) for axis in window.axes]
        rows = Slide(self._row_axis(window), self.is_backward, self.rows.outputs // self.rows.up)
        outer = math.prod(ceil_div(int(slide.sizes[OUTPUT]), slide.up) for slide in slides[: len(self.outer)])
        lines = (1 if self.flat else int(window.batch)) * outer * rows.spacing if rows.length else 0
        read, written = (math.prod(int(slide.sizes[side]) for slide in every) for side in (INPUT, OUTPUT))
        return Sizes(int(window.batch), max(int(rows.length), 1), lines, int(last.sizes[OUTPUT]), (read, written))


def _typical(window: Window, target: Target) -> Window:
    axes = []
    for axis in window.axes:
        places = size_class(axis.output_size, target, 8)
        size = axis.size if type(axis.size) is int else places * axis.stride
        axes.append(replace(axis, size=size, output_size=places))
    return replace(window, batch=max(size_class(window.batch, target, 2), 1), axes=tuple(axes))


class Strips:
    """Strips that are `width` places wide. A task is so many `steps` down one of them."""

    def __init__(self, frame: Frame, width: int, steps: int = 1) -> None:
        self.frame, self.width, self.steps, last = frame, width, steps, frame.slides[-1]
        piece = 1
        if is_constant(frame.operands[INPUT].tensor.strides[last.names[INPUT]], 1) and last.axis.dilation == 1:
            # Memory runs along the rows, so the window is widened to whole vectors.
            piece = math.gcd(VECTOR_BYTES // frame.element.bytes, width * last.stride, last.sizes[INPUT])
        self.rows, self.cols = frame.rows, Slide(last.axis, frame.is_backward, width, piece)

    @cached_property
    def tasks(self) -> Side:
        frame, rows = self.frame, self.rows.tasks(self.steps)
        if frame.flat:
            return rows + frame.outer_tasks + self.cols.tasks(1)
        return along("n", frame.work.window.batch) + frame.outer_tasks + rows + self.cols.tasks(1)

    def _image(self, side: int, in_step: Side, corner: dict[str, int]) -> View:
        """Its rows are (task, channel), and its columns (step, `in_step`)."""
        frame = self.frame
        bounds = {slide.names[side]: slide.sizes[side] for slide in (*frame.outer, self.rows, self.cols)}
        cols = self.rows.stepping(self.steps) + in_step
        return View(frame.operands[side], self.tasks + frame.channels, cols, {**frame.origin, **corner}, bounds)

    def patch(self, rows: range, cols: range) -> View:
        """The input, as windows of which the first has these pixels."""
        pairs = (self.rows, rows), (self.cols, cols)
        window = Side(tuple(Dim(len(held), {slide.names[INPUT]: slide.axis.dilation}) for slide, held in pairs))
        return self._image(INPUT, self.frame.layers + window, {slide.names[INPUT]: held.start for slide, held in pairs})

    @cached_property
    def input(self) -> View:
        return self.patch(*(range(slide.start, slide.start + slide.span) for slide in (self.rows, self.cols)))

    @cached_property
    def output(self) -> View:
        dims = (Dim(slide.outputs, {slide.names[OUTPUT]: slide.spacing}) for slide in (self.rows, self.cols))
        return self._image(OUTPUT, Side(tuple(dims)), {})

    @cached_property
    def filter(self) -> View:
        """Channels by taps, which backward data takes in reverse."""
        frame, step = self.frame, -1 if self.frame.is_backward else 1
        taps = Side(tuple(Dim(slide.axis.taps, {slide.axis.filter: step}) for slide in (self.rows, self.cols)))
        return View(frame.work.weight, frame.channels, frame.layers + taps, frame.origin)
