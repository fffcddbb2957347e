"""Fits each model's coefficients to timings, and judges the result on problems that the fit has not seen."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from statistics import geometric_mean, median
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ckbuilder.calibration.sampling import model_of
from ckbuilder.calibration.timings import TimedProblem
from ckbuilder.families import FAMILIES, rank, stored_candidate
from ckbuilder.families.common.coefficients import Coefficients, shipped_sections
from ckbuilder.targets import Target
from ckbuilder.tuning.declared import bind_usual

FOLDS = 4
MIN_PROBLEMS = 8
"""With fewer problems to judge it by, a model keeps its values."""
MIN_CANDIDATES = 3
"""A problem with fewer timings of a model says nothing about that model's ranking."""

_PULL = 0.2
"""Moving a coefficient by a factor of e costs as much as misjudging one fast candidate by this share."""
_MAX_FACTOR = 10
_MAX_STEPS = 25

Models: TypeAlias = Mapping[str, Coefficients]
"""By section."""


class Point(NamedTuple):
    """One timed candidate."""

    model: str
    estimate: Callable[[Coefficients], float]
    handicap: float
    """The factor that its family puts on the estimate to get the cost."""
    microseconds: float


class Observation(NamedTuple):
    """One problem's timed candidates."""

    fold: int
    points: list[Point]


class Prediction(NamedTuple):
    estimate: float
    point: Point


@dataclass(frozen=True)
class Score:
    error: float
    """The median factor between an estimate and its time, less one."""
    regret: float | None
    """The time of the cheapest candidate over that of the fastest, less one: the geometric mean over problems."""
    worst_regret: float | None


@dataclass(frozen=True)
class Report:
    model: str
    problems: int
    """Those that the regret is taken over."""
    timings: int
    before: Score
    after: Score
    """Each problem is scored with values that were fitted without it."""
    is_refitted: bool


def shipped_models(target: Target) -> Models:
    """Those that this target's families can use."""
    kinds = {family.coefficients.section: family.coefficients for family in FAMILIES}
    return {section: kinds[section].of(target) for section in shipped_sections(target) if section in kinds}


def observe(problems: Iterable[TimedProblem], target: Target) -> list[Observation]:
    """Find each timing's candidate. One that this release cannot make is left out."""
    in_force = {name: type(model).calibrated(target) for name, model in shipped_models(target).items()}
    observations = []
    for timed in problems:
        work = bind_usual(timed.problem, target).work
        ranked, points = rank(work, target), []
        for timing in timed.timings:
            found = stored_candidate(work, target, ranked, timing.family, timing.settings)
            if found and found._estimate and found.cost:
                handicap = found.cost / found._estimate(in_force[model_of(found)])
                points.append(Point(model_of(found), found._estimate, round(handicap, 6), timing.microseconds))
        # A layer's directions, types and layouts share a fold, so that none is judged by a fit to its near twin.
        layer = timed.problem.model_dump_json(exclude={"op", "direction", "dtype", "layout", "weight_layout"})
        if points:
            observations.append(Observation(zlib.crc32(layer.encode()) % FOLDS, points))
    return observations


def fit(observations: Sequence[Observation], shipped: Models) -> tuple[Models, list[Report]]:
    """The values to use, and a report for each model that was timed. A last report covers selection among them all."""
    start = _with_common_clock(observations, shipped)
    timed = [model for model in start if any(_points_of(model, each) for each in observations)]
    before = {model: [_predict(model, each, start[model]) for each in observations] for model in timed}
    after = {}
    for model in timed:
        by_fold = [_fit_model(model, [x for x in observations if x.fold != k], start[model]) for k in range(FOLDS)]
        after[model] = [_predict(model, each, by_fold[each.fold]) for each in observations]

    def together(refitted: Sequence[str]) -> list[list[Prediction]]:
        columns = [(after if model in refitted else before)[model] for model in timed]
        return [[prediction for own in row for prediction in own] for row in zip(*columns, strict=True)]

    # A model that ranks its own candidates better can still take problems from one whose kernels are faster.
    improved = [model for model in timed if _improves(before[model], after[model])]
    subsets = (subset for size in range(len(improved), -1, -1) for subset in combinations(improved, size))
    refitted = min(subsets, key=lambda subset: _score(together(subset)).regret or 0)

    reports = [_report(model, before[model], after[model], model in refitted) for model in timed]
    reports.append(_report("all", together(()), together(refitted), bool(refitted)))
    return {**start, **{model: _fit_model(model, observations, start[model]) for model in refitted}}, reports


