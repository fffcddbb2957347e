"""Gives a converted layer's calls of `torch.nn.functional` to our functions, or back to PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ckbuilder.backends import torch_private as private
from ckbuilder.errors import ArgumentError
from ckbuilder.torch import functional, modes
from ckbuilder.torch.arguments import DEVICES, DTYPES
from ckbuilder.torch.kinds import PLAIN_TYPES
from ckbuilder.torch.outcomes import CONVERTED, record_of

_NAMES = (*(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)), "fold", "unfold")
_OURS: dict[str, Callable[..., Tensor]] = {name: getattr(functional, name) for name in _NAMES}
_NAME_OF = {getattr(torch if name.startswith("conv") else nn.functional, name): name for name in _NAMES}


class LayerError(ArgumentError, RuntimeError):
    """A call that PyTorch refuses too. Programs catch either library's kind of error."""


def call_in_graph(name: str, *arguments: Any, **keywords: Any) -> Tensor:
    """Dynamo keeps this as one node, by which `graph/` knows a converted layer."""
    return _OURS[name](*arguments, **keywords)


def serve(layer: Any, function: Callable[..., Tensor], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    """Makes the layer's call of one of PyTorch's functions."""
    name, values = _NAME_OF[function], (*arguments, *keywords.values())
    if is_compiling():
        if not _can_compile(values):
            return function(*arguments, **keywords)
        if layer._fuses:
            return call_in_graph(name, *arguments, **keywords)
        return _OURS[name](*arguments, **keywords)
    record, is_refused = record_of(layer), False
    if not (reason := why_pytorchs(values)):
        try:
            result = _OURS[name](*arguments, **keywords)
        except ArgumentError as error:
            reason, is_refused = str(error), True
        else:
            record.last = CONVERTED
            return result
    record.last = "left", reason
    try:
        return function(*arguments, **keywords)
    except RuntimeError as error:
        if is_refused and type(error) is RuntimeError:
            raise LayerError(f"{reason} (PyTorch: {error})") from None
        raise


def why_pytorchs(values: tuple[Any, ...]) -> str | None:
    """Why a call with these arguments has to reach PyTorch's own operator: something is waiting to see that one."""
    for each in values:
        if type(each) not in PLAIN_TYPES and hasattr(each, "__torch_function__"):
            return f"it was given a {type(each).__name__}"
    if (active := modes.active()) and (name := modes.foreign(active)):
        return f"it ran under {name}"
    return "torch.jit was tracing it" if private.is_jit_tracing() else None


def _can_compile(values: tuple[Any, ...]) -> bool:
    """A graph can catch no error, so this asks all that our functions would. Nor can it transform our operators."""
    for each in values:
        if isinstance(each, Tensor):
            is_plain = type(each) in PLAIN_TYPES or type(each) in private.TRACING_TYPES
            if not is_plain or each.dtype not in DTYPES or each.device.type not in DEVICES:
                return False
    return not private.is_transformed()


class Interception(modes.OwnMode, TorchFunctionMode):
    """Is active while a layer's `forward` runs, whoever wrote that."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NAME_OF:
            return serve(self.layer, func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
