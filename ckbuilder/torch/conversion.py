"""Moves a model's layers onto our kernels, and reports on them."""

from dataclasses import dataclass
from typing import Literal, TypeVar, overload

from torch import nn

from ckbuilder.errors import ArgumentError
from ckbuilder.problem.spelling import printable
from ckbuilder.torch import fusion, usage
from ckbuilder.torch.arguments import DTYPES
from ckbuilder.torch.modules import MIXINS, Layer, extend

M = TypeVar("M", bound=nn.Module)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model: expected a torch.nn.Module; got {type(model).__name__}")


def _kind(module: nn.Module) -> type[nn.Module] | None:
    return next((kind for kind in MIXINS if isinstance(module, kind)), None)


def _why_not(module: nn.Module, kind: type[nn.Module]) -> str | None:
    for method in ("forward", "_conv_forward"):
        if method in vars(module) or getattr(type(module), method, None) is not getattr(kind, method, None):
            return f"it has a {method} of its own"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy: run the model once, then convert it"
    for parameter in module.parameters():
        if parameter.dtype not in DTYPES:
            return f"its parameters are {parameter.dtype}; the kernels take float32, float16 and bfloat16"
        if parameter.device.type not in ("cpu", "cuda", "meta"):
            return f"its parameters are on {parameter.device}; the kernels run on the CPU, CUDA and ROCm"
    return None


def convert(model: M, fuse: bool = False) -> M:
    """Move the model's convolutions, `Fold` and `Unfold` onto our kernels, in place, and return it.

    With `fuse`, inference also takes batch norms, activations, scales and residuals into the convolutions' epilogues.
    `report(model)` tells what became of each layer.
    """
    check_model(model)
    for module in model.modules():
        kind = _kind(module)
        if kind and not isinstance(module, Layer) and _why_not(module, kind) is None:
            extend(module, MIXINS[kind])
    if fuse:
        fusion.fuse(model)
    return model


@dataclass(frozen=True)
class Outcome:
    name: str
    """The module's, as in `named_modules`."""
    status: Literal["converted", "fused", "left", "not fused"]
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

    With a model, each layer that `convert` looks at, and each module whose `forward` it could not fuse.
    """
    if model is None:
        return usage.snapshot()
    check_model(model)
    steps: dict[nn.Module, list[str]] = {}
    for module in model.modules():  # Parents come first, and their chains are the longer ones.
        if isinstance(module, fusion.Fusing) and module._fusion:
            steps = module._fusion.steps | steps
    outcomes = []
    for name, module in model.named_modules():
        if module in steps:
            outcomes.append(Outcome(name, "fused", ", ".join(steps[module])))
        elif isinstance(module, Layer):
            outcomes.append(Outcome(name, "converted"))
        elif kind := _kind(module):
            outcomes.append(Outcome(name, "left", _why_not(module, kind) or "convert has not been called on it"))
        elif module in fusion.REFUSALS:
            outcomes.append(Outcome(name, "not fused", fusion.REFUSALS[module]))
    return Report(outcomes)
