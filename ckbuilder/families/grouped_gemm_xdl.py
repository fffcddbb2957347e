"""Grouped GEMM on matrix cores: all groups in one launch, each block finding its own from a table or the offsets."""

from ckbuilder.families.parts.tiled import TiledFamily
from ckbuilder.families.parts.tiling import Tiling
from ckbuilder.index.work import Convolution, Groups, Work


class GroupedGemmXdl(TiledFamily):
    name = "DeviceGroupedGemm_Xdl"
    uses_matrix_cores = True

    def serves(self, work: Work) -> bool:
        return isinstance(work, Groups)

    def parameters(self, work: Convolution | Groups, tiling: Tiling) -> tuple[object, ...]:
        product, k1, (side, _) = tiling.product, 16 // tiling.size, tiling.op_shape
        per_wave = [extent // side for extent in tiling.wave_tile]
        widths, shuffle = [product.a.width, product.b.width], [tiling.shuffle_rows // side, per_wave[1]]
        pairs = [pair[::-1] if product.is_transposed else pair for pair in (per_wave, widths, shuffle)]
        return (tiling.tile_k, k1, k1, side, side, *pairs[0], *pairs[1], *pairs[2], "MNKPadding")


FAMILY = GroupedGemmXdl()
