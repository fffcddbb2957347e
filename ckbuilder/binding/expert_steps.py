"""Binds a step of an expert layer.

Its axes are t (tokens), k (a token's experts), r (rows, in the order of their experts), e (experts), c (columns),
u (ungated columns, of which there are twice as many) and b (blocks of columns that share a scale).
"""

from dataclasses import replace
from typing import NamedTuple

from ckbuilder.binding.arguments import Arguments, Bound, Given
from ckbuilder.binding.storage import Storage, check_element, first_out, one_array
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.index.dynamic import open_size
from ckbuilder.index.values import ceil_div
from ckbuilder.index.work import ExpertStep
from ckbuilder.problem import ExpertStepDescriptor
from ckbuilder.problem.expert_steps import OPERANDS, SCALE_BLOCK

_RESULTS = {
    "sort": ("rows", "offsets", "positions"),
    "sum": ("total",),
    "quantize": ("quantized", "scales"),
    "gate_gradient": ("ungated_gradient", "weighted", "weights_gradient"),
}
_TYPICAL = {"tokens": 4096, "top_k": 8, "width": 2048}
_AXES = {"tokens": "t", "top_k": "k", "width": "c"}
_MAX_ROWS = 2**31 - 1


class _Array(NamedTuple):
    axes: str
    label: str
    elements: tuple[Element, ...]
    """The first is that of a result, or of a stand-in."""

    @property
    def storage(self) -> Storage:
        return Storage(tuple(self.axes), self.label, self.axes[-1])


def _arrays(real: Element, fp8: Element) -> dict[str, _Array]:
    own, int32, fp32 = (real,), (Element.INT32,), (Element.FP32,)
    slots, gated, ungated = "tokens, top_k", _Array("rc", "rows, width", own), _Array("ru", "rows, 2 x width", own)
    return {
        "top_k_index": _Array("tk", slots, (Element.INT32, Element.INT64)),
        "rows": _Array("r", "tokens x top_k", int32),
        "offsets": _Array("e", "experts", int32),
        "positions": _Array("tk", slots, int32),
        "weights": _Array("tk", slots, (Element.FP32, Element.FP16, Element.BF16)),
        "weights_gradient": _Array("tk", slots, fp32),
        **dict.fromkeys(("x", "total"), _Array("tc", "tokens, width", own)),
        **dict.fromkeys(("y", "gradient", "weighted"), gated),
        **dict.fromkeys(("ungated", "ungated_gradient"), ungated),
        "quantized": _Array("tc", "tokens, width", (fp8,)),
        "scales": _Array("tb", "tokens, blocks", fp32),
    }


def _declared(problem: ExpertStepDescriptor) -> dict[str, int]:
    return {_AXES[name]: size for name in problem.size_fields if (size := getattr(problem, name)) is not None}


def step_stand_ins(problem: ExpertStepDescriptor, fp8: Element) -> Arguments:
    """Dense operands of the declared sizes, and of typical ones where those are open."""
    arrays = _arrays(problem.dtype.element(fp8), fp8)
    extents = {_AXES[name]: size for name, size in _TYPICAL.items()} | _declared(problem)
    extents |= {"r": extents["t"] * extents["k"], "u": 2 * extents["c"]}
    operands = tuple(
        arrays[name].storage.dense(name, extents, arrays[name].elements[0], slot)
        for slot, name in enumerate(OPERANDS[problem.step])
    )
    return Arguments(operands, {}, len(operands))


def bind_step(problem: ExpertStepDescriptor, fp8: Element, arguments: Arguments | None) -> Bound:
    if arguments is None:
        bound = bind_step(problem, fp8, step_stand_ins(problem, fp8))
        return replace(bound, is_declared=len(_declared(problem)) == len(problem.size_fields))
    arrays, extents = _arrays(problem.dtype.element(fp8), fp8), _declared(problem)
    names, results = OPERANDS[problem.step], _RESULTS[problem.step]
    given: dict[str, Given] = {name: one_array(x, name) for name, x in zip(names, arguments.operands, strict=True)}
    for name, each in given.items():
        arrays[name].storage.check_rank(each)
        arrays[name].storage.infer(each, extents, "tkrc", "tr")
    if problem.step == "sort":
        extents |= {"r": open_size(extents["t"] * extents["k"], "r"), "e": problem.experts or 0}
    if not all(extents.get(axis, 1) for axis in "kc"):
        raise ArgumentError(f"{names[0]}: only tokens and rows can be empty; got a top_k or a width of 0")
    if max(extents.get("r", 0), extents["t"] * extents.get("k", 1)) > _MAX_ROWS:
        raise ArgumentError(f"{names[0]}: expected fewer than 2**31 rows, which int32 can number; got more")
    extents |= {"u": 2 * extents.get("c", 0), "b": ceil_div(extents.get("c", 0), SCALE_BLOCK)}
    for name, each in given.items():
        elements = arrays[name].elements
        if each.element not in elements:
            others = " or ".join(element.value for element in elements[1:])
            check_element(each, elements[0], f"or {others}" if others else f"as the step {problem.step} has it")
        arrays[name].storage.check(each, extents)
    first_out(arguments, results)
    for position, name in enumerate(results):
        given[name] = arrays[name].storage.result(arguments, position, extents, arrays[name].elements[0])

    tensors = {name: arrays[name].storage.tensor(each, extents) for name, each in given.items()}
    first, *further = (given[name].element for name in results)
    work = ExpertStep(problem, arguments.signature_with(len(results)), extents, tensors)
    return Bound(work, [given[name].shape for name in results], first, further=tuple(further))
