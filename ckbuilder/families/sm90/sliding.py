"""Forward and backward data on Hopper: pixels by channels, summed over taps."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

from ckbuilder.elements import Element
from ckbuilder.families.base import Decline
from ckbuilder.families.common.cost import GemmSizes, size_class
from ckbuilder.families.sm90.config import Config, Option, tile_shapes
from ckbuilder.families.sm90.convolution import blocked
from ckbuilder.families.sm90.cost import Traffic
from ckbuilder.families.sm90.family import HopperFamily, Search
from ckbuilder.families.sm90.maps import LARGEST_BOX, coordinates
from ckbuilder.families.sm90.placement import place
from ckbuilder.families.sm90.schemes import PATCH_WIDTH, Scheme, storable
from ckbuilder.index.values import Dynamic, Value, ceil_div, multiple, upper_bound
from ckbuilder.index.views import Dim, Side, View
from ckbuilder.index.work import Convolution, Work
from ckbuilder.targets import Target

_MAX_RESIDENT = 160_000
"""Bytes of the filters that can stay in shared memory."""


class SlidingSearch(Search):
    def __init__(self, work: Convolution, element: Element, target: Target) -> None:
        self.access = access = place(work, element)
        super().__init__(access.product, access.packings, target)
        self.channels = channels = access.extents[access.sliding.channel]
        # A box may run past the channels into zeros, but not into another group's, which could hold NaN.
        run = channels * self.size
        depths = [depth for depth in (192, 128, 64, 32) if work.window.groups == 1 or run % depth == 0]
        depths = [depth for depth in depths if depth < 192 or 128 < run <= 192]
        if not depths:
            raise Decline(f"wgmma takes a group's channels in multiples of {32 // self.size}; got {channels}")
        self.tile_k = min(depths, key=lambda depth: ceil_div(run, depth) * (depth + 48)) // self.size

    def _pixel_tiles(self, sizes: GemmSizes, shape: Config) -> Iterator[tuple[Config, float]]:
        """The ways to load a tile's pixels, each with the count of such tiles."""
        access, pixels, halo = self.access, shape.tile[0], self.access.halo
        *_, height, width = 1, *(size_class(access.extents[axis], self.target, 4) for axis in access.fixed.spatial)
        images = math.ceil(sizes.m / height / width)
        if access.is_planar:
            if pixels % 64 == 0:
                yield shape, ceil_div(height * width, pixels) * images
            return
        yield shape, ceil_div(sizes.m, pixels)
        if halo is None or not access.has_unit_stride:
            return
        # Channels-first results are written far faster in long runs than by a patch's rows of 8.
        if halo.form == "line" or (self._along_pixels and halo.across > 1):
            yield shape._replace(halo=halo._replace(form="line", down=1)), ceil_div(width, pixels) * height * images
        if halo.form == "patch" and max(halo.box(pixels)) <= LARGEST_BOX and pixels < 16 * height:
            tiles = ceil_div(height, pixels // PATCH_WIDTH) * ceil_div(width, PATCH_WIDTH)
            yield shape._replace(halo=halo), tiles * images

    @cached_property
    def _along_pixels(self) -> bool:
        return self.product.e.along_rows

    def _partial_sectors(self, config: Config) -> float:
        """Stores that fill only a part of a 32-byte sector, for each element of the result."""
        e = self.product.e
        extent, (step, *_) = (e.row_modes if self._along_pixels else e.col_modes)[-1]
        if step != 1:
            return 1 / 12
        if config.halo and self._along_pixels:
            extent = self.access.extents[self.access.fixed.spatial[-1]] if config.halo.form == "line" else PATCH_WIDTH
        if multiple(extent) % 16 == 0 or (
            len(e.col_modes) == 1 and upper_bound(extent) < 16 and not self._along_pixels
        ):
            return 0
        box = 64 if config.swapped != self._along_pixels else config.box_cols
        return (1 if multiple(extent) % 8 == 0 else 2) / min(int(upper_bound(extent)), box)

    def _is_read_once(self, config: Config) -> bool:
        return (
            self.access.work.window.is_pointwise and upper_bound(self.product.e.cols.extent) <= config.cluster_tile[1]
        )

    def options(self, sizes: GemmSizes) -> Iterator[Option]:
        window, tile_k = self.access.work.window, self.tile_k
        phases = sizes.batches // window.groups
        taps, blocks = math.prod(axis.taps for axis in window.axes), ceil_div(self.channels, tile_k)
        longest = math.prod(ceil_div(axis.taps, axis.stride) for axis in window.axes) if phases > 1 else taps
        for shape in tile_shapes(sizes.m, sizes.n, self.base(tile_k)):
            (pixels, filters), steps = shape.tile, taps * blocks
            columns = ceil_div(sizes.n, filters) * window.groups
            for config, rows in self._pixel_tiles(sizes, shape):
                if phases > 1 and rows * columns * phases <= self.target.multiprocessors:
                    yield Option(config, rows * columns * phases, longest * blocks)
                # Phases differ in length, so where there is enough work each block takes all of a tile's.
                config = config._replace(phases=phases) if phases > 1 else config
                share = self._useful_share if self._skips_planes(config) else 1
                yield Option(config, rows * columns, steps, share)
                if phases == 1 and steps * filters * config.depth_bytes <= _MAX_RESIDENT:
                    yield Option(config._replace(resident=True), rows * columns, steps)
                if pixels * filters >= 128 * 128 and rows * columns >= 64:
                    yield Option(config._replace(multicast="b"), ceil_div(int(rows), 2) * columns, steps)
                    if ceil_div(sizes.n, filters) % 2 == 0 and config.halo is None:
                        yield Option(config._replace(multicast="a"), rows * columns / 2, steps)

    def traffic(self, config: Config) -> Traffic:
        access = self.access
        return Traffic.of(config, (access.is_planar, access.is_backward_data and not access.turns_weight))._replace(
            is_im2col=(config.halo is None and not access.is_plain, False),
            partial_sectors=self._partial_sectors(config),
            is_read_once=self._is_read_once(config),
        )

    def scheme(self, config: Config) -> Scheme:
        access, base, result = self.access, self.product, self.access.fixed
        blocks, block = blocked(access.sliding.channel, self.channels, self.tile_k)
        if config.halo:
            return self._by_patches(config, blocks, block)
        depth = Side(tuple(dim for dim in base.a.cols.dims if access.sliding.channel not in dim.steps)) + blocks + block
        b_view = replace(base.b, cols=depth)
        read_once = "a" if self._is_read_once(config) else ""
        if access.is_planar:
            rows, last = access.plane_tiles(config.tile[0]), result.spatial[-1]
            e_view = replace(base.e, rows=rows, bounds={last: math.prod(access.extents[x] for x in result.spatial)})
            whole = replace(base, a=replace(base.a, rows=rows, cols=depth), b=b_view, e=e_view)
            return Scheme(
                whole,
                access.planes(access.sliding),
                access.weight(),
                storable(lambda: access.planes(result)),
                read_once,
            )
        (a, flat), e, e_view = access.windows, None, base.e
        is_flat = (access.has_unit_stride or not access.is_backward_data) and access.is_dense(
            result, f"n{result.spatial}"
        )
        if is_flat and (e := storable(lambda: access.flat(result))):
            e_view = replace(base.e, rows=access.flat_side(result), bounds={})
        return Scheme(
            replace(base, a=replace(base.a, rows=flat or base.a.rows, cols=depth), b=b_view, e=e_view),
            a,
            access.weight(),
            e,
            read_once,
        )

    def _by_patches(self, config: Config, blocks: Side, block: Side) -> Scheme:
        access, base, result = self.access, self.product, self.access.fixed
        origin, taps = dict(base.a.origin), []
        for axis in access.axes:
            if access.is_backward_data:  # Taps always go up the patch, so here the filter's go down.
                origin |= {axis.output: axis.before - (axis.taps - 1) * axis.dilation, axis.filter: axis.taps - 1}
                taps.append(Dim(axis.taps, {axis.filter: -1, axis.output: axis.dilation}))
            else:
                taps.append(Dim(axis.taps, {axis.filter: 1, axis.image: axis.dilation}))
        assert config.halo
        inner = -1 if config.halo.form == "line" else -2
        rows = access.patch_tiles(config.tile[0], config.halo)
        depth = Side(tuple(taps[:inner])) + blocks + Side(tuple(taps[inner:])) + block
        whole = replace(
            base,
            a=View(base.a.operand, rows, depth, origin),
            b=View(base.b.operand, base.b.rows, depth, origin),
            e=View(result.operand, rows, base.e.cols, origin, {axis: access.extents[axis] for axis in result.spatial}),
        )
        patch = access.pixels(access.sliding, config.halo)
        scheme = Scheme(whole, patch, access.weight(), storable(partial(access.stored_pixels, result, config.halo)))
        if not self._skips_planes(config):
            return scheme
        name, per_plane = access.sliding.spatial[0], upper_bound(Side(depth.dims[1:]).extent) // self.tile_k

        def useful_steps(row: Value) -> tuple[Value, Value]:
            first_plane = coordinates(rows, row).get(name, 0) + origin[name]
            return (0 - first_plane) * per_plane, (access.extents[name] - first_plane) * per_plane

        return replace(scheme, useful_steps=useful_steps)

    def _skips_planes(self, config: Config) -> bool:
        """A patch lies in one plane of a volume, so a tile can leave out the taps whose planes are padding."""
        axes, is_alone = self.access.axes, not (config.resident or config.multicast)
        return config.halo is not None and len(axes) == 3 and axes[0].dilation == 1 and is_alone

    @cached_property
    def _useful_share(self) -> float:
        axis, is_backward = self.access.axes[0], self.access.is_backward_data
        if isinstance(axis.size, Dynamic):
            return 1
        starts = (axis.before - tap for tap in range(axis.taps))
        met = sum(max(min(axis.output_size, axis.size + start) - max(start, 0), 0) for start in starts)
        return max(met, 1) / axis.taps / (axis.size if is_backward else axis.output_size)


class SlidingFamily(HopperFamily):
    def search(self, work: Work, element: Element, target: Target) -> Search:
        assert isinstance(work, Convolution)
        return SlidingSearch(work, element, target)
