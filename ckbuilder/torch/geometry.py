"""Checks a convolution's shapes and settings as PyTorch does, and works out its result's shape."""

import math
from typing import Any, NamedTuple

from ckbuilder.errors import ArgumentError
from ckbuilder.torch.arguments import PerAxis, both_ends, is_whole, per_axis, places
from ckbuilder.torch.calls import Sizes


class Geometry(NamedTuple):
    direction: str
    shape: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    zeros: Sizes = ()
    """What the input is padded with first, as `torch.nn.functional.pad` takes it."""
    resampling: tuple[Any, ...] = ()
    """The padding mode and the upsampling factors, if the kernel has either to do."""
    channels_last: bool = False
    """Whether the result is so whatever the operands are."""


def is_resampled(mode: str = "zeros", upsample: Sizes = ()) -> bool:
    return mode != "zeros" or any(factor > 1 for factor in upsample)


def _channels(input: Sizes, weight: Sizes, bias: Sizes | None, groups: int, transposed: bool) -> int:
    """The output's, from the tensors' shapes."""
    if math.prod(weight) == 0:
        raise ArgumentError(f"weight: expected no empty axis; got shape {tuple(weight)}")
    if not is_whole(groups) or groups < 1 or weight[0] % groups:
        raise ArgumentError(f"groups: expected a divisor of the weight's first extent, {weight[0]}; got {groups!r:.80}")
    ins, outs = (weight[0], weight[1] * groups) if transposed else (weight[1] * groups, weight[0])
    if input[1] != ins:
        raise ArgumentError(
            f"input: expected {ins} channels for a weight of shape {tuple(weight)} and groups={groups}; got {input[1]}"
        )
    if bias is not None and bias[0] != outs:
        raise ArgumentError(f"bias: expected one value for each of {outs} channels; got {bias[0]}")
    return outs


def forward(
    input: Sizes,
    weight: Sizes,
    bias: Sizes | None,
    groups: int,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    added: Sizes = (),
    mode: str = "zeros",
    upsample: Sizes = (),
) -> Geometry:
    """The last three are for what a fused graph does to the input first. `added` is further padding, axis by axis."""
    rank, channels = len(input) - 2, _channels(input, weight, bias, groups, transposed=False)
    stride, dilation = per_axis(stride, rank, "stride", 1), per_axis(dilation, rank, "dilation", 1)
    if not isinstance(padding, str):
        ends = both_ends(padding, rank)
    elif padding == "valid":
        ends = (0, 0) * rank
    elif padding == "same" and max(stride) == 1:
        totals = [(taps - 1) * step for taps, step in zip(weight[2:], dilation, strict=True)]
        ends = tuple(end for total in totals for end in (total // 2, total - total // 2))
    else:
        raise ArgumentError(
            f"padding: expected numbers, 'valid' or, with a stride of 1, 'same'; got {padding!r:.80}, stride {stride}"
        )
    image = input[2:]
    if added:
        ends = tuple(own + more for own, more in zip(ends, added, strict=True))
        image = [size * factor for size, factor in zip(image, upsample, strict=True)]
    shape = input[0], channels, *places(image, weight[2:], stride, ends, dilation)
    resampling = (mode, upsample) if is_resampled(mode, upsample) else ()
    return Geometry("forward", shape, stride, ends, dilation, (), resampling)


def transposed(
    input: Sizes,
    weight: Sizes,
    bias: Sizes | None,
    groups: int,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    output_padding: PerAxis,
) -> Geometry:
    rank, channels = len(input) - 2, _channels(input, weight, bias, groups, transposed=True)
    stride, dilation = per_axis(stride, rank, "stride", 1), per_axis(dilation, rank, "dilation", 1)
    ends, extra = both_ends(padding, rank), per_axis(output_padding, rank, "output_padding", 0)
    shape, zeros = [input[0], channels], [0] * (2 * rank)
    for axis in range(rank):
        if extra[axis] >= max(stride[axis], dilation[axis]):
            raise ArgumentError(
                f"output_padding: expected less than the stride {stride} or the dilation {dilation}; got {extra}"
            )
        span = (weight[2 + axis] - 1) * dilation[axis] + 1
        shape.append((input[2 + axis] - 1) * stride[axis] + span + extra[axis] - 2 * ends[2 * axis])
        if shape[-1] < 1:
            raise ArgumentError(f"padding: expected some output to be left; got {shape[-1]} pixels along axis {axis}")
        # The convolution that leads back from so large an output has more places than the input.
        zeros[-1 - 2 * axis] = extra[axis] // stride[axis]
    return Geometry("backward_data", tuple(shape), stride, ends, dilation, tuple(zeros) if max(zeros) > 0 else ())
