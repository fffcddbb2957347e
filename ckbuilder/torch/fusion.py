"""Gives modules a second `forward` for inference, in which each chain is one kernel."""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from ckbuilder.torch.chains import find_chains
from ckbuilder.torch.fused import Fused
from ckbuilder.torch.kinds import is_transformed
from ckbuilder.torch.modules import Layer, Mixin, extend, has_conv
from ckbuilder.torch.tracing import Assumption, Trace, Untraceable

_TRACED_LAYERS = (
    *(nn.Sequential, nn.ReLU, nn.Hardtanh, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU),
    *(nn.Hardswish, nn.Hardsigmoid, nn.Sigmoid, nn.Tanh),
)

REFUSALS: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
"""Why a module's `forward` was not looked into."""


@dataclass(frozen=True)
class Plan:
    module: nn.Module
    arity: int
    assumptions: tuple[Assumption, ...]
    function: Callable[..., Any]
    fused: tuple[Fused, ...]
    steps: dict[nn.Module, list[str]]
    """What each layer takes into its epilogue."""

    def fits(self, module: nn.Module, arguments: tuple[Any, ...]) -> bool:
        if module is not self.module or len(arguments) != self.arity or torch.is_grad_enabled():
            return False
        if not torch.compiler.is_compiling() and is_transformed():
            return False
        return all(isinstance(each, Tensor) for each in arguments) and all(each.holds() for each in self.assumptions)


class Fusing(Mixin):
    _fusion: Plan | None = None

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        plan = self._fusion
        if plan is not None and not keywords and plan.fits(self, arguments):
            return plan.function(_Holder(self), plan.fused, arguments)
        return super().forward(*arguments, **keywords)  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_fusion"}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self._fusion = _plans(self).get(self)


class _Holder:
    """The traced paths all start at `.module`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module


def _plan(module: nn.Module, whole: Trace, traceable: Collection[nn.Module]) -> Plan | None:
    """A chain belongs to the smallest module that holds all of it, and only what it passes through is inlined."""
    crossed: set[nn.Module] = set()
    is_owner = False
    for chain in find_chains(whole):
        stacks = [whole.stacks[node] for node in (chain.origin, *chain.nodes)]
        if not stacks[0] or any(stack[:1] != stacks[0][:1] for stack in stacks):
            crossed.update(*stacks)
            is_owner = True
    if not is_owner:
        return None
    trace = Trace(module, [each for each in traceable if each in crossed or not has_conv(each)])
    graph, chains = trace.graph, find_chains(trace)
    assumptions = [Assumption.about(each, with_settings=True) for each in trace.entered]
    assumptions += [Assumption.about(chain.layer, with_settings=False) for chain in chains]
    fused = tuple(chain.fused() for chain in chains)
    with graph.inserting_before(None):
        table = graph.placeholder("fused")
    calls = []
    for index, chain in enumerate(chains):
        with graph.inserting_before(chain.nodes[-1]):
            entry = graph.call_function(operator.getitem, (table, index))
            calls.append(graph.call_method("run", (entry, *chain.arguments())))
    for chain, call in zip(chains, calls, strict=True):  # Only now, since one chain's value may be another's array.
        chain.nodes[-1].replace_all_uses_with(call)
        for node in reversed(chain.nodes):
            graph.erase_node(node)
    function = type(fx.GraphModule(trace.root, graph)).forward
    return Plan(module, trace.arity, tuple(assumptions), function, fused, {each.layer: each.names for each in chains})


def _plans(model: nn.Module) -> dict[nn.Module, Plan]:
    plans: dict[nn.Module, Plan] = {}
    traceable: list[nn.Module] = []
    seen: set[nn.Module] = set()

    def visit(module: nn.Module) -> None:
        seen.add(module)
        for child in module.children():
            if child not in seen:
                visit(child)
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            return
        is_layer = type(module).__module__.startswith("torch.nn") and not isinstance(module, _TRACED_LAYERS)
        if is_layer or isinstance(module, Layer):
            return
        try:
            whole = Trace(module, traceable)
            traceable.append(module)
            if plan := _plan(module, whole, traceable):
                plans[module] = plan
        except Untraceable as reason:
            if has_conv(module):
                REFUSALS[module] = str(reason)

    visit(model)
    return plans


def fuse(model: nn.Module) -> None:
    for module, plan in _plans(model).items():
        if not isinstance(module, Fusing):
            extend(module, Fusing)
        vars(module)["_fusion"] = plan
