"""Lets every family run a convolution whose image is upsampled, or padded with other values than zero."""

from dataclasses import replace

from ckbuilder.families.base import Candidate, Plan, requests_of
from ckbuilder.families.gather.family import GatherCoefficients, traffic_of
from ckbuilder.families.gather.plan import gather_launch
from ckbuilder.index.resampling import Staged, can_fold, folded_upsampling, image_gradient, padded_image
from ckbuilder.index.work import Convolution
from ckbuilder.problem import Direction
from ckbuilder.targets import Target


def stage(work: Convolution, may_fold: bool, maps_pixels: bool) -> Staged:
    """What a family gets to see. One that `maps_pixels` resamples the image as it loads it."""
    if may_fold and requests_of(work).fold_upsample and can_fold(work):
        return folded_upsampling(work)
    if work.window.is_resampled and work.problem.direction is Direction.BACKWARD_DATA:
        return image_gradient(work)
    is_upsampled = any(axis.upsample > 1 for axis in work.window.axes)  # Such an image is never stored.
    return Staged(work) if maps_pixels or is_upsampled else padded_image(work)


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
