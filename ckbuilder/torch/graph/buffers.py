"""Leaves the updates of all batch norms' buffers to a graph's end, where a few launches make them together."""

from collections import Counter
from typing import Any

import torch
from torch import fx

from ckbuilder.torch import fused
from ckbuilder.torch.graph.nodes import example, storages


def defer_updates(graph: fx.Graph) -> None:
    """The graph then takes an `Updates` before its other inputs. Only buffers that nothing else in it uses can wait."""
    placeholders = graph.find_nodes(op="placeholder")
    owners = Counter(storage for each in placeholders for storage in storages([each]))
    private = {each for each in placeholders if len(each.users) == 1 and [owners[x] for x in storages([each])] == [1]}

    def moves_statistics(node: fx.Node) -> bool:
        if node.target not in (fused.norm, fused.block):
            return False
        arguments: Any = node.args
        _, _, buffers, _, (_, _, _, momentum, *_) = arguments
        return bool(buffers) and momentum is not None and private.issuperset(buffers)

    def counts_batches(node: fx.Node) -> bool:
        is_increment = node.target == "add_" and node.args[1:] == (1,) and not node.kwargs and not node.users
        return is_increment and node.args[0] in private and example(node).dtype is torch.int64

    with graph.inserting_before():
        updates = graph.placeholder("updates")
    for node in graph.nodes:
        if moves_statistics(node):
            node.kwargs = {**node.kwargs, "updates": updates}
        elif counts_batches(node):
            node.target, node.args = "increment", (updates, node.args[0])
