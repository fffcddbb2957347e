"""The views by which a block's patch, results and filters move between their arrays and shared memory.

In a view that is copied, each row is one chunk: up to 16 bytes that are adjacent in shared memory. Adjacent threads
take adjacent rows, so the rows are sorted into the array's memory order.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckbuilder.families.direct.geometry import (
    ATOM,
    PatchLayout,
    Stencil,
    StencilAxis,
    is_contiguous,
    strided_offset,
)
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
"""The offset in shared memory, as one more axis that a view's rows step along."""


def shared_offset(view: View, row: Value) -> Value:
    """Where a row of a copied view lies in shared memory."""
    return strided_offset([(dim.extent, dim.steps[_SHARED]) for dim in view.rows.dims], row)


def _dense_in_shared(dims: Sequence[tuple[int, Mapping[str, int]]], pitch: int) -> Side:
    """Adds to dimensions their steps in shared memory, where they are row-major and the last one has this pitch."""
    dense: list[Dim] = []
    for extent, steps in reversed(dims):
        dense.insert(0, Dim(extent, {**steps, _SHARED: pitch}))
        pitch *= extent
    return Side(tuple(dense))


def _window_axis(axis: StencilAxis) -> str:
    """The name of an axis that counts windows. No tensor has it, and it serves only for bounds checks."""
    return f"window_{axis.result}"


