"""From a bound problem to the one candidate that will run it."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeAlias

from ckbuilder.binding import Bound
from ckbuilder.errors import UnsupportedProblem
from ckbuilder.families import rank
from ckbuilder.families.base import Candidate, Plan
from ckbuilder.families.parts.estimates import Sizes
from ckbuilder.index.products import multiply
from ckbuilder.index.values import most
from ckbuilder.index.work import Groups, Work
from ckbuilder.kernel import Kernel
from ckbuilder.problem import Implementation
from ckbuilder.targets import Target

Ranking: TypeAlias = Callable[[Work, Target], Sequence[Candidate]]

_MOST_REASONS = 4
"""For each family."""
_MOST_CLASSES = 256
_RANKED: dict[Hashable, list[Candidate]] = {}


@dataclass(frozen=True)
class Choice:
    """The candidate that was selected for a bound problem."""

    bound: Bound
    target: Target
    candidate: Candidate

    @cached_property
    def plan(self) -> Plan:
        """An empty result needs no launch, though its candidate still has a name."""
        assert self.candidate._plan is not None
        return Plan(()) if self.bound.is_empty else self.candidate._plan()

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for launch in self.plan.launches))

    @property
    def names(self) -> list[str]:
        """Of the kernels in launch order: with their configurations, or bare while sizes are open."""
        return [name if self.bound.is_declared else name.partition("<")[0] for name in self.candidate._kernels]


def choose(bound: Bound, target: Target, wanted: Candidate | None = None, ranking: Ranking = rank) -> Choice:
    try:
        return Choice(bound, target, select(bound.work, target, wanted, ranking))
    except UnsupportedProblem as error:
        if bound.is_declared:
            raise
        raise UnsupportedProblem(f"{error}\nTypical sizes stood in for those that the problem leaves open.") from None


def select(work: Work, target: Target, wanted: Candidate | None = None, ranking: Ranking = rank) -> Candidate:
    """The first usable candidate, or the one that has the settings of `wanted`."""
    candidates = rank(work, target, wanted.family) if wanted else ranking(work, target)
    for candidate in candidates:
        if candidate.refusal is None and (wanted is None or candidate.settings == wanted.settings):
            return candidate
    what, listed = (f"{wanted.name} does not fit", rank(work, target)) if wanted else ("no kernel fits", candidates)
    raise UnsupportedProblem(f"{what} this {work.problem.op} problem on {target.name}:{_reasons(listed)}")


def _reasons(candidates: Sequence[Candidate]) -> str:
    reasons: dict[str, dict[str, None]] = {}
    for candidate in candidates:
        reasons.setdefault(candidate.family, {})[candidate.refusal or "it has other configurations that fit"] = None
    return "".join(f"\n  {family}: {'; '.join(list(why)[:_MOST_REASONS])}" for family, why in reasons.items())


def rank_once(work: Work, target: Target) -> list[Candidate]:
    """As `rank`. But experts get a new count of tokens at every step, so counts that rank alike are ranked once."""
    if not isinstance(work, Groups) or work.form != "ragged_m":
        return rank(work, target)
    key = _token_class(work, target)
    if (known := _RANKED.get(key)) is not None:
        return [each if each.refusal else replace(each, _plan=partial(_plan_for, work, target, each)) for each in known]
    candidates = rank(work, target)
    if len(_RANKED) >= _MOST_CLASSES:
        _RANKED.clear()
    _RANKED[key] = [replace(each, _plan=None) for each in candidates]
    return candidates


def _token_class(work: Groups, target: Target) -> Hashable:
    """All of the work but the count of tokens; and of that, what estimates, index types and vector widths go by."""
    tokens, tensors = most(work.extents["m"]), [*work.a.tensors, *work.b.tensors, *work.e.tensors]
    arrays = [(x.element, *x.strides.items(), x.address, x.alignment, x.lead, x.span.bit_length()) for x in tensors]
    is_contiguous = any(x.strides.get("m") in (1, -1) for x in tensors)
    count = Sizes.of(multiply(work), target), tokens.bit_length(), is_contiguous and math.gcd(tokens, 16)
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
