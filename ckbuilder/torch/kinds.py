"""The short way from tensors to a launch: all that depends only on their kind is done once for each kind.

Between PyTorch's own calls this code finds the processor's caches cold, so each function costs a microsecond.
"""

from collections import deque
from collections.abc import Callable
from operator import call as invoke
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ckbuilder.backends import torch_private as private
from ckbuilder.backends.torch_private import has_function_modes, is_transformed
from ckbuilder.bounded import put_bounded
from ckbuilder.runtime.call import Call
from ckbuilder.torch import modes
from ckbuilder.torch.arguments import PYTORCH, autocast_dtype
from ckbuilder.torch.calls import Request, Tensors, permits_tf32, with_fixed_sizes

T = TypeVar("T")
Run: TypeAlias = Callable[[Tensors], Tensor]
"""An operator that has its constants."""
Entry: TypeAlias = tuple[tuple[Any, ...], Callable[..., bool], T]
"""A kind's key, which is compared because sizes come as lists; its guard; and what was prepared."""

MAX_KINDS = 4096
_MAX_KINDS_OF_ONE_SIZE = 64
_MAX_RECENT_SIZES = 32
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_numel, _data_ptr = Tensor.numel, Tensor.data_ptr


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided:
        return False
    return not (tensor.is_meta or tensor.is_nested or tensor.is_neg()) and bool(PYTORCH.inspect(tensor)[0])


def _is_watched() -> bool:
    return bool(private.has_dispatch_modes() or private.is_jit_tracing() or is_transformed())


def are_plain(tensors: Tensors) -> bool:
    return tensors[0] is not None and all(tensor is None or _is_plain(tensor) for tensor in tensors)


def _guard(tensors: Tensors, casts: bool) -> Callable[..., bool] | None:
    """Tells whether other tensors are of these ones' kind."""
    fits = private.guard_for(tensors)
    if fits is None:
        return None
    dtype, device = casts and autocast_dtype(tensors[0]), tensors[0].device.type
    if dtype:
        return lambda *others: fits(*others) and torch.get_autocast_dtype(device) is dtype
    if tensors[0].dtype is torch.float32:
        tf32 = permits_tf32(tensors[0])
        return lambda *others: fits(*others) and permits_tf32(others[0]) == tf32
    return fits


def _copied(value: Any) -> Any:
    """The caller may change its lists later. What can be hashed holds none."""
    try:
        hash(value)
    except TypeError:
        return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
    return value


class Kinds(Generic[T]):
    """Remembers `prepare(tensors, *constants)`, which must keep no tensor.

    A kind is the constants, the TF32 settings, autocast's type if the call `casts`, and all that there is to the
    tensors but their values and addresses.
    """

    def __init__(self, prepare: Callable[..., T], casts: bool = False, is_above_dispatcher: bool = True) -> None:
        """Below the dispatcher, whatever watches a call has seen it already."""
        self._prepare, self._casts, self._is_above_dispatcher = prepare, casts, is_above_dispatcher
        self._by_size: dict[tuple[int, ...], list[Entry[T]]] = {}
        self._by_site: dict[int, Entry[T]] = {}
        self._recent: deque[tuple[int, ...]] = deque()
        self._expired: dict[int, None] = {}

    def find(self, tensors: Tensors, constants: tuple[Any, ...], site: object = None) -> T | None:
        """None if the call has to go through PyTorch's dispatcher: something is watching, or a tensor is unusual.

        The kind that a `site`, such as a layer, had last is tried first.
        """
        if self._is_above_dispatcher and (
            is_compiling() or (has_function_modes() and modes.active()) or is_transformed()
        ):
            return None
        given: list[Tensor] = []
        absent: tuple[int, ...] = ()
        for tensor in tensors:
            if tensor is None:
                absent += (len(given),)
            else:
                given.append(tensor)
        key = constants, absent
        try:
            if site is not None and (entry := self._by_site.get(id(site))) and entry[0] == key and entry[1](*given):
                return entry[2]
            sizes = _numel(given[0]), _numel(given[1]) if len(given) > 1 else 0
            for entry in self._by_size.get(sizes, ()):
                if entry[0] == key and entry[1](*given):
                    break
            else:
                entry = None
        except (RuntimeError, ValueError, TypeError, IndexError):  # No tensor, or an array among the constants.
            return None
        if entry is None:
            if not are_plain(tensors) or (self._is_above_dispatcher and _is_watched()):
                return None
            if (guard := _guard(given, self._casts)) is None:
                return None
            constants = _copied(constants)
            entry = (constants, absent), guard, self._prepare(tensors, *constants)
            entries = [entry, *self._by_size.get(sizes, ())][:_MAX_KINDS_OF_ONE_SIZE]
            if len(entries) == 1:
                self._expire_unless_repeated(sizes)
            put_bounded(self._by_size, sizes, entries, MAX_KINDS)
        if site is not None:
            put_bounded(self._by_site, id(site), entry, MAX_KINDS)
        return entry[2]

    def _expire_unless_repeated(self, sizes: tuple[int, ...]) -> None:
        """Sizes that are met for the first time are kept only briefly. If they come back later, they stay.

        A stream of new sizes would otherwise pile up objects until Python starts a full garbage collection, which
        takes a third of a second once PyTorch is imported.
        """
        if hash(sizes) in self._expired:
            return
        self._recent.append(sizes)
        if len(self._recent) > _MAX_RECENT_SIZES:
            oldest = self._recent.popleft()
            self._by_size.pop(oldest, None)
            put_bounded(self._expired, hash(oldest), None, MAX_KINDS)


