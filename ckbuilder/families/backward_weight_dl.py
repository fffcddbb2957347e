"""Backward weight without matrix cores."""

from ckbuilder.families.parts.tiled import ConvolutionFamily
from ckbuilder.problem import Direction


class BackwardWeightDl(ConvolutionFamily):
    name = "GroupedConvBwdWeightTwoStage_Dl"
    direction = Direction.BACKWARD_WEIGHT
    uses_matrix_cores = False


FAMILY = BackwardWeightDl()
