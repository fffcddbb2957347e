"""The two launches that take means and variances, for a norm or after any family's convolution."""

from dataclasses import replace

from ckbuilder.elements import Element
from ckbuilder.families.base import Candidate, Plan
from ckbuilder.families.normalization.partials import MOMENTS, Partials
from ckbuilder.families.normalization.rows import RowKernels, RowTiling
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import upper_bound
from ckbuilder.index.views import Dim, Side, View, along
from ckbuilder.index.work import Convolution, Work
from ckbuilder.problem import Direction
from ckbuilder.targets import Target

KERNELS = "DevicePartialMoments", "DeviceMergeMoments"
_UNROLL = 8


def plan_moments(kernels: RowKernels, values: View, outputs: list[View], adjacent: int) -> Plan:
    """The outputs are the mean and the variance, each over `adjacent` rows of the values."""
    tiling = RowTiling.of([values], _UNROLL).reducing(kernels.target)
    partials = Partials(kernels, tiling, MOMENTS)
    views = {"X": values, "Partials": partials.view}
    first = kernels.launch(KERNELS[0], "PartialMoments", "moments.hpp", tiling, views, reduced_fields=MOMENTS)
    return Plan((first, partials.merge(KERNELS[1], outputs, adjacent=adjacent, of_moments=True)), partials.bytes)


def with_statistics(candidate: Candidate, work: Work, target: Target) -> Candidate:
    """The candidate, followed by the kernels that read its result if the problem asks for `statistics`."""
    convolve = candidate._plan
    if not isinstance(work, Convolution) or work.statistics is None or convolve is None:
        return candidate

    def plan() -> Plan:
        # The convolution has finished with the workspace by then, so the partials take its place.
        first, second = convolve(), _plan_for_result(work, target)
        return Plan(first.launches + second.launches, max(first.workspace_bytes, second.workspace_bytes))

    return replace(candidate, _kernels=candidate._kernels + KERNELS, _plan=plan)


def _plan_for_result(work: Convolution, target: Target) -> Plan:
    assert work.statistics is not None
    window, groups = work.window, work.problem.statistics
    is_forward = work.problem.direction is Direction.FORWARD
    channels = along("g", window.groups) + (along("k", window.k) if is_forward else along("c", window.c))
    axes = (axis.output if is_forward else axis.image for axis in window.axes)
    images, pixels = along("n", window.batch), Side(tuple(Dim(window.extents[axis], {axis: 1}) for axis in axes))
    result, count = Operand((work.output if is_forward else work.image).tensor), upper_bound(channels.extent)
    if isinstance(groups, int):
        values, rows, adjacent = View(result, images + channels, pixels), images + along("s", groups), count // groups
    else:
        values, rows, adjacent = View(result, channels, images + pixels), along("s", count), 1
    real = Element.FP64 if result.tensor.element in (Element.FP64, Element.INT32) else Element.FP32
    outputs = [View(Operand(tensor), rows) for tensor in work.statistics]
    return plan_moments(RowKernels(work.signature, target, real), values, outputs, adjacent)
