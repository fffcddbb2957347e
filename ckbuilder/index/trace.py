"""Traces planning over symbolic sizes, so that one plan serves a whole class of them.

A trace records two things: the arithmetic that leads from a call's sizes to the numbers of its launches, and a guard
for every comparison whose outcome planning has seen. It then writes both as a Python function. For other sizes that
function returns exactly the numbers that planning would have computed, or None if planning would have branched
another way.

A *hint* is a guard on which only speed depends, such as a size's class. The function can be told to ignore those.

Planning code does not use this module: it computes with `Dynamic` (`values.py`), which does the recording.
"""

import marshal
import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

Replay: TypeAlias = Callable[..., Any]
"""A traced function of the sizes, and of the keyword `ignores_hints`. It returns None where a guard fails."""

_CODE = {
    **{symbol: f"{{}} {symbol} {{}}" for symbol in ("+", "*", "//", "%", "<<")},
    **{name: f"{name}({{}}, {{}})" for name in ("min", "max", "gcd")},
    "bit_length": "{}.bit_length()",
}


@dataclass(eq=False, slots=True)
class Node:
    """One of the sizes, or the result of one operation. Its guard is the range from `low` to `high`."""

    trace: "Trace"
    number: int
    operator: str | None = None
    operands: tuple["Term", ...] = ()
    low: int | None = None
    high: int | None = None

    @property
    def condition(self) -> str | None:
        """The guard as Python."""
        if self.low == self.high:
            return None if self.low is None else f"v{self.number} == {self.low}"
        return _range_condition(self.low, f"v{self.number}", self.high)


class Term(NamedTuple):
    """The number `scale * node + offset`, or with no node a constant.

    Adding a constant or multiplying by one makes no new node. Most of a plan's comparisons then merge into the ranges
    of a few nodes.
    """

    node: Node | None
    scale: int
    offset: int

    @property
    def folded(self) -> "Term":
        """The same number, as a constant if a guard has fixed its node."""
        node = self.node
        if node is not None and node.low is not None and node.low == node.high:
            return constant(self.scale * node.low + self.offset)
        return self


def constant(value: int) -> Term:
    return Term(None, 0, value)


def _affine(node: Node | None, scale: int, offset: int) -> Term:
    return Term(node, scale, offset) if scale else constant(offset)


