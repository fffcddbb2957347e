"""From a bound problem to the one candidate that will run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from ckbuilder.binding import Bound
from ckbuilder.errors import UnsupportedProblem
from ckbuilder.families import rank, stored_candidate
from ckbuilder.families.base import Candidate, Launch, Plan
from ckbuilder.families.normalization.moments import launched_names
from ckbuilder.index.work import Convolution, Groups, Work
from ckbuilder.kernel import Kernel
from ckbuilder.targets import Target

Ranking: TypeAlias = Callable[[Work, Target], Sequence[Candidate]]

_MAX_REASONS_PER_FAMILY = 4
_LONG_MICROSECONDS = 8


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
        plan = Plan(()) if self.bound.is_empty else self.candidate._plan()
        if isinstance(self.bound.work, Convolution | Groups) and (self.candidate.cost or 0) >= _LONG_MICROSECONDS:
            return replace(plan, launches=tuple(_marked_long(each, self.candidate.family) for each in plan.launches))
        return plan

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for launch in self.plan.launches))

    @property
    def names(self) -> list[str]:
        """The kernels in launch order: with their configurations, or bare while sizes are open."""
        names = self.candidate._kernels
        if getattr(self.bound.work, "statistics", None):
            names = launched_names(names, self.plan)
        return [name if self.bound.is_declared else name.partition("<")[0] for name in names]


def _marked_long(launch: Launch, family: str) -> Launch:
    """The copies and reductions around a family's own kernel are short, or bound by DRAM wherever their blocks lie."""
    kernel = launch.kernel
    return (
        replace(launch, kernel=replace(kernel, is_long=True)) if kernel.overlaps and kernel.entry == family else launch
    )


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
    if wanted:
        found = stored_candidate(work, target, candidates, wanted.family, wanted.settings)
    else:
        found = next((each for each in candidates if each.refusal is None), None)
    if found:
        return found
    what, listed = (f"{wanted.name} does not fit", rank(work, target)) if wanted else ("no kernel fits", candidates)
    raise UnsupportedProblem(f"{what} this {work.problem.op} problem on {target.name}:{_reasons(listed)}")


def _reasons(candidates: Sequence[Candidate]) -> str:
    reasons: dict[str, dict[str, None]] = {}
    for candidate in candidates:
        reasons.setdefault(candidate.family, {})[candidate.refusal or "it has other configurations that fit"] = None
    lines = (f"\n  {family}: {'; '.join(list(why)[:_MAX_REASONS_PER_FAMILY])}" for family, why in reasons.items())
    return "".join(lines)
