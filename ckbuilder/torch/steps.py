"""The traced operations that an epilogue can take, each as a `Step` and the values that are its arrays."""

import inspect
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from ckbuilder.torch.calls import Sizes
from ckbuilder.torch.fused import Step

# For each traced function or method: from its arguments after the first, to an expression around `{}`.
ACTIVATIONS: dict[Any, Any] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), lambda inplace=False: "relu({})"),
    torch.sigmoid: lambda: "sigmoid({})",
    "sigmoid": lambda: "sigmoid({})",
    torch.tanh: lambda: "tanh({})",
    "tanh": lambda: "tanh({})",
    F.relu6: lambda inplace=False: "relu6({})",
    F.silu: lambda inplace=False: "silu({})",
    F.hardswish: lambda inplace=False: "hardswish({})",
    F.hardsigmoid: lambda inplace=False: "(relu6({} + 3) / 6)",
    F.gelu: lambda approximate="none": "gelu_tanh({})" if approximate == "tanh" else "gelu({})",
    F.elu: lambda alpha=1.0, inplace=False: f"elu({{}}, {alpha})",
    F.leaky_relu: lambda negative_slope=0.01, inplace=False: f"leaky_relu({{}}, {negative_slope})",
    F.hardtanh: lambda min_val=-1.0, max_val=1.0, inplace=False: f"clamp({{}}, {min_val}, {max_val})",
}
RESHAPES = ("reshape", "view")
_ADDITIONS = (operator.add, operator.iadd, torch.add)
_PRODUCTS = (operator.mul, torch.mul, "mul")
_NORM_ARRAYS = ("running_mean", "running_var", "weight", "bias")


class Match(NamedTuple):
    name: str
    step: Step
    arrays: list[Any]


def match(node: fx.Node, value: fx.Node, channels_first: bool) -> Match | None:
    """What `node` does to `value`, whose channels are its second axis or else its last."""
    if node.op == "call_module":
        return None
    if node.target in ACTIVATIONS:
        return _activation(node)
    if node.target is F.batch_norm:
        return _batch_norm(node, value) if channels_first else None
    if node.kwargs or len(node.args) != 2 or node.args[0] is node.args[1]:
        return None
    function, is_first = _function(node), node.args[0] is value
    other = node.args[is_first]
    traced = function if is_first else lambda y, array: function(array, y)
    # `other += value` must change `other`.
    if node.target in _ADDITIONS and channels_first and (is_first or function is not operator.iadd):
        return Match("residual", Step("{} + residual", traced, 1, _is_residual), [other])
    if node.target in _PRODUCTS and _is_stored(other):
        fits = _is_first_scale if channels_first else _is_last_scale
        return Match("scale", Step("({}) * scale", traced, 1, fits), [other])
    return None


def _function(node: fx.Node) -> Any:
    return getattr(Tensor, node.target, None) if isinstance(node.target, str) else node.target


def _are_constants(values: Sequence[Any]) -> bool:
    return all(isinstance(value, str) or (isinstance(value, int | float) and math.isfinite(value)) for value in values)


def _activation(node: fx.Node) -> Match | None:
    function, constants, options = _function(node), node.args[1:], dict(node.kwargs)
    if not node.args or not _are_constants([*constants, *options.values()]):
        return None
    step = Step(ACTIVATIONS[node.target](*constants, **options), lambda y: function(y, *constants, **options))
    return Match(function.__name__.rstrip("_"), step, [])


def _batch_norm(node: fx.Node, value: fx.Node) -> Match | None:
    bound = inspect.signature(F.batch_norm).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if given["input"] is not value or given["training"] is not False or not _are_constants([given["eps"]]):
        return None
    names = [name for name in _NORM_ARRAYS if name.startswith("running") or given[name] is not None]
    eps = given["eps"]

    def traced(y: Tensor, *arrays: Any) -> Tensor:
        return F.batch_norm(y, **dict(zip(names, arrays, strict=True)), eps=eps)

    text = f"({{}} - mean) * (rsqrt(variance + {eps}){' * gamma' * ('weight' in names)}){' + beta' * ('bias' in names)}"
    return Match("batch norm", Step(text, traced, len(names)), [given[name] for name in names])


def _is_stored(value: Any) -> bool:
    """Whether it is a parameter or a buffer, perhaps reshaped."""
    if isinstance(value, fx.Node) and value.op == "call_method" and value.target in RESHAPES:
        value = value.args[0]
    return isinstance(value, fx.Node) and value.op == "get_attr"


def _is_residual(array: Tensor, shape: Sizes, dtype: torch.dtype) -> bool:
    return array.dtype == dtype and array.shape == shape


def _is_first_scale(array: Tensor, shape: Sizes, dtype: torch.dtype) -> bool:
    column = shape[1], *[1] * (len(shape) - 2)
    return array.dtype == dtype and tuple(array.shape) in (column, (1, *column))


def _is_last_scale(array: Tensor, shape: Sizes, dtype: torch.dtype) -> bool:
    return array.dtype == dtype and array.shape == (shape[1],)
