"""Traces one module's eval-mode `forward` with torch.fx, and notes what the trace took for granted."""

import dis
import inspect
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from ckbuilder.torch.modules import Mixin

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_IDLE = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_STOCHASTIC_DEPTH = "torchvision.ops.stochastic_depth"  # Idle too, but it hides its work from torch.fx.
_SETTINGS = (bool, int, float, str, type(None))

# A trace would lose these, or answer them once and for all.
_UNSEEN_STEPS = {
    "STORE_ATTR": "sets an attribute",
    "STORE_GLOBAL": "sets a global",
    "STORE_DEREF": "sets a variable of a closure",
    "STORE_SUBSCR": "sets an item",
    "WITH_EXCEPT_START": "has a `with` block",
    "CHECK_EXC_MATCH": "catches exceptions",
}
_UNSEEN_NAMES = {
    *("isinstance", "is_tensor", "type", "hasattr", "setattr", "append", "extend", "update", "print", "super"),
    *("random", "rand", "randn", "randint", "item", "is_grad_enabled", "is_autocast_enabled"),
}


class Untraceable(Exception):
    """The message says why."""


def own_forward(module: nn.Module) -> Any:
    """`forward` as the module's author wrote it."""
    return next(
        vars(cls)["forward"] for cls in type(module).__mro__ if "forward" in vars(cls) and not issubclass(cls, Mixin)
    )


def _check_code(module: nn.Module, function: Any, seen: set[Any]) -> None:
    """Looks through a method, and the methods that it names."""
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        raise Untraceable("its forward is decorated, or is not Python")
    seen.add(function)
    for step in dis.get_instructions(function):
        if step.opname in _UNSEEN_STEPS:
            raise Untraceable(f"its {function.__name__} {_UNSEEN_STEPS[step.opname]}")
    for name in function.__code__.co_names:
        if name in _UNSEEN_NAMES:
            raise Untraceable(f"its {function.__name__} uses `{name}`")
        method = getattr(type(module), name, None)
        if inspect.isfunction(method) and method not in seen and not hasattr(nn.Module, name):
            _check_code(module, method, seen)


@dataclass(frozen=True)
class Assumption:
    """What a module was like when a trace went through it, in eval mode."""

    module: nn.Module
    settings: tuple[tuple[str, Any], ...]
    children: tuple[tuple[str, nn.Module | None], ...]

    @classmethod
    def about(cls, module: nn.Module, with_settings: bool) -> "Assumption":
        members = {**vars(module), **module._parameters, **module._buffers} if with_settings else {}
        settings = [(name, value) for name, value in members.items() if _is_setting(name, value)]
        return cls(module, tuple(settings), tuple(module._modules.items()))

    def holds(self) -> bool:
        module = self.module
        if module.training or module._forward_hooks or module._forward_pre_hooks:
            return False
        for name, value in self.settings:
            if getattr(module, name, None) is not None if value is None else getattr(module, name, None) != value:
                return False
        children = module._modules
        for name, child in self.children:
            if children.get(name) is not child:
                return False
        return len(children) == len(self.children)


def _is_setting(name: str, value: Any) -> bool:
    parts = value if isinstance(value, tuple) else (value,)
    return name not in _COMMON and all(isinstance(part, _SETTINGS) for part in parts)


_COMMON = {*vars(nn.Module()), "_compiled_call_impl"}


class _Proxy(fx.Proxy):
    """torch.fx would trace `x += y` as `x = x + y`, which hides the change from other holders of `x`."""


def _in_place(name: str) -> Callable[[fx.Proxy, Any], fx.Proxy]:
    return lambda left, right: left.tracer.create_proxy("call_function", getattr(operator, name), (left, right), {})


for _name in ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"):
    setattr(_Proxy, f"__{_name}__", _in_place(_name))


class Root(nn.Module):
    """What is traced: it leaves optional arguments out, and takes the constants that torch.fx would store."""

    def __init__(self, module: nn.Module, arity: int) -> None:
        super().__init__()
        self.module, self.arity = module, arity

    def forward(self, arguments: Any) -> Any:
        return self.module(*[arguments[index] for index in range(self.arity)])


class Trace(fx.Tracer):
    """Goes through `module` and those of its descendants that are in `inlined`. Other modules stay calls."""

    proxy_buffer_attributes = True

    def __init__(self, module: nn.Module, inlined: Collection[nn.Module]) -> None:
        super().__init__()
        forward = own_forward(module)
        if "forward" in vars(module) or isinstance(module, fx.GraphModule | torch.jit.ScriptModule):
            raise Untraceable("its forward is generated or replaced")
        _check_code(module, forward, set())
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        self.arity = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
        self.entered: dict[nn.Module, None] = {}
        self.stacks: dict[fx.Node, tuple[nn.Module, ...]] = {}
        """For each node, the modules under `module` that it was made in."""
        self._inlined, self._stack = {module, *inlined}, list[nn.Module]()
        modes = {each: each.training for each in module.modules()}
        try:
            for each in modes:
                each.training = False
            self.trace(Root(module, self.arity))
        except Exception as error:  # It ran the user's code on proxies, which can fail in any way.
            raise Untraceable(f"torch.fx cannot trace it: {error!s:.120}") from None
        finally:
            for each, mode in modes.items():
                each.training = mode
        if any(node.op == "get_attr" and not node.target.startswith("module.") for node in self.graph.nodes):
            raise Untraceable("its forward makes tensors of its own")
        for node in reversed(list(self.graph.nodes)):  # Checks of an input's rank would keep unfused values alive.
            if not node.users and node.target in (torch._assert, getattr, operator.eq):
                self.graph.erase_node(node)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        self.stacks[node] = tuple(self._stack[1:])
        return _Proxy(node, self)

    def call_module(self, m: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_norm = type(m) in BATCH_NORMS and m._buffers["running_mean"] is not None and not kwargs
        is_idle = (type(m) in _IDLE or type(m).__module__ == _STOCHASTIC_DEPTH) and not kwargs
        has_hooks = self._stack and (m._forward_hooks or m._forward_pre_hooks)
        if has_hooks or not (is_norm or is_idle or m in self._inlined):
            return self.create_proxy("call_module", self.path_of_module(m), args, kwargs)
        self.entered[m] = None
        self._stack.append(m)
        try:
            if is_norm:
                norm: Any = m
                return nn.functional.batch_norm(
                    args[0], norm.running_mean, norm.running_var, norm.weight, norm.bias, False, 0.0, norm.eps
                )
            return args[0] if is_idle else own_forward(m)(m, *args, **kwargs)
        finally:
            self._stack.pop()

    def called(self, node: fx.Node) -> nn.Module | None:
        return self.root.get_submodule(str(node.target)) if node.op == "call_module" else None
