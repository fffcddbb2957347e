"""What a node of one of Dynamo's graphs computes, reads and writes."""

import inspect
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from ckbuilder.backends import torch_private as private
from ckbuilder.torch import fused
from ckbuilder.torch.interception import call_in_graph

_LARGEST_CONSTANT = 1e38  # An epilogue computes in fp32.
_PYTORCH = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator", "math", "builtins")
_ASSIGNMENTS = {name for name in vars(operator) if name.startswith("i") and hasattr(operator, name[1:])} | {"setitem"}
_ONLY_READ = call_in_graph, private.log_api_usage, fused.cat, fused.copied, fused.restored, fused.unchanged
_CHANGES_METADATA = {"squeeze_", "unsqueeze_", "transpose_", "t_", "resize_", "as_strided_", "set_", "detach_"}


def example(value: Any) -> Any:
    """The fake tensor that Dynamo computed for a node. None if the node is no plain tensor."""
    found = value.meta.get("example_value") if isinstance(value, fx.Node) else None
    return found if type(found) in private.TRACING_TYPES and found is not None else None


def number(value: Any) -> Any:
    """A number as it is, or the symbolic one that a node stands for. Comparing that one adds a guard to the graph."""
    return value.meta.get("example_value") if isinstance(value, fx.Node) else value


def are_constants(values: Iterable[Any]) -> bool:
    return all(
        isinstance(each, str) or (isinstance(each, int | float) and math.fabs(each) < _LARGEST_CONSTANT)
        for each in values
    )


def name_of(node: fx.Node) -> str:
    """The name of the tensor's method, or of PyTorch's or Python's function, that it calls. Empty for any other."""
    if node.op == "call_method":
        return str(node.target)
    is_known = node.op == "call_function" and getattr(node.target, "__module__", None) in _PYTORCH
    return getattr(node.target, "__name__", "") if is_known else ""


def arguments_of(function: Any, node: fx.Node, skipped: int = 0) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*node.args[skipped:], **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def storages(values: Iterable[Any]) -> set[Hashable]:
    """The memory behind those that are nodes. Views, and the results of operations in place, share their base's."""
    found = (each.meta.get("example_value") for each in values if isinstance(each, fx.Node))
    tensors = (tensor for each in found for tensor in (each if isinstance(each, tuple | list) else (each,)))
    return {tensor.untyped_storage() for tensor in tensors if isinstance(tensor, Tensor) and not tensor.is_sparse}


def written(node: fx.Node) -> set[Hashable] | None:
    """The storages that it may change. None if it may do anything, such as switching autocast or running a hook."""
    if node.op in ("placeholder", "get_attr", "output") or node.target in _ONLY_READ:
        return set()
    if "written" in node.meta:
        return storages(node.meta["written"])
    name, values = name_of(node), (*node.args, *node.kwargs.values())
    if name in _ASSIGNMENTS or (name.endswith("_") and not name.startswith("_")):
        return storages(values[:1])
    if not name or name.startswith("_") or "out" in node.kwargs or node.meta.get("example_value") is None:
        return None
    if "batch_norm" in name or name in ("instance_norm", "embedding"):
        return storages(values[1:])
    is_in_place = any(each is True for each in values) and example(node) is example(values[0])
    return storages(values[:1]) if is_in_place else set()


def ever_written(graph: fx.Graph) -> set[Hashable]:
    """The storages that any of its nodes may change."""
    changed: set[Hashable] = set()
    for node in graph.nodes:
        changed |= storages(node.all_input_nodes) if (own := written(node)) is None else own
    return changed


def can_run_last(group: Sequence[fx.Node]) -> bool:
    """Whether these nodes, which are in the graph's order, may all wait until the last one's turn."""
    reads: set[Hashable] = set()
    writes: set[Hashable] = set()
    node = group[0]
    while node is not group[-1]:
        changed = written(node)
        if node in group:
            reads |= storages(node.all_input_nodes)
            writes |= changed or set()
        elif changed is None or changed & reads or writes & storages(node.all_input_nodes):
            return False
        node = node.next
    return True


def has_true_examples(graph: fx.Graph) -> bool:
    """An operation that reshapes a tensor in place changes the examples of the nodes before it too."""
    return not any(name_of(node) in _CHANGES_METADATA for node in graph.nodes)
