"""Launch arguments: integers that are known while planning, but are not compiled into the kernel.

A `Dynamic` takes part in integer arithmetic, and whatever depends on one is one too. It is not an `int`, so that no use
of its value can escape the trace (`trace.py`) that it may belong to:

| use | effect on the class of sizes that the plan serves |
| --- | --- |
| `+ - * // % <<`, `bit_length`, `minimum`, `maximum`, `gcd` | none |
| a comparison, `bool`, `abs`, and so the built-in `min`, `max` and `sorted` | it keeps to sizes with the same outcome |
| `int`, a float, an index, a hash or a string | it keeps to sizes that give this very value |

So planning code may do anything with one and stays correct, but the last row costs a new plan for each size.
"""

import math
import operator
import struct
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ckbuilder.index import trace
from ckbuilder.index.trace import Term

if TYPE_CHECKING:  # Planning code is annotated with `int` wherever either may come.
    _Integer = int
else:
    _Integer = object

_FUNCTIONS: dict[str, Callable[..., int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "<<": operator.lshift,
    "min": min,
    "max": max,
    "gcd": math.gcd,
}
_MAX_NAME_LENGTH = 120

Probes: TypeAlias = tuple[int, int]
"""A number's values for two made-up calls: one whose open sizes all usual strides divide, and one where none does."""
_MULTIPLE_OF_USUAL_STRIDES = math.lcm(*range(1, 17), 32, 64)


def _arithmetic(symbol: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        a, b = (other, self) if reflected else (self, other)
        if isinstance(other, float):
            return _FUNCTIONS[symbol](float(a), float(b))
        if not isinstance(other, int | Dynamic):
            return NotImplemented
        result = identity(symbol, a, b)
        return _apply(symbol, a, b) if result is None else result

    return method


def _comparison(compare: Callable[[Any, Any], bool], splits_at: int | None) -> Callable[[Any, Any], Any]:
    """The outcome is the same for all differences from `splits_at` up, and for all below it."""

    def method(self: Any, other: Any) -> Any:
        if isinstance(other, float):
            return compare(int(self) if math.isfinite(other) else 0, other)
        if not isinstance(other, int | Dynamic):
            return NotImplemented
        difference = self._value - _value_of(other)
        term = trace.apply("-", difference, self._term, term_of(other))
        if splits_at is None:  # An inequality is guarded by its sign, which keeps every guard a range.
            low, high = (0, 0) if difference == 0 else (1, None) if difference > 0 else (None, -1)
            trace.guard(term, low, high)
        elif difference >= splits_at:
            trace.guard(term, splits_at, None)
        else:
            trace.guard(term, None, splits_at - 1)
        return compare(difference, 0)

    return method


class Dynamic(_Integer):
    """A number that is passed at launch. `name` says how it came about."""

    __slots__ = ("_probes", "_term", "_value", "name")
    _value: int
    _term: Term
    _probes: Probes
    name: str

    def __new__(cls, value: int, name: str, term: Term | None = None, probes: Probes | None = None) -> "Dynamic":
        self = object.__new__(cls)
        self._value, self.name = _value_of(value), name
        self._term, self._probes = term or term_of(value), probes or _probes_of(value)
        return self

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", True)
    __lshift__, __rlshift__ = _arithmetic("<<"), _arithmetic("<<", True)

    __eq__, __ne__ = _comparison(operator.eq, None), _comparison(operator.ne, None)
    __lt__, __ge__ = _comparison(operator.lt, 0), _comparison(operator.ge, 0)
    __le__, __gt__ = _comparison(operator.le, 1), _comparison(operator.gt, 1)

    def __neg__(self) -> int:
        return _apply("-", 0, self)

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def bit_length(self) -> int:
        length = self._value.bit_length()
        return Dynamic(length, f"bits of {self.name}", trace.apply("bit_length", length, self._term))

    def __index__(self) -> int:
        trace.guard(self._term, self._value, self._value)
        return self._value

    def __truediv__(self, other: float) -> float:
        return float(self) / float(other)

    def __rtruediv__(self, other: float) -> float:
        return other / float(self)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))


def _value_of(number: int) -> int:
    return number._value if isinstance(number, Dynamic) else number


def _probes_of(number: int) -> Probes:
    return number._probes if isinstance(number, Dynamic) else (number, number)


def open_size(value: int, axis: str) -> Dynamic:
    """The extent of an axis, named by its letter, that the problem leaves open."""
    probe = _MULTIPLE_OF_USUAL_STRIDES * ord(axis)
    return Dynamic(value, axis, probes=(probe, probe + 1))


