"""The calls that a problem's declared sizes stand for, without arrays or a device; and the way back."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckbuilder.binding import Arguments, Bound, bind, normalization
from ckbuilder.binding.arguments import arrays_in
from ckbuilder.binding.causal import causal_stand_ins
from ckbuilder.binding.expert_steps import step_stand_ins
from ckbuilder.binding.groups import TYPICAL_GROUPS, packed_stand_ins
from ckbuilder.binding.stand_ins import Role, stand_ins
from ckbuilder.binding.storage import Storage
from ckbuilder.errors import ArgumentError
from ckbuilder.families import meets_every_request
from ckbuilder.index.causal import CausalConvolution
from ckbuilder.index.values import Expr
from ckbuilder.index.work import ExpertStep, Groups, Normalization
from ckbuilder.problem import (
    CausalConvDescriptor,
    ExpertStepDescriptor,
    GroupedGemmDescriptor,
    NormalizationDescriptor,
    Problem,
)
from ckbuilder.reference.shapes import Form, Window, matrices, require_sizes
from ckbuilder.targets import Target


def usual_form(problem: Problem) -> Form:
    """A grouped GEMM that has a mixture of experts' shapes is called packed."""
    if isinstance(problem, GroupedGemmDescriptor) and problem.expert_fields:
        return "packed" if problem.usual_ragged_axis == "m" else "ragged"
    if isinstance(problem, GroupedGemmDescriptor) and problem.layout[::2] == "RR":
        return "packed" if len({size[1:] for size in problem.sizes or ()}) == 1 else "list"
    return "list"


def dense_arguments(problem: Problem, target: Target, form: Form) -> Arguments:
    if isinstance(problem, NormalizationDescriptor):
        require_sizes(problem)
        return normalization.stand_ins(problem, target.fp8)[0]
    if isinstance(problem, CausalConvDescriptor):
        require_sizes(problem)
        return causal_stand_ins(problem, problem.dtype.element(target.fp8))
    if isinstance(problem, ExpertStepDescriptor):
        require_sizes(problem)
        return step_stand_ins(problem, target.fp8)
    if isinstance(problem, GroupedGemmDescriptor) and problem.expert_fields and form == "list":
        form = usual_form(problem)  # These problems have no lists.
    if isinstance(problem, GroupedGemmDescriptor):
        groups = [list(each) for each in matrices(problem, form)]
    else:
        window = Window(problem)
        groups = [[*window.operands, window.result]]
    *operands, result = (Storage(each.axes, "", each.channels) for each in groups[0])
    roles = {name: Role(each, problem.dtype.element(target.fp8)) for name, each in zip("ab", operands, strict=False)}
    roles["acc"] = Role(result, problem.result_dtype.element(target.fp8))
    if isinstance(problem, GroupedGemmDescriptor) and form != "list":
        return packed_stand_ins(problem, [role.element for role in roles.values()], "m" if form == "packed" else "k")
    return stand_ins(problem, roles, [each[0].sizes for each in groups])


def with_open_sizes(problem: Problem) -> Problem:
    """As a converted model has it: the batch and the image, or the groups' sizes, are left to the arrays."""
    fields = {"grouped_gemm": ["sizes"], "expert_step": ["tokens"]}.get(problem.op, ["batch", "input_size"])
    return problem.model_copy(update=dict.fromkeys(fields))


def bind_usual(problem: Problem, target: Target) -> Bound:
    return bind(problem, target.fp8, dense_arguments(problem, target, usual_form(problem)))


def bind_expected(problem: Problem, target: Target) -> Bound:
    """What a builder lists and compiles for. Groups are lists, unless `implementation` asks for what lists lack."""
    bound = bind(problem, target.fp8)
    is_particular = isinstance(problem, GroupedGemmDescriptor) and problem.implementation and not problem.expert_fields
    if is_particular and not meets_every_request(bound.work, target):
        sized = problem if bound.is_declared else problem.model_copy(update={"sizes": TYPICAL_GROUPS})
        with suppress(ArgumentError):  # The declared sizes may be such that only lists can have them.
            arguments = dense_arguments(sized, target, "ragged" if problem.layout[0] == "C" else "packed")
            return replace(bind(sized, target.fp8, arguments), is_declared=False)
    return bound


def even_shares(total: int, count: int) -> list[int]:
    return [total // count + (group < total % count) for group in range(count)]


def declare(bound: Bound, arguments: Arguments) -> tuple[Problem, Form]:
    """A call's problem with every size filled in. The host never reads offsets, so it takes groups to be even."""
    work, problem = bound.work, bound.work.problem
    if isinstance(work, Normalization):
        batch, *image, groups, c = map(int, work.extents.values())
        declared = {"batch": batch, "input_size": image, "groups": groups, "channels": groups * c}
        return problem.model_copy(update=declared), "list"
    if isinstance(work, ExpertStep):
        axes = {"tokens": "t", "top_k": "k", "width": "c"}
        declared = {name: int(work.extents[axes[name]]) for name in work.problem.size_fields}
        return problem.model_copy(update=declared), "list"
    if isinstance(work, CausalConvolution):
        fields = {"batch": "n", "channels": "g", "input_size": "w", "filter_size": "x"}
        fields |= {"state_size": "s"} if "conv_state" in work.tensors and work.extents["s"] else {}
        return problem.model_copy(update={field: int(work.extents[axis]) for field, axis in fields.items()}), "list"
    if not isinstance(work, Groups):
        window = work.window
        update: dict[str, Any] = {"batch": int(window.batch), "groups": window.groups}
        update |= {"input_size": [int(x.size) for x in window.axes], "filter_size": [x.taps for x in window.axes]}
        widths = {"in_channels": window.c, "out_channels": window.k} if problem.op == "conv" else {"channels": window.c}
        update |= {field: window.groups * width for field, width in widths.items()}
        return problem.model_copy(update=update), "list"
    sizes: list[tuple[int, ...]] = []
    if work.form == "list":
        for a, shape in zip(arrays_in(arguments.operands[0]), bound.shapes, strict=True):
            m, k = a.shape if problem.layout[0] == "R" else a.shape[::-1]
            sizes.append((m, shape[problem.layout[2] == "R"], k))
        return problem.model_copy(update={"sizes": sizes}), "list"
    extents = {axis: extent for axis, extent in work.extents.items() if not isinstance(extent, Expr)}
    ragged, count = work.form[-1], int(extents["g"])
    total = int(extents[ragged])
    if not work.problem.sizes or sum(size["mnk".index(ragged)] for size in work.problem.sizes) != total:
        shares = even_shares(total, count)
        sizes = [tuple(share if axis == ragged else int(extents[axis]) for axis in "mnk") for share in shares]
        problem = problem.model_copy(update={"sizes": sizes})
    return problem, "packed" if ragged == "m" else "ragged"
