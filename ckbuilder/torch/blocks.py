"""A norm with its epilogue, and the convolution before it, as one node for autograd."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F

from ckbuilder.problem.expression import Name, Node, Number, parse_expression
from ckbuilder.torch import modes
from ckbuilder.torch.calls import Tensors, named_arrays
from ckbuilder.torch.convolution import PreparedLayer, differentiably
from ckbuilder.torch.kinds import are_plain
from ckbuilder.torch.normalization import NormForm, normalize, normalize_backward
from ckbuilder.torch.operators import arranged
from ckbuilder.torch.running import Update, Updates

Buffers: TypeAlias = tuple[Tensors, Updates | None]
"""A norm's running mean and variance, if any, and where their update is to wait, if it may."""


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

    @cached_property
    def backward_form(self) -> NormForm:
        """The result gives a last ReLU's mask, and stands in for the residual, on whose values no gradient depends."""
        masked = f"({self.before_residual} + residual) * step(y)"
        return self.form._replace(epilogue=masked if self.masks_by_result else self.before_residual)

    @cached_property
    def _with_given_statistics(self) -> NormForm:
        return self.form._replace(statistics="given")

    def statistics_groups(self, channels: int) -> int | None:
        """What to ask of `convolve_with_statistics`, or None if a convolution's statistics are of no use."""
        if self.form.statistics == "frozen":
            return None
        return {"batch": 0, "group": self.form.groups, "instance": channels}.get(self.form.kind)

    def normalize(
        self, x: Tensor, buffers: Buffers, arrays: Tensors, room: Sequence[int] = (), given: Tensors = ()
    ) -> Tensors:
        """Gives y, the mean and the variance, and moves the running ones. Those of `x` may be `given`."""
        kept, updates = buffers
        if self.form.statistics == "frozen":
            return *normalize(x, [*kept, *arrays], room, *self.form), *kept
        form = self._with_given_statistics if given else self.form
        y, *computed = normalize(x, [*given, *arrays], room, *form)
        mean, variance = given or computed
        if kept and self.momentum is not None:
            with nullcontext(updates) if updates else Updates() as pending:
                pending.statistics.append(Update(kept, mean, variance, x.numel() // x.shape[1], self.momentum))
        return y, mean, variance


class CkBlock(torch.autograd.Function):
    """Without a `layer`, the input goes straight to the norm."""

    @staticmethod
    def forward(ctx: Any, block: Block, layer: PreparedLayer | None, buffers: Buffers, *tensors: Any) -> Tensor:
        input, weight, bias, *arrays = tensors
        x = input
        kept: Tensors = None, None
        given: Tensors = ()
        if layer:
            kept = input, weight if layer.weight_is_ready else layer.weight(weight)
            x, *given = layer.with_statistics((*kept, bias), block.statistics_groups(layer.form.shape[1]))
        y, mean, variance = block.normalize(x, buffers, arrays, given=given)
        if block.ending:
            arrays[-1:] = [y, y] if block.masks_by_result else []
        ctx.block, ctx.layer, ctx.parameters = block, layer, (weight, bias)
        ctx.save_for_backward(*kept, x, mean, variance, *arrays)
        result: Tensor = y
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        block, layer, (input, weight, x, mean, variance, *arrays) = ctx.block, ctx.layer, ctx.saved_tensors
        needed = ctx.needs_input_grad[3:]
        wanted = needed[3 : 3 + len(arrays)]
        if torch.is_grad_enabled() or not are_plain([dy]) or modes.foreign(modes.active()):
            found = _with_pytorch(
                block, layer, (input if layer else x, *ctx.parameters), mean, variance, arrays, dy, needed
            )
        else:
            dx, *given = normalize_backward(
                arranged(dy, x.stride(1) == 1), [x, mean, variance, *arrays], wanted, *block.backward_form
            )
            found = [dx, None, None]
            if layer:
                # The mean of a channel takes out the convolution's bias, whose gradient is therefore zero.
                cancels = needed[2] and block.form.kind in ("batch", "instance") and block.form.statistics != "frozen"
                found = [*layer.gradients(input, weight, dx, (*needed[:2], needed[2] and not cancels))]
                found[2] = torch.zeros_like(ctx.parameters[1]) if cancels else found[2]
            for array, is_wanted in zip(arrays, wanted, strict=False):
                found.append(_shaped(given.pop(0), array) if is_wanted else None)
        return None, None, None, *found, *[dy] * (len(needed) - len(found))


def _shaped(gradient: Tensor, array: Tensor) -> Tensor:
    return gradient if gradient.dim() == array.dim() else gradient[0]


def _with_pytorch(
    block: Block,
    layer: PreparedLayer | None,
    operands: Tensors,
    mean: Tensor,
    variance: Tensor,
    arrays: Tensors,
    dy: Tensor,
    needed: Sequence[bool],
) -> list[Any]:
    """The gradients by PyTorch's operators, for a second derivative, or for a tool that has to see them."""
    is_recorded, form = torch.is_grad_enabled(), block.backward_form
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        # Aliases keep apart the gradients of a tensor that is passed twice.
        inputs = [None if each is None else each.view_as(each) for each in (*operands, *arrays)]
        x = (differentiably(inputs[:3], layer) if layer else inputs[0]).float()  # type: ignore[union-attr]
        if form.statistics == "frozen":
            acc = F.batch_norm(x, mean.float(), variance.float(), eps=form.eps)
        else:
            acc = _NORMS[form.kind](x, form)
        named = named_arrays(form.epilogue, inputs[3:], x.dim())
        columns = {name: x.view(-1, *[1] * (acc.dim() - 2)) if x.dim() == 1 else x for name, x in named.items()}
        y = _evaluate(parse_expression(form.epilogue, "acc").tree, {"acc": acc, **columns})
        chosen: list[Any] = [each for each, is_needed in zip(inputs, needed, strict=False) if is_needed]
        found = iter(torch.autograd.grad(y, chosen, dy.to(y.dtype), create_graph=is_recorded) if chosen else ())
    return [next(found) if is_needed else None for _, is_needed in zip(inputs, needed, strict=False)]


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