def _with_common_clock(observations: Sequence[Observation], models: Models) -> Models:
    """Scale every estimate by one factor, so that the median is right.

    That changes no ranking, but it keeps a model that is refitted comparable with one that is not.
    """
    points = (point for each in observations for point in each.points)
    factor = median(point.estimate(models[point.model]) / point.microseconds for point in points)
    return {name: replace(x, cycles_per_microsecond=x.cycles_per_microsecond * factor) for name, x in models.items()}


def _points_of(model: str, observation: Observation) -> list[Point]:
    return [point for point in observation.points if point.model == model]


def _fit_model(model: str, observations: Sequence[Observation], start: Coefficients) -> Coefficients:
    """Least squares over x = log(coefficient / its start), with e = log(estimate / time) for each candidate:

        sum of  w (e - level)^2  +  sum over problems of  level^2  +  sum of  (PULL x)^2

    A candidate's weight w is its problem's best time over its own, and a problem's level is the weighted mean of its e.
    The first term is all that the model's own ranking depends on. The second, which counts a problem only once, keeps
    it comparable with other models. The last holds in place what the timings do not determine.
    """
    from scipy.optimize import least_squares  # It is an extra, which only this command needs.

    problems = [points for each in observations if (points := _points_of(model, each))]
    if not problems:
        return start
    points = [point for own in problems for point in own]
    problem_of = np.repeat(np.arange(len(problems)), [len(own) for own in problems])
    times = np.array([point.microseconds for point in points])
    weights = np.array([min(point.microseconds for point in own) for own in problems])[problem_of] / times
    free = {name: value for name, value in asdict(start).items() if value}

    def coefficients(x: NDArray[np.float64]) -> Coefficients:
        return replace(start, **{name: free[name] * math.exp(step) for name, step in zip(free, x, strict=True)})

    def residuals(x: NDArray[np.float64]) -> NDArray[np.float64]:
        values = coefficients(x)
        try:
            errors = np.log([point.estimate(values) for point in points] / times)
        except OverflowError:  # The optimiser answers with a shorter step.
            errors = np.full(len(points), math.nan)
        levels = np.bincount(problem_of, weights * errors) / np.bincount(problem_of, weights)
        return np.concatenate([np.sqrt(weights) * (errors - levels[problem_of]), levels, _PULL * x])

    limit = math.log(_MAX_FACTOR)
    solution = least_squares(residuals, np.zeros(len(free)), bounds=(-limit, limit), ftol=1e-3, max_nfev=_MAX_STEPS)
    return coefficients(solution.x)


def _predict(model: str, observation: Observation, values: Coefficients) -> list[Prediction]:
    return [Prediction(point.estimate(values), point) for point in _points_of(model, observation)]


def _regrets(problems: Sequence[Sequence[Prediction]]) -> list[float]:
    """For each problem with enough timings, the time of the cheapest candidate over that of the fastest."""
    ratios = []
    for own in problems:
        if len(own) >= MIN_CANDIDATES:
            cheapest = min(own, key=lambda each: each.estimate * each.point.handicap)
            ratios.append(cheapest.point.microseconds / min(each.point.microseconds for each in own))
    return ratios


def _score(problems: Sequence[Sequence[Prediction]]) -> Score:
    errors = [abs(math.log(each.estimate / each.point.microseconds)) for own in problems for each in own]
    error, regrets = math.expm1(median(errors)), _regrets(problems)
    return Score(error, geometric_mean(regrets) - 1, max(regrets) - 1) if regrets else Score(error, None, None)


def _improves(before: Sequence[Sequence[Prediction]], after: Sequence[Sequence[Prediction]]) -> bool:
    old, new = _regrets(before), _regrets(after)
    return len(old) >= MIN_PROBLEMS and geometric_mean(new) < geometric_mean(old)


def _report(
    model: str, before: Sequence[Sequence[Prediction]], after: Sequence[Sequence[Prediction]], is_refitted: bool
) -> Report:
    return Report(model, len(_regrets(before)), sum(map(len, before)), _score(before), _score(after), is_refitted)
