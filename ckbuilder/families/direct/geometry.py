"""The direct kernels' geometry: any direction of convolution as a stencil, and one tile of it in shared memory.

A stencil slides a window over a source tensor. As a GEMM it is

    result(pixel, column) = sum over k of window(pixel, k) * filter(column, k)

where a pixel is one position of the window, a column is a channel of the result, and k runs over taps and channels.

    forward          The source is x, and the result is y.
    backward data    The source is dy, and the result is dx. A stride becomes further columns: see `StencilAxis`.
    backward weight  The tensors are those of the forward pass, but the kernel reads dy as the "result", sums over the
                     pixels, and computes the filter.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckbuilder.families.base import Decline
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import Value, ceil_div, digits, round_up
from ckbuilder.index.work import Axis, Convolution
from ckbuilder.problem import Direction

CHUNK_BYTES = 16
"""What a lane reads from shared memory at once. A window consists of whole chunks."""
ATOM = 16
"""The M and N of the matrix instruction."""


@dataclass(frozen=True)
class StencilAxis:
    """One spatial axis, with its names in the source, the result and the filter. For window i and each phase a:

    result[phases * i + a] = sum over taps t of
        source[start + stride * i + dilation * t] * filter[first_tap + tap_step * t + a]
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
    def forward(axis: Axis) -> "StencilAxis":
        tensors = (axis.image, axis.size, axis.output, axis.output_size, axis.filter)
        return StencilAxis(*tensors, start=-axis.before, stride=axis.stride, dilation=axis.dilation, taps=axis.taps)

    @staticmethod
    def backward(axis: Axis) -> "StencilAxis":
        """Backward data correlates dy with the flipped filter, at stride 1.

        With a stride s it is a sub-pixel convolution: one window of dy gives s adjacent pixels of dx, its phases, and
        each phase uses every s-th tap.
        """
        tensors, padding = (axis.output, axis.output_size, axis.image, axis.size, axis.filter), int(axis.before)
        if axis.stride == 1:
            start = padding - (axis.taps - 1) * axis.dilation
            return StencilAxis(
                *tensors, start, stride=1, dilation=axis.dilation, taps=axis.taps, first_tap=axis.taps - 1, tap_step=-1
            )
        if axis.dilation > 1:
            raise Decline("its backward data takes a stride or a dilation on an axis, and not both")
        # The window holds every pixel of dy that any of the phases reads.
        pixels_before, pixels_after = (axis.taps - 1 - padding) // axis.stride, ceil_div(padding, axis.stride)
        return StencilAxis(
            *tensors,
            start=-pixels_before,
            stride=1,
            dilation=1,
            taps=pixels_before + 1 + pixels_after,
            first_tap=padding + axis.stride * pixels_before,
            tap_step=-axis.stride,
            phases=axis.stride,
        )

    @property
    def windows(self) -> int:
        """The positions that the window takes."""
        return ceil_div(self.result_size, self.phases)

    @property
    def reach(self) -> int:
        """The distance in the source from a window's first tap to its last."""
        return (self.taps - 1) * self.dilation


def is_contiguous(operand: Operand, outer: str, inner: str, inner_extent: int) -> bool:
    """Whether two axes can be walked as one, in all of the operand's tensors."""
    return all(each.strides.get(outer, 0) == inner_extent * each.strides.get(inner, 0) for each in operand.tensors)


