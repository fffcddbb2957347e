"""How stored axes hold logical ones: checks arrays against that, and turns them into tensors."""

import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass

from ckbuilder.binding.arguments import Argument, Arguments, Given, Shape, arrays_in, expression_in
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.index.dynamic import open_size
from ckbuilder.index.tensors import ElementwiseOp, Operand, Scalar, Tensor
from ckbuilder.index.values import Dynamic, Value
from ckbuilder.limits import MAX_ELEMENTS
from ckbuilder.problem import Problem

_TWO_FORMATS = {"fp8": {Element.FP8_OCP, Element.FP8_FNUZ}, "bf8": {Element.BF8_OCP, Element.BF8_FNUZ}}


def one_array(argument: Argument | None, name: str) -> Given:
    if not isinstance(argument, Given):
        got = "a number" if isinstance(argument, Scalar) else "a list"
        raise ArgumentError(f"{name}: expected one array; got {got}")
    return argument


def first_out(arguments: Arguments, names: Sequence[str]) -> Given | None:
    """`out` is the first of the results with these names, or a tuple of all of them."""
    if not isinstance(arguments.out, list):
        return None if arguments.out is None else one_array(arguments.out, "out")
    if len(arguments.out) == len(names):
        return arguments.out[0]
    if len(names) == 1:
        raise ArgumentError("out: expected one array; got a list")
    raise ArgumentError(f"out: expected one array, or all of ({', '.join(names)}); got {len(arguments.out)}")


def check_element(given: Given, expected: Element, why: str) -> None:
    if given.element is not expected:
        for dtype, formats in _TWO_FORMATS.items():
            if {given.element, expected} == formats:
                why = f"this target's {dtype}; the same bits mean other values in the two formats, so convert the array"
        raise ArgumentError(f"{given.name}: expected {expected.value} ({why}); got {given.element.value}")


