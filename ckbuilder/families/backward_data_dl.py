"""Backward data without matrix cores."""

from ckbuilder.families.parts.tiled import ConvolutionFamily
from ckbuilder.problem import Direction


class BackwardDataDl(ConvolutionFamily):
    name = "GroupedConvBwdDataMultipleD_Dl"
    direction = Direction.BACKWARD_DATA
    uses_matrix_cores = False


FAMILY = BackwardDataDl()
