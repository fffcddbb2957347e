"""`enable`: our kernels behind PyTorch's own operators.

They are registered for the device's dispatch key, which lies below autograd, autocast, tracing and tensor subclasses.
So all of those see PyTorch's operators as ever, and need nothing from us.
"""

import warnings
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckbuilder.backends import torch_private as private
from ckbuilder.backends.torch_private import is_benchmarking, is_cudnn_enabled, is_mkldnn_enabled
from ckbuilder.errors import ArgumentError, CkBuilderError
from ckbuilder.torch import aten, usage
from ckbuilder.torch.calls import VISITOR, Tensors, Visitor
from ckbuilder.torch.kinds import PLAIN_TYPES, Kinds, Launcher
from ckbuilder.torch.rate_limit import RateLimit

_POLLING = RateLimit()
"""Starting a plan or a kernel costs as much as tens of PyTorch's calls."""
_NOT_READY = "our kernel was still being compiled"
_UNREPORTED = ("bias_sizes", "benchmark", "deterministic", "cudnn_enabled", "allow_tf32")


class _Options(NamedTuple):
    wait: bool
    cpu: bool


class _Route:
    """One kind of call, and whose kernel serves it."""

    __slots__ = ("borrows", "is_ready", "lowered", "row")

    def __init__(self, row: usage.Served, lowered: aten.Lowered | None) -> None:
        self.row, self.lowered, self.is_ready = row, lowered, False
        self.borrows: bool | None = None
        """Whether an adjacent size class's kernels serve until its own are ready. That is asked only once."""

    def run(self, tensors: Tensors, waits: bool) -> Any:
        """The call's result, or None if PyTorch's kernel is to make it. The row then has the reason."""
        lowered, row, is_first = self.lowered, self.row, not self.is_ready
        if lowered is None:
            return None
        launchers, find_operands, find_result = lowered
        operands = find_operands(tensors)
        try:
            is_ready = not is_first or _start(launchers, operands, waits or _must_wait(tensors[0]))
            if not is_ready:
                if self.borrows is None:
                    self.borrows = all(map(Launcher.borrow, launchers, operands))
                if not self.borrows:
                    row.reason = _NOT_READY
                    return None
            outputs = [*map(Launcher.run, launchers, operands)]
        except CkBuilderError as error:
            row.reason = str(error).partition("\n")[0]
            if not isinstance(error, torch.OutOfMemoryError):  # PyTorch may need less memory, and we may get it later.
                self.lowered = None
                warnings.warn(f"{row.operator} stays on PyTorch's kernel: {row.reason}", stacklevel=2)
            return None
        if is_first:  # Rows pile up in a stream, and the garbage collector stops tracking a tuple of strings.
            self.is_ready, row.kernels = is_ready, sum((each.kernel_names for each in launchers), ())
        row.ours += 1
        return find_result(tensors, outputs)

    def rehearse(self, tensors: Tensors, visit: Visitor) -> Any:
        if self.lowered is None:
            return None
        outputs = []
        for launcher, own in zip(self.lowered.launchers, self.lowered.operands(tensors), strict=True):
            request, out = launcher.request(own)
            visit(request, out)
            outputs.append(out.zero_())
        return self.lowered.result(tensors, outputs)


def _start(launchers: Sequence[Launcher], operands: Sequence[Tensors], waits: bool) -> bool:
    """Starts a call's kernels in the background, and says whether to go on and run them."""

    def start() -> bool:
        # A list, so that all launchers start before any is waited for.
        return all([*map(Launcher.start, launchers, operands, repeat(waits))])

    return start() if waits else _POLLING.attempt(start)


def _must_wait(tensor: Tensor) -> bool:
    """A change of kernels would change the last bits, and a captured graph would keep PyTorch's kernel for ever."""
    is_deterministic = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    return is_deterministic or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


