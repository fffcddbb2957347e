"""Runs a layer and the steps after it as one kernel. A captured graph calls these in place of a chain's nodes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ckbuilder.torch import geometry
from ckbuilder.torch.calls import Tensors
from ckbuilder.torch.convolution import Staging
from ckbuilder.torch.kinds import Kinds, Run
from ckbuilder.torch.operators import convolve_fused

_POINTWISE = 2, 1, 1, 0, 1


class _Kernel(Staging):
    """For (x, weight, bias, the steps' arrays)."""

    def __init__(self, tensors: Tensors, bind: Callable[..., Run], epilogue: str, *settings: Any) -> None:
        super().__init__(tensors[:3], geometry.forward, *settings)
        self._run = bind(epilogue, *self.form[1:-1])

    def run(self, tensors: Tensors) -> Tensor:
        x, weight, *arrays = [each for each in tensors if each is not None]
        x = x if self.input_is_ready else self.input(x)
        return self._run((x, weight if self.weight_is_ready else self.weight(weight), *arrays))


def _caller(*constants: Any) -> Run:
    return lambda tensors: convolve_fused(tensors[0], tensors[1], list(tensors[2:]), *constants)


_KERNELS = Kinds(lambda tensors, *constants: _Kernel(tensors, convolve_fused.launcher, *constants), casts=True)


def convolution(tensors: Tensors, epilogue: str, settings: tuple[Any, ...], site: object = None) -> Tensor:
    """`settings` are the rank, groups, stride, padding and dilation."""
    constants = epilogue, *settings
    kernel = _KERNELS.find(tensors, constants, tensors[1] if site is None else site)
    return (kernel or _Kernel(tensors, _caller, *constants)).run(tensors)


def linear(tensors: Tensors, epilogue: str, ends_channels_first: bool) -> Tensor:
    """A `Linear` on pixels, as a 1x1 convolution."""
    x, weight, *rest = tensors
    y = convolution((x.contiguous().permute(0, 3, 1, 2), weight[:, :, None, None], *rest), epilogue, _POINTWISE, weight)
    return y if ends_channels_first else y.permute(0, 2, 3, 1).contiguous()
