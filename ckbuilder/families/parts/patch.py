"""A convolution as filters that slide over a staged patch, and where all of that lies in shared memory.

A product's rows are pixels. Its depth is a window of the source, in chunks of 8 elements, and its columns are the
result's channels. Backward data slides over dy with stride 1, and has columns for each pixel of a stride's square.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ckbuilder.families.base import Decline
from ckbuilder.index.sums import in_memory_order
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import Dynamic, Expr, Value, ceil_div, most, named, product, round_up, variable
from ckbuilder.index.views import Dim, Side, View, along
from ckbuilder.index.work import Axis, Convolution
from ckbuilder.problem import Direction

CHUNK = 8
SIDE = 16
"""Of the matrix instruction."""
SHARED = "shared"
"""The axis of shared memory, in elements."""


@dataclass(frozen=True)
class Slide:
    """One axis. Place i makes the results `phases * i + a`. Its tap t reads the source at
    `start + stride * i + dilation * t`, and the filter at `first_tap + tap_step * t + a`."""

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
        return Slide(a.image, a.size, a.output, a.places, a.filter, -a.before, a.stride, a.dilation, a.taps)

    @staticmethod
    def backward(a: Axis) -> "Slide":
        ends, before = (a.output, a.places, a.image, a.size, a.filter), int(a.before)
        if a.stride == 1:
            return Slide(*ends, before - (a.taps - 1) * a.dilation, 1, a.dilation, a.taps, a.taps - 1, -1)
        if a.dilation > 1:
            raise Decline("its backward data takes a stride or a dilation on an axis, and not both")
        back, ahead = (a.taps - 1 - before) // a.stride, ceil_div(before, a.stride)
        return Slide(*ends, -back, 1, 1, back + ahead + 1, before + a.stride * back, -a.stride, a.stride)

    @property
    def places(self) -> int:
        return ceil_div(self.result_size, self.phases)


def _adjoins(operand: Operand, outer: str, inner: str, extent: int) -> bool:
    """Whether one axis goes on where another ends, in all the operand's arrays."""
    return all(each.strides.get(outer, 0) == extent * each.strides.get(inner, 0) for each in operand.tensors)


def _odd_chunks(elements: int) -> int:
    """The next pitch at which eight lines lie in different banks."""
    return (ceil_div(elements, CHUNK) | 1) * CHUNK


def _digits(dims: Iterable[Dim], index: Value) -> list[Value]:
    digits: list[Value] = []
    for dim in list(dims)[:0:-1]:
        digits.insert(0, index % dim.extent)
        index = index // dim.extent
    return [index, *digits]


def shared_place(side: Side, index: Value) -> Value:
    dims = [dim for dim in side.dims if dim.extent != 1]
    return sum((digit * dim.steps[SHARED] for digit, dim in zip(_digits(dims, index), dims, strict=False)), 0)


class Box:
    """What moves between an array and so many `elements` of shared memory. The view's rows, which step along `SHARED`
    too, are items that threads take one at a time."""

    def __init__(self, view: View, elements: int) -> None:
        self.view, self.elements = view, elements
        self.items, self.width = most(view.rows.extent), most(view.cols.extent)
        self.vector = view.vector(False)
        self.pieces = self.width // self.vector
        # The lines of memory that one access of 32 threads touches, as far as the first step between items tells.
        self.lines = min(max(abs(most(view.row_walks[-1].steps[0])) / 2, self.vector / 2, 1), 32)


