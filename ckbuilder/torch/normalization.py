"""The operators for norms. Their images have the channels as the second axis, with any strides."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckbuilder.problem.expression import parse_expression
from ckbuilder.torch.calls import LAYOUTS, Request, Tensors, build, named_arrays, with_rank
from ckbuilder.torch.operators import empty_image
from ckbuilder.torch.registration import Operator


class NormForm(NamedTuple):
    """A norm's constants, in the order of its operators' arguments."""

    kind: str
    groups: int
    eps: float
    statistics: str
    """Unless they are `computed`, they come before the epilogue's arrays."""
    dtype: torch.dtype
    """The result's."""
    epilogue: str


def _instance(x: Tensor, form: NormForm, **fields: Any) -> Any:
    fields |= {"kind": form.kind, "groups": form.groups, "channels": x.shape[1], "eps": form.eps}
    fields |= {"dtype": x.dtype, "out_dtype": form.dtype, "statistics": form.statistics}
    return build(x.device, False, op="normalization", layout=LAYOUTS[x.dim() - 2], epilogue=form.epilogue, **fields)


def _empty_normalized(tensors: Tensors, room: Sequence[int], *constants: Any) -> tuple[Tensor, ...]:
    """`room` is an axis, and how much a concatenation will add before and after the result along it."""
    x, form = tensors[0], NormForm(*constants)
    if room:
        axis, before, after = room
        shape = [size + (before + after) * (i == axis) for i, size in enumerate(x.shape)]
        y = empty_image(x, shape, form.dtype, channels_last=True).narrow(axis, before, x.shape[axis])
    else:
        y = torch.empty_like(x, dtype=form.dtype)
    if form.statistics != "computed":
        return (y,)
    batch, channels, *image = x.shape
    shapes = {"batch": (channels,), "group": (batch, form.groups), "instance": (batch, channels)}
    return y, *(x.new_empty(shapes.get(form.kind, (batch, *image)), dtype=torch.float32) for _ in range(2))


def _normalize(tensors: Tensors, room: Sequence[int], *constants: Any) -> Request:
    x, form = tensors[0], NormForm(*constants)
    count = 1 if form.statistics == "computed" else 3
    return _instance(x, form), tuple(tensors[:count]), named_arrays(form.epilogue, tensors[count:], x.dim())


def _empty_gradients(tensors: Tensors, wanted: Sequence[bool], *constants: Any) -> tuple[Tensor, ...]:
    _, x, _, _, *arrays = tensors
    chosen = (with_rank(each, x.dim()) for each, is_wanted in zip(arrays, wanted, strict=False) if is_wanted)
    return tuple(torch.empty_like(each) for each in (x, *chosen))


def _normalize_backward(tensors: Tensors, wanted: Sequence[bool], *constants: Any) -> Request:
    x, form = tensors[1], NormForm(*constants)
    names = parse_expression(form.epilogue, "acc").names
    gradients = tuple(name for name, is_wanted in zip(names, wanted, strict=False) if is_wanted)
    instance = _instance(x, form, direction="backward", gradients=gradients)
    return instance, tuple(tensors[:4]), named_arrays(form.epilogue, tensors[4:], x.dim())


_FORM = "str kind, int groups, float eps, str statistics, ScalarType dtype, str epilogue"

normalize: Any = Operator(
    f"normalize(Tensor x, Tensor[] arrays, int[] room, {_FORM}) -> Tensor[]", 2, _empty_normalized, _normalize
)
"""Gives y, and the mean and the variance if they are computed."""

normalize_backward: Any = Operator(
    f"normalize_backward(Tensor dy, Tensor[] arrays, bool[] wanted, {_FORM}) -> Tensor[]",
    2,
    _empty_gradients,
    _normalize_backward,
)
"""`arrays` are x, the mean, the variance and the epilogue's. It gives dx, and the `wanted` gradients of the last."""