class Stencil:
    """The part of the geometry that does not depend on the tile. Raises `Decline` if the kernels cannot address it.

    With `slice_bytes`, a window has only so much of a group's source channels, and the views find the slice in `t.col`.
    """

    def __init__(self, work: Convolution, slice_bytes: int | None = None) -> None:
        window, is_dgrad = work.window, work.problem.direction is Direction.BACKWARD_DATA
        self.is_wgrad = work.problem.direction is Direction.BACKWARD_WEIGHT
        self.channels_first, self.signature = work.problem.layout.channels_first, work.signature
        self.batch, self.groups = window.batch, window.groups
        self.source, self.result = (work.output, work.image) if is_dgrad else (work.image, work.output)
        self.source_channel_axis, self.result_channel_axis = ("k", "c") if is_dgrad else ("c", "k")
        self.source_channels, self.result_channels = (window.k, window.c) if is_dgrad else (window.c, window.k)
        """The channels of one group."""
        self.weight = work.weight
        self.element_bytes = self.source.tensor.element.bytes
        self.chunk = CHUNK_BYTES // self.element_bytes
        """The elements in a chunk."""
        self.filter_size = {axis.filter: axis.taps for axis in window.axes}
        self.filter_taps = math.prod(self.filter_size.values())
        if self.groups > 1 and not (
            is_contiguous(self.source, "g", self.source_channel_axis, self.source_channels)
            and is_contiguous(self.result, "g", self.result_channel_axis, self.result_channels)
        ):
            raise Decline("each group's channels must follow those of the group before, as in NHWGC and NGCHW")

        self.is_sliced = slice_bytes is not None
        self.slice_channels = slice_bytes // self.element_bytes if slice_bytes else self.source_channels
        self.slices = ceil_div(self.source_channels, self.slice_channels)
        self.merged_groups = 1 if self.is_sliced else self._merged_groups()
        """The groups that share one GEMM, whose filter is then block-diagonal."""
        self.chunks_per_tap = ceil_div(self.merged_groups * self.slice_channels, self.chunk)
        padded_channels = 1 << (self.slice_channels - 1).bit_length()
        self.taps_per_chunk = max(self.chunk // padded_channels, 1) if self.groups == 1 else 1
        """Channels that fill half a chunk or less share it among several taps of the last axis."""

        *outer, last = map(StencilAxis.backward if is_dgrad else StencilAxis.forward, window.axes)
        packed = replace(
            last,
            taps=ceil_div(last.taps, self.taps_per_chunk),
            dilation=last.dilation * self.taps_per_chunk,
            tap_step=last.tap_step * self.taps_per_chunk,
        )
        self.axes = (*outer, packed)
        """On the last axis, the taps that share a chunk count as one."""
        self.unpacked_last_axis = last
        self.window_chunks = math.prod(axis.taps for axis in self.axes) * self.chunks_per_tap
        self.window_elements = self.window_chunks * self.chunk
        self.phases = math.prod(axis.phases for axis in self.axes)

        new_source_pixels = math.prod(min(axis.stride, axis.taps * self.taps_per_chunk) for axis in self.axes)
        source_bytes = new_source_pixels * self.source_channels * self.element_bytes
        bytes_per_result = self.result.tensor.element.bytes + self.result.residual_bytes
        result_bytes = self.phases * self.result_channels * bytes_per_result
        self.dram_bytes_per_pixel = self.groups * (source_bytes + result_bytes)

    def _merged_groups(self) -> int:
        """The fewest groups whose source channels fill whole chunks, and that fill the atom on at least one side."""
        count = self.chunk // math.gcd(self.source_channels, self.chunk)
        while count * max(self.source_channels, self.result_channels) < ATOM:
            count *= 2
        return min(count, self.groups)


def strided_offset(dims: Sequence[tuple[Value, Value]], index: Value) -> Value:
    """The offset of a row-major index, given the extent and the stride of each dimension."""
    dims = [(extent, stride) for extent, stride in dims if extent != 1]
    coordinates = digits([extent for extent, _ in dims], index)
    return sum((coordinate * stride for coordinate, (_, stride) in zip(coordinates, dims, strict=False)), 0)


def _conflict_free_pitch(elements: int, chunk: int) -> int:
    """Rounds up to an odd number of chunks. Eight adjacent rows then hold any one chunk in different banks."""
    return (ceil_div(elements, chunk) | 1) * chunk


class PatchDim(NamedTuple):
    extent: int
    pitch: int


class PatchLayout:
    """One block's tile, and where its patch, results and filters lie in shared memory. Offsets count elements.

    `tile` counts images, and then pixels on each axis. The block's channel tile is `gemms` sets of merged groups, each
    with `gemm_channels` result channels. Without groups there is one GEMM, which may have only some of the channels.
    One k-step of the matrix instruction takes `step_chunks` chunks. The patch is laid out for so many `banks`.
    """

    def __init__(
        self, stencil: Stencil, tile: tuple[int, ...], gemms: int, gemm_channels: int, step_chunks: int, banks: int = 32
    ) -> None:
        self.stencil, self.tile, self.gemms, self.gemm_channels = stencil, tile, gemms, gemm_channels
        self.pixels, self.columns = math.prod(tile), stencil.phases * gemm_channels
        """The rows and the columns of each GEMM."""
        self.step_k, self.k_steps = step_chunks * stencil.chunk, ceil_div(stencil.window_chunks, step_chunks)
        self.tile_channels = gemms * gemm_channels
        self.channel_tiles = ceil_div(stencil.groups * stencil.result_channels, self.tile_channels)

        # The results are [pixel][gemm][column], and the filters [gemm][column][k].
        self.result_pitch = _conflict_free_pitch(gemms * round_up(self.columns, ATOM), stencil.chunk)
        self.filter_pitch = _conflict_free_pitch(self.k_steps * self.step_k, stencil.chunk)
        self.filter_elements = gemms * self.columns * self.filter_pitch
        # Backward weight ends with its fp32 accumulators as [gemm][column][k]. A pitch of 4 modulo 8 spreads a wave's
        # stores over the banks.
        self.reduction_pitch = round_up(stencil.window_elements, 8) + 4
        self.reduction_bytes = 4 * gemms * self.columns * self.reduction_pitch
        self._lay_out_patch(bank_row=4 * banks // stencil.element_bytes)

    def _lay_out_patch(self, bank_row: int) -> None:
        """The patch is [image][outer axes][x % stride][x / stride][chunk], where x is the last axis.

        Deinterleaving x by its stride makes adjacent windows read adjacent pixels, free of bank conflicts. Each outer
        pitch is padded to carry that from the end of a row to the start of the next, so that for every pixel

            window_offset(pixel) = pixel * pixel_pitch   (modulo a row of banks)

        wherever the strides allow it.
        """
        *outer, last = self.stencil.axes
        chunk = self.stencil.chunk
        self.pixel_chunks = self.gemms * self.stencil.chunks_per_tap
        self.pixel_pitch = _conflict_free_pitch(self.pixel_chunks * chunk, chunk)
        self.residue_step = math.gcd(last.stride, last.dilation)
        """Taps read only the residues `x % stride` that are multiples of this, so only those are stored."""
        self.residues = min(last.stride // self.residue_step, last.reach // self.residue_step + 1)
        self.row_length = self.tile[-1] + last.reach // last.stride
        self.residue_pitch = self.row_length * self.pixel_pitch

        self.outer_dims: list[PatchDim] = []
        """The images and the outer axes."""
        inner_size, wanted_step = self.residues * self.residue_pitch, self.tile[-1] * self.pixel_pitch
        strides_and_reaches = [(1, 0), *((axis.stride, axis.reach) for axis in outer)]
        for (stride, reach), side in reversed(list(zip(strides_and_reaches, self.tile[:-1], strict=True))):
            padded = range(inner_size, inner_size + bank_row, chunk)
            pitch = next((each for each in padded if (each * stride - wanted_step) % bank_row == 0), inner_size)
            extent = (side - 1) * stride + reach + 1
            self.outer_dims.insert(0, PatchDim(extent, pitch))
            inner_size, wanted_step = pitch * extent, wanted_step * side
        self.patch_elements = inner_size
        rows = math.prod(dim.extent for dim in self.outer_dims) * self.residues
        self.patch_chunks = rows * self.row_length * self.pixel_chunks

    def window_offset(self, pixel: Value) -> Value:
        """Where a pixel's window starts in the patch."""
        strides = (1, *(axis.stride for axis in self.stencil.axes[:-1]))
        steps = [stride * dim.pitch for stride, dim in zip(strides, self.outer_dims, strict=True)]
        return strided_offset(list(zip(self.tile, [*steps, self.pixel_pitch], strict=True)), pixel)

    def chunk_offset(self, chunk: Value) -> Value:
        """Where a chunk of any window lies, relative to the window's start."""
        *outer, last = axes = self.stencil.axes
        *taps, last_tap, chunk_in_tap = digits([*(axis.taps for axis in axes), self.stencil.chunks_per_tap], chunk)
        x = last_tap * last.dilation
        offset = x // last.stride * self.pixel_pitch + x % last.stride // self.residue_step * self.residue_pitch
        offset += chunk_in_tap * self.stencil.chunk
        for tap, axis, dim in zip(taps, outer, self.outer_dims[1:], strict=True):
            offset += tap * (axis.dilation * dim.pitch)
        return offset

    def weight_offset(self, weight: Value) -> Value:
        """Where backward weight's accumulator lies for one of the block's weights, which are counted as in KYXC."""
        stencil, pitch = self.stencil, self.reduction_pitch
        *outer_taps, last_taps = stencil.filter_size.values()
        tap_pitch, group_channels = stencil.chunks_per_tap * stencil.chunk, self.gemm_channels // stencil.merged_groups
        dims = [
            (self.gemms, self.columns * pitch),
            (stencil.merged_groups, group_channels * pitch + stencil.source_channels),  # This walks the diagonal.
            (group_channels, pitch),
            (math.prod(outer_taps), stencil.axes[-1].taps * tap_pitch),
            (last_taps, tap_pitch // stencil.taps_per_chunk),
            (stencil.slice_channels, 1),
        ]
        return strided_offset(dims, weight)
