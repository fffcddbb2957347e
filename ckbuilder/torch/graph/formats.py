"""Keeps a graph's images channels-last between our kernels, and gives stock's strides to all that could tell.

A value is *loose* if its strides may differ from those that the unfused model would give it.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from torch import Tensor, fx

from ckbuilder.torch import fused
from ckbuilder.torch.graph.nodes import arguments_of, example, has_true_examples, name_of, only_user, storages, written
from ckbuilder.torch.graph.steps import ACTIVATIONS, CASTS, does_nothing

_CONVOLUTIONS = fused.convolution, fused.block
_OURS = (*_CONVOLUTIONS, fused.norm, fused.linear)
_MAY_COPY = {"reshape", "flatten", "contiguous", "view"}
"""Whether these return a view depends on the strides."""
_ARITHMETIC = "add sub mul div truediv iadd isub imul itruediv add_ sub_ mul_ div_ neg pow square sqrt rsqrt exp clamp"
_VIEWS = "getitem split chunk unbind narrow squeeze unsqueeze unflatten permute transpose movedim"
_OTHERS = "cat concat stack clone zeros_like pad interpolate linear mean sum size dim numel"
_POOLS = [f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (2, 3)]
_IGNORE_STRIDES = {*f"{_ARITHMETIC} {_VIEWS} {_OTHERS}".split(), *_POOLS, *_MAY_COPY, *CASTS}


def _ignores_strides(node: fx.Node) -> bool:
    """Whether it gives the same values for any strides. A random mask does not, since it is drawn in memory's order."""
    name = name_of(node)
    if name == "getattr":
        return node.args[1] == "shape"
    if name == "view" and getattr(example(node), "dtype", None) is not getattr(example(node.args[0]), "dtype", 0):
        return False
    if "pool" in name and example(node) is None:  # It returns indices too.
        return False
    is_listed = name in _IGNORE_STRIDES and "out" not in node.kwargs and "memory_format" not in node.kwargs
    return is_listed or node.target in _OURS or node.target in ACTIVATIONS or does_nothing(node)


class _Memory:
    """Which storages are written, and which have to have stock's strides. All views of a storage share its fate."""

    def __init__(self, nodes: list[fx.Node]) -> None:
        self.written: set[Hashable] = set()
        self.strictly_read: dict[Hashable, set[fx.Node]] = defaultdict(set)
        """The values in each storage that a node reads whose result may depend on their strides."""
        for node in nodes:
            changed = written(node)
            self.written |= storages(node.all_input_nodes) if changed is None else changed
            for value in () if _ignores_strides(node) else node.all_input_nodes:
                self._pin(value)
        for node in nodes:
            if name_of(node) in _MAY_COPY and self.written & storages([node, node.args[0]]):
                self._pin(node.all_input_nodes[0])

    def _pin(self, value: fx.Node) -> None:
        for storage in storages([value]):
            self.strictly_read[storage].add(value)

    def is_pinned(self, value: fx.Node) -> bool:
        return not storages([value]).isdisjoint(self.strictly_read)

    def may_have_two_copies(self, value: fx.Node) -> bool:
        """Whether the nodes that ignore strides can go on reading the loose value."""
        return all(
            each not in self.written and self.strictly_read.get(each, {value}) == {value} for each in storages([value])
        )


def keep_channels_last(graph: fx.Graph) -> None:
    """For a graph whose chains are fused."""
    if not has_true_examples(graph):
        return
    nodes: list[fx.Node] = list(graph.nodes)
    memory = _Memory(nodes)
    leads_to_a_convolution: set[fx.Node] = set()
    for node in reversed(nodes):
        users = node.users if memory.may_have_two_copies(node) or not memory.is_pinned(node) else ()
        if any(each.target in _CONVOLUTIONS or each in leads_to_a_convolution for each in users):
            leads_to_a_convolution.update([node] if _ignores_strides(node) else [])

    loose: set[fx.Node] = set()
    mispredicted = _after_group_norms(nodes)
    for node in nodes:
        bases = [each for each in node.all_input_nodes if storages([each]) & storages([node])]
        is_loose = any(each in loose for each in bases or node.all_input_nodes) or node.target is fused.norm
        is_loose |= node.meta.get("changes_format", False)
        if node.target in _CONVOLUTIONS and example(node).dim() > 3 and (is_loose or node in leads_to_a_convolution):
            node.kwargs, is_loose = {"channels_last": True}, True
        if not is_loose or not storages([node]):
            continue
        _adapt(node, memory, loose)
        if bases or not memory.is_pinned(node) or _restore(graph, node, memory, node in mispredicted):
            loose.add(node)


