"""Backward weight on Hopper. Both operands are read transposed, with pixels as the reduction."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ckbuilder.families.hopper.config import Config
from ckbuilder.families.hopper.family import MOST_SUMS, HopperFamily, Option, tile_shapes
from ckbuilder.families.hopper.maps import LARGEST_BOX
from ckbuilder.families.hopper.schemes import PATCH_WIDTH, ConvolutionSchemes, Halo, Scheme
from ckbuilder.families.parts.estimates import Sizes
from ckbuilder.index.products import Product
from ckbuilder.index.values import ceil_div
from ckbuilder.index.work import Convolution, Window, Work
from ckbuilder.problem import Direction
from ckbuilder.targets import Target


class BackwardWeightWgmma(HopperFamily):
    name = "GroupedConvBwdWeightTwoStage_Wgmma"

    def serves(self, work: Work) -> bool:
        return isinstance(work, Convolution) and work.problem.direction is Direction.BACKWARD_WEIGHT

    def prepare(
        self, work: Work, target: Target
    ) -> tuple[Product, Callable[[Sizes], Iterator[Option]], Callable[[Config], Scheme]]:
        assert isinstance(work, Convolution)
        schemes = ConvolutionSchemes(work)
        schemes.check()

        def scheme(config: Config) -> Scheme:
            return schemes.weight_gradient(
                config.block, config.tile_k, config.halo and (config.halo.down, config.halo.across)
            )

        return schemes.base, partial(_options, schemes), scheme


def _options(schemes: ConvolutionSchemes, sizes: Sizes) -> Iterator[Option]:
    window = schemes.work.window
    block = min((64, 32, 16), key=lambda block: ceil_div(window.c, block) * (block + 8))
    blocks, taps = ceil_div(window.c, block), sizes.n // window.c
    columns = replace(sizes, n=taps * blocks * block)
    for shape in tile_shapes(sizes.m, columns.n, 64, 32, max(block, 32)):
        config, (m, n), steps = replace(shape, block=block), shape.tile, ceil_div(sizes.k, 64)
        yield Option(config, columns.tiles(m, n), steps)
        if m * n >= 128 * 128:
            for operand, count in (("a", ceil_div(columns.n, n)), ("b", ceil_div(sizes.m, m))):
                if count % 2 == 0:
                    yield Option(replace(config, multicast=operand), columns.tiles(m, n) / 2, steps)  # type: ignore[arg-type]
    if schemes.halo:
        for config in _patch_shapes(window, schemes.halo, block):
            assert config.halo
            tap_sets = taps // (schemes.halo.across * schemes.halo.down)
            tap_sets *= ceil_div(schemes.halo.across, config.halo.across) * ceil_div(
                schemes.halo.down, config.halo.down
            )
            tiles = ceil_div(sizes.m, config.tile[0]) * blocks * tap_sets * sizes.batches
            yield Option(config, tiles, ceil_div(sizes.k, config.tile_k))


def _patch_shapes(window: Window, halo: Halo, block: int) -> Iterator[Config]:
    """A consumer's columns are adjacent taps of one filter row. Consumers differ in the row, the taps or the filters."""
    # Patches must tile the output exactly: past its edge a zero gradient would meet real pixels, which may be infinite.
    last, *above = (axis.places for axis in reversed(window.axes))
    if halo.is_line:
        depths = [depth for depth in (128, 64) if last % depth == 0]
    else:
        depths = [rows * PATCH_WIDTH for rows in range(16, 3, -2) if above[0] % rows == 0 and last % PATCH_WIDTH == 0]
    for tile_k in depths[:2]:
        for parts_m, parts_n in ((1, 3), (1, 2), (2, 1), (3, 1), (1, 1)):
            down = parts_n if halo.down > 1 else 1
            sets = parts_n // down
            across = ceil_div(
                halo.across, sets * ceil_div(halo.across * block, min(2 * MOST_SUMS[parts_m * parts_n], 256) * sets)
            )
            taps = halo._replace(across=across * sets, down=down)
            rows = 0 if halo.is_line else taps.lines(tile_k) // taps.pitch()
            if (
                down <= halo.down
                and 64 * parts_m < window.k + 64
                and max(taps.pitch(), rows) <= LARGEST_BOX
                and halo.across_step < 128
            ):
                yield Config(1, across * block, tile_k, parts_m, parts_n, halo=taps, block=block)


FAMILY = BackwardWeightWgmma()
