"""Norms against float64: every kind, layout and direction, awkward values and arrays, and what is refused."""

import os
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from pydantic import ValidationError

from ckbuilder import ArgumentError, ConvolutionBuilder, Layout, NormalizationDescriptor
from ckbuilder.problem.expression import FUNCTIONS
from ckbuilder.reference import NumpyArrays, make_case
from kernels.guarded import Guarded

KINDS = "batch", "group", "instance", "layer", "rms"
BLOCK = "silu(acc * gamma + beta + residual)"
BACKWARD = {"direction": "backward", "epilogue": BLOCK, "gradients": ["residual", "gamma", "beta"]}
PLACES = pytest.mark.parametrize("place", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])


def norm(kind, **fields):
    sizes = {"layout": "NHWC", "dtype": "bf16", "batch": 3, "channels": 24, "input_size": (9, 20)}
    return NormalizationDescriptor(**{"kind": kind, "groups": 6 if kind == "group" else None} | sizes | fields)


def opened(problem):
    return problem.model_copy(update={"batch": None, "input_size": None})


def build(problem, target="host"):
    return ConvolutionBuilder(problem, target).build()


def target_of(request, place):
    return request.getfixturevalue("gpu") if place == "gpu" else place


def assert_right(case, instance):
    verdict = case.check(instance)
    assert verdict, f"{verdict.complaint}\n{instance}\n{case.problem.model_dump_json(exclude_defaults=True)}"


@PLACES
@pytest.mark.parametrize(("kind", "channels", "side"), [("layer", 96, 150), ("rms", 2056, 30), ("layer", 5, 300)])
@pytest.mark.sample(every=3)
def test_persistent_blocks_sum_the_vectors_gradients(request, place, kind, channels, side):
    problem = norm(kind, batch=1, channels=channels, input_size=(side, side + 1), **BACKWARD)
    instance = build(problem, target := target_of(request, place))
    assert_right(make_case(problem, target), instance)
    assert [name.partition("<")[0] for name in instance.kernel_names()] == [
        "DeviceNormalizationBwdData",
        "DeviceMergeSums",
    ]


@PLACES
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("fields", [{"epilogue": BLOCK}, BACKWARD], ids=["forward", "backward"])
@pytest.mark.sample(every=7)
def test_each_kind_matches_float64(request, place, kind, layout, fields):
    problem, target = norm(kind, layout=layout, **fields), target_of(request, place)
    assert_right(make_case(problem, target), build(problem, target))


def drawn(random):
    layout, kind = random.choice(list(Layout)), random.choice(KINDS)
    groups = random.choice([1, 2, 3, 8]) if kind == "group" or layout.has_groups else 1
    longest = (900, 30, 9)[layout.rank - 1]
    fields = {
        "layout": layout,
        "groups": groups,
        "channels": groups * random.choice([1, 3, 4, 8, 12, 40, 56]),
        "batch": random.choice([1, 2, 5]),
        "input_size": [random.choice([1, 8, random.randint(2, longest)]) for _ in range(layout.rank)],
        "dtype": random.choice(["bf16", "fp16", "fp32", "fp64"]),
        "statistics": random.choice(["computed", "computed", "given", "frozen"]),
        "eps": random.choice([1e-5, 0.25]),
    }
    epilogue, names = random.choice(
        [(None, []), ("relu(acc * gamma + beta)", ["gamma", "beta"]), (BLOCK, ["gamma", "beta", "residual"])]
    )
    if random.random() < 0.5:
        fields |= {"direction": "backward", "gradients": random.sample(names, random.randint(0, len(names)))}
    results = ["fp32", "bf16"] if "direction" in fields else ["fp32", "fp16", "fp8", "int8"]
    return norm(kind, epilogue=epilogue, out_dtype=random.choice([None] * 8 + results), **fields)


@PLACES
@pytest.mark.parametrize("number", range(60))
@pytest.mark.sample(every=20)
def test_random_problems(request, monkeypatch, place, number):
    random = Random(f"{os.environ.get('CKBUILDER_TEST_SEED', 0)} {number}")
    problem = drawn(random)
    target = target_of(request, place) if place == "gpu" else random.choice(["host", "host:gfx942", "host:gfx1100"])
    monkeypatch.setenv("CKBUILDER_HOST_ORDER", random.choice(["", "reverse", "shuffle"]))
    assert_right(make_case(problem, target, seed=number), build(random.choice([problem, opened(problem)]), target))


