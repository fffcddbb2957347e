"""Made-up dense arguments, for listing and compiling before any call."""

import math
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from ckbuilder.binding.arguments import SUBJECTS, Argument, Arguments, Given, expression_names, names_of, operand_names
from ckbuilder.binding.storage import Storage
from ckbuilder.elements import Element
from ckbuilder.index.tensors import Scalar
from ckbuilder.problem import DataType, Problem

USUALLY_NUMBERS = ("alpha", "beta", "scale", "slope", "lo", "hi")


class Role(NamedTuple):
    """An operand or the result."""

    storage: Storage
    element: Element


def stand_ins(problem: Problem, roles: Mapping[str, Role], groups: Sequence[Mapping[str, int]]) -> Arguments:
    """`roles` goes by subject. `groups` has the extents of each group of a grouped GEMM, or else the only ones.

    What the expressions' names are is a guess. A wrong one costs a compilation.
    """
    slots, scalars = count(), count()

    def made(name: str, subject: str, is_vector: bool = False) -> Argument:
        storage, element = roles[subject]
        shapes = [
            (math.prod(int(each[axis]) for axis in storage.channels),)
            if is_vector
            else tuple(map(int, storage.shape(each)))
            for each in groups
        ]
        arrays = [Given.dense(name, shape, element, next(slots)) for shape in shapes]
        return arrays if problem.op == "grouped_gemm" else arrays[0]

    operands = tuple(made(name, subject) for name, subject in zip(operand_names(problem), "ab", strict=False))
    named: dict[str, Argument] = {}
    for name in expression_names(problem):
        subject, *others = (subject for subject in SUBJECTS if name in names_of(problem, subject))
        if name in USUALLY_NUMBERS or others:
            named[name] = Scalar(next(scalars), is_integer=False, is_fp64=problem.dtype is DataType.FP64)
        else:
            named[name] = made(name, subject, is_vector="bias" in name)
    out = made("out", "acc")
    return Arguments(operands, named, next(slots) - len(groups), out=out)
