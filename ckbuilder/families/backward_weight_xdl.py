"""Backward weight on matrix cores: fp32 slices of the reduction, then their sum in a fixed order."""

from ckbuilder.families.parts.tiled import ConvolutionFamily
from ckbuilder.problem import Direction


class BackwardWeightXdl(ConvolutionFamily):
    name = "GroupedConvBwdWeightTwoStage_Xdl_CShuffle"
    direction = Direction.BACKWARD_WEIGHT
    uses_matrix_cores = True


FAMILY = BackwardWeightXdl()
