"""A norm with its epilogue, and the convolution before it, as one node for autograd."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ckbuilder.problem.expression import Name, Node, Number, parse_expression
from ckbuilder.torch import modes
from ckbuilder.torch.calls import Tensors, named_arrays
from ckbuilder.torch.convolution import PreparedLayer, differentiably
from ckbuilder.torch.kinds import Kinds, are_plain
from ckbuilder.torch.normalization import NormForm, normalize, normalize_backward
from ckbuilder.torch.operators import (
    adjoints_of,
    arranged,
    bias_gradient,
    convolve,
    convolve_gradient,
    convolve_with_statistics,
)
from ckbuilder.torch.running import Updates, move_statistics


class Routing(NamedTuple):
    """How gradients pass between a block and its neighbours, as `graph/gradients.py` decides."""

    passes_input: bool = False
    """Whether it also returns its input, and adds that one's gradient to its own."""
    masks_input_gradient: bool = False
    """Whether it then takes the sum through the ReLU that made its input."""
    gets_masked_gradient: bool = False
    """Whether the next block does so for its last ReLU."""


@dataclass(frozen=True)
class Block:
    form: NormForm
    momentum: float | None
    before_residual: str
    """The epilogue without its `ending`."""
    ending: tuple[str, ...]
    """The names of its steps from the residual on. In training that is at most the residual and a ReLU."""

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(has_running: bool, kind: str, groups: int, eps: float, momentum: float | None, *rest: Any) -> "Block":
        dtype, epilogue, before_residual, ending = rest
        form = NormForm(
            kind, groups, eps, "frozen" if has_running and momentum is None else "computed", dtype, epilogue
        )
        return Block(form, momentum, before_residual, ending)

    @cached_property
    def masks_by_result(self) -> bool:
        return "relu" in self.ending

    def backward_form(self, is_masked: bool = False) -> NormForm:
        """The result gives a last ReLU's mask, and stands in for the residual, on whose values no gradient depends."""
        masked = f"({self.before_residual} + residual) * step(y)"
        return self.form._replace(epilogue=masked if self.masks_by_result and not is_masked else self.before_residual)

    def statistics_groups(self, channels: int) -> int | None:
        """What to ask of `convolve_with_statistics`, or None if a convolution's statistics are of no use."""
        if self.form.statistics == "frozen":
            return None
        return {"batch": 0, "group": self.form.groups, "instance": channels}.get(self.form.kind)


class PreparedBlock:
    """If the tensors are plain, it is for their kind alone. Without a `layer`, the input goes straight to the norm."""

    def __init__(
        self,
        block: Block,
        layer: PreparedLayer | None,
        is_plain: bool,
        room: Sequence[int],
        is_given: bool,
        routing: Routing,
    ) -> None:
        self.block, self.layer, self.routing = block, layer, routing
        self._with_statistics: Callable[[Tensors], Any] | None = None
        is_forward = layer is not None and layer.form.direction == "forward"
        if layer and is_forward and (groups := block.statistics_groups(layer.form.shape[1])) is not None:
            epilogue, is_given = "acc" if layer.bias_dtype is None else "acc + bias", True
            self._with_statistics = convolve_with_statistics.bind(is_plain, groups, epilogue, *layer.form[1:-1])
        form = block.form._replace(statistics="given") if is_given else block.form
        self._normalize = normalize.bind(is_plain, room, *form)
        self._is_frozen = form.statistics == "frozen"

    def convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        """The result, followed by its mean and variance if the norm can use them."""
        if self._with_statistics:
            return self._with_statistics((input, weight) if bias is None else (input, weight, bias))
        return (self.layer.forward((input, weight, bias)),)  # type: ignore[union-attr]

    def normalize(self, x: Tensor, given: Tensors, arrays: Tensors, running: Tensors, updates: Updates | None) -> Any:
        """Gives y, the mean and the variance. The running ones move with the `updates`, or else at once."""
        given = running if self._is_frozen else given
        results = (*self._normalize((x, *given, *arrays)), *given)
        if running and not self._is_frozen:
            update = running, results[1], results[2], x.numel() // x.shape[1], self.block.momentum
            if updates:
                updates.statistics.append(update)
            else:
                move_statistics([update])
        return results


