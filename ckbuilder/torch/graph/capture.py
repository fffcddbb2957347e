"""Has Dynamo capture a module's `forward`, and runs the graph with its chains fused and its images channels-last.

Dynamo's guards notice every later change to what the `forward` read. Importing this file imports Dynamo.
"""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx, nn

from ckbuilder import __version__
from ckbuilder.backends import torch_private as private
from ckbuilder.torch import modes
from ckbuilder.torch.arguments import autocast_dtype
from ckbuilder.torch.graph import chains, deferral, formats
from ckbuilder.torch.graph.buffers import defer_updates
from ckbuilder.torch.graph.gradients import route_gradients
from ckbuilder.torch.graph.layers import operands_of
from ckbuilder.torch.graph.statistics import pass_statistics
from ckbuilder.torch.graph.weights import cast_weights_together
from ckbuilder.torch.interception import call_in_graph
from ckbuilder.torch.kinds import PLAIN_TYPES
from ckbuilder.torch.modules import Layer, copy_of
from ckbuilder.torch.outcomes import CONVERTED, Record, Result, record_of
from ckbuilder.torch.running import Updates

MISSED = object()
"""Stands for the result of a call that no graph has served."""

_MAX_GRAPHS = 8  # Dynamo's own limit, past which it would warn.
_DYNAMO = private.dynamo()
_suspended: ContextVar[Sequence[Any]] = ContextVar("suspended", default=())

torch.compiler.allow_in_graph(call_in_graph)  # type: ignore[no-untyped-call]


class _Refusal(Exception):
    """Why our back end does not take a graph."""


def fuse_in_compiled_graphs() -> None:
    """Under the user's own `torch.compile` there is no capture of ours, so Inductor runs the same pass."""
    private.add_inductor_pass(chains.fuse, f"ckbuilder {__version__}")


def _enter(module: nn.Module, forward: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return MISSED
    return forward(module, *arguments, **keywords)


def _compile(function: Callable[..., Any], backend: Callable[..., Any], *call: Any) -> Any:
    """A graph break would leave Dynamo at work on all that is called.

    Sizes stay open, as in our kernels. If they are said to be fixed, only those that have changed do, which is quicker.
    """
    dynamic = None if torch.backends.cudnn.benchmark else True
    with private.capturing(_DYNAMO), private.without_fake_tensor_logs():
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*call)


def _fuse(module: nn.Module, graph: fx.Graph, inputs: Sequence[Any]) -> dict[nn.Module, Result]:
    """Returns what becomes of each layer and norm that the graph runs. They are known by their parameters."""
    owners: dict[int, nn.Module] = {}
    for each in reversed([*module.modules()]):  # A layer comes after its parametrizations, and takes their tensors.
        is_layer = isinstance(each, Layer | nn.Linear)
        if is_layer or not any(each.children()):
            owners |= {id(tensor): each for tensor in (*each.parameters(), *each.buffers())}
    given = dict(zip(graph.find_nodes(op="placeholder", sort=True), inputs, strict=True))

    def owner(*arrays: fx.Node) -> nn.Module | None:
        pending = [*arrays]
        for node in pending:
            if layer := owners.get(id(given.get(node))):
                return layer
            pending += [each for each in node.all_input_nodes if each not in pending]
        return None

    calls = [node for node in graph.nodes if node.target is call_in_graph]
    results = {owner(operands_of(node)["weight"]): CONVERTED for node in calls}
    for chain in chains.fuse(graph, takes_norms=True):
        vectors = [array for step in chain.steps if step.name != "residual" for array in step.arrays]
        if chain.layer and chain.names:
            results[owner(chain.layer.operands[1])] = "fused", ", ".join(chain.names)
        elif chain.norm:
            results.setdefault(
                owner(*chain.norm.arrays, *chain.norm.running, *vectors), ("fused", ", ".join(chain.names))
            )
    formats.keep_channels_last(graph)
    pass_statistics(graph)
    cast_weights_together(graph)
    route_gradients(graph)
    return {layer: result for layer, result in results.items() if layer is not None}


def _replaceable_code(classes: Iterable[type]) -> list[Any]:
    """Dynamo has no guards on PyTorch's own code, nor always on a base class's, yet programs replace those too."""
    return [vars(nn.functional), *(getattr(each, name, None) for each in classes for name in private.METHODS_OF_LAYERS)]


