"""The same problem in PyTorch, which calls cuDNN, MIOpen or its own kernels.

Where PyTorch cannot take our arrays as they are, they are converted before the timing, in its favour.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any

from ckbuilder.elements import Element
from ckbuilder.problem import (
    CausalConvDescriptor,
    ExpertStepDescriptor,
    GroupedGemmDescriptor,
    NormalizationDescriptor,
    Problem,
)
from ckbuilder.reference import Case
from ckbuilder.reference.arrays import Array
from ckbuilder.reference.shapes import Axis, Window

FUSED = "relu(acc + bias + residual)"
"""The one epilogue that the peer computes too."""


@dataclass(frozen=True)
class Peer:
    inputs: tuple[Any, ...]
    call: Callable[..., Any]
    logical: Callable[[Any], list[Array]]
    """Its result with the axes of the reference's logical views; nothing if it cannot judge ours."""
    fused: Callable[..., Any] | None = None
    """The same as one call of cuDNN."""


def is_fused(problem: Problem) -> bool:
    return (getattr(problem, "direction", None), getattr(problem, "epilogue", None)) == ("forward", FUSED)


@contextmanager
def peer_settings(torch: Any, tf32: bool) -> Iterator[None]:
    """Let the peer search for its best algorithm, and keep fp32 true unless the problem asks for TF32."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = True, tf32, tf32
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = before


def make_peer(case: Case) -> Peer | None:
    """The operation without `out_dtype` or any expression but `FUSED`. None where PyTorch has no such operation."""
    problem = case.problem
    if problem.dtype.element(Element.FP8_OCP).bytes == 1:
        return None
    if isinstance(problem, GroupedGemmDescriptor):
        return None if problem.expert_fields else _grouped_gemm(case)
    if isinstance(
        problem, NormalizationDescriptor | ExpertStepDescriptor
    ):  # It is measured against the copy rate alone.
        return None
    if isinstance(problem, CausalConvDescriptor):
        return _causal(case, problem)
    window = Window(problem)
    if any(axis.is_resampled for axis in window.axes) or getattr(problem, "statistics", None):
        return None
    sliding = _Sliding(case, window, problem.layout.channels_first or problem.op != "conv")
    if is_fused(problem):
        return sliding.fused(case)
    if problem.op == "conv":
        return sliding.convolution()
    return sliding.rearrangement() if problem.layout.rank < 3 else None


def _causal(case: Case, problem: CausalConvDescriptor) -> Peer | None:
    """What models run without the causal-conv1d package. It rounds before the activation, so it is no judge."""
    if set(problem.arrays) - {"bias", "dweight", "dbias"}:
        return None
    torch, channels, history = case.arrays.xp, case.operands[1].shape[0], case.operands[1].shape[1] - 1
    x, weight, *dy = case.operands
    x, *dy = (each if problem.layout.channels_first else each.mT for each in (x, *dy))

    def preactivation(x: Array, weight: Array, bias: Array) -> Array:
        return torch.conv1d(x, weight, bias, padding=history, groups=channels)[..., : x.shape[-1]]

    def forward(x: Array, weight: Array, bias: Array) -> Array:
        z = preactivation(x, weight, bias)
        return torch.nn.functional.silu(z) if problem.activation else z

    def backward(x: Array, weight: Array, z: Array, dy: Array) -> Any:
        dz = torch.nn.functional.pad(torch.ops.aten.silu_backward(dy, z) if problem.activation else dy, (0, history))
        settings = [channels], [1], [history], [1], False, [0], channels
        wanted = [True, "dweight" in problem.arrays, "dbias" in problem.arrays]
        return torch.ops.aten.convolution_backward(dz, x, weight, *settings, wanted)

    inputs = x, weight[:, None], case.arguments.get("bias")
    if not dy:
        return Peer(inputs, forward, lambda _: [])
    return Peer((*inputs[:2], preactivation(*inputs), *dy), backward, lambda _: [])


def _grouped_gemm(case: Case) -> Peer:
    arrays, torch = case.arrays, case.arrays.xp
    if case.form == "list":
        left, right = (
            [
                storages[role].view(arrays, each)
                for storages, each in zip(case.storages, case.operands[role], strict=True)
            ]
            for role in (0, 1)
        )
        return Peer((left, right), lambda left, right: list(map(torch.mm, left, right)), list)
    a, b = (storage.view(arrays, each) for storage, each in zip(case.storages[0], case.operands, strict=False))
    ends = case.arguments["offsets"]
    # Elsewhere `_grouped_mm` is missing, or loops over offsets that it reads on the host, which no graph can hold.
    has_kernel = arrays.on_gpu and not torch.version.hip and torch.cuda.get_device_capability()[0] in (9, 10)
    if has_kernel and a.dtype == torch.bfloat16 and b.shape[1] % 8 == b.shape[2] % 8 == 0 and len(ends) < 1024:
        return Peer((a, b), lambda a, b: torch._grouped_mm(a, b, offs=ends), lambda result: [result])
    spans = list(pairwise([0, *ends.tolist()]))

    def loop(a: Array, b: Array) -> Array:
        result = a.new_empty((a.shape[0], b.shape[2]))
        for group, (start, end) in enumerate(spans):
            torch.mm(a[start:end], b[group], out=result[start:end])
        return result

    return Peer((a, b), loop, lambda result: [result])


class _Sliding:
    """A 1-D problem gets a height of one, since PyTorch keeps only 2-D and 3-D arrays channels-last.

    PyTorch pads both ends alike, so any excess at one end is made part of the image.
    """

    def __init__(self, case: Case, window: Window, channels_first: bool) -> None:
        self.torch, self.window, self.channels_first = case.arrays.xp, window, channels_first
        self.views = [
            storage.view(case.arrays, each) for storage, each in zip(window.operands, case.operands, strict=True)
        ]
        self.axes = [Axis(1, 1, 1, 1, 1, 0, 0)] * (len(window.axes) == 1) + window.axes
        self.stride, self.dilation = [x.stride for x in self.axes], [x.dilation for x in self.axes]
        self.taps, self.places = [x.taps for x in self.axes], [x.places for x in self.axes]
        self.padding = [min(x.before, x.after) for x in self.axes]
        self.pixels = [x.pixels + abs(x.before - x.after) for x in self.axes]
        starts = [max(x.before - x.after, 0) for x in self.axes]
        self.real_pixels = (..., *(slice(start, start + x.pixels) for start, x in zip(starts, self.axes, strict=True)))

    def _zeros(self, first: int, channels: int, spatial: list[int]) -> Array:
        """(first, channels, spatial...), with exactly the strides by which PyTorch recognises the layout."""
        like = self.views[0]
        if self.channels_first:
            return like.new_zeros((first, channels, *spatial))
        return like.new_zeros((first, *spatial, channels)).movedim(-1, 1)

    def _image(self, view: Array | None) -> Array:
        window = self.window
        image = self._zeros(window.batch, window.groups * window.c, self.pixels)
        if view is not None:
            self._fill(image[self.real_pixels], view.flatten(-2).movedim(-1, 1))
        return image

    def _output(self, view: Array) -> Array:
        output = self._zeros(self.window.batch, self.window.groups * self.window.k, self.places)
        return self._fill(output, view.flatten(-2).movedim(-1, 1))

    def _weight(self, view: Array | None) -> Array:
        weight = self._zeros(self.window.groups * self.window.k, self.window.c, self.taps)
        return weight if view is None else self._fill(weight, view.movedim((-3, -1, -2), (0, 1, 2)))

    @staticmethod
    def _fill(array: Array, values: Array) -> Array:
        return array.copy_(values.reshape(array.shape))

    def _logical(self, result: Array) -> list[Array]:
        window = self.window
        if window.result is window.weight:
            result = result.reshape(window.groups, window.k, window.c, -1).permute(3, 0, 2, 1)
        elif window.result is window.columns:
            result = result.reshape(window.batch, window.groups * window.c, prod(self.taps), prod(self.places))
            result = result.permute(0, 3, 2, 1)
        else:
            result = (result[self.real_pixels] if window.result is window.image else result).movedim(1, -1)
        return [result.reshape(window.result.extents(window.result.logical))]

    def convolution(self) -> Peer:
        aten, job, (first, second) = self.torch.ops.aten, self.window.job, self.views
        settings = (None, self.stride, self.padding, self.dilation, False, [0] * len(self.axes), self.window.groups)
        if job == "forward":
            inputs = self._image(first), self._weight(second)
            return Peer(inputs, lambda x, w: aten.convolution(x, w, *settings), self._logical)
        if job == "backward_data":
            x, wanted = self._image(None), [True, False, False]
            inputs = self._output(first), self._weight(second)
            return Peer(inputs, lambda dy, w: aten.convolution_backward(dy, x, w, *settings, wanted)[0], self._logical)
        w, wanted = self._weight(None), [False, True, False]
        inputs = self._image(first), self._output(second)
        return Peer(inputs, lambda x, dy: aten.convolution_backward(dy, x, w, *settings, wanted)[1], self._logical)

    def fused(self, case: Case) -> Peer:
        torch, (image, weight), groups = self.torch, self.views, self.window.groups
        residual = self._output(self.window.output.view(case.arrays, case.arguments["residual"]))
        inputs = self._image(image), self._weight(weight), case.arguments["bias"].to(image.dtype), residual
        steps = self.stride, self.padding, self.dilation

        def separate(x: Array, w: Array, bias: Array, residual: Array) -> Array:
            return torch.convolution(x, w, bias, *steps, False, [0] * len(self.axes), groups).add_(residual).relu_()

        def together(x: Array, w: Array, bias: Array, residual: Array) -> Array:
            return torch.cudnn_convolution_add_relu(x, w, residual, 1, bias, *steps, groups)

        return Peer(inputs, separate, self._logical, together if image.is_cuda and not torch.version.hip else None)

    def rearrangement(self) -> Peer:
        functional, window = self.torch.nn.functional, self.window
        settings = (self.taps, self.dilation, self.padding, self.stride)
        if window.job == "image_to_column":
            return Peer((self._image(self.views[0]),), lambda x: functional.unfold(x, *settings), self._logical)
        columns = self.views[0].reshape(window.batch, prod(self.places), prod(self.taps), window.groups * window.c)
        inputs = (columns.permute(0, 3, 2, 1).contiguous().flatten(1, 2),)
        return Peer(inputs, lambda x: functional.fold(x, self.pixels, *settings), self._logical)
