"""Registers an operator with PyTorch, and gives each call the shortest path that is correct for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _has_storage,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from ckbuilder.torch.calls import Call

_LIBRARY = torch.library.Library("ckbuilder", "DEF")  # type: ignore[no-untyped-call]
_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Operator:
    schema: str
    allocate: Callable[..., Tensor]
    """The empty result, from the operator's arguments."""
    prepare: Callable[..., Call]
    tensors: int
    """How many of the arguments, from the first, are tensors or None."""
    backward: Callable[..., tuple[Tensor | None, ...]] | None = None
    """From (which gradients are needed, the result's gradient, *arguments) to those of the leading arguments."""
    tangent: Callable[..., Tensor] | None = None
    """From (the operator, the leading arguments' tangents, *arguments) to the result's tangent."""


OPERATORS: dict[Any, Operator] = {}
"""By their overloads in `torch.ops.ckbuilder`."""


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def register(operator: Operator) -> Callable[..., Tensor]:
    """The dispatcher costs more than a launch, so the returned function enters it only if something is watching."""
    allocate, prepare, count = operator.allocate, operator.prepare, operator.tensors

    def run(*arguments: Any) -> Tensor:
        out = allocate(*arguments)
        instance, operands, named = prepare(*arguments)
        instance.run(*operands, out=out, **named)
        return out

    name = _LIBRARY.define(operator.schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    op = getattr(torch.ops.ckbuilder, name).default
    torch.library.register_fake(op, allocate, lib=_LIBRARY)
    OPERATORS[op] = operator

    def call(*arguments: Any) -> Tensor:
        path = op
        if not torch.compiler.is_compiling():
            if is_transformed():
                path = transformed
            elif not (_len_torch_dispatch_stack() or _is_torch_function_mode_enabled() or _get_tracing_state()):
                path = run
                for tensor in arguments[:count]:
                    if tensor is not None:
                        if type(tensor) not in _PLAIN or tensor.is_meta or not _has_storage(tensor):
                            path = op
                            break
                        if tensor.requires_grad and torch.is_grad_enabled():
                            path = recorded
        result: Tensor = path(*arguments)
        return result

    recorded, transformed = (op, op) if operator.backward is None else _differentiate(operator, op, run, call)
    return call


def _differentiate(
    operator: Operator, op: Any, run: Callable[..., Tensor], call: Callable[..., Tensor]
) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Gives `op` its derivative, and returns the forms of it for eager autograd and for `torch.func`."""
    count, gradients_of, tangent_of = operator.tensors, operator.backward, operator.tangent
    assert gradients_of is not None and tangent_of is not None

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.constants = inputs[count:]

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        gradients = gradients_of(needed, gradient, *ctx.saved_tensors, *ctx.constants)
        return gradients + (None,) * (len(needed) - len(gradients))

    def forward(ctx: Any, *arguments: Any) -> Tensor:
        save(ctx, arguments, None)
        return run(*arguments)

    def save_for_both(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        save(ctx, (*inputs[:count], *inputs[count]()), output)
        ctx.save_for_forward(*inputs[:count])

    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        return tangent_of(call, tangents, *ctx.saved_tensors, *ctx.constants)

    def function(**methods: Callable[..., Any]) -> Any:
        members = {name: staticmethod(method) for name, method in methods.items()}
        name = f"Ck{op.__name__.partition('.')[0].title().replace('_', '')}"
        return type(name, (torch.autograd.Function,), members | {"generate_vmap_rule": True})

    torch.library.register_autograd(op, backward, setup_context=save, lib=_LIBRARY)
    # `torch.func` needs `setup_context`, which makes `apply` several times slower. It would also take tuples apart,
    # so the constants travel in a closure.
    general = function(
        forward=lambda *given: op(*given[:count], *given[count]()),
        setup_context=save_for_both,
        backward=backward,
        jvp=jvp,
    )
    return (
        function(forward=forward, backward=backward).apply,
        lambda *arguments: general.apply(*arguments[:count], lambda: arguments[count:]),
    )
