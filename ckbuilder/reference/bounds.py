"""Arithmetic in float64 that also carries the interval in which a correct kernel's value must lie."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import product

from ckbuilder.elements import Element
from ckbuilder.problem import Implementation
from ckbuilder.problem.expression import INTEGER_FUNCTIONS, Name, Node, Number
from ckbuilder.reference.arrays import Array, Arrays

FP32_ROUNDING = 2.0**-24
FP64_ROUNDING = 2.0**-53
FP16_TINY = 2.0**-14
"""The smallest normal fp16 number."""
_CORRECTLY_ROUNDED = INTEGER_FUNCTIONS | {"div", "sqrt", "leaky_relu", "round", "floor", "fmax", "step"}
_ROUNDING_FUNCTIONS = {"add", "sub", "mul", "div", "sqrt", "leaky_relu"}
"""Those of them whose result can have more bits than their arguments."""
_TURNING_POINTS = {
    "abs": 0.0,
    "leaky_relu": 0.0,
    "elu": 0.0,
    "gelu": -0.7517915,
    "gelu_tanh": -0.7524614,
    "silu": -1.2784645,
    "hardswish": -1.5,
}
"""Where a function may have an extreme that lies between its first argument's ends."""


@dataclass(frozen=True)
class Bounded:
    """`low <= value <= high`. From -inf to inf means undecided, as for a divisor that may be zero."""

    value: Array
    low: Array
    high: Array
    integer: bool = False

    @staticmethod
    def exactly(value: Array, integer: bool = False) -> "Bounded":
        return Bounded(value, value, value, integer)

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    @property
    def undecided(self) -> Array:
        return (self.low == -math.inf) & (self.high == math.inf)

    def map(self, function: Callable[[Array], Array]) -> "Bounded":
        """Apply a function that never decreases, or that only moves elements about."""
        if self.is_exact:
            return Bounded.exactly(function(self.value), self.integer)
        return Bounded(function(self.value), function(self.low), function(self.high), self.integer)


def number(arrays: Arrays, value: float, real: Element) -> Bounded:
    if isinstance(value, int):
        return Bounded.exactly(arrays.scalar(value), integer=True)
    return Bounded.exactly(arrays.rounded(arrays.scalar(value), real))


def _wrap(whole: Array) -> Array:
    return (whole + 2**31) % 2**32 - 2**31


