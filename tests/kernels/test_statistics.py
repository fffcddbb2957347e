"""`statistics`: the mean and the variance that come with a result."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from ckbuilder import ArgumentError, ConvolutionBuilder, Instance, parse_problem
from ckbuilder.backends import current_device
from ckbuilder.bench.selection import vary
from ckbuilder.families import rank
from ckbuilder.families.normalization.moments import KERNELS
from ckbuilder.problem import Entry
from ckbuilder.reference import make_case
from ckbuilder.targets import parse_target
from kernels.space import space

CONV = {"layout": "NHWC", "dtype": "fp32", "batch": 2, "in_channels": 4, "out_channels": 24, "input_size": [37, 40]}
CONV |= {"filter_size": 1, "epilogue": "acc + bias"}


def build(fields, target="host"):
    return ConvolutionBuilder(parse_problem(fields), target).build()


def passes(fields, target="host", instance=None):
    verdict = make_case(parse_problem(fields), target).check(instance or build(fields, target))
    assert verdict, f"{verdict.complaint} in {fields} on {target}"


@pytest.mark.parametrize(
    ("layout", "statistics"),
    [
        ("NHWC", 6),
        ("NCHW", "channel"),
        *(pytest.param(*x, marks=pytest.mark.full) for x in (("NHWC", "channel"), ("NCHW", 6))),
    ],
)
def test_a_mean_a_thousand_times_the_deviation(layout, statistics):
    fields = CONV | {"layout": layout, "statistics": statistics}
    instance, (x, weight) = build(fields), make_case(parse_problem(fields), "host").operands
    y, mean, variance = instance.run(x, weight, bias=np.full(24, 2000, np.float32))
    values = np.moveaxis(y, layout.index("C"), 1).astype(np.float64)
    values = values.swapaxes(0, 1).reshape(24, -1) if statistics == "channel" else values.reshape(2, 6, -1)
    assert (mean.dtype, variance.dtype) == (np.float32, np.float32)
    assert (values.mean(-1) / values.std(-1)).min() > 500
    np.testing.assert_allclose(mean, values.mean(-1), rtol=3e-7, strict=False)
    np.testing.assert_allclose(variance, values.var(-1), rtol=1e-4)

    out = np.empty_like(y)
    again = instance.run(x, weight, bias=np.full(24, 2000, np.float32), out=out)
    assert again[0] is out
    assert [each.tobytes() for each in again] == [each.tobytes() for each in (y, mean, variance)]


@pytest.mark.parametrize("statistics", ["channel", 6])
@pytest.mark.parametrize("position", [1, 2])
def test_the_reference_notices_a_small_mistake(statistics, position):
    case = make_case(parse_problem(CONV | {"statistics": statistics}), "host")
    y = case.expected().astype(np.float32)
    values = y.astype(np.float64).reshape(2, -1, *((24, 1) if statistics == "channel" else (6, 4)))
    axes = (0, 1, 3) if statistics == "channel" else (1, 3)
    results = [y, values.mean(axes).astype(np.float32), values.var(axes).astype(np.float32)]
    assert case.compare(tuple(results))
    results[position].flat[3] *= 1.001
    assert ("mean", "variance")[position - 1] in case.compare(tuple(results)).complaint


def with_statistics(seed, target=None):
    draws = space(seed, target)
    while (problem := draws.window("conv"))["direction"] == "backward_weight" or not problem["batch"]:
        pass
    channels = problem["out_channels" if problem["direction"] == "forward" else "in_channels"]
    divisors = [count for count in range(1, channels + 1) if channels % count == 0]
    return problem | {"statistics": "channel" if draws.chance(0.4) else draws.pick(*divisors)}, draws.target


@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.full if n >= 2 else ()) for n in range(40)])
def test_random_problems(seed):
    passes(*with_statistics(seed))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_problems_on_the_gpu(seed):
    passes(*with_statistics(seed, current_device().target.name))


@pytest.mark.full
@pytest.mark.parametrize(
    ("target", "fields"),
    [
        ("host:sm_90", {"dtype": "bf16", "in_channels": 64, "out_channels": 64, "input_size": 9, "layout": "NCHW"}),
        ("host:gfx942", {"dtype": "fp16", "implementation": {"split_k": 2, "fold_upsample": True}, "upsample": 2}),
        ("host", {"dtype": "fp64"}),
        ("host", {"layout": "NCW", "batch": 1, "out_channels": 8, "input_size": 700_001}),
    ],
)
def test_with_a_convolutions_own_workspace_and_with_many_partials(target, fields):
    passes(CONV | {"statistics": 8} | fields, target)


def takes_moments(instance):
    return "ViewMoments" in instance.source


WIDE = {"dtype": "bf16", "in_channels": 32, "out_channels": 80, "input_size": [19, 21], "statistics": "channel"}
HALO = {"filter_size": 3, "padding": 1}
IN_THE_EPILOGUE = {
    "1x1": {},
    "3x3": HALO | {"out_channels": 136},
    "a residual": HALO | {"epilogue": "relu(acc + bias + residual)", "out_channels": 128, "input_size": [40, 41]},
    "one image's groups": {"batch": 1, "statistics": 10, "dtype": "fp16"},
    "whole chunks in each image": HALO | {"statistics": 8, "input_size": [24, 32], "out_channels": 64},
    "two groups": {"groups": 2, "in_channels": 64, "out_channels": 96},
    "phases": HALO | {"direction": "backward_data", "stride": 2, "epilogue": None},
    "folded": HALO | {"batch": 1, "statistics": 4, "upsample": 2, "implementation": {"fold_upsample": True}},
    "a padded volume": HALO | {"layout": "NDHWC", "input_size": [3, 27, 30], "padding_mode": "replicate"},
}


def ranked_for_a_call(fields, is_open, target):
    """The problem, a case of it, and the candidates for that case's arrays."""
    problem = parse_problem(fields | ({"input_size": None} if is_open else {}))
    case, planned = make_case(parse_problem(fields), target), Instance(problem, parse_target(target), None)
    planned.check(*case.operands, **case.arguments, out=case.blank())
    return problem, case, rank(planned._latest.bound.work, parse_target(target))


