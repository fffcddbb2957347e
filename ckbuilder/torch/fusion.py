"""Fused modules: which ones they are, and when a call of one runs a captured graph."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ckbuilder.backends import torch_private as private
from ckbuilder.torch import interception
from ckbuilder.torch.modules import Conv, Layer, Mixin, extend
from ckbuilder.torch.outcomes import Result, record_of

if TYPE_CHECKING:
    from ckbuilder.torch.graph.capture import Capture

_MAX_MODULES = 512
"""A larger module is captured part by part, so that a part which Dynamo refuses costs less."""
_FORECAST_IMAGE = 16, 64, 64

CAPTURES: "WeakKeyDictionary[nn.Module, Capture]" = WeakKeyDictionary()
_is_suspended = ContextVar("is_suspended", default=False)


@contextmanager
def suspended() -> Iterator[None]:
    """Meanwhile fused modules call their layers one by one."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


class Fusing(Mixin):
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*arguments, **keywords)
        return _call(self, arguments, keywords)

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        _prepare(self)


def _call(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    from ckbuilder.torch.graph.capture import MISSED, Capture

    forward, record = module._extends[1].forward, record_of(module)
    capture = CAPTURES.get(module) or CAPTURES.setdefault(module, Capture(module))
    record.was_called, record.last = True, None
    values = (*arguments, *keywords.values())
    first = next((each for each in values if isinstance(each, Tensor)), None)
    if first is not None and not _is_suspended.get():
        if not (reason := interception.why_pytorchs(values) or _why_not_captured(module)):
            result, reason = capture.run(forward, arguments, keywords, first)
            if result is not MISSED:
                return result
        if reason:
            record.last = "not fused", reason
    capture.forget_results()
    try:
        return super(Fusing, module).forward(*arguments, **keywords)
    except Exception:
        capture.forgive()
        raise


def _why_not_captured(module: nn.Module) -> str | None:
    """Dynamo does not notice a new hook. And hooks, like offloading tools, expect to run as Python at every call."""
    if private.is_transformed():
        return "it ran under torch.func"
    if private.is_replica(module):
        return "DataParallel makes a new copy of it for each call"
    if private.may_have_global_hooks():
        return "all modules have a hook"
    if (found := private.first_instrumented(module)) is not None:
        name = next(name for name, each in module.named_modules() if each is found)
        return f"{name} has a hook, or its forward was replaced"
    return None


def _is_worth_capturing(module: nn.Module) -> bool:
    """A capture takes seconds, which a transformer with a few convolutions would not repay. Its blocks may."""
    # PyTorch's other containers wrap a model, as `DistributedDataParallel` does, or have a generated `forward`.
    is_wrapper = type(module).__module__.startswith("torch.") and not isinstance(module, nn.Sequential)
    if is_wrapper or isinstance(module, Layer | torch.jit.ScriptModule) or type(module).forward is nn.Module.forward:
        return False
    inside = list(module.modules())
    convolutions, products = (sum(isinstance(each, kind) for each in inside) for kind in (Conv, nn.Linear))
    # A layer in a graph is known by its weight, which these have none of.
    has_rearrangements = any(isinstance(each, nn.Fold | nn.Unfold) for each in inside)
    return 0 < convolutions >= products / 2 and len(inside) <= _MAX_MODULES and not has_rearrangements


def _prepare(module: nn.Module) -> None:
    from ckbuilder.torch.graph.capture import fuse_in_compiled_graphs

    fuse_in_compiled_graphs()
    for each in module.modules():
        if isinstance(each, Layer):
            vars(each)["_fuses"] = True


def fuse(model: nn.Module) -> None:
    """The outermost module that is called captures all that it calls. The inner ones wait for a call of their own."""
    for module in model.modules():
        if _is_worth_capturing(module):
            if not isinstance(module, Fusing):
                extend(module, Fusing)
            _prepare(module)


def forecast(module: nn.Module) -> dict[nn.Module, Result]:
    """What inference would fuse, if each module that takes one tensor were given what its first convolution takes."""
    results = _forecast_whole(module) if isinstance(module, Fusing) else None
    if results is None:
        results = {layer: result for child in module.children() for layer, result in forecast(child).items()}
    return results


def _forecast_whole(module: Any) -> dict[nn.Module, Result] | None:
    from ckbuilder.torch.graph import capture

    forward = module._extends[1].forward
    layer: Any = next((each for each in module.modules() if isinstance(each, Conv)), None)
    weight = next(layer.parameters(), None) if layer else None
    if weight is None or not _takes_one_argument(forward) or _why_not_captured(module):
        return None
    input = weight.new_empty(2, layer.in_channels, *_FORECAST_IMAGE[-len(layer.kernel_size) :])
    return capture.forecast(module, forward, input)


def _takes_one_argument(forward: Any) -> bool:
    try:
        inspect.signature(forward).bind("self", "input")
    except TypeError:
        return False
    return True
