"""Backward weight as Hopper's GEMM: M counts filters, N taps times channels, and K pixels.

A is the output's gradient and B the image. Channels-last arrays are MN-major here, which wgmma takes only with 16-bit
elements. The image is loaded by im2col, by planes or as halo patches, as in forward.py. But a patch's taps lie along N:
they are the panels of one wide wgmma, whose descriptor steps from one to the next by a tap's offset.

TF32 needs K-major operands. Those are channels-first planes, or batch-minor copies: a k-tile is then one pixel of
several images.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from ckbuilder.elements import Element
from ckbuilder.families.base import Decline
from ckbuilder.families.common.cost import GemmSizes, size_class
from ckbuilder.families.common.tma import MAX_BOX_EXTENT, TmaMatrix
from ckbuilder.families.sm90.config import (
    MAX_ACCUMULATORS,
    MAX_WGMMA_N,
    PATCH_WIDTH,
    WGMMA_M,
    Halo,
    Sm90Config,
    swizzle_bytes,
    with_each_tile,
)
from ckbuilder.families.sm90.convolution import (
    WGRAD_TILE_K_BYTES,
    best_chunk,
    in_chunks,
    pack_k_major,
    pack_where_needed,
)
from ckbuilder.families.sm90.cost import Sm90Cost, TmaTraffic
from ckbuilder.families.sm90.family import MIN_MULTICAST_TILE, Option, Sm90Search
from ckbuilder.families.sm90.plan import RASTER_GROUP, TmaGemm
from ckbuilder.index.values import Dynamic, Value, ceil_div, upper_bound
from ckbuilder.index.views import Dim, Side
from ckbuilder.index.work import Convolution
from ckbuilder.targets import Target

# The extents of a k-tile's pixels in each form of halo, from the best. Each makes a multiple of wgmma's K of 16.
_LINE_WIDTHS = (128, 64)
_PATCH_HEIGHTS = (8, 16, 12, 10, 14, 6, 4)
_STACK_WIDTHS = {8: (8, 14, 12, 10, 6), 16: (7, 5, 4, 3)}
"""The widths for each count of images."""
_OPEN_STACK_WIDTHS = {8: (14,), 16: (7,)}
_LISTED_OPEN_HALOS = {("line", 128), ("patch", 64), ("stack", 112)}
"""Each form with its `tile_k` is another kernel, and open sizes are to share a few."""

_HALO_CONSUMER_GRIDS = ((1, 3), (1, 2), (2, 1), (3, 1), (1, 1))
_MIN_K_TILES_WORTH_PLACING = 24
"""With fewer in a block, an early start gains more than a good place."""
_CHUNK_OVERHEAD = 8
"""In channels, or in images."""


class BackwardWeightSearch(Sm90Search):
    is_wgrad = True

    def __init__(self, work: Convolution, element: Element, target: Target, cp_async: bool = False) -> None:
        if element.bytes == 1:
            raise Decline(f"it has no weight gradient from 8-bit operands; got {element.value}")
        self._work, self._element = work, element
        self.tensors = tensors = (
            pack_where_needed(work, element, cp_async=cp_async) if element.bytes == 2 else pack_k_major(work, element)
        )
        super().__init__(tensors.product, tensors.packings, target)
        self.channels, self.filters = work.window.c, work.window.k
        self.chunk = best_chunk(self.channels, (64, 32, 16), _CHUNK_OVERHEAD)
        self.tile_k = WGRAD_TILE_K_BYTES // element.bytes
        if tensors.is_batch_minor:
            line_lengths = self.tile_k, self.tile_k // 2, self.tile_k // 4
            self.tile_k = best_chunk(tensors.extents["n"], line_lengths, _CHUNK_OVERHEAD)
        self._cp_async_bytes = tensors.cp_async_bytes(tensors.fixed), tensors.cp_async_bytes(tensors.sliding)
        self._is_gradient_k_major, self._is_image_k_major = (
            tensors.is_batch_minor or size > 0 or tensors.is_channels_first(each)
            for each, size in zip((tensors.fixed, tensors.sliding), self._cp_async_bytes, strict=True)
        )

    def with_alternatives(self) -> list[Sm90Search]:
        """Under a 1x1 filter, 16-bit activations that would be copied may come by cp.async instead."""
        if self.tensors.is_pointwise and self.element_bytes == 2 and self.packs:
            in_place = BackwardWeightSearch(self._work, self._element, self.target, cp_async=True)
            if len(in_place.tensors.packings) < len(self.tensors.packings):
                return [self, in_place]
        return [self]

    def options(self, sizes: GemmSizes, with_unlisted: bool) -> Iterator[Option]:
        tensors, whole = self.tensors, self.tensors.halo
        chunks, taps = ceil_div(self.channels, self.chunk), sizes.n // self.channels
        k_tiles = ceil_div(sizes.k, self.tile_k)
        if tensors.is_gemm_per_image:
            plane = size_class(math.prod(axis.size for axis in tensors.axes), self.target)
            k_tiles = ceil_div(plane, self.tile_k) * ceil_div(sizes.k, plane)
        elif tensors.is_batch_minor:
            batch = size_class(tensors.extents["n"], self.target, 1)
            k_tiles = ceil_div(batch, self.tile_k) * ceil_div(sizes.k, batch)

        padded = replace(sizes, n=taps * chunks * self.chunk)
        a_by_tma, b_by_tma = (size == 0 for size in self._cp_async_bytes)
        base = self.base_config(self.tile_k)._replace(
            wgrad_channels=self.chunk, cp_async_operands=2 - a_by_tma - b_by_tma
        )
        for config in with_each_tile(base, padded.m, padded.n, m_step=32, n_step=max(self.chunk, 32)):
            m, n = config.tile
            tiles = padded.tiles(m, n)
            yield Option(config, tiles, k_tiles)
            if a_by_tma and m * n >= MIN_MULTICAST_TILE and ceil_div(padded.n, n) % 2 == 0:
                yield Option(config._replace(multicast="a"), tiles / 2, k_tiles)
            if b_by_tma and m * n >= MIN_MULTICAST_TILE and ceil_div(padded.m, m) % 2 == 0:
                yield Option(config._replace(multicast="b"), tiles / 2, k_tiles)

        if whole is None or self._is_gradient_k_major or self._is_image_k_major:
            return
        is_open = isinstance(tensors.axes[-1].size, Dynamic)
        for halo, tile_k in self._halo_forms(whole):
            if is_open and not with_unlisted and (halo.form, tile_k) not in _LISTED_OPEN_HALOS:
                continue
            for config, part in self._halo_configs(halo, tile_k):
                parts = ceil_div(whole.taps_x, part.taps_x) * ceil_div(whole.taps_y, part.taps_y)
                tiles = ceil_div(sizes.m, config.tile[0]) * chunks * taps // whole.taps * parts
                yield Option(config, tiles * sizes.batches, ceil_div(sizes.k, tile_k))

    def _halo_forms(self, halo: Halo) -> list[tuple[Halo, int]]:
        """Up to two halos whose patches tile the output exactly, each with its pixels, which are `tile_k`.

        Past the output's edge a zero gradient would meet pixels of the image, and 0 times infinity is NaN. Past the
        batch's end both are zeros, so the last stack may be short.
        """
        axes, batch = self.tensors.axes, self.tensors.extents["n"]
        width, stride = axes[-1].output_size, axes[-1].stride
        if halo.form == "line":
            return [(halo, size) for size in _LINE_WIDTHS if stride == 1 and width % size == 0]
        if self.tensors.has_unit_stride and width % PATCH_WIDTH == 0:
            heights = [height for height in _PATCH_HEIGHTS if axes[-2].output_size % height == 0]
            if heights:
                return [(halo, height * PATCH_WIDTH) for height in heights[:2]]
        for images, widths in (_OPEN_STACK_WIDTHS if isinstance(width, Dynamic) else _STACK_WIDTHS).items():
            dividing, missing_images = [each for each in widths if width % each == 0], -batch % images
            if dividing and stride <= 2 and missing_images * 8 <= batch:
                stack = halo._replace(form="stack", images=images, stride_x=stride)
                return [(stack, images * each) for each in dividing[:2]]
        return []

    def _halo_configs(self, halo: Halo, tile_k: int) -> Iterator[tuple[Sm90Config, Halo]]:
        """A configuration for each grid of consumers, with the part of the filter that one tile covers.

        A consumer's columns are adjacent taps of one filter row. Consumers along N take different rows, or further
        taps if there is one row, and consumers along M take different filters.
        """
        for consumers_m, consumers_n in _HALO_CONSUMER_GRIDS:
            consumers_y, consumers_x = (consumers_n, 1) if halo.taps_y > 1 else (1, consumers_n)
            max_cols = min(2 * MAX_ACCUMULATORS[consumers_m * consumers_n], MAX_WGMMA_N)
            tiles_per_row = ceil_div(halo.taps_x * self.chunk, max_cols * consumers_x)
            consumer_taps = ceil_div(halo.taps_x, consumers_x * tiles_per_row)
            part = halo._replace(taps_x=consumer_taps * consumers_x, taps_y=consumers_y)

            fits_descriptor = halo.dilation_x * halo.images < 128  # The lines from one tap to the next.
            fits_box = halo.form == "line" or max(part.box_extents(tile_k)) <= MAX_BOX_EXTENT
            all_have_work = consumers_y <= halo.taps_y and WGMMA_M * (consumers_m - 1) < self.filters
            if fits_descriptor and fits_box and all_have_work:
                config = self.base_config(tile_k)._replace(
                    wgmma_n=consumer_taps * self.chunk,
                    consumers_m=consumers_m,
                    consumers_n=consumers_n,
                    halo=part,
                    wgrad_channels=self.chunk,
                )
                yield config, part

    def traffic(self, config: Sm90Config) -> TmaTraffic:
        # A K-major operand's k-tile is one box, or with several taps one for each chunk of channels.
        a_line_bytes = b_line_bytes = self.tile_k * self.element_bytes
        a_boxes, b_boxes = 1, 1 if self.tensors.is_pointwise else config.tile[1] // self.chunk
        if not self._is_gradient_k_major:
            a_line_bytes = swizzle_bytes(config.consumer_tile[0] * self.element_bytes)
            a_boxes = config.tile[0] * self.element_bytes // a_line_bytes
        if not self._is_image_k_major:
            b_line_bytes = swizzle_bytes(self.chunk * self.element_bytes)
            b_boxes = 1 if config.halo else config.tile[1] // self.chunk
        is_im2col = config.halo is None and not self.tensors.is_gemm and not self.tensors.is_batch_minor
        return TmaTraffic(
            (a_line_bytes, b_line_bytes),
            (a_boxes, b_boxes),
            (False, is_im2col),
            self._cp_async_bytes,
            padding_lines=b_boxes * config.tile_k * self._padding_share if is_im2col else 0,
        )

    @cached_property
    def _padding_share(self) -> float:
        """Of the pixels that the filter's first tap reads. The cost of every line allows for a border of one pixel."""
        inside = 1.0
        for axis in self.tensors.axes:
            if type(axis.before) is int and axis.before > 1:
                outputs = size_class(axis.output_size, self.target, 4)
                inside *= max(1 - ceil_div(axis.before, axis.stride) / outputs, 0)
        return 1 - inside

    def gemm(self, config: Sm90Config) -> TmaGemm:
        tensors, base = self.tensors, self.product
        gradient, image = tensors.fixed, tensors.sliding
        gradient_copy_bytes, image_copy_bytes = self._cp_async_bytes
        a: TmaMatrix | None
        b: TmaMatrix | None
        if config.halo:
            a, b = tensors.by_patches(gradient, config.halo), tensors.by_patches(image, config.halo)
            a_pixels = b_pixels = tensors.patch_rows(config.tile_k, config.halo)
        elif tensors.is_batch_minor:
            a, b = tensors.by_images(gradient), tensors.by_images(image)
            a_pixels = b_pixels = tensors.image_rows(config.tile_k)
        elif tensors.is_gemm_per_image:
            a, b = tensors.by_planes(gradient), tensors.by_planes(image)
            a_pixels = b_pixels = tensors.plane_rows(config.tile_k)
        else:
            if gradient_copy_bytes:
                a, a_pixels = None, base.a.cols
            elif self._is_gradient_k_major:
                a, a_pixels = tensors.by_planes(gradient), tensors.plane_rows(config.tile_k)
            else:
                a, a_pixels = tensors.flat(gradient), tensors.flat_rows(gradient)
            b, flat_rows = (None, None) if image_copy_bytes else tensors.by_windows
            b_pixels = flat_rows or base.b.cols
        # Those matrices have pixels as their rows, and here the pixels are K, the operands' columns.
        a, b = (each and replace(each, lines_along_cols=not each.lines_along_cols) for each in (a, b))

        cols, bounds = self._result_cols(config.halo)
        product = replace(
            base,
            a=replace(base.a, cols=a_pixels),
            b=replace(base.b, rows=cols, cols=b_pixels) if b else base.b,
            e=replace(base.e, cols=cols, bounds=bounds),
        )
        # The tiles of one split run together, so no operand is read again later, and L2 had better keep the partials.
        evict_first = "ab" if config.splits > 1 and tensors.is_pointwise else ""
        # Adjacent blocks that ask for the same lines get them sooner, so they should share the larger operand.
        n = upper_bound(cols.extent)
        share_a = n < self.filters and n <= RASTER_GROUP * config.tile[1]
        return TmaGemm(product, a, b, None, evict_first, raster_group=1 if share_a else RASTER_GROUP)

    def launched(self, cost: Sm90Cost, adapts_splits: bool) -> TmaGemm:
        """Blocks that start beside a copy land on whichever SMs it leaves first, and no longer share their loads."""
        config, has_long_blocks = cost.config, cost.counts.k_tiles_per_block >= _MIN_K_TILES_WORTH_PLACING
        relies_on_neighbours = has_long_blocks and not (config.multicast or config.halo)
        return replace(self.gemm(config), overlaps=not (self.packs and relies_on_neighbours))

    def _result_cols(self, halo: Halo | None) -> tuple[Side, dict[str, Value]]:
        """N, padded so that a tile is whole lines or one patch, and the bounds that drop the padding's results."""
        axes, bounds = self.tensors.axes, dict[str, Value](c=self.channels)
        chunks, channels = in_chunks("c", self.channels, self.chunk)
        taps = [Dim(axis.taps, {axis.filter: 1, axis.image: axis.dilation}) for axis in axes]
        if self.tensors.is_gemm_per_image:
            # A box past the last channel would carry into the tap, and so start at a pixel where TMA cannot.
            return chunks + channels, bounds
        if halo is None:
            return Side(tuple(taps)) + chunks + channels, bounds
        between_tiles, within_tile = [], []
        for axis, (_, steps), count in zip(axes, taps, (1, halo.taps_y, halo.taps_x)[-len(axes) :], strict=True):
            between_tiles.append(Dim(ceil_div(axis.taps, count), {name: step * count for name, step in steps.items()}))
            within_tile.append(Dim(count, steps))
            bounds[axis.filter] = axis.taps
        return Side(tuple(between_tiles)) + chunks + Side(tuple(within_tile)) + channels, bounds