@pytest.mark.parametrize("is_open", [False, pytest.param(True, marks=pytest.mark.full)], ids=["declared", "open"])
@pytest.mark.parametrize(
    ("target", "family"),
    [
        ("host:gfx942", "Xdl"),
        ("host:sm_90", "Wgmma"),
        *(pytest.param(None, x, marks=pytest.mark.gpu) for x in ("Xdl", "Wgmma")),
    ],
)
@pytest.mark.parametrize("name", IN_THE_EPILOGUE)
@pytest.mark.sample(every=15)
def test_the_gemms_epilogue_takes_the_moments(name, target, family, is_open):
    fields, target = CONV | WIDE | IN_THE_EPILOGUE[name], target or current_device().target.name
    if family == "Wgmma" and not parse_target(target).has_wgmma:
        pytest.skip("needs a Hopper GPU")
    problem, case, candidates = ranked_for_a_call(fields, is_open, target)
    kinds = {}
    for candidate in candidates:
        if family in candidate.family and candidate.settings.get("split_k") == 1 and len(kinds) < 3:
            kinds.setdefault((candidate.settings.get("swapped"), candidate.settings.get("halo")), candidate)
    instances = [Instance(problem, parse_target(target), candidate) for candidate in kinds.values()]
    for instance in instances:
        verdict = case.check(instance)
        assert verdict, f"{verdict.complaint} with {instance.kernel_names()}"
    spans_images = is_open and name == "whole chunks in each image"
    assert spans_images or any(map(takes_moments, instances))


SPANNING = {
    "several columns of tiles": {"in_channels": 256, "out_channels": 512, "input_size": [61, 63]},
    "patches past the edge": HALO | {"batch": 1, "statistics": 8, "out_channels": 128, "input_size": [147, 171]},
}


