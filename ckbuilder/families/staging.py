"""Lets every family run a convolution whose image is upsampled, or padded with other values than zero."""

from dataclasses import replace

from ckbuilder.families.base import Candidate, Plan, requests_of
from ckbuilder.families.gather.family import GatherCoefficients, traffic_of
from ckbuilder.families.gather.plan import gather_launch
from ckbuilder.index.resampling import Staged, can_fold, folded_upsampling, image_gradient, padded_image
from ckbuilder.index.work import Convolution
from ckbuilder.problem import Direction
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
