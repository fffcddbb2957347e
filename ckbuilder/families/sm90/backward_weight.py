"""Backward weight on Hopper: filters by taps and channels, summed over pixels."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ckbuilder.elements import Element
from ckbuilder.families.base import Decline
from ckbuilder.families.common.cost import GemmSizes, size_class
from ckbuilder.families.sm90.config import MAX_SUMS, Config, Option, line_bytes, tile_shapes
from ckbuilder.families.sm90.convolution import blocked
from ckbuilder.families.sm90.cost import Traffic
from ckbuilder.families.sm90.family import HopperFamily, Search
from ckbuilder.families.sm90.maps import LARGEST_BOX
from ckbuilder.families.sm90.placement import PLANE_STEP, place
from ckbuilder.families.sm90.schemes import PATCH_WIDTH, Halo, Scheme
from ckbuilder.index.values import Dynamic, Value, ceil_div, upper_bound
from ckbuilder.index.views import Dim, Side
from ckbuilder.index.work import Convolution, Work
from ckbuilder.targets import Target

_STACKS = (8, (8, 14, 12, 10, 6)), (16, (7, 5, 4, 3))
"""Counts of images, each with the widths that it may have."""
_OPEN_STACKS = (8, (14,)), (16, (7,))
"""Every width is another kernel, and open sizes are to share a few."""


class WeightSearch(Search):
    sums_pixels = True

    def __init__(self, work: Convolution, element: Element, target: Target) -> None:
        if element.bytes != 2:
            raise Decline(f"wgmma has to transpose the operands, and does so only for 16 bits; got {element.value}")
        self.access = place(work, element)
        super().__init__(self.access.product, self.access.packings, target)
        self.block = min((64, 32, 16), key=lambda block: ceil_div(work.window.c, block) * (block + 8))
        self._by_planes = tuple(map(self.access.is_channels_first, (self.access.fixed, self.access.sliding)))

    def options(self, sizes: GemmSizes) -> Iterator[Option]:
        window, halo, block = self.access.work.window, self.access.halo, self.block
        blocks, taps, steps = ceil_div(window.c, block), sizes.n // window.c, ceil_div(sizes.k, PLANE_STEP)
        if self.access.is_planar:
            plane = size_class(math.prod(axis.size for axis in window.axes), self.target)
            steps = ceil_div(plane, PLANE_STEP) * ceil_div(sizes.k, plane)
        padded = replace(sizes, n=taps * blocks * block)
        for shape in tile_shapes(sizes.m, padded.n, self.base(PLANE_STEP), 32, max(block, 32)):
            config, (m, n) = shape._replace(block=block), shape.tile
            yield Option(config, padded.tiles(m, n), steps)
            if m * n >= 128 * 128 and ceil_div(padded.n, n) % 2 == 0:
                yield Option(config._replace(multicast="a"), padded.tiles(m, n) / 2, steps)
            if m * n >= 128 * 128 and ceil_div(sizes.m, m) % 2 == 0:
                yield Option(config._replace(multicast="b"), padded.tiles(m, n) / 2, steps)
        if halo is None or any(self._by_planes):
            return
        for config, part in self._patch_shapes(halo):
            sets = ceil_div(halo.across, part.across) * ceil_div(halo.down, part.down)
            tiles = ceil_div(sizes.m, config.tile[0]) * blocks * taps // (halo.across * halo.down) * sets
            yield Option(config, tiles * sizes.batches, ceil_div(sizes.k, config.tile_k))

    def _patch_steps(self, halo: Halo) -> list[tuple[Halo, int]]:
        """The forms that tile the output exactly, each with a step's pixels. Past the output's edge a zero gradient
        would meet pixels that may be infinite; past the batch's end both are zeros."""
        window = self.access.work.window
        *above, last = window.axes
        if self.access.has_unit_stride and halo.form == "line":
            return [(halo, depth) for depth in (128, 64) if last.output_size % depth == 0]
        if self.access.has_unit_stride and last.output_size % PATCH_WIDTH == 0:
            heights = [rows for rows in (8, 16, 12, 10, 14, 6, 4) if above[-1].output_size % rows == 0]
            if heights:
                return [(halo, rows * PATCH_WIDTH) for rows in heights[:2]]
        for images, widths in _OPEN_STACKS if isinstance(last.output_size, Dynamic) else _STACKS:
            fitting = [width for width in widths if last.output_size % width == 0]
            if above and fitting and last.stride <= 2 and -window.batch % images * 8 <= window.batch:
                stack = halo._replace(form="stack", images=images, stride=last.stride)
                return [(stack, images * width) for width in fitting[:2]]
        return []

    def _patch_shapes(self, whole: Halo) -> Iterator[tuple[Config, Halo]]:
        """A consumer's columns are adjacent taps of a filter row. Consumers differ in the row, taps or filters."""
        crews = (1, 3), (1, 2), (2, 1), (3, 1), (1, 1)
        for (halo, depth), (parts_m, parts_n) in product(self._patch_steps(whole), crews):
            down = parts_n if halo.down > 1 else 1
            sets, most_cols = parts_n // down, min(2 * MAX_SUMS[parts_m * parts_n], 256)
            across = ceil_div(halo.across, sets * ceil_div(halo.across * self.block, most_cols * sets))
            part = halo._replace(across=across * sets, down=down)
            fits = halo.across_step * halo.images < 128 and (halo.form == "line" or max(part.box(depth)) <= LARGEST_BOX)
            if fits and down <= halo.down and 64 * parts_m < self.access.work.window.k + 64:
                yield Config(1, across * self.block, depth, parts_m, parts_n, halo=part, block=self.block), part

    def traffic(self, config: Config) -> Traffic:
        a_width, b_width = line_bytes(config.parts[0] * self.size), line_bytes(self.block * self.size)
        a = (128, 1) if self._by_planes[0] else (a_width, config.tile[0] * self.size // a_width)
        b = (128, 1) if self._by_planes[1] else (b_width, 1 if config.halo else config.tile[1] // self.block)
        is_im2col, lockstep = config.halo is None and not self.access.is_plain, 1.0
        if config.multicast and config.slices > 1:  # A slice's adjacent blocks share their loads anyway.
            lockstep = 1.15 if self.access.work.window.is_pointwise else 1.025
        return Traffic((a[0], b[0]), (a[1], b[1]), (False, is_im2col), lockstep=lockstep)

    def scheme(self, config: Config) -> Scheme:
        access, base = self.access, self.product
        blocks, channels = blocked("c", access.extents["c"], self.block)
        taps = [Dim(axis.taps, {axis.filter: 1, axis.image: axis.dilation}) for axis in access.axes]
        cols, bounds = Side(tuple(taps)) + blocks + channels, dict[str, Value](c=access.extents["c"])
        if access.is_planar:
            a, b = access.planes(access.fixed), access.planes(access.sliding)
            a_depth = b_depth = access.plane_tiles(config.tile_k)
        elif config.halo is None:
            if self._by_planes[0]:
                a, a_depth = access.planes(access.fixed), access.plane_tiles(config.tile_k)
            else:
                a, a_depth = access.flat(access.fixed), access.flat_side(access.fixed)
            b, flat = access.windows
            b_depth = flat or base.b.cols
        else:
            a, b = access.pixels(access.fixed, config.halo), access.pixels(access.sliding, config.halo)
            a_depth = b_depth = access.patch_tiles(config.tile_k, config.halo)
            counts, outer, inner = (1, config.halo.down, config.halo.across)[-len(taps) :], [], []
            for axis, dim, count in zip(access.axes, taps, counts, strict=True):
                outer.append(Dim(ceil_div(axis.taps, count), {name: step * count for name, step in dim.steps.items()}))
                inner.append(Dim(count, dim.steps))
                bounds[axis.filter] = axis.taps
            cols = Side(tuple(outer)) + blocks + Side(tuple(inner)) + channels
        whole = replace(
            base,
            a=replace(base.a, cols=a_depth),
            b=replace(base.b, rows=cols, cols=b_depth),
            e=replace(base.e, cols=cols, bounds=bounds),
        )
        # A slice's tiles run together, so nothing is wanted later, and the slices had better stay in L2.
        read_once = "ab" if config.slices > 1 and access.work.window.is_pointwise else ""
        # Adjacent blocks that ask for the same lines get them sooner, so they had better share the larger operand.
        columns = upper_bound(cols.extent)
        band = 1 if columns < access.extents["k"] and columns <= 8 * config.tile[1] else 8
        # The maps have pixels as their rows, and here those are the columns.
        a, b = (replace(each, along_cols=not each.along_cols) for each in (a, b))
        return Scheme(whole, a, b, None, read_once, band)


class BackwardWeightWgmma(HopperFamily):
    def search(self, work: Work, element: Element, target: Target) -> Search:
        assert isinstance(work, Convolution)
        return WeightSearch(work, element, target)
