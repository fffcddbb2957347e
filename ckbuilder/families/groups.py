"""Small groups in every direction, straight from a staged patch. Narrow groups share a matrix instruction."""

from ckbuilder.families.parts.patch_family import PatchFamily
from ckbuilder.index.work import Convolution, Work


class SmallGroups(PatchFamily):
    name = "GroupedConvDirect_SmallGroups"

    def serves(self, work: Work) -> bool:
        return isinstance(work, Convolution) and work.window.groups > 1 and 1 < work.window.c <= 64


FAMILY = SmallGroups()
