"""Forward implicit GEMM on matrix cores."""

from ckbuilder.families.parts.tiled import ConvolutionFamily
from ckbuilder.problem import Direction


class ForwardXdl(ConvolutionFamily):
    name = "GroupedConvFwdMultipleABD_Xdl_CShuffle"
    direction = Direction.FORWARD
    uses_matrix_cores = True


FAMILY = ForwardXdl()