class Capture:
    """The graphs of one module. It does not keep the module alive."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self._served: list[tuple[Record, Result]] | None = None
        """The layers of the graph that ran last."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._enter = copy_of(_enter)
        self._cached = _DYNAMO and _DYNAMO.cached_only(self._enter)
        self._graphs = 0
        self._refusals: dict[Hashable, str] = {}
        self._note_code()

    def _note_code(self) -> None:
        module: Any = self._module()
        self._classes = {kind for each in module.modules() for kind in type(each).__mro__}
        functions, *methods = _replaceable_code(self._classes)
        self._code = [dict(functions), *methods]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, forward: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], first: Tensor) -> tuple[Any, str]:
        """The result, or else `MISSED` and the reason. `first` is the first tensor among the arguments."""
        if _DYNAMO is None:
            return MISSED, "this release of PyTorch lacks a part of Dynamo that fusion needs"
        if active := modes.active():  # Dynamo does not work under them, and only the graph has calls for them to see.
            token = _suspended.set(active)
            try:
                with modes.suspended(active):
                    return self.run(forward, arguments, keywords, first)  # type: ignore[no-any-return]
            finally:
                _suspended.reset(token)
        if _replaceable_code(self._classes) != self._code:
            self._start_afresh()
        module: Any = self._module()
        call = module, forward, arguments, keywords
        with deferral.finishing():
            result = self._cached(*call)
        if result is not MISSED:
            return result, ""
        kind = first.dtype, autocast_dtype(first), module.training, torch.is_grad_enabled()
        if kind in self._refusals:
            return MISSED, self._refusals[kind]
        if self._graphs == _MAX_GRAPHS:
            return MISSED, f"its arguments or attributes have called for more than {_MAX_GRAPHS} graphs"
        # Some releases of Dynamo pass over the `__torch_function__` of a parameter's subclass.
        if unusual := next((type(each) for each in module.parameters() if type(each) not in PLAIN_TYPES), None):
            return MISSED, f"it has a {unusual.__name__} among its parameters"
        for name, each in module.named_modules():
            if isinstance(each, nn.SyncBatchNorm) and each.training:
                self._refusals[kind] = f"{name} is a SyncBatchNorm, whose statistics span processes"
                return MISSED, self._refusals[kind]
        self._note_code()
        self.forget_results()
        try:
            with deferral.finishing():
                result = _compile(self._enter, self._backend, *call)
        except Exception as error:
            if self._served is not None and not isinstance(error, _DYNAMO.Error):  # The graph itself failed.
                raise
            own = getattr(error, "inner_exception", None)
            is_ours = isinstance(own, _Refusal)
            self._refusals[kind] = str(own) if is_ours else f"Dynamo cannot capture it: {_first_line(error)}"
            return MISSED, self._refusals[kind]
        if result is MISSED:
            return MISSED, "Dynamo is switched off"
        self._graphs += 1
        if not self._served:  # It calls none of our layers, so further graphs would gain nothing.
            self._refusals[kind] = ""
        return result, ""

    def forgive(self) -> None:
        """After a call that fails without Dynamo too, which says nothing about the module."""
        self._refusals.clear()

    def forget_results(self) -> None:
        """Before the module runs without a graph, since a `Linear` does not note its own calls."""
        for record, _ in self._served or ():
            record.last = None
        self._served = None

    def _backend(self, traced: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        module = self._module()
        assert module is not None
        # Outside a compiler, PyTorch runs these subgraphs in ways of its own: a checkpoint loses its random state.
        if torch.is_grad_enabled() and any(isinstance(each, fx.GraphModule) for each in traced.children()):
            raise _Refusal("it calls a checkpoint or an autograd function of its own")
        graph = copy.deepcopy(traced.graph)  # Dynamo goes on reading the inputs of its own.
        is_deferred = deferral.is_worth_deferring(traced.graph)
        served = [(record_of(layer), result) for layer, result in _fuse(module, graph, inputs).items()]
        defer_updates(graph)
        deferral.box_inputs(graph)
        forward = fx.GraphModule(traced, graph).forward

        def run(given: list[Any]) -> Any:
            self._served = served
            for record, result in served:
                record.last = result
            with ExitStack() as stack:
                for mode in _suspended.get():
                    stack.enter_context(mode)
                given.insert(0, stack.enter_context(Updates()))
                return forward(given)

        return deferral.deferred(run, traced.graph) if is_deferred else lambda *given: run([*given])


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:160]


def forecast(module: nn.Module, forward: Any, input: Tensor) -> dict[nn.Module, Result] | None:
    """What an inference call would do with each layer, or None if it could not be captured. Nothing runs."""
    results = None

    def backend(traced: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        nonlocal results
        results = _fuse(module, traced.graph, inputs)
        raise InterruptedError

    if _DYNAMO is not None:
        with torch.no_grad(), ExitStack() as restore, suppress(_DYNAMO.Error):
            for each in module.modules():
                restore.callback(vars(each).__setitem__, "training", each.training)
                vars(each)["training"] = False
            _compile(copy_of(_enter), backend, module, forward, (input,), {})
    return results