class _Kernel:
    """What the dispatcher calls for one operator on one kind of device."""

    def __init__(self, name: str, dispatch_key: str, waits: bool) -> None:
        overload = getattr(torch.ops.aten, name).default
        self._waits, self._operator, self._parameters = waits, aten.OPERATORS[name], private.parameters_of(overload)
        self._pytorch = torch.library.get_kernel(overload, dispatch_key)
        # Asking the dispatcher for each call's own keys would take microseconds, and a device's kernel needs no others.
        self._keys = torch.DispatchKeySet(getattr(torch.DispatchKey, dispatch_key))
        self._routes = Kinds(self._prepare, is_above_dispatcher=False)
        self._arity, self._tensors = len(self._parameters), self._operator.tensors

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) < self._arity:  # The dispatcher leaves out those that have their defaults.
            left_out = self._parameters[len(arguments) :]
            complete = (*arguments, *(keywords.get(each.name, each.default_value) for each in left_out))
        else:
            complete = arguments
        tensors: Tensors = complete[: self._tensors]
        # PyTorch's choice of a back end, and with it the result's strides, depends on which are enabled.
        constants = is_benchmarking(), is_cudnn_enabled(), is_mkldnn_enabled(), complete[self._tensors :]
        route = self._routes.find(tensors, constants)
        if route is None:
            route, tensors = self._unusual_route(tensors, constants)
        visit = VISITOR.get()
        result = route.rehearse(tensors, visit) if visit else route.run(tensors, self._waits)
        if result is None:
            result = self._pytorch.call_boxed(self._keys, *arguments, **keywords)
            route.row.pytorch += 1
        return result

    def _unusual_route(self, tensors: Tensors, constants: tuple[Any, ...]) -> tuple[_Route, Tensors]:
        """A subclass that gets this far has plain memory, and has had its say. So it goes on as a plain tensor."""
        tensors = [x if x is None or type(x) in PLAIN_TYPES else x.as_subclass(Tensor) for x in tensors]
        route = self._routes.find(tensors, constants)
        if route is None:
            route = _Route(self._row(tensors, constants[-1]), None)
            route.row.reason = "a tensor is empty, or has no memory of its own"
        return route, tensors

    def _row(self, tensors: Tensors, settings: tuple[Any, ...]) -> usage.Served:
        named = zip(self._parameters[len(tensors) :], settings, strict=True)
        text = " ".join(f"{each.name}={value}" for each, value in named if _is_telling(each.name, value))
        return usage.row_for(self._operator.name, tensors, text)

    def _prepare(self, tensors: Tensors, sizes_are_fixed: bool, *rest: Any) -> _Route:
        settings = rest[-1]
        row = self._row(tensors, settings)
        try:
            if not all(tensor is None or tensor.numel() for tensor in tensors):
                raise aten.Unsuited("a tensor is empty")
            return _Route(row, self._operator.lower(tensors, sizes_are_fixed, *settings))
        except (aten.Unsuited, ArgumentError) as error:
            row.reason = str(error)
            return _Route(row, None)


def _is_telling(name: str, value: Any) -> bool:
    """Whether a setting is worth showing in a report, which the usual value is not."""
    usual = 1 if name in ("stride", "dilation", "groups") else 0
    return name not in _UNREPORTED and any((each or 0) != usual for each in (value if type(value) is list else [value]))


class _Registration:
    """Our kernels are in the dispatcher for as long as this object holds its library."""

    def __init__(self, options: _Options) -> None:
        self.options = options
        library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        has_gpus = bool(torch.version.cuda or torch.version.hip)  # ROCm's tensors have CUDA's dispatch key.
        dispatch_keys = ["CUDA"] * has_gpus + ["CPU"] * options.cpu if private.HAS_SCHEMAS else []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key in dispatch_keys:
                for name in aten.OPERATORS:
                    library.impl(name, _Kernel(name, key, options.wait), key, allow_override=True)
        self.library = library


_current: _Registration | None = None


def _switch(options: _Options | None) -> None:
    global _current
    if options != (_current.options if _current else None):
        if _current:  # PyTorch's own kernels have to be back before new ones can refer to them.
            del _current.library
            _current = None
        _current = options and _Registration(options)


class Enabled:
    """What `enable` returns. As a context manager it goes back, on leaving, to what held before."""

    def __init__(self, before: _Options | None) -> None:
        self._before = before

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _switch(self._before)


def enable(*, wait: bool = False, cpu: bool = False) -> Enabled:
    """Run every convolution, `fold`, `unfold` and grouped product of this process on our kernels, whoever calls it.

    What they do not take runs on PyTorch's kernel, and `report()` tells which calls those were. Unless `wait` is set,
    kernels compile in the background, and PyTorch's serves a call until ours is ready. With `cpu`, tensors on the CPU
    are taken too, which is slow and meant for checking.
    """
    for name, value in (("wait", wait), ("cpu", cpu)):
        if not isinstance(value, bool):
            raise ArgumentError(f"{name}: expected True or False; got {value!r:.80}")
    before = _current.options if _current else None
    if before is None:
        usage.reset()
    _switch(_Options(wait, cpu))
    return Enabled(before)


def disable() -> None:
    """Give PyTorch's operators their own kernels back. Converted models and `ckbuilder.torch`'s functions keep ours."""
    _switch(None)
