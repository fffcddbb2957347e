"""The three kinds of number in a kernel: constants, launch arguments and values that only the device knows.

Planning code does plain arithmetic on all three. Whatever touches a `Dynamic` (`dynamic.py`) becomes a launch argument,
so sizes that a problem leaves open never reach the source.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ckbuilder.index.dynamic import Dynamic as Dynamic
from ckbuilder.index.dynamic import gcd, identity, minimum
from ckbuilder.index.dynamic import is_constant as is_constant


def _operator(symbol: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    return lambda self, other: _combine(symbol, other, self) if reflected else _combine(symbol, self, other)


@dataclass(frozen=True, eq=False)
class Expr:
    """A value that differs between blocks, with what is known of it. Dividends must not be negative."""

    code: str
    """An operator, or C++ if there are no operands."""
    low: int
    high: int
    multiple: int = 1
    operands: tuple["Value", ...] = ()
    name: str | None = None
    """If set, a block computes it once, under this name."""
    choices: tuple[int, ...] = ()
    """All its values but zero. A divisor must have them, so that no division reaches the device."""

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __rfloordiv__, __rmod__ = _operator("//", True), _operator("%", True)


Value: TypeAlias = int | Expr


def value_range(value: Value) -> tuple[int, int]:
    """Its lowest and its highest possible value."""
    return (value.low, value.high) if isinstance(value, Expr) else (value, value)


def upper_bound(value: Value) -> int:
    """Its highest possible value, which is a launch argument unless the value is a constant."""
    return Dynamic(value.high, f"upper bound of {value.name or 'a size'}") if isinstance(value, Expr) else value


def multiple(value: Value) -> int:
    """A number that is known to divide it. Everything divides 0."""
    return value.multiple if isinstance(value, Expr) else abs(value)


def product(values: Iterable[Value]) -> Value:
    result: Value = 1
    for value in values:
        result = result * value
    return result


def digits(extents: Sequence[Value], index: Value) -> list[Value]:
    """An index split along so many extents, of which the last is the fastest."""
    found: list[Value] = []
    for extent in extents[:0:-1]:
        found.insert(0, index % extent)
        index = index // extent
    return [index, *found]


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts that have at most `most` each."""
    return ceil_div(count, ceil_div(count, most))


def round_up(a: int, unit: int) -> int:
    return ceil_div(a, unit) * unit


def derived(value: int, name: str, *inputs: Value) -> int:
    """A number computed by other means than arithmetic, which is dynamic if any input is."""
    return int(value) if all(type(each) is int for each in inputs) else Dynamic(value, name)


def variable(code: str, count: int) -> Value:
    """A field of the block's position, from 0 to count - 1."""
    return 0 if is_constant(count, 1) else Expr(code, 0, max(count - 1, 0))


def named(value: Value, name: str, choices: Iterable[int] = ()) -> Value:
    if not isinstance(value, Expr):
        return value
    return replace(value, name=name, choices=tuple(sorted(set(choices) - {0})))


def _choices(value: Value) -> tuple[int, ...]:
    return value.choices if isinstance(value, Expr) else (value,) if type(value) is int else ()


def _combine(symbol: str, a: Value, b: Value) -> Any:
    if not isinstance(a, int | Dynamic | Expr) or not isinstance(b, int | Dynamic | Expr):
        return NotImplemented
    if (result := identity(symbol, a, b)) is not None:
        return result
    (a_low, a_high), (b_low, b_high) = value_range(a), value_range(b)
    if symbol == "%":
        return Expr(symbol, 0, minimum(a_high, b_high - 1), gcd(multiple(a), multiple(b)), (a, b))
    if symbol == "//":
        return Expr("/", max(a_low, 0) // b_high, a_high // max(b_low, 1), 1, (a, b))
    if symbol == "*":
        ends = [x * y for x in (a_low, a_high) for y in (b_low, b_high)]
        low, high = min(ends), max(ends)
    else:
        low, high = (a_low + b_low, a_high + b_high) if symbol == "+" else (a_low - b_high, a_high - b_low)
    divisor = multiple(a) * multiple(b) if symbol == "*" else gcd(multiple(a), multiple(b))
    choices = {x * y for x in _choices(a) for y in _choices(b)} if symbol == "*" else set()
    return Expr(symbol, low, high, divisor, (a, b), choices=tuple(sorted(choices)))
