"""Packed grouped GEMM as Hopper's GEMM. The groups divide M among them (experts' tokens) or K (their weight gradients).

One tensor map serves all groups of an operand, so the sizes can stay on the device. With few tokens the cheapest
configurations swap A and B, so that weights fill wgmma's 64 rows. With exact sums of fp8 they always do: the weights
are then widened in registers, and only the tokens get a copy in fp16.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from ckbuilder.elements import Element
from ckbuilder.families.base import Decline
from ckbuilder.families.common.cost import GemmSizes
from ckbuilder.families.common.tma import TmaMatrix, TmaTensor, if_storable
from ckbuilder.families.sm90.config import Sm90Config, with_each_tile
from ckbuilder.families.sm90.cost import TmaTraffic
from ckbuilder.families.sm90.family import MIN_MULTICAST_TILE, Option, Sm90Search
from ckbuilder.families.sm90.packing import Packing
from ckbuilder.families.sm90.plan import GATED_VECTOR, TmaGemm
from ckbuilder.index.products import Product, in_runs, multiply
from ckbuilder.index.tensors import Operand, Tensor
from ckbuilder.index.values import ceil_div, upper_bound
from ckbuilder.index.views import View
from ckbuilder.index.work import Groups
from ckbuilder.targets import Target

_TILE_K_BYTES = 128
_STREAMING_TILE_K_BYTES = 256
"""With few tokens the kernel only streams weights from DRAM, which goes faster in longer runs."""
_MAX_STREAMING_TOKENS = 16
_RASTER_GROUP_TOKENS = 2048
"""So many tokens stay in L2 while an expert's weights pass."""

_GATED_WIDTH_STEP = 128
"""Two of the epilogue's boxes make one of a gate's, and so many columns of B have one scale."""
_MAX_GATHERED_ROWS = 256

_K_BOUND = 2**30
_MIN_RAGGED_K_BYTES = 128 << 10
"""TMA may touch this much from a tensor's start unless its map shows it to be smaller, and a ragged map cannot."""


