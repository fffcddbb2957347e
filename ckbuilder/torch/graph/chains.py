"""Fuses the chains in a graph. A chain is a layer or a norm, and the steps after it that fit in its epilogue."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ckbuilder.torch import fused
from ckbuilder.torch.graph.layers import Layer, find_layer, permutes
from ckbuilder.torch.graph.nodes import can_run_last, example, has_true_examples, only_user
from ckbuilder.torch.graph.norms import Norm, find_norm
from ckbuilder.torch.graph.steps import Step, changes_format, match
from ckbuilder.torch.interception import call_in_graph

_MAX_STEPS = 8


@dataclass
class Chain:
    """With both a layer and a norm, it is one node for autograd."""

    nodes: list[fx.Node]
    channels_first: bool
    layer: Layer | None = None
    norm: Norm | None = None
    steps: list[Step] = field(default_factory=list)
    may_change_format: bool = True
    """Whether a later pass gives its result stock's strides where those matter."""
    changes_format: bool = False

    @property
    def names(self) -> list[str]:
        heads = [*(self.layer.names if self.layer else ()), *([self.norm.name] if self.norm else ())]
        return heads + [step.name for step in self.steps if step.name]

    def grow(self, taken: set[fx.Node]) -> None:
        """Takes the one user of the chain's value, for as long as it fits."""
        while (user := only_user(self.nodes[-1])) and user not in taken and can_run_last([*self.nodes, user]):
            if self.layer and not self.channels_first and permutes(user, (0, 3, 1, 2)):
                self.channels_first = True
            elif (step := match(user, self.nodes[-1], self.channels_first, bool(self.norm))) and self._fits(step, user):
                self.steps.append(step)
                self.changes_format |= changes_format(user, self.nodes[-1])
            else:
                break
            self.nodes.append(user)

    def _fits(self, step: Step, node: fx.Node) -> bool:
        names = [each.name for each in self.steps if each.name]
        repeats_array = step.arrays and any(each.arrays and each.name == step.name for each in self.steps)
        if len(names) == _MAX_STEPS or repeats_array:
            return False
        if not self.may_change_format and changes_format(node, self.nodes[-1]):
            return False
        if not example(node).requires_grad:
            return True
        # The backward pass of a norm keeps no residual. It can do without if only a ReLU follows, whose result it has.
        after_residual = names[names.index("residual") + 1 :] if "residual" in names else None
        return bool(self.norm) and (after_residual is None or [*after_residual, step.name] == ["relu"])

    def _epilogue(self, text: str, steps: list[Step]) -> str:
        for step in steps:
            text = step.text.format(text)
        return text

    def _layer_call(self, layer: Layer) -> tuple[Any, tuple[Any, ...]]:
        epilogue = self._epilogue("acc" if layer.operands[2] is None else "acc + bias", self.steps)
        tensors = (*layer.operands, *(array for step in self.steps for array in step.arrays))
        if layer.settings is None:
            return fused.linear, (tensors, epilogue, self.channels_first)
        return fused.convolution, (tensors, epilogue if self.steps else "", layer.settings)

    def _norm_call(self, norm: Norm, dtype: torch.dtype) -> tuple[Any, tuple[Any, ...]]:
        names = [step.name for step in self.steps]
        ending = names[names.index("residual") :] if "residual" in names else []
        texts = (self._epilogue(norm.text, steps) for steps in (self.steps, self.steps[: len(names) - len(ending)]))
        arrays = (*norm.arrays, *(array for step in self.steps for array in step.arrays))
        constants = norm.kind, norm.groups, norm.eps, norm.momentum, dtype, *texts, tuple(ending)
        if self.layer:
            return fused.block, (self.layer.operands, self.layer.settings, norm.running, arrays, constants)
        return fused.norm, (norm.input, norm.channels_first, norm.running, arrays, constants)

    def result_dtype(self, layers: dict[fx.Node, Layer]) -> torch.dtype:
        """Under autocast some norms give float32. If only convolutions read that, it is written in their type."""
        last = self.nodes[-1]
        readers = [layer for layer in layers.values() if layer.operands[0] is last and layer.settings]
        dtypes: set[torch.dtype] = {example(layer.nodes[-1]).dtype for layer in readers}
        is_only_input = set(last.users) == {layer.nodes[0] for layer in readers} and len(dtypes) == 1
        own: torch.dtype = example(last).dtype
        return dtypes.pop() if is_only_input and own is torch.float32 else own

    def replace_nodes(self, graph: fx.Graph, dtype: torch.dtype) -> None:
        last = self.nodes[-1]  # It becomes the call, since it may be another chain's array.
        if self.norm:
            last.target, last.args = self._norm_call(self.norm, dtype)
        elif self.layer:
            last.target, last.args = self._layer_call(self.layer)
        last.op, last.kwargs = "call_function", {}
        last.meta["written"] = self.norm.running if self.norm else ()
        last.meta["changes_format"] = self.changes_format
        last.meta["operand_dtype"] = example(self.layer.nodes[-1]).dtype if self.layer else None
        for node in reversed(self.nodes[:-1]):
            graph.erase_node(node)


def fuse(graph: fx.Graph, takes_norms: bool = False) -> list[Chain]:
    """Puts one call in place of each chain. A graph that has no converted layer stays as it is.

    Inductor fuses norms by itself, so its pass leaves them.
    """
    nodes: list[fx.Node] = list(graph.nodes)
    if not any(node.target is call_in_graph for node in nodes) or not has_true_examples(graph):
        return []
    layers = {node: layer for node in nodes if (layer := find_layer(node))}
    taken = {node for layer in layers.values() for node in layer.nodes}
    chains: dict[fx.Node, Chain] = {}
    for node, layer in layers.items():
        chain = Chain([*layer.nodes], channels_first=layer.settings is not None, layer=layer)
        chain.may_change_format = takes_norms and chain.channels_first and example(node).dim() > 3
        if not layer.is_transposed and not example(node).requires_grad:
            chain.grow(taken)
        if chain.names or (takes_norms and layer.settings):
            chains[node] = chain
            taken.update(chain.nodes)
    for norm in filter(None, map(find_norm, nodes)) if takes_norms else ():
        if taken.intersection(norm.nodes[-1:]) or not can_run_last(norm.nodes):
            continue
        if norm.nodes[0] in taken:  # The chain before it has the cast.
            norm.input = norm.nodes.pop(0)
        chain = chains[norm.nodes[-1]] = Chain([*norm.nodes], norm.channels_first, norm=norm)
        chain.grow(taken)
        taken.update(chain.nodes)
        if (before := chains.get(norm.input)) and _makes_a_block(before, chain):
            chain.layer, chain.nodes = chains.pop(norm.input).layer, before.nodes + chain.nodes
    dtypes = [chain.result_dtype(layers) for chain in chains.values()]
    for chain, dtype in zip(chains.values(), dtypes, strict=True):
        chain.replace_nodes(graph, dtype)
    return [*chains.values()]


def _makes_a_block(before: Chain, chain: Chain) -> bool:
    value = before.nodes[-1]
    is_convolution = not before.norm and before.layer is not None and before.layer.settings is not None
    if not (is_convolution and chain.channels_first and example(value).requires_grad and only_user(value)):
        return False
    return can_run_last(before.nodes + chain.nodes)
