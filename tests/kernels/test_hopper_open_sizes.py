"""With open sizes, a launch of Hopper's kernel narrows its tiles or recounts its splits to fill its last wave."""

import math
from dataclasses import replace

import pytest

from ckbuilder import ConvolutionBuilder, parse_problem
from ckbuilder.binding import bind
from ckbuilder.families import rank, stored_candidate
from ckbuilder.instance import Instance
from ckbuilder.reference import make_case
from ckbuilder.selection import Choice
from ckbuilder.tuning.declared import dense_arguments
from kernels.test_hopper import DATA, MODEL, SM_90, on_both_targets, target  # noqa: F401 (a fixture)

ONE = {"layout": "NHWC", "dtype": "bf16", "in_channels": 32, "out_channels": 128, "filter_size": 1}
THREE = ONE | {"filter_size": 3, "padding": 1}
SWAPPED = {"swapped": True, "tile_m": 96, "two_stage": False}

# A problem, and the settings of a configuration that narrows.
NARROWING = {
    "a plain GEMM": (ONE, {"in_turn": False, "resident": False, "multicast": None}),
    "im2col": (THREE | {"stride": 2, "in_channels": 64}, {"halo": None, "multicast": None}),
    "pixels by multicast": (ONE | {"in_channels": 64, "out_channels": 256}, {"multicast": "a", "tile_m": 256}),
    "filters by multicast": (ONE, {"multicast": "b", "tile_m": 128}),
    "patches": (THREE, {"halo": "patch", "multicast": None}),
    "patches with a residual": (THREE | {"epilogue": "acc + residual"}, {"halo": "patch", "blocks_m": 2}),
    "lines, channels first": (THREE | {"layout": "NCW"}, {"halo": "line"}),
    "the shuffled epilogue": (ONE | {"epilogue": "acc * gate + residual"}, {"shuffles": True}),
    "an fp32 result": (ONE | {"out_dtype": "fp32"}, {"tile_m": 256}),
    "phases": (THREE | DATA | {"stride": 2, "in_channels": 128, "out_channels": 32}, {"phases": 4, "tile_n": 128}),
}


@pytest.fixture(autouse=True)
def small_problems_get_every_configuration(monkeypatch):
    monkeypatch.setattr("ckbuilder.families.sm90.family.MAX_CANDIDATES", 1000)
    monkeypatch.setattr("ckbuilder.families.sm90.forward._MIN_MULTICAST_TILES", 0)


def candidates_for(problem, sized, target):  # noqa: F811
    """Those of the open problem, for a call at the sizes of the other."""
    arguments = dense_arguments(sized, target, "list")
    result = bind(sized, target.fp8, arguments)
    out = arguments.operands[0].dense("out", result.shapes[0], result.element, arguments.result_slot)
    bound = bind(problem, target.fp8, replace(arguments, out=out))
    return bound, [each for each in rank(bound.work, target) if each.family.endswith("Wgmma") and not each.refusal]


def launched(candidate):
    search, (_, cost, *_) = candidate._plan.func.__self__, candidate._plan.args
    return search.launched(cost, True)