def _without_factor(term: Term, factor: int) -> Term:
    return Term(term.node, term.scale // factor, term.offset // factor)


def apply(operator: str, result: int, *operands: Term) -> Term:
    """The term for one operation, whose `result` for the traced sizes is known."""
    operands = tuple(each.folded for each in operands)
    node = next((each.node for each in operands if each.node), None)
    if node is None:
        return constant(result)
    if operator == "-":
        a, b = operands
        return _add(node.trace, a, _affine(b.node, -b.scale, -b.offset))
    if operator == "+":
        return _add(node.trace, *operands)
    if operator == "*":
        return _multiply(node.trace, *operands)
    if operator in ("//", "%", "gcd"):
        a, b = operands[::-1] if operator == "gcd" and operands[0].node is None else operands
        if b.node is None and b.offset and a.scale % b.offset == 0:  # The node's part is a whole multiple of b.
            return _without_factor(a, b.offset) if operator == "//" else constant(result)
    return Term(node.trace.node(operator, *operands), 1, 0)


def _add(trace: "Trace", a: Term, b: Term) -> Term:
    offset = a.offset + b.offset
    if a.node is None or b.node is None or a.node is b.node:
        return _affine(a.node or b.node, a.scale + b.scale, offset)
    if a.node.number > b.node.number:
        a, b = b, a
    factor = math.gcd(a.scale, b.scale) * (1 if a.scale > 0 else -1)
    total = trace.node("+", Term(a.node, a.scale // factor, 0), Term(b.node, b.scale // factor, 0))
    return Term(total, factor, offset)


def _multiply(trace: "Trace", a: Term, b: Term) -> Term:
    if a.node is None or b.node is None:
        term, factor = (a, b.offset) if a.node else (b, a.offset)
        return _affine(term.node, term.scale * factor, term.offset * factor)
    if a.node.number > b.node.number:
        a, b = b, a
    a_factor, b_factor = (math.gcd(each.scale, each.offset) * (1 if each.scale > 0 else -1) for each in (a, b))
    return Term(trace.node("*", _without_factor(a, a_factor), _without_factor(b, b_factor)), a_factor * b_factor, 0)


def guard(term: Term, low: int | None, high: int | None) -> None:
    """Records that planning relies on `low <= term <= high`. None stands for no bound."""
    node, scale, offset = term
    if node is None:
        return
    if scale < 0:
        low, high = high, low
    if low is not None:
        bound = -((offset - low) // scale)  # This division rounds up.
        node.low = bound if node.low is None else max(node.low, bound)
    if high is not None:
        bound = (high - offset) // scale
        node.high = bound if node.high is None else min(node.high, bound)


def hint(term: Term, low: int | None, high: int | None) -> None:
    """Records that the plan is the fastest only if `low <= term <= high`."""
    if term.node and (low, high) != (None, None):
        term.node.trace.hints[term, low, high] = None


def _range_condition(low: int | None, code: str, high: int | None) -> str:
    return " <= ".join(str(part) for part in (low, code, high) if part is not None)


class Pack(NamedTuple):
    """Among a trace's outputs, the bytes that `struct.pack` makes of these terms."""

    format: str
    terms: tuple[Term, ...]


Output: TypeAlias = Term | Pack | bytes | tuple["Output", ...] | None


class Trace:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._by_operation: dict[tuple[str, tuple[Term, ...]], Node] = {}
        self.hints: dict[tuple[Term, int | None, int | None], None] = {}

    def size(self) -> Term:
        """The next parameter of the traced function."""
        self._nodes.append(Node(self, len(self._nodes)))
        return Term(self._nodes[-1], 1, 0)

    def node(self, operator: str, *operands: Term) -> Node:
        """An operation that is repeated gets the same node."""
        node = self._by_operation.get((operator, operands))
        if node is None:
            node = self._by_operation[operator, operands] = Node(self, len(self._nodes), operator, operands)
            self._nodes.append(node)
        return node

    def source(self, output: Output) -> str:
        """The function `replay`, which checks the guards and returns the output."""
        parameters = [node for node in self._nodes if node.operator is None]
        lines = [f"def replay({''.join(f'v{node.number}, ' for node in parameters)}*, ignores_hints=False):"]
        written: set[Node] = set()

        def write(node: Node) -> None:
            """A guard follows its node at once, since it may be what keeps a later divisor from being zero."""
            if node not in written:
                written.add(node)
                for operand in _nodes_in(node.operands):
                    write(operand)
                if node.operator:
                    lines.append(f" v{node.number} = {_CODE[node.operator].format(*map(_code, node.operands))}")
                if node.condition:
                    lines.append(f" if not {node.condition}: return None")

        # The guard of an operation on constants holds by itself.
        operations = [node for node in self._nodes if node.condition and any(_nodes_in(node.operands))]
        # A call may have to try many classes. These mostly differ in alignment, so those guards come first.
        alignments = [node for node in operations if node.operator in ("gcd", "%")]
        for node in alignments:
            write(node)
        for term, low, high in self.hints:
            for node in _nodes_in(term):
                write(node)
            lines.append(f" if not ({_range_condition(low, _code(term), high)} or ignores_hints): return None")
        for node in (*operations, *parameters, *_nodes_in(output)):
            write(node)
        return "\n".join([*lines, f" return {_code(output)}"])


def _nodes_in(output: Any) -> Iterable[Node]:
    if isinstance(output, Term):
        if node := output.folded.node:
            yield node
    elif isinstance(output, tuple):
        for each in output.terms if isinstance(output, Pack) else output:
            yield from _nodes_in(each)


def _code(output: Any) -> str:
    if isinstance(output, Term):
        node, scale, offset = output.folded
        if node is None:
            return f"({offset})"
        scaled = f"v{node.number}" if scale == 1 else f"{scale} * v{node.number}"
        return f"({scaled} + {offset})" if offset else f"({scaled})"
    if isinstance(output, Pack):
        return f"pack({output.format!r}, {', '.join(map(_code, output.terms))})"
    if isinstance(output, tuple):
        return f"({''.join(f'{_code(each)}, ' for each in output)})"
    return repr(output)


def compile_replay(source: str) -> bytes:
    """What `Trace.source` wrote, as this Python's bytecode. Compiling takes milliseconds, so the planner does it."""
    return marshal.dumps(compile(source, "<traced plan>", "exec"))


@lru_cache(maxsize=256)
def load_replay(bytecode: bytes) -> Replay:
    namespace: dict[str, Any] = {"pack": struct.pack, "gcd": math.gcd}
    exec(marshal.loads(bytecode), namespace)
    replay: Replay = namespace["replay"]
    return replay
