"""`statistics`: the mean and the variance that come with a result."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from ckbuilder import ArgumentError, ConvolutionBuilder, parse_problem
from ckbuilder.backends import current_device
from ckbuilder.bench.selection import vary
from ckbuilder.families.normalization.moments import KERNELS
from ckbuilder.problem import Entry
from ckbuilder.reference import make_case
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


@pytest.mark.parametrize(("name", "tool"), [("sm_90", "nvrtc"), ("gfx942", "hiprtc")])
def test_it_compiles_for_gpus_with_a_resampled_image(needs, name, tool):
    needs(tool)
    more = {"dtype": "bf16", "statistics": 6, "upsample": 2, "padding_mode": ["reflect", "circular"]}
    instance = build(CONV | more | {"filter_size": 3, "padding": 1}, name)
    assert [each.partition("<")[0] for each in instance.kernel_names()[-2:]] == list(KERNELS)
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
