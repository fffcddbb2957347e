"""Fuses the chains in one of Dynamo's graphs. A chain is a layer, and the steps after it that fit in its epilogue."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from ckbuilder.backends import torch_private as private
from ckbuilder.torch import functional, fused
from ckbuilder.torch.arguments import DTYPES
from ckbuilder.torch.interception import call_in_graph
from ckbuilder.torch.steps import ACTIVATIONS, Step, arguments_of, example, match

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_MAX_STEPS = 8
_ONLY_READ = {
    *(call_in_graph, F.pad, F.avg_pool2d, F.max_pool2d, F.interpolate, torch.rsqrt, "rsqrt", private.log_api_usage),
    *("reshape", "view", "size", "to", operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv),
}


@dataclass
class Chain:
    nodes: list[fx.Node]
    operands: tuple[Any, Any, Any]
    """The input, the weight and the bias."""
    settings: tuple[Any, ...] | None
    """None for a `Linear`."""
    channels_first: bool
    steps: list[Step] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [step.name for step in self.steps if step.name]

    def take(self, node: fx.Node) -> bool:
        """Adds the one user of the chain's value, if it fits."""
        if not self.channels_first and _permutes(node, (0, 3, 1, 2)):
            self.channels_first = True
        else:
            step = match(node, self.nodes[-1], self.channels_first)
            if step is None or len(self.names) == _MAX_STEPS or (step.arrays and step.name in self.names):
                return False
            self.steps.append(step)
        self.nodes.append(node)
        return True

    def replace_nodes(self, graph: fx.Graph) -> None:
        epilogue = "acc" if self.operands[2] is None else "acc + bias"
        for step in self.steps:
            epilogue = step.text.format(epilogue)
        tensors = (*self.operands, *(array for step in self.steps for array in step.arrays))
        last = self.nodes[-1]  # It becomes the call, since it may be another chain's array.
        last.op, last.kwargs = "call_function", {}
        if self.settings is None:
            last.target, last.args = fused.linear, (tensors, epilogue, self.channels_first)
        else:
            last.target, last.args = fused.convolution, (tensors, epilogue, self.settings)
        for node in reversed(self.nodes[:-1]):
            graph.erase_node(node)


def _permutes(node: fx.Node, order: tuple[int, ...]) -> bool:
    return node.target in (torch.permute, "permute") and node.args[1:] in (order, (order,), (list(order),))


def operands_of(node: fx.Node) -> dict[str, Any]:
    """The arguments of a converted layer's call, by name."""
    return arguments_of(getattr(functional, str(node.args[0])), node, skipped=1)


def _start(node: fx.Node) -> Chain | None:
    """At a convolution, or at a `Linear` that stands for a 1x1 one."""
    result = example(node)
    if result is None:
        return None
    if node.target is call_in_graph and node.args[0] in _CONVOLUTIONS:
        given, rank = operands_of(node), _CONVOLUTIONS.index(node.args[0]) + 1
        if result.dim() != rank + 2:  # Without a batch, batch norm takes another axis for the channels.
            return None
        settings = rank, given["groups"], given["stride"], given["padding"], given["dilation"]
        return Chain([node], (given["input"], given["weight"], given["bias"]), settings, channels_first=True)
    # In fp32 a product and a convolution follow different TF32 settings.
    if node.target is F.linear and len(node.args) == 3 and result.dtype in DTYPES[1:] and _is_on_pixels(node):
        x, weight, bias = node.args
        arrays = [example(each) for each in (x, weight, *([] if bias is None else [bias]))]
        if all(each is not None and each.dtype in DTYPES for each in arrays) and arrays[1].dim() == 2:
            return Chain([node], (x, weight, bias), None, channels_first=False)
    return None


def _is_on_pixels(node: Any) -> bool:
    """Whether only layer norms, activations and `Linear` layers lie between it and a move of channels to the end."""
    while node.target in (F.linear, F.layer_norm, F.dropout, *ACTIVATIONS) and node.args:
        node = node.args[0]
    return _permutes(node, (0, 2, 3, 1))


def _only_reads(node: fx.Node) -> bool:
    if node.target is F.batch_norm:
        return arguments_of(F.batch_norm, node)["training"] is False
    return node.op == "placeholder" or node.target in _ONLY_READ


def fuse(graph: fx.Graph) -> list[Chain]:
    """Puts one call in place of each chain. A graph that has no converted layer stays as it is."""
    nodes: list[fx.Node] = list(graph.nodes)
    if not any(node.target is call_in_graph for node in nodes):
        return []
    order = {node: index for index, node in enumerate(nodes)}
    chains: list[Chain] = []
    taken: set[fx.Node] = set()
    for chain in filter(None, map(_start, nodes)):
        while len((value := chain.nodes[-1]).users) == 1:
            (user,) = value.users
            # The chain runs where its last step stood, so nothing on the way may change what it reads.
            between = nodes[order[value] + 1 : order[user]]
            if user in taken or not all(map(_only_reads, between)) or not chain.take(user):
                break
        if chain.names:
            chains.append(chain)
            taken.update(chain.nodes)
    for chain in chains:
        chain.replace_nodes(graph)
    return chains
