"""Under autocast, casts the weights of all a graph's blocks at once. A launch for each would hold up the host."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from ckbuilder.torch import fused
from ckbuilder.torch.graph.nodes import ever_written, example, storages


def cast_weights_together(graph: fx.Graph) -> None:
    """For a graph whose formats are settled. A weight that needs another format too is left to its block."""
    changed = ever_written(graph)
    blocks: dict[tuple[torch.dtype, torch.device], dict[fx.Node, fx.Node]] = defaultdict(dict)
    for block in graph.find_nodes(op="call_function", target=fused.block, sort=True):
        operands: Any = block.args[0]
        weight, dtype = example(operands[1]), block.meta["operand_dtype"]
        if operands[1].op != "placeholder" or weight is None or weight.dtype is dtype:
            continue
        is_arranged = (weight.movedim(1, -1) if block.kwargs.get("channels_last") else weight).is_contiguous()
        if is_arranged and changed.isdisjoint(storages([operands[1]])):
            blocks[dtype, weight.device][block] = operands[1]
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for (dtype, _), weights in blocks.items():
        with graph.inserting_before(start):
            copies = graph.call_function(fused.cast_weights, ((*weights.values(),), dtype))
            nodes = [graph.call_function(operator.getitem, (copies, position)) for position in range(len(weights))]
        for node in (copies, *nodes):
            node.meta["written"] = ()
        for block, copy in zip(weights, nodes, strict=True):
            block.kwargs = {**block.kwargs, "cast_weight": copy}