class _Gradients:
    """A block's backward pass, for (dy, the passed input's gradient, and what the forward pass has saved)."""

    def __init__(self, tensors: Tensors, is_plain: bool, prepared: PreparedBlock, needed: Sequence[bool]) -> None:
        block, layer, (dy, passed, input, weight, x, _, _, *arrays) = prepared.block, prepared.layer, tensors
        self._needed, self._layer, wanted = needed, layer, tuple(needed[3 : 3 + len(arrays)])
        self._channels_last = x.stride(1) == 1
        self._dy_is_ready = arranged(dy, self._channels_last) is dy
        form = block.backward_form(prepared.routing.gets_masked_gradient)
        count = len(parse_expression(form.epilogue, "acc").names)
        self._normalize, self._used = normalize_backward.bind(is_plain, wanted[:count], *form), slice(4, 7 + count)
        # For each array, where its gradient is among the norm's results. One that the epilogue lacks is the residual.
        positions = itertools.count(1)
        self._sources = [
            (next(positions) if i < count else -1, i < count and arrays[i].dim() not in (1, x.dim())) if own else None
            for i, own in enumerate(needed[3:])
        ]
        if layer is None:
            return
        bind = partial(convolve.bind, is_plain)
        self._adjoints = adjoints_of((input, weight, x), bind, layer.form, layer.weight_dtype)
        if passed is not None:
            masks = prepared.routing.masks_input_gradient
            epilogue, self._epilogue_arrays = ("(acc + residual) * step(y)", 2) if masks else ("acc + residual", 1)
            self._adding = convolve_gradient.bind(is_plain, epilogue, input.shape, *layer.form[2:-1])
        # The mean of a channel takes out the convolution's bias, whose gradient is therefore zero.
        self._cancels_bias = block.form.kind in ("batch", "instance") and block.form.statistics != "frozen"

    def run(self, tensors: Tensors, bias: Any) -> list[Any]:
        dy, passed, input, weight = tensors[:4]
        dy = dy if self._dy_is_ready else arranged(dy, self._channels_last)
        results = (*self._normalize((dy, *tensors[self._used])), dy)
        dx, needed = results[0], self._needed
        found: list[Any] = [None if self._layer else dx, None, None]
        if self._layer:
            operands, ((for_input, a, b), (for_weight, c, d)) = (input, weight, dx), self._adjoints
            # The input's gradient comes last, so that the next block finds it in L2.
            if needed[1]:
                found[1] = for_weight((operands[c], operands[d], None))
            if needed[0] and passed is not None:
                found[0] = self._adding((dx, weight, passed, input)[: 2 + self._epilogue_arrays])
            elif needed[0]:
                found[0] = for_input((operands[a], operands[b], None))
            if needed[2] and self._cancels_bias:
                found[2] = torch.zeros_like(bias)
            elif needed[2]:
                found[2] = bias_gradient(dx, self._layer.form, bias.dtype)
        return found + [each and (results[each[0]][0] if each[1] else results[each[0]]) for each in self._sources]


_GRADIENTS = Kinds(lambda tensors, *constants: _Gradients(tensors, True, *constants))


