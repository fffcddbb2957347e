"""Registers an operator with PyTorch, and gives each call the shortest path that is correct for it."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckbuilder.backends import torch_private as private
from ckbuilder.backends.torch_private import any_requires_grad, is_transformed
from ckbuilder.errors import ArgumentError
from ckbuilder.torch import lowering
from ckbuilder.torch.calls import Request, Tensors
from ckbuilder.torch.kinds import Kinds, Launcher, Run

LIBRARY: Any = torch.library.Library("ckbuilder", "DEF")  # type: ignore[no-untyped-call]

OPERATORS: dict[Any, "Operator"] = {}
"""By their overloads in `torch.ops.ckbuilder`."""


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator that makes its own calls of instances. It always goes through PyTorch's dispatcher."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.ckbuilder, name).default
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    return operator


class Operator:
    """Its first `tensors` arguments are tensors or None, but for the last, which may be a list of tensors.

    `empty` and `request` take (the tensors, *the constants). `backward` goes from (which gradients are needed, the
    result's gradient, *arguments) to the tensors' gradients, and `tangent` from (the operator, the tensors' tangents,
    *arguments) to the result's.
    """

    def __init__(
        self,
        schema: str,
        tensors: int,
        empty: Callable[..., Any],
        request: Callable[..., Request],
        backward: Callable[..., tuple[Tensor | None, ...]] | None = None,
        tangent: Callable[..., Tensor] | None = None,
    ) -> None:
        self._count, self.empty, self.request = tensors, empty, request
        self._list_position = tensors - 1 if "Tensor[] arrays" in schema else None
        self._launchers = Kinds(lambda _, *constants: self.launcher(*constants))
        name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.op: Any = getattr(torch.ops.ckbuilder, name).default
        # The dispatcher costs more than a launch. Compiled code calls the overload, so that gets the shortcut too.
        # This changes the overload's hash, so it has to come before anything takes it for a key.
        self._dispatch = private.bypass_dispatcher(self.op, self._shortcut)
        OPERATORS[self.op] = self
        self._names = tuple(re.findall(r"(\w+)(?:=\w+)?[,)]", schema))
        LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self._fake, lib=LIBRARY)
        self._recorded = self._transformed = self._dispatch
        if backward and tangent:
            self._differentiate(name, backward, tangent)

    def __call__(self, *arguments: Any) -> Tensor:
        call: Callable[..., Tensor] = self.op
        if torch.compiler.is_dynamo_compiling():
            if is_transformed():  # A graph would lose the tangent, so this breaks the graph.
                call = torch.compiler.disable(self._transformed)  # type: ignore[no-untyped-call]
        elif private.is_jit_tracing():
            raise ArgumentError("torch.jit.trace cannot record ckbuilder's functions: use enable(), or torch.export")
        elif is_transformed():
            call = self._transformed
        return call(*arguments)

    def _fake(self, *arguments: Any) -> Any:
        # Inductor takes seconds to import, and asks for an operator's shapes before it lowers it.
        if "channels_last" in self._names:
            lowering.register(self.op, self._names)
        return self.empty(arguments[: self._count], *arguments[self._count :])

    def _shortcut(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords and tuple(keywords) == self._names[len(arguments) :]:  # Inductor names those that have defaults.
            arguments, keywords = (*arguments, *keywords.values()), {}
        if not keywords and len(arguments) > self._count:
            tensors, constants = self.split(arguments)
            if launcher := self._launchers.find(tensors, constants):
                if torch.is_grad_enabled() and any_requires_grad(*tensors):
                    return self._recorded(*arguments)
                return launcher(tensors)
        return self._dispatch(*arguments, **keywords)

    def launcher(self, *constants: Any) -> Run:
        """For tensors of one kind, which `Kinds.find` has passed. Autograd does not see it."""
        return self._launcher(constants).run

    def rehearse(self, tensors: Tensors, constants: tuple[Any, ...]) -> tuple[Request, Any]:
        """What a call would ask of an instance, and an uninitialised result."""
        return self._launcher(constants).request(tensors)

    def _launcher(self, constants: tuple[Any, ...]) -> Launcher:
        return Launcher(self.empty, self.request, constants, fixes_sizes=private.is_benchmarking())

    def caller(self, *constants: Any) -> Run:
        """For any tensors."""
        if last := self._list_position:
            return lambda tensors: self(*tensors[:last], list(tensors[last:]), *constants)
        return lambda tensors: self(*tensors, *constants)

    def bind(self, is_plain: bool, *constants: Any) -> Run:
        return self.launcher(*constants) if is_plain else self.caller(*constants)

    def split(self, arguments: tuple[Any, ...]) -> tuple[Tensors, tuple[Any, ...]]:
        """The tensors and the constants."""
        tensors = arguments[: self._count]
        if type(tensors[-1]) is list:
            tensors = (*tensors[:-1], *tensors[-1])
        return tensors, arguments[self._count :]

    def _run(self, *arguments: Any) -> Tensor:
        tensors, constants = self.split(arguments)
        return (self._launchers.find(tensors, constants) or self.launcher(*constants))(tensors)

    def _differentiate(
        self, name: str, gradients_of: Callable[..., tuple[Tensor | None, ...]], tangent_of: Callable[..., Tensor]
    ) -> None:
        """Gives the operator its derivative, and makes its forms for eager autograd and for `torch.func`."""
        count = self._count

        def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
            ctx.save_for_backward(*inputs[:count])
            ctx.constants = inputs[count:]

        def forward(ctx: Any, *arguments: Any) -> Tensor:
            save(ctx, arguments, None)
            return self._run(*arguments)

        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
            needed = ctx.needs_input_grad
            gradients = gradients_of(needed, gradient, *ctx.saved_tensors, *ctx.constants)
            return gradients + (None,) * (len(needed) - len(gradients))

        def save_for_both(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            save(ctx, (*inputs[:count], *inputs[count]()), output)
            ctx.save_for_forward(*inputs[:count])

        def function(**methods: Callable[..., Any]) -> Any:
            members = {key: staticmethod(method) for key, method in methods.items()} | {"generate_vmap_rule": True}
            return type(f"Ck{name.title().replace('_', '')}", (torch.autograd.Function,), members)

        torch.library.register_autograd(self.op, backward, setup_context=save, lib=LIBRARY)
        self._recorded = function(forward=forward, backward=backward).apply
        # `torch.func` needs `setup_context`, which makes `apply` several times slower. It would also take tuples
        # apart, so the constants travel in a closure.
        general = function(
            forward=lambda *given: self.op(*given[:count], *given[count]()),
            setup_context=save_for_both,
            backward=backward,
            jvp=lambda ctx, *tangents: tangent_of(self, tangents, *ctx.saved_tensors, *ctx.constants),
        )
        self._transformed = lambda *arguments: general.apply(*arguments[:count], lambda: arguments[count:])
