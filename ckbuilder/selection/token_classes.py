"""Experts get a new count of tokens at every step, so counts that rank alike are ranked once."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from ckbuilder.bounded import put_bounded
from ckbuilder.families import rank
from ckbuilder.families.base import Candidate, Plan
from ckbuilder.families.common.cost import GemmSizes
from ckbuilder.index.products import multiply
from ckbuilder.index.values import upper_bound
from ckbuilder.index.work import Groups, Work
from ckbuilder.problem import Implementation
from ckbuilder.selection.choice import select
from ckbuilder.targets import Target

_MAX_CLASSES = 256
_RANKED: dict[Hashable, list[Candidate]] = {}


def rank_once(work: Work, target: Target) -> list[Candidate]:
    """Gives what `rank` does."""
    if not isinstance(work, Groups) or work.form != "ragged_m":
        return rank(work, target)
    key = _token_class(work, target)
    if (known := _RANKED.get(key)) is not None:
        return [each if each.refusal else replace(each, _plan=partial(_plan_for, work, target, each)) for each in known]
    candidates = rank(work, target)
    put_bounded(_RANKED, key, [replace(each, _plan=None, _estimate=None) for each in candidates], _MAX_CLASSES)
    return candidates


def _token_class(work: Groups, target: Target) -> Hashable:
    """All of the work but the count of tokens; and of that, what estimates, index types and vector widths go by."""
    tokens, tensors = upper_bound(work.extents["m"]), [*work.a.tensors, *work.b.tensors, *work.e.tensors]
    arrays = [(x.element, *x.strides.items(), x.address, x.alignment, x.lead, x.span.bit_length()) for x in tensors]
    is_contiguous = any(x.strides.get("m") in (1, -1) for x in tensors)
    count = GemmSizes.of(multiply(work), target), tokens.bit_length(), is_contiguous and math.gcd(tokens, 16)
    return work.problem, work.signature, target, *(work.extents[axis] for axis in "gnk"), *arrays, count


def _plan_for(work: Groups, target: Target, candidate: Candidate) -> Plan:
    """With the tile given, the candidate's family has next to nothing to weigh."""
    tile = tuple(candidate.settings[f"tile_{axis}"] for axis in "mnk")
    how = (work.problem.implementation or Implementation()).model_copy(update={"tile": tile})
    plan = select(
        replace(work, problem=work.problem.model_copy(update={"implementation": how})), target, candidate
    )._plan
    assert plan is not None
    return plan()