class GroupedGemmSearch(Sm90Search):
    def __init__(self, work: Groups, element: Element, target: Target) -> None:
        if work.form == "list":
            raise Decline("its tensor maps cover packed arrays: pass those, with offsets=")
        if work.a.op or work.b.op:
            raise Decline("operands go from memory to the matrix cores untouched: leave out a_op and b_op")
        self._extents = {axis: upper_bound(extent) for axis, extent in work.extents.items()}
        self._widens = work.a.tensor.element is not element
        packings: tuple[Packing, ...] = ()
        if self._widens:
            if work.form != "ragged_m" or work.gather or work.gated or work.scales:
                raise Decline("fp8's wgmma sums in less than fp32: allow that with implementation.fast_sums")
            packings = (Packing(work.a, False, "m", "k", self._extents, {}, element, work.signature, 0),)
            work = replace(work, a=Operand(packings[0].tensor))
        super().__init__(multiply(work), packings, target)
        self._is_ragged_m, self._gathered = work.form == "ragged_m", work.problem.gather
        self._gemm = self._with_width(_GATED_WIDTH_STEP)
        self._check_expert_fields()

    def _with_width(self, wgmma_n: int) -> TmaGemm:
        """A gate's two halves each take half of a tile's columns."""
        product = in_runs(self.product, wgmma_n // 2)
        return (_ragged_m if self._is_ragged_m else _ragged_k)(product, self._extents)

    def _check_expert_fields(self) -> None:
        gemm, gate = self._gemm, self._gemm.product.gate
        for view in (gemm.product.a, gemm.product.b):
            if view.lookup and view.vector(not self._is_ragged_m) * self.element_bytes != 16:
                raise Decline("it gathers 16 bytes at a time: the operand's rows must be whole multiples of that")
        if gate is None:
            return
        in_vectors = gate.result.vector(False) == gemm.product.e.vector(False) == GATED_VECTOR
        if not (self._is_staged and gemm.e and gemm.gated and in_vectors) or self._needs_vectors:
            raise Decline("its gate needs a 16-bit result with rows of whole 16 bytes, and no array of that full size")
        if gemm.product.scales and gate.run != 1 and upper_bound(gate.result.cols.extent) % (_GATED_WIDTH_STEP // 2):
            raise Decline(f"with block scales, a gate's halves must be multiples of {_GATED_WIDTH_STEP // 2} columns")

    def _suits_expert_fields(self, config: Sm90Config) -> bool:
        """A thread has to hold both columns of a gate, and have few scales. A gathered line has 128 bytes."""
        if (self.product.gate or self.product.scales) and config.swap_ab:
            return False
        if self._gathered is None:
            return True
        side = "ab".index(self._gathered)
        has_whole_lines = self._is_ragged_m or config.consumer_tile[side] * self.element_bytes % 128 == 0
        return has_whole_lines and config.multicast != self._gathered and config.tile[side] <= _MAX_GATHERED_ROWS

    def options(self, sizes: GemmSizes, with_unlisted: bool) -> Iterator[Option]:
        streams = sizes.is_ragged and sizes.m <= _MAX_STREAMING_TOKENS and sizes.k * self.element_bytes > _TILE_K_BYTES
        streams = streams and not self.product.scales  # There a k-tile is a block of K.
        tile_k = (_STREAMING_TILE_K_BYTES if streams else _TILE_K_BYTES) // self.element_bytes
        # Groups are uneven, so a tile that is larger than their mean may still win.
        m = 2 * sizes.m if sizes.is_ragged else sizes.m
        is_unswapped = bool(self.product.gate or self.product.scales)
        n_step = _GATED_WIDTH_STEP if is_unswapped else 32
        # With few tiles and no swap, only a lone consumer suits a few tokens.
        consumer_counts = (1, 2) if is_unswapped else (2,)
        base = self.base_config(tile_k)._replace(a_in_registers=self._widens)
        every_tile = with_each_tile(base, m, sizes.n, m_step=32, n_step=n_step)
        tiles = [each for each in every_tile if each.swap_ab or not self._widens]
        if self.product.scales:  # Promotion leaves a consumer 128 columns, so a wider tile takes two side by side.
            tiles += [each._replace(consumers_m=1, consumers_n=2) for each in tiles if each.consumers_m == 2]
        for tiled in tiles:
            # More accumulators or consumers would leave too few registers for storing a group's last rows.
            if tiled.m_atoms * tiled.wgmma_n <= 256 and tiled.consumers in consumer_counts:
                for multicast in (None, "a", "b") if math.prod(tiled.tile) >= MIN_MULTICAST_TILE else (None,):
                    config = tiled._replace(multicast=multicast)
                    if self._suits_expert_fields(config):
                        yield Option(config, sizes.tiles(*config.cluster_tile), ceil_div(sizes.k, tile_k))

    def traffic(self, config: Sm90Config) -> TmaTraffic:
        is_b_mn_major = not (self._gemm.b and self._gemm.b.lines_along_cols)
        return TmaTraffic.of(config, (not self._is_ragged_m, is_b_mn_major))

    def gemm(self, config: Sm90Config) -> TmaGemm:
        return replace(
            self._with_width(config.wgmma_n) if self.product.gate else self._gemm,
            evict_first="b" if config.tile_k_bytes == _STREAMING_TILE_K_BYTES else "",
            raster_group=max(_RASTER_GROUP_TOKENS // config.cluster_tile[0], 1),
        )


def _ragged_m(product: Product, extents: dict[str, int]) -> TmaGemm:
    """A group's last tile loads rows of the next group too, and the epilogue drops their results."""
    a, b, e = product.a.tensor, product.b.tensor, product.e.tensor
    is_k_major = b.strides["k"] == 1 or b.element.bytes != 2  # Only 16-bit operands may be MN-major.
    n, halves, gate = "n", [], product.gate
    if gate and gate.run != 1:  # The maps have an axis for the halves, so that a box ends with its half.
        n, halves, half = "j", ["u"], upper_bound(gate.result.cols.extent)
        b, e = (replace(x, strides={**x.strides, "j": x.strides["n"], "u": half * x.strides["n"]}) for x in (b, e))
        extents = extents | {"j": half, "u": 2}
    inner, outer = ("k", n) if is_k_major else (n, "k")

    def stored(tensor: Tensor, dims: list[str], extents: dict[str, int]) -> TmaMatrix | None:
        return if_storable(lambda: TmaMatrix(TmaTensor.of("the result", tensor, dims, extents), True, "m"))

    return TmaGemm(
        product,
        None if product.a.lookup else TmaMatrix(TmaTensor.of("a", a, ["k", "m"], extents), True, "m"),
        TmaMatrix(TmaTensor.of("b", b, [inner, outer, *halves, "g"], extents), is_k_major, outer),
        stored(e, [n, *halves, "m"], extents),
        gated=gate and stored(gate.result.tensor, ["n", "m"], extents | {"n": extents["n"] // 2}),
    )


def _ragged_k(product: Product, extents: dict[str, int]) -> TmaGemm:
    a_view, a = _ragged_k_operand("a", product.a, "m", extents)
    b_view, b = _ragged_k_operand("b", product.b, "n", extents)
    e = if_storable(
        lambda: TmaMatrix(TmaTensor.of("the result", product.e.tensor, ["n", "m", "g"], extents), True, "m")
    )
    return TmaGemm(replace(product, a=a_view, b=b_view), a, b, e)


def _ragged_k_operand(name: str, view: View, side: str, extents: dict[str, int]) -> tuple[View, TmaMatrix | None]:
    """Ragged TMA: a map whose bounds check fills zeros past the end of any group, so that no map has to be rewritten.

    The map's k has the extent B = 2**30. A group of `count` rows from row `first` starts at k = B - count, and so
    leaves the map exactly at its end. Two more axes, e and f, bring the address back. With s as a row's stride in
    bytes, e has the stride s and f has 2**64 / B - s. Row i is then at

        (B - count + i) s  +  (first + count) s  +  B (2**64 / B - s)  =  (first + i) s   modulo 2**64
    """
    tensor, stride, count = view.tensor, view.tensor.strides["k"], view.cols.extent
    if view.lookup and tensor.element.bytes == 2:  # Its loader knows where the group ends.
        return view, None
    if tensor.element.bytes != 2 or tensor.span * 2 < _MIN_RAGGED_K_BYTES or extents["k"] > _K_BOUND:
        raise Decline(f"with ragged K it takes 16-bit operands of {_MIN_RAGGED_K_BYTES >> 10} KiB to 2**30 rows")
    wrapping_stride = 2**64 // tensor.element.bytes // _K_BOUND - stride
    tensor = replace(tensor, strides={**tensor.strides, "e": stride, "f": wrapping_stride})
    extents = extents | {"k": _K_BOUND, "e": _K_BOUND + 1, "f": _K_BOUND + 1}
    mapped = TmaTensor.of(name, tensor, [side, "k", "e", "f"], extents)
    origin = {"k": _K_BOUND - count, "e": view.origin["k"] + count, "f": _K_BOUND}
    return replace(view, origin=origin), TmaMatrix(mapped, False, "k")
