"""The calls that a problem's declared sizes stand for, bound without arrays or a device."""

from typing import Literal

from ckbuilder.binding import Arguments, Bound, Given, bind
from ckbuilder.binding.arguments import Argument, keyword_names, names_of
from ckbuilder.elements import Element
from ckbuilder.index.tensors import Scalar
from ckbuilder.index.work import Groups
from ckbuilder.problem import GroupedGemmDescriptor, Problem
from ckbuilder.targets import Target


def usual_form(problem: Problem) -> Literal["list", "packed"]:
    """A grouped GEMM that has a mixture of experts' shapes is called packed."""
    if isinstance(problem, GroupedGemmDescriptor) and problem.layout[::2] == "RR":
        return "packed" if len({size[1:] for size in problem.sizes or ()}) == 1 else "list"
    return "list"


def bind_usual(problem: Problem, target: Target) -> Bound:
    """For dense arrays, in the usual form."""
    listed = bind(problem, target.fp8)
    if usual_form(problem) == "list":
        return listed
    assert isinstance(problem, GroupedGemmDescriptor) and problem.sizes and isinstance(listed.work, Groups)
    groups, m, (_, n, k) = len(problem.sizes), sum(size[0] for size in problem.sizes), problem.sizes[0]
    element = problem.dtype.element(target.fp8)
    roles = {
        "a": ((m, k), k, element),
        "b": ((groups, n, k) if problem.layout[1] == "C" else (groups, k, n), k, element),
        "acc": ((m, n), n, listed.element),
    }
    arrays = [Given.dense(name, roles[name][0], element, slot) for slot, name in enumerate("ab")]
    named: dict[str, Argument] = {}
    for name in keyword_names(problem):  # Each is what the list form takes it for.
        subject = next(subject for subject in roles if name in names_of(problem, subject))
        operand = {"a": listed.work.a, "b": listed.work.b, "acc": listed.work.e}[subject]
        assert operand.formula is not None
        shape, channels, own = roles[subject]
        if isinstance(value := operand.formula.arguments[name], Scalar):
            named[name] = value
        else:
            named[name] = array = Given.dense(name, (channels,) if "bias" in name else shape, own, len(arrays))
            arrays.append(array)
    offsets = Given.dense("offsets", (groups,), Element.INT32, len(arrays))
    return bind(problem, target.fp8, Arguments(tuple(arrays[:2]), named, len(arrays) + 1, offsets))
