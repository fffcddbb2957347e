"""The table of kernel families, and the ranking of their configurations for a problem."""

import math
from collections.abc import Sequence

from ckbuilder.families.base import CONVOLUTIONS, Candidate, Decline, Family, Settings, requests_of
from ckbuilder.families.calibrated import with_calibrated_costs
from ckbuilder.families.depthwise.banded import BandedFamily
from ckbuilder.families.depthwise.sliding_family import SlidingWindowFamily
from ckbuilder.families.direct.family import FewChannels, SmallGroups
from ckbuilder.families.experts.family import ExpertSteps
from ckbuilder.families.gather.family import Rearrange
from ckbuilder.families.normalization.family import Norm
from ckbuilder.families.normalization.moments import with_statistics
from ckbuilder.families.sm90.backward_weight import BackwardWeightSearch
from ckbuilder.families.sm90.family import Wgmma
from ckbuilder.families.sm90.forward import ForwardSearch
from ckbuilder.families.sm90.grouped_gemm import GroupedGemmSearch
from ckbuilder.families.tiled.family import Dl, PatchEmbedding, Xdl
from ckbuilder.index.work import Convolution, Work
from ckbuilder.problem.spelling import quote, suggest
from ckbuilder.targets import Target

# Of two candidates with equal costs, the one whose family comes first here wins.
FAMILIES: tuple[Family, ...] = (
    Dl("GroupedConvBwdDataMultipleD_Dl", "backward_data"),
    Wgmma("GroupedConvBwdData_Wgmma", "backward_data", ForwardSearch),
    Xdl("GroupedConvBwdDataMultipleD_Xdl_CShuffle", "backward_data"),
    Dl("GroupedConvBwdWeightTwoStage_Dl", "backward_weight"),
    Wgmma("GroupedConvBwdWeightTwoStage_Wgmma", "backward_weight", BackwardWeightSearch),
    Xdl("GroupedConvBwdWeightTwoStage_Xdl_CShuffle", "backward_weight"),
    SlidingWindowFamily("DeviceDepthwiseConv_Direct", *CONVOLUTIONS),
    BandedFamily("DeviceDepthwiseConv_Banded", *CONVOLUTIONS),
    Dl("DeviceGroupedConvFwdDlMultipleD_NHWC_KYXC_NHWK", "forward"),
    Wgmma("GroupedConvFwd_Wgmma", "forward", ForwardSearch),
    Xdl("GroupedConvFwdMultipleABD_Xdl_CShuffle", "forward"),
    SmallGroups("GroupedConvDirect_SmallGroups", *CONVOLUTIONS),
    FewChannels("ConvDirect_FewChannels", *CONVOLUTIONS),
    PatchEmbedding("ConvBwdDataPatches_Xdl_CShuffle", "backward_data"),
    Dl("DeviceGroupedGemm_Dl", "grouped_gemm"),
    Wgmma("DeviceGroupedGemm_Wgmma", "grouped_gemm", GroupedGemmSearch),
    Xdl("DeviceGroupedGemm_Xdl", "grouped_gemm"),
    Rearrange("DeviceColumnToImage", "column_to_image"),
    Rearrange("DeviceImageToColumn", "image_to_column"),
    Norm("DeviceNormalizationFwd", "forward"),
    Norm("DeviceNormalizationBwdData", "backward"),
    ExpertSteps("DeviceExpertStep", "expert_step"),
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
            if isinstance(work, Convolution) and work.window.is_resampled and not family.resamples:
                raise Decline("it takes no upsample, and no padding_mode but zeros")
            family.check_requests(how)
            listed = with_calibrated_costs(family, family.candidates(work, target), target)
            candidates += (with_statistics(each, work, target) for each in listed)
        except Decline as reason:
            candidates.append(Candidate(family.name, family.name, str(reason)))
    return sorted(candidates, key=lambda each: math.inf if each.refusal or each.cost is None else each.cost)


def stored_candidate(
    work: Work, target: Target, ranked: Sequence[Candidate], family_name: str, settings: Settings
) -> Candidate | None:
    """The usable candidate that a tuning file or a pickle names. Today's cost models need not have it in `ranked`."""
    usable = [each for each in ranked if each.family == family_name and each.refusal is None]
    if not usable:
        return None
    if listed := next((each for each in usable if each.has_settings(settings)), None):
        return listed
    unlisted = next(each for each in FAMILIES if each.name == family_name).unlisted(work, target, settings)
    return unlisted and with_statistics(unlisted, work, target)
