"""A call's arguments, as far as planning depends on them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ckbuilder.elements import Element
from ckbuilder.index.tensors import Scalar, Signature
from ckbuilder.index.work import Work
from ckbuilder.problem import Direction, Problem
from ckbuilder.problem.expression import Expression, parse_expression

Shape: TypeAlias = tuple[int, ...]

_USUALLY_NUMBERS = ("alpha", "beta", "scale", "slope", "lo", "hi")


@dataclass(frozen=True)
class Given:
    """One array. `slot` is its place among the call's addresses."""

    name: str
    shape: Shape
    strides: Shape
    element: Element
    slot: int
    alignment: int = 16


Argument: TypeAlias = Given | Scalar | list[Given]


@dataclass(frozen=True)
class Arguments:
    """Slots run through the operands, the names in the order of `keyword_names`, the offsets and the results."""

    operands: tuple[Argument, ...]
    named: Mapping[str, Argument]
    result_slot: int
    offsets: Argument | None = None
    out: Argument | None = None
    accumulate: bool = False

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(argument for argument in self.named.values() if isinstance(argument, Scalar))

    @property
    def signature(self) -> Signature:
        """With one result, and the workspace."""
        return Signature(self.result_slot + 2, self.scalars)


@dataclass(frozen=True)
class Bound:
    work: Work
    shapes: list[Shape]
    """Of the result, or of each result of a list."""
    element: Element
    is_list: bool = False
    is_declared: bool = True
    """False if typical sizes stand in for open ones."""

    @property
    def is_empty(self) -> bool:
        return not any(map(math.prod, self.shapes))


def expressions(problem: Problem) -> Iterator[tuple[str, Expression]]:
    """Each that the problem has, with its subject."""
    for subject, text in (("a", "a_op"), ("b", "b_op"), ("acc", "epilogue")):
        if getattr(problem, text, None) is not None:
            yield subject, parse_expression(getattr(problem, text), subject)


def keyword_names(problem: Problem) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for _, expression in expressions(problem) for name in expression.names))


def operand_names(problem: Problem) -> tuple[str, ...]:
    if problem.op == "conv":
        pairs = {Direction.FORWARD: "x w", Direction.BACKWARD_DATA: "dy w", Direction.BACKWARD_WEIGHT: "x dy"}
        return tuple(pairs[problem.direction].split())
    return {"grouped_gemm": ("a", "b"), "column_to_image": ("columns",), "image_to_column": ("image",)}[problem.op]


@dataclass
class StandIns:
    """Makes up dense arguments, for listing and compiling before any call."""

    slots: int = 0
    named: dict[str, Argument] = field(default_factory=dict)

    def array(self, name: str, shape: Shape, element: Element) -> Given:
        self.slots += 1
        shape = tuple(map(int, shape))
        return Given(name, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), element, self.slots - 1)

    def guess(self, problem: Problem, roles: Mapping[str, list[tuple[Shape, int, Element]]], as_lists: bool) -> None:
        """What each name probably is, given each subject's shape, channels and type. A wrong guess costs a compile."""
        for subject, expression in expressions(problem):
            for name in expression.names:
                if name in self.named:
                    continue
                if name in _USUALLY_NUMBERS or sum(name in each.names for _, each in expressions(problem)) > 1:
                    self.named[name] = Scalar(sum(isinstance(x, Scalar) for x in self.named.values()), False)
                    continue
                made = [self.array(name, (c,) if "bias" in name else shape, kind) for shape, c, kind in roles[subject]]
                self.named[name] = made if as_lists else made[0]
