"""The convolutions in a graph, each with the padding and the upsampling before it that its kernel can do."""

from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.nn import functional as F

from ckbuilder.torch import functional
from ckbuilder.torch.arguments import DTYPES, both_ends
from ckbuilder.torch.graph.nodes import arguments_of, can_run_last, example, name_of, number
from ckbuilder.torch.graph.steps import ACTIVATIONS
from ckbuilder.torch.graph.upsampling import find_upsampling
from ckbuilder.torch.interception import call_in_graph

_MODES = {"constant": "zeros", "replicate": "replicate", "reflect": "reflect", "circular": "circular"}


@dataclass
class Layer:
    nodes: list[fx.Node]
    """In the graph's order. The convolution is the last."""
    operands: tuple[Any, Any, Any]
    """The input, the weight and the bias."""
    settings: tuple[Any, ...] | None
    """As `fused.convolution` takes them. None for a `Linear`."""
    is_transposed: bool = False
    names: tuple[str, ...] = ()
    """What it has taken in, as a report shows it."""


def operands_of(node: fx.Node) -> dict[str, Any]:
    """The arguments of a converted layer's call, by name."""
    return arguments_of(getattr(functional, str(node.args[0])), node, skipped=1)


def find_layer(node: fx.Node) -> Layer | None:
    """At a convolution of a batch, or at a `Linear` that stands for a 1x1 one."""
    result = example(node)
    if result is None:
        return None
    if node.target is call_in_graph and (name := str(node.args[0])).startswith("conv"):
        given, rank = operands_of(node), int(name[-2])
        if result.dim() != rank + 2:  # Without a batch, batch norm takes another axis for the channels.
            return None
        operands, window = (given["input"], given["weight"], given["bias"]), [given["stride"], given["padding"]]
        if "transpose" in name:
            settings = True, rank, given["groups"], *window, given["dilation"], given["output_padding"]
            return Layer([node], operands, settings, is_transposed=True)
        layer = Layer([node], operands, (False, rank, given["groups"], *window, given["dilation"]))
        _take_resampling(layer, rank, given["padding"], result.requires_grad)
        return layer
    # In fp32 a product and a convolution follow different TF32 settings.
    if node.target is F.linear and len(node.args) == 3 and result.dtype in DTYPES[1:] and _is_on_pixels(node):
        x, weight, bias = node.args
        arrays = [example(each) for each in (x, weight, *([] if bias is None else [bias]))]
        if all(each is not None and each.dtype in DTYPES for each in arrays) and arrays[1].dim() == 2:
            return Layer([node], (x, weight, bias), None)
    return None


def permutes(node: fx.Node, order: tuple[int, ...]) -> bool:
    return name_of(node) == "permute" and node.args[1:] in (order, (order,), (list(order),))


def _is_on_pixels(node: Any) -> bool:
    """Whether only layer norms, activations and `Linear` layers lie between it and a move of channels to the end."""
    while node.target in (F.linear, F.layer_norm, F.dropout, *ACTIVATIONS) and node.args:
        node = node.args[0]
    return permutes(node, (0, 2, 3, 1))


def _take(layer: Layer, name: str, nodes: list[fx.Node]) -> bool:
    """Puts these nodes, which are in the graph's order, before the layer, if nothing else needs their results."""
    group, source = [*nodes, *layer.nodes], nodes[0].args[0]
    is_private = all(user in group for node in nodes for user in node.users)
    if example(source) is None or not is_private or not can_run_last(group):
        return False
    layer.nodes, layer.operands, layer.names = group, (source, *layer.operands[1:]), (name, *layer.names)
    return True


def _take_resampling(layer: Layer, rank: int, own_padding: Any, needs_gradients: bool) -> None:
    """The backward kernels of other padding than zeros, and of upsampling, would cost more than they save."""
    assert layer.settings is not None
    added, mode, factors = (0, 0) * rank, "zeros", (1,) * rank
    source = layer.operands[0]
    if (found := _padding(source, rank)) and (found[1] == "zeros" or not needs_gradients):
        is_unpadded = own_padding == "valid" or (own_padding != "same" and not any(both_ends(own_padding, rank)))
        if (found[1] == "zeros" or is_unpadded) and _take(layer, "padding", [source]):
            added, mode = found
    if not needs_gradients and (upsampling := find_upsampling(layer.operands[0], rank)):
        # Repeats of the first frame that the model leaves out are the same as some of its replicated padding.
        fits = not upsampling.omitted or (mode == "replicate" and number(added[0]) >= upsampling.omitted)
        if fits and _take(layer, "upsampling", upsampling.nodes):
            factors = upsampling.factors
            added = (int(number(added[0])) - upsampling.omitted, *added[1:]) if upsampling.omitted else added
    if layer.names:
        layer.settings = *layer.settings, added, mode, factors


def _padding(node: fx.Node, rank: int) -> tuple[tuple[Any, ...], str] | None:
    """What `pad` adds before and after each of the image's axes, and its mode."""
    if name_of(node) != "pad":
        return None
    given = arguments_of(F.pad, node)
    ends = given["pad"]
    if not isinstance(ends, tuple | list) or len(ends) > 2 * rank or given["value"] not in (None, 0):
        return None
    if not all(number(end) >= 0 for end in ends):
        return None
    ends = (*ends, *(0,) * (2 * rank - len(ends)))
    return tuple(ends[2 * axis + side] for axis in reversed(range(rank)) for side in (0, 1)), _MODES[given["mode"]]
