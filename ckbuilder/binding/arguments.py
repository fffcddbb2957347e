"""A call's arguments, as far as planning depends on them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeAlias

from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.index.tensors import Scalar, Signature
from ckbuilder.index.work import Work
from ckbuilder.limits import MAX_ELEMENTS
from ckbuilder.problem import Direction, Problem
from ckbuilder.problem.causal import WRITTEN_ARRAYS
from ckbuilder.problem.expert_steps import OPERANDS
from ckbuilder.problem.expression import Expression, parse_expression

Shape: TypeAlias = tuple[int, ...]

SUBJECTS = {"a": "a_op", "b": "b_op", "acc": "epilogue"}
"""What the operands and the result are called in expressions, and the fields that hold those."""


@dataclass(frozen=True)
class Given:
    """One array. `slot` is its place among the call's addresses."""

    name: str
    shape: Shape
    strides: Shape
    element: Element
    slot: int
    alignment: int = 16

    @staticmethod
    def dense(name: str, shape: Shape, element: Element, slot: int) -> "Given":
        return Given(name, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), element, slot)

    def check_limit(self) -> None:
        if math.prod(extent or 1 for extent in self.shape) > MAX_ELEMENTS:
            raise ArgumentError(f"{self.name}: expected at most 2**48 elements; got shape {self.shape}")

    def with_sizes(self, sizes: Iterator[int]) -> "Given":
        """The same array with the next of these numbers as its shape, and then as its strides."""
        shape, strides = tuple(islice(sizes, len(self.shape))), tuple(islice(sizes, len(self.shape)))
        return Given(self.name, shape, strides, self.element, self.slot, self.alignment)


Argument: TypeAlias = Given | Scalar | list[Given]


def arrays_in(argument: Argument | None) -> list[Given]:
    return argument if isinstance(argument, list) else [argument] if isinstance(argument, Given) else []


@dataclass(frozen=True)
class Arguments:
    """Slots run through the operands, the names in the order of `keyword_names`, the offsets and the results."""

    operands: tuple[Argument, ...]
    named: Mapping[str, Argument]
    result_slot: int
    offsets: Argument | None = None
    out: Argument | None = None
    accumulate: bool = False

    @cached_property
    def arrays(self) -> list[Given]:
        """In the order of their slots."""
        arguments = (*self.operands, *self.named.values(), self.offsets, self.out)
        return [given for argument in arguments for given in arrays_in(argument)]

    @property
    def sizes(self) -> list[int]:
        """Each array's shape and then its strides."""
        return [size for given in self.arrays for size in (*given.shape, *given.strides)]

    def with_sizes(self, sizes: Iterable[int]) -> "Arguments":
        """The same arguments with other `sizes`."""
        left = iter(sizes)

        def resized(argument: Any) -> Any:
            if isinstance(argument, list):
                return [*map(resized, argument)]
            return argument.with_sizes(left) if isinstance(argument, Given) else argument

        operands = tuple(map(resized, self.operands))
        named = {name: resized(argument) for name, argument in self.named.items()}
        return Arguments(operands, named, self.result_slot, resized(self.offsets), resized(self.out), self.accumulate)

    def residuals(self, problem: Problem) -> set[tuple[int, int]]:
        """The slots of each result and of each array that is read only at the result's element being written."""
        if problem.op == "causal_conv":  # A state can be replaced in place.
            new, old = (arrays_in(self.named.get(name)) for name in ("final_states", "initial_states"))
            return {(result.slot, given.slot) for result, given in zip(new, old, strict=False)}
        names = set(names_of(problem, "acc")) - {*names_of(problem, "a"), *names_of(problem, "b")}
        results, lists = arrays_in(self.out), (arrays_in(self.named[name]) for name in names)
        pairs = (zip(results, arrays, strict=True) for arrays in lists if len(arrays) == len(results))
        return {(result.slot, given.slot) for each in pairs for result, given in each}

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(argument for argument in self.named.values() if isinstance(argument, Scalar))

    @property
    def signature(self) -> Signature:
        """With one result, and the workspace."""
        return self.signature_with(1)

    def signature_with(self, results: int) -> Signature:
        return Signature(self.result_slot + results + 1, self.scalars)


@dataclass(frozen=True)
class Bound:
    work: Work
    shapes: list[Shape]
    """Of the result and then of the further ones, or of each result of a list."""
    element: Element
    is_list: bool = False
    is_declared: bool = True
    """False if typical sizes stand in for open ones."""
    further: tuple[Element, ...] = ()
    """The types of the results that come after the first, such as its mean and variance."""
    written_shapes: tuple[Shape, ...] = ()
    """Of the keywords' arrays that a call has to write even if its results are empty."""

    @property
    def is_empty(self) -> bool:
        return not any(map(math.prod, (*self.shapes, *self.written_shapes)))


def expression_in(problem: Problem, subject: str) -> Expression | None:
    text = getattr(problem, SUBJECTS[subject], None)
    return None if text is None else parse_expression(text, subject)


def names_of(problem: Problem, subject: str) -> tuple[str, ...]:
    expression = expression_in(problem, subject)
    return expression.names if expression else ()


def expression_names(problem: Problem) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for subject in SUBJECTS for name in names_of(problem, subject)))


def keyword_names(problem: Problem) -> tuple[str, ...]:
    """The keywords that every call must have."""
    if problem.op == "causal_conv":
        return problem.arrays
    return expression_names(problem) + (problem.keywords if problem.op == "grouped_gemm" else ())


def written_names(problem: Problem) -> tuple[str, ...]:
    """The keywords, other than `out`, whose arrays a call writes."""
    return tuple(name for name in problem.arrays if name in WRITTEN_ARRAYS) if problem.op == "causal_conv" else ()


def operand_names(problem: Problem) -> tuple[str, ...]:
    if problem.op == "causal_conv":
        return ("x", "w", "dy") if problem.direction == "backward" else ("x", "w")
    if problem.op == "conv":
        pairs = {Direction.FORWARD: "x w", Direction.BACKWARD_DATA: "dy w", Direction.BACKWARD_WEIGHT: "x dy"}
        return tuple(pairs[problem.direction].split())
    if problem.op == "normalization":
        if problem.direction == "backward":
            return "dy", "x", "mean", "variance"
        return ("x",) if problem.statistics == "computed" else ("x", "mean", "variance")
    if problem.op == "expert_step":
        return OPERANDS[problem.step]
    return {"grouped_gemm": ("a", "b"), "column_to_image": ("columns",), "image_to_column": ("image",)}[problem.op]
