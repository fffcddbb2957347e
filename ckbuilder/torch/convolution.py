"""A convolution as PyTorch calls it: autocast, memory formats and autograd.

A call in eager mode is one look-up, an allocation and a launch, and so is its backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckbuilder.backends import torch_private as private
from ckbuilder.backends.torch_private import is_transformed
from ckbuilder.torch.arguments import PYTORCH, check_axes, check_dtype, product_dtype
from ckbuilder.torch.calls import Form, Tensors
from ckbuilder.torch.geometry import Geometry
from ckbuilder.torch.kinds import Kinds
from ckbuilder.torch.lookahead import start_training_kernels
from ckbuilder.torch.operators import (
    Gradients,
    adjoints_of,
    arranged,
    bias_gradient,
    convolve,
    memory_format,
)


def _is_channels_last(tensor: Tensor) -> bool:
    """PyTorch's rule: from the channels through the image to the batch, each stride spans all that came before it."""
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) < 4 or strides[1] == 0:
        return False
    span = strides[1]
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[axis] < span or (axis == 0 and span == strides[1]):
            return False
        span = strides[axis] * shape[axis]
    return True


class Staging:
    """A checked convolution, and how its input and weight get the type and memory format that the kernel takes."""

    def __init__(
        self, tensors: Tensors, measure: Callable[..., Geometry], rank: int, groups: int, *window: Any
    ) -> None:
        input, weight, bias = tensors
        check_axes(input, "input", (rank + 1, rank + 2))
        check_axes(weight, "weight", (rank + 2,))
        if bias is not None:
            check_axes(bias, "bias", (1,))
            check_dtype(bias.dtype, "bias")
        self.dtype = product_dtype(input, weight, "input", "weight")
        self.is_batched = input.dim() == rank + 2
        input = input if self.is_batched else input[None]
        shapes = input.shape, weight.shape, None if bias is None else bias.shape
        direction, shape, stride, padding, dilation, self._zeros, self.resampling, channels_last = measure(
            *shapes, groups, *window
        )
        channels_last = channels_last or _is_channels_last(input) or _is_channels_last(weight)  # As in PyTorch.
        self.form = Form(direction, shape, stride, padding, dilation, groups, channels_last)
        self._format = memory_format(self.form)
        self.input_is_ready = self.is_batched and not self._zeros and self._is_ready(input)
        self.weight_is_ready = self._is_ready(weight)

    def _is_ready(self, tensor: Tensor) -> bool:
        if not torch.compiler.is_compiling() and is_transformed():  # `vmap` knows no memory formats.
            return False
        return tensor.dtype is self.dtype and tensor.is_contiguous(memory_format=self._format)

    def input(self, input: Tensor) -> Tensor:
        input = input.to(self.dtype) if self.is_batched else input.to(self.dtype)[None]
        if self._zeros:
            input = torch.nn.functional.pad(input, self._zeros)
        return arranged(input, self.form.channels_last)

    def weight(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype, copy=True, memory_format=self._format)


