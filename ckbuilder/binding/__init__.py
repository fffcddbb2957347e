"""Checks a call's arguments against a problem, and binds the two into the work that families plan from."""

from ckbuilder.binding.arguments import Arguments, Bound, Given
from ckbuilder.binding.causal import bind_causal
from ckbuilder.binding.expert_steps import bind_step
from ckbuilder.binding.groups import bind_groups
from ckbuilder.binding.normalization import bind_normalization
from ckbuilder.binding.reader import Reader
from ckbuilder.binding.window import bind_window
from ckbuilder.elements import Element
from ckbuilder.problem import (
    CausalConvDescriptor,
    ExpertStepDescriptor,
    GroupedGemmDescriptor,
    NormalizationDescriptor,
    Problem,
)

__all__ = ["Arguments", "Bound", "Given", "Reader", "bind"]


def bind(problem: Problem, fp8: Element, arguments: Arguments | None = None) -> Bound:
    """With no arguments, for dense arrays of the declared sizes; typical ones stand in for sizes that are open."""
    if isinstance(problem, NormalizationDescriptor):
        return bind_normalization(problem, fp8, arguments)
    if isinstance(problem, ExpertStepDescriptor):
        return bind_step(problem, fp8, arguments)
    element, result = problem.dtype.element(fp8), problem.result_dtype.element(fp8)
    if isinstance(problem, GroupedGemmDescriptor):
        return bind_groups(problem, [element, element, result], arguments)
    if isinstance(problem, CausalConvDescriptor):
        return bind_causal(problem, element, arguments)
    return bind_window(problem, element, result, arguments)
