"""Converted modules. A module changes only its class, so its parameters, hooks and `state_dict` stay what they were."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

from ckbuilder.backends import torch_private as private
from ckbuilder.torch.interception import Interception, serve
from ckbuilder.torch.outcomes import RECORDS


class Mixin:
    """Stands before a module's own class. Pickles name the mixins and `_blank`, so none of them may move."""

    _extends: ClassVar[tuple[type["Mixin"], Any]]
    forward: Callable[..., Any]

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _blank, self._extends, self.__getstate__()

    @property
    def qconfig(self) -> Any:
        """PyTorch's quantisation finds a module by its exact class, so one that it sets up gets its own back."""
        if "qconfig" not in vars(self):
            raise AttributeError("qconfig")
        return vars(self)["qconfig"]

    @qconfig.setter
    def qconfig(self: Any, value: Any) -> None:
        vars(self)["qconfig"] = value
        if value is not None:
            restore(self)

    @qconfig.deleter
    def qconfig(self) -> None:
        del vars(self)["qconfig"]


def copy_of(function: Any) -> Any:
    """Dynamo keeps its graphs with a function's code, and only a few. The copy has code of its own."""
    return FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)


@cache
def _extended(mixin: Any, base: Any) -> type:
    forward = copy_of(mixin.forward)
    forward.__wrapped__, forward.__doc__ = base.forward, base.forward.__doc__  # Tools read its signature.
    # With the base's `__module__`, torch.fx still takes PyTorch's layers for leaves.
    members = {"_extends": (mixin, base), "forward": forward, "__module__": base.__module__, "__doc__": base.__doc__}
    extended = type(base.__name__, (mixin, base), members)
    fusers = private.quantization_fusers()
    for (first, *others), fuser in list(fusers.items()):
        if first is base:
            fusers[extended, *others] = partial(_fuse_restored, fuser)
    return extended


def _fuse_restored(fuser: Callable[..., nn.Module], is_qat: bool, layer: nn.Module, *others: nn.Module) -> nn.Module:
    restore(layer)
    return fuser(is_qat, layer, *others)


def _blank(mixin: type, base: type) -> object:
    return object.__new__(_extended(mixin, base))


def extend(module: nn.Module, mixin: type) -> None:
    own: type = type(module)
    if parametrize.is_parametrized(module):  # PyTorch expects its generated class to stay outermost.
        module.__class__ = type(own.__name__, (_extended(mixin, own.__bases__[0]),), dict(vars(own)))
    else:
        module.__class__ = _extended(mixin, own)


def restore(module: nn.Module) -> None:
    """Undoes `extend`, also where another tool, such as FSDP, has extended the class further."""

    def without_mixin(own: type) -> type:
        if "_extends" in vars(own):
            base: type = vars(own)["_extends"][1]
            return base
        return (
            type(own.__name__, tuple(map(without_mixin, own.__bases__)), dict(vars(own)))
            if issubclass(own, Mixin)
            else own
        )

    module.__class__ = without_mixin(type(module))
    vars(module).pop("_fuses", None)
    RECORDS.pop(module, None)


class Layer(Mixin):
    _fuses = False
    """Whether it lies in a fused module."""

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling() and private.dynamo_is_in_subgraph():
            return super().forward(*arguments, **keywords)
        with Interception(self):
            return super().forward(*arguments, **keywords)

    def _get_name(self) -> str:
        return f"ckbuilder.{type(self).__name__}"


class _Stock(NamedTuple):
    """What a convolution's `forward` calls while nobody has replaced it."""

    method: Any
    name: str
    function: Any


_STOCK = {
    kind.forward: _Stock(private.conv_forward_of(kind), name, getattr(torch, name))
    for kind, name in ((nn.Conv1d, "conv1d"), (nn.Conv2d, "conv2d"), (nn.Conv3d, "conv3d"))
    if inspect.getmodule(kind) is inspect.getmodule(kind.forward) is inspect.getmodule(private.conv_forward_of(kind))
}


class Conv(Layer):
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        """While all of PyTorch's own code is in place, the call that it would make is known, and needs no mode."""
        stock = _STOCK.get(self._extends[1].forward)
        if stock and len(arguments) == 1 and not keywords and self.padding_mode == "zeros":
            method, name, function = stock
            if private.conv_forward_of(self) is method and getattr(nn.functional, name) is function:
                settings = self.stride, self.padding, self.dilation, self.groups
                return serve(self, function, (arguments[0], self.weight, self.bias, *settings), {})
        return super().forward(*arguments, **keywords)


ConvTranspose = Fold = Unfold = Layer  # Pickles have these names.

MIXINS: dict[type[nn.Module], type[Layer]] = {
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), Conv),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Fold, nn.Unfold), Layer),
}
