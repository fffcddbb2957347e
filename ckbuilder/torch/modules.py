"""Converted modules. A module changes only its class, so its parameters, hooks and `state_dict` stay what they were."""

from functools import cache
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ckbuilder.torch import functional, geometry
from ckbuilder.torch.convolution import convolution


class Mixin:
    """Stands before a module's own class. Pickles name the mixins and `_blank`, so none of them may move."""

    _extends: ClassVar[tuple[type["Mixin"], type]]

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _blank, self._extends, self.__getstate__()


@cache
def _extended(mixin: type, base: type) -> type:
    # With the base's `__module__`, torch.fx still takes PyTorch's layers for leaves.
    return type(base.__name__, (mixin, base), {"_extends": (mixin, base), "__module__": base.__module__})


def _blank(mixin: type, base: type) -> object:
    return object.__new__(_extended(mixin, base))


def extend(module: nn.Module, mixin: type) -> None:
    own: type = type(module)
    if parametrize.is_parametrized(module):  # PyTorch expects its generated class to stay outermost.
        module.__class__ = type(own.__name__, (_extended(mixin, own.__bases__[0]),), dict(vars(own)))
    else:
        module.__class__ = _extended(mixin, own)


class Layer(Mixin):
    def _get_name(self) -> str:
        return f"ckbuilder.{type(self).__name__}"


class Conv(Layer):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        input, settings = self._padded(input)
        return convolution((input, weight, bias), *settings)

    def _padded(self: Any, input: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        """The input with any padding other than zeros, and the settings for `Staging` that are left."""
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return input, (geometry.forward, len(self.kernel_size), self.groups, self.stride, padding, self.dilation)


def has_conv(module: nn.Module) -> bool:
    return any(isinstance(each, Conv) for each in module.modules())


class ConvTranspose(Layer):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        rank, stride, padding, dilation = len(self.kernel_size), self.stride, self.padding, self.dilation
        extra = self._output_padding(input, output_size, stride, padding, self.kernel_size, rank, dilation)
        settings = self.groups, stride, padding, dilation, tuple(extra)
        return convolution((input, self.weight, self.bias), geometry.transposed, rank, *settings)


class Fold(Layer):
    def forward(self: Any, input: Tensor) -> Tensor:
        return functional.fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)


class Unfold(Layer):
    def forward(self: Any, input: Tensor) -> Tensor:
        return functional.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


MIXINS: dict[type[nn.Module], type[Layer]] = {
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), Conv),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), ConvTranspose),
    nn.Fold: Fold,
    nn.Unfold: Unfold,
}
