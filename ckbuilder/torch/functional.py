"""Functions with the signatures of `torch.nn.functional`."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ckbuilder.errors import ArgumentError
from ckbuilder.torch.arguments import both_ends, check_axes, check_dtype, factors, is_whole, per_axis, places
from ckbuilder.torch.calls import Sizes
from ckbuilder.torch.operators import arranged, convolve, multiply_groups, rearrange

PerAxis: TypeAlias = int | Sequence[int]


def _is_channels_last(tensor: Tensor) -> bool:
    strides = tensor.stride()
    if len(strides) > 3 and 0 < strides[1] < strides[-2]:  # noqa: SIM103 (under torch.compile this is no bool)
        return True
    return False


def _operands(rank: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    check_axes(input, "input", (rank + 1, rank + 2))
    check_axes(weight, "weight", (rank + 2,))
    if bias is not None:
        check_axes(bias, "bias", (1,))
        check_dtype(bias.dtype, "bias")
    return factors(input, weight, "input", "weight")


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


def _geometry(
    input: Sizes,
    weight: Sizes,
    bias: Sizes | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
) -> tuple[Sizes, Sizes, Sizes, Sizes]:
    """A forward convolution's result shape, stride, padding and dilation."""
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
    return (input[0], channels, *places(input[2:], weight[2:], stride, ends, dilation)), stride, ends, dilation


_known_geometry: Callable[..., tuple[Sizes, Sizes, Sizes, Sizes]] = lru_cache(4096, typed=True)(_geometry)


def _in_format(operator: Callable[..., Tensor], input: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    """Calls a convolution's operator. As in PyTorch, the result is channels-last if either operand is."""
    channels_last = _is_channels_last(input) or _is_channels_last(weight)
    if not channels_last and torch.compiler.is_compiling() and input.is_cuda and input.dim() > 3:
        # The compiler merges these copies into their neighbours, as it does around PyTorch's own convolutions.
        return operator(arranged(input, True), arranged(weight, True), *arguments, True).contiguous()
    return operator(arranged(input, channels_last), arranged(weight, channels_last), *arguments, channels_last)


def conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
    operator: Callable[..., Tensor] = convolve,
) -> Tensor:
    """`operator` lets fusion put its own in the place of the plain one."""
    input, weight = _operands(rank, input, weight, bias)
    if input.dim() == rank + 1:
        return conv(rank, input[None], weight, bias, stride, padding, dilation, groups, operator).squeeze(0)
    given = input.shape, weight.shape, None if bias is None else bias.shape, stride, padding, dilation, groups
    try:
        geometry = _geometry(*given) if torch.compiler.is_compiling() else _known_geometry(*given)
    except TypeError:  # Lists and symbolic sizes have no hash.
        geometry = _geometry(*given)
    return _in_format(operator, input, weight, bias, "forward", *geometry, groups)


def conv_transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: PerAxis,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
) -> Tensor:
    input, weight = _operands(rank, input, weight, bias)
    if input.dim() == rank + 1:
        batched = conv_transpose(rank, input[None], weight, bias, stride, padding, output_padding, groups, dilation)
        return batched.squeeze(0)
    channels = _channels(input.shape, weight.shape, None if bias is None else bias.shape, groups, transposed=True)
    stride, dilation = per_axis(stride, rank, "stride", 1), per_axis(dilation, rank, "dilation", 1)
    ends, extra = both_ends(padding, rank), per_axis(output_padding, rank, "output_padding", 0)
    shape, zeros = [input.shape[0], channels], [0] * (2 * rank)
    for axis in range(rank):
        if extra[axis] >= max(stride[axis], dilation[axis]):
            raise ArgumentError(
                f"output_padding: expected less than the stride {stride} or the dilation {dilation}; got {extra}"
            )
        span = (weight.shape[2 + axis] - 1) * dilation[axis] + 1
        shape.append((input.shape[2 + axis] - 1) * stride[axis] + span + extra[axis] - 2 * ends[2 * axis])
        if shape[-1] < 1:
            raise ArgumentError(f"padding: expected some output to be left; got {shape[-1]} pixels along axis {axis}")
        zeros[-1 - 2 * axis] = extra[axis] // stride[axis]
    if max(zeros) > 0:  # The convolution that leads back from so large an output has more places than `input`.
        input = torch.nn.functional.pad(input, zeros)
    return _in_format(convolve, input, weight, bias, "backward_data", tuple(shape), stride, ends, dilation, groups)


def _conv_of_rank(rank: int) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Tensor:
        return conv(rank, input, weight, bias, stride, padding, dilation, groups)

    return _named(function, f"conv{rank}d")


def _conv_transpose_of_rank(rank: int) -> Callable[..., Tensor]:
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
        return conv_transpose(rank, input, weight, bias, stride, padding, output_padding, groups, dilation)

    return _named(function, f"conv_transpose{rank}d")


def _named(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"As `torch.nn.functional.{name}`."
    return function


conv1d, conv2d, conv3d = map(_conv_of_rank, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_conv_transpose_of_rank, (1, 2, 3))


def _window(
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
    window = _window(rank, kernel_size, stride, padding, dilation)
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
    image, window = per_axis(output_size, rank, "output_size", 1), _window(rank, kernel_size, stride, padding, dilation)
    taps, columns = math.prod(window[0]), math.prod(places(image, *window))
    if input.shape[1] % taps or input.shape[2] != columns:
        raise ArgumentError(
            f"input: expected shape (batch, channels x {taps} taps, {columns} places); got {tuple(input.shape)}"
        )
    return rearrange(input, "column_to_image", (input.shape[0], input.shape[1] // taps, *image), *window)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `torch.nn.functional.grouped_mm`, with any sizes and strides. `bias` is (N,), (G, N) or (G, 1, N)."""
    check_axes(mat_a, "mat_a", (2, 3))
    check_axes(mat_b, "mat_b", (2, 3))
    a, b = factors(mat_a, mat_b, "mat_a", "mat_b")
    out_dtype = out_dtype or a.dtype
    check_dtype(out_dtype, "out_dtype")
    if a.shape[-1] != b.shape[-2]:
        raise ArgumentError(f"mat_b: expected {a.shape[-1]} rows, the columns of mat_a; got shape {tuple(b.shape)}")
    is_batched = a.dim() == b.dim() == 3
    if is_batched != (offs is None):
        raise ArgumentError(
            f"offs: expected {'None, as both operands are' if is_batched else 'ends, as one is not'} 3-D"
        )
    if offs is None:
        offs = torch.arange(1, a.shape[0] + 1, dtype=torch.int32, device=a.device) * a.shape[1]
    check_axes(offs, "offs", (1,))
    if offs.dtype != torch.int32:
        raise ArgumentError(f"offs: expected torch.int32; got {offs.dtype}")
    groups, columns = offs.shape[0], b.shape[-1]
    for name, operand in (("mat_a", a), ("mat_b", b)):
        if operand.dim() == 3 and operand.shape[0] != groups:
            raise ArgumentError(f"{name}: expected {groups} groups; got shape {tuple(operand.shape)}")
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
