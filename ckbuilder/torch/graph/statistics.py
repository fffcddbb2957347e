"""Has a convolution give the norm after it its statistics, where autograd records neither."""

import operator
from typing import Any

from torch import fx

from ckbuilder.torch import fused
from ckbuilder.torch.blocks import Block
from ckbuilder.torch.graph.nodes import example, storages, written


def _is_changed_before(value: fx.Node, reader: fx.Node) -> bool:
    node = value.next
    while node is not reader:
        if (changed := written(node)) is None or changed & storages([value]):
            return True
        node = node.next
    return False


def pass_statistics(graph: fx.Graph) -> None:
    """For a graph whose chains are fused, and whose formats are settled."""
    for norm in graph.find_nodes(op="call_function", target=fused.norm, sort=True):
        arguments: Any = norm.args
        layer, channels_first, running, _, constants = arguments
        while layer.target is fused.unchanged:
            layer = layer.args[0]
        if layer.target is not fused.convolution or not channels_first or example(norm).requires_grad:
            continue
        is_transposed, result = layer.args[2][0], example(layer)
        groups = Block.of(bool(running), *constants).statistics_groups(int(result.shape[1]))
        if groups is None or is_transposed or result.requires_grad or _is_changed_before(layer, norm):
            continue
        # The layer's node goes on standing for its result, which may have other readers.
        with graph.inserting_before(layer):
            results = graph.call_function(fused.convolution, layer.args, {**layer.kwargs, "statistics": groups})
            given = tuple(graph.call_function(operator.getitem, (results, position)) for position in (1, 2))
        for node in (results, *given):
            node.meta["written"] = ()
        layer.target, layer.args, layer.kwargs = operator.getitem, (results, 0), {}
        norm.kwargs = {**norm.kwargs, "given": given}
