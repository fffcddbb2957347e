"""Backward data on Hopper: forward's kernel on the output's gradient, with the filters read transposed in place."""

from ckbuilder.families.hopper.sliding import SlidingFamily
from ckbuilder.problem import Direction


class BackwardDataWgmma(SlidingFamily):
    name = "GroupedConvBwdData_Wgmma"
    direction = Direction.BACKWARD_DATA


FAMILY = BackwardDataWgmma()
