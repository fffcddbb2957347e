"""The language of `epilogue`, `a_op` and `b_op`: text in, a tree of known functions out."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from ckbuilder.errors import ArgumentError
from ckbuilder.limits import MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_LENGTH, MAX_EXPRESSION_NAMES
from ckbuilder.problem.spelling import quote, squash, suggest


@dataclass(frozen=True)
class Name:
    """The subject (`acc`, `a` or `b`), or a keyword of `run`."""

    name: str


@dataclass(frozen=True, eq=False)
class Number:
    """A literal: an int that fits int32, or a float that fits fp32."""

    value: int | float

    # 1 and 1.0, or 0.0 and -0.0, are equal to Python but give different kernels.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Number) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(self.value)


@dataclass(frozen=True)
class Call:
    """One of `FUNCTIONS`, with exactly its number of arguments."""

    function: str
    arguments: tuple["Node", ...]


Node: TypeAlias = Name | Number | Call


@dataclass(frozen=True)
class Expression:
    tree: Node
    names: tuple[str, ...]
    """The user's names in order of first appearance, without the subject."""


_ACTIVATIONS = "relu gelu gelu_tanh silu sigmoid tanh hardswish softplus"
_UNARY = f"neg abs {_ACTIVATIONS} exp log sqrt rsqrt round floor step sin cos atan"
_BINARY = "add sub mul div pow min max fmax leaky_relu elu"
FUNCTIONS = {**dict.fromkeys(_UNARY.split(), 1), **dict.fromkeys(_BINARY.split(), 2), "clamp": 3}
"""Every function that a tree can hold, and how many arguments it takes."""
INTEGER_FUNCTIONS = frozenset({"add", "sub", "mul", "neg", "abs", "min", "max", "clamp", "relu"})
"""These are computed in int32 when all their arguments are integers. All else is fp32, or fp64 in an fp64 problem."""

PRESETS = {
    "pass_through": "acc",
    "bias": "acc + bias",
    "bias_clamp": "clamp(acc + bias, lo, hi)",
    "bilinear": "alpha * acc + beta * d",
    "clamp": "clamp(acc, lo, hi)",
    "scale": "acc * scale",
}
RESERVED = ("acc", "a", "b", "out", "stream", "workspace", "offsets", "accumulate")

_ALIASES = {
    "swish": "silu",
    "clip": "clamp",
    "minimum": "min",
    "maximum": "max",
    "logistic": "sigmoid",
    "rint": "round",
}
_DEFAULTS = {"leaky_relu": Number(0.01), "elu": Number(1.0)}
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_LARGEST_FP32 = 3.4028235e38
_GRAMMAR = "an expression holds names, numbers, + - * / **, and functions with positional arguments"


@lru_cache(maxsize=1024)
def parse_expression(text: str, subject: str) -> Expression:
    """Parse an expression in `subject`, which is `acc`, `a` or `b`. Only `acc` has presets."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise ArgumentError(f"expected at most {MAX_EXPRESSION_LENGTH} characters; got {len(text)}")
    source = " ".join(text.split())
    if subject == "acc" and source.isidentifier():
        source = next((body for name, body in PRESETS.items() if squash(name) == squash(source)), source)
    tree = _convert(_syntax(source), 0)
    names = dict.fromkeys(_names(tree))
    for name in names:
        if name in RESERVED and name != subject:
            raise ArgumentError(f"{name!r} is reserved and cannot be used in an expression in {subject!r}")
    if subject not in names:
        function = source.lower() if source.lower() in (*FUNCTIONS, *_ALIASES, "relu6") else "relu"
        presets = f", or one of the presets {', '.join(PRESETS)}" if subject == "acc" else ""
        raise ArgumentError(
            f"expected an expression in {subject!r}, such as '{function}({subject})'{presets}; got {quote(text)}"
        )
    del names[subject]
    if len(names) > MAX_EXPRESSION_NAMES:
        raise ArgumentError(f"expected at most {MAX_EXPRESSION_NAMES} names; got {len(names)}")
    return Expression(tree, tuple(names))


def _syntax(source: str) -> ast.expr:
    if stray := re.search(r"[^\w +\-*/().,]", source):
        raise ArgumentError(f"{_GRAMMAR}; got {stray[0]!r} in {quote(source)}")
    try:
        return ast.parse(source, mode="eval").body
    except SyntaxError as error:
        raise ArgumentError(f"cannot read {quote(source)}: {error.msg}") from None
    except (RecursionError, MemoryError):  # The two ways in which Python's parser reports a full stack.
        raise _too_deep() from None


def _too_deep() -> ArgumentError:
    return ArgumentError(f"expected operations nested at most {MAX_EXPRESSION_DEPTH} deep")


def _convert(node: ast.expr, depth: int) -> Node:
    if depth > MAX_EXPRESSION_DEPTH:
        raise _too_deep()
    match node:
        case ast.Name(name):
            return Name(name)
        case ast.Constant(int() | float() as value) if not isinstance(value, bool):
            return _number(value)
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)) if not isinstance(value, bool):
            return _number(-value)
        case ast.UnaryOp(ast.USub(), operand):
            return _call("neg", [operand], depth)
        case ast.UnaryOp(ast.UAdd(), operand):
            return _convert(operand, depth + 1)
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return _call(_OPERATORS[type(operator)], [left, right], depth)
        case ast.Call(ast.Name(function), arguments, []):
            return _call(function, arguments, depth)
    raise ArgumentError(
        f"{_GRAMMAR}; got Python's {type(getattr(node, 'op', node)).__name__} at column {node.col_offset + 1}"
    )


def _number(value: int | float) -> Number:
    if abs(value) > _LARGEST_FP32:
        raise ArgumentError(f"expected numbers within fp32's range, up to {_LARGEST_FP32:.2g}")
    return Number(value if -(2**31) <= value < 2**31 else float(value))


def _call(written: str, operands: list[ast.expr], depth: int) -> Call:
    function = _ALIASES.get(written.lower(), written.lower())
    folds = max(len(operands) - 2, 0) if function in ("min", "max") else 0
    arguments = [_convert(operand, depth + 1 + folds) for operand in operands]
    expected = 1 if function == "relu6" else FUNCTIONS.get(function)
    if expected is None:
        raise ArgumentError(f"unknown function {quote(written)}; {suggest(written, FUNCTIONS)}")
    if function in _DEFAULTS and len(arguments) == 1:
        arguments.append(_DEFAULTS[function])
    for _ in range(folds):
        arguments[:2] = [Call(function, tuple(arguments[:2]))]
    if len(arguments) != expected:
        raise ArgumentError(f"{written} takes {expected} argument{'s' * (expected > 1)}; got {len(operands)}")
    if function == "relu6":
        return Call("clamp", (arguments[0], Number(0), Number(6)))
    return Call(function, tuple(arguments))


def _names(node: Node) -> Iterator[str]:
    if isinstance(node, Name):
        yield node.name
    elif isinstance(node, Call):
        for argument in node.arguments:
            yield from _names(argument)
