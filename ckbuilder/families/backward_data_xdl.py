"""Backward data on matrix cores: one dense product for each phase of the stride, in one launch."""

from ckbuilder.families.parts.tiled import ConvolutionFamily
from ckbuilder.problem import Direction


class BackwardDataXdl(ConvolutionFamily):
    name = "GroupedConvBwdDataMultipleD_Xdl_CShuffle"
    direction = Direction.BACKWARD_DATA
    uses_matrix_cores = True


FAMILY = BackwardDataXdl()
