"""The norms in a graph."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from ckbuilder.torch.arguments import DTYPES
from ckbuilder.torch.graph.nodes import are_constants, arguments_of, example, name_of, number, only_user
from ckbuilder.torch.graph.steps import is_array

_TINY_NORM = 1e-12
"""`normalize` clamps the norm, and an RMS norm adds eps. They differ only for norms as small as eps."""


@dataclass
class Norm:
    nodes: list[fx.Node]
    input: fx.Node
    kind: str
    eps: float
    channels_first: bool = True
    groups: int = 1
    text: str = "acc"
    """Its own weight and bias as an epilogue, whose `arrays` they are."""
    arrays: list[fx.Node] = field(default_factory=list)
    running: tuple[fx.Node, ...] = ()
    """The running mean and variance."""
    momentum: float | None = None
    """How far those move towards the batch's. With None they are used in place of the batch's."""

    @property
    def name(self) -> str:
        return "RMS norm" if self.kind == "rms" else f"{self.kind} norm"


def find_norm(node: fx.Node) -> Norm | None:
    name = name_of(node)
    if name not in ("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm", "normalize"):
        return None
    function = getattr(F, name)
    if node.target not in (function, torch.rms_norm):  # PyTorch's other functions of these names take other arguments.
        return None
    given = arguments_of(function, node)
    x, kind, eps = example(given["input"]), name.removesuffix("_norm"), given["eps"]
    if x is None or x.dtype not in DTYPES or not 3 <= x.dim() <= 5 or x.numel() == 0:
        return None
    if kind == "rms" and eps is None:  # Releases and devices differ in what that stands for.
        eps = torch.finfo(torch.float32).eps if x.dtype is torch.float32 else None
    if not are_constants([eps]) or eps < 0:
        return None
    norm = Norm([node], given["input"], kind, float(eps))
    if not _READERS[kind](norm, given, x):
        return None
    for key, text in (("weight", "{} * gamma"), ("bias", "{} + beta")):
        if given.get(key) is not None:
            norm.text = norm.text.join(text.split("{}"))
            norm.arrays.append(given[key])
    if not all(is_array(each, x) for each in (*norm.arrays, *norm.running)):
        return None
    if name_of(cast := norm.input) == "float" and only_user(cast) and is_array(cast.args[0], x):
        norm.nodes, norm.input = [cast, node], cast.all_input_nodes[0]
    return norm


def _read_batch_norm(norm: Norm, given: dict[str, Any], x: Any) -> bool:
    running = given["running_mean"], given["running_var"]
    if running != (None, None):
        norm.running, norm.momentum = running, given["momentum"] if given["training"] else None
    return isinstance(given["training"], bool) and are_constants([given["momentum"]])


def _read_group_norm(norm: Norm, given: dict[str, Any], x: Any) -> bool:
    norm.groups = int(number(given["num_groups"]))
    return True


def _read_instance_norm(norm: Norm, given: dict[str, Any], x: Any) -> bool:
    return given["use_input_stats"] is True and given["running_mean"] is given["running_var"] is None


def _read_layer_norm(norm: Norm, given: dict[str, Any], x: Any) -> bool:
    """Sequences of tokens are left to PyTorch, since no convolution is near."""
    norm.channels_first = False
    return x.dim() > 3 and isinstance(shape := given["normalized_shape"], tuple | list) and len(shape) == 1


def _read_normalize(norm: Norm, given: dict[str, Any], x: Any) -> bool:
    axis = given["dim"]
    if given["p"] != 2 or given["out"] is not None or norm.eps > _TINY_NORM or axis not in (1, -1, x.dim() - 1):
        return False
    channels = int(x.shape[axis])
    norm.kind, norm.channels_first = "rms", axis == 1
    norm.eps, norm.text = norm.eps**2 / channels, f"acc * {channels**-0.5}"
    return bool(x.dim() > 3)


_READERS = {
    "batch": _read_batch_norm,
    "group": _read_group_norm,
    "instance": _read_instance_norm,
    "layer": _read_layer_norm,
    "rms": _read_layer_norm,
    "normalize": _read_normalize,
}
