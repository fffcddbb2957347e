"""The causal convolution's operators in `torch.ops.ckbuilder`. Unlike the others, each writes several tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckbuilder.errors import ArgumentError
from ckbuilder.torch.calls import build, run
from ckbuilder.torch.operators import arranged, empty_image
from ckbuilder.torch.registration import LIBRARY, define

_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? initial_states"


def _launch(operands: Sequence[Tensor], out: Tensor, silu: bool, **optional: Tensor | None) -> None:
    """All sizes stay open. The tensors' strides tell the kernels which memory order they have."""
    x, named = operands[0], {name: tensor for name, tensor in optional.items() if tensor is not None}
    fields = {"direction": "backward" if len(operands) == 3 else "forward", "activation": "silu" if silu else None}
    instance = build(x.device, False, op="causal_conv", layout="NCW", dtype=x.dtype, arrays=tuple(named), **fields)
    run(instance, *operands, out=out, **named)


def _is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.stride(2) != 1


def _empty(x: Tensor, positions: int, dtype: torch.dtype | None = None) -> Tensor:
    """A dense tensor in the memory order of `x`."""
    return empty_image(x, (*x.shape[:2], positions), dtype or x.dtype, _is_channels_last(x))


def _empty_results(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    """The output, and the final state if the last argument asks for it."""
    return [_empty(x, x.shape[2]), _empty(x, weight.shape[1] - 1)] if rest[-1] else [_empty(x, x.shape[2])]


def _forward(
    x: Tensor, weight: Tensor, bias: Any, seq_idx: Any, initial: Any, silu: bool, keeps_state: bool
) -> list[Tensor]:
    results = _empty_results(x, weight, keeps_state)
    final = results[1] if keeps_state else None
    _launch((x, weight), results[0], silu, bias=bias, seq_idx=seq_idx, initial_states=initial, final_states=final)
    return results


def _empty_gradients(x: Tensor, weight: Tensor, bias: Any, seq_idx: Any, initial: Any, *rest: Any) -> list[Tensor]:
    """dx, and of the weight's, the bias's and the initial state's those that the last argument asks for."""
    gradients = [_empty(x, x.shape[2])]
    gradients += [
        each.new_empty(each.shape) for each, is_needed in zip((weight, bias), rest[-1], strict=False) if is_needed
    ]
    return [*gradients, _empty(x, initial.shape[2], initial.dtype)] if rest[-1][2] else gradients


def _backward(
    x: Tensor, weight: Tensor, bias: Any, seq_idx: Any, initial: Any, dy: Tensor, dfinal: Any, silu: bool, needed: Any
) -> list[Tensor]:
    gradients = _empty_gradients(x, weight, bias, seq_idx, initial, needed)
    names = (name for name, is_needed in zip(("dweight", "dbias", "dinitial_states"), needed, strict=True) if is_needed)
    given = {"bias": bias, "seq_idx": seq_idx, "initial_states": initial, "dfinal_states": dfinal}
    _launch((x, weight, dy), gradients[0], silu, **given, **dict(zip(names, gradients[1:], strict=True)))
    return gradients


def _update(x: Tensor, state: Tensor, weight: Tensor, bias: Any, cache_seqlens: Any, slots: Any, silu: bool) -> Tensor:
    out = _empty(x, x.shape[2])
    _launch((x, weight), out, silu, bias=bias, conv_state=state, cache_seqlens=cache_seqlens, slots=slots)
    return out


causal_conv = define(f"causal_conv({_INPUTS}, bool silu, bool keeps_state) -> Tensor[]", _forward, _empty_results)
causal_conv_backward = define(
    f"causal_conv_backward({_INPUTS}, Tensor dy, Tensor? dfinal_states, bool silu, bool[] needed) -> Tensor[]",
    _backward,
    _empty_gradients,
)
causal_conv_update = define(
    "causal_conv_update(Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias, Tensor? cache_seqlens, "
    "Tensor? slots, bool silu) -> Tensor",
    _update,
    lambda x, *_: _empty(x, x.shape[2]),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.silu = inputs[5]
    ctx.set_materialize_grads(False)  # A final state that nothing used then costs the backward kernel nothing.


def _gradients(ctx: Any, incoming: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    saved, (dy, dfinal) = ctx.saved_tensors, (*incoming, None)[:2]
    channels_last = _is_channels_last(saved[0])
    if dy is None:
        dy = torch.zeros_like(saved[0])
    elif dy.stride(1 if channels_last else 2) != 1:
        dy = arranged(dy, channels_last)
    needed = [ctx.needs_input_grad[position] for position in (1, 2, 4)]
    dx, *others = causal_conv_backward(*saved, dy, dfinal, ctx.silu, needed)
    dweight, dbias, dinitial = (others.pop(0) if is_needed else None for is_needed in needed)
    return dx, dweight, dbias, None, dinitial, None, None


def _refuse_second_derivative(*_: Any) -> None:
    raise ArgumentError("causal_conv1d_fn has no second derivative; conv1d with groups has")


torch.library.register_autograd(causal_conv, _gradients, setup_context=_save, lib=LIBRARY)
torch.library.register_autograd(causal_conv_backward, _refuse_second_derivative, lib=LIBRARY)
