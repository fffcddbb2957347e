"""Grouped GEMM without matrix cores, for the types and targets that have none."""

from ckbuilder.families.parts.tiled import TiledFamily
from ckbuilder.index.work import Groups, Work


class GroupedGemmDl(TiledFamily):
    name = "DeviceGroupedGemm_Dl"
    uses_matrix_cores = False

    def serves(self, work: Work) -> bool:
        return isinstance(work, Groups)


FAMILY = GroupedGemmDl()
