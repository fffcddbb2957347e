"""Copies between channels first and channels last, which PyTorch's own `copy_` makes one element at a time."""

import itertools

from torch import Tensor

from ckbuilder.torch.arguments import DEVICES, DTYPES
from ckbuilder.torch.calls import build
from ckbuilder.torch.kinds import are_plain

_MIN_ELEMENTS = 1 << 18
"""A smaller copy is over sooner than its kernel would repay its compilation."""
_MIN_CHANNELS = 8


def _merge(tensor: Tensor, axes: list[int]) -> bool:
    """Whether these axes can be viewed as one."""
    pairs = itertools.pairwise(axis for axis in axes if tensor.shape[axis] > 1)
    return all(tensor.stride(outer) == tensor.stride(inner) * tensor.shape[inner] for outer, inner in pairs)


def _as_signals(result: Tensor, source: Tensor) -> list[Tensor] | None:
    """Both as (batch, channels, length). A volume's depth joins the length if it can, and else the batch."""
    rank = source.dim()
    for first in range(2, rank):
        batch, length = [0, *range(2, first)], [*range(first, rank)]
        if all(_merge(each, axes) for each in (result, source) for axes in (batch, length)):
            return [each.movedim(1, first - 1).flatten(first).flatten(0, first - 2) for each in (result, source)]
    return None


def copy_into(result: Tensor, source: Tensor) -> Tensor:
    """As `result.copy_(source)`, for tensors of one shape that do not overlap."""
    is_large = source.dim() > 3 and source.numel() >= _MIN_ELEMENTS and source.shape[1] >= _MIN_CHANNELS
    transposes = is_large and (source.stride(1) == 1) != (result.stride(1) == 1)
    if transposes and source.dtype is result.dtype in DTYPES and source.device.type in DEVICES:
        is_usable = source.device == result.device and not source.requires_grad and are_plain([result, source])
        if is_usable and (signals := _as_signals(result, source)):
            # The columns of a filter of one tap are the image itself.
            instance = build(
                source.device, False, op="image_to_column", layout="NCW", dtype=source.dtype, filter_size=1
            )
            instance.run(signals[1], out=signals[0])
            return result
    return result.copy_(source)
