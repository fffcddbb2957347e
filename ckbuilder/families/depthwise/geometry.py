"""A depthwise convolution, in any direction, as a window that slides down strips of the image.

    strip       a few adjacent columns of the output, from top to bottom
    step        one move of the window down a strip, which completes one or more rows of outputs
    task        a run of steps in one strip: the unit of work that a thread or a wave takes
    outer axes  the spatial axes that the window does not slide along, such as a volume's depth

The *input* is what the window slides over, and the *output* is the other activation. They are x and y in the forward
pass, dy and dx in backward data, and x and dy in backward weight (wgrad).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ckbuilder.families.common.cost import IMAGENET_UNIT, is_imagenet_square, size_class
from ckbuilder.index.products import phase_count, phases_of
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import Dynamic, Value, ceil_div, is_constant, named, round_up, upper_bound, variable
from ckbuilder.index.views import VECTOR_BYTES, Dim, Side, View, along, common_width
from ckbuilder.index.work import Axis, Convolution, Window
from ckbuilder.problem import Direction
from ckbuilder.targets import Target

INPUT, OUTPUT = 0, 1
"""The indices of every pair that has one entry for each activation."""


class StripAxis:
    """An axis along which the window moves, by `positions` positions of the filter in each step.

    Output o of a step and tap t meet the window's pixel (o * stride + t + shift) / upsampling, if that is whole.

    - Backward data is a forward pass with flipped taps, over an input with zeros inserted between its pixels. The
      convolution's stride becomes `upsampling`, and the products with those zeros are skipped.
    - Polyphase: dilation d becomes d / gcd(stride, d) interleaved dense convolutions. The window of each holds every
      d-th pixel.

    The window starts and ends at multiples of `alignment` pixels, so that it can be loaded in vectors.
    """

    def __init__(self, axis: Axis, is_backward_data: bool, positions: int = 1, alignment: int = 1) -> None:
        self.axis, self.taps, self.dilation, self.alignment = axis, axis.taps, axis.dilation, alignment
        common_factor = math.gcd(axis.stride, axis.dilation)
        if is_backward_data:
            self.names, self.sizes = (axis.output, axis.image), (axis.output_size, axis.size)
            self.stride, self.upsampling = 1, axis.stride
            first_tap = int(axis.before) - (axis.taps - 1) * axis.dilation
        else:
            self.names, self.sizes = (axis.image, axis.output), (axis.size, axis.output_size)
            self.stride, self.upsampling = axis.stride // common_factor, 1
            first_tap = -int(axis.before)

        self.phases = axis.dilation // common_factor
        """The interleaved convolutions. The outputs of one of them lie this far apart."""
        self.outputs = positions * self.upsampling
        """The outputs of one step."""
        self.advance = positions * self.stride
        """The pixels by which one step moves the window."""
        self.steps = ceil_div(self.sizes[OUTPUT], self.phases * self.outputs)
        """The steps that cover the axis in one phase."""
        self.is_single_step = is_constant(self.steps, 1) and axis.dilation == 1
        """Whether one window covers the axis, so that the padding's place in it is known at compile time."""

        self.start = ceil_div(first_tap, self.upsampling) // alignment * alignment
        """The coordinate of the first window's first pixel."""
        self.shift = first_tap - self.start * self.upsampling
        """How far the first output's first tap lies past that pixel."""
        last_pixel = ((self.outputs - 1) * self.stride + axis.taps - 1 + self.shift) // self.upsampling
        self.span = round_up(max(last_pixel + 1, self.advance), alignment)
        """The pixels in the window."""
        self.unpadded = range(self.span)
        """The window's pixels that can lie inside the image."""
        if self.is_single_step:
            self.unpadded = range(max(-self.start, 0), min(self.sizes[INPUT] - self.start, self.span))

    @cached_property
    def multiplied_pixels(self) -> list[int]:
        """The window's pixel for each pair of an output and a tap that a step multiplies."""
        pixels = []
        for output in range(self.outputs):
            for tap in range(self.taps):
                pixel, remainder = divmod(output * self.stride + tap + self.shift, self.upsampling)
                if remainder == 0 and pixel in self.unpadded:
                    pixels.append(pixel)
        return pixels

    def windows(self, count: int, steps_apart: int = 1) -> Side:
        """A dimension of `count` windows, which moves through the input and the output together."""
        moves = {
            self.names[INPUT]: steps_apart * self.advance * self.dilation,
            self.names[OUTPUT]: steps_apart * self.outputs * self.phases,
        }
        return Side((Dim(count, moves),))

    def tasks(self, task_steps: int) -> Side:
        """The first windows of the tasks that cover the axis, in every phase."""
        phases = Dim(self.phases, {self.axis.output: 1, self.axis.image: self.axis.stride})
        return self.windows(ceil_div(self.steps, task_steps), task_steps) + Side((phases,))


