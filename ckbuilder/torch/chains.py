"""Finds the chains in a trace: a layer, and the steps after it that fit in its epilogue."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F

from ckbuilder.torch.fused import TO_CHANNELS_FIRST, Fused, Step
from ckbuilder.torch.modules import Conv, has_conv
from ckbuilder.torch.steps import ACTIVATIONS, RESHAPES, match
from ckbuilder.torch.tracing import BATCH_NORMS, Trace, own_forward

_CONV_FORWARDS = (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)
_READ_ONLY = (nn.Sequential, nn.Identity, nn.AvgPool2d, nn.MaxPool2d, *BATCH_NORMS)
_MAX_STEPS = 8


@dataclass
class Chain:
    layer: nn.Module
    nodes: list[fx.Node]
    origin: fx.Node
    """The earliest node that it takes to recognise the chain."""
    names: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    _arrays: list[Any] = field(default_factory=list)

    def take(self, node: fx.Node) -> bool:
        """Adds the one user of the chain's value, if it fits."""
        channels_first = isinstance(self.layer, Conv) or TO_CHANNELS_FIRST in self.steps
        if not channels_first and _permutes(node, (0, 3, 1, 2)):
            self.steps.append(TO_CHANNELS_FIRST)
        else:
            found = match(node, self.nodes[-1], channels_first)
            if found is None or len(self.names) == _MAX_STEPS or (found.arrays and found.name in self.names):
                return False
            self.names.append(found.name)
            self.steps.append(found.step)
            self._arrays += found.arrays
        self.nodes.append(node)
        return True

    def fused(self) -> Fused:
        return Fused(self.layer, tuple(self.steps))

    def arguments(self) -> tuple[Any, ...]:
        """Those of `Fused.run`."""
        return self.nodes[0].args[0], *self._arrays


def _permutes(node: fx.Node, order: tuple[int, ...]) -> bool:
    is_permute = node.op != "call_module" and node.target in (torch.permute, "permute")
    return is_permute and node.args[1:] in (order, (order,), (list(order),))


def _is_plain_conv(module: nn.Module | None) -> bool:
    return isinstance(module, Conv) and own_forward(module) in _CONV_FORWARDS and "forward" not in vars(module)


def _origin(trace: Trace, node: fx.Node) -> fx.Node | None:
    """For a convolution, itself. For a `Linear` that stands for a 1x1 one, the node that put the channels last."""
    layer = trace.called(node)
    if layer is None or layer._forward_hooks or layer._forward_pre_hooks or node.kwargs or "forward" in vars(layer):
        return None
    if type(layer) is not nn.Linear or not has_conv(trace.root):
        return node if _is_plain_conv(layer) else None
    while isinstance(trace.called(node), nn.Linear | nn.LayerNorm) or node.target in (F.layer_norm, *ACTIVATIONS):
        if not node.args or not isinstance(node.args[0], fx.Node):
            return None
        node = node.args[0]
    return node if _permutes(node, (0, 2, 3, 1)) else None


def _only_reads(trace: Trace, node: fx.Node) -> bool:
    module = trace.called(node)
    if module is None:
        return node.op == "get_attr" or node.target in (F.batch_norm, *RESHAPES)
    forwards = [kind.forward for kind in _READ_ONLY]
    return all(_is_plain_conv(each) or own_forward(each) in forwards for each in module.modules())


def find_chains(trace: Trace) -> list[Chain]:
    nodes: list[fx.Node] = list(trace.graph.nodes)
    order = {node: index for index, node in enumerate(nodes)}
    chains: list[Chain] = []
    taken: set[fx.Node] = set()
    for first in nodes:
        layer, origin = trace.called(first), _origin(trace, first)
        if layer is None or origin is None:
            continue
        chain = Chain(layer, [first], origin)
        while len((value := chain.nodes[-1]).users) == 1:
            (user,) = value.users
            # The chain runs where its last step stood, so nothing on the way may change what it reads.
            between = nodes[order[value] + 1 : order[user]]
            if user in taken or not all(_only_reads(trace, node) for node in between) or not chain.take(user):
                break
        if chain.names:
            chains.append(chain)
            taken.update(chain.nodes)
    return chains
