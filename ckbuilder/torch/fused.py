"""Runs a convolution and the steps after it as one kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ckbuilder.torch.calls import Tensors
from ckbuilder.torch.convolution import Staging
from ckbuilder.torch.kinds import Kinds, Run
from ckbuilder.torch.operators import convolve_fused


@dataclass(frozen=True)
class Activation:
    text: str = "{}"
    """An expression around `{}`."""
    function: Callable[[Tensor], Tensor] = field(default=lambda y: y)
    """The step as it was traced."""


class _Kernel(Staging):
    """For (x, weight, bias, the batch norm's four arrays if there is one, residual). An absent array is None."""

    def __init__(
        self, tensors: Tensors, bind: Callable[..., Run], eps: str, before: str, after: str, *settings: Any
    ) -> None:
        super().__init__(tensors[:3], *settings)
        _, _, bias, *norm, residual = tensors
        text = "acc" if bias is None else "acc + bias"
        if norm:
            _, _, gamma, beta = norm
            scale = f"rsqrt(variance + {eps}){'' if gamma is None else ' * gamma'}"
            text = f"({text} - mean) * ({scale}){'' if beta is None else ' + beta'}"
        text = before.format(text)
        # Another residual may broadcast the result, or promote its type.
        self.is_whole = residual is not None and residual.shape == self.form.shape and residual.dtype == self.dtype
        if self.is_whole:
            text = after.format(f"{text} + residual")
        self._run = bind(text, *self.form[1:-1])

    def run(self, tensors: Tensors) -> Tensor:
        x, weight, *arrays = [each for each in (tensors if self.is_whole else tensors[:-1]) if each is not None]
        x = x if self.input_is_ready else self.input(x)
        return self._run((x, weight if self.weight_is_ready else self.weight(weight), *arrays))


def _caller(*constants: Any) -> Run:
    return lambda tensors: convolve_fused(tensors[0], tensors[1], list(tensors[2:]), *constants)


_KERNELS = Kinds(lambda tensors, *constants: _Kernel(tensors, convolve_fused.launcher, *constants), casts=True)


@dataclass(frozen=True)
class Fused:
    """A chain as one call. It reads every array afresh, so there is nothing to go stale."""

    conv: Any
    eps: str
    """As text, which torch.compile cannot take for a variable."""
    before: Activation
    add: Callable[..., Any] | None
    after: Activation

    def run(self, x: Tensor, norm: Sequence[Any], residual: Any) -> Tensor:
        conv = self.conv
        y: Tensor
        if x.dim() == len(conv.kernel_size) + 2:
            x, settings = conv._padded(x)
            tensors = x, conv.weight, conv.bias, *norm, residual if isinstance(residual, Tensor) else None
            constants = self.eps, self.before.text, self.after.text, *settings
            kernel = _KERNELS.find(tensors, constants) or _Kernel(tensors, _caller, *constants)
            y = kernel.run(tensors)
            if kernel.is_whole:
                return y
        else:  # Without a batch, batch norm takes another axis for the channels.
            y = conv(x)
            if norm:
                y = F.batch_norm(y, norm[0], norm[1], norm[2], norm[3], eps=float(self.eps))
            y = self.before.function(y)
        return y if self.add is None else self.after.function(self.add(y, residual))
