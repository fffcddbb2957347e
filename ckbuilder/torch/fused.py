"""Runs a layer and the steps after it as one kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ckbuilder.torch import geometry
from ckbuilder.torch.arguments import DTYPES, autocast_dtype
from ckbuilder.torch.calls import Sizes, Tensors
from ckbuilder.torch.convolution import Staging
from ckbuilder.torch.kinds import Kinds, Run
from ckbuilder.torch.operators import convolve_fused

_POINTWISE = geometry.forward, 2, 1, 1, 0, 1


@dataclass(frozen=True, eq=False)
class Step:
    text: str
    """An expression around `{}`, with a name for each of its arrays."""
    function: Callable[..., Tensor]
    """The step as it was traced, from (the value, *its arrays)."""
    arrays: int = 0
    fits: Callable[[Tensor, Sizes, torch.dtype], bool] | None = None
    """Whether the epilogue can take an array, given the result's shape and type. Others may broadcast or promote."""


TO_CHANNELS_FIRST = Step("{}", lambda y: y.permute(0, 3, 1, 2))


class _Kernel(Staging):
    """For (x, weight, bias, the steps' arrays). It takes as many of the steps as fit, and leaves the `rest`."""

    def __init__(self, tensors: Tensors, bind: Callable[..., Run], steps: Sequence[Step], *settings: Any) -> None:
        super().__init__(tensors[:3], *settings)
        text, self.count, taken = "acc" if tensors[2] is None else "acc + bias", 3, 0
        for step in steps:
            if not all(self._takes(step, each) for each in tensors[self.count : self.count + step.arrays]):
                break
            text, self.count, taken = step.text.format(text), self.count + step.arrays, taken + 1
        self.rest = steps[taken:]
        self._run = bind(text, *self.form[1:-1])

    def _takes(self, step: Step, array: Tensor | None) -> bool:
        return array is not None and (step.fits is None or step.fits(array, self.form.shape, self.dtype))

    def run(self, tensors: Tensors) -> Tensor:
        x, weight, *arrays = [each for each in tensors[: self.count] if each is not None]
        x = x if self.input_is_ready else self.input(x)
        return self._run((x, weight if self.weight_is_ready else self.weight(weight), *arrays))


def _caller(*constants: Any) -> Run:
    return lambda tensors: convolve_fused(tensors[0], tensors[1], list(tensors[2:]), *constants)


_KERNELS = Kinds(lambda tensors, *constants: _Kernel(tensors, convolve_fused.launcher, *constants), casts=True)


def _is_pointwise(linear: nn.Linear, x: Tensor) -> bool:
    """In fp32 a product and a convolution follow different TF32 settings."""
    if x.dim() != 4 or type(linear.weight) is not nn.Parameter or linear.weight.dtype not in DTYPES:
        return False
    return (autocast_dtype(x) or x.dtype) in (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Fused:
    """A chain as one call. It reads every array afresh, so there is nothing to go stale."""

    layer: Any
    steps: tuple[Step, ...]

    def run(self, x: Tensor, *arrays: Any) -> Tensor:
        layer = self.layer
        if not isinstance(layer, nn.Linear):
            if x.dim() == len(layer.kernel_size) + 2:  # Without a batch, batch norm takes another axis for channels.
                x, settings = layer._padded(x)
                return _finish(*self._convolve(x, layer.weight, arrays, settings))
        elif _is_pointwise(layer, x):
            image, weight = x.contiguous().permute(0, 3, 1, 2), layer.weight[:, :, None, None]
            y, rest, arrays = self._convolve(image, weight, arrays, _POINTWISE)
            if TO_CHANNELS_FIRST in rest or TO_CHANNELS_FIRST not in self.steps:
                y = y.permute(0, 2, 3, 1).contiguous()
            return _finish(y, rest, arrays)
        return _finish(layer(x), self.steps, arrays)

    def _convolve(
        self, x: Tensor, weight: Tensor, arrays: tuple[Any, ...], settings: tuple[Any, ...]
    ) -> tuple[Tensor, Sequence[Step], tuple[Any, ...]]:
        """Also the steps that are left, and their arrays."""
        tensors = x, weight, self.layer.bias, *[each if isinstance(each, Tensor) else None for each in arrays]
        constants = self.steps, *settings
        kernel = _KERNELS.find(tensors, constants, self) or _Kernel(tensors, _caller, *constants)
        return kernel.run(tensors), kernel.rest, arrays[kernel.count - 3 :]


def _finish(y: Tensor, steps: Sequence[Step], arrays: tuple[Any, ...]) -> Tensor:
    for step in steps:
        y, arrays = step.function(y, *arrays[: step.arrays]), arrays[step.arrays :]
    return y
