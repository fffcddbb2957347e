"""Forward and backward data on Hopper: pixels by channels, summed over taps."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ckbuilder.families.base import Decline
from ckbuilder.families.hopper.config import Config
from ckbuilder.families.hopper.family import HopperFamily, Option, tile_shapes
from ckbuilder.families.hopper.maps import LARGEST_BOX
from ckbuilder.families.hopper.schemes import PATCH_WIDTH, ConvolutionSchemes, Scheme
from ckbuilder.families.parts.estimates import Sizes, size_class
from ckbuilder.index.products import Product
from ckbuilder.index.values import ceil_div
from ckbuilder.index.work import Convolution, Work
from ckbuilder.problem import Direction
from ckbuilder.targets import Target


class SlidingFamily(HopperFamily):
    direction: Direction

    def serves(self, work: Work) -> bool:
        return isinstance(work, Convolution) and work.problem.direction is self.direction

    def prepare(
        self, work: Work, target: Target
    ) -> tuple[Product, Callable[[Sizes], Iterator[Option]], Callable[[Config], Scheme]]:
        assert isinstance(work, Convolution)
        schemes = ConvolutionSchemes(work)
        schemes.check()
        return (
            schemes.base,
            partial(self._options, schemes, target),
            lambda config: schemes.sliding(config.tile_k, config.tile[0] if config.halo else None),
        )

    def _options(self, schemes: ConvolutionSchemes, target: Target, sizes: Sizes) -> Iterator[Option]:
        window, is_forward, halo = schemes.work.window, self.direction is Direction.FORWARD, schemes.halo
        channels = window.c if is_forward else window.k
        # A box may run past the channels into zeros, but not into another group's, which could hold NaN.
        depths = [depth for depth in (64, 32, 16) if window.groups == 1 or channels % depth == 0]
        if not depths:
            raise Decline(f"TMA takes a group's channels in sixteens; got {channels}")
        tile_k = min(depths, key=lambda depth: ceil_div(channels, depth) * (depth + 16))
        tile_k = 96 if channels == 96 else tile_k
        steps = max(ceil_div(sizes.k, channels) * ceil_div(channels, tile_k), 1)
        can_stay = sizes.batches == window.groups  # With phases, a block's tiles need different filters.
        *_, height, width = 1, *(size_class(a.places if is_forward else a.size, target, 4) for a in window.axes)

        for shape in tile_shapes(sizes.m, sizes.n, tile_k):
            pixels, filters = shape.tile
            variants = [(shape, sizes.tiles(pixels, filters))]
            if halo and max(halo.pitch(), halo.lines(pixels) // halo.pitch() * (not halo.is_line)) <= LARGEST_BOX:
                tile = (1, pixels) if halo.is_line else (pixels // PATCH_WIDTH, PATCH_WIDTH)
                patches = ceil_div(height, tile[0]) * ceil_div(width, tile[1]) * math.ceil(sizes.m / height / width)
                variants.append((replace(shape, halo=halo), patches * ceil_div(sizes.n, filters) * sizes.batches))
            for config, tiles in variants:
                yield Option(config, tiles, steps)
                if can_stay and steps * filters * tile_k < 80_000:
                    yield Option(replace(config, resident=True), tiles, steps)
                if pixels * filters >= 128 * 128 and tiles >= 64:
                    if (filters if is_forward else tile_k) % 16 == 0:
                        columns = ceil_div(sizes.n, filters) * sizes.batches
                        yield Option(replace(config, multicast="b"), math.ceil(tiles / columns / 2) * columns, steps)
                    if ceil_div(sizes.n, filters) % 2 == 0 and config.halo is None:
                        yield Option(replace(config, multicast="a"), tiles / 2, steps)
