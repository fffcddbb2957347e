"""Has Inductor run our 2-D convolutions channels-last, as it runs PyTorch's own.

Only while it lowers the graph can a tensor's strides change without a copy, and without the program seeing it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ckbuilder.backends import torch_private as private

_registered: set[Any] = set()
_MOVES_AXES = (torch.ops.aten.permute.default, torch.ops.aten.view.default, torch.ops.aten.reshape.default)


def register(op: Any, names: Sequence[str]) -> None:
    """For an operator that has the arguments `shape` and `channels_last`. It does nothing before Inductor's import."""
    if op in _registered or (inductor := private.inductor_lowering()) is None:
        return
    from torch.fx.experimental.symbolic_shapes import has_free_symbols  # It imports SymPy.

    _registered.add(op)

    def arrange(node: fx.Node, *arguments: Any, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        given = dict(zip(names, arguments, strict=False))
        rank, values = len(given["shape"]), [each.meta["val"] for each in (node, *node.all_input_nodes)]
        is_static = not has_free_symbols(values)
        # Inductor keeps no other kind of graph channels-last, and its kernels that mix the two formats are slow.
        if rank == 4 and is_static and inductor.config.layout_optimization and not given["channels_last"]:
            given["channels_last"] = True
            _spread(node, getattr(inductor.current.graph, "nodes_prefer_channels_last", set()))
        axes = (1, *range(rank - 1, 1, -1), 0) if given["channels_last"] else range(rank - 1, -1, -1)
        order = [axes.index(axis) for axis in range(rank)]

        def arranged(tensor: Any) -> Any:
            return inductor.require_stride_order(tensor, order) if len(tensor.get_size()) == rank else tensor

        return inductor.tree_map_only(inductor.IRNode, arranged, tuple(given.values())), keywords

    inductor.make_fallback(op, arrange, warn=False)


def _spread(start: fx.Node, marked: Any) -> None:
    """Marks the later images and weights, so that those saved for the backward pass are channels-last too."""
    waiting: list[Any] = [start]
    while waiting:
        node = waiting.pop()
        has_image = any(
            isinstance(each, Tensor) and each.dim() == 4 for each in private.tree_leaves(node.meta.get("val"))
        )
        if has_image and node not in marked and node.target not in _MOVES_AXES:
            marked.add(node)
            waiting += [*node.users, node.args[1]] if node.target is start.target else node.users
