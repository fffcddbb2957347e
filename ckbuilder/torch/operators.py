"""The operators in `torch.ops.ckbuilder`. Each one's derivatives are calls of itself, so they go to any order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckbuilder.torch import calls
from ckbuilder.torch.calls import Sizes
from ckbuilder.torch.registration import Operator, register

Gradients = tuple[Tensor | None, ...]

_WINDOW = "SymInt[] stride, SymInt[] padding, SymInt[] dilation"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def arranged(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor in that memory format: the fast kernels need all their arrays in one."""
    if not channels_last:
        return tensor.contiguous()
    strides = tensor.stride()
    if strides[1] == 1 and strides[-1] != 0:
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)  # `vmap` knows no memory formats.


def _empty_convolved(a: Tensor, b: Tensor, extra: Any, kind: str, shape: Sizes, *window: Any) -> Tensor:
    memory_format = _CHANNELS_LAST[len(shape)] if window[-1] else torch.contiguous_format
    return torch.empty(shape, dtype=a.dtype, device=a.device, memory_format=memory_format)


def _convolve_backward(
    needed: Sequence[bool],
    gradient: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    direction: str,
    shape: Sizes,
    *window: Any,
) -> Gradients:
    """Any two of image, weight and output give the third, so the gradient takes the place of the result."""
    gradient = arranged(gradient, window[-1])
    if direction == "forward":
        for_a, for_b = (gradient, b, None, "backward_data"), (a, gradient, None, "backward_weight")
    elif direction == "backward_data":
        for_a, for_b = (gradient, b, None, "forward"), (gradient, a, None, "backward_weight")
    else:
        for_a, for_b = (b, gradient, None, "backward_data"), (a, gradient, None, "forward")
    channels = 0 if direction == "backward_weight" else 1
    return (
        convolve(*for_a, a.shape, *window) if needed[0] else None,
        convolve(*for_b, b.shape, *window) if needed[1] else None,
        gradient.sum([axis for axis in range(len(shape)) if axis != channels], dtype=bias.dtype)
        if bias is not None and needed[2]
        else None,
    )


def _product_tangent(
    product: Callable[..., Tensor], tangents: Sequence[Tensor], a: Tensor, b: Tensor, bias: Tensor | None, *rest: Any
) -> Tensor:
    return product(tangents[0], b, tangents[2], *rest) + product(a, tangents[1], None, *rest)


convolve: Callable[..., Tensor] = register(
    Operator(
        f"convolve(Tensor a, Tensor b, Tensor? bias, str direction, SymInt[] shape, {_WINDOW}, SymInt groups, "
        "bool channels_last) -> Tensor",
        _empty_convolved,
        calls.convolve,
        tensors=3,
        backward=_convolve_backward,
        tangent=_product_tangent,
    )
)

convolve_fused = register(
    Operator(
        f"convolve_fused(Tensor x, Tensor weight, Tensor[] arrays, str epilogue, SymInt[] shape, {_WINDOW}, "
        "SymInt groups, bool channels_last) -> Tensor",
        _empty_convolved,
        calls.convolve_fused,
        tensors=2,
    )
)


def _rearrange_backward(
    needed: Sequence[bool], gradient: Tensor, source: Tensor, op: str, shape: Sizes, *window: Sizes
) -> Gradients:
    adjoint = "image_to_column" if op == "column_to_image" else "column_to_image"
    return (rearrange(gradient.contiguous(), adjoint, source.shape, *window),)


rearrange: Callable[..., Tensor] = register(
    Operator(
        f"rearrange(Tensor source, str op, SymInt[] shape, SymInt[] filter_size, {_WINDOW}) -> Tensor",
        lambda source, op, shape, *window: source.new_empty(shape),
        calls.rearrange,
        tensors=1,
        backward=_rearrange_backward,
        tangent=lambda linear, tangents, source, *rest: linear(tangents[0], *rest),
    )
)


def _empty_product(a: Tensor, b: Tensor, bias: Tensor | None, ends: Tensor, out_dtype: torch.dtype) -> Tensor:
    groups = (ends.shape[0],) if b.dim() == 2 else ()
    return a.new_empty((*groups, a.shape[0], b.shape[-1]), dtype=out_dtype)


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


multiply_groups: Callable[..., Tensor] = register(
    Operator(
        "multiply_groups(Tensor a, Tensor b, Tensor? bias, Tensor ends, ScalarType out_dtype) -> Tensor",
        _empty_product,
        calls.multiply_groups,
        tensors=4,
        backward=_multiply_groups_backward,
        tangent=_product_tangent,
    )
)
