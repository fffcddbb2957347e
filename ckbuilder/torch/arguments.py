"""Reads arguments as PyTorch's functions take them."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ckbuilder.backends.torch_arrays import PyTorch
from ckbuilder.errors import ArgumentError
from ckbuilder.torch.calls import Sizes

PerAxis: TypeAlias = int | Sequence[int]

PYTORCH = PyTorch()
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
DEVICES = ("cpu", "cuda", "meta")


def is_whole(value: Any) -> bool:
    return type(value) is int or isinstance(value, (Integral, torch.SymInt))


def per_axis(value: Any, rank: int, name: str, least: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    for each in values:
        if not is_whole(each) or each < least:
            break
    else:
        if len(values) == rank:
            return values
        if len(values) == 1:
            return values * rank
    raise ArgumentError(f"{name}: expected a whole number from {least} up, or {rank} of them; got {value!r:.80}")


def both_ends(padding: Any, rank: int) -> tuple[int, ...]:
    """Before and after, axis by axis."""
    ends: tuple[int, ...] = ()
    for pixels in per_axis(padding, rank, "padding", 0):
        ends += pixels, pixels
    return ends


def places(image: Sizes, filter_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> list[int]:
    """The output's extents."""
    extents = []
    for axis in range(len(image)):
        padded = image[axis] + padding[2 * axis] + padding[2 * axis + 1]
        span = (filter_size[axis] - 1) * dilation[axis] + 1
        if span > padded:
            raise ArgumentError(
                f"input: expected at least the filter's span of {span} pixels along image axis {axis}, "
                f"padding included; got {padded}"
            )
        extents.append((padded - span) // stride[axis] + 1)
    return extents


def check_axes(tensor: Any, name: str, allowed: Sequence[int]) -> None:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name}: expected a tensor; got {type(tensor).__name__}")
    PYTORCH.check_dense(tensor, name)
    if tensor.dim() not in allowed:
        expected = " or ".join(map(str, allowed))
        raise ArgumentError(f"{name}: expected a tensor of {expected} axes; got shape {tuple(tensor.shape)}")


def check_dtype(dtype: torch.dtype, name: str) -> None:
    if dtype not in DTYPES:
        raise ArgumentError(f"{name}: expected float32, float16 or bfloat16; got {dtype}")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def product_dtype(a: Tensor, b: Tensor, a_name: str, b_name: str) -> torch.dtype:
    """The type in which two operands are multiplied: autocast's if that is on."""
    check_dtype(a.dtype, a_name)
    check_dtype(b.dtype, b_name)
    dtype = autocast_dtype(a)
    if dtype is None and a.dtype != b.dtype:
        raise ArgumentError(f"{b_name}: expected {a.dtype}, as {a_name} is; got {b.dtype}")
    return dtype or a.dtype
