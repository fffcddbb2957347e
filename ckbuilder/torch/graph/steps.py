"""The operations in Dynamo's graphs that an epilogue can take."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from ckbuilder.torch.arguments import DTYPES
from ckbuilder.torch.graph.nodes import are_constants, arguments_of, example, name_of

# For each function or method: from its arguments after the first, to an expression around `{}`.
ACTIVATIONS: dict[Any, Any] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), lambda inplace=False: "relu({})"),
    **dict.fromkeys((torch.sigmoid, "sigmoid"), lambda: "sigmoid({})"),
    **dict.fromkeys((torch.tanh, "tanh"), lambda: "tanh({})"),
    F.relu6: lambda inplace=False: "relu6({})",
    F.silu: lambda inplace=False: "silu({})",
    F.hardswish: lambda inplace=False: "hardswish({})",
    F.hardsigmoid: lambda inplace=False: "(relu6({} + 3) / 6)",
    F.gelu: lambda approximate="none": "gelu_tanh({})" if approximate == "tanh" else "gelu({})",
    F.elu: lambda alpha=1.0, inplace=False: f"elu({{}}, {alpha})",
    F.leaky_relu: lambda negative_slope=0.01, inplace=False: f"leaky_relu({{}}, {negative_slope})",
    F.hardtanh: lambda min_val=-1.0, max_val=1.0, inplace=False: f"clamp({{}}, {min_val}, {max_val})",
}
_ARITHMETIC: dict[Any, str] = {
    **dict.fromkeys((operator.add, operator.iadd, torch.add, "add", "add_"), "+"),
    **dict.fromkeys((operator.mul, operator.imul, torch.mul, "mul", "mul_"), "*"),
    **dict.fromkeys((operator.truediv, operator.itruediv), "/"),
}
_COMMUTATIVE = (operator.add, torch.add, "add", operator.mul, torch.mul, "mul")  # `other += value` changes `other`.
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_NORM_ARRAYS = ("running_mean", "running_var", "weight", "bias")
CASTS = ("to", "type_as", "float", "half", "bfloat16")


class Step(NamedTuple):
    name: str
    """As a report shows it. A step that does nothing has none."""
    text: str
    """An expression around `{}`, with a name for each of its arrays."""
    arrays: Sequence[fx.Node] = ()


def does_nothing(node: fx.Node) -> bool:
    if node.target not in _DROPOUTS:
        return False
    given = arguments_of(node.target, node)
    return given["training"] is False or (are_constants([given["p"]]) and given["p"] == 0)


def match(node: fx.Node, value: fx.Node, channels_first: bool, follows_norm: bool) -> Step | None:
    """What `node` does to `value`, whose channels are its second axis or else its last.

    A step that broadcasts needs a result of its own. So does one that changes the type, unless it follows a norm.
    """
    after, before = example(node), example(value)
    if after is None or after.device != before.device or after.dim() != before.dim() or after.shape != before.shape:
        return None
    if after.dtype not in (DTYPES if follows_norm else [before.dtype]):
        return None
    if node.target in ACTIVATIONS:
        return _activation(node)
    if node.target is F.batch_norm:
        return _batch_norm(arguments_of(F.batch_norm, node), value) if channels_first and not follows_norm else None
    if does_nothing(node) or (name_of(node) in CASTS and node.args[0] is value and "memory_format" not in node.kwargs):
        return Step("", "{}")
    if node.target in _ARITHMETIC and not node.kwargs and len(node.args) == 2:
        first, second = node.args
        if first is not second and (first is value or node.target in _COMMUTATIVE):
            return _arithmetic(
                _ARITHMETIC[node.target], example(value), second if first is value else first, channels_first
            )
    return None


def changes_format(node: fx.Node, value: fx.Node) -> bool:
    """Whether only one of the two is channels-last, as when the other term of a sum decides the format."""
    return bool(example(node).movedim(1, -1).is_contiguous() != example(value).movedim(1, -1).is_contiguous())


def is_array(value: Any, result: Tensor) -> bool:
    array = example(value)
    return array is not None and array.dtype in DTYPES and array.device == result.device


def _activation(node: fx.Node) -> Step | None:
    constants, options = node.args[1:], node.kwargs
    if not node.args or not are_constants([*constants, *options.values()]):
        return None
    name = node.target if isinstance(node.target, str) else node.target.__name__
    return Step(name.rstrip("_"), ACTIVATIONS[node.target](*constants, **options))


def _batch_norm(given: dict[str, Any], value: fx.Node) -> Step | None:
    names, eps = [name for name in _NORM_ARRAYS if name.startswith("running") or given[name] is not None], given["eps"]
    if given["input"] is not value or given["training"] is not False or not are_constants([eps]):
        return None
    if not all(is_array(given[name], example(value)) for name in names):
        return None
    text = f"({{}} - mean) * (rsqrt(variance + {eps}){' * gamma' * ('weight' in names)}){' + beta' * ('bias' in names)}"
    return Step("batch norm", text, [given[name] for name in names])


def _arithmetic(sign: str, result: Tensor, other: Any, channels_first: bool) -> Step | None:
    name = "shift" if sign == "+" else "scale"
    if type(other) in (int, float) and are_constants([other]) and (other != 0 or sign == "+"):
        return Step("", "{}") if other == (sign != "+") else Step(name, f"(({{}}) {sign} {float(other)})")
    if not is_array(other, result) or sign == "/":
        return None
    shape = tuple(example(other).shape)
    column = (result.shape[1], *[1] * (result.dim() - 2)) if channels_first else (result.shape[-1],)
    # Comparing the sizes of axes that do not correspond would tie the graph to them.
    is_column = (len(shape) == len(column) and shape == column) or (channels_first and shape == (1, *column))
    is_by_image = channels_first and len(shape) == result.dim() and shape[1:] == column
    if is_column or (is_by_image and not example(other).requires_grad):
        return Step(name, "({}) * scale" if sign == "*" else "{} + shift", [other])
    if sign == "+" and channels_first and len(shape) == result.dim() and shape == result.shape:
        return Step("residual", "{} + residual", [other])
    return None