def for_all_sizes(compare: Callable[[int, int], bool], a: int, b: int) -> bool:
    """Whether a comparison holds for these sizes, and not just by chance, as when they happen to be even.

    A kernel that is specialised only on such facts serves all sizes. The probes judge what is chance; correctness does
    not rest on them, since the comparison is then made and guarded as any other.
    """
    return all(map(compare, _probes_of(a), _probes_of(b))) and compare(a, b)


def interval_of(size: int, starts: Sequence[int]) -> int:
    """How many of the ascending `starts` a size has reached, for a choice on which only speed depends.

    Such a plan is still correct for other sizes. It may serve the adjacent intervals while their own are made.
    """
    index, term = bisect_right(starts, _value_of(size)), term_of(size)

    def bounds(reach: int) -> tuple[int | None, int | None]:
        first, end = index - 1 - reach, index + reach
        return starts[first] if first >= 0 else None, starts[end] - 1 if end < len(starts) else None

    trace.hint(term, *bounds(0))
    trace.guard(term, *bounds(1))
    return index


def term_of(number: int) -> Term:
    return number._term if isinstance(number, Dynamic) else trace.constant(number)


def is_constant(value: object, number: int) -> bool:
    return type(value) is int and value == number


def identity(symbol: str, a: Any, b: Any) -> Any:
    """The result if a constant 0 or 1 decides it, and else None."""
    if is_constant(b, 1 if symbol in ("*", "//", "%") else 0):
        return 0 if symbol == "%" else a
    if (symbol == "+" and is_constant(a, 0)) or (symbol == "*" and is_constant(a, 1)):
        return b
    if symbol in ("*", "//", "%") and (is_constant(a, 0) or is_constant(b, 0)):
        return 0
    return None


def _apply(symbol: str, a: int, b: int) -> int:
    if not isinstance(a, Dynamic) and not isinstance(b, Dynamic):
        return _FUNCTIONS[symbol](a, b)
    if (symbol in ("//", "%") and b == 0) or (symbol == "<<" and b < 0):  # The comparison guards the replay too.
        raise ArithmeticError(f"cannot compute {a} {symbol} {b}")
    function, (a_even, a_odd), (b_even, b_odd) = _FUNCTIONS[symbol], _probes_of(a), _probes_of(b)
    value = function(_value_of(a), _value_of(b))
    is_defined = symbol != "<<" and (symbol not in ("//", "%") or (b_even and b_odd))
    probes = (function(a_even, b_even), function(a_odd, b_odd)) if is_defined else None
    left, right = (each.name if isinstance(each, Dynamic) else each for each in (a, b))
    name = f"{symbol}({left}, {right})" if symbol.isalpha() else f"({left} {symbol} {right})"
    return Dynamic(value, name[:_MAX_NAME_LENGTH], trace.apply(symbol, value, term_of(a), term_of(b)), probes)


def minimum(a: int, b: int) -> int:
    """Unlike `min`, it makes no guard, and gives a `Dynamic` if either is one."""
    return _apply("min", a, b) if isinstance(a, Dynamic) or isinstance(b, Dynamic) else min(a, b)


def maximum(a: int, b: int) -> int:
    return _apply("max", a, b) if isinstance(a, Dynamic) or isinstance(b, Dynamic) else max(a, b)


def gcd(*numbers: int) -> int:
    """It starts with the constants, since a `Dynamic` is often known to be a multiple of theirs."""
    common = math.gcd(*(each for each in numbers if not isinstance(each, Dynamic)))
    dynamic = [each for each in numbers if isinstance(each, Dynamic)]
    return common if common == 1 else reduce(lambda a, b: _apply("gcd", a, b), dynamic, common)


class Packed(NamedTuple):
    """Numbers that `struct.pack` will turn into a kernel's parameters."""

    format: str
    numbers: tuple[int, ...]

    def __bytes__(self) -> bytes:
        return struct.pack(self.format, *self.numbers)


def traced(output: Any) -> trace.Output:
    """Nested tuples of numbers as a trace's output."""
    if isinstance(output, Packed):
        return trace.Pack(output.format, tuple(map(term_of, output.numbers)))
    if isinstance(output, tuple | list):
        return tuple(map(traced, output))
    return term_of(output) if isinstance(output, int | Dynamic) else output


def concrete(output: Any) -> Any:
    """The same tuples with plain integers and bytes."""
    if isinstance(output, Packed):
        return bytes(output)
    if isinstance(output, tuple | list):
        return tuple(map(concrete, output))
    return int(output) if isinstance(output, Dynamic) else output
