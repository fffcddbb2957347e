"""Every private name of PyTorch that ckbuilder uses. A release that lacks one costs speed, and never correctness.

Each name here has a stand-in for that case: a public way that is slower, or the answer that leads to the general path.
Importing this file imports PyTorch.
"""

import logging
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import is_, itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


def _find(name: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


def _find_all(**names: str) -> Any:
    """A namespace of these, or None if any is missing."""
    found = {key: _find(name) for key, name in names.items()}
    return None if any(each is None for each in found.values()) else SimpleNamespace(**found)


def _constant_to_dynamo(function: Callable[[], bool]) -> Callable[[], bool]:
    """Dynamo calls it while it traces. `assume_constant_result` sets the same mark, but imports Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


# Tensors and streams. These are the calls that `torch.compile`'s generated code makes.

empty_on_current_gpu: Callable[..., Tensor] = _find(
    "torch:_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
current_stream: Callable[[int], int] = _find(
    "torch:_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
increment_version: Callable[[Sequence[Tensor]], None] = _find(
    "torch:_C._increment_version", torch.autograd.graph.increment_version
)
any_requires_grad: Callable[..., bool] = _find(
    "torch:_C._any_requires_grad", lambda *tensors: any(each is not None and each.requires_grad for each in tensors)
)
fp32_precision: Callable[[str, str], str] = _find(
    "torch:_C._get_fp32_precision_getter",
    lambda _, operation: (
        {
            "conv": torch.backends.cudnn.conv,  # type: ignore[attr-defined]
            "matmul": torch.backends.cuda.matmul,
            "all": torch.backends.cudnn,
        }[operation].fp32_precision
    ),
)
is_benchmarking = _find("torch:_C._get_cudnn_benchmark", lambda: torch.backends.cudnn.benchmark)
is_cudnn_enabled = _find("torch:_C._get_cudnn_enabled", lambda: torch.backends.cudnn.enabled)
is_mkldnn_enabled = _find("torch:_C._get_mkldnn_enabled", lambda: torch.backends.mkldnn.enabled)
_TensorGuards = _find("torch:_C._dynamo.guards.TensorGuards")

TRACING_TYPES = (
    _find("torch._subclasses.fake_tensor:FakeTensor"),
    _find("torch._subclasses.functional_tensor:FunctionalTensor"),
)
"""What stands for a plain tensor while a graph is made."""


def guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """One call that compares types, sizes, strides, devices, and the dispatch keys of the tensors and of the thread."""
    if _TensorGuards is None:
        return None
    firsts: dict[int, int] = {}
    sources = [firsts.setdefault(id(tensor), position) for position, tensor in enumerate(tensors)]
    distinct = [tensors[position] for position in firsts.values()]
    check: Callable[..., bool] = _TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    if len(distinct) == len(tensors):
        return check

    def check_with_repeats(*others: Tensor) -> bool:
        """PyTorch's guard fails any tensor that it is given twice."""
        repeats_alike = len(others) == len(sources) and all(map(is_, others, map(others.__getitem__, sources)))
        return repeats_alike and check(*map(others.__getitem__, firsts.values()))

    return check_with_repeats


def convolves_channels_last(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> bool | None:
    """Whether PyTorch's own result would be channels-last, which depends on the back end that it would pick."""
    try:
        select, format_of = torch._C._select_conv_backend, torch._C._conv_determine_backend_memory_format
    except AttributeError:
        return None
    backend = select(input, weight, bias, *settings)
    if input.dim() == 3:  # PyTorch takes a signal for a contiguous image of one row.
        input, weight = input.contiguous().unsqueeze(2), weight.unsqueeze(2)
    return bool(format_of(input, weight, backend) != torch.contiguous_format)


# What watches or transforms a call. The stand-ins say that something unknown does.

has_function_modes: Callable[[], bool] = _find("torch:_C._is_torch_function_mode_enabled", lambda: True)
has_dispatch_modes: Callable[[], int] = _find("torch:_C._len_torch_dispatch_stack", lambda: True)
is_jit_tracing: Callable[[], object] = _find("torch:_C._get_tracing_state", torch.jit.is_tracing)  # type: ignore[attr-defined]
function_modes: Callable[[], list[Any]] = _find("torch.overrides:_get_current_function_mode_stack", lambda: [None])
dispatch_modes: Callable[[], list[Any]] = _find(
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack", lambda: [None]
)
DefaultDeviceMode = _find("torch.utils._device:DeviceContext")
_are_transforms_active = _find("torch:_C._are_functorch_transforms_active", lambda: True)
_forward_ad: Any = torch.autograd.forward_ad
if not hasattr(_forward_ad, "_current_level"):
    _forward_ad = SimpleNamespace(_current_level=0)


@_constant_to_dynamo
def _is_in_torch_func() -> bool:
    return bool(_are_transforms_active())


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return bool(_is_in_torch_func() or _forward_ad._current_level >= 0)


# Operators.

TorchDispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
tree_leaves: Callable[[Any], list[Any]] = _find("torch.utils._pytree:tree_leaves")
HAS_SCHEMAS = hasattr(torch.ops.aten.im2col.default, "_schema")
CAN_REHEARSE = HAS_SCHEMAS and TorchDispatchMode is not object and tree_leaves is not None


def parameters_of(overload: Any) -> Sequence[Any]:
    """Only if `HAS_SCHEMAS`."""
    parameters: Sequence[Any] = overload._schema.arguments
    return parameters


def bypass_dispatcher(overload: Any, shortcut: Callable[..., Any]) -> Callable[..., Any]:
    """Makes calls of the overload go to `shortcut`, and returns the way into the dispatcher. The hash changes."""
    if not hasattr(overload, "_op"):
        return partial(overload)
    dispatch: Callable[..., Any] = overload._op
    overload._op = shortcut
    return dispatch


# Modules.

_ModuleFile: Any = nn.modules.module
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_KNOWS_HOOKS = {*_HOOKS, "_modules"} <= vars(nn.Module()).keys() and all(
    hasattr(_ModuleFile, f"_global{name}") for name in _HOOKS
)
_hooks_in = itemgetter(*_HOOKS)


def may_have_global_hooks() -> bool:
    return not _KNOWS_HOOKS or any(getattr(_ModuleFile, f"_global{name}") for name in _HOOKS)


def first_instrumented(module: nn.Module) -> nn.Module | None:
    """A descendant that has a hook, or a `forward` of its own instance. Ask `may_have_global_hooks` first."""
    pending = list(module._modules.values())
    for each in pending:
        if each is not None:
            state = each.__dict__
            if any(_hooks_in(state)) or "forward" in state:
                return each
            pending += state["_modules"].values()
    return None


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in module.__dict__


def remove_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """A handle would do, but not in a copy of the module."""
    hooks = getattr(module, "_forward_pre_hooks", {})
    for key in [key for key, each in hooks.items() if each is hook]:
        del hooks[key]


METHODS_OF_LAYERS = "forward", "_conv_forward"


def conv_forward_of(layer: Any) -> Any:
    """The function to which a stock convolution's `forward` hands its tensors."""
    method = getattr(layer, "_conv_forward", None)
    return getattr(method, "__func__", method)


def quantization_fusers() -> dict[tuple[type, ...], Any]:
    """What `torch.ao.quantization.fuse_modules` does for each sequence of exact types."""
    fusers: dict[tuple[type, ...], Any] = _find(
        "torch.ao.quantization.fuser_method_mappings:_DEFAULT_OP_LIST_TO_FUSER_METHOD", {}
    )
    return fusers


# Dynamo and Inductor, which take seconds to import.

log_api_usage = _find("torch:_C._log_api_usage_once")
"""torchvision calls it in its layers, so it turns up in graphs."""


def dynamo() -> Any:
    """`cached_only(function)` runs a graph whose guards hold, or else the function itself. It never captures."""
    return _find_all(
        cached_only="torch._dynamo:run",
        Error="torch._dynamo.exc:TorchDynamoException",
        config="torch._dynamo:config",
        shape_config="torch.fx.experimental._config",
        TracedTensor="torch._dynamo.variables:TensorVariable",
        TracedConstant="torch._dynamo.variables:ConstantVariable",
    )


def _comparison_with_text(dynamo: Any, result: bool) -> Callable[..., Any]:
    def compare(*arguments: Any) -> Any:
        other = arguments[-1]
        is_text = other.is_python_constant() and type(other.as_python_constant()) is str
        return dynamo.TracedConstant.create(result) if is_text else None

    return compare


@contextmanager
def capturing(dynamo: Any) -> Iterator[None]:
    """Meanwhile Dynamo takes floats for constants, and sizes that happen to be equal for different ones.

    Nor does it split a graph for `DistributedDataParallel`, which gets each gradient from eager autograd in time. And
    it knows that no tensor equals a string, on which some releases would give up: video models mark caches with those.
    """
    with ExitStack() as patches:
        for config, name, value in (
            (dynamo.config, "specialize_float", True),
            (dynamo.config, "optimize_ddp", False),
            (dynamo.shape_config, "use_duck_shape", False),
        ):
            if hasattr(config, name):
                patches.enter_context(config.patch(name, value))
        for name, result in ("method___eq__", False), ("method___ne__", True):
            if not hasattr(dynamo.TracedTensor, name):
                setattr(dynamo.TracedTensor, name, _comparison_with_text(dynamo, result))
                patches.callback(delattr, dynamo.TracedTensor, name)
        yield


@contextmanager
def without_fake_tensor_logs() -> Iterator[None]:
    """A mistaken shape is logged with its traceback before it is raised."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@_constant_to_dynamo
def dynamo_is_in_subgraph() -> bool:
    """Whether Dynamo is inside a checkpoint or the like, where it refuses to enter a function mode."""
    try:
        translator = _find("torch._dynamo.symbolic_convert:InstructionTranslator").current_tx()
        return translator.output.current_tracer.parent is not None
    except AttributeError:
        return True


class _InductorPasses:
    """The user's passes, then ours. Inductor pickles it with its settings."""

    def __init__(self, passes: Sequence[Callable[[torch.fx.Graph], object]], key: str) -> None:
        self.passes, self._key = passes, key

    def __call__(self, graph: torch.fx.Graph) -> None:
        for each in self.passes:
            each(graph)

    def uuid(self) -> object:
        keys = [getattr(each, "uuid", lambda: None)() for each in self.passes[:-1]]
        return (*keys, self._key) if all(keys) else None


def add_inductor_pass(run: Callable[[torch.fx.Graph], object], key: str) -> None:
    """Inductor will give `run` Dynamo's graphs, after any pass that the user has set. `key` is for its cache."""
    found = _find_all(config="torch._inductor.config", Pass="torch._inductor.custom_graph_pass:CustomGraphPass")
    if found is None or not hasattr(found.config, "pre_grad_custom_pass"):
        return
    found.Pass.register(_InductorPasses)
    before = found.config.pre_grad_custom_pass or []
    earlier = list(before) if isinstance(before, list | tuple) else [before]
    if not any(isinstance(each, _InductorPasses) for each in earlier):
        found.config.pre_grad_custom_pass = _InductorPasses([*earlier, run], key)


def inductor_lowering() -> Any:
    """What it takes to choose the strides of an operator's tensors. None until Inductor has been imported."""
    if "torch._inductor.lowering" not in sys.modules or tree_leaves is None:
        return None
    return _find_all(
        config="torch._inductor.config",
        IRNode="torch._inductor.ir:IRNode",
        require_stride_order="torch._inductor.ir:ExternKernel.require_stride_order",
        make_fallback="torch._inductor.lowering:make_fallback",
        current="torch._inductor.virtualized:V",
        tree_map_only="torch.utils._pytree:tree_map_only",
    )
