"""Finds the steps after a convolution that fit in its epilogue: batch norm, activation, residual, activation."""

import inspect
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from ckbuilder.torch.fused import Activation, Fused
from ckbuilder.torch.modules import Conv
from ckbuilder.torch.tracing import BATCH_NORMS, Trace, own_forward

# For each traced function or method: from its arguments after the first, to an expression around `{}`.
_ACTIVATIONS: dict[Any, Any] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), lambda inplace=False: "relu({})"),
    torch.sigmoid: lambda: "sigmoid({})",
    "sigmoid": lambda: "sigmoid({})",
    torch.tanh: lambda: "tanh({})",
    "tanh": lambda: "tanh({})",
    F.relu6: lambda inplace=False: "relu6({})",
    F.silu: lambda inplace=False: "silu({})",
    F.hardswish: lambda inplace=False: "hardswish({})",
    F.hardsigmoid: lambda inplace=False: "(relu6({} + 3) / 6)",
    F.gelu: lambda approximate="none": "gelu_tanh({})" if approximate == "tanh" else "gelu({})",
    F.elu: lambda alpha=1.0, inplace=False: f"elu({{}}, {alpha})",
    F.leaky_relu: lambda negative_slope=0.01, inplace=False: f"leaky_relu({{}}, {negative_slope})",
    F.hardtanh: lambda min_val=-1.0, max_val=1.0, inplace=False: f"clamp({{}}, {min_val}, {max_val})",
}
_ADDITIONS = (operator.add, operator.iadd, torch.add)
_CONV_FORWARDS = (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)
_NORM_ARRAYS = ("running_mean", "running_var", "weight", "bias")
_READ_ONLY = (nn.Sequential, nn.Identity, nn.AvgPool2d, nn.MaxPool2d, *BATCH_NORMS)


@dataclass
class Chain:
    conv: nn.Module
    nodes: list[fx.Node]
    steps: list[str] = field(default_factory=list)
    norm: dict[str, Any] = field(default_factory=dict)
    before: Activation | None = None
    after: Activation | None = None
    addition: fx.Node | None = None

    def take(self, node: fx.Node) -> bool:
        """Adds the one user of the chain's value, if it fits."""
        value = self.nodes[-1]
        if node.op == "call_module":
            return False
        if node.target is F.batch_norm and not self.steps:
            norm = inspect.signature(F.batch_norm).bind(*node.args, **node.kwargs)
            norm.apply_defaults()
            given = norm.arguments
            if given["input"] is not value or given["training"] is not False or not _are_constants([given["eps"]]):
                return False
            self.norm, step = given, "batch norm"
        elif node.target in _ADDITIONS and self.addition is None and not node.kwargs and len(node.args) == 2:
            # `other += value` must change `other`.
            if node.args[0] is node.args[1] or (node.target is operator.iadd and node.args[0] is not value):
                return False
            self.addition, step = node, "residual"
        elif node.target in _ACTIVATIONS and not (self.after if self.addition else self.before):
            if not node.args or not _are_constants([*node.args[1:], *node.kwargs.values()]):
                return False
            setattr(self, "after" if self.addition else "before", _activation(node))
            step = getattr(node.target, "__name__", str(node.target)).rstrip("_")
        else:
            return False
        self.nodes.append(node)
        self.steps.append(step)
        return True

    def fused(self) -> Fused:
        add: Any = self.addition and self.addition.target
        eps = str(self.norm.get("eps"))
        return Fused(self.conv, eps, self.before or Activation(), add, self.after or Activation())

    def arguments(self) -> tuple[Any, ...]:
        """Those of `Fused.run`, as the graph has them now."""
        norm = [self.norm[name] for name in _NORM_ARRAYS] if self.norm else []
        others = [each for each in self.addition.args if each not in self.nodes] if self.addition else [None]
        return self.nodes[0].args[0], norm, others[0]


def _activation(node: fx.Node) -> Activation:
    function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    constants, options = node.args[1:], dict(node.kwargs)
    return Activation(_ACTIVATIONS[node.target](*constants, **options), lambda y: function(y, *constants, **options))


def _are_constants(values: Sequence[Any]) -> bool:
    return all(isinstance(value, str) or (isinstance(value, int | float) and math.isfinite(value)) for value in values)


def _is_plain_conv(module: nn.Module | None) -> bool:
    return isinstance(module, Conv) and own_forward(module) in _CONV_FORWARDS and "forward" not in vars(module)


def _only_reads(trace: Trace, node: fx.Node) -> bool:
    module = trace.called(node)
    if module is None:
        return node.op == "get_attr" or node.target is F.batch_norm
    forwards = [kind.forward for kind in _READ_ONLY]
    return all(_is_plain_conv(each) or own_forward(each) in forwards for each in module.modules())


def find_chains(trace: Trace) -> list[Chain]:
    nodes: list[fx.Node] = list(trace.graph.nodes)
    order = {node: index for index, node in enumerate(nodes)}
    chains: list[Chain] = []
    taken: set[fx.Node] = set()
    for first in nodes:
        conv = trace.called(first)
        if conv is None or not _is_plain_conv(conv) or conv._forward_hooks or conv._forward_pre_hooks or first.kwargs:
            continue
        chain = Chain(conv, [first])
        while len((value := chain.nodes[-1]).users) == 1:
            (user,) = value.users
            # The chain runs where its last step stood, so nothing on the way may change what it reads.
            between = nodes[order[value] + 1 : order[user]]
            if user in taken or not all(_only_reads(trace, node) for node in between) or not chain.take(user):
                break
        if chain.steps:
            chains.append(chain)
            taken.update(chain.nodes)
    return chains