def _is_channels_last(value: fx.Node) -> bool:
    tensor = example(value)
    return tensor is not None and tensor.dim() > 3 and _order(tensor) == [0, *range(2, tensor.dim()), 1]


def _order(tensor: Tensor) -> list[int]:
    """Its axes from the slowest. A dense tensor's axis of one element has the stride of the axis before it."""
    return sorted(range(tensor.dim()), key=lambda axis: (-tensor.stride()[axis], bool(tensor.shape[axis] == 1)))


def _after_group_norms(nodes: list[fx.Node]) -> set[fx.Node]:
    """Values whose examples may be channels-last though stock's are not, in a model that is channels-first.

    On a GPU, and for a single image that was reshaped from tokens, PyTorch's group norm gives a contiguous result.
    """
    found: set[fx.Node] = set()
    for node in nodes:
        constants: Any = node.args[4] if node.target in (fused.norm, fused.block) else [None]
        is_doubtful = constants[0] == "group" and (example(node).is_cuda or example(node).shape[0] == 1)
        if is_doubtful or found.intersection(node.all_input_nodes):
            found.add(node)
    return set() if found and any(node.op == "placeholder" and _is_channels_last(node) for node in nodes) else found


def _adapt(node: fx.Node, memory: _Memory, loose: set[fx.Node]) -> None:
    """Keeps a node from failing on loose inputs, or from changing their format."""
    name = name_of(node)
    if name == "view":
        node.target = "reshape"
    elif name == "contiguous":
        node.op, node.target = "call_function", fused.unchanged
    elif name in ("cat", "concat") and example(node).dim() in (4, 5):
        given = arguments_of(lambda tensors, dim=0, axis=None: None, node)
        if isinstance(given["tensors"], tuple | list) and isinstance(given["dim"], int) and given["axis"] is None:
            parts, axis = tuple(given["tensors"]), given["dim"] % example(node).dim()
            if all(example(each).dim() == example(node).dim() for each in parts):
                node.target, node.args, node.kwargs = (
                    fused.cat,
                    (parts, axis, _make_room(node, parts, axis, memory, loose)),
                    {},
                )


def _make_room(cat: fx.Node, parts: tuple[Any, ...], axis: int, memory: _Memory, loose: set[fx.Node]) -> int | None:
    """Has one part's norm write straight into the concatenation, and returns which. The others' sizes get a guard."""
    result = example(cat)
    if result.requires_grad or not 1 <= axis <= result.dim() - 3 or memory.written & storages([cat]):
        return None
    for position, part in enumerate(parts):
        is_norm = part.target is fused.norm and part.args[1] and not part.kwargs and part.args[4][4] is result.dtype
        is_free = parts.count(part) == 1 and not memory.written & storages([part]) and not memory.is_pinned(part)
        if is_norm and is_free and part.args[0] in loose:
            sizes = [0 if each is part else int(example(each).shape[axis]) for each in parts]
            part.kwargs = {"room": (axis, sum(sizes[:position]), sum(sizes[position:]))}
            return position
    return None


def _restore(graph: fx.Graph, node: fx.Node, memory: _Memory, is_mispredicted: bool) -> bool:
    """Adds a copy with stock's strides. Returns whether some nodes still read the loose value."""
    result = example(node)
    order = [*range(result.dim())] if is_mispredicted and _is_channels_last(node) else _order(result)
    if name_of(node) == "clone" and (only_user(node) or not memory.may_have_two_copies(node)):
        node.op, node.target, node.args, node.kwargs = "call_function", fused.copied, (node.args[0], order), {}
        return False
    with graph.inserting_after(node):
        restored = graph.call_function(fused.restored, (node, order))
    restored.meta["example_value"] = result
    keeps = memory.may_have_two_copies(node)
    node.replace_all_uses_with(restored, lambda user: user is not restored and not (keeps and _ignores_strides(user)))
    return keeps
