"""Gates: expressions in `gate` and `up`, which make one column of a result from two of a product."""

from functools import lru_cache
from typing import Annotated, Literal, TypeAlias

from pydantic import AfterValidator

from ckbuilder.errors import ArgumentError
from ckbuilder.problem.expression import Node, parse_expression
from ckbuilder.problem.fields import AnyCase
from ckbuilder.problem.spelling import quote, squash, suggest

GATES = {
    "swiglu": "silu(gate) * up",
    "geglu": "gelu(gate) * up",
    "geglu_tanh": "gelu_tanh(gate) * up",
    "reglu": "relu(gate) * up",
    # Unlike clamp, min and max pass the gradient at their bounds, as PyTorch's clamp does.
    "clamped_swiglu": "(min(max(up, -7), 7) + 1) * min(gate, 7) * sigmoid(1.702 * min(gate, 7))",
}


@lru_cache(maxsize=256)
def parse_gate(text: str) -> Node:
    """The tree of a preset, or of an expression."""
    preset = next((body for name, body in GATES.items() if squash(name) == squash(text)), None)
    if preset is None and text.strip().isidentifier():
        raise ArgumentError(f"unknown gate {quote(text)}; {suggest(text, GATES)}")
    expression = parse_expression(preset or text, "gate")
    if expression.names != ("up",):
        raise ArgumentError(f"expected an expression in 'gate' and 'up', with no other name; got {quote(text)}")
    return expression.tree


def _checked(text: str) -> str:
    parse_gate(text)
    return text


GateText: TypeAlias = Annotated[str, AfterValidator(_checked)]
GateLayout: TypeAlias = Annotated[Literal["halves", "interleaved"], AnyCase]
