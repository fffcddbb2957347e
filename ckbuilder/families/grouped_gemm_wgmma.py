"""Packed grouped GEMM on Hopper. With few tokens the operands are swapped, so that weights fill wgmma's 64 rows."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ckbuilder.families.hopper.config import Config
from ckbuilder.families.hopper.family import HopperFamily, Option, tile_shapes
from ckbuilder.families.hopper.schemes import GroupSchemes, Scheme
from ckbuilder.families.parts.estimates import Sizes
from ckbuilder.index.products import Product
from ckbuilder.index.values import ceil_div
from ckbuilder.index.work import Groups, Work
from ckbuilder.targets import Target


class GroupedGemmWgmma(HopperFamily):
    name = "DeviceGroupedGemm_Wgmma"
    can_split = False

    def serves(self, work: Work) -> bool:
        return isinstance(work, Groups)

    def prepare(
        self, work: Work, target: Target
    ) -> tuple[Product, Callable[[Sizes], Iterator[Option]], Callable[[Config], Scheme]]:
        assert isinstance(work, Groups)
        scheme = GroupSchemes(work).plain
        return scheme.product, _options, lambda _: scheme


def _options(sizes: Sizes) -> Iterator[Option]:
    # Groups are uneven, so tiles of up to twice their mean are worth weighing.
    for tile_k in (64, 128) if sizes.m <= 64 and sizes.k > 64 else (64,):
        for shape in tile_shapes(2 * sizes.m, sizes.n, tile_k, 16, 32):
            steps = ceil_div(sizes.k, tile_k)
            for multicast in (None, "a", "b") if shape.tile[0] * shape.tile[1] >= 128 * 128 else (None,):
                config = replace(shape, multicast=multicast)  # type: ignore[arg-type]
                yield Option(config, sizes.tiles(*config.cluster_tile), steps)


FAMILY = GroupedGemmWgmma()
