"""Packed grouped GEMM on Hopper. With few tokens the operands are swapped, so that weights fill wgmma's 64 rows."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ckbuilder.elements import Element
from ckbuilder.families.base import Decline
from ckbuilder.families.common.cost import GemmSizes
from ckbuilder.families.sm90.config import Config, Option, tile_shapes
from ckbuilder.families.sm90.cost import Traffic
from ckbuilder.families.sm90.family import HopperFamily, Search
from ckbuilder.families.sm90.maps import Map
from ckbuilder.families.sm90.schemes import Boxed, Scheme, storable
from ckbuilder.index.products import Product, multiply
from ckbuilder.index.values import ceil_div, upper_bound
from ckbuilder.index.views import View
from ckbuilder.index.work import Groups, Work
from ckbuilder.targets import Target

_DEPTH_BYTES, _STREAMING_BYTES = 128, 256
_LEAST_RAGGED_BYTES = 128 << 10
"""TMA may touch this much from a tensor's start, unless its map shows it to be smaller, which ours cannot."""
_FAR = 2**30
_BAND_ROWS = 2048
"""Tokens that stay in L2 while an expert's weights pass."""


def _ragged_rows(work: Groups, product: Product, extents: dict[str, int]) -> Scheme:
    b_dims = ["k", "n", "g"] if work.b.tensor.strides["k"] == 1 or work.b.tensor.element.bytes != 2 else ["n", "k", "g"]
    return Scheme(
        product,
        Boxed(Map.of("a", work.a.tensor, ["k", "m"], extents), True, "m"),
        Boxed(Map.of("b", work.b.tensor, b_dims, extents), b_dims[0] == "k", b_dims[1]),
        storable(lambda: Boxed(Map.of("the result", work.e.tensor, ["n", "m"], extents), True, "m")),
    )


def _ragged_depth(work: Groups, product: Product, extents: dict[str, int]) -> Scheme:
    """A group's last step must meet zeros, not the next group. So k counts from just so far below its bound that it
    leaves the map at the group's end. Two more axes bring the address back: e goes forward to that end, and f back
    by the whole bound, as a product that wraps at 2**64."""

    def operand(name: str, view: View, side: str) -> tuple[View, Boxed]:
        tensor, stride, count = view.tensor, view.tensor.strides["k"], view.cols.extent
        if tensor.element.bytes != 2 or tensor.span * 2 < _LEAST_RAGGED_BYTES or extents["k"] > _FAR:
            raise Decline(f"with ragged K it takes 16-bit operands of {_LEAST_RAGGED_BYTES >> 10} KiB to 2**30 rows")
        tensor = replace(tensor, strides={**tensor.strides, "e": stride, "f": 2**63 // _FAR - stride})
        mapped = Map.of(name, tensor, [side, "k", "e", "f"], extents | dict.fromkeys("ef", _FAR + 1) | {"k": _FAR})
        origin = {"k": _FAR - count, "e": view.origin["k"] + count, "f": _FAR}
        return replace(view, origin=origin), Boxed(mapped, False, "k")

    (a, boxed_a), (b, boxed_b) = operand("a", product.a, "m"), operand("b", product.b, "n")
    e = storable(lambda: Boxed(Map.of("the result", work.e.tensor, ["n", "m", "g"], extents), True, "m"))
    return Scheme(replace(product, a=a, b=b), boxed_a, boxed_b, e)


class GroupSearch(Search):
    def __init__(self, work: Groups, element: Element, target: Target) -> None:
        if work.form == "list":
            raise Decline("its tensor maps cover packed arrays: pass those, with offsets=")
        if work.a.op or work.b.op:
            raise Decline("operands go from memory to the matrix cores untouched: leave out a_op and b_op")
        if work.a.tensor.element is not element:
            raise Decline("fp8's wgmma sums in less than fp32: allow that with implementation.fast_sums")
        super().__init__(multiply(work), (), target)
        extents = {axis: upper_bound(extent) for axis, extent in work.extents.items()}
        self._scheme = (_ragged_rows if work.form == "ragged_m" else _ragged_depth)(work, self.product, extents)

    def options(self, sizes: GemmSizes) -> Iterator[Option]:
        # Streaming weights goes best in long lines. Groups are uneven, so tiles may be larger than their mean.
        streams = sizes.is_ragged and sizes.m <= 16 and sizes.k * self.size > _DEPTH_BYTES
        tile_k = (_STREAMING_BYTES if streams else _DEPTH_BYTES) // self.size
        for shape in tile_shapes(sizes.m * (2 if sizes.is_ragged else 1), sizes.n, self.base(tile_k), 32, 32):
            # More sums or consumers leave too few registers for storing a group's last rows.
            if shape.blocks_m * shape.part_cols <= 256 and shape.consumers == 2:
                for multicast in (None, "a", "b") if math.prod(shape.tile) >= 128 * 128 else (None,):
                    config = shape._replace(multicast=multicast)
                    yield Option(config, sizes.tiles(*config.cluster_tile), ceil_div(sizes.k, tile_k))

    def traffic(self, config: Config) -> Traffic:
        return Traffic.of(config, (not self._scheme.a.along_cols, not self._scheme.b.along_cols))

    def scheme(self, config: Config) -> Scheme:
        read_once = "b" if config.depth_bytes == _STREAMING_BYTES else ""
        return replace(self._scheme, read_once=read_once, band=max(_BAND_ROWS // config.cluster_tile[0], 1))


class GroupedGemmWgmma(HopperFamily):
    def search(self, work: Work, element: Element, target: Target) -> Search:
        assert isinstance(work, Groups)
        return GroupSearch(work, element, target)
