"""Forward implicit GEMM without matrix cores. K is split as K0 x K1, and K1 elements feed one packed dot product."""

from ckbuilder.families.parts.tiled import ConvolutionFamily
from ckbuilder.families.parts.tiling import Tiling
from ckbuilder.index.work import Convolution, Groups
from ckbuilder.problem import Direction


class ForwardDl(ConvolutionFamily):
    name = "DeviceGroupedConvFwdDlMultipleD_NHWC_KYXC_NHWK"
    direction = Direction.FORWARD
    uses_matrix_cores = False

    def parameters(self, work: Convolution | Groups, tiling: Tiling) -> tuple[object, ...]:
        assert isinstance(work, Convolution)
        # The views specialise themselves: a pointwise filter has no bounds to test, and at stride 1 no digits either.
        specialisation = "Default"
        if work.window.is_pointwise:
            specialisation = "Filter1x1Stride1Pad0" if set(work.problem.stride) == {1} else "Filter1x1Pad0"
        k1 = 4 // tiling.size
        return (tiling.tile_k // k1, specialisation, k1)


FAMILY = ForwardDl()
