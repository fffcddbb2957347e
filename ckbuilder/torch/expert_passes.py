"""The forward and the backward pass of an expert layer, as calls of the builder's instances. Autograd sees neither."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckbuilder.errors import UnsupportedProblem
from ckbuilder.problem import Implementation
from ckbuilder.torch import calls

_FAST_SUMS = Implementation(fast_sums=True)
_without_fast_sums: set[tuple[Any, ...]] = set()
"""The kinds of fp8 product for which the device has no such kernel. Finding that out takes a whole selection."""


class Layer(NamedTuple):
    """The operator's arguments, in order."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    top_k_weights: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate_up_scale: Tensor | None
    down_scale: Tensor | None
    top_k_index: Tensor
    gate: str
    gate_layout: str


DIFFERENTIABLE = 6
"""So many of them, from the first, can have gradients."""


class Kept(NamedTuple):
    """All that the backward pass needs of the forward one. Only `ungated` is large."""

    ungated: Tensor
    rows: Tensor
    offsets: Tensor
    positions: Tensor


def _step(step: str, *operands: Tensor, **fields: Any) -> Any:
    dtype = torch.float32 if step == "sort" else operands[0].dtype
    instance = calls.build(operands[0].device, False, op="expert_step", step=step, dtype=dtype, **fields)
    return calls.run(instance, *operands)


def _multiply(layout: str, a: Tensor, b: Tensor, named: dict[str, Tensor], **fields: Any) -> Any:
    fields |= {"op": "grouped_gemm", "layout": layout, "dtype": a.dtype}
    return calls.run(calls.build(a.device, calls.permits_tf32(a)[1], **fields), a, b, **named)


def _project(
    layout: str,
    a: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    named: dict[str, Tensor],
    **fields: Any,
) -> Any:
    """Multiplies each expert's rows of `a` by its weight. The result has the type of `a`."""
    if "rows" in named:
        fields["gather"] = "a"
    if bias is not None:
        named, fields["epilogue"] = named | {"bias": bias[:, None]}, "acc + bias"
    if scale is None:
        return _multiply(layout, a, weight, named, **fields)

    fields |= {"block_scales": True, "out_dtype": a.dtype}
    a, a_scale = _step("quantize", a)
    named = named | {"a_scale": a_scale, "b_scale": scale}
    kind = layout, a.device, weight.shape, weight.stride(), weight.data_ptr() % 16, *fields.items()
    if a.numel() and kind not in _without_fast_sums:
        try:  # Each block of K is added in fp32 all the same, as these checkpoints' own kernels do it.
            return _multiply(layout, a, weight, named, implementation=_FAST_SUMS, **fields)
        except UnsupportedProblem:
            _without_fast_sums.add(kind)
    return _multiply(layout, a, weight, named, **fields)


def forward(layer: Layer, keeps_ungated: bool) -> tuple[Tensor, Kept]:
    rows, offsets, positions = _step("sort", layer.top_k_index, experts=len(layer.gate_up))
    gating = {"gate": layer.gate, "gate_layout": layer.gate_layout, "keep_ungated": keeps_ungated}
    gathered = {"offsets": offsets, "rows": rows}
    up = _project("RCR", layer.x, layer.gate_up, layer.gate_up_scale, layer.gate_up_bias, gathered, **gating)
    hidden, ungated = up if keeps_ungated else (up, layer.x.new_empty(0))
    y = _project("RCR", hidden, layer.down, layer.down_scale, layer.down_bias, {"offsets": offsets})
    return _step("sum", y, positions, layer.top_k_weights), Kept(ungated, rows, offsets, positions)


def is_stored_transposed(weight: Tensor) -> bool:
    """Whether it is (E, K, N) in memory, as its gradient then should be."""
    return weight.stride(1) == 1 and weight.stride(2) != 1


def _weight_gradient(weight: Tensor, outputs: Tensor, inputs: Tensor, gathers_inputs: bool, kept: Kept) -> Tensor:
    """For each expert, the sum over its rows of outputs^T inputs. One of the two has a row for each token."""
    is_transposed, named = is_stored_transposed(weight), {"offsets": kept.offsets, "rows": kept.rows}
    a, b = (inputs, outputs) if is_transposed else (outputs, inputs)
    gradient: Tensor = _multiply("CRR", a, b, named, gather="a" if gathers_inputs == is_transposed else "b")
    return gradient.mT if is_transposed else gradient


def _in_row_order(top_k_weights: Tensor, kept: Kept, dtype: torch.dtype) -> Tensor:
    """The routing weights as a column, in the order of the experts. Dropped slots go to a spare row."""
    count, positions = len(kept.rows), kept.positions.flatten().long()
    ordered = top_k_weights.new_zeros(count + 1, dtype=dtype)
    return ordered.scatter_(0, positions % (count + 1), top_k_weights.flatten().to(dtype))[:count, None]


def _from_down_bias(layer: Layer, gradient: Tensor, kept: Kept) -> Tensor:
    """What the down projection's bias adds to the routing weights' gradient."""
    assert layer.down_bias is not None
    one_group = {"offsets": kept.offsets.new_full((1,), len(gradient))}
    for_each_expert = _multiply("RCR", gradient, layer.down_bias.to(gradient.dtype)[None], one_group, out_dtype="fp32")
    experts = layer.top_k_index.long().clamp(0, len(layer.down_bias) - 1)
    return torch.where(kept.positions >= 0, for_each_expert.gather(1, experts), 0)


def backward(layer: Layer, kept: Kept, gradient: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    """The gradients of the layer's first tensors, where they are `needed`."""
    needs_x, needs_gate_up, needs_down, needs_weights, needs_gate_up_bias, needs_down_bias = needed
    grouped = {"offsets": kept.offsets}
    gathered, gradient = grouped | {"rows": kept.rows}, gradient.contiguous()
    of_hidden = _project("RRR", gradient, layer.down, layer.down_scale, None, gathered)
    gating = {"gate": layer.gate, "gate_layout": layer.gate_layout}
    of_ungated, weighted, of_weights = _step(
        "gate_gradient", kept.ungated, of_hidden, kept.positions, layer.top_k_weights, **gating
    )
    del of_hidden

    of_x = of_gate_up = of_gate_up_bias = of_down_bias = None
    of_down = _weight_gradient(layer.down, gradient, weighted, False, kept) if needs_down else None
    del weighted
    if needs_x:
        of_rows = _project("RRR", of_ungated, layer.gate_up, layer.gate_up_scale, None, grouped)
        of_x = _step("sum", of_rows, kept.positions, of_weights.new_ones(()).expand(of_weights.shape))
        del of_rows
    if needs_gate_up:
        of_gate_up = _weight_gradient(layer.gate_up, of_ungated, layer.x, True, kept)
    if needs_gate_up_bias and layer.gate_up_bias is not None:
        ones = of_ungated.new_ones(len(of_ungated), 1)
        of_gate_up_bias = _multiply("CRR", ones, of_ungated, grouped, out_dtype=layer.gate_up_bias.dtype)[:, 0]
    if needs_down_bias and layer.down_bias is not None:
        column = _in_row_order(layer.top_k_weights, kept, gradient.dtype)
        of_down_bias = _multiply("CRR", column, gradient, gathered, gather="b", out_dtype=layer.down_bias.dtype)[:, 0]
    if needs_weights and layer.down_bias is not None:
        of_weights += _from_down_bias(layer, gradient, kept)
    of_weights = of_weights.to(layer.top_k_weights.dtype) if needs_weights else None
    return [of_x, of_gate_up, of_down, of_weights, of_gate_up_bias, of_down_bias]
