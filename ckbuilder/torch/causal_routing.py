"""Gives the causal convolutions of transformers' models to our functions.

Such a model never calls its `Conv1d`. It hands that layer to `causal_conv1d_forward`, a function of its own Python
module, which keeps the cache and calls that module's `causal_conv1d_fn` or `causal_conv1d_update`. We put a router in
that function's place. The router looks at the layer, so models that are not converted run as before.
"""

import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ckbuilder.limits import MAX_CAUSAL_TAPS
from ckbuilder.torch import causal
from ckbuilder.torch.arguments import DEVICES, DTYPES
from ckbuilder.torch.interception import why_pytorchs
from ckbuilder.torch.modules import Layer
from ckbuilder.torch.outcomes import CONVERTED, record_of

_ENTRY = "causal_conv1d_forward"
_LEADING_PARAMETERS = ["conv1d", "hidden_states", "cache", "layer_idx", "activation"]


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None, **keywords: Any) -> Any:
    """The library passes on all of the model's keywords, most of which are for its attention."""
    return causal.causal_conv1d_fn(x, weight, bias, keywords.get("seq_idx"), activation=activation)


_OURS = {"causal_conv1d_fn": _convolve, "causal_conv1d_update": causal.causal_conv1d_update}


def route_causal_convolutions(model: nn.Module) -> None:
    """Installs the router in each Python module of transformers that defines the parent of a converted `Conv1d`."""
    parents = (each for each in model.modules() if any(_is_converted(child) for child in each.children()))
    for name in {kind.__module__ for parent in parents for kind in type(parent).__mro__}:
        if name.startswith("transformers.models."):
            _install(vars(sys.modules[name]))


def _is_converted(module: nn.Module) -> bool:
    return isinstance(module, Layer) and isinstance(module, nn.Conv1d)


def _plain_function(entry: Any) -> FunctionType | None:
    """Where the `kernels` package is installed, it has wrapped the function in a module whose `forward` holds it."""
    if isinstance(entry, nn.Module):
        entry = inspect.getclosurevars(entry.forward).nonlocals.get("func")
    return entry if isinstance(entry, FunctionType) else None


def _install(namespace: dict[str, Any]) -> None:
    """Does nothing if the router is there already, or if this release of the library is not as we know it."""
    theirs = namespace.get(_ENTRY)
    function = _plain_function(theirs)
    if theirs is None or function is None or not _OURS.keys() <= set(function.__code__.co_names):
        return
    if list(inspect.signature(function).parameters)[: len(_LEADING_PARAMETERS)] != _LEADING_PARAMETERS:
        return
    # Dynamo would look the globals up in the module that `__name__` names, and find the library's functions there.
    scope = {name: value for name, value in namespace.items() if name != "__name__"} | _OURS
    ours = FunctionType(function.__code__, scope, _ENTRY, function.__defaults__, function.__closure__)
    ours.__kwdefaults__ = function.__kwdefaults__
    namespace[_ENTRY] = _router(theirs, ours)


def _router(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def route(
        conv1d: Any, hidden_states: Tensor, cache: Any, layer_idx: int, activation: Any = None, *rest: Any, **named: Any
    ) -> Any:
        function = theirs
        if _is_converted(conv1d):
            reason = _why_theirs(conv1d, hidden_states, cache, activation, named)
            function = theirs if reason else ours
            if not torch.compiler.is_compiling():
                record_of(conv1d).last = ("left", reason) if reason else CONVERTED
        return function(conv1d, hidden_states, cache, layer_idx, activation, *rest, **named)

    return route


def _why_theirs(layer: Any, x: Tensor, cache: Any, activation: Any, keywords: dict[str, Any]) -> str | None:
    weight = layer.weight
    if activation not in causal.ACTIVATIONS:
        return f"its activation is {activation}; the causal kernel has SiLU"
    if keywords.get("dilation", 1) != 1 or weight.shape[-1] > MAX_CAUSAL_TAPS:
        return f"the causal kernel takes up to {MAX_CAUSAL_TAPS} taps, without dilation"
    if keywords.get("cu_seqlens") is not None and keywords.get("seq_idx") is None:
        return "its packed sequences came without seq_idx"
    if x.dtype not in DTYPES or weight.dtype not in DTYPES or x.device.type not in DEVICES:
        return f"it was given {x.dtype} on {x.device.type}, with weights in {weight.dtype}"
    is_step = cache is not None and x.shape[-1] == 1
    if is_step and torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return "it decoded with gradients on, and causal_conv1d_update has none"
    return None if torch.compiler.is_compiling() else why_pytorchs((x, weight))