@dataclass(frozen=True)
class StripSizes:
    """What the cost models need of the sizes that a problem may leave open."""

    batch: int
    strip_steps: int
    """The steps from the top of a strip to its bottom."""
    full_width_strips: int
    """How many strips there would be if each were as wide as the image."""
    output_width: int
    plane_pixels: tuple[int, int]
    """The pixels in one channel of one image, of the input and of the output."""

    @property
    def is_open(self) -> bool:
        return any(isinstance(size, Dynamic) for size in (self.batch, *self.plane_pixels))

    def strips(self, cols: StripAxis) -> int:
        """The strips of one channel, over the whole batch."""
        return self.full_width_strips * ceil_div(self.output_width, cols.phases * cols.outputs) * cols.phases


class OuterSplit(NamedTuple):
    """How the outer axes' work is divided between blocks, tasks and the window."""

    batches: int
    """The sets of blocks that use different taps. `t.batch` says which one a block belongs to."""
    pixels: Side
    """The output's pixels on the outer axes. Each has its own strips."""
    taps: Side
    """The taps that one block takes on the outer axes."""
    origin: dict[str, Value]


class DepthwiseGeometry:
    """All that does not depend on the strips' width.

    Columns are the last spatial axis. Rows are the axis before it or, if `rows_are_batch`, the batch with a filter of
    one tap: that serves 1-D signals, and filters whose rows do not fit in registers. A step moves the filter down by
    `step_rows` positions.
    """

    def __init__(self, work: Convolution, rows_are_batch: bool, step_rows: int = 1) -> None:
        window, direction = work.window, work.problem.direction
        self.window, self.weight, self.signature = window, work.weight, work.signature
        self.rows_are_batch, self.step_rows = rows_are_batch, step_rows
        self.batch, self.multiplier = window.batch, window.k
        self.is_backward_data = direction is Direction.BACKWARD_DATA
        self.is_wgrad = direction is Direction.BACKWARD_WEIGHT

        self.operands = (work.output, work.image) if self.is_backward_data else (work.image, work.output)
        self.element, self.output_element = (operand.tensor.element for operand in self.operands)
        self.op_tensors = sum(len(operand.tensors) - 1 for operand in self.operands)
        """The further tensors, such as a bias, that the activations' elementwise ops read."""
        fastest_channel = "k" if self.is_backward_data and window.k > 1 else "g"
        self.channels_last = self.operands[INPUT].tensor.strides[fastest_channel] == 1
        # Backward data sums over the channel multiplier, which therefore counts among its outer taps.
        self.channels = along("g", window.groups) + along("k", 1 if self.is_backward_data else window.k)
        self.channel_count = int(upper_bound(self.channels.extent))

        self.axes = [StripAxis(axis, self.is_backward_data) for axis in window.axes]
        self.rows, self.last_axis = self._rows(window), self.axes[-1]
        self.outer_axes = self.axes[:-1] if rows_are_batch else self.axes[:-2]
        self.outer = self._split_by_phase() if self.is_backward_data else self._split_by_tap()
        self.batches = self.outer.batches
        self.origin = dict(self.outer.origin)
        for axis in (self.rows.axis, window.axes[-1]):
            self.origin[axis.filter] = axis.taps - 1 if self.is_backward_data else 0

        self.outer_taps = int(upper_bound(self.outer.taps.extent))
        self.taps = self.outer_taps * self.rows.taps * self.last_axis.taps
        """All the taps that a block uses of one channel's filter."""
        self.loops_over_outer_taps = rows_are_batch and not self.is_wgrad and (self.outer_taps > 1 or self.batches > 1)
        """If so, a task is one row of outputs, and each of its steps adds one outer tap to them."""

    def _rows(self, window: Window) -> StripAxis:
        if self.rows_are_batch:
            axis = Axis("n", "n", "none", window.batch, window.batch, taps=1, stride=1, dilation=1, before=0)
        else:
            axis = window.axes[-2]
        return StripAxis(axis, self.is_backward_data, self.step_rows)

    def _split_by_phase(self) -> OuterSplit:
        """Polyphase backward data: pixels with one residue modulo the stride use the same taps, and form a batch."""
        axes = [each.axis for each in self.outer_axes]
        batches = math.prod(map(phase_count, axes))
        pixels, taps = Side(), along("k", self.multiplier)
        origin: dict[str, Value] = {}
        for axis, phase in zip(axes, phases_of(axes, variable("t.batch", batches)), strict=True):
            pixels += Side((phase.pixels(axis),))
            taps += Side((phase.reaching(axis),))
            origin |= phase.origin(axis)
        return OuterSplit(batches, pixels, taps, origin)

    def _split_by_tap(self) -> OuterSplit:
        """One batch takes all taps. Only a wgrad down the batch axis has one for each outer tap, to save registers."""
        axes = [each.axis for each in self.outer_axes]
        counts = [axis.taps if self.is_wgrad and self.rows_are_batch else 1 for axis in axes]
        batches = math.prod(counts)
        pixels, taps, batch = Side(), Side(), variable("t.batch", batches)
        origin: dict[str, Value] = {}
        for axis, count in zip(reversed(axes), reversed(counts), strict=True):
            first_tap = named(batch % count, f"tap_{axis.filter}")
            batch //= count
            pixels = Side((Dim(axis.output_size, {axis.image: axis.stride, axis.output: 1}),)) + pixels
            taps = Side((Dim(axis.taps // count, {axis.filter: 1, axis.image: axis.dilation}),)) + taps
            origin |= {axis.image: first_tap * axis.dilation - axis.before, axis.filter: first_tap}
        return OuterSplit(batches, pixels, taps, origin)

    def _plane(self, side: int) -> Side:
        return Side(tuple(Dim(axis.sizes[side], {axis.names[side]: 1}) for axis in self.axes))

    def plane_pixels(self, side: int) -> int:
        """A plane is one channel of one image."""
        return upper_bound(self._plane(side).extent)

    def planes(self, side: int) -> View:
        """An activation without its elementwise op. Rows are images, and columns are (channel, pixel)."""
        return View(Operand(self.operands[side].tensor), along("n", self.batch), self.channels + self._plane(side))

    def _vector(self, side: int, name: str) -> int:
        """The widest access along the named axis that is aligned at every coordinate of the others."""
        extents = {"n": self.batch, "g": self.window.groups, "k": self.multiplier}
        extents |= {axis.names[side]: axis.sizes[side] for axis in self.axes}
        others = Side(tuple(Dim(extent, {other: 1}) for other, extent in extents.items() if other != name))
        return View(self.operands[side], others, along(name, extents[name])).vector(False)

    @cached_property
    def row_vectors(self) -> list[int]:
        """The most adjacent pixels that one access can take, of the input and of the output."""
        return [self._vector(side, self.last_axis.names[side]) for side in (INPUT, OUTPUT)]

    @cached_property
    def channel_vector(self) -> int:
        """The most adjacent channels that one access can take, of both activations."""
        if not self.channels_last or self.multiplier != 1:
            return 1
        return math.gcd(self._vector(INPUT, "g"), self._vector(OUTPUT, "g"))

    @cached_property
    def has_imagenet_image(self) -> bool:
        return is_imagenet_square([axis.output_size for axis in self.window.axes])

    @cached_property
    def may_overhang(self) -> bool:
        """Whether it is unknown which strips divide the width."""
        return isinstance(self.window.axes[-1].output_size, Dynamic) and not self.has_imagenet_image

    def channel_tiles(self, tile_channels: int) -> int:
        return ceil_div(self.channel_count, tile_channels)

    def activation_bytes(self, sizes: StripSizes) -> tuple[int, int]:
        """Those of the whole input, and of the whole output."""
        planes, (input_pixels, output_pixels) = sizes.batch * self.channel_count, sizes.plane_pixels
        return planes * input_pixels * self.element.bytes, planes * output_pixels * self.output_element.bytes

    def call_sizes(self) -> StripSizes:
        """The sizes of the call at hand, which set the launch arguments. Open ones stay `Dynamic`."""
        return self._sizes(self.window)

    def selection_sizes(self, target: Target) -> StripSizes:
        """The sizes that choose the kernel: each open one is replaced by its size class."""
        axes = []
        for axis in self.window.axes:
            output_size = size_class(axis.output_size, target, 8)
            if axis is self.window.axes[-1] and self.has_imagenet_image:
                output_size = output_size * IMAGENET_UNIT // 8
            size = axis.size if type(axis.size) is int else output_size * axis.stride
            axes.append(replace(axis, size=size, output_size=output_size))
        return self._sizes(replace(self.window, batch=max(size_class(self.batch, target, 2), 1), axes=tuple(axes)))

    def _sizes(self, window: Window) -> StripSizes:
        axes, rows = [StripAxis(axis, self.is_backward_data) for axis in window.axes], self._rows(window)
        batch = window.batch
        images = 1 if self.rows_are_batch else batch
        outer_axes = axes[: len(self.outer_axes)]
        outer_pixels = math.prod(ceil_div(axis.sizes[OUTPUT], axis.upsampling) for axis in outer_axes)
        input_pixels, output_pixels = (math.prod(axis.sizes[side] for axis in axes) for side in (INPUT, OUTPUT))
        return StripSizes(
            batch=batch,
            strip_steps=max(rows.steps, 1),
            full_width_strips=images * outer_pixels * rows.phases if rows.steps else 0,
            output_width=axes[-1].sizes[OUTPUT],
            plane_pixels=(input_pixels, output_pixels),
        )


class Strips:
    """The kernels' views, for strips that are `width` positions of the filter wide and tasks of `task_steps` steps.

    An activation's rows are (task, channel). Its columns count from the task's first window: (step, outer tap, row,
    column) for the input, and (step, row, column) for the output.
    """

    def __init__(self, geometry: DepthwiseGeometry, width: int, task_steps: int = 1) -> None:
        self.geometry, self.width, self.task_steps = geometry, width, task_steps
        last, strides = geometry.last_axis, geometry.operands[INPUT].tensor.strides
        alignment = 1
        if is_constant(strides[last.names[INPUT]], 1) and last.dilation == 1:
            # A row's pixels are adjacent in memory, so the window is widened to whole vectors.
            factors = VECTOR_BYTES // geometry.element.bytes, width * last.stride, last.sizes[INPUT]
            alignment = common_width(factors, geometry.element.bytes)
        self.rows = geometry.rows
        self.cols = StripAxis(last.axis, geometry.is_backward_data, width, alignment)

    @cached_property
    def tasks(self) -> Side:
        """All tasks of one channel. Consecutive ones lie side by side in the image."""
        geometry, down, across = self.geometry, self.rows.tasks(self.task_steps), self.cols.tasks(1)
        if geometry.rows_are_batch:
            return down + geometry.outer.pixels + across
        return along("n", geometry.batch) + geometry.outer.pixels + down + across

    @property
    def task_count(self) -> int:
        """In backward data, where the phases may differ, this is the count of the largest."""
        return upper_bound(self.tasks.extent)

    def _activation(self, side: int, within_step: Side, corner: dict[str, int]) -> View:
        geometry = self.geometry
        bounds = {axis.names[side]: axis.sizes[side] for axis in (*geometry.outer_axes, self.rows, self.cols)}
        strip_outputs = self.cols.outputs * self.cols.phases
        suits_image = geometry.has_imagenet_image and strip_outputs % IMAGENET_UNIT == 0
        if side == OUTPUT and suits_image and self.cols.sizes[OUTPUT] % strip_outputs == 0:
            del bounds[self.cols.names[OUTPUT]]  # No strip overhangs, so wgrad needs no branch for each column.
        rows, cols = self.tasks + geometry.channels, self.rows.windows(self.task_steps) + within_step
        return View(geometry.operands[side], rows, cols, geometry.origin | corner, bounds)

    def input_patches(self, rows: range, cols: range) -> View:
        """The input as one patch for each step, where the first task's first patch has these rows and columns."""
        patch, corner = self.geometry.outer.taps, {}
        for axis, pixels in ((self.rows, rows), (self.cols, cols)):
            patch += Side((Dim(len(pixels), {axis.names[INPUT]: axis.dilation}),))
            corner[axis.names[INPUT]] = pixels.start
        return self._activation(INPUT, patch, corner)

    @cached_property
    def input(self) -> View:
        """The input with patches that are exactly the windows."""
        rows, cols = (range(axis.start, axis.start + axis.span) for axis in (self.rows, self.cols))
        return self.input_patches(rows, cols)

    @cached_property
    def output(self) -> View:
        dims = (Dim(axis.outputs, {axis.names[OUTPUT]: axis.phases}) for axis in (self.rows, self.cols))
        return self._activation(OUTPUT, Side(tuple(dims)), {})

    @cached_property
    def filter(self) -> View:
        """Rows are channels, and columns are (outer tap, row, column). Backward data flips the last two."""
        geometry = self.geometry
        direction = -1 if geometry.is_backward_data else 1
        taps = Side(tuple(Dim(each.taps, {each.axis.filter: direction}) for each in (self.rows, self.cols)))
        return View(geometry.weight, geometry.channels, geometry.outer.taps + taps, geometry.origin)