def _are_aligned(tensors: Tensors) -> bool:
    return not any(tensor.data_ptr() & 15 for tensor in tensors if tensor is not None)


class Launcher:
    """An operator with its constants, for tensors of the one kind that it is first given.

    `empty` gives its result, or a tuple of them.
    """

    def __init__(
        self,
        empty: Callable[..., Any],
        request: Callable[..., Request],
        constants: tuple[Any, ...],
        fixes_sizes: bool = False,
    ) -> None:
        self._empty, self._request, self._constants, self._fixes_sizes = empty, request, constants, fixes_sizes
        self._call: Call | None = None
        self._is_borrowed = False
        self._allocate: Callable[[], Any]

    def run(self, tensors: Tensors) -> Any:
        addresses, is_usual, call = [], True, self._call
        for tensor in tensors:
            if tensor is not None:
                addresses.append(address := tensor.data_ptr())
                if address & 15 or not address:  # Those need other kernels, or none.
                    is_usual = False
        if call and is_usual:
            out = self._allocate()
        else:
            call, out = self._prepare(tensors)
            if is_usual:
                self._keep(call, out)
        if type(out) is tuple:
            addresses += map(_data_ptr, out)
        else:
            addresses.append(out.data_ptr())
        call.launch(addresses, (), None, call.current_stream())
        return out

    def _prepare(self, tensors: Tensors) -> tuple[Call, Any]:
        """A new result overlaps nothing, so no check is left that depends on addresses."""
        (instance, operands, named), out = self.request(tensors)
        return instance._prepare(operands, out, named, is_new=True)[0], out

    def request(self, tensors: Tensors) -> tuple[Request, Any]:
        """What it would ask of an instance, and a new result."""
        out, request = self._empty(tensors, *self._constants), self._request(tensors, *self._constants)
        return with_fixed_sizes(request, out) if self._fixes_sizes else request, out

    def start(self, tensors: Tensors, waits: bool) -> bool:
        """Starts planning and compiling in the background, and says whether to go on and `run`."""
        if self._call and not self._is_borrowed:
            return True
        (instance, operands, named), out = self.request(tensors)
        call = instance._start(operands, out, named, waits)
        if call:
            self._call, self._is_borrowed = None, False
            if _are_aligned(tensors):
                self._keep(call, out)
        return call is not None

    def borrow(self, tensors: Tensors) -> bool:
        """Until `start` succeeds, `run` may use the kernels of an adjacent size class. This says whether it has any."""
        if self._call is None and _are_aligned(tensors):
            (instance, operands, named), out = self.request(tensors)
            if call := instance._borrowed_call(operands, out, named):
                self._keep(call, out)
                self._is_borrowed = True
        return self._call is not None

    def _keep(self, call: Call, out: Any) -> None:
        if type(out) is tuple:
            allocators = [*map(PYTORCH.allocator_like, out)]
            self._allocate = lambda: tuple(map(invoke, allocators))
        else:
            self._allocate = PYTORCH.allocator_like(out)
        self._call = call

    @property
    def kernel_names(self) -> tuple[str, ...]:
        return self._call.choice.candidate._kernels if self._call else ()
