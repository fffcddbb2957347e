"""Lets a family run a convolution that it cannot take as it is: a resampled image, or operands of 8-bit floats."""

from dataclasses import replace

from pydantic import BaseModel

from ckbuilder.elements import Element
from ckbuilder.families.base import Candidate, Plan, requests_of
from ckbuilder.families.gather.family import GatherCoefficients, traffic_of
from ckbuilder.families.gather.plan import gather_launch
from ckbuilder.index.resampling import Staged, can_fold, folded_upsampling, image_gradient, padded_image, reserve
from ckbuilder.index.sums import GatherSum, in_memory_order
from ckbuilder.index.tensors import Operand
from ckbuilder.index.views import Dim, View
from ckbuilder.index.work import ROLES, Convolution
from ckbuilder.problem import DataType, Direction
from ckbuilder.targets import Target


def stage(work: Convolution, may_fold: bool) -> Staged:
    """What a family gets to see if its loads can resample an image."""
    if may_fold and requests_of(work).fold_upsample and can_fold(work):
        return folded_upsampling(work)
    if work.window.is_resampled and work.problem.direction is Direction.BACKWARD_DATA:
        return image_gradient(work)
    return Staged(work)


def without_pixel_maps(staged: Staged) -> Staged:
    """What any other family gets to see. An upsampled image is never stored, so that stays as it is."""
    window = staged.work.window
    needs_copy = window.is_resampled and all(axis.upsample == 1 for axis in window.axes)
    return padded_image(staged.work) if needs_copy else staged


def without_float8(staged: Staged) -> Staged:
    """The work on copies in bf16, which holds every 8-bit float exactly. The copies take the prologues."""
    work, copies = staged.work, []
    problem, extents = work.problem, work.window.extents
    roles = ROLES[problem.direction]
    for role in (roles["a"], roles["b"]):
        operand: Operand = getattr(work, role)
        if not operand.tensor.element.is_float8:
            return staged
        elements = in_memory_order([Dim(extents[axis], {axis: 1}) for axis in operand.tensor.strides], operand.tensor)
        work, copy = reserve(work, Element.BF16, elements)
        work = replace(work, **{role: Operand(copy)})  # type: ignore[arg-type]
        copies.append(("DeviceWidenOperand", GatherSum(View(operand, elements), View(Operand(copy), elements))))
    problem = BaseModel.model_copy(problem, update={"dtype": DataType.BF16, "out_dtype": problem.result_dtype})
    return replace(staged, work=replace(work, problem=problem), before=(*staged.before, *copies))


def with_sums(candidate: Candidate, staged: Staged, target: Target) -> Candidate:
    """A candidate for the staged work, with the launches before and after it."""
    sums, convolve, signature = (*staged.before, *staged.after), candidate._plan, staged.work.signature
    if not sums or convolve is None or candidate.cost is None:
        return candidate

    def plan() -> Plan:
        before, after = (
            [gather_launch(name, job, signature, target) for name, job in each]
            for each in (staged.before, staged.after)
        )
        own = convolve()
        launches, size = (*before, *own.launches, *after), signature.workspace_start + own.workspace_bytes
        return replace(own, launches=launches, workspace_bytes=size)

    traffic = sum(traffic_of(job, target) for _, job in sums)
    return replace(
        candidate,
        cost=candidate.cost + GatherCoefficients.of(target).microseconds(traffic, target, len(sums)),
        _kernels=(*(name for name, _ in staged.before), *candidate._kernels, *(name for name, _ in staged.after)),
        _plan=plan,
    )
