"""Forward on Hopper: activations by TMA's im2col mode, or as patches that serve all their taps."""

from ckbuilder.families.hopper.sliding import SlidingFamily
from ckbuilder.problem import Direction


class ForwardWgmma(SlidingFamily):
    name = "GroupedConvFwd_Wgmma"
    direction = Direction.FORWARD


FAMILY = ForwardWgmma()