class Sum:
    """A running sum of products, as a kernel keeps it in fp32, fp64 or int32, in any order."""

    def __init__(self, arrays: Arrays, shape: tuple[int, ...], operands: Element, how: Implementation) -> None:
        self.arrays, self.integer, self.how = arrays, operands.is_integer, how
        self.is_fp64 = operands is Element.FP64
        self.terms = 0
        self.total = arrays.zeros(shape)
        self.sizes = arrays.zeros(shape)
        """The sum of the terms' squares or, in fp64, of their magnitudes."""
        self.doubt: Array = None
        """What comes of operands whose `a_op` or `b_op` lands too near a tie, or that the chip may flush."""

    def add_product(self, a: Bounded, b: Bounded) -> None:
        """Add the matrix product `a @ b`."""
        if self.how.subnormals == "flush":
            a, b = self._maybe_flushed(a), self._maybe_flushed(b)
        self.terms += a.value.shape[-1]
        self.total += a.value @ b.value
        if not self.integer:
            self.sizes += self._size(a.value) @ self._size(b.value)
        if not (a.is_exact and b.is_exact):
            a_width, b_width = (self.arrays.xp.nan_to_num(each.high - each.low) for each in (a, b))
            doubt = a_width @ (abs(b.value) + b_width) + abs(a.value) @ b_width
            self.doubt = doubt if self.doubt is None else self.doubt + doubt

    def _size(self, values: Array) -> Array:
        return abs(values) if self.is_fp64 else values * values

    def _maybe_flushed(self, operand: Bounded) -> Bounded:
        """Widens each subnormal operand's interval to zero. Kernels that use no matrix instruction keep them."""
        xp = self.arrays.xp
        low = xp.where((operand.low > 0) & (operand.low < FP16_TINY), 0.0, operand.low)
        high = xp.where((operand.high < 0) & (operand.high > -FP16_TINY), 0.0, operand.high)
        return Bounded(operand.value, low, high)

    def add_terms(self, terms: Array, axis: int) -> None:
        self.terms += terms.shape[axis]
        self.total += terms.sum(axis)
        self.sizes += self._size(terms).sum(axis)

    def result(self) -> Bounded:
        """The sum and its error bound."""
        arrays, xp, total = self.arrays, self.arrays.xp, self.total
        if self.integer:
            total = arrays.convert(_wrap(arrays.convert(total, "int64")), "float64")
            if self.doubt is None:
                return Bounded.exactly(total, integer=True)
            return Bounded(total, total - self.doubt, total + self.doubt, integer=True)
        error = self._fp64_error() if self.is_fp64 else self._fp32_error()
        error = xp.where(xp.isfinite(total), error if self.doubt is None else error + self.doubt, 0.0)
        return Bounded(total, total - error, total + error)

    def _fp64_error(self) -> Array:
        """The worst case, twice, since this sum is no more exact than the kernel's.

        In any order, n terms are off by at most n roundings of the sum of their magnitudes, and by what underflows.
        With 53 bits that is still far less than a term, or than one rounding to fp32.
        """
        return 2 * (self.terms + 2) * (FP64_ROUNDING * self.sizes + math.ulp(0))

    def _fp32_error(self) -> Array:
        """The likely error, with a wide margin.

        In an order that does not depend on the values, no partial sum strays far past `|sum| + 3 * norm of the terms`.
        Roundings to nearest add up as the root of their number. Matrix cores truncate instead, which adds up
        linearly, but they keep extra bits and do it once for several terms. The worst-case bound, n * sum |terms|,
        would let a long sum lose many terms unnoticed.
        """
        relative = FP32_ROUNDING * (4 + 2 * math.sqrt(self.terms) + self.terms / 4)
        if self.how.tf32:
            relative += 2 * 2.0**-10  # Each operand keeps ten bits of its fraction.
        if self.how.subnormals == "bf16":
            relative += 2 * 2.0**-8  # Each operand is rounded to seven bits of fraction.
        if self.how.fast_sums:  # Runs of up to 256 terms are summed with 13 bits of fraction.
            relative += 2.0**-13 * (4 + 1.5 * math.sqrt(min(self.terms, 256)))
        return relative * (abs(self.total) + 3 * self.arrays.xp.sqrt(self.sizes))


def _functions(arrays: Arrays) -> dict[str, Callable[..., Array]]:
    xp = arrays.xp

    def relu(x: Array) -> Array:
        return xp.maximum(x, xp.zeros_like(x))

    return {
        "add": xp.add,
        "sub": xp.subtract,
        "mul": xp.multiply,
        "div": xp.divide,
        "neg": xp.negative,
        "pow": lambda x, y: x**y,
        "abs": xp.abs,
        "min": xp.minimum,
        "max": xp.maximum,
        "clamp": lambda x, low, high: xp.minimum(xp.maximum(x, low), high),
        "relu": relu,
        "leaky_relu": lambda x, slope: xp.where(x > 0, x, x * slope),
        "elu": lambda x, alpha: xp.where(x > 0, x, alpha * xp.expm1(x)),
        "gelu": lambda x: x * (1 + arrays.erf(x / math.sqrt(2))) / 2,
        "gelu_tanh": lambda x: x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
        "silu": lambda x: x / (1 + xp.exp(-x)),
        "sigmoid": lambda x: 1 / (1 + xp.exp(-x)),
        "tanh": xp.tanh,
        "hardswish": lambda x: x * (x + 3).clip(0, 6) / 6,
        "softplus": lambda x: relu(x) + xp.log1p(xp.exp(-abs(x))),
        "exp": xp.exp,
        "log": xp.log,
        "sqrt": xp.sqrt,
        "rsqrt": lambda x: 1 / xp.sqrt(x),
        "round": xp.round,
        "floor": xp.floor,
        "step": lambda x: arrays.convert(x > 0, "float64"),
        "fmax": xp.fmax,
        "sin": xp.sin,
        "cos": xp.cos,
        "atan": xp.arctan,
    }


