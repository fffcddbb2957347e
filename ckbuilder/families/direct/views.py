"""The views by which a block's patch, results and filters move between their arrays and shared memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckbuilder.families.direct.layout import Layout, position
from ckbuilder.families.direct.stencil import CHUNK, SIDE, Stencil, adjoins
from ckbuilder.index.sums import in_memory_order
from ckbuilder.index.values import (
    Dynamic,
    Expr,
    Value,
    ceil_div,
    digits,
    named,
    product,
    round_up,
    upper_bound,
    variable,
)
from ckbuilder.index.views import Dim, Side, View, along

_SHARED = "shared"
"""Shared memory as one more axis. The rows of a view that moves there are items, which threads take one at a time."""


def shared_place(items: Side, item: Value) -> Value:
    return position([(dim.extent, dim.steps[_SHARED]) for dim in items.dims], item)


def _packed(dims: Sequence[tuple[int, Mapping[str, int]]], step: int) -> Side:
    """Dimensions that lie densely in shared memory, the last one `step` apart."""
    packed: list[Dim] = []
    for extent, moves in reversed(dims):
        packed.insert(0, Dim(extent, {**moves, _SHARED: step}))
        step *= extent
    return Side(tuple(packed))


class Views:
    """Of the tile `t.row`, for a block of the team `t.batch`."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.stencil = layout, layout.stencil
        stencil, last = layout.stencil, layout.stencil.within_chunk
        extents = (stencil.work.window.batch, *(slide.output_size for slide in stencil.slides))
        counts = [ceil_div(extent, side) for extent, side in zip(extents, layout.tile, strict=True)]
        self.tiles, self._team = upper_bound(product(counts)), variable("t.batch", layout.teams)

        self._corner: list[Value] = []
        """The tile's first image and places."""
        for i, digit in enumerate(digits(counts, variable("t.row", self.tiles))):
            if isinstance(digit, Expr):  # Open sizes are taken to overhang, so that they share a kernel.
                digit = named(replace(digit, high=int(counts[i]) - (not isinstance(counts[i], Dynamic))), f"tile{i}")
            self._corner.append(digit * layout.tile[i])

        taps = Dim(stencil.abreast, {last.source: last.dilation, last.filter: last.tap_step})
        self._chunk = Side((taps, Dim(CHUNK // stencil.abreast, {stencil.depth_axis: 1})))
        window = [(slide.taps, {slide.filter: slide.tap_step}) for slide in stencil.slides]
        self._window = _packed([*window, (stencil.bundle_chunks, {stencil.depth_axis: CHUNK})], CHUNK)
        moves = [{"n": 1}, *({slide.result: slide.phases, f"place_{slide.result}": 1} for slide in stencil.slides)]
        self._pixels = _packed(list(zip(layout.tile, moves, strict=True)), layout.result_pitch)

    def patch(self) -> View:
        """Each item is a chunk."""
        layout, stencil, (image, *places) = self.layout, self.stencil, self._corner
        *outer, last = stencil.slides
        axes = zip(("n", *(slide.source for slide in outer)), layout.outer, strict=True)
        dims = [
            *(Dim(extent, {axis: 1, _SHARED: pitch}) for axis, (extent, pitch) in axes),
            Dim(layout.row_length, {last.source: last.stride, _SHARED: layout.pixel_pitch}),
            Dim(
                layout.remainders, {last.source: layout.remainder_step, _SHARED: layout.row_length * layout.pixel_pitch}
            ),
            Dim(layout.pixel_chunks, {stencil.depth_axis: CHUNK, _SHARED: CHUNK}),
        ]
        channel = self._team * (layout.bundles * stencil.merged * stencil.inputs) if stencil.groups > 1 else 0
        origin = {"n": image, stencil.depth_axis: channel}
        bounds = {"n": stencil.work.window.batch, stencil.depth_axis: stencil.groups * stencil.inputs}
        for slide, place in zip(stencil.slides, places, strict=True):
            origin[slide.source], bounds[slide.source] = place * slide.stride + slide.start, slide.source_size
        return View(stencil.source, in_memory_order(dims, stencil.source.tensor), self._chunk, origin, bounds)

    def results(self) -> View:
        """The tile of the result, which backward weight reads. An item is up to a chunk of adjacent elements."""
        layout, stencil, (image, *places), axis = self.layout, self.stencil, self._corner, self.stencil.column_axis
        origin = {"n": image, axis: self._team * (layout.bundles * layout.span)}
        bounds = {"n": stencil.work.window.batch, axis: stencil.groups * stencil.outputs}
        for slide, place in zip(stencil.slides, places, strict=True):
            origin |= {slide.result: place * slide.phases, f"place_{slide.result}": place}
            # Where all phases end together, a bound on the places leaves vectors free to cross them.
            is_whole = slide.result_size % slide.phases == 0
            bounds |= {f"place_{slide.result}": slide.output_size} if is_whole else {slide.result: slide.result_size}
        phases = list(_packed([(slide.phases, {slide.result: 1}) for slide in stencil.slides], layout.span).dims)
        last, run = stencil.slides[-1].result, layout.span
        if run == bounds[axis] and last not in bounds and adjoins(stencil.result, last, axis, run):
            run *= upper_bound(phases.pop().extent)  # A few channels make wider vectors together with the next pixels'.
            del bounds[axis]
        width = math.gcd(run, CHUNK)
        bundles = Dim(layout.bundles, {axis: layout.span, _SHARED: round_up(layout.columns, SIDE)})
        dims = [*self._pixels.dims, *phases, bundles, Dim(run // width, {axis: width, _SHARED: width})]
        return View(stencil.result, in_memory_order(dims, stencil.result.tensor), along(axis, width), origin, bounds)

    def real_pixels(self) -> View:
        """Tells which of the tile's pixels the result has."""
        results = self.results()
        bounds = {axis: size for axis, size in results.bounds.items() if axis != self.stencil.column_axis}
        return View(results.operand, self._pixels, Side(), results.origin, bounds)

    def terms(self) -> View:
        """The filters as the bundles' columns by depth. Another group's channels are outside, as padding is."""
        layout, stencil, pitch = self.layout, self.stencil, self.layout.filter_pitch
        columns = [
            (layout.bundles, {"g": stencil.merged}),
            *((slide.phases, {slide.filter: 1}) for slide in stencil.slides),
            (stencil.merged, {"g": 1, stencil.depth_axis: -stencil.inputs}),
            (layout.span // stencil.merged, {stencil.column_axis: 1}),
        ]
        axis, step = (
            ("g", layout.bundles * stencil.merged) if stencil.groups > 1 else (stencil.column_axis, layout.span)
        )
        origin = {axis: self._team * step} | {slide.filter: slide.first_tap for slide in stencil.slides}
        bounds = {"g": stencil.groups, stencil.depth_axis: stencil.inputs, stencil.column_axis: stencil.outputs}
        bounds |= {each.filter: each.taps for each in stencil.work.window.axes}
        return View(stencil.work.weight, _packed(columns, pitch), self._window + self._chunk, origin, bounds)

    def filters(self) -> View:
        """The same elements, with a chunk for an item."""
        terms = self.terms()
        items = in_memory_order([*terms.rows.dims, *self._window.dims], terms.tensor)
        return replace(terms, rows=items, cols=self._chunk)


class Access(NamedTuple):
    """How threads move a view's items."""

    width: int
    vector: int
    """No tile has narrower accesses than this, though some have wider ones."""
    lines: float
    """Of memory, that one access of 32 threads touches, as far as the first step between items tells."""
    has_op: bool

    @staticmethod
    def of(view: View) -> "Access":
        vector, step = view.vector(False), abs(int(upper_bound(view.row_modes[-1].steps[0])))
        lines = min(max(step / 2, vector / 2, 1), 32)
        return Access(upper_bound(view.cols.extent), vector, lines, view.operand.op is not None)


class Accesses:
    """What holds for every tile, so that weighing one needs no views."""

    def __init__(self, stencil: Stencil) -> None:
        # A block that overhangs on every axis, and so has to test every bound.
        extents = (stencil.work.window.batch, *(slide.output_size for slide in stencil.slides))
        tile, bundles = tuple(int(extent) + 1 for extent in extents), stencil.groups + 1 if stencil.groups > 1 else 1
        views = Views(Layout(stencil, tile, bundles, stencil.merged * stencil.outputs, 2))
        self.patch, self.results = Access.of(views.patch()), Access.of(views.results())
        self.filter_pieces = 0 if stencil.is_wgrad else CHUNK // views.terms().vector(False)
        """The loads that bring a chunk of the filters."""
