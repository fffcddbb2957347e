"""Functions with the signatures of `torch.nn.functional`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ckbuilder.errors import ArgumentError
from ckbuilder.torch import geometry
from ckbuilder.torch.arguments import PerAxis, both_ends, check_axes, check_dtype, per_axis, places, product_dtype
from ckbuilder.torch.calls import Tensors
from ckbuilder.torch.convolution import convolution
from ckbuilder.torch.kinds import Kinds, Run
from ckbuilder.torch.operators import multiply_groups, rearrange


def _conv_of_rank(axes: str) -> Callable[..., Tensor]:
    """The rank is the length of `axes`, since Dynamo would make a number in a closure dynamic."""

    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Tensor:
        return convolution((input, weight, bias), geometry.forward, len(axes), groups, stride, padding, dilation)

    return _named(function, f"conv{len(axes)}d")


def _conv_transpose_of_rank(axes: str) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
    ) -> Tensor:
        settings = groups, stride, padding, dilation, output_padding
        return convolution((input, weight, bias), geometry.transposed, len(axes), *settings)

    return _named(function, f"conv_transpose{len(axes)}d")


def _named(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"As `torch.nn.functional.{name}`."
    return function


conv1d, conv2d, conv3d = map(_conv_of_rank, ("W", "HW", "DHW"))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_conv_transpose_of_rank, ("W", "HW", "DHW"))


def window_of(
    rank: int, kernel_size: PerAxis, stride: PerAxis, padding: PerAxis, dilation: PerAxis
) -> list[Sequence[int]]:
    return [
        per_axis(kernel_size, rank, "kernel_size", 1),
        per_axis(stride, rank, "stride", 1),
        both_ends(padding, rank),
        per_axis(dilation, rank, "dilation", 1),
    ]


def _has_three(sizes: PerAxis) -> bool:
    return isinstance(sizes, (tuple, list)) and len(sizes) == 3


def unfold(
    input: Tensor, kernel_size: PerAxis, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1
) -> Tensor:
    """As `torch.nn.functional.unfold`. Five axes, or three kernel sizes, mean a 3-D image."""
    check_axes(input, "input", (4, 5) if _has_three(kernel_size) else (3, 4, 5))
    check_dtype(input.dtype, "input")
    rank = 3 if input.dim() == 5 or _has_three(kernel_size) else 2
    if input.dim() == rank + 1:
        return unfold(input[None], kernel_size, dilation, padding, stride).squeeze(0)
    window = window_of(rank, kernel_size, stride, padding, dilation)
    shape = input.shape[0], input.shape[1] * math.prod(window[0]), math.prod(places(input.shape[2:], *window))
    return rearrange(input, "image_to_column", shape, *window)


def fold(
    input: Tensor,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Tensor:
    """As `torch.nn.functional.fold`. Three output sizes or kernel sizes mean a 3-D image."""
    check_axes(input, "input", (2, 3))
    check_dtype(input.dtype, "input")
    if input.dim() == 2:
        return fold(input[None], output_size, kernel_size, dilation, padding, stride).squeeze(0)
    rank = 3 if _has_three(output_size) or _has_three(kernel_size) else 2
    image, window = (
        per_axis(output_size, rank, "output_size", 1),
        window_of(rank, kernel_size, stride, padding, dilation),
    )
    taps, columns = math.prod(window[0]), math.prod(places(image, *window))
    if input.shape[1] % taps or input.shape[2] != columns:
        raise ArgumentError(
            f"input: expected shape (batch, channels x {taps} taps, {columns} places); got {tuple(input.shape)}"
        )
    return rearrange(input, "column_to_image", (input.shape[0], input.shape[1] // taps, *image), *window)


def _check_grouped(a: Tensor, b: Tensor, offs: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    """Returns the type in which the operands are multiplied."""
    check_axes(a, "mat_a", (2, 3))
    check_axes(b, "mat_b", (2, 3))
    dtype = product_dtype(a, b, "mat_a", "mat_b")
    check_dtype(out_dtype or dtype, "out_dtype")
    if a.shape[-1] != b.shape[-2]:
        raise ArgumentError(f"mat_b: expected {a.shape[-1]} rows, the columns of mat_a; got shape {tuple(b.shape)}")
    is_batched = a.dim() == b.dim() == 3
    if is_batched != (offs is None):
        raise ArgumentError(
            f"offs: expected {'None, as both operands are' if is_batched else 'ends, as one is not'} 3-D"
        )
    if offs is not None:
        check_axes(offs, "offs", (1,))
        if offs.dtype != torch.int32:
            raise ArgumentError(f"offs: expected torch.int32; got {offs.dtype}")
    groups = a.shape[0] if offs is None else offs.shape[0]
    for name, operand in (("mat_a", a), ("mat_b", b)):
        if operand.dim() == 3 and operand.shape[0] != groups:
            raise ArgumentError(f"{name}: expected {groups} groups; got shape {tuple(operand.shape)}")
    return dtype


def _grouped_launcher(tensors: Tensors, out_dtype: torch.dtype | None) -> Run | None:
    """The launch for a kind of call whose tensors need no cast and no other shape, as in an expert model's decoding."""
    a, b, _, offs = tensors
    dtype = _check_grouped(a, b, offs, out_dtype)
    return multiply_groups.launcher(out_dtype or dtype) if a.dim() == 2 and a.dtype == b.dtype == dtype else None


_GROUPED_LAUNCHERS = Kinds(_grouped_launcher, casts=True)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `torch.nn.functional.grouped_mm`, with any sizes and strides. `bias` is (N,), (G, N) or (G, 1, N)."""
    if bias is None and not torch.compiler.is_compiling():
        tensors = mat_a, mat_b, None, offs
        launch = _GROUPED_LAUNCHERS.find(tensors, (out_dtype,), mat_b)
        if launch and not (torch.is_grad_enabled() and (mat_a.requires_grad or mat_b.requires_grad)):
            return launch(tensors)

    dtype = _check_grouped(mat_a, mat_b, offs, out_dtype)
    a, b, out_dtype = mat_a.to(dtype), mat_b.to(dtype), out_dtype or dtype
    is_batched = offs is None
    if offs is None:
        offs = torch.arange(1, a.shape[0] + 1, dtype=torch.int32, device=a.device) * a.shape[1]
    groups, columns = offs.shape[0], b.shape[-1]
    if a.dim() == 3 and b.dim() == 2:
        if bias is not None:
            raise ArgumentError("bias: expected None, as the columns of mat_b are ragged; got a tensor")
        return multiply_groups(b.mT, a.mT, None, offs, out_dtype).mT.contiguous()
    if bias is not None:
        check_axes(bias, "bias", (1, 2, 3))
        check_dtype(bias.dtype, "bias")
        if tuple(bias.shape) != ((columns,), (groups, columns), (groups, 1, columns))[bias.dim() - 1]:
            raise ArgumentError(
                f"bias: expected shape (N,), (G, N) or (G, 1, N), with G={groups}, N={columns}; got {tuple(bias.shape)}"
            )
        bias = bias.reshape(-1, 1, columns).expand(groups, 1, columns)
    if is_batched:
        return multiply_groups(a.flatten(0, 1), b, bias, offs, out_dtype).view(groups, a.shape[1], columns)
    return multiply_groups(a, b, bias, offs, out_dtype)
