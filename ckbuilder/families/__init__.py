"""The table of kernel families, and the ranking of their configurations for a problem."""

import math

from ckbuilder.families.base import CONVOLUTIONS, Candidate, Decline, Family, requests_of
from ckbuilder.families.calibrated import with_calibrated_costs
from ckbuilder.families.depthwise.banded import BandedFamily
from ckbuilder.families.depthwise.sliding_family import SlidingWindowFamily
from ckbuilder.families.direct.family import FewChannels, SmallGroups
from ckbuilder.families.gather.family import Rearrange
from ckbuilder.families.sm90.backward_weight import BackwardWeightWgmma
from ckbuilder.families.sm90.grouped_gemm import GroupedGemmWgmma
from ckbuilder.families.sm90.sliding import SlidingFamily
from ckbuilder.families.tiled.family import Dl, PatchEmbedding, Xdl
from ckbuilder.index.work import Work
from ckbuilder.problem.spelling import quote, suggest
from ckbuilder.targets import Target

# Of two candidates with equal costs, the one whose family comes first here wins.
FAMILIES: tuple[Family, ...] = (
    Dl("GroupedConvBwdDataMultipleD_Dl", "backward_data"),
    SlidingFamily("GroupedConvBwdData_Wgmma", "backward_data"),
    Xdl("GroupedConvBwdDataMultipleD_Xdl_CShuffle", "backward_data"),
    Dl("GroupedConvBwdWeightTwoStage_Dl", "backward_weight"),
    BackwardWeightWgmma("GroupedConvBwdWeightTwoStage_Wgmma", "backward_weight"),
    Xdl("GroupedConvBwdWeightTwoStage_Xdl_CShuffle", "backward_weight"),
    SlidingWindowFamily("DeviceDepthwiseConv_Direct", *CONVOLUTIONS),
    BandedFamily("DeviceDepthwiseConv_Banded", *CONVOLUTIONS),
    Dl("DeviceGroupedConvFwdDlMultipleD_NHWC_KYXC_NHWK", "forward"),
    SlidingFamily("GroupedConvFwd_Wgmma", "forward"),
    Xdl("GroupedConvFwdMultipleABD_Xdl_CShuffle", "forward"),
    SmallGroups("GroupedConvDirect_SmallGroups", *CONVOLUTIONS),
    FewChannels("ConvDirect_FewChannels", *CONVOLUTIONS),
    PatchEmbedding("ConvBwdDataPatches_Xdl_CShuffle", "backward_data"),
    Dl("DeviceGroupedGemm_Dl", "grouped_gemm"),
    GroupedGemmWgmma("DeviceGroupedGemm_Wgmma", "grouped_gemm"),
    Xdl("DeviceGroupedGemm_Xdl", "grouped_gemm"),
    Rearrange("DeviceColumnToImage", "column_to_image"),
    Rearrange("DeviceImageToColumn", "image_to_column"),
)


def rank(work: Work, target: Target, only: str | None = None) -> list[Candidate]:
    """Every configuration for this work, or `only` a family's: the usable ones from the cheapest, then the refused."""
    how = requests_of(work)
    if how.family is not None and how.family.lower() not in (family.name.lower() for family in FAMILIES):
        hint = suggest(how.family, (family.name for family in FAMILIES if family.serves(work)))
        refusal = f"no family is {quote(how.family)}; {hint}"
        return [Candidate("implementation.family", "implementation.family", refusal)]
    candidates: list[Candidate] = []
    for family in FAMILIES:
        if only not in (None, family.name) or not family.serves(work):
            continue
        try:
            if how.family is not None and how.family.lower() != family.name.lower():
                raise Decline(f"implementation.family asks for {how.family!r}")
            family.check_requests(how)
            candidates += with_calibrated_costs(family, family.candidates(work, target), target)
        except Decline as reason:
            candidates.append(Candidate(family.name, family.name, str(reason)))
    return sorted(candidates, key=lambda each: math.inf if each.refusal or each.cost is None else each.cost)