def at_size(problem, pixels, target):  # noqa: F811
    """About so many pixels of the result for each SM."""
    stride = problem.stride[0]
    if problem.layout.rank == 1:
        return problem.model_copy(update={"batch": target.multiprocessors, "input_size": pixels + 3})
    sides = [stride * math.ceil(pixels / 4) - 1, stride * 7]
    return problem.model_copy(update={"batch": target.multiprocessors // 2, "input_size": sides})


SAMPLE = ("patches with a residual", "pixels by multicast")


@pytest.mark.parametrize(("target", "name"), on_both_targets(NARROWING, SAMPLE), indirect=["target"])
def test_each_width_matches_float64(target, name):  # noqa: F811
    fields, settings = NARROWING[name]
    problem, wanted, by_width = parse_problem(fields), (SWAPPED | settings).items(), {}
    for pixels in (20, 30, 50, 110, 150, 230):
        sized = at_size(problem, pixels, target)
        for candidate in candidates_for(problem, sized, target)[1]:
            if wanted <= candidate.settings.items():
                by_width.setdefault(int(launched(candidate).launch_n), (candidate, sized))
                break
    assert len(by_width) > 1
    for candidate, sized in by_width.values():
        case = make_case(sized, target.name)
        verdict = case.compare(case.run(Instance(problem, target, candidate), out=case.blank()))
        assert verdict, verdict.complaint


@pytest.mark.parametrize(("target", "batch"), on_both_targets([1, 2, 3], [3]), indirect=["target"])
def test_a_recounted_split_matches_float64(target, batch):  # noqa: F811
    problem = parse_problem(THREE | {"in_channels": 256, "out_channels": 16})
    sized = problem.model_copy(update={"batch": batch, "input_size": [6, 7]})
    candidate = next(x for x in candidates_for(problem, sized, target)[1] if x.settings["split_k"] > 1)
    assert launched(candidate).splits is not None
    case = make_case(sized, target.name)
    verdict = case.compare(case.run(Instance(problem, target, candidate)))
    assert verdict, verdict.complaint


def test_a_split_that_is_asked_for_is_not_recounted():
    problem = parse_problem(THREE | {"in_channels": 256, "implementation": {"split_k": 5}})
    for side in (6, 11):
        bound, (first, *_) = candidates_for(problem, problem.model_copy(update={"batch": 1, "input_size": side}), SM_90)
        tiles = math.ceil(side * side / first.settings["tile_m"]) * math.ceil(128 / first.settings["tile_n"])
        assert first.settings["halo"] or Choice(bound, SM_90, first).plan.launches[0].blocks == 5 * tiles


@pytest.mark.parametrize("batch", range(64, 160, 12))
def test_the_last_wave_is_mostly_full(batch):
    """Tiles of 224 pixels alone would leave up to half of it empty."""
    problem = parse_problem(THREE | {"in_channels": 256, "out_channels": 256})
    sized = problem.model_copy(update={"batch": batch, "input_size": 14})
    listed = candidates_for(problem, sized, SM_90)[1]
    wide = next(each for each in listed if each.settings["swapped"] and each.settings["tile_m"] == 224)
    tiles = math.ceil(batch * 196 / int(launched(wide).launch_n)) * 256 // wide.settings["tile_n"]
    assert tiles / math.ceil(tiles / 132) / 132 > 0.8


def test_a_stored_choice_is_found_although_it_is_not_listed(monkeypatch):
    problem = parse_problem(THREE)
    bound, every = candidates_for(problem, problem.model_copy(update={"batch": 64, "input_size": 28}), SM_90)
    monkeypatch.undo()
    listed, dearest = rank(bound.work, SM_90), every[-1]
    odd_width = next(x for x in every if x.settings["swapped"] and x.settings["tile_m"] == 160).settings
    for settings in (dearest.settings, odd_width | {"tile_m": 176, "part_cols": 176}):
        assert not any(each.has_settings(settings) for each in listed)
        assert stored_candidate(bound.work, SM_90, listed, dearest.family, settings).settings == settings
    assert stored_candidate(bound.work, SM_90, listed, dearest.family, dearest.settings | {"tile_k": 7}) is None


def test_vast_channels_first_planes_get_patches_only_if_a_stored_choice_names_them():
    problem = parse_problem(THREE | {"layout": "NCHW", "batch": 1, "input_size": 1024})
    bound, listed = candidates_for(problem, problem, SM_90)
    assert {each.settings["halo"] for each in listed} == {None, "line", "rows"}
    patches = next(each for each in listed if each.settings["halo"] == "rows").settings | {"halo": "patch"}
    assert stored_candidate(bound.work, SM_90, listed, listed[0].family, patches).settings == patches


def test_a_pickled_candidate_need_not_be_listed(monkeypatch):
    builder = ConvolutionBuilder(THREE | {"batch": 64, "input_size": 28}, "sm_90")
    dearest = [each for each in builder.candidates() if each.family.endswith("Wgmma")][-1]
    monkeypatch.undo()
    assert Instance(builder.problem, SM_90, dearest).kernel_names()[0] == dearest.name
