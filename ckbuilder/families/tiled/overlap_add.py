"""The family for backward data with few channels: the tiled kernel, and then a gathered sum."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ckbuilder.families.base import Candidate, Decline, Honoured, requests_of
from ckbuilder.families.common.cost import GemmSizes
from ckbuilder.families.common.split_k import reduction_cycles
from ckbuilder.families.staging import with_sums
from ckbuilder.families.tiled.cost import TiledCoefficients
from ckbuilder.families.tiled.family import Xdl
from ckbuilder.index.overlap_add import overlap_add, windows_product
from ckbuilder.index.products import Product
from ckbuilder.index.work import Convolution, Groups, Work
from ckbuilder.problem import Gemm, Implementation
from ckbuilder.targets import MatrixInstruction, Target

_MAX_CHANNELS = 31
_MIN_STRIDE = 4
_MAX_CHANNELS_AT_ANY_STRIDE = 8
"""So few fill at most half of the implicit GEMM's narrowest tile."""
_MAX_WORKSPACE_RATIO = 16
"""The workspace's elements over those of the image and the output together."""


class OverlapAdd(Xdl):
    """The implicit GEMM has a product for each phase of the stride, with only the few channels as its columns.

    This one has a column for each element of a window, and so reads the output's gradient once for all phases.
    """

    def serves(self, work: Work) -> bool:
        if not (isinstance(work, Convolution) and super().serves(work)):
            return False
        window = work.window
        has_frames = any(min(axis.stride, axis.taps) >= _MIN_STRIDE for axis in window.axes)
        has_taps = any(axis.taps > 1 for axis in window.axes)
        max_channels = _MAX_CHANNELS if has_frames else _MAX_CHANNELS_AT_ANY_STRIDE
        return has_taps and window.groups == 1 and window.c <= max_channels

    @property
    def honours(self) -> Honoured:
        """It is neither algorithm, so a problem that names one gets the family that has it."""
        return {name: values for name, values in super().honours.items() if name != "algorithm"}

    def instructions(self, work: Convolution | Groups, target: Target) -> tuple[MatrixInstruction, ...]:
        """It takes dot products where there are no matrix cores for the type, unless the problem asks for those."""
        try:
            return super().instructions(work, target)
        except Decline:
            how = requests_of(work)
            if work.problem.gemm in (Gemm.XDL, Gemm.WMMA) or how.tf32 or how.fast_sums:
                raise
            return ()

    def product(self, work: Convolution | Groups, merged_groups: int) -> Product:
        assert isinstance(work, Convolution)
        return windows_product(work)

    def _candidates(
        self, work: Work, target: Target, how: Implementation, lists_all: bool = False
    ) -> Iterator[Candidate]:
        assert isinstance(work, Convolution)
        window = work.window
        taps, phases = math.prod(axis.taps for axis in window.axes), math.prod(axis.stride for axis in window.axes)
        if window.c * taps > _MAX_WORKSPACE_RATIO * (window.c * phases + window.k):
            raise Decline(f"its workspace would have over {_MAX_WORKSPACE_RATIO} times the elements of dx and dy")
        staged = overlap_add(work)
        # The sum's traffic is counted for the GEMM's size class, since that of a whole array ends far lower.
        frames = GemmSizes.of(windows_product(staged.work), target).m
        pairs = (taps, staged.work.image), (phases, work.image)
        traffic = frames * window.c * sum(count * operand.tensor.element.bytes for count, operand in pairs)
        for each in super()._candidates(staged.work, target, how, lists_all):
            if each._estimate is None:
                yield each
                continue
            estimate = partial(_with_sum, each._estimate, traffic, target)
            settings = {name: value for name, value in each.settings.items() if name != "algorithm"}
            cost = estimate(TiledCoefficients.of(target))
            yield replace(with_sums(each, staged, target), cost=cost, settings=settings, _estimate=estimate)


def _with_sum(
    gemm: Callable[[TiledCoefficients], float], traffic: int, target: Target, model: TiledCoefficients
) -> float:
    """The sum is the same kernel as split-K's reduction, so it has that one's coefficients."""
    cycles = reduction_cycles(traffic, target, model.reduction_launch_cycles, model.reduction_dram_passes)
    return gemm(model) + cycles / model.cycles_per_microsecond
