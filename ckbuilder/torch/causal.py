"""The two functions of the causal-conv1d package, with its arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckbuilder.backends import torch_private as private
from ckbuilder.errors import ArgumentError
from ckbuilder.problem.causal import unfit_filter
from ckbuilder.torch.arguments import check_axes, check_dtype
from ckbuilder.torch.causal_operators import causal_conv, causal_conv_update

ACTIVATIONS = (None, "silu", "swish")


class ActivationError(ArgumentError, NotImplementedError):
    """Programs that were written for the package catch its kind of error."""


def _check(tensor: Any, name: str, shape: Sequence[int]) -> None:
    check_axes(tensor, name, (len(shape),))
    if tuple(tensor.shape) != tuple(shape):
        raise ArgumentError(f"{name}: expected shape {tuple(shape)}, from x and weight; got {tuple(tensor.shape)}")


def _check_values(tensor: Tensor | None, name: str, shape: Sequence[int]) -> None:
    if tensor is not None:
        _check(tensor, name, shape)
        check_dtype(tensor.dtype, name)


def _indices(tensor: Tensor | None, name: str, shape: Sequence[int]) -> Tensor | None:
    """The kernels read int32. A wider index saturates, so that one which is out of range stays so."""
    if tensor is None:
        return None
    _check(tensor, name, shape)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"{name}: expected int32 or int64; got {tensor.dtype}")
    return tensor if tensor.dtype is torch.int32 else tensor.clamp(-(2**31), 2**31 - 1).int()


def _check_filter(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
    if activation not in ACTIVATIONS:
        raise ActivationError(f"activation: expected None, 'silu' or 'swish'; got {activation!r:.80}")
    if not torch.compiler.is_dynamo_compiling() and private.is_jit_tracing():
        raise ArgumentError("torch.jit.trace cannot record ckbuilder's functions: use torch.export")
    check_dtype(x.dtype, "x")
    check_axes(weight, "weight", (2,))
    _check_values(weight, "weight", (x.shape[1], weight.shape[1]))
    _check_values(bias, "bias", (x.shape[1],))
    if reason := unfit_filter(weight.shape[1], None):
        raise ArgumentError(f"weight: {reason}")


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Filter each channel of `x` (batch, channels, length) with its row of `weight` (channels, taps), causally.

    `seq_idx` (batch, length) numbers packed sequences, which then do not see each other; a negative number marks
    padding, whose result is zero. A state is the (batch, channels, taps - 1) inputs before a sequence, or at its end.
    The result has the type and the memory order of `x`. With `return_final_states` it comes as (result, final state),
    and that state is written to `final_states_out` if there is one.
    """
    check_axes(x, "x", (3,))
    _check_filter(x, weight, bias, activation)
    batch, channels, length = x.shape
    state_shape = batch, channels, weight.shape[1] - 1
    _check_values(initial_states, "initial_states", state_shape)
    _check_values(final_states_out if return_final_states else None, "final_states_out", state_shape)
    if seq_idx is not None and (initial_states is not None or return_final_states):
        raise ArgumentError("seq_idx: packed sequences have no initial_states, and return no final states")
    seq_idx = _indices(seq_idx, "seq_idx", (batch, length))
    results = causal_conv(x, weight, bias, seq_idx, initial_states, activation is not None, bool(return_final_states))
    if not return_final_states:
        return results[0]
    return results[0], results[1] if final_states_out is None else final_states_out.copy_(results[1])


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Filter the next positions of each sequence, and append them to `conv_state` in place. It has no gradient.

    `x` is (batch, channels) or (batch, channels, length). `conv_state` is (batch, channels, at least taps - 1), with
    the latest position last. With `cache_seqlens` (batch,) it is a ring buffer, in which `x` starts at that count
    modulo its size. With `conv_state_indices` (batch,) it has any number of rows, and each sequence takes the one at
    its index. An index that names no row gives zeros, and changes nothing.
    """
    check_axes(x, "x", (2, 3))
    _check_filter(x, weight, bias, activation)
    check_axes(conv_state, "conv_state", (3,))
    batch, channels = x.shape[:2]
    rows = batch if conv_state_indices is None else conv_state.shape[0]
    _check_values(conv_state, "conv_state", (rows, channels, conv_state.shape[2]))
    if reason := unfit_filter(weight.shape[1], conv_state.shape[2]):
        raise ArgumentError(reason)
    cache_seqlens = _indices(cache_seqlens, "cache_seqlens", (batch,))
    slots = _indices(conv_state_indices, "conv_state_indices", (batch,))
    with torch.no_grad():
        steps = x if x.dim() == 3 else x.unsqueeze(2)
        out: Tensor = causal_conv_update(steps, conv_state, weight, bias, cache_seqlens, slots, activation is not None)
        return out if x.dim() == 3 else out.squeeze(2)