@PLACES
@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "group", "batch": 1, "input_size": (300, 301)},
        {"kind": "batch", "layout": "NCHW", "input_size": (200, 200), "channels": 3},
        {"kind": "layer", "input_size": (2, 3), "channels": 5000},
        {"kind": "instance", "batch": 40, "channels": 40, "input_size": (7, 7)},
    ],
    ids=lambda fields: fields["kind"],
)
@pytest.mark.sample(every=4)
def test_a_mean_of_a_thousand_deviations_and_the_same_bits_each_time(request, place, fields):
    problem, target = norm(dtype="fp32", **fields), target_of(request, place)
    case, instance = make_case(problem, target), build(problem, target)
    case = replace(case, operands=(case.operands[0] + 2000,))
    first, second = case.run(instance), case.run(instance)
    assert case.compare(first), case.compare(first).complaint
    assert abs(float(first[0].std()) - 1) < 1e-3
    assert all(bool((a == b).all()) for a, b in zip(first, second, strict=True))


@pytest.mark.full
@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_functions_derivative(function):
    positive = function in ("log", "sqrt", "rsqrt", "pow", "div")
    first, second = ("2 + sin(acc)", "2 + cos(gamma)") if positive else ("2 * acc", "gamma")
    epilogue = f"beta * {function}({', '.join([first, second, 'residual'][: FUNCTIONS[function]])})"
    names = [name for name in ("gamma", "beta", "residual") if name in epilogue]
    problem = norm("batch", dtype="fp32", direction="backward", epilogue=epilogue, gradients=names)
    assert_right(make_case(problem), build(problem))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sample(every=5)
def test_fp64_agrees_with_pytorchs_autograd(needs, kind):
    needs("torch")
    import torch
    from torch.nn import functional as F

    forward = norm(kind, layout="NCHW", dtype="fp64", epilogue="gelu(acc * gamma + beta)")
    backward = forward.model_copy(update={"direction": "backward", "gradients": ["gamma", "beta"]})
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 24, 9, 20), (3, 24, 9, 20), (24,), (24,)
    x, dy, gamma, beta = (torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes)
    y, mean, variance = build(forward).run(x, gamma=gamma, beta=beta)
    gradients = build(backward).run(dy, x, mean, variance, gamma=gamma, beta=beta)

    leaves = [each.requires_grad_() for each in (x, gamma, beta)]
    acc = {
        "batch": lambda: F.batch_norm(x, None, None, training=True),
        "group": lambda: F.group_norm(x, 6),
        "instance": lambda: F.instance_norm(x),
        "layer": lambda: F.layer_norm(x.movedim(1, -1), (24,)).movedim(-1, 1),
        "rms": lambda: F.rms_norm(x.movedim(1, -1), (24,), eps=1e-5).movedim(-1, 1),
    }[kind]()
    expected = F.gelu(acc * gamma[:, None, None] + beta[:, None, None])
    torch.testing.assert_close(
        (y, *gradients), (expected, *torch.autograd.grad(expected, leaves, dy)), rtol=0, atol=1e-11
    )


@pytest.mark.parametrize("fields", [{"epilogue": BLOCK}, BACKWARD], ids=["forward", "backward"])
@pytest.mark.sample(every=2)
def test_the_reference_notices_an_error_in_each_result(fields):
    problem = norm("batch", dtype="fp32", **fields)
    case = make_case(problem)
    results = case.run(build(problem))
    assert case.compare(results)
    for position, result in enumerate(results):
        spoilt = result.copy()
        spoilt.flat[np.abs(result).argmax()] *= 1.001
        assert not case.compare((*results[:position], spoilt, *results[position + 1 :]))


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_strided_arrays_and_nothing_written_around_the_results(kind):
    problem = norm(kind, dtype="fp32", epilogue=BLOCK)
    case, instance = make_case(problem), build(problem)
    case = replace(case, operands=(np.ascontiguousarray(case.operands[0].transpose(3, 0, 2, 1)).transpose(1, 3, 2, 0),))
    buffers = [np.full([size + 2 for size in each.shape], 7, np.float32) for each in case.run(instance)]
    outs = tuple(buffer[(slice(-2, 0, -1),) * buffer.ndim] for buffer in buffers)
    assert all(a is b for a, b in zip(case.run(instance, out=outs), outs, strict=True))
    assert case.compare(outs)
    for out, buffer in zip(outs, buffers, strict=True):
        out[...] = 7
        assert (buffer == 7).all()