@dataclass(frozen=True)
class Storage:
    axes: tuple[str, ...]
    """For each stored axis, the letters of the logical ones that it merges, from the slowest."""
    label: str
    """The layout as users write it."""
    channels: str
    """The logical axes that a vector runs along."""

    def shape(self, extents: Mapping[str, int]) -> Shape:
        return tuple(math.prod(extents[axis] for axis in merged) for merged in self.axes)

    def check_rank(self, given: Given) -> None:
        if len(given.shape) != len(self.axes):
            raise ArgumentError(f"{given.name}: expected {len(self.axes)} axes ({self.label}); got shape {given.shape}")

    def infer(self, given: Given, extents: MutableMapping[str, int], wanted: str, dynamic: str) -> None:
        """Fill in those of the `wanted` extents that are all that a stored axis lacks."""
        for merged, size in zip(self.axes, given.shape, strict=True):
            unknown = [axis for axis in merged if axis not in extents]
            if len(unknown) != 1 or unknown[0] not in wanted:
                continue
            (axis,), known = unknown, math.prod(extents[axis] for axis in merged if axis in extents)
            if known and size % known:
                whole = "the groups" if "g" in merged and len(merged) == 2 else "its other factors"
                raise ArgumentError(
                    f"{given.name}: expected axis {self.axes.index(merged)} of {self.label} to be a multiple of "
                    f"{whole} ({known}); got shape {given.shape}"
                )
            if known:
                extents[axis] = open_size(size // known, axis) if axis in dynamic else int(size // known)

    def check(self, given: Given, extents: Mapping[str, int]) -> None:
        if given.shape != self.shape(extents):
            raise ArgumentError(
                f"{given.name}: expected shape {self.shape(extents)} ({self.label}), from the problem and the other "
                f"arrays; got {given.shape}"
            )

    def dense(self, name: str, extents: Mapping[str, int], element: Element, slot: int) -> Given:
        """A result that is yet to be allocated."""
        shape = self.shape(extents)
        if math.prod(shape) > MAX_ELEMENTS:
            raise ArgumentError(f"{name}: expected at most 2**48 elements; the result would have shape {shape}")
        return Given.dense(name, shape, element, slot)

    def result(self, arguments: Arguments, position: int, extents: Mapping[str, int], element: Element) -> Given:
        """The result at this position: the array that `out` has for it, or else one that is yet to be allocated."""
        for given in arrays_in(arguments.out)[position : position + 1]:
            check_element(given, element, "the type of this result")
            self.check(given, extents)
            return given
        return self.dense("out", extents, element, arguments.result_slot + position)

    def tensor(self, given: Given, extents: Mapping[str, int]) -> Tensor:
        """`given` has this shape, or 1 on axes where it is broadcast."""
        shape = self.shape(extents)
        sizes = [
            math.prod(extents[axis] for axis in merged) if size == whole else 1
            for merged, size, whole in zip(self.axes, given.shape, shape, strict=True)
        ]
        steps = _strides(given, sizes)
        strides: dict[str, Value] = {}
        for merged, size, whole, step in zip(self.axes, given.shape, shape, steps, strict=True):
            step = step if size == whole else 0
            for axis in reversed(merged):
                strides[axis] = step
                step = step * extents[axis]
        lead = sum((size - 1) * -step for size, step in zip(sizes, steps, strict=True) if step < 0 < size)
        span = 1 + sum(max(size - 1, 0) * abs(step) for size, step in zip(sizes, steps, strict=True))
        return Tensor(given.element, strides, given.slot, span, given.alignment, -lead, lead)

    def broadcast(self, given: Given, extents: Mapping[str, int]) -> Tensor:
        """An array that a formula names: a scalar, a vector along the channels, or one of this rank."""
        shape, vector = self.shape(extents), Storage((self.channels,), self.label, self.channels)
        if not given.shape:
            return Tensor(given.element, dict.fromkeys("".join(self.axes), 0), given.slot, 1, given.alignment)
        if len(given.shape) == 1 and given.shape in ((1,), vector.shape(extents)):
            return vector.tensor(given, extents)
        if len(given.shape) == len(shape) and all(a in (1, b) for a, b in zip(given.shape, shape, strict=True)):
            return self.tensor(given, extents)
        raise ArgumentError(
            f"{given.name}: expected a number, a vector of the {vector.shape(extents)[0]} channels, or an array of "
            f"{len(shape)} axes that broadcasts to {shape} ({self.label}); got shape {given.shape}"
        )


def image_storage(label: str, channel: str, letters: str | None = None) -> Storage:
    """For a layout, whose axes are its own letters by default. With no G, the channels' axis holds the groups too."""
    letters = letters or label.lower()
    axes = tuple(f"g{axis}" if axis == channel and "g" not in letters else axis for axis in letters)
    return Storage(axes, label, f"g{channel}")


def _strides(given: Given, sizes: Sequence[int]) -> list[int]:
    """The array's strides, as products of `sizes` where it is dense in some order: declared sizes then fix them too."""
    actual, step = list(given.strides), 1
    for axis in reversed(range(len(sizes))):
        if sizes[axis] <= 1 or not all(given.shape):  # Such a stride means nothing, and libraries put anything there.
            actual[axis] = step
        step = actual[axis] * max(sizes[axis], 1)
    strides, step = [0] * len(sizes), 1
    for axis in sorted(range(len(sizes)), key=lambda axis: (abs(actual[axis]), sizes[axis] > 1, -axis)):
        if actual[axis]:
            strides[axis] = step if actual[axis] == step else Dynamic(actual[axis], f"stride {given.slot}.{axis}")
            step = strides[axis] * sizes[axis] if sizes[axis] else strides[axis]
    return strides


def operand(
    problem: Problem, subject: str, tensor: Tensor, named: Mapping[str, Argument], tensor_of: Callable[[str], Tensor]
) -> Operand:
    """A tensor with the problem's expression in `subject`, if any. `tensor_of` binds a name that is no number."""
    expression = expression_in(problem, subject)
    if expression is None:
        return Operand(tensor)
    bound = {name: x if isinstance(x := named[name], Scalar) else tensor_of(name) for name in expression.names}
    return Operand(tensor, ElementwiseOp(expression.tree, bound))
