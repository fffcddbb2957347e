"""The short way from tensors to a launch: all that depends only on their kind is done once for each kind."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ckbuilder.backends.torch_arrays import PyTorch
from ckbuilder.call import Call
from ckbuilder.torch.arguments import autocast_dtype
from ckbuilder.torch.calls import Request, Tensors, permits_tf32

T = TypeVar("T")
Run: TypeAlias = Callable[[Tensors], Tensor]
"""An operator that has its constants."""

MOST_KINDS = 4096
_PLAIN = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


class Kinds(Generic[T]):
    """Remembers `prepare(tensors, *constants)`, which must keep no tensor.

    A kind is the constants, the TF32 settings, autocast's type if the call `casts`, and all that there is to the
    tensors but their values and their addresses' high bits.
    """

    def __init__(self, prepare: Callable[..., T], casts: bool = False) -> None:
        self._prepare, self._casts = prepare, casts
        self._known: dict[Hashable, T] = {}

    def find(self, tensors: Tensors, constants: tuple[Any, ...]) -> T | None:
        """None if the call has to go through PyTorch's dispatcher: something is watching, or a tensor is unusual."""
        if is_compiling() or _len_torch_dispatch_stack() or _is_torch_function_mode_enabled():
            return None
        if _get_tracing_state() or is_transformed():
            return None
        parts: list[Hashable] = [constants]
        try:
            for tensor in tensors:
                if tensor is None:
                    parts.append(None)
                elif type(tensor) in _PLAIN and (address := tensor.data_ptr()) and not tensor.is_neg():
                    parts += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 15
                else:
                    return None
            kind = *parts, permits_tf32(tensors[0]), self._casts and autocast_dtype(tensors[0])
            return self._known[kind]
        except KeyError:
            pass
        except (RuntimeError, TypeError, AttributeError):  # No memory or strides, no hash, or no first tensor.
            return None
        if any(tensor is not None and tensor.is_meta for tensor in tensors):
            return None
        if len(self._known) >= MOST_KINDS:
            self._known.clear()
        prepared = self._known[kind] = self._prepare(tensors, *constants)
        return prepared


class Launcher:
    """An operator with its constants, for tensors of the one kind that it is first given."""

    def __init__(self, empty: Callable[..., Tensor], request: Callable[..., Request], constants: tuple[Any, ...]):
        self._empty, self._request, self._constants = empty, request, constants
        self._call: Call | None = None

    def run(self, tensors: Tensors) -> Tensor:
        call = self._call or self._prepare(tensors)
        out: Tensor = self._allocate()
        addresses = [tensor.data_ptr() for tensor in (*tensors, out) if tensor is not None]
        call.launch(addresses, (), None, call.current_stream())
        return out

    def _prepare(self, tensors: Tensors) -> Call:
        """A new result overlaps nothing, so no check is left that depends on addresses."""
        out = self._empty(tensors, *self._constants)
        instance, operands, named = self._request(tensors, *self._constants)
        call = instance._prepare(operands, out, named)[0]
        self._allocate = PyTorch().allocator_like(out)
        self._call = call
        return call
