"""The table of kernel families, and the ranking of their configurations for a problem."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from ckbuilder.families.base import CONVOLUTIONS, Candidate, Decline, Family, Settings, requests_of
from ckbuilder.families.calibrated import with_calibrated_costs
from ckbuilder.families.depthwise.banded import BandedFamily
from ckbuilder.families.depthwise.banded_strips import BandedStripsFamily
from ckbuilder.families.depthwise.blocked import BlockedFamily
from ckbuilder.families.depthwise.causal_family import CausalFamily
from ckbuilder.families.depthwise.sliding_family import SlidingWindowFamily
from ckbuilder.families.direct.family import FewChannels, SmallGroups
from ckbuilder.families.direct.halo import Halo
from ckbuilder.families.experts.family import ExpertSteps
from ckbuilder.families.gather.family import Rearrange
from ckbuilder.families.normalization.family import Norm
from ckbuilder.families.normalization.moments import with_statistics
from ckbuilder.families.sm90.backward_weight import BackwardWeightSearch
from ckbuilder.families.sm90.family import Wgmma
from ckbuilder.families.sm90.forward import ForwardSearch
from ckbuilder.families.sm90.grouped_gemm import GroupedGemmSearch
from ckbuilder.families.staging import stage, with_sums, without_float8, without_pixel_maps
from ckbuilder.families.tiled.family import Dl, PatchEmbedding, Xdl
from ckbuilder.families.tiled.overlap_add import OverlapAdd
from ckbuilder.index.work import Convolution, Groups, Work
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
    BandedStripsFamily("DeviceDepthwiseConv_BandedStrips", *CONVOLUTIONS),
    BlockedFamily("DeviceDepthwiseConv_Blocked", "forward", "backward_data"),
    CausalFamily("DeviceDepthwiseConv_Causal", "causal_conv"),
    Dl("DeviceGroupedConvFwdDlMultipleD_NHWC_KYXC_NHWK", "forward"),
    Wgmma("GroupedConvFwd_Wgmma", "forward", ForwardSearch),
    Xdl("GroupedConvFwdMultipleABD_Xdl_CShuffle", "forward"),
    SmallGroups("GroupedConvDirect_SmallGroups", *CONVOLUTIONS),
    FewChannels("ConvDirect_FewChannels", *CONVOLUTIONS),
    Halo("ConvDirect_Halo", *CONVOLUTIONS),
    PatchEmbedding("ConvBwdDataPatches_Xdl_CShuffle", "backward_data"),
    OverlapAdd("ConvBwdDataOverlapAdd", "backward_data"),
    Dl("DeviceGroupedGemm_Dl", "grouped_gemm"),
    Wgmma("DeviceGroupedGemm_Wgmma", "grouped_gemm", GroupedGemmSearch),
    Xdl("DeviceGroupedGemm_Xdl", "grouped_gemm"),
    Rearrange("DeviceColumnToImage", "column_to_image"),
    Rearrange("DeviceImageToColumn", "image_to_column"),
    Norm("DeviceNormalizationFwd", "forward"),
    Norm("DeviceNormalizationBwdData", "backward"),
    ExpertSteps("DeviceExpertStep", "expert_step"),
)


_EXACT = "exact_sums"
"""The setting of a candidate that sums in fp32 although `fast_sums` would let it do otherwise."""


def _seen(
    work: Work, target: Target, maps_pixels: bool, widens_float8: bool
) -> tuple[Work, Callable[[Candidate], Candidate]]:
    """The work that families with these traits plan, and what adds the launches around each of their candidates."""
    if not isinstance(work, Convolution):
        return work, lambda candidate: candidate
    # A folded upsampling is a transposed convolution, which a forward family that is asked for by name cannot run.
    named = (requests_of(work).family or "").lower()
    may_fold = not any(each.name.lower() == named and "backward_data" not in each.operations for each in FAMILIES)
    staged = stage(work, may_fold)
    if not maps_pixels:
        staged = without_pixel_maps(staged)
    if widens_float8:
        staged = without_float8(staged)
    return staged.work, lambda candidate: with_statistics(with_sums(candidate, staged, target), work, target)


def rank(work: Work, target: Target, only: str | None = None) -> list[Candidate]:
    """Every configuration for this work, or `only` a family's: the usable ones from the cheapest, then the refused."""
    how = requests_of(work)
    if how.family is not None and how.family.lower() not in (family.name.lower() for family in FAMILIES):
        hint = suggest(how.family, (family.name for family in FAMILIES if family.serves(work)))
        refusal = f"no family is {quote(how.family)}; {hint}"
        return [Candidate("implementation.family", "implementation.family", refusal)]
    candidates = _candidates(work, target, only)
    if exact := _with_exact_sums(work, target):
        candidates = _either(candidates, list(map(_marked_exact, _candidates(exact, target, only))))
    return sorted(candidates, key=lambda each: math.inf if each.refusal or each.cost is None else each.cost)