@pytest.mark.full
@PLACES
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fields", [{"epilogue": BLOCK}, BACKWARD], ids=["forward", "backward"])
def test_extents_of_one_between_guard_bands(request, place, kind, fields):
    target, library = target_of(request, place), "torch:cuda" if place == "gpu" else "numpy"
    for batch, channels, size in [(1, 1, 1), (1, 18, (1, 3)), (2, 6, (3, 1))]:
        sizes = {"batch": batch, "channels": channels, "input_size": size, "groups": 1}
        case = make_case(norm(kind, **fields, **sizes), target, arrays=NumpyArrays())

        def guarded(values):
            return Guarded(values, "padded", library, Random(0))

        outs = [guarded(np.zeros_like(each)) for each in case.run(build(case.problem))]
        named = {name: guarded(each).array for name, each in case.arguments.items()}
        operands = (guarded(each).array for each in case.operands)
        build(case.problem, target).run(*operands, **named, out=[each.array for each in outs])
        assert (verdict := case.compare(tuple(each.read("out") for each in outs))), verdict.complaint


@pytest.mark.full
def test_it_takes_a_convolutions_statistics():
    fields = {"layout": "NHWC", "dtype": "fp32", "filter_size": 3, "padding": 1, "statistics": 6}
    generator = np.random.default_rng(0)
    x, w = (generator.standard_normal(shape, np.float32) for shape in ((3, 9, 20, 8), (24, 3, 3, 8)))
    y, mean, variance = build(fields).run(x, w)
    computed = build(norm("group", dtype="fp32")).run(y)
    assert np.array_equal(build(norm("group", dtype="fp32", statistics="given")).run(y, mean, variance), computed[0])


@pytest.mark.full
@pytest.mark.parametrize("fields", [{}, BACKWARD], ids=["forward", "backward"])
def test_new_sizes_share_their_kernels(fields):
    instance, sources = build(opened(norm("group", **fields))), set()
    for batch, *size in [(2, 9, 20), (3, 17, 5), (5, 40, 41), (2, 3, 3)]:
        assert_right(make_case(norm("group", batch=batch, input_size=size, **fields)), instance)
        sources.add(instance.source)
    assert len(sources) == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kind": "group", "groups": 5}, "divides the 24 channels; got 5"),
        ({"kind": "group", "groups": None}, "needs their number"),
        ({"kind": "batch", "groups": 2}, "batch norm has none"),
        ({"kind": "rms", "dtype": "int8"}, "dtype: expected one of fp64"),
        ({"kind": "rms", "eps": -1}, "eps"),
        ({"kind": "rms", "eps": float("nan")}, "eps"),
        ({"kind": "rms", "epilogue": BLOCK, "gradients": ["gamma"]}, "only direction='backward'"),
        ({"kind": "rms", **BACKWARD, "gradients": ["gama"]}, "names of the epilogue's arrays, once each; got 'gama'"),
    ],
)
def test_bad_descriptors_are_refused_by_name(fields, message):
    with pytest.raises(ValidationError, match=message):
        norm(**fields)


def test_bad_arguments_are_refused_by_name():
    fields = {"op": "norm", "kind": "group", "layout": "NHWC", "dtype": "fp32", "groups": 4, "epilogue": "acc * gamma"}
    forward, backward = build(fields), build(fields | {"direction": "backward", "gradients": ["gamma"]})
    x, mean, gamma = (np.ones(shape, np.float32) for shape in ((2, 3, 3, 8), (2, 4), (8,)))
    for instance, operands, keywords, message in [
        (forward, (x[..., :6],), {"gamma": 1.0}, "multiple of the groups"),
        (forward, (x[:, :0],), {"gamma": 1.0}, "only the batch can be empty"),
        (forward, (x,), {"gamma": 1.0, "out": (x.copy(), mean)}, r"all of \(y, mean, variance\); got 2"),
        (forward, (x,), {"gamma": 1.0, "out": (x.copy(), mean, mean)}, "overlap"),
        (backward, (x, x), {"gamma": gamma}, r"\(dy, x, mean, variance\)"),
        (backward, (x, x, mean.T, mean), {"gamma": gamma}, r"mean: expected shape \(2, 4\)"),
        (backward, (x, x, mean, mean), {"gamma": 1.0}, "gamma: a gradient needs floats"),
        (backward, (x, x, mean, mean), {"gamma": x[:, :1, :1]}, "gamma: a gradient needs floats"),
        (backward, (x[:0], x[:0], mean[:0], mean[:0]), {"gamma": gamma}, "empty batch"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            instance.run(*operands, **keywords)
    assert [each.shape for each in forward.run(x[:0], gamma=gamma)] == [(0, 3, 3, 8), (0, 4), (0, 4)]
