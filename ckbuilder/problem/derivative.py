"""Differentiates expressions. At a kink, an activation's slope is the one that PyTorch gives it."""

import math
from collections.abc import Callable

from ckbuilder.problem.expression import Call, Name, Node, Number

_ZERO, _ONE = Number(0.0), Number(1.0)


def _call(function: str, *arguments: Node | float) -> Node:
    return Call(function, tuple(Number(float(each)) if isinstance(each, int | float) else each for each in arguments))


def _times(*factors: Node | float) -> Node:
    """A factor of zero drops the others, which may be infinite where they do not matter."""
    first, *others = (Number(float(each)) if isinstance(each, int | float) else each for each in factors)
    if not others:
        return first
    rest = _times(*others)
    if _ZERO in (first, rest):
        return _ZERO
    return rest if first == _ONE else first if rest == _ONE else _call("mul", first, rest)


def _plus(a: Node | float, b: Node) -> Node:
    return b if a == _ZERO else _times(a) if b == _ZERO else _call("add", a, b)


def _above(a: Node | float, b: Node | float) -> Node:
    return _call("step", _call("sub", a, b))


def _complement(a: Node) -> Node:
    return _call("sub", 1, a)


def _gated_by_sigmoid(x: Node, gate: Node, gate_slope: Node | float) -> Node:
    """The slope of x * sigmoid(gate)."""
    sigmoid = _call("sigmoid", gate)
    return _times(sigmoid, _plus(1, _times(x, _complement(sigmoid), gate_slope)))


def _gelu_tanh(x: Node) -> Node:
    factor, cubic, square = math.sqrt(8 / math.pi), 0.044715, _times(x, x)
    gate = _times(factor, x, _plus(1, _times(cubic, square)))
    return _gated_by_sigmoid(x, gate, _times(factor, _plus(1, _times(3 * cubic, square))))


def _gelu(x: Node) -> Node:
    density = _times(1 / math.sqrt(2 * math.pi), _call("exp", _times(-0.5, x, x)))
    return _plus(_call("normal_cdf", x), _times(x, density))


def _hardswish(x: Node) -> Node:
    is_curved = _times(_above(x, -3), _above(3, x))
    return _plus(_complement(_above(3, x)), _times(is_curved, _plus(0.5, _call("div", x, 3))))


def _leaking(x: Node, slope_below: Node) -> Node:
    return _plus(_call("step", x), _times(_complement(_call("step", x)), slope_below))


def _elu(x: Node, alpha: Node) -> tuple[Node, Node]:
    exponential = _call("exp", _call("min", x, 0))
    return _leaking(x, _times(alpha, exponential)), _call("sub", exponential, 1)


def _clamp(x: Node, low: Node, high: Node) -> tuple[Node, Node, Node]:
    is_below_high = _above(high, _call("max", x, low))
    is_above_low = _above(x, low)
    return (
        _times(is_above_low, is_below_high),
        _times(_complement(is_above_low), is_below_high),
        _complement(is_below_high),
    )


# From a function's arguments to its derivative by each of them.
_SLOPES: dict[str, Callable[..., tuple[Node | float, ...]]] = {
    "add": lambda a, b: (1, 1),
    "sub": lambda a, b: (1, -1),
    "mul": lambda a, b: (b, a),
    "div": lambda a, b: (_call("div", 1, b), _call("div", _call("div", _call("neg", a), b), b)),
    "pow": lambda a, b: (_times(b, _call("pow", a, _call("sub", b, 1))), _times(_call("pow", a, b), _call("log", a))),
    "min": lambda a, b: (_complement(_above(a, b)), _above(a, b)),
    **dict.fromkeys(("max", "fmax"), lambda a, b: (_complement(_above(b, a)), _above(b, a))),
    "clamp": _clamp,
    "neg": lambda x: (-1,),
    "abs": lambda x: (_call("sub", _call("step", x), _above(0, x)),),
    "relu": lambda x: (_call("step", x),),
    "leaky_relu": lambda x, slope: (_leaking(x, slope), _call("min", x, 0)),
    "elu": _elu,
    "gelu": lambda x: (_gelu(x),),
    "gelu_tanh": lambda x: (_gelu_tanh(x),),
    "silu": lambda x: (_gated_by_sigmoid(x, x, 1),),
    "sigmoid": lambda x: (_times(_call("sigmoid", x), _complement(_call("sigmoid", x))),),
    "tanh": lambda x: (_complement(_times(_call("tanh", x), _call("tanh", x))),),
    "hardswish": lambda x: (_hardswish(x),),
    "softplus": lambda x: (_call("sigmoid", x),),
    "exp": lambda x: (_call("exp", x),),
    "log": lambda x: (_call("div", 1, x),),
    "sqrt": lambda x: (_times(0.5, _call("rsqrt", x)),),
    "rsqrt": lambda x: (_call("div", _times(-0.5, _call("rsqrt", x)), x),),
    "sin": lambda x: (_call("cos", x),),
    "cos": lambda x: (_call("neg", _call("sin", x)),),
    "atan": lambda x: (_call("div", 1, _plus(1, _times(x, x))),),
    **dict.fromkeys(("round", "floor", "step"), lambda x: (0,)),
}


def derivative(node: Node, name: str) -> Node:
    """The tree of d node / d name. It may call `normal_cdf`, which users' expressions cannot."""
    if not isinstance(node, Call):
        return _ONE if node == Name(name) else _ZERO
    total: Node = _ZERO
    for argument, slope in zip(node.arguments, _SLOPES[node.function](*node.arguments), strict=True):
        total = _plus(total, _times(slope, derivative(argument, name)))
    return total
