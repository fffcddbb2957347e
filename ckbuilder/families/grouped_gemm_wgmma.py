"""Packed grouped GEMM on Hopper. With few tokens the operands are swapped, so that weights fill wgmma's 64 rows."""

from collections.abc import Iterator
from dataclasses import replace

from ckbuilder.families.base import Decline
from ckbuilder.families.hopper.config import Config, Option, line_bytes, tile_shapes
from ckbuilder.families.hopper.convolution import attempt
from ckbuilder.families.hopper.cost import Traffic
from ckbuilder.families.hopper.family import HopperFamily, Search
from ckbuilder.families.hopper.maps import Map
from ckbuilder.families.hopper.schemes import Boxed, Scheme
from ckbuilder.families.parts.estimates import Sizes
from ckbuilder.index.products import multiply
from ckbuilder.index.values import ceil_div, most
from ckbuilder.index.work import Groups, Work
from ckbuilder.targets import Target

_STREAMING_DEPTH = 128


class GroupSearch(Search):
    def __init__(self, work: Groups, target: Target) -> None:
        if work.form != "ragged_m":
            raise Decline("its tensor maps cover packed arrays with ragged M: pass those, with offsets=")
        if work.a.formula or work.b.formula:
            raise Decline("operands go from memory to the matrix cores untouched: leave out a_op and b_op")
        super().__init__(multiply(work), (), target)
        extents = {axis: most(extent) for axis, extent in work.extents.items()}
        b_dims = ["k", "n", "g"] if work.b.tensor.strides["k"] == 1 else ["n", "k", "g"]
        self._scheme = Scheme(
            self.product,
            Boxed(Map.of("a", work.a.tensor, ["k", "m"], extents), True, "m"),
            Boxed(Map.of("b", work.b.tensor, b_dims, extents), b_dims[0] == "k", b_dims[1]),
            attempt(lambda: Boxed(Map.of("the result", work.e.tensor, ["n", "m"], extents), True, "m")),
        )

    def options(self, sizes: Sizes) -> Iterator[Option]:
        # Streaming weights goes best in long lines. Groups are uneven, so tiles may be larger than their mean.
        tile_k = _STREAMING_DEPTH if sizes.m <= 16 and sizes.k > 64 else 64
        for shape in tile_shapes(2 * sizes.m, sizes.n, tile_k, 32, 32):
            # More sums or consumers leave too few registers for storing a group's last rows.
            if shape.blocks_m * shape.part_cols <= 256 and shape.consumers == 2:
                can_share = shape.tile[0] * shape.tile[1] >= 128 * 128
                for config in (shape, shape._replace(multicast="a"), shape._replace(multicast="b"))[
                    : 3 if can_share else 1
                ]:
                    yield Option(config, sizes.tiles(*config.cluster_tile), ceil_div(sizes.k, tile_k))

    def traffic(self, config: Config) -> Traffic:
        boxes, width = config.tile_k // 64, 128 if self._scheme.b.along_cols else line_bytes(config.parts[1])
        b_boxes = boxes if self._scheme.b.along_cols else config.tile[1] * 2 // width
        return Traffic((128, width), (boxes, b_boxes), (False, False))

    def scheme(self, config: Config) -> Scheme:
        return replace(self._scheme, read_once="b" if config.tile_k == _STREAMING_DEPTH else "")


class GroupedGemmWgmma(HopperFamily):
    name = "DeviceGroupedGemm_Wgmma"

    def serves(self, work: Work) -> bool:
        return isinstance(work, Groups)

    def search(self, work: Work, target: Target) -> Search:
        assert isinstance(work, Groups)
        return GroupSearch(work, target)


FAMILY = GroupedGemmWgmma()