def meets_every_request(work: Work, target: Target) -> bool:
    """Whether some kernel does all that `implementation` asks for, which includes making use of `fast_sums`."""
    return any(not each.refusal and _EXACT not in each.settings for each in rank(work, target))


def _candidates(work: Work, target: Target, only: str | None) -> list[Candidate]:
    how = requests_of(work)
    candidates: list[Candidate] = []
    seen_with = cache(partial(_seen, work, target))
    for family in FAMILIES:
        seen, complete = seen_with(family.maps_pixels, family.widens_float8)
        if only not in (None, family.name) or not family.serves(seen):
            continue
        try:
            if how.family is not None and how.family.lower() != family.name.lower():
                raise Decline(f"implementation.family asks for {how.family!r}")
            if isinstance(seen, Convolution) and seen.window.is_resampled and not family.maps_pixels:
                raise Decline(
                    "it takes an upsample only in backward data, or where implementation.fold_upsample applies"
                )
            family.check_requests(how)
            candidates += map(complete, with_calibrated_costs(family, family.candidates(seen, target), target))
        except Decline as reason:
            candidates.append(Candidate(family.name, family.name, str(reason)))
    return candidates


def _with_exact_sums(work: Work, target: Target) -> Work | None:
    """The work without `fast_sums`, if that applies to it. It only permits short sums, and an exact kernel may win."""
    how = requests_of(work)
    if not (how.fast_sums and target.has_fast_sums and isinstance(work, Convolution | Groups)):
        return None
    if work.problem.dtype.element(target.fp8) is not target.fp8:
        return None
    problem = work.problem.model_copy(update={"implementation": how.model_copy(update={"fast_sums": False})})
    return replace(work, problem=problem)  # type: ignore[arg-type]


def _marked_exact(candidate: Candidate) -> Candidate:
    """An exact candidate may otherwise have the same name and settings as a fast one."""
    if candidate.refusal:
        return candidate
    name = candidate.name.removesuffix(">") + ", exact>"
    kernels = tuple(name if each == candidate.name else each for each in candidate._kernels)
    return replace(candidate, name=name, settings={**candidate.settings, _EXACT: True}, _kernels=kernels)


def _either(fast: list[Candidate], exact: list[Candidate]) -> list[Candidate]:
    """The usable candidates of both. A family with none gives its reason for the most that it could have done."""
    usable = [each for each in (*fast, *exact) if not each.refusal]
    with_fast_sums = {family.name for family in FAMILIES if "fast_sums" in family.honours}
    refused = [each for each in fast if each.family in with_fast_sums]
    refused += [each for each in exact if each.family not in with_fast_sums]
    running = {each.family for each in usable}
    return usable + [each for each in refused if each.family not in running]


def stored_candidate(
    work: Work, target: Target, ranked: Sequence[Candidate], family_name: str, settings: Settings
) -> Candidate | None:
    """The usable candidate that a tuning file or a pickle names. Today's cost models need not have it in `ranked`."""
    usable = [each for each in ranked if each.family == family_name and each.refusal is None]
    if not usable:
        return None
    if listed := next((each for each in usable if each.has_settings(settings)), None):
        return listed
    family = next(each for each in FAMILIES if each.name == family_name)
    if _EXACT in settings and (exact := _with_exact_sums(work, target)):
        own_settings = {name: value for name, value in settings.items() if name != _EXACT}
        found = stored_candidate(exact, target, rank(exact, target, family_name), family_name, own_settings)
        return found and _marked_exact(found)
    seen, complete = _seen(work, target, family.maps_pixels, family.widens_float8)
    unlisted = family.unlisted(seen, target, settings)
    return unlisted and complete(unlisted)
