"""`experts`: a whole mixture-of-experts layer as one operator, with its gradients."""

from typing import Any

import torch
from torch import Tensor

from ckbuilder.backends import torch_private as private
from ckbuilder.errors import ArgumentError
from ckbuilder.limits import MAX_EXPERTS
from ckbuilder.problem.expert_steps import SCALE_BLOCK
from ckbuilder.problem.gates import parse_gate
from ckbuilder.torch import expert_passes as passes
from ckbuilder.torch.arguments import autocast_dtype, check_axes, check_dtype, product_dtype
from ckbuilder.torch.expert_passes import DIFFERENTIABLE, Kept, Layer
from ckbuilder.torch.registration import LIBRARY, define

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_GATES = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": "reglu"}
_GATES |= dict.fromkeys(("gelu_tanh", "gelu_pytorch_tanh", "gelu_new"), "geglu_tanh")

_TENSORS = (
    "Tensor x, Tensor gate_up, Tensor down, Tensor top_k_weights, Tensor? gate_up_bias, Tensor? down_bias, "
    "Tensor? gate_up_scale, Tensor? down_scale, Tensor top_k_index"
)
_LAYER, _LAYER_TENSORS = f"{_TENSORS}, str gate, str gate_layout", len(Layer._fields) - 2
_KEPT = ", ".join(f"Tensor {name}" for name in Kept._fields)


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    out, kept = passes.forward(Layer(*arguments[:-1]), keeps_ungated=arguments[-1])
    return out, *kept


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    layer, keeps_ungated = Layer(*arguments[:-1]), arguments[-1]
    x, slots = layer.x, layer.top_k_index.numel()
    ungated = x.new_empty((slots, layer.gate_up.shape[1]) if keeps_ungated else (0,))
    shapes = (slots,), layer.gate_up.shape[:1], layer.top_k_index.shape
    return x.new_empty(x.shape), ungated, *(x.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _run_backward(gradient: Tensor, needed: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    """An operator cannot return None, so a gradient that is not needed is empty."""
    kept, layer = Kept(*arguments[: len(Kept._fields)]), Layer(*arguments[len(Kept._fields) :])
    gradients = passes.backward(layer, kept, gradient, needed)
    return tuple(gradient.new_empty(0) if each is None else each for each in gradients)


def _fake_backward(gradient: Tensor, needed: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    def like(tensor: Tensor) -> Tensor:
        is_transposed = tensor.dim() == 3 and passes.is_stored_transposed(tensor)
        return tensor.new_empty(tensor.mT.shape).mT if is_transposed else tensor.new_empty(tensor.shape)

    tensors = zip(arguments[len(Kept._fields) :], needed, strict=False)
    return tuple(like(tensor) if is_needed else gradient.new_empty(0) for tensor, is_needed in tensors)


def _results(count: int) -> str:
    return f"({', '.join(['Tensor'] * count)})"


_forward = define(
    f"experts({_LAYER}, bool keeps_ungated) -> {_results(1 + len(Kept._fields))}", _run_forward, _fake_forward
)
_backward = define(
    f"experts_backward(Tensor gradient, bool[] needed, {_KEPT}, {_LAYER}) -> {_results(DIFFERENTIABLE)}",
    _run_backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:], *inputs[:_LAYER_TENSORS])
    *ctx.gating, ctx.has_ungated = inputs[_LAYER_TENSORS:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # Zeros for `ungated` would be as large as it is.


def _differentiate(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if not ctx.has_ungated:
        raise ArgumentError("experts: this call was traced without gradients, so it kept nothing for a backward pass")
    needed, unused = list(ctx.needs_input_grad[:DIFFERENTIABLE]), len(ctx.needs_input_grad) - DIFFERENTIABLE
    if gradient is None:
        return (None,) * len(ctx.needs_input_grad)
    gradients = _backward(gradient, needed, *ctx.saved_tensors, *ctx.gating)
    return *(each if is_needed else None for each, is_needed in zip(gradients, needed, strict=True)), *[None] * unused


def _refuse_second_derivatives(*_: Any) -> None:
    raise ArgumentError("experts: it has first derivatives only. Write the layer with grouped_mm for higher ones")


torch.library.register_autograd(_forward, _differentiate, setup_context=_save, lib=LIBRARY)
torch.library.register_autograd(_backward, _refuse_second_derivatives, lib=LIBRARY)


def _check_shape(tensor: Any, name: str, shape: tuple[int, ...], meaning: str, device: torch.device) -> None:
    check_axes(tensor, name, (len(shape),))
    if tuple(tensor.shape) != shape:
        raise ArgumentError(f"{name}: expected shape {meaning} = {shape}; got {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ArgumentError(f"{name}: expected a tensor on {device}, as x is; got one on {tensor.device}")


def scale_shape(weight: Tensor) -> tuple[int, int, int]:
    experts, rows, columns = weight.shape
    return experts, (rows + SCALE_BLOCK - 1) // SCALE_BLOCK, (columns + SCALE_BLOCK - 1) // SCALE_BLOCK


def _projection(
    x: Tensor, name: str, weight: Tensor, bias: Tensor | None, scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Checks one projection's tensors. Returns its weight and its scale, as they are multiplied."""
    if bias is not None:
        _check_shape(bias, f"{name}_bias", tuple(weight.shape[:2]), f"{name}.shape[:2]", x.device)
        check_dtype(bias.dtype, f"{name}_bias")
    if (weight.dtype in FP8_DTYPES) != (scale is not None):
        raise ArgumentError(f"{name}_scale: expected it with fp8 weights, and only then; {name} is {weight.dtype}")
    if scale is None:
        return weight.to(product_dtype(x, weight, "x", name)), None
    _check_shape(scale, f"{name}_scale", scale_shape(weight), f"that of {name} in blocks of {SCALE_BLOCK}", x.device)
    if not scale.is_floating_point():
        raise ArgumentError(f"{name}_scale: expected float32; got {scale.dtype}")
    return weight.detach(), scale.detach().float()


def run_layer(layer: Layer) -> Tensor:
    """`experts`, for a gate in either layout."""
    x, index, weights = layer.x, layer.top_k_index, layer.top_k_weights
    for tensor, name, axes in ((x, "x", 2), (layer.gate_up, "gate_up", 3), (index, "top_k_index", 2)):
        check_axes(tensor, name, (axes,))
    (tokens, width), experts, half = x.shape, layer.gate_up.shape[0], layer.gate_up.shape[1] // 2
    _check_shape(layer.gate_up, "gate_up", (experts, 2 * half, width), "(E, 2n, d)", x.device)
    _check_shape(layer.down, "down", (experts, width, half), "(E, d, n)", x.device)
    _check_shape(index, "top_k_index", (tokens, index.shape[1]), "(T, K)", x.device)
    _check_shape(weights, "top_k_weights", tuple(index.shape), "(T, K)", x.device)
    if not (0 < experts <= MAX_EXPERTS and half > 0 and width > 0 and index.shape[1] > 0):
        raise ArgumentError(
            f"gate_up: expected 1 to {MAX_EXPERTS} experts, and no empty axis but the tokens; "
            f"got shape {tuple(layer.gate_up.shape)} and a top K of {index.shape[1]}"
        )
    if index.dtype not in (torch.int64, torch.int32):
        raise ArgumentError(f"top_k_index: expected int64 or int32; got {index.dtype}")
    check_dtype(x.dtype, "x")
    check_dtype(weights.dtype, "top_k_weights")
    if private.is_transformed():
        raise ArgumentError("experts: torch.func and forward-mode differentiation cannot pass through it")

    gate_up, gate_up_scale = _projection(x, "gate_up", layer.gate_up, layer.gate_up_bias, layer.gate_up_scale)
    down, down_scale = _projection(x, "down", layer.down, layer.down_bias, layer.down_scale)
    tensors = x.to(autocast_dtype(x) or x.dtype), gate_up, down, weights, layer.gate_up_bias, layer.down_bias
    keeps_ungated = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    out: Tensor = _forward(*tensors, gate_up_scale, down_scale, index, layer.gate, layer.gate_layout, keeps_ungated)[0]
    return out


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
) -> Tensor:
    """A gated mixture-of-experts layer: each token's weighted sum of down(activation(gate) * up) over its experts.

    `x` and the result are (T, d). `gate_up` is (E, 2n, d), with the gate's half first, and `down` is (E, d, n).
    `top_k_index` and `top_k_weights` are (T, K), and an index that names no expert adds nothing. fp8 weights come with
    a scale for each block of 128 x 128. `activation` is silu, gelu, gelu_tanh or relu, or any `gate` of a grouped GEMM.
    """
    if not isinstance(activation, str):
        raise ArgumentError(f"activation: expected a name such as 'silu'; got {type(activation).__name__}")
    gate = _GATES.get(activation, activation)
    if activation not in _GATES and not torch.compiler.is_compiling():
        try:
            parse_gate(gate)
        except ArgumentError as error:
            raise ArgumentError(f"activation: expected silu, gelu, gelu_tanh, relu or a gate; {error}") from None
    extras = gate_up_bias, down_bias, gate_up_scale, down_scale
    return run_layer(Layer(x, gate_up, down, top_k_weights, *extras, top_k_index, gate, "halves"))