class PatchViews:
    """The views of pixel tile `t.row`, channel tile `t.batch` and slice `t.col`."""

    def __init__(self, layout: PatchLayout) -> None:
        self.layout = layout
        self.stencil = stencil = layout.stencil
        extents = (stencil.batch, *(axis.windows for axis in stencil.axes))
        tile_counts = [ceil_div(extent, side) for extent, side in zip(extents, layout.tile, strict=True)]
        self.pixel_tiles = upper_bound(product(tile_counts))
        self._channel_tile = variable("t.batch", layout.channel_tiles)
        self.first_in_slice = variable("t.col", stencil.slices) * stencil.slice_channels
        """The slice's first channel, within its group."""

        origin: list[Value] = []
        for i, index in enumerate(digits(tile_counts, variable("t.row", self.pixel_tiles))):
            if isinstance(index, Expr):
                # An open size is assumed to have a tile past its end, so that all sizes get the same bounds checks.
                last_index = tile_counts[i] - (0 if isinstance(tile_counts[i], Dynamic) else 1)
                index = named(replace(index, high=last_index), f"tile{i}")
            origin.append(index * layout.tile[i])
        self._first_image, *self._first_windows = origin

        # The elements of a chunk, the chunks of a window, and the pixels of the tile.
        last, channel_axis = stencil.unpacked_last_axis, stencil.source_channel_axis
        packed_taps = Dim(stencil.taps_per_chunk, {last.source: last.dilation, last.filter: last.tap_step})
        self._chunk = Side((packed_taps, Dim(stencil.chunk // stencil.taps_per_chunk, {channel_axis: 1})))
        taps = [(axis.taps, {axis.filter: axis.tap_step}) for axis in stencil.axes]
        self._window = _dense_in_shared([*taps, (stencil.chunks_per_tap, {channel_axis: stencil.chunk})], stencil.chunk)
        pixel_steps = [{"n": 1}, *({axis.result: axis.phases, _window_axis(axis): 1} for axis in stencil.axes)]
        self._pixels = _dense_in_shared(list(zip(layout.tile, pixel_steps, strict=True)), layout.result_pitch)

    def patch(self) -> View:
        """The part of the source that the tile's windows cover. It is copied."""
        layout, stencil, channel_axis = self.layout, self.stencil, self.stencil.source_channel_axis
        *outer, last = stencil.axes
        outer_dims = zip(("n", *(axis.source for axis in outer)), layout.outer_dims, strict=True)
        dims = [
            *(Dim(dim.extent, {name: 1, _SHARED: dim.pitch}) for name, dim in outer_dims),
            Dim(layout.row_length, {last.source: last.stride, _SHARED: layout.pixel_pitch}),
            Dim(layout.residues, {last.source: layout.residue_step, _SHARED: layout.residue_pitch}),
            Dim(layout.pixel_chunks, {channel_axis: stencil.chunk, _SHARED: stencil.chunk}),
        ]
        return self._of_source(in_memory_order(dims, stencil.source.tensor), self._chunk)

    def window_matrix(self) -> View:
        """The source with a row for each pixel of the tile, and a column for each k."""
        stencil, channel_axis = self.stencil, self.stencil.source_channel_axis
        pixel_steps = [{"n": 1}, *({axis.source: axis.stride} for axis in stencil.axes)]
        taps = (Dim(axis.taps, {axis.source: axis.dilation}) for axis in stencil.axes)
        window = Side((*taps, Dim(stencil.chunks_per_tap, {channel_axis: stencil.chunk})))
        return self._of_source(Side(tuple(map(Dim, self.layout.tile, pixel_steps))), window + self._chunk)

    def _of_source(self, rows: Side, columns: Side) -> View:
        """A view that starts at the first window's first element."""
        layout, stencil, channel_axis = self.layout, self.stencil, self.stencil.source_channel_axis
        # Without groups, all channel tiles read the same source channels.
        channel_step = layout.gemms * stencil.merged_groups * stencil.source_channels if stencil.groups > 1 else 0
        origin = {"n": self._first_image, channel_axis: self._channel_tile * channel_step + self.first_in_slice}
        bounds = {"n": stencil.batch, channel_axis: stencil.groups * stencil.source_channels}
        for axis, first_window in zip(stencil.axes, self._first_windows, strict=True):
            origin[axis.source] = first_window * axis.stride + axis.start
            bounds[axis.source] = axis.source_size
        return View(stencil.source, rows, columns, origin, bounds)

    def result_matrix(self) -> View:
        """The tile of the result, with a row for each pixel and a column for each of one GEMM's."""
        layout, stencil, channel_axis = self.layout, self.stencil, self.stencil.result_channel_axis
        origin = {"n": self._first_image, channel_axis: self._channel_tile * layout.tile_channels}
        bounds = {"n": stencil.batch, channel_axis: stencil.groups * stencil.result_channels}
        # Open sizes count as whole windows either all or none, which makes two kernels and not one for each mix.
        open_axes = [axis for axis in stencil.axes if isinstance(axis.result_size, Dynamic)]
        are_open_axes_whole = all(axis.result_size % axis.phases == 0 for axis in open_axes)
        for axis, first_window in zip(stencil.axes, self._first_windows, strict=True):
            origin |= {axis.result: first_window * axis.phases, _window_axis(axis): first_window}
            is_open = isinstance(axis.result_size, Dynamic) and axis.phases > 1
            is_whole = are_open_axes_whole if is_open else axis.result_size % axis.phases == 0
            if is_whole:  # A bound on whole windows lets a vector cross their phases.
                bounds[_window_axis(axis)] = axis.windows
            else:
                bounds[axis.result] = axis.result_size

        phases = _dense_in_shared([(axis.phases, {axis.result: 1}) for axis in stencil.axes], layout.gemm_channels)
        return View(stencil.result, self._pixels, phases + along(channel_axis, layout.gemm_channels), origin, bounds)

    def results(self) -> View:
        """The tile of the result, as a view that is copied out, or in backward weight copied in."""
        layout, stencil, channel_axis = self.layout, self.stencil, self.stencil.result_channel_axis
        matrix = self.result_matrix()
        origin, bounds = matrix.origin, dict(matrix.bounds)
        phase_dims, run, last = list(matrix.cols.dims[:-1]), layout.gemm_channels, stencil.axes[-1].result
        # If the block has all channels, the last axis's phases continue them in memory, which allows wider vectors.
        has_all_channels = run == bounds[channel_axis]
        if has_all_channels and last not in bounds and is_contiguous(stencil.result, last, channel_axis, run):
            run *= upper_bound(phase_dims.pop().extent)
            del bounds[channel_axis]
        width = math.gcd(run, stencil.chunk)
        dims = [
            *self._pixels.dims,
            *phase_dims,
            Dim(layout.gemms, {channel_axis: layout.gemm_channels, _SHARED: round_up(layout.columns, ATOM)}),
            Dim(run // width, {channel_axis: width, _SHARED: width}),
        ]
        rows = in_memory_order(dims, stencil.result.tensor)
        return View(stencil.result, rows, along(channel_axis, width), origin, bounds)

    def pixel_mask(self) -> View:
        """A row for each pixel of the tile. Only its bounds check is used, which fails past the result's edge."""
        results = self.results()
        bounds = {axis: size for axis, size in results.bounds.items() if axis != self.stencil.result_channel_axis}
        return View(results.operand, self._pixels, Side(), results.origin, bounds)

    def filter_matrix(self) -> View:
        """The block's filters, with a row for each column of each GEMM, and a column for each k.

        Each merged group starts one group's channels earlier than the one before. Its elements off the diagonal thus
        fall outside the channels' bounds, and load as zeros.
        """
        layout, stencil = self.layout, self.stencil
        source_axis, result_axis = stencil.source_channel_axis, stencil.result_channel_axis
        rows = [
            (layout.gemms, {"g": stencil.merged_groups}),
            *((axis.phases, {axis.filter: 1}) for axis in stencil.axes),
            (stencil.merged_groups, {"g": 1, source_axis: -stencil.source_channels}),
            (layout.gemm_channels // stencil.merged_groups, {result_axis: 1}),
        ]
        if stencil.groups > 1:
            origin = {"g": self._channel_tile * (layout.gemms * stencil.merged_groups)}
        else:
            origin = {result_axis: self._channel_tile * layout.gemm_channels}
        origin |= {axis.filter: axis.first_tap for axis in stencil.axes} | {source_axis: self.first_in_slice}
        bounds = {"g": stencil.groups, source_axis: stencil.source_channels, result_axis: stencil.result_channels}
        bounds |= stencil.filter_size
        columns = self._window + self._chunk
        return View(stencil.weight, _dense_in_shared(rows, layout.filter_pitch), columns, origin, bounds)

    def filters(self) -> View:
        """The elements of `filter_matrix`, as a view that is copied."""
        matrix = self.filter_matrix()
        chunks = in_memory_order([*matrix.rows.dims, *self._window.dims], matrix.tensor)
        return replace(matrix, rows=chunks, cols=self._chunk)


class ChunkAccess(NamedTuple):
    """How a thread loads or stores one chunk of a copied view."""

    width: int
    """The elements in the chunk."""
    vector: int
    """The elements in one load or store."""
    cache_lines: float
    """The 128-byte lines that 32 threads touch in one access, as estimated from the distance between two rows."""
    has_op: bool

    @staticmethod
    def of(view: View, element_bytes: int) -> "ChunkAccess":
        vector, row_step = view.vector(False), abs(upper_bound(view.row_modes[-1].steps[0]))
        cache_lines = 32 * int(min(max(row_step, vector) * element_bytes, 128)) / 128
        has_op = view.operand.op is not None
        return ChunkAccess(upper_bound(view.cols.extent), vector, max(cache_lines, 1), has_op)

    @property
    def vectors(self) -> int:
        return self.width // self.vector


class NarrowestAccesses:
    """Accesses that every tile can make, so that the search need not build views for each. Some can make wider ones."""

    def __init__(self, stencil: Stencil) -> None:
        # The worst case is a tile that overhangs on every axis, and so has to check every bound.
        # For an open size, any tile does.
        extents = stencil.batch, *(axis.windows for axis in stencil.axes)
        tile = tuple(3 if isinstance(extent, Dynamic) else extent + 1 for extent in extents)
        gemms = stencil.groups + 1 if stencil.groups > 1 else 1
        gemm_channels = stencil.merged_groups * stencil.result_channels
        views = PatchViews(PatchLayout(stencil, tile, gemms, gemm_channels, step_chunks=2))
        self.patch = ChunkAccess.of(views.patch(), stencil.element_bytes)
        self.results = ChunkAccess.of(views.results(), stencil.element_bytes)
        self.loads_per_filter_chunk = 0 if stencil.is_wgrad else stencil.chunk // views.filter_matrix().vector(False)