class PreparedLayer(Staging):
    """If the tensors are plain, it is for their kind alone. If not, its calls go through the dispatcher."""

    def __init__(self, tensors: Tensors, is_plain: bool, *settings: Any) -> None:
        super().__init__(tensors, *settings)
        self.is_plain = self.awaits_training = is_plain
        self.forward = convolve.bind(is_plain, *self.form)
        _, weight, bias = tensors
        self.weight_dtype, self.bias_dtype = weight.dtype, None if bias is None else bias.dtype
        self.weight_is_arranged = is_plain and weight.is_contiguous(memory_format=self._format)
        self._allocate: Callable[[], Tensor] | None = None
        if is_plain and not self.weight_is_ready:
            self._allocate = PYTORCH.allocator_like(super().weight(weight))

    def weight(self, weight: Tensor) -> Tensor:
        """`Tensor.to` takes twice as long."""
        return self._allocate().copy_(weight) if self._allocate else super().weight(weight)

    def start_training(self, tensors: Tensors, with_forward: bool = True) -> None:
        """At the first call with gradients on, the backward kernels start compiling."""
        if self.awaits_training:
            self.awaits_training = False
            start_training_kernels(tensors, self.form, self.dtype, with_forward)

    def gradients(self, input: Tensor, weight: Tensor, gradient: Tensor, needed: Sequence[bool]) -> Gradients:
        """Those of the staged input, the weight and the bias."""
        tensors = input, weight, arranged(gradient, self.form.channels_last)
        constants = self.form, self.weight_dtype
        adjoints = None if torch.is_grad_enabled() else _BACKWARD.find(tensors, constants, self)
        (for_input, a, b), (for_weight, c, d) = adjoints or adjoints_of(tensors, convolve.caller, *constants)
        return (
            for_input((tensors[a], tensors[b], None)) if needed[0] else None,
            for_weight((tensors[c], tensors[d], None)) if needed[1] else None,
            bias_gradient(gradient, self.form, self.bias_dtype) if needed[2] else None,
        )


# The settings' types are part of the kind, since 1.0 equals 1 and has to be refused.
_LAYERS = Kinds(lambda tensors, settings, *types: PreparedLayer(tensors, True, *settings), casts=True)
_BACKWARD = Kinds(lambda tensors, *constants: adjoints_of(tensors, convolve.launcher, *constants))


class CkConvolution(torch.autograd.Function):
    """The weight's cast and the convolution, as one node."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layer: PreparedLayer) -> Tensor:
        ctx.layer = layer
        if not layer.weight_is_ready:
            ctx.original, weight = weight, layer.weight(weight)
        ctx.save_for_backward(input, weight)
        return layer.forward((input, weight, bias))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        layer, (input, weight) = ctx.layer, ctx.saved_tensors
        # A second derivative has to reach the weight through its copy.
        if torch.is_grad_enabled() and not layer.weight_is_ready:
            saved, weight = weight, layer.weight(ctx.original)
            weight.detach().copy_(saved)
        return *layer.gradients(input, weight, gradient, ctx.needs_input_grad), None


def without_checks(function: Any) -> Callable[..., Tensor]:
    """Plain tensors need none of what `Function.apply` adds to its base class's, for `torch.func`."""
    apply: Callable[..., Tensor] = super(torch.autograd.Function, function).apply
    return apply


_apply_plainly = without_checks(CkConvolution)


def prepared(tensors: Tensors, settings: tuple[Any, ...]) -> PreparedLayer:
    layer = _LAYERS.find(tensors, (settings, *map(type, settings)), tensors[1])
    return layer or PreparedLayer(tensors, False, *settings)


def convolution(tensors: Tensors, *settings: Any) -> Tensor:
    """Takes the arguments of `Staging`."""
    if torch.compiler.is_compiling():
        return differentiably(tensors, Staging(tensors, *settings))
    layer = prepared(tensors, settings)
    if not layer.is_plain and (is_transformed() or torch.jit.is_tracing()):  # type: ignore[attr-defined, no-untyped-call]
        return differentiably(tensors, layer)
    input, weight, bias = tensors
    if not layer.input_is_ready:
        input = layer.input(input)
    result: Tensor
    if torch.is_grad_enabled() and (weight.requires_grad or private.any_requires_grad(input, bias)):
        layer.start_training((input, weight, bias))
        result = (_apply_plainly if layer.is_plain else CkConvolution.apply)(input, weight, bias, layer)
    else:
        result = layer.forward((input, weight if layer.weight_is_ready else layer.weight(weight), bias))
    return result if layer.is_batched else result.squeeze(0)


def differentiably(tensors: Tensors, staging: Staging) -> Tensor:
    """In PyTorch's operators and ours, each with its own derivative."""
    (input, weight, bias), form = tensors, staging.form
    input, weight = staging.input(input), weight.to(staging.dtype)
    result = convolve(input, arranged(weight, form.channels_last), bias, *form)
    return result if staging.is_batched else result.squeeze(0)
