"""Forward and backward data as Hopper's GEMM: M counts pixels, N the result's channels, and K taps times channels.

Backward data is a forward convolution of the output's gradient with the filter reversed, so the two share this code.
The activation, which is A, is loaded in one of three ways:

    im2col  A box is a run of pixels for one tap. This serves any stride and padding.
    halo    A box is a patch with its border, and serves all taps. This needs a stride of 1.
    planes  A 1x1 filter reads a channels-first activation in place, as one GEMM for each image. Where TMA
            cannot address the planes, cp.async loads them, and a tile runs on from one image into the next.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, reduce

from ckbuilder.elements import Element
from ckbuilder.families.base import Decline
from ckbuilder.families.common.cost import GemmSizes, expected_tiles, size_class
from ckbuilder.families.common.tma import MAX_BOX_EXTENT, if_storable, logical_coordinates
from ckbuilder.families.sm90.config import MAX_WGMMA_N, PATCH_WIDTH, WGMMA_M, Halo, Sm90Config, with_each_tile
from ckbuilder.families.sm90.convolution import ConvTensors, best_chunk, in_chunks, pack_where_needed
from ckbuilder.families.sm90.cost import Sm90Cost, TmaTraffic, launch_splits, width_times
from ckbuilder.families.sm90.family import MIN_MULTICAST_TILE, Option, Sm90Search
from ckbuilder.families.sm90.plan import TmaGemm, sector_elements
from ckbuilder.index.dynamic import minimum
from ckbuilder.index.values import Dynamic, Value, ceil_div, multiple, upper_bound
from ckbuilder.index.views import Dim, Side, View
from ckbuilder.index.work import Convolution
from ckbuilder.targets import Target

_MAX_RESIDENT_BYTES = 160_000
_MIN_MULTICAST_TILES = 64
_MAX_PATCHED_PLANE = 2**19
"""Pixels. Stores of a patch's short rows to channels-first planes of twice that size doubled a layer's time."""
_MAX_OPEN_BOXES = 7
_TF32_LINE_PIXELS = 32
_WIDENED_TILE_K = 64
_FEW_CHANNEL_BYTES = 16
_K_TILE_OVERHEAD_BYTES = 48
"""In choosing `tile_k`, each k-tile counts as this much longer, so that fewer and longer ones win."""


class ForwardSearch(Sm90Search):
    def __init__(
        self, work: Convolution, element: Element, target: Target, a_in_registers: bool = False, cp_async: bool = False
    ) -> None:
        self._work, self._element = work, element
        self.tensors = tensors = pack_where_needed(work, element, a_in_registers, cp_async)
        super().__init__(tensors.product, tensors.packings, target)
        self.groups, self.channels = work.window.groups, tensors.extents[tensors.sliding.channel]
        self.tile_k, self._cp_async_bytes = self._choose_tile_k(), tensors.cp_async_bytes(tensors.sliding)
        has_staged_lines = self._is_staged and not (self._is_result_channels_first or self.unpacks)
        self.takes_moments = work.statistics is not None and has_staged_lines
        self._result_runs = cache(self._find_result_runs)

    def with_alternatives(self) -> list[Sm90Search]:
        """Instead of being copied, channels-first TF32 or fp8 that is summed in fp32 may pass through registers.

        Channels-first 16-bit planes may come by cp.async.
        """
        work, element, tensors = self._work, self._element, self.tensors
        stored = ConvTensors(work).sliding.operand.tensor.element
        transposes = element is Element.FP32 and tensors.is_pointwise
        widens = element is Element.FP16 and stored is Element.FP8_OCP and self.tile_k == _WIDENED_TILE_K
        cp_async = stored.bytes == 2 and tensors.is_gemm
        if tensors.is_copied(tensors.sliding) and (transposes or widens or cp_async):
            in_place = ForwardSearch(work, element, self.target, transposes or widens, cp_async)
            if not in_place.tensors.is_copied(in_place.tensors.sliding):
                return [self, in_place]
        return [self]

    def _choose_tile_k(self) -> int:
        """A k-tile is a chunk of one tap's channels. This picks the size that wastes least on the last chunk."""
        channel_bytes = self.channels * self.element_bytes
        sizes = (192, 128, 64, 32) if 128 < channel_bytes <= 192 else (128, 64, 32)
        # A box may run past the last channel into zeros, but not into the next group's channels, which could hold NaN.
        allowed = [size for size in sizes if self.groups == 1 or channel_bytes % size == 0]
        if not allowed:
            unit = 32 // self.element_bytes
            raise Decline(f"wgmma takes a group's channels in multiples of {unit}; got {self.channels}")
        return best_chunk(channel_bytes, allowed, _K_TILE_OVERHEAD_BYTES) // self.element_bytes

    def options(self, sizes: GemmSizes, with_unlisted: bool) -> Iterator[Option]:
        axes, phases = self.tensors.axes, sizes.batches // self.groups
        chunks = ceil_div(self.channels, self.tile_k)
        k_tiles = math.prod(axis.taps for axis in axes) * chunks
        longest_phase = math.prod(ceil_div(axis.taps, axis.stride) for axis in axes) * chunks

        base = self.base_config(self.tile_k)._replace(
            a_in_registers=self.tensors.a_in_registers, cp_async_operands=int(self.tensors.cp_async)
        )
        for tiled in with_each_tile(base, sizes.m, sizes.n):
            # A tile that can narrow needs no odd widths, whose many small boxes are slow to compile.
            if (
                sizes.is_open
                and tiled.swap_ab
                and tiled.epilogue_boxes > _MAX_OPEN_BOXES * tiled.m_atoms
                and not with_unlisted
            ):
                continue
            tile_m, tile_n = tiled.tile
            col_tiles = ceil_div(sizes.n, tile_n) * self.groups
            for config, row_tiles in self._with_each_load(tiled, sizes, with_unlisted):
                tiles = row_tiles * col_tiles
                if phases > 1:
                    # Phases differ in length, so a block takes all those of a tile, unless SMs would stand idle.
                    if tiles * phases <= self.target.multiprocessors:
                        yield Option(config, tiles * phases, longest_phase)
                    config = config._replace(stride_phases=phases)
                yield Option(config, tiles, k_tiles, self._useful_share if self._skips_padding(config) else 1)
                if phases == 1 and k_tiles * tile_n * config.tile_k_bytes <= _MAX_RESIDENT_BYTES:
                    yield Option(config._replace(resident_b=True), tiles, k_tiles)
                if tile_m * tile_n >= MIN_MULTICAST_TILE and tiles >= _MIN_MULTICAST_TILES:
                    yield Option(config._replace(multicast="b"), ceil_div(row_tiles, 2) * col_tiles, k_tiles)
                    if ceil_div(sizes.n, tile_n) % 2 == 0 and config.halo is None and not config.cp_async_operands:
                        yield Option(config._replace(multicast="a"), tiles / 2, k_tiles)

    def _with_each_load(
        self, config: Sm90Config, sizes: GemmSizes, with_unlisted: bool
    ) -> Iterator[tuple[Sm90Config, int]]:
        """The configuration with each way to load its pixels, and the count of tiles along M that this makes."""
        tensors, pixels, halo = self.tensors, config.tile[0], self.tensors.halo
        if config.a_in_registers and config.swap_ab:  # Only wgmma's own A can come from registers.
            return
        if tensors.cp_async:
            if config.consumer_tile[0] % 64 == 0:  # The pixels are then whole lines of 128 bytes.
                yield config, ceil_div(sizes.m, pixels)
            return
        if tensors.is_gemm_per_image:
            if pixels % 64 == 0:  # The pixels are then whole lines of 128 bytes.
                plane, step = size_class(tensors.plane_pixels, self.target), self._plane_step(config)
                steps = expected_tiles(plane, step, isinstance(tensors.plane_pixels, Dynamic))
                yield config, math.ceil(steps * step * ceil_div(sizes.m, plane) / pixels)
            return
        config = config._replace(narrows=sizes.is_open and config.swap_ab and not config.promotes)
        yield config, ceil_div(sizes.m, pixels)
        if halo is None or not tensors.has_unit_stride or config.a_in_registers:
            return
        height, width, planes = self._typical_image(sizes.m)
        # A channels-first result is stored far faster in long runs than in a patch's rows of 8 pixels.
        if halo.form == "line" or (self._is_result_channels_first and halo.taps_x > 1):
            line = halo._replace(form="line", taps_y=1)
            narrows = config.narrows and line.boxes(pixels)[0] == 1
            yield config._replace(halo=line, narrows=narrows), ceil_div(width, pixels) * height * planes
        if halo.form == "line":
            return
        has_rows = self._is_result_channels_first and not config.swap_ab and pixels > WGMMA_M
        has_vast_planes = self._is_result_channels_first and halo.taps_x > 1 and height * width > _MAX_PATCHED_PLANE
        patches = [halo] if with_unlisted or not has_vast_planes else []
        for form in (*patches, halo._replace(form="rows")) if has_rows else patches:
            if max(form.box_extents(pixels)) <= MAX_BOX_EXTENT and form.tile_extents(pixels)[0] < 2 * height:
                yield config._replace(halo=form), self._patches(form, config, sizes)

    def _patches(self, halo: Halo, config: Sm90Config, sizes: GemmSizes) -> int:
        """How many tiles of this form cover the result."""
        height, width, planes = self._typical_image(sizes.m)
        tile_height, tile_width = halo.tile_extents(config.tile[0])
        is_open = isinstance(self.tensors.axes[-1].size, Dynamic)
        down = expected_tiles(height, tile_height, is_open)
        if is_open and config.narrows:  # A launch picks a height that leaves only part of one box empty.
            box_rows = max(config.box_n // tile_width, 1)
            down = max(expected_tiles(height, box_rows, is_open) * box_rows / tile_height, 1)
        return math.ceil(down * expected_tiles(width, tile_width, is_open) * planes)

    def _plane_step(self, config: Sm90Config) -> int:
        """Each plane is padded to a multiple of this. A tile may span images if no box of its result has to."""
        return _TF32_LINE_PIXELS if config.a_in_registers and not self._is_staged else config.tile[0]

    def _typical_image(self, pixels: int) -> tuple[int, int, int]:
        """The result's height and width as selection sees them, and how many such planes hold so many pixels."""
        *_, height, width = 1, *self._typical_sides
        return height, width, math.ceil(pixels / height / width)

    @cached_property
    def _typical_sides(self) -> list[int]:
        return [size_class(self.tensors.extents[axis], self.target, 4) for axis in self.tensors.fixed.spatial]

    @cached_property
    def _is_result_channels_first(self) -> bool:
        return self.product.e.along_rows

    def _evicts_a_first(self, config: Sm90Config) -> bool:
        """With one tap and one column of tiles each pixel is read once, so L2 had better keep the result instead."""
        is_hinted = self.tensors.is_pointwise and not self.tensors.cp_async
        return is_hinted and upper_bound(self.product.e.cols.extent) <= config.cluster_tile[1]

    def traffic(self, config: Sm90Config) -> TmaTraffic:
        tensors, result = self.tensors, self.product.e
        is_mn_major = (
            tensors.is_gemm_per_image or tensors.cp_async,
            tensors.is_backward_data and not tensors.transposes_weight,
        )
        return TmaTraffic.of(config, is_mn_major)._replace(
            is_im2col=(config.halo is None and not tensors.is_gemm, False),
            cp_async_bytes=(self._cp_async_bytes, 0),
            partial_sectors=self._partial_sectors(config),
            is_result_strided=result.inner_mode.steps[0] != 1,
            evicts_a_first=self._evicts_a_first(config),
            has_few_channels=self.channels * self.element_bytes <= _FEW_CHANNEL_BYTES,
        )

    def _partial_sectors(self, config: Sm90Config) -> float:
        """The stores to parts of sectors for each element of the result."""
        per_line, run, vector = self._result_runs(config.halo and config.halo.form)
        along_m = config.swap_ab != self._is_result_channels_first
        if self._is_staged or config.shuffle_epilogue:
            return per_line / min(run, WGMMA_M if along_m else config.box_n, 32 * vector)
        # A warp's accumulators have runs of 8. Along N a thread has two of each, which may take a store apiece.
        return per_line * (1 if along_m or vector > 1 else 2) / min(run, 8)

    def _find_result_runs(self, halo_form: str | None) -> tuple[int, int, int]:
        """The partial sectors in each stored line, and the elements in a contiguous run of the result and a vector."""
        result, along_pixels = self.product.e, self._is_result_channels_first
        sector = sector_elements(result.tensor)
        run = result.inner_mode.extent
        if halo_form and along_pixels:
            run = self.tensors.extents[self.tensors.fixed.spatial[-1]] if halo_form != "patch" else PATCH_WIDTH
        has_short_dense_rows = not along_pixels and len(result.col_modes) == 1 and upper_bound(run) < sector
        if multiple(run) % sector == 0 or has_short_dense_rows:
            return 0, 1, 1
        # A line has a partial sector at both ends, or on average at one if runs are whole half sectors.
        per_line = 1 if multiple(run) % (sector // 2) == 0 else 2
        return per_line, size_class(upper_bound(run), self.target, 4), result.width

    def launched(self, cost: Sm90Cost, adapts_splits: bool) -> TmaGemm:
        """Evens out the last wave of tiles. The arithmetic is traced, so it is done again for each new size."""
        config = cost.config
        if config.narrows:
            return replace(self.gemm(config, width := self._best_width(config)), launch_n=width)
        gemm = self.gemm(config)
        if cost.sizes.is_open and config.splits > 1 and adapts_splits:
            tiles = self._cluster_tiles(config, config.tile[0]) * config.cluster_size
            splits = launch_splits(tiles, cost.counts.tiles, config.splits, self.target.multiprocessors)
            return replace(gemm, splits=splits)
        return gemm

    def _cluster_tiles(self, config: Sm90Config, pixels: int) -> int:
        """How many the call has, if a block's tile has so many pixels."""
        tensors, result = self.tensors, self.product.e
        rows = tensors.patch_rows(pixels, config.halo) if config.halo else result.rows
        row_tiles = ceil_div(upper_bound(rows.extent), pixels * config.cluster_tile[0] // config.tile[0])
        col_tiles = ceil_div(upper_bound(result.cols.extent), config.cluster_tile[1])
        return row_tiles * col_tiles * (self.product.batches // config.stride_phases)

    def _best_width(self, config: Sm90Config) -> int:
        """The width whose waves take the least time. It rides in the low digits of that time, so no guard is needed."""
        clusters, radix = self.target.multiprocessors // config.cluster_size, 2 * MAX_WGMMA_N
        times = (
            ceil_div(self._cluster_tiles(config, width), clusters) * (percent * radix) + width
            for width, percent in width_times(config, self.model)
        )
        boxes: int = Dynamic(reduce(minimum, times) % radix // config.box_n, "boxes")
        return boxes * config.box_n

    def gemm(self, config: Sm90Config, pixels: int | None = None) -> TmaGemm:
        """`pixels` are those of a narrowed tile."""
        if config.halo:
            return self._halo_gemm(config, config.halo, config.tile[0] if pixels is None else pixels)
        tensors, base, result = self.tensors, self.product, self.tensors.fixed
        chunks, channels = in_chunks(tensors.sliding.channel, self.channels, self.tile_k)
        taps = Side(tuple(dim for dim in base.a.cols.dims if tensors.sliding.channel not in dim.steps))
        # All taps of one chunk come before the next, so that L2 still has the pixels which several taps read.
        k = chunks + taps + channels

        if tensors.cp_async:
            return TmaGemm(replace(base, b=replace(base.b, cols=k)), None, tensors.weight())
        if tensors.is_gemm_per_image:
            a, a_rows = tensors.by_planes(tensors.sliding), tensors.plane_rows(self._plane_step(config))
            e = if_storable(lambda: tensors.by_planes(result))
            plane = math.prod(tensors.extents[axis] for axis in result.spatial)
            e_view = replace(base.e, rows=a_rows, bounds={result.spatial[-1]: plane})
        else:
            a, flat_rows = tensors.by_windows
            a_rows, e, e_view = flat_rows or base.a.rows, None, base.e
            # TMA can store a tile whose rows are consecutive pixels, which those of a stride's phase are not.
            has_phases = tensors.is_backward_data and not tensors.has_unit_stride
            if not has_phases and tensors.is_dense(result, f"n{result.spatial}"):
                e = if_storable(lambda: tensors.flat(result))
            if e:
                e_view = replace(base.e, rows=tensors.flat_rows(result), bounds={})
        product = replace(base, a=replace(base.a, rows=a_rows, cols=k), b=replace(base.b, cols=k), e=e_view)
        return TmaGemm(product, a, tensors.weight(), e, evict_first="a" if self._evicts_a_first(config) else "")

    def _halo_gemm(self, config: Sm90Config, halo: Halo, pixels: int) -> TmaGemm:
        tensors, base, result = self.tensors, self.product, self.tensors.fixed
        origin, taps = dict(base.a.origin), []
        for axis in tensors.axes:
            if tensors.is_backward_data:  # The kernel's taps go forward through the patch, so the filter's go backward.
                origin |= {axis.output: axis.before - (axis.taps - 1) * axis.dilation, axis.filter: axis.taps - 1}
                taps.append(Dim(axis.taps, {axis.filter: -1, axis.output: axis.dilation}))
            else:
                taps.append(Dim(axis.taps, {axis.filter: 1, axis.image: axis.dilation}))

        # K runs through all taps of one patch before the next chunk of channels, so that consecutive k-tiles share it.
        halo_rank = 1 if halo.form == "line" else 2
        chunks, channels = in_chunks(tensors.sliding.channel, self.channels, self.tile_k)
        k = Side(tuple(taps[:-halo_rank])) + chunks + Side(tuple(taps[-halo_rank:])) + channels
        rows = tensors.patch_rows(pixels, halo)
        product = replace(
            base,
            a=View(base.a.operand, rows, k, origin),
            b=View(base.b.operand, base.b.rows, k, origin),
            e=View(result.operand, rows, base.e.cols, origin, {axis: tensors.extents[axis] for axis in result.spatial}),
        )
        a, e = tensors.by_patches(tensors.sliding, halo), if_storable(lambda: tensors.result_by_patches(halo))
        useful_k_tiles = self._useful_k_tiles(product.a) if self._skips_padding(config) else None
        return TmaGemm(product, a, tensors.weight(), e, useful_k_tiles=useful_k_tiles)

    def _skips_padding(self, config: Sm90Config) -> bool:
        """A patch lies in one plane of a volume, so its tile can leave out the taps whose planes are padding.

        Tiles that share B, by multicast or as a resident operand, must all take the same k-tiles.
        """
        axes, shares_b = self.tensors.axes, config.resident_b or config.multicast is not None
        return config.halo is not None and len(axes) == 3 and axes[0].dilation == 1 and not shares_b

    def _useful_k_tiles(self, a: View) -> Callable[[Value], tuple[Value, Value]]:
        """Tap z reads plane `first_plane + z`, and is the slowest digit of K. The plane must lie within the volume."""
        depth = self.tensors.sliding.spatial[0]
        k_tiles_per_plane = upper_bound(Side(a.cols.dims[1:]).extent) // self.tile_k

        def first_and_end(row: Value) -> tuple[Value, Value]:
            first_plane = logical_coordinates(a.rows, row).get(depth, 0) + a.origin[depth]
            first_tap, end_tap = 0 - first_plane, self.tensors.extents[depth] - first_plane
            return first_tap * k_tiles_per_plane, end_tap * k_tiles_per_plane

        return first_and_end

    @cached_property
    def _useful_share(self) -> float:
        """The share of all pairs of a result's plane and a tap along the depth that meet a plane of the input."""
        axis = self.tensors.axes[0]
        if isinstance(axis.size, Dynamic):  # The size class of the output, and the image that leads to it.
            output_size = size_class(axis.output_size, self.target, 1)
            size = max(output_size + axis.taps - 1 - 2 * axis.before, 1)
            axis = replace(axis, size=size, output_size=output_size)
        starts = (axis.before - tap for tap in range(axis.taps))
        useful = sum(max(min(axis.output_size, axis.size + start) - max(start, 0), 0) for start in starts)
        return max(useful, 1) / axis.taps / (axis.size if self.tensors.is_backward_data else axis.output_size)