class CkBlock(torch.autograd.Function):
    """Its `state` is the prepared block, the running statistics, their `Updates`, and the weight if it is cast."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], input: Tensor, weight: Any, bias: Any, *arrays: Tensor) -> Any:
        prepared, running, updates, staged = state
        ctx.prepared, ctx.parameters = prepared, (weight, bias)
        if layer := prepared.layer:
            if staged is None or not layer.weight_is_arranged:
                staged = weight if layer.weight_is_ready else layer.weight(weight)
            x, *given = prepared.convolve(input, staged, bias)
        else:
            x, given = input, []
        y, mean, variance = prepared.normalize(x, given, arrays, running, updates)
        if prepared.block.ending:
            arrays = (*arrays[:-1], y, y) if prepared.block.masks_by_result else arrays[:-1]
        ctx.save_for_backward(input if layer else None, staged, x, mean, variance, *arrays)
        return (y, input) if prepared.routing.passes_input else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor, passed: Tensor | None = None) -> tuple[Tensor | None, ...]:
        prepared, needed, tensors = ctx.prepared, ctx.needs_input_grad[1:], (dy, passed, *ctx.saved_tensors)
        gradients = None if torch.is_grad_enabled() else _GRADIENTS.find(tensors, (prepared, needed), prepared)
        if gradients is None:
            if torch.is_grad_enabled() or not are_plain(tensors[:2]) or modes.foreign(modes.active()):
                return None, *_with_pytorch(prepared, ctx.parameters, tensors, needed)
            gradients = _Gradients(tensors, False, prepared, needed)
        return None, *gradients.run(tensors, ctx.parameters[1])


def _with_pytorch(prepared: PreparedBlock, parameters: Tensors, tensors: Tensors, needed: Sequence[bool]) -> list[Any]:
    """The gradients by PyTorch's operators, for a second derivative, or for a tool that has to see them."""
    layer, (dy, passed, input, _, x, mean, variance, *arrays) = prepared.layer, tensors
    is_recorded, form = torch.is_grad_enabled(), prepared.block.backward_form()
    operands = input if layer else x, *parameters
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        # Aliases keep apart the gradients of a tensor that is passed twice.
        inputs = [None if each is None else each.view_as(each) for each in (*operands, *arrays)]
        # This ReLU changes no value. It masks every gradient on its way to the block before, which counts on that.
        masks = prepared.routing.masks_input_gradient
        source: Any = F.relu(inputs[0]) if masks else inputs[0]  # type: ignore[arg-type]
        x = (differentiably((source, *inputs[1:3]), layer) if layer else source).float()
        if form.statistics == "frozen":
            acc = F.batch_norm(x, mean.float(), variance.float(), eps=form.eps)
        else:
            acc = _NORMS[form.kind](x, form)
        named = named_arrays(form.epilogue, inputs[3:], x.dim())
        columns = {name: x.view(-1, *[1] * (acc.dim() - 2)) if x.dim() == 1 else x for name, x in named.items()}
        y = _evaluate(parse_expression(form.epilogue, "acc").tree, {"acc": acc, **columns})
        chosen: list[Any] = [each for each, is_needed in zip(inputs, needed, strict=False) if is_needed]
        found = iter(torch.autograd.grad(y, chosen, dy.to(y.dtype), create_graph=is_recorded) if chosen else ())
    gradients: list[Any] = [next(found) if is_needed else None for _, is_needed in zip(inputs, needed, strict=False)]
    if passed is not None and needed[0]:
        gradients[0] = gradients[0] + (passed * (input > 0) if masks else passed)
    return gradients + [dy] * (len(needed) - len(gradients))


_NORMS: dict[str, Any] = {
    "batch": lambda x, form: F.batch_norm(x, None, None, training=True, eps=form.eps),
    "group": lambda x, form: F.group_norm(x.contiguous(), form.groups, eps=form.eps),
    "instance": lambda x, form: F.instance_norm(x, eps=form.eps),
    "layer": lambda x, form: F.layer_norm(x.movedim(1, -1), x.shape[1:2], eps=form.eps).movedim(-1, 1),
    "rms": lambda x, form: x * (x.square().mean(1, keepdim=True) + form.eps).rsqrt(),
}
_FUNCTIONS: dict[str, Any] = {
    "clamp": F.hardtanh,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "step": lambda x: x > 0,
}


def _evaluate(node: Node, values: Mapping[str, Tensor]) -> Any:
    if isinstance(node, Name | Number):
        return values[node.name] if isinstance(node, Name) else node.value
    function = _FUNCTIONS.get(node.function) or getattr(torch, node.function, None) or getattr(F, node.function)
    return function(*(_evaluate(each, values) for each in node.arguments))
