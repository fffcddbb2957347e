"""Stems and heads, which have few input or few output channels, in every direction straight from a staged patch."""

from ckbuilder.families.parts.patch_family import PatchFamily
from ckbuilder.index.work import Convolution, Work


class FewChannels(PatchFamily):
    name = "ConvDirect_FewChannels"

    def serves(self, work: Work) -> bool:
        return isinstance(work, Convolution) and work.window.groups == 1 and min(work.window.c, work.window.k) <= 8


FAMILY = FewChannels()