def _approximation(function: str, x: Array, y: Array, real: Element) -> Array:
    """How far an approximation of y = function(x) may be off: 16 roundings of its largest intermediate."""
    if function in ("exp", "pow"):
        scale = abs(y) * (4 + abs(x) if function == "exp" else 16)  # Both magnify the rounding of an exponent.
    elif function in ("gelu", "gelu_tanh", "silu", "hardswish"):
        scale = abs(x)
    else:
        scale = abs(y) + (function != "rsqrt")
    if real is Element.FP64:  # The reference's own functions are approximations of the same kind.
        return 2 * 16 * FP64_ROUNDING * scale + 2.0**-1022
    return 16 * FP32_ROUNDING * scale + 2.0**-126


def exact_value(arrays: Arrays, node: Node, lookup: Mapping[str, Array]) -> Array:
    """An expression's value in float64, with no bounds."""
    if isinstance(node, Name):
        return lookup[node.name]
    if isinstance(node, Number):
        return arrays.scalar(node.value)
    return _functions(arrays)[node.function](*(exact_value(arrays, each, lookup) for each in node.arguments))


def evaluate(arrays: Arrays, node: Node, lookup: Mapping[str, Bounded], real: Element = Element.FP32) -> Bounded:
    """An expression's value, and its range over the arguments' intervals and every allowed rounding to `real`."""
    if isinstance(node, Name):
        return lookup[node.name]
    if isinstance(node, Number):
        return number(arrays, node.value, real)
    arguments = [evaluate(arrays, argument, lookup, real) for argument in node.arguments]
    xp, plain = arrays.xp, _functions(arrays)[node.function]
    integer = node.function in INTEGER_FUNCTIONS and all(each.integer for each in arguments)

    def rounded(values: Array) -> Array:
        return arrays.rounded(values, real)

    def function(*values: Array) -> Array:
        if integer:
            return arrays.convert(_wrap(plain(*(arrays.convert(each, "int64") for each in values))), "float64")
        return plain(*values)

    if not integer:
        arguments = [each.map(rounded) if each.integer else each for each in arguments]
    value = function(*(each.value for each in arguments))
    inexact = [each for each in arguments if not each.is_exact]
    if integer and not inexact:
        return Bounded.exactly(value, integer=True)

    ends: list[tuple[Array, ...]] = [(each.value,) if each.is_exact else (each.low, each.high) for each in arguments]
    if node.function in _TURNING_POINTS and not arguments[0].is_exact:
        turning = arrays.scalar(_TURNING_POINTS[node.function])
        ends[0] += (xp.minimum(xp.maximum(arguments[0].low, turning), arguments[0].high),)
    samples = [value, *(function(*corner) for corner in product(*ends))] if inexact else [value]
    low, high = reduce(xp.minimum, samples), reduce(xp.maximum, samples)
    undecided = xp.isnan(low) & ~reduce(xp.logical_and, map(xp.isnan, samples))
    for each in inexact:
        undecided = undecided | each.undecided
    if node.function in ("pow", "div"):  # Their pole may lie between the ends.
        critical = arguments[node.function == "div"]
        undecided = undecided | ((critical.low < 0) & (critical.high > 0))
    if node.function not in _CORRECTLY_ROUNDED:
        error = _approximation(node.function, arguments[0].value, value, real)
        if node.function in ("sin", "cos"):  # They may turn anywhere between the ends, but their slope is at most 1.
            error = error + (arguments[0].high - arguments[0].low)
        error = xp.where(xp.isfinite(error), error, 0.0)
        low, high = low - error, high + error
    if not integer:  # A compiler may round here, or fuse this step with the next and not round.
        low, high = xp.minimum(low, rounded(low)), xp.maximum(high, rounded(high))
    if not integer and real is Element.FP64 and node.function in _ROUNDING_FUNCTIONS:
        # The ends are rounded already, and the value of a fused step may lie just beyond them.
        below, above = (xp.nextafter(end, arrays.scalar(far)) for end, far in ((low, -math.inf), (high, math.inf)))
        low, high = xp.where(xp.isfinite(low), below, low), xp.where(xp.isfinite(high), above, high)
    return Bounded(value, xp.where(undecided, -math.inf, low), xp.where(undecided, math.inf, high), integer)
