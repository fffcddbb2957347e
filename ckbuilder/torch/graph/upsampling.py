"""The ways in which models repeat an image's pixels."""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional as F

from ckbuilder.torch.arguments import per_axis
from ckbuilder.torch.graph.nodes import arguments_of, example, name_of, number
from ckbuilder.torch.graph.steps import CASTS

_FRAMES = 2
"""A video's axis of time."""


class Upsampling(NamedTuple):
    nodes: list[fx.Node]
    """In the graph's order. The first one's first argument is the stored image."""
    factors: tuple[int, ...]
    omitted: int = 0
    """How many repeats of the first frame the result lacks."""


def find_upsampling(last: fx.Node, rank: int) -> Upsampling | None:
    return _causal(last) if rank == 3 and name_of(last) == "cat" else _nearest(last, rank)


def _nearest(last: fx.Node, rank: int) -> Upsampling | None:
    """`interpolate` by whole factors. Some models call it in float32, which changes no value."""
    nodes = [last]
    if name_of(last) in CASTS and example(last.args[0]) is not None:
        middle: Any = last.args[0]
        first: Any = middle.args[0] if middle.args else None
        if example(first) is not None and name_of(first) == "float":
            nodes = [first, middle, last]
    node, source = nodes[len(nodes) // 2], nodes[0].args[:1]
    if name_of(node) != "interpolate" or not source or example(source[0]) is None:
        return None
    given, before, after = arguments_of(F.interpolate, node), example(source[0]), example(last)
    scales = given["scale_factor"]
    scales = scales if isinstance(scales, tuple | list) else [scales] * rank
    is_whole = all(isinstance(each, int | float) and each >= 1 and each == int(each) for each in scales)
    if not is_whole or given["mode"] not in ("nearest", "nearest-exact") or before.dim() != rank + 2:
        return None
    if before.dtype is not after.dtype or before.device != after.device:
        return None
    return Upsampling(nodes, per_axis([*map(int, scales)], rank, "scale_factor", 1))


def _causal(cat: fx.Node) -> Upsampling | None:
    """A causal video model splits off the first frame, and repeats only the others in time."""
    given = arguments_of(lambda tensors, dim=0, axis=None, out=None: None, cat)
    if given["dim"] != _FRAMES or not isinstance(given["tensors"], tuple | list) or len(given["tensors"]) != 2:
        return None
    unsqueeze, last = given["tensors"]
    if not _calls(unsqueeze, "unsqueeze", _FRAMES):
        return None
    first, others = _nearest(unsqueeze.args[0], 2), _nearest(last, 3)
    if first is None or others is None or first.factors != others.factors[1:]:
        return None
    squeeze: Any = first.nodes[0].args[0]
    rest: Any = others.nodes[0].args[0]
    copies = [rest] if _calls(rest, "contiguous") else []
    parts: list[Any] = (
        [squeeze.args[0], rest.args[0] if copies else rest] if _calls(squeeze, "squeeze", _FRAMES) else []
    )
    split: Any = parts[0].args[0] if parts and parts[0].args else None
    if not parts or not all(_calls(part, "getitem", i) and part.args[0] is split for i, part in enumerate(parts)):
        return None
    if not _splits_off_a_frame(split):
        return None
    nodes = [split, *parts, squeeze, *first.nodes, unsqueeze, *copies, *others.nodes, cat]
    return Upsampling(sorted(nodes), others.factors, others.factors[0] - 1)


def _calls(node: Any, name: str, *further: Any) -> bool:
    """Whether it calls this function with one value and these further arguments."""
    return isinstance(node, fx.Node) and name_of(node) == name and (*node.args[1:], *node.kwargs.values()) == further


def _splits_off_a_frame(node: fx.Node) -> bool:
    if name_of(node) != "split" or not node.args:
        return False
    given = arguments_of(torch.split, node)
    sizes = given["split_size_or_sections"]
    return given["dim"] == _FRAMES and isinstance(sizes, tuple | list) and len(sizes) == 2 and number(sizes[0]) == 1
