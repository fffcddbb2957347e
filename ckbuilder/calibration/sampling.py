"""Which problems and configurations to time, in an order that serves every model wherever it is cut off."""

import math
import random
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from ckbuilder.bench import vary
from ckbuilder.bench.sweep import sweep
from ckbuilder.binding import Bound
from ckbuilder.families import FAMILIES, rank
from ckbuilder.families.base import Candidate, Family
from ckbuilder.problem import Problem, load_problems
from ckbuilder.problem.files import bundled_names
from ckbuilder.targets import Target
from ckbuilder.tuning.declared import bind_usual
from ckbuilder.tuning.trials import leading

MAX_MICROSECONDS = 1000
"""Of the default problems, those with a higher estimate are passed over: they take long to check, and tell no more."""

_SWEEP_PROBLEMS = 1500
_SWEEP_SEED = 1  # The benchmark's default sweep has seed 0, and so remains a test of the fitted values.
_RANDOM_CANDIDATES = 3
_RIVAL_CANDIDATES = 2
_HOPELESS = 4  # Times the cheapest estimate.


class Sample(NamedTuple):
    problem: Problem
    candidates: list[Candidate]


def default_problems() -> list[Problem]:
    """The bundled sets in every direction and both channel orders, shuffled with a seeded sweep."""
    bundled = [entry for name in bundled_names() for entry in load_problems(name)]
    entries = [*vary(bundled, direction="all"), *vary(bundled, direction="all", channels_first=True)]
    problems = list(dict.fromkeys(entry.problem for entry in (*entries, *sweep(_SWEEP_PROBLEMS, _SWEEP_SEED))))
    random.Random(0).shuffle(problems)
    return problems


def model_of(candidate: Candidate) -> str:
    """The section of its family's coefficients."""
    return next(family.coefficients.section for family in FAMILIES if family.name == candidate.family)


def samples(
    problems: Sequence[Problem], target: Target, timed_families: Collection[str], max_microseconds: float = math.inf
) -> Iterator[Sample]:
    """First a problem for each family that has no timing yet, and then one for each model in turn."""
    bind = cache(lambda problem: bind_usual(problem, target))
    taken: set[Problem] = set()

    def samples_for(families: Sequence[Family]) -> Iterator[Sample]:
        for problem in problems:
            if problem in taken or (bound := bind(problem)).is_empty:
                continue
            own = [each for family in families for each in rank(bound.work, target, family.name) if not each.refusal]
            own.sort(key=_cost)
            if own and _cost(own[0]) <= max_microseconds:
                taken.add(problem)
                yield Sample(problem, _spread(bound, target, own) + _rivals(bound, target, model_of(own[0])))

    covered = set(timed_families)
    for family in FAMILIES:
        if family.name not in covered and (sample := next(samples_for([family]), None)):
            covered.update(each.family for each in sample.candidates)
            yield sample

    models = dict.fromkeys(family.coefficients.section for family in FAMILIES)
    turns = [samples_for([each for each in FAMILIES if each.coefficients.section == model]) for model in models]
    while turns:
        turn = turns.pop(0)
        if sample := next(turn, None):
            turns.append(turn)
            yield sample


def _cost(candidate: Candidate) -> float:
    return candidate.cost or math.inf


def _spread(bound: Bound, target: Target, ranked: Sequence[Candidate]) -> list[Candidate]:
    """Those that tuning would try, and a few at random, which show what the model wrongly takes for slow."""
    chosen = leading(bound, target, ranked)
    others = [each for each in ranked if each not in chosen and _cost(each) <= _HOPELESS * _cost(ranked[0])]
    generator = random.Random(bound.work.problem.model_dump_json())
    return chosen + generator.sample(others, min(_RANDOM_CANDIDATES, len(others)))


def _rivals(bound: Bound, target: Target, model: str) -> list[Candidate]:
    """The cheapest of each other model, since selection also compares one model's estimates with another's."""
    ranked = [each for each in rank(bound.work, target) if not each.refusal]
    by_model: dict[str, list[Candidate]] = {}
    for candidate in ranked:
        if model_of(candidate) != model and _cost(candidate) <= _HOPELESS * _cost(ranked[0]):
            by_model.setdefault(model_of(candidate), []).append(candidate)
    return [candidate for candidates in by_model.values() for candidate in candidates[:_RIVAL_CANDIDATES]]
