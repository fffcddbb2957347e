"""The least time that a problem can take: its arithmetic at the matmul rate, or its bytes at the copy rate."""

from functools import cache
from math import prod

import numpy as np

from ckbuilder.bench.peer import peer_settings
from ckbuilder.binding.arguments import expression_names
from ckbuilder.elements import Element
from ckbuilder.problem import (
    CausalConvDescriptor,
    DataType,
    ExpertStepDescriptor,
    GroupedGemmDescriptor,
    NormalizationDescriptor,
    Problem,
)
from ckbuilder.reference import TorchArrays
from ckbuilder.reference.causal import storage_of
from ckbuilder.reference.experts import step_storages
from ckbuilder.reference.normalization import image_of
from ckbuilder.reference.shapes import Axis, Window
from ckbuilder.reference.timing import time_calls


def work(problem: Problem) -> tuple[int, int]:
    """FLOP, and the least bytes read and written. Of an expression's arrays, only a norm's residual counts."""
    read, written = (dtype.element(Element.FP8_OCP).bytes for dtype in (problem.dtype, problem.result_dtype))
    if isinstance(problem, GroupedGemmDescriptor):
        sizes = [(m, n, k) for m, n, k in problem.sizes or () if m and n]
        stored = 0.5 + problem.keep_ungated if problem.gate else 1
        moved = sum((m + n) * k * read + int(m * n * stored) * written for m, n, k in sizes)
        return sum(2 * m * n * k for m, n, k in sizes), moved
    if isinstance(problem, ExpertStepDescriptor):
        operands, results = step_storages(problem)
        return 0, prod(results[0].shape) * written + sum(prod(each.shape) for each in operands + results[1:]) * read
    if isinstance(problem, NormalizationDescriptor):
        # Statistics over the image take a pass of their own, unless they are given.
        is_backward, spans_pixels = problem.direction == "backward", problem.kind not in ("layer", "rms")
        sums = spans_pixels and (problem.statistics != "frozen" if is_backward else problem.statistics == "computed")
        inputs = read + written * is_backward
        residuals = ("residual" in expression_names(problem)) + ("residual" in problem.gradients)
        outputs = (read if is_backward else written) + residuals * read
        return 0, prod(image_of(problem).shape) * (inputs * (1 + sums) + outputs)
    if isinstance(problem, CausalConvDescriptor):  # It is bound by memory, and a state is both read and written.
        names = ("x", "w", "out", *["dy"] * (problem.direction == "backward"), *problem.arrays)
        elements = (prod(storage_of(problem, name).shape) * (1 + (name == "conv_state")) for name in names)
        return 0, read * sum(elements)
    window = Window(problem)
    needed = window.batch * window.groups * window.c * prod(map(_pixels_met, window.axes))
    inputs = sum(needed if storage is window.image else prod(storage.shape) for storage in window.operands)
    flop = 2 * prod(window.output.shape) * window.c * prod(axis.taps for axis in window.axes)
    return flop, inputs * read + prod(window.result.shape) * written


def _pixels_met(axis: Axis) -> int:
    """A stride longer than the filter skips pixels, and those need not be read."""
    if axis.is_resampled:
        positions = np.arange(axis.places)[:, None] * axis.stride + np.arange(axis.taps) * axis.dilation
        return int((np.unique(axis.seen[positions]) >= 0).sum())
    met = np.zeros(axis.pixels, bool)
    for tap in range(axis.taps):
        first = tap * axis.dilation - axis.before
        met[first if first >= 0 else first % axis.stride : max(first + axis.places * axis.stride, 0) : axis.stride] = 1
    return int(met.sum())


@cache
def copy_rate(device: str) -> float:
    """Bytes read and written in a microsecond, by the faster of a copy and an elementwise kernel."""
    arrays = TorchArrays(device)
    source = arrays.normal_source(0)(2**27 if arrays.on_gpu else 2**24)
    copy = arrays.xp.empty_like(source)
    calls = (copy.copy_, lambda x: arrays.xp.neg(x, out=copy))
    return 2 * int(source.nbytes) / min(time_calls(arrays, call, [source]) for call in calls)


@cache
def matmul_rate(device: str, dtype: DataType, tf32: bool = False) -> float:
    """FLOP in a microsecond, at the best of a few large sizes.

    8-bit types count as twice fp16. On a CPU, all types narrower than fp32 count as fp32.
    """
    arrays = TorchArrays(device)
    if not arrays.on_gpu and dtype not in (DataType.FP32, DataType.FP64):
        return matmul_rate(device, DataType.FP32)
    if dtype.element(Element.FP8_OCP).bytes == 1:
        return 2 * matmul_rate(device, DataType.FP16)
    rates = []
    with peer_settings(arrays.xp, tf32):
        for size in (4096, 8192) if arrays.on_gpu else (768,):
            values = arrays.normal_source(0)(2 * size * size).reshape(2, size, size)
            a, b = arrays.store(values, Element[dtype.name])
            rates.append(2 * size**3 / time_calls(arrays, a.mm, [b.T]))
    return max(rates)
