"""Undoes what a piece of PyTorch code does to tensors, buffers, gradients and random generators that were there before.

The code may be any callable, so what it touches is found out as it runs.
"""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from ckbuilder.backends import torch_private as private
from ckbuilder.torch.modes import OwnMode

_STATISTICS = ("running_mean", "running_var")  # The schemas of batch norm do not say that it writes them.
_BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def _flat(*arguments: Any) -> Iterator[Any]:
    """An operator's arguments nest one level deep at most."""
    for argument in arguments:
        yield from argument if type(argument) in (list, tuple) else (argument,)


def _address(tensor: Any) -> int | None:
    """Of the storage, which views share. None for all but a plain tensor."""
    try:
        return tensor.untyped_storage().data_ptr() if type(tensor) in (Tensor, nn.Parameter) else None
    except RuntimeError:  # It has no storage.
        return None


@cache
def _written(operator: Any) -> list[tuple[int, str]]:
    """The position and name of each argument whose values the operator writes."""
    if torch.Tag.inplace_view in operator.tags:
        return []
    return [
        (position, each.name)
        for position, each in enumerate(private.parameters_of(operator))
        if each.name in _STATISTICS or (each.alias_info and each.alias_info.is_write)
    ]


def _copy_back(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode():  # The only mode in which every tensor can be written.
        tensor.copy_(values)


class _Writes(OwnMode, private.TorchDispatchMode):  # type: ignore[misc]
    """Copies a tensor before it is first written, unless it was made inside the mode."""

    def __init__(self, on_exit: Callable[..., object]) -> None:
        super().__init__()
        self._on_exit = on_exit
        self._new: set[int | None] = set()
        self._copied: dict[int, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for position, name in _written(func):
            for tensor in _flat(args[position] if position < len(args) else kwargs.get(name)):
                if tensor is not None and id(tensor) not in self._copied and _address(tensor) not in self._new:
                    self._copied[id(tensor)] = tensor
                    self._on_exit(_copy_back, tensor.data, tensor.data.clone())
        given = list(_flat(*args, *kwargs.values()))
        for each in given:
            if isinstance(each, torch.Generator):
                self._on_exit(each.set_state, each.get_state())
        # `torch.tensor` makes its result unseen, and then passes it through `lift_fresh`.
        old = set() if func is torch.ops.aten.lift_fresh.default else set(map(_address, given))
        result = func(*args, **kwargs)
        self._new.update(set(map(_address, _flat(result))) - old - {None})
        return result


class Leaves(OwnMode, TorchFunctionMode):
    """Notes each leaf's gradient when the leaf is first used. Only this kind of mode sees `tensor.grad = None`."""

    def __init__(self, on_exit: Callable[..., object]) -> None:
        super().__init__()
        self._on_exit = on_exit
        self.used: dict[int, Tensor] = {}
        """The leaves that require a gradient."""
        self.freed_a_graph = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for each in _flat(*args, *kwargs.values()):
            if isinstance(each, Tensor) and each.requires_grad and each.is_leaf and id(each) not in self.used:
                self.used[id(each)] = each
                self._on_exit(setattr, each, "grad", each.grad)
        if func in _BACKWARD_PASSES and not (kwargs.get("retain_graph") or kwargs.get("create_graph")):
            self.freed_a_graph = True
        return func(*args, **kwargs)


@contextmanager
def undone() -> Iterator[Leaves]:
    """Optimizers do nothing inside the block. Other state of Python objects, such as a counter, is not restored."""
    thread = threading.get_ident()  # The hooks are global.

    def keep_buffer(module: nn.Module, name: str, _: Tensor) -> None:
        if threading.get_ident() == thread and name in module._buffers:
            undo.callback(module._buffers.__setitem__, name, module._buffers[name])

    def hide_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """An optimizer passes over a parameter that has no gradient, and so makes no state for it."""
        if threading.get_ident() == thread:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    with ExitStack() as undo:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
        undo.enter_context(torch.random.fork_rng(gpus))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(register_module_buffer_registration_hook(keep_buffer))
        undo.enter_context(register_optimizer_step_pre_hook(hide_gradients))
        with _Writes(undo.callback), Leaves(undo.callback) as leaves:
            yield leaves
