"""Runs a graph after the call that Dynamo makes of it has returned, so that it can free its inputs as it goes.

Dynamo makes a `forward`'s changes to lists and attributes after the graph, and holds all inputs until then. A video
decoder would so keep every layer's old cache of frames beside its new one. A deferred graph first returns empty
tensors, which Dynamo stores in place of the old ones, and gives those their memory afterwards.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from ckbuilder.torch.graph.nodes import example, number, storages

_pending: ContextVar[list[Callable[[], None]]] = ContextVar("pending")


def is_worth_deferring(graph: fx.Graph) -> bool:
    """Whether it gives several tensors, each with memory of its own and no gradient, and nothing else but constants."""
    results: Any = graph.output_node().args[0]
    tensors = [each for each in results if _constant(each) is None]
    if len(tensors) < 2 or any(example(each) is None or example(each).requires_grad for each in tensors):
        return False
    own = storages(tensors)
    return len(own) == len(tensors) and own.isdisjoint(storages(graph.find_nodes(op="placeholder")))


def _constant(result: fx.Node) -> int | None:
    """Its value, if it is a whole number that guards have fixed, such as a position in a list of caches."""
    value = number(result)
    return int(value) if isinstance(value, int | torch.SymInt) and is_concrete_int(value) else None


def box_inputs(graph: fx.Graph) -> None:
    """The graph then takes one list of its inputs, and empties it."""
    placeholders = graph.find_nodes(op="placeholder", sort=True)
    with graph.inserting_before():
        inputs = graph.placeholder("inputs")
    for each in placeholders:
        each.op, each.target, each.args = "call_method", "pop", (inputs, 0)


def deferred(run: Callable[[list[Any]], Sequence[Any]], graph: fx.Graph) -> Callable[..., Sequence[Any]]:
    """`run` takes the graph's inputs as a list, which it empties."""
    results: Any = graph.output_node().args[0]
    kinds: list[Any] = [_constant(each) if example(each) is None else example(each) for each in results]
    makers = [
        partial(int, x) if type(x) is int else partial(torch.empty, 0, dtype=x.dtype, device=x.device) for x in kinds
    ]

    def start(*given: Any) -> Sequence[Any]:
        inputs, promised = [*given], [make() for make in makers]

        def finish() -> None:
            for empty, result in zip(promised, run(inputs), strict=True):
                if isinstance(empty, Tensor):
                    empty.data = result

        _pending.get().append(finish)
        return promised

    return start


@contextmanager
def finishing() -> Iterator[None]:
    """On exit, runs the deferred graphs that have been called meanwhile."""
    pending: list[Callable[[], None]] = []
    token = _pending.set(pending)
    try:
        yield
    finally:
        _pending.reset(token)
    for finish in pending:
        finish()