class Stencil:
    """What does not depend on the tile. `inputs` and `outputs` count one group's channels in source and result."""

    def __init__(self, work: Convolution) -> None:
        self.work, window = work, work.window
        backward = work.problem.direction is Direction.BACKWARD_DATA
        self.is_gradient = work.problem.direction is Direction.BACKWARD_WEIGHT
        self.source, self.result = (work.output, work.image) if backward else (work.image, work.output)
        self.depth_axis, self.column_axis = ("k", "c") if backward else ("c", "k")
        self.inputs, self.outputs = (window.k, window.c) if backward else (window.c, window.k)
        self.groups = window.groups
        ends = (self.source, self.depth_axis, self.inputs), (self.result, self.column_axis, self.outputs)
        if self.groups > 1 and not all(_adjoins(operand, "g", axis, count) for operand, axis, count in ends):
            raise Decline("each group's channels must follow those of the group before, as in NHWGC and NGCHW")

        # The groups of a bundle: they fill whole chunks, and the instruction if they can.
        self.merged = CHUNK // math.gcd(self.inputs, CHUNK)
        while self.merged * max(self.inputs, self.outputs) < SIDE:
            self.merged *= 2
        self.merged = min(self.merged, self.groups)
        self.bundle_chunks = ceil_div(self.merged * self.inputs, CHUNK)

        # With up to four channels, a chunk holds several taps of the last axis.
        self.abreast = max(CHUNK >> (self.inputs - 1).bit_length(), 1) if self.groups == 1 else 1
        *outer, last = map(Slide.backward if backward else Slide.forward, window.axes)
        moves = {last.source: last.dilation, last.filter: last.tap_step}
        self.chunk = Side((Dim(self.abreast, moves), Dim(CHUNK // self.abreast, {self.depth_axis: 1})))
        taps = ceil_div(last.taps, self.abreast)
        last = replace(last, taps=taps, dilation=last.dilation * self.abreast, tap_step=last.tap_step * self.abreast)
        self.slides = (*outer, last)
        self.chunks = math.prod(slide.taps for slide in self.slides) * self.bundle_chunks
        self.phases = math.prod(slide.phases for slide in self.slides)
        self.weights = self.groups * self.inputs * self.outputs * math.prod(axis.taps for axis in window.axes)
        read = math.prod(min(slide.stride, slide.taps * self.abreast) for slide in self.slides) * self.inputs
        written = self.phases * self.outputs * self.result.tensor.element.bytes
        self.place_bytes = self.groups * (2 * read + written)
        """What has to cross device memory for each place."""


@dataclass(frozen=True)
class Layout:
    """A block's tile and channels."""

    stencil: Stencil
    tile: tuple[int, ...]
    """Images, and then places on each axis."""
    bundles: int
    span: int
    """A bundle's result channels. Without groups, teams may each take a part of them."""
    step_chunks: int
    """The depth of one product."""

    @cached_property
    def pixels(self) -> int:
        return math.prod(self.tile)

    @cached_property
    def columns(self) -> int:
        return self.stencil.phases * self.span

    @cached_property
    def teams(self) -> int:
        """Sets of blocks that differ in their channels."""
        return ceil_div(self.stencil.groups * self.stencil.outputs, self.bundles * self.span)

    @cached_property
    def result_pitch(self) -> int:
        return _odd_chunks(self.bundles * round_up(self.columns, SIDE))

    @cached_property
    def filter_pitch(self) -> int:
        return _odd_chunks(self.steps * self.step_chunks * CHUNK)

    @cached_property
    def filter_elements(self) -> int:
        return self.bundles * self.columns * self.filter_pitch

    @cached_property
    def steps(self) -> int:
        return ceil_div(self.stencil.chunks, self.step_chunks)

    @cached_property
    def tile_bytes(self) -> int:
        """What a tile moves between the cache and shared memory."""
        return sum(2 * box.items * box.width for box in (self.patch, self.results))

    @cached_property
    def narrowness(self) -> float:
        """How many teams share each 128 bytes of the result."""
        is_shared = self.teams > 1 and not self.stencil.work.problem.layout.channels_first
        return 64 / (self.bundles * self.span) if is_shared else 0

    @cached_property
    def raggedness(self) -> float:
        """The traffic that is added where a block's rows or channels end within a sector of memory."""
        stencil, last = self.stencil, self.stencil.slides[-1]
        row = self.tile[-1] * stencil.groups * min(stencil.inputs * last.stride, stencil.outputs * last.phases)
        return 5 / max(row, 16) + (0.14 if self.narrowness and self.bundles * self.span % 16 else 0)

    @cached_property
    def filter_pieces(self) -> int:
        """The loads that bring a chunk of the filters."""
        return CHUNK // self.terms.vector(False)

    @cached_property
    def counts(self) -> list[int]:
        """Of tiles, along the batch and each axis."""
        extents = (self.stencil.work.window.batch, *(slide.places for slide in self.stencil.slides))
        return [ceil_div(extent, side) for extent, side in zip(extents, self.tile, strict=True)]

    @cached_property
    def _corner(self) -> list[Value]:
        """The tile's first image and places. Open sizes are taken to overhang, so that they share a kernel."""
        digits = _digits((Dim(count, {}) for count in self.counts), variable("t.row", most(product(self.counts))))
        corner: list[Value] = []
        for i, (digit, count, side) in enumerate(zip(digits, self.counts, self.tile, strict=True)):
            if isinstance(digit, Expr):
                digit = named(replace(digit, high=int(count) - (not isinstance(count, Dynamic))), f"tile{i}")
            corner.append(digit * side)
        return corner

    @cached_property
    def _team(self) -> Value:
        return variable("t.batch", self.teams)

    @cached_property
    def _patch(self) -> tuple[list[Dim], list[int], int, int]:
        """Its dimensions, the pitch of each axis and of a remainder, and its elements.

        The last axis is sorted by the remainder of its stride, so that adjacent places read adjacent pixels. Outer
        pitches are padded so that places go on through the banks from the end of one row to the start of the next.
        """
        stencil, (*outer, last) = self.stencil, self.stencil.slides
        chunks = self.bundles * stencil.bundle_chunks
        pitch, reach = _odd_chunks(chunks * CHUNK), (last.taps - 1) * last.dilation
        common, length = math.gcd(last.stride, last.dilation), self.tile[-1] + reach // last.stride
        remainders = min(last.stride // common, reach // common + 1)
        dims = [
            Dim(length, {last.source: last.stride, SHARED: pitch}),
            Dim(remainders, {last.source: common, SHARED: length * pitch}),
            Dim(chunks, {stencil.depth_axis: CHUNK, SHARED: CHUNK}),
        ]
        pitches, size, passed = [pitch], remainders * length * pitch, self.tile[-1] * pitch
        axes = [("n", 1, 0), *((each.source, each.stride, (each.taps - 1) * each.dilation) for each in outer)]
        for (axis, stride, reach), side in zip(axes[::-1], self.tile[-2::-1], strict=True):
            padded = range(size, size + 8 * CHUNK, CHUNK)
            size = next((each for each in padded if (each * stride - passed) % (8 * CHUNK) == 0), size)
            dims.insert(0, Dim((side - 1) * stride + reach + 1, {axis: 1, SHARED: size}))
            pitches.insert(0, size)
            size, passed = size * most(dims[0].extent), passed * side
        return dims, pitches, length * pitch, size

    def corner(self, pixel: Value) -> Value:
        """Where a pixel's window starts in the patch."""
        strides = (1, *(slide.stride for slide in self.stencil.slides[:-1]), 1)
        steps = zip(self.tile, strides, self._patch[1], strict=True)
        return shared_place(Side(tuple(Dim(side, {SHARED: stride * pitch}) for side, stride, pitch in steps)), pixel)

    def reach(self, chunk: Value) -> Value:
        """How far on from there a chunk of the window lies."""
        (_, (_, *pitches, pitch), remainder_pitch, _), (*outer, last) = self._patch, self.stencil.slides
        *taps, tap, within = _digits(self._depth.dims, chunk)
        place, common = tap * last.dilation, math.gcd(last.stride, last.dilation)
        start = place // last.stride * pitch + place % last.stride // common * remainder_pitch + within * CHUNK
        return sum((t * (s.dilation * step) for t, s, step in zip(taps, outer, pitches, strict=True)), start)

    @cached_property
    def patch(self) -> Box:
        stencil, (image, *places) = self.stencil, self._corner
        channel = self._team * (self.bundles * stencil.merged * stencil.inputs) if stencil.groups > 1 else 0
        origin = {"n": image, stencil.depth_axis: channel}
        origin |= {s.source: place * s.stride + s.start for s, place in zip(stencil.slides, places, strict=True)}
        bounds = {"n": stencil.work.window.batch, stencil.depth_axis: stencil.groups * stencil.inputs}
        bounds |= {slide.source: slide.source_size for slide in stencil.slides}
        rows = in_memory_order(self._patch[0], stencil.source.tensor)
        return Box(View(stencil.source, rows, stencil.chunk, origin, bounds), self._patch[3])

    @cached_property
    def _pixels(self) -> Side:
        moves = [{"n": 1}, *({s.result: s.phases, f"place_{s.result}": 1} for s in self.stencil.slides)]
        return _packed(list(zip(self.tile, moves, strict=True)), self.result_pitch)

    def _phases(self, axis: str, step: int) -> Side:
        """`axis` names the field of a slide that they move along."""
        return _packed([(slide.phases, {getattr(slide, axis): 1}) for slide in self.stencil.slides], step)

    @cached_property
    def results(self) -> Box:
        """The tile of the result, which backward weight reads."""
        stencil, (image, *places), axis = self.stencil, self._corner, self.stencil.column_axis
        origin = {"n": image, axis: self._team * (self.bundles * self.span)}
        bounds = {"n": stencil.work.window.batch, axis: stencil.groups * stencil.outputs}
        for slide, place in zip(stencil.slides, places, strict=True):
            origin |= {slide.result: place * slide.phases, f"place_{slide.result}": place}
            is_whole = slide.result_size % slide.phases == 0
            bounds |= {f"place_{slide.result}": slide.places} if is_whole else {slide.result: slide.result_size}
        phases, last, run = list(self._phases("result", self.span).dims), stencil.slides[-1], self.span
        if run == bounds[axis] and last.result not in bounds and _adjoins(stencil.result, last.result, axis, run):
            run *= most(phases.pop().extent)  # A few channels make wider vectors together with the next pixels'.
            del bounds[axis]
        width = math.gcd(run, CHUNK)
        bundles = Dim(self.bundles, {axis: self.span, SHARED: round_up(self.columns, SIDE)})
        dims = [*self._pixels.dims, *phases, bundles, Dim(run // width, {axis: width, SHARED: width})]
        rows = in_memory_order(dims, stencil.result.tensor)
        return Box(View(stencil.result, rows, along(axis, width), origin, bounds), self.pixels * self.result_pitch)

    @property
    def real_pixels(self) -> View:
        """Tells which of the tile's pixels the result has."""
        bounds = {axis: size for axis, size in self.results.view.bounds.items() if axis != self.stencil.column_axis}
        return View(self.stencil.result, self._pixels, Side(), self.results.view.origin, bounds)

    @cached_property
    def _depth(self) -> Side:
        stencil = self.stencil
        taps = [(slide.taps, {slide.filter: slide.tap_step}) for slide in stencil.slides]
        return _packed([*taps, (stencil.bundle_chunks, {stencil.depth_axis: CHUNK})], CHUNK)

    @cached_property
    def terms(self) -> View:
        """The filters as the bundles' columns by depth. Another group's channels are outside, as padding is."""
        stencil = self.stencil
        siblings = (stencil.merged, {"g": 1, stencil.depth_axis: -stencil.inputs})
        channels = _packed([siblings, (self.span // stencil.merged, {stencil.column_axis: 1})], self.filter_pitch)
        bundles = _packed([(self.bundles, {"g": stencil.merged})], self.columns * self.filter_pitch)
        columns = bundles + self._phases("filter", self.span * self.filter_pitch) + channels
        axis, step = ("g", self.bundles * stencil.merged) if stencil.groups > 1 else (stencil.column_axis, self.span)
        origin = {axis: self._team * step} | {slide.filter: slide.first_tap for slide in stencil.slides}
        bounds = {"g": stencil.groups, stencil.depth_axis: stencil.inputs, stencil.column_axis: stencil.outputs}
        bounds |= {each.filter: each.taps for each in stencil.work.window.axes}
        return View(stencil.work.weight, columns, self._depth + stencil.chunk, origin, bounds)

    def filters(self, operand: Operand, origin: Mapping[str, Value]) -> Box:
        """The same elements in chunks, of `operand`."""
        terms = self.terms
        rows = in_memory_order([*terms.rows.dims, *self._depth.dims], operand.tensor)
        view = View(operand, rows, self.stencil.chunk, {**terms.origin, **origin}, terms.bounds)
        return Box(view, self.filter_elements)


def _packed(dims: list[tuple[int, dict[str, int]]], step: int) -> Side:
    """Dimensions that lie densely in shared memory, the last one `step` apart."""
    packed: list[Dim] = []
    for extent, moves in reversed(dims):
        packed.insert(0, Dim(extent, {**moves, SHARED: step}))
        step *= extent
    return Side(tuple(packed))
