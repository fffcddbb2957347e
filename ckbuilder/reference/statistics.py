"""Judges the mean and the variance that a convolution returns with its result."""

import math

from ckbuilder.elements import Element
from ckbuilder.reference.arrays import Array, Arrays
from ckbuilder.reference.bounds import FP32_ROUNDING

_ROUNDINGS = 64
"""A bound for the roundings that matter, each of a running sum or of a running mean."""


def moment_errors(arrays: Arrays, mean: Array, variance: Array, rounding: float) -> tuple[Array, Array]:
    """How far each may be off. Partial means are rounded, so that is by a share of the mean too."""
    deviation = arrays.xp.sqrt(variance)
    mean_error = _ROUNDINGS * rounding * (abs(mean) / 8 + deviation) + 2.0**-126
    return mean_error, _ROUNDINGS * rounding * 4 * variance + mean_error * (deviation + mean_error)


def complaint_about(arrays: Arrays, result: Array, groups: int | str, mean: Array, variance: Array) -> str:
    """Empty if both are right. `result` is the stored one as (N, pixels..., G, channels)."""
    batch, channels = result.shape[0], math.prod(result.shape[-2:])
    shape = (batch, groups) if isinstance(groups, int) else (channels,)
    for name, got in (("mean", mean), ("variance", variance)):
        if (tuple(got.shape), arrays.element(got)) != (shape, Element.FP32):
            return f"expected a {name} of {shape} in fp32; got {tuple(got.shape)} in {arrays.element(got).value}"
    if not batch:
        return ""
    xp, count = arrays.xp, shape[-1]

    def means(about: Array, power: int) -> Array:
        """For each image and group, the mean of the values' distances from `about`, to this power."""
        images = (arrays.load(result, (n,)).reshape(-1, count, channels // count) for n in range(batch))
        found = xp.stack([((image - about[n, :, None]) ** power).mean((0, 2)) for n, image in enumerate(images)])
        return found if isinstance(groups, int) else xp.broadcast_to(found.mean(0), found.shape)

    right_mean = means(arrays.zeros((batch, count)), 1)
    right_variance = means(right_mean, 2)
    mean_error, variance_error = moment_errors(arrays, right_mean, right_variance, FP32_ROUNDING)
    is_decided = right_variance + right_mean**2 < 2.0**96  # Otherwise it is not finite, or fp32 may overflow.
    for name, got, right, error in (
        ("mean", mean, right_mean, mean_error),
        ("variance", variance, right_variance, variance_error),
    ):
        values = xp.broadcast_to(arrays.load(got), right.shape)
        wrong = is_decided & ~(abs(values - right) <= error)
        if wrong.any():
            at = tuple(xp.argwhere(wrong)[0].tolist())
            return f"the {name} at {at[-len(shape) :]} is wrong: expected {float(right[at])}, got {float(values[at])}"
    return ""
