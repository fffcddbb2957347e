"""Moves a model's layers onto our kernels and back, and reports on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar, overload

from torch import nn

from ckbuilder.backends import torch_private as private
from ckbuilder.errors import ArgumentError
from ckbuilder.problem.spelling import printable
from ckbuilder.torch import fusion, usage
from ckbuilder.torch.arguments import DEVICES, DTYPES
from ckbuilder.torch.causal_routing import route_causal_convolutions
from ckbuilder.torch.modules import MIXINS, Layer, Mixin, extend, restore
from ckbuilder.torch.outcomes import CONVERTED, RECORDS, Result, Status, note_first_call
from ckbuilder.torch.transformers_experts import convert_experts, experts_result, revert_experts

M = TypeVar("M", bound=nn.Module)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model: expected a torch.nn.Module; got {type(model).__name__}")


def _kind(module: nn.Module) -> type[nn.Module] | None:
    return next((kind for kind in MIXINS if isinstance(module, kind)), None)


def _why_not(module: nn.Module) -> str | None:
    if "forward" in vars(module) and not isinstance(module, Layer):
        return "it has a forward of its own"
    if getattr(module, "qconfig", None) is not None:
        return "it is set up for quantisation"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy: run the model once, then convert it"
    for parameter in module.parameters():
        if parameter.dtype not in DTYPES:
            return f"its parameters are {parameter.dtype}; the kernels take float32, float16 and bfloat16"
        if parameter.device.type not in DEVICES:
            return f"its parameters are on {parameter.device}; the kernels run on the CPU, CUDA and ROCm"
    return None


def _convert_layers(model: nn.Module) -> list[nn.Module]:
    """Returns those that were not converted before."""
    layers = []
    for module in model.modules():
        kind = _kind(module)
        if kind and not isinstance(module, Layer) and _why_not(module) is None:
            extend(module, MIXINS[kind])
            layers.append(module)
    return layers


@contextmanager
def converted(model: nn.Module) -> Iterator[None]:
    """The model's layers are converted meanwhile."""
    layers = _convert_layers(model)
    try:
        yield
    finally:
        for layer in layers:
            restore(layer)


def convert(model: M, fuse: bool = False) -> M:
    """Move the model's convolutions, `Fold`, `Unfold` and transformers' experts onto our kernels, in place; return it.

    With `fuse`, our kernels also take the norms, activations, residuals, padding and upsampling around them.
    `report(model)` tells what became of each layer.
    """
    check_model(model)
    _convert_layers(model)
    convert_experts(model)
    route_causal_convolutions(model)
    for module in model.modules():
        RECORDS.pop(module, None)
        fusion.CAPTURES.pop(module, None)
    if fuse:
        fusion.fuse(model)
    private.remove_forward_pre_hook(model, note_first_call)
    if not isinstance(model, Mixin) and any(map(_may_bypass_a_layer, model.modules())):
        model.register_forward_pre_hook(note_first_call)
    return model


def _may_bypass_a_layer(module: nn.Module) -> bool:
    is_pytorchs = type(module).__module__.startswith("torch.")
    return not is_pytorchs and any(isinstance(each, Layer) for each in module.children())


def revert(model: M) -> M:
    """Undo `convert`, in place, and return the model."""
    check_model(model)
    revert_experts(model)
    for module in model.modules():
        if isinstance(module, Mixin):
            restore(module)
        private.remove_forward_pre_hook(module, note_first_call)
        RECORDS.pop(module, None)
        fusion.CAPTURES.pop(module, None)
    return model


@dataclass(frozen=True)
class Outcome:
    name: str
    """The module's, as in `named_modules`."""
    status: Status
    detail: str = ""
    """What was fused, or the reason."""


class Report(tuple[Outcome, ...]):
    """Prints as a table."""

    def __str__(self) -> str:
        names = [printable(each.name) or "(model)" for each in self]
        width = max(map(len, names), default=0)
        rows = zip(names, self, strict=True)
        return "\n".join(f"{name:{width}}  {each.status:9}  {printable(each.detail)}".rstrip() for name, each in rows)


@overload
def report() -> usage.Usage: ...
@overload
def report(model: nn.Module) -> Report: ...
def report(model: nn.Module | None = None) -> Report | usage.Usage:
    """With no model, the calls that `enable` has seen: for each shape, whose kernel served how many, and why.

    With a model, what the last call of each layer ran on, and each module whose `forward` could not be fused. Until the
    model has been called, it is a forecast.
    """
    if model is None:
        return usage.snapshot()
    check_model(model)
    records = {module: RECORDS[module] for module in model.modules() if module in RECORDS}
    has_run = any(record.was_called or record.last for record in records.values())
    results = {module: record.last for module, record in records.items()} if has_run else fusion.forecast(model)
    outcomes = []
    for name, module in model.named_modules():
        result = experts_result(module) or results.get(module)
        if result is None and _kind(module):
            result = _result_without_a_call(module, has_run)
        if result:
            outcomes.append(Outcome(name, *result))
    return Report(outcomes)


def _result_without_a_call(layer: nn.Module, model_has_run: bool) -> Result:
    if reason := _why_not(layer):
        return "left", reason
    if not isinstance(layer, Layer):
        return "left", "convert has not been called on it"
    return ("left", "the model has run without calling it") if model_has_run else CONVERTED