@pytest.mark.parametrize(
    "target", [pytest.param("host:sm_90", marks=pytest.mark.full), pytest.param(None, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", SPANNING)
def test_a_persistent_block_keeps_its_moments_from_tile_to_tile(name, is_open, target):
    fields, target = CONV | WIDE | SPANNING[name], target or current_device().target.name
    if not parse_target(target).has_wgmma:
        pytest.skip("needs a Hopper GPU")
    problem, case, candidates = ranked_for_a_call(fields, is_open, target)
    kinds = {}
    for candidate in candidates:
        if "Wgmma" in candidate.family and "moments_span_tiles = true" in candidate._plan().launches[-2].kernel.source:
            kinds.setdefault(tuple(candidate.settings[key] for key in ("swapped", "in_turn", "multicast")), candidate)
    assert kinds
    for candidate in kinds.values():
        verdict = case.check(instance := Instance(problem, parse_target(target), candidate))
        assert verdict, f"{verdict.complaint} with {candidate.name}"
        assert KERNELS[0] not in instance.kernel_names() and instance.kernel_names()[-1] == KERNELS[1]


@pytest.mark.parametrize(("name", "tool"), [("sm_90", "nvrtc"), ("gfx942", "hiprtc")])
def test_it_compiles_for_gpus_with_a_resampled_image(needs, name, tool):
    needs(tool)
    more = {"dtype": "bf16", "statistics": 6, "upsample": 2, "padding_mode": ["reflect", "circular"]}
    instance = build(CONV | more | {"filter_size": 3, "padding": 1}, name)
    assert [each.partition("<")[0] for each in instance.kernel_names()[-2:]] == list(KERNELS)
    assert not any(each.spills for each in instance.resources)


@pytest.mark.full
@pytest.mark.parametrize(("name", "tool"), [("sm_90", "nvrtc"), ("sm_80", "nvrtc"), ("gfx942", "hiprtc")])
@pytest.mark.parametrize(("channels", "taps", "side"), [((64, 256), 1, 56), ((128, 128), 3, 28), ((512, 512), 3, 64)])
@pytest.mark.parametrize("epilogue", [None, "acc + bias + residual"])
def test_moments_spill_no_registers_in_real_layers(needs, name, tool, channels, taps, side, epilogue):
    needs(tool)
    sizes = {"batch": 64, "in_channels": channels[0], "out_channels": channels[1], "input_size": side}
    fields = CONV | WIDE | sizes | {"filter_size": taps, "padding": taps // 2, "epilogue": epilogue}
    instance = build(fields | {"implementation": {"algorithm": "implicit"}}, name)
    assert takes_moments(instance)
    assert not any(each.spills for each in instance.resources)


def test_new_sizes_and_a_pickle():
    fields = CONV | {"statistics": 6}
    instance = pickle.loads(pickle.dumps(build(fields | {"batch": None, "input_size": None})))
    for batch, size in ((2, [37, 40]), (3, [35, 41]), (4, [36, 38]), (0, [36, 38])):
        passes(fields | {"batch": batch, "input_size": size}, instance=instance)


def test_other_directions_of_a_problem_go_without():
    problem = parse_problem(CONV | {"statistics": 6})
    varied = [each.problem for each in vary([Entry(problem, "layer")], direction="all")]
    assert [each.statistics for each in varied] == [6, None, None]


def test_what_has_no_statistics_is_refused():
    uneven = "statistics: expected a number of groups that divides the result's 24 channels; got 5"
    for change, message in (
        ({"statistics": 5}, uneven),
        ({"statistics": 3, "direction": "backward_data"}, "the result's 4 channels; got 3"),
        ({"statistics": 2, "direction": "backward_weight"}, "backward_weight gives no image"),
        *(({"statistics": each}, "expected 'channel', or a number") for each in (0, True, "batch")),
    ):
        with pytest.raises(ValidationError, match=message):
            parse_problem(CONV | change)
    case = make_case(parse_problem(CONV), "host")
    with pytest.raises(ArgumentError, match=uneven):
        case.run(build(CONV | {"statistics": 5, "out_channels": None}))
    with pytest.raises(ArgumentError, match="needs at least one image"):
        replace(case, operands=(case.operands[0][:0], case.operands[1])).run(
            build(CONV | {"statistics": "channel", "batch": None})
        )
