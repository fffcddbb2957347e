"""The operators in `torch.ops.ckbuilder`. Each one's derivatives are calls of itself, so they go to any order."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ckbuilder.torch import calls
from ckbuilder.torch.calls import Form, Sizes, Tensors
from ckbuilder.torch.kinds import Run
from ckbuilder.torch.registration import Operator

Gradients = tuple[Tensor | None, ...]
Adjoint: TypeAlias = tuple[Run, int, int]
"""Makes a gradient from these two of (input, weight, the result's gradient)."""

_WINDOW = "SymInt[] stride, SymInt[] padding, SymInt[] dilation"
_LARGE_GRADIENT = 1 << 23
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def memory_format(form: Form) -> torch.memory_format:
    return _CHANNELS_LAST[len(form.shape)] if form.channels_last else torch.contiguous_format


def arranged(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor in that memory format: the fast kernels need all their arrays in one."""
    if not channels_last:
        return tensor.contiguous()
    strides = tensor.stride()
    if strides[1] == 1 and strides[-1] != 0:
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)  # `vmap` knows no memory formats.


def empty_image(beside: Tensor, shape: Sizes, dtype: torch.dtype, channels_last: bool) -> Tensor:
    if channels_last and len(shape) == 3:  # PyTorch has no name for this format.
        _, channels, length = shape
        return torch.empty_strided(shape, (channels * length, 1, channels), dtype=dtype, device=beside.device)
    order = _CHANNELS_LAST[len(shape)] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=beside.device, memory_format=order)


def _empty_convolved(tensors: Tensors, *constants: Any) -> Tensor:
    a, form = tensors[0], Form(*constants)
    return empty_image(a, form.shape, form.out_dtype or a.dtype, form.channels_last)


# Any two of image, weight and output give the third. So the gradients of `a` and of `b` are convolutions too, in these
# directions and of these two of (a, b, the result's gradient).
ADJOINTS = {
    "forward": (("backward_data", 2, 1), ("backward_weight", 0, 2)),
    "backward_data": (("forward", 2, 1), ("backward_weight", 2, 0)),
    "backward_weight": (("backward_data", 1, 2), ("forward", 0, 2)),
}


def adjoints_of(tensors: Tensors, bind: Callable[..., Run], form: Form, weight_dtype: torch.dtype) -> list[Adjoint]:
    """Under autocast the weight's gradient is written in the weight's own type, which spares it a cast."""
    dtypes = None, weight_dtype
    return [
        (bind(*form._replace(direction=direction, shape=own.shape, out_dtype=dtype)), first, second)
        for own, dtype, (direction, first, second) in zip(tensors, dtypes, ADJOINTS[form.direction], strict=False)
    ]


def bias_gradient(gradient: Tensor, form: Form, dtype: torch.dtype | None) -> Tensor:
    """From the result's gradient."""
    channels = 0 if form.direction == "backward_weight" else 1
    count = gradient.numel()
    # PyTorch loads whole vectors only for a sum over one run of memory, which for a large array repays a second launch.
    if channels and type(count) is int and count >= _LARGE_GRADIENT and not form.channels_last:
        return gradient.flatten(2).sum(2, dtype=torch.float32).sum(0).to(dtype or gradient.dtype)
    return gradient.sum([axis for axis in range(gradient.dim()) if axis != channels], dtype=dtype)


def _convolve_backward(
    needed: Sequence[bool], gradient: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, *constants: Any
) -> Gradients:
    form = Form(*constants)
    tensors = a, b, arranged(gradient.to(a.dtype), form.channels_last)
    gradients = [
        convolve(tensors[first], tensors[second], None, direction, own.shape, *form[2:-1]) if is_needed else None
        for own, is_needed, (direction, first, second) in zip((a, b), needed, ADJOINTS[form.direction], strict=False)
    ]
    return *gradients, bias_gradient(gradient, form, bias.dtype) if bias is not None and needed[2] else None


def _product_tangent(
    product: Callable[..., Tensor], tangents: Sequence[Tensor], a: Tensor, b: Tensor, bias: Tensor | None, *rest: Any
) -> Tensor:
    return product(tangents[0], b, tangents[2], *rest) + product(a, tangents[1], None, *rest)


_FORM = f"SymInt[] shape, {_WINDOW}, SymInt groups, bool channels_last"
_RESAMPLING = "str? padding_mode=None, int[]? upsample=None"

convolve: Operator = Operator(
    f"convolve(Tensor a, Tensor b, Tensor? bias, str direction, {_FORM}, ScalarType? out_dtype=None) -> Tensor",
    3,
    _empty_convolved,
    calls.convolve,
    _convolve_backward,
    _product_tangent,
)

convolve_fused = Operator(
    f"convolve_fused(Tensor x, Tensor weight, Tensor[] arrays, str epilogue, {_FORM}, {_RESAMPLING}) -> Tensor",
    3,
    lambda tensors, epilogue, *form: _empty_convolved(tensors, "forward", *form[:6]),
    calls.convolve_fused,
)

convolve_gradient = Operator(
    f"convolve_gradient(Tensor dy, Tensor weight, Tensor[] arrays, str epilogue, {_FORM}) -> Tensor",
    3,
    lambda tensors, epilogue, *form: _empty_convolved(tensors, "backward_data", *form),
    calls.convolve_gradient,
)
"""Backward data with an epilogue."""


def _empty_with_statistics(tensors: Tensors, groups: int, epilogue: str, *form: Any) -> tuple[Tensor, ...]:
    y = _empty_convolved(tensors, "forward", *form[:6])
    shape = (y.shape[0], groups) if groups else y.shape[1:2]
    return y, *(y.new_empty(shape, dtype=torch.float32) for _ in range(2))


convolve_with_statistics = Operator(
    "convolve_with_statistics(Tensor x, Tensor weight, Tensor[] arrays, int statistics, str epilogue, "
    f"{_FORM}, {_RESAMPLING}) -> Tensor[]",
    3,
    _empty_with_statistics,
    lambda tensors, groups, *constants: calls.convolve_fused(tensors, *constants, statistics=groups or "channel"),
)
"""It also gives the mean and the variance of each of so many groups in each image or, for 0, of each channel."""


def _rearrange_backward(
    needed: Sequence[bool], gradient: Tensor, source: Tensor, op: str, shape: Sizes, *window: Sizes
) -> Gradients:
    adjoint = "image_to_column" if op == "column_to_image" else "column_to_image"
    return (rearrange(gradient.contiguous(), adjoint, source.shape, *window),)


rearrange: Operator = Operator(
    f"rearrange(Tensor source, str op, SymInt[] shape, SymInt[] filter_size, {_WINDOW}) -> Tensor",
    1,
    lambda tensors, op, shape, *window: tensors[0].new_empty(shape),
    calls.rearrange,
    _rearrange_backward,
    lambda linear, tangents, source, *rest: linear(tangents[0], *rest),
)


def _empty_product(tensors: Tensors, out_dtype: torch.dtype) -> Tensor:
    a, b, _, ends = tensors
    groups = (ends.shape[0],) if b.dim() == 2 else ()
    return torch.empty((*groups, a.shape[0], b.shape[-1]), dtype=out_dtype, device=a.device)


def _multiply_groups_backward(
    needed: Sequence[bool], gradient: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, ends: Tensor, _: torch.dtype
) -> Gradients:
    """`b` is (G, K, N) if the rows of `a` are ragged, and (K, N) if K is. `bias` is (G, 1, N)."""
    dtype = a.dtype
    gradient = gradient.to(dtype).contiguous()
    for_a = for_b = for_bias = None
    if needed[0] and b.dim() == 3:
        for_a = multiply_groups(gradient, b.mT, None, ends, dtype)
    elif needed[0]:
        for_a = multiply_groups(b, gradient.mT, None, ends, dtype).mT
    if needed[1] and b.dim() == 3 and b.stride(1) == 1:  # Stored as (G, N, K), as its gradient then should be.
        for_b = multiply_groups(gradient.mT, a, None, ends, dtype).mT
    elif needed[1]:
        for_b = multiply_groups(a.mT, gradient, None, ends, dtype)
    if bias is not None and needed[2] and b.dim() == 3:
        for_bias = multiply_groups(a.new_ones(1, a.shape[0]), gradient, None, ends, bias.dtype)
    elif bias is not None and needed[2]:
        for_bias = gradient.sum(1, keepdim=True, dtype=bias.dtype)
    return for_a, for_b, for_bias


multiply_groups: Operator = Operator(
    "multiply_groups(Tensor a, Tensor b, Tensor? bias, Tensor ends, ScalarType out_dtype) -> Tensor",
    4,
    _empty_product,
    calls.multiply_groups,
    _multiply_groups_backward,
    _product_tangent,
)
