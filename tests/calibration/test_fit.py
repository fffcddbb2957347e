"""The fit, on timings that a model with planted coefficients made."""

import math
import random
from dataclasses import asdict, dataclass, replace
from itertools import islice

import pytest

from ckbuilder.bench.sweep import sweep
from ckbuilder.calibration.fit import FOLDS, MIN_PROBLEMS, Observation, Point, fit, observe, shipped_models
from ckbuilder.calibration.timings import TimedProblem, Timing
from ckbuilder.families import rank
from ckbuilder.families.common.coefficients import Coefficients
from ckbuilder.families.tiled.cost import TiledCoefficients
from ckbuilder.targets import parse_target
from ckbuilder.tuning.declared import bind_usual

GFX942 = parse_target("gfx942")


@pytest.fixture(autouse=True)
def _with_scipy_and_no_users_file(needs, empty_cache):
    needs("scipy")


def tiled_timings(planted, count):
    for entry in islice(sweep(9 * count), 0, None, 9):  # Every ninth is dense.
        listed = [each for each in rank(bind_usual(entry.problem, GFX942).work, GFX942) if not each.refusal]
        own = [each for each in listed if "Xdl" in each.family][:48:6]
        timings = [Timing(family=x.family, settings=x.settings, microseconds=x._estimate(planted)) for x in own]
        yield TimedProblem(version=1, target="gfx942", units=304, problem=entry.problem, timings=timings)


@pytest.mark.full
def test_the_tiled_models_planted_values_are_recovered(monkeypatch):
    monkeypatch.setattr("ckbuilder.calibration.fit._PULL", 0.01)  # These timings have no noise to guard against.
    shipped = TiledCoefficients.of(GFX942)
    factors = {"block_latency": 3, "reduction_launch_cycles": 4, "load_latency": 2}
    planted = replace(shipped, **{name: getattr(shipped, name) * factor for name, factor in factors.items()})
    models, (tiled, _) = fit(observe(tiled_timings(planted, 32), GFX942), shipped_models(GFX942))
    fitted = models["tiled"]
    assert tiled.is_refitted
    assert tiled.after.error < tiled.before.error / 10
    assert tiled.after.regret < tiled.before.regret / 5
    for name in factors:  # Timings determine times, and not the clock that they are counted in.
        found, expected = (getattr(each, name) / each.cycles_per_microsecond for each in (fitted, planted))
        assert found == pytest.approx(expected, rel=0.05), name
    assert fitted.dot_slowdown == pytest.approx(shipped.dot_slowdown)  # No timing depends on it.
    assert fitted.load_narrow_penalty == shipped.load_narrow_penalty == 0


def test_a_users_file_does_not_change_the_fit(install):
    timed = list(tiled_timings(replace(TiledCoefficients.of(GFX942), block_latency=9000), 2))

    def seen():
        points = (point for each in observe(timed, GFX942) for point in each.points)
        return [(point.handicap, point.estimate(TiledCoefficients.of(GFX942))) for point in points]

    before = seen()
    install("gfx942", {"tiled": {"load_latency": 5}})
    assert seen() == before != []


@dataclass(frozen=True)
class Linear(Coefficients):
    load_cycles: float
    mma_cycles: float


START = Linear(cycles_per_microsecond=1, launch_cycles=1, load_cycles=1, mma_cycles=1)


def point(model, loads, mmas, microseconds):
    def estimate(values):
        cycles = values.launch_cycles + loads * values.load_cycles + mmas * values.mma_cycles
        return cycles / values.cycles_per_microsecond

    return Point(model, estimate, 1, microseconds)


def problems(count, time, model="a"):
    """`time(fold, loads, mmas)` is the truth."""
    generator = random.Random(model)
    for index in range(count):
        counts = [(generator.uniform(1, 30), generator.uniform(1, 30)) for _ in range(8)]
        yield Observation(index % FOLDS, [point(model, *each, time(index % FOLDS, *each)) for each in counts])


def test_the_figures_of_a_report():
    first = Observation(0, [point("a", 0, 0, 1.5), point("a", 1, 0, 1), point("a", 2, 0, 3)])
    second = Observation(1, [point("a", 0, 0, 1), point("a", 1, 0, 2), point("a", 2, 0, 3)])
    too_few = Observation(2, [point("a", 0, 0, 9), point("a", 1, 0, 1)])
    _, (report, _) = fit([first, second, too_few], {"a": START})
    assert (report.problems, report.timings) == (2, 8)
    assert (report.before.regret, report.before.worst_regret) == pytest.approx((math.sqrt(1.5) - 1, 0.5))
    assert report.before.error == pytest.approx(
        math.sqrt(1.5) - 1
    )  # Four estimates are right, and the next is 1.5 off.


def test_a_model_that_ranks_rightly_keeps_its_values_but_for_the_common_clock():
    slow = [*problems(12, lambda _, loads, mmas: 5 * (1 + loads + mmas))]
    models, reports = fit(slow, {"a": START, "untimed": START})
    assert [(each.model, each.is_refitted) for each in reports] == [("a", False), ("all", False)]
    assert models["a"] == models["untimed"]
    assert asdict(models["a"]) == pytest.approx(asdict(START) | {"cycles_per_microsecond": 0.2})


@pytest.mark.parametrize("count", [MIN_PROBLEMS - 1, MIN_PROBLEMS])
def test_too_few_problems_change_nothing(count):
    models, (report, _) = fit([*problems(count, lambda _, loads, mmas: 1 + 6 * loads + mmas)], {"a": START})
    assert report.after.regret < report.before.regret
    assert report.is_refitted == (models["a"].load_cycles != 1) == (count == MIN_PROBLEMS)


def test_no_problem_is_judged_by_a_fit_that_saw_it():
    one_fold = [each._replace(fold=0) for each in problems(16, lambda _, loads, mmas: 1 + 6 * loads + mmas)]
    _, (report, _) = fit(one_fold, {"a": START})
    assert report.after == report.before and report.before.regret > 0.05 and not report.is_refitted


def test_a_model_is_kept_if_its_refit_would_take_problems_from_a_faster_one():
    own = problems(16, lambda _, loads, mmas: 1 + loads + mmas / 4)
    # The rival's kernel is the fastest, but its estimate only just says so.
    cheapest = [(each, min(x.estimate(START) for x in each.points)) for each in own]
    contested = [each._replace(points=[*each.points, point("b", 0.99 * cost - 1, 0, 0.1)]) for each, cost in cheapest]
    exact = problems(64, lambda _, loads, mmas: 1 + loads + mmas, "b")
    models, (report, _, together) = fit([*contested, *exact], {"a": START, "b": START})
    assert report.after.regret < report.before.regret and not report.is_refitted
    assert models["a"] == START and together.after.regret == 0
