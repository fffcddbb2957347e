"""What `enable` has to ask PyTorch through private names. Where a release lacks one, PyTorch's kernel gets the call."""

from typing import Any

import torch
from torch import Tensor


def convolves_channels_last(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> bool | None:
    """Whether PyTorch's own result would be channels-last, which depends on the back end that it would pick."""
    try:
        select, format_of = torch._C._select_conv_backend, torch._C._conv_determine_backend_memory_format
    except AttributeError:
        return None
    backend = select(input, weight, bias, *settings)
    if input.dim() == 3:  # PyTorch takes a signal for a contiguous image of one row.
        input, weight = input.contiguous().unsqueeze(2), weight.unsqueeze(2)
    return bool(format_of(input, weight, backend) != torch.contiguous_format)
