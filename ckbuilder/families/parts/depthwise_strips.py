"""A depthwise convolution cut into strips: the views that `kernel_src/depthwise.hpp` slides over."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from ckbuilder.elements import Element
from ckbuilder.families.parts.estimates import size_class
from ckbuilder.index.products import Phase, phase_count
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import Value, ceil_div, is_constant, most, named, round_up, variable
from ckbuilder.index.views import VECTOR_BYTES, Dim, Side, View, along
from ckbuilder.index.work import Axis, Convolution
from ckbuilder.problem import Direction
from ckbuilder.targets import Target


@dataclass(frozen=True)
class Slide:
    """An axis along which a thread's window moves. With dilation, a thread takes every so-manyth pixel."""

    axis: Axis
    is_backward: bool
    count: int
    """Places of the filter in one step."""
    piece: int = 1
    """The window's ends are multiples of this."""

    @cached_property
    def stride(self) -> int:
        return 1 if self.is_backward else self.axis.stride // math.gcd(self.axis.stride, self.axis.dilation)

    @cached_property
    def up(self) -> int:
        """Backward, the input counts as spread out by the stride."""
        return self.axis.stride if self.is_backward else 1

    @cached_property
    def outputs(self) -> int:
        return self.count * self.up

    @cached_property
    def advance(self) -> int:
        return self.count * self.stride

    @property
    def spacing(self) -> int:
        """Of a thread's outputs. That of its inputs is the dilation."""
        return self.axis.dilation // math.gcd(self.axis.stride, self.axis.dilation)

    @property
    def names(self) -> tuple[str, str]:
        """Of the axis in the input and in the output."""
        return (self.axis.output, self.axis.image) if self.is_backward else (self.axis.image, self.axis.output)

    @property
    def sizes(self) -> tuple[int, int]:
        return (self.axis.places, self.axis.size) if self.is_backward else (self.axis.size, self.axis.places)

    @cached_property
    def start(self) -> tuple[int, int]:
        """The first window's first pixel, and how far beyond it the first tap lies."""
        axis = self.axis
        reach = int(axis.before) - (axis.taps - 1) * axis.dilation if self.is_backward else -int(axis.before)
        pixel = ceil_div(reach, self.up) // self.piece * self.piece
        return pixel, reach - pixel * self.up

    @cached_property
    def span(self) -> int:
        last = ((self.outputs - 1) * self.stride + self.axis.taps - 1 + self.start[1]) // self.up
        return round_up(max(last + 1, self.advance), self.piece)

    @cached_property
    def length(self) -> int:
        """The steps that cover the axis."""
        return ceil_div(self.sizes[1], self.spacing * self.outputs)

    @property
    def is_whole(self) -> bool:
        """Whether one step is known to cover the axis."""
        return is_constant(self.length, 1) and self.axis.dilation == 1

    @cached_property
    def real(self) -> range:
        """The pixels of a window that can be other than padding."""
        if self.is_whole:
            return range(max(-self.start[0], 0), min(self.sizes[0] - self.start[0], self.span))
        return range(self.span)

    @cached_property
    def links(self) -> list[int]:
        """For each product of a step, the window's pixel."""
        taps = range(self.start[1], self.start[1] + self.axis.taps)
        spread = [output * self.stride + tap for output in range(self.outputs) for tap in taps]
        return [each // self.up for each in spread if each % self.up == 0 and each // self.up in self.real]

    @property
    def constants(self) -> dict[str, int]:
        own = {name: getattr(self, name) for name in ("stride", "up", "outputs", "advance", "span")}
        return own | {"taps": self.axis.taps, "shift": self.start[1], "first": self.real.start, "end": self.real.stop}

    def stepping(self, extent: int, steps: int = 1) -> Side:
        moves = (steps * self.advance * self.axis.dilation, steps * self.outputs * self.spacing)
        return Side((Dim(extent, dict(zip(self.names, moves, strict=True))),))

    def tasks(self, steps: int) -> Side:
        phases = Dim(self.spacing, {self.axis.output: 1, self.axis.image: self.axis.stride})
        return self.stepping(ceil_div(self.length, steps), steps) + Side((phases,))


@dataclass(frozen=True)
class Strips:
    """Threads slide down the last axis but one or, if `flat`, through the batch. All other taps are layers."""

    work: Convolution
    flat: bool
    width: int
    height: int = 1
    steps: int = 1

    @cached_property
    def is_backward(self) -> bool:
        return self.work.problem.direction is Direction.BACKWARD_DATA

    @cached_property
    def is_gradient(self) -> bool:
        return self.work.problem.direction is Direction.BACKWARD_WEIGHT

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        """What the window slides over, and what lies on its other side."""
        return (self.work.output, self.work.image) if self.is_backward else (self.work.image, self.work.output)

    @cached_property
    def element(self) -> Element:
        return self.operands[0].tensor.element

    @cached_property
    def channels_last(self) -> bool:
        return is_constant(self.operands[0].tensor.strides["g"], 1) or self.input.vector(True) > 1

    @cached_property
    def rows(self) -> Slide:
        window = self.work.window
        axis = Axis("n", "n", "none", window.batch, window.batch, 1, 1, 1, 0) if self.flat else window.axes[-2]
        return Slide(axis, self.is_backward, self.height)

    @cached_property
    def cols(self) -> Slide:
        """Where memory runs along them, the window is widened to whole vectors."""
        slide, tensor = Slide(self.work.window.axes[-1], self.is_backward, self.width), self.operands[0].tensor
        if not is_constant(tensor.strides[slide.names[0]], 1) or slide.axis.dilation > 1:
            return slide
        return replace(slide, piece=math.gcd(VECTOR_BYTES // tensor.element.bytes, slide.advance, slide.sizes[0]))

    @property
    def _outer(self) -> tuple[Axis, ...]:
        return self.work.window.axes[: -1 if self.flat else -2]

    @cached_property
    def batches(self) -> int:
        """Blocks share out the outer axes' phases in backward data, and a flat gradient's outer taps."""
        return math.prod(self._shares(axis) for axis in self._outer)

    def _shares(self, axis: Axis) -> int:
        return phase_count(axis) if self.is_backward else axis.taps if self.is_gradient and self.flat else 1

    @cached_property
    def _frame(self) -> tuple[Side, Side, dict[str, Value]]:
        """The outer axes' part of the tasks, the layers, and the origin."""
        tasks, layers, rest = Side(), Side(), variable("t.batch", self.batches)
        origin: dict[str, Value] = {}
        for axis in reversed(self._outer):
            share, rest = named(rest % self._shares(axis), f"share_{axis.image}"), rest // self._shares(axis)
            if self.is_backward:
                phase = Phase.of(axis, share)
                origin |= {axis.image: share, axis.output: phase.first_place, axis.filter: phase.first_tap}
                places = ceil_div(axis.size, axis.stride)
                taps = Dim(phase.taps, {axis.filter: phase.tap_step, axis.output: -phase.place_step})
            else:
                origin |= {axis.image: share * axis.dilation - axis.before, axis.filter: share}
                places, taps = (
                    axis.places,
                    Dim(axis.taps // self._shares(axis), {axis.filter: 1, axis.image: axis.dilation}),
                )
            tasks = Side((Dim(places, {axis.image: axis.stride, axis.output: 1}),)) + tasks
            layers = Side((taps,)) + layers
        origin |= {slide.axis.filter: (slide.axis.taps - 1) * self.is_backward for slide in (self.rows, self.cols)}
        return tasks, along("k", self.work.window.k) + layers if self.is_backward else layers, origin

    @cached_property
    def layers(self) -> int:
        return int(most(self._frame[1].extent))

    @cached_property
    def taps(self) -> int:
        return self.layers * self.rows.axis.taps * self.cols.axis.taps

    @cached_property
    def channel_count(self) -> int:
        return int(most(self.channels.extent))

    @cached_property
    def looped(self) -> bool:
        """Whether the layers are taken one at a time."""
        return self.flat and not self.is_gradient and (self.layers > 1 or self.batches > 1)

    @cached_property
    def channels(self) -> Side:
        return along("g", self.work.window.groups) + along("k", 1 if self.is_backward else self.work.window.k)

    @cached_property
    def tasks(self) -> Side:
        rows, outer = self.rows.tasks(self.steps), self._frame[0]
        return (rows + outer if self.flat else along("n", self.work.window.batch) + outer + rows) + self.cols.tasks(1)

    @cached_property
    def columns(self) -> int:
        """The tasks if none is cut from top to bottom."""
        return int(most(replace(self, steps=1).tasks.extent)) // max(int(self.rows.length), 1)

    @cached_property
    def plane_sizes(self) -> tuple[int, int]:
        """Pixels in a channel of the input and of the output."""
        image, output = (
            math.prod(getattr(axis, name) for axis in self.work.window.axes) for name in ("size", "places")
        )
        return (output, image) if self.is_backward else (image, output)

    def typical(self, target: Target) -> "Strips":
        """With the sizes that selection goes by."""
        window = self.work.window
        sides = (replace(axis, places=size_class(axis.places, target, 8)) for axis in window.axes)
        axes = tuple(a if type(a.size) is int else replace(a, size=a.places * a.stride) for a in sides)
        window = replace(window, batch=max(size_class(window.batch, target, 2), 1), axes=axes)
        return replace(self, work=replace(self.work, window=window))

    def _image(self, side: int, local: Side) -> View:
        slides = [*(Slide(axis, self.is_backward, 1) for axis in self._outer), self.rows, self.cols]
        bounds = {slide.names[side]: slide.sizes[side] for slide in slides}
        cols = self.rows.stepping(self.steps) + local
        return View(self.operands[side], self.tasks + self.channels, cols, self._frame[2], bounds)

    def patch(self, rows: range, cols: range) -> View:
        """The input, as windows of which the first has these pixels."""
        pairs = (self.rows, rows), (self.cols, cols)
        dims = (Dim(len(held), {slide.names[0]: slide.axis.dilation}) for slide, held in pairs)
        view = self._image(0, self._frame[1] + Side(tuple(dims)))
        return replace(view, origin={**view.origin, **{slide.names[0]: held.start for slide, held in pairs}})

    @cached_property
    def input(self) -> View:
        return self.patch(*(range(slide.start[0], slide.start[0] + slide.span) for slide in (self.rows, self.cols)))

    @cached_property
    def output(self) -> View:
        dims = (Dim(slide.outputs, {slide.names[1]: slide.spacing}) for slide in (self.rows, self.cols))
        return self._image(1, Side(tuple(dims)))

    @cached_property
    def filter(self) -> View:
        step = -1 if self.is_backward else 1
        dims = (Dim(slide.axis.taps, {slide.axis.filter: step}) for slide in (self.rows, self.cols))
        return View(self.work.weight, self.channels, self._frame[1] + Side(tuple(dims)), self._frame[2])

    def planes(self, side: int) -> View:
        """Each image as one row."""
        slides = [Slide(axis, self.is_backward, 1) for axis in self.work.window.axes]
        pixels = Side(tuple(Dim(slide.sizes[side], {slide.names[side]: 1}) for slide in slides))
        return View(Operand(self.operands[side].tensor), along("n", self.work.window.batch), self.channels + pixels)
