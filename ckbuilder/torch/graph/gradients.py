"""Has a convolution's backward data add up the gradients of a value with several users, such as a residual.

Autograd would add them in a pass of its own. So a block also returns its input, and the later users take that in
place of the value. Their gradient then reaches the block, whose epilogue adds it.
"""

import operator
from typing import Any

from torch import fx

from ckbuilder.torch import fused
from ckbuilder.torch.blocks import Routing
from ckbuilder.torch.graph.nodes import ever_written, example, storages

_MAY_TAKE_AN_ALIAS = fused.block, fused.norm, fused.convolution, fused.cat


def route_gradients(graph: fx.Graph) -> None:
    """For a graph whose chains are fused, and whose formats are settled."""
    changed = ever_written(graph)
    routings = {node: Routing() for node in graph.find_nodes(op="call_function", target=fused.block, sort=True)}
    inputs = {block: _operands(block)[0] for block in routings}
    aliased: dict[fx.Node, list[fx.Node]] = {}
    for block, value in inputs.items():
        later = [user for user in value.users if user > block and user.target in _MAY_TAKE_AN_ALIAS]
        is_first = not any(inputs[other] is value for other in aliased)
        if later and is_first and _can_add(block, value) and changed.isdisjoint(storages([value])):
            aliased[block] = later
            routings[block] = routings[block]._replace(passes_input=True)
            # With no other user, the same epilogue can take the mask of the ReLU that ends the block before.
            is_only_user = {*value.users} == {block, *later} and value not in _arrays(block)
            if is_only_user and value in routings and "relu" in _ending(value):
                routings[block] = routings[block]._replace(masks_input_gradient=True)
                routings[value] = routings[value]._replace(gets_masked_gradient=True)
    for block, routing in routings.items():
        block.kwargs = {**block.kwargs, "routing": tuple(routing)}
    for block, users in aliased.items():
        _return_input(graph, block, users)


def _operands(block: fx.Node) -> Any:
    return block.args[0]


def _arrays(block: fx.Node) -> Any:
    return block.args[3]


def _ending(block: fx.Node) -> Any:
    constants: Any = block.args[4]
    return constants[-1]


def _can_add(block: fx.Node, value: fx.Node) -> bool:
    """The alias is of the input as the kernel reads it, so that must need no cast and no padding."""
    settings: Any = block.args[1]
    is_transposed, tensor = settings[0], example(value)
    return (
        tensor is not None
        and tensor.requires_grad
        and not is_transposed
        and tensor.dtype is block.meta["operand_dtype"]
    )


def _return_input(graph: fx.Graph, block: fx.Node, users: list[fx.Node]) -> None:
    value = _operands(block)[0]
    with graph.inserting_after(block):
        result, alias = (graph.call_function(operator.getitem, (block, position)) for position in (0, 1))
    block.replace_all_uses_with(result, lambda user: user not in (result, alias))
    for user in users:
        user.replace_input_with(value, alias)
