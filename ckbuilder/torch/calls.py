"""From an operator's arguments to an instance and the arguments of its `run`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ckbuilder.builder import ConvolutionBuilder
from ckbuilder.errors import UnsupportedProblem
from ckbuilder.instance import Instance
from ckbuilder.problem import parse_problem
from ckbuilder.problem.expression import parse_expression

Sizes: TypeAlias = Sequence[int]
Call: TypeAlias = tuple[Instance, tuple[Tensor, ...], dict[str, Tensor]]
"""An instance, its operands, and its keywords apart from `out`."""

_LAYOUTS = {1: "NCW", 2: "NCHW", 3: "NCDHW"}
_NARROWEST_TF32 = 8  # Asking for TF32 rules out the direct kernels, which are better for narrower groups.
_MOST_INSTANCES = 4096


def _build(device: torch.device, tf32: bool, **fields: Any) -> Instance:
    if device.type != "cuda":
        return ConvolutionBuilder(parse_problem(fields), "host").build()
    with torch.cuda.device(device):
        if tf32:
            try:
                return ConvolutionBuilder(parse_problem(fields | {"implementation": {"tf32": True}})).build()
            except UnsupportedProblem:  # PyTorch's setting permits TF32, and this GPU has none.
                pass
        return ConvolutionBuilder(parse_problem(fields)).build()


def _window(filter_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> dict[str, Any]:
    """`padding` is before and after, axis by axis. Batch and image stay open, so a new size needs no new kernel."""
    return {
        "layout": _LAYOUTS[len(stride)],
        "filter_size": tuple(filter_size),
        "stride": stride,
        "padding": list(zip(padding[::2], padding[1::2], strict=True)),
        "dilation": dilation,
    }


@lru_cache(maxsize=_MOST_INSTANCES)
def _convolution(
    direction: str,
    weight: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    epilogue: str | None,
    dtype: torch.dtype,
    device: torch.device,
    tf32: bool,
) -> Instance:
    return _build(
        device,
        tf32 and weight[1] >= _NARROWEST_TF32,
        **_window(weight[2:], stride, padding, dilation),
        direction=direction,
        dtype=dtype,
        groups=groups,
        in_channels=weight[1] * groups,
        out_channels=weight[0],
        epilogue=epilogue,
    )


@lru_cache(maxsize=_MOST_INSTANCES)
def _rearrangement(op: str, window: tuple[Sizes, ...], dtype: torch.dtype, device: torch.device) -> Instance:
    return _build(device, False, **_window(*window), op=op, dtype=dtype)


@lru_cache(maxsize=_MOST_INSTANCES)
def _grouped(
    epilogue: str | None, dtype: torch.dtype, out_dtype: torch.dtype, device: torch.device, tf32: bool
) -> Instance:
    return _build(device, tf32, op="grouped_gemm", layout="RRR", dtype=dtype, out_dtype=out_dtype, epilogue=epilogue)


def _convolve(
    a: Tensor, b: Tensor, direction: str, shape: Sizes, window: Sequence[Any], epilogue: str | None
) -> Instance:
    stride, padding, dilation, groups, _ = window
    weight = tuple(shape) if direction == "backward_weight" else b.shape
    dtype = a.dtype
    tf32 = dtype is torch.float32 and a.is_cuda and _permits_tf32(torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    return _convolution(
        direction, weight, tuple(stride), tuple(padding), tuple(dilation), groups, epilogue, dtype, a.device, tf32
    )


def convolve(a: Tensor, b: Tensor, bias: Tensor | None, direction: str, shape: Sizes, *window: Any) -> Call:
    if bias is None:
        return _convolve(a, b, direction, shape, window, None), (a, b), {}
    return _convolve(a, b, direction, shape, window, "acc + bias"), (a, b), {"bias": bias}


def convolve_fused(
    x: Tensor, weight: Tensor, arrays: Sequence[Tensor], epilogue: str, shape: Sizes, *window: Any
) -> Call:
    """`arrays` are the values of the epilogue's names, in the order in which these first appear."""
    named = dict(zip(parse_expression(epilogue, "acc").names, arrays, strict=True))
    return _convolve(x, weight, "forward", shape, window, epilogue), (x, weight), named


def rearrange(
    source: Tensor, op: str, shape: Sizes, filter_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Call:
    window = tuple(filter_size), tuple(stride), tuple(padding), tuple(dilation)
    return _rearrangement(op, window, source.dtype, source.device), (source,), {}


def multiply_groups(a: Tensor, b: Tensor, bias: Tensor | None, ends: Tensor, out_dtype: torch.dtype) -> Call:
    tf32 = a.dtype is torch.float32 and a.is_cuda and _permits_tf32(torch.backends.cuda.matmul)
    instance = _grouped(None if bias is None else "acc + bias", a.dtype, out_dtype, a.device, tf32)
    return instance, (a, b), {"offsets": ends} if bias is None else {"offsets": ends, "bias": bias}


def _permits_tf32(settings: Any) -> bool:
    """`allow_tf32` sets this too, while reading that flag raises once the two ways have been mixed."""
    return bool(settings.fp32_precision == "tf32")
