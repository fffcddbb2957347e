"""The depthwise families: each kind of kernel, values that are not finite, selection, cost models and refusals."""

from dataclasses import asdict, replace
from random import Random

import numpy as np
import pytest

from ckbuilder import ConvolutionBuilder, Instance, parse_problem
from ckbuilder.families import FAMILIES, rank
from ckbuilder.families.depthwise.banded_strips import BandedStripsConfig
from ckbuilder.families.depthwise.sliding_cost import SlidingWindowCost, StripSchedule
from ckbuilder.targets import parse_target
from kernels.trial import Arrangement, Trial, _usable

DIRECT, BANDED = "DeviceDepthwiseConv_Direct", "DeviceDepthwiseConv_Banded"
STRIPS = "DeviceDepthwiseConv_BandedStrips"
DIRECTIONS = ("forward", "backward_data", "backward_weight")


def layer(layout, channels, size, taps, multiplier=1, **fields):
    sizes = {"groups": channels, "in_channels": channels, "out_channels": channels * multiplier}
    usual = {"layout": layout, "dtype": "bf16", "batch": 3, "input_size": size, "filter_size": taps, "padding": "same"}
    return usual | sizes | fields


def best(problem, target, family, **settings):
    usable = (each for each in ConvolutionBuilder(problem, target).candidates() if each.refusal is None)
    return next(each for each in usable if each.family == family and settings.items() <= each.settings.items())


KINDS = {
    "vectors of channels": (layer("NHWC", 24, [9, 11], 3, stride=2, epilogue="bias"), DIRECT, {"channels": 4}),
    "staged planes": (layer("NCHW", 20, 7, 5, epilogue="relu(acc) + r"), DIRECT, {"staged": 2}),
    "banded": (layer("NHWC", 12, [35, 20], [13, 9], dtype="fp16", epilogue="bias"), BANDED, {}),
    "causal": (layer("NCW", 5, 200, 4, padding=[[3, 0]], epilogue="silu(acc)"), DIRECT, {"columns": 8}),
    "dilated": (layer("NHWC", 6, [13, 10], 3, 2, dilation=[3, 2], dtype="fp32"), DIRECT, {"flat": False}),
    "outer taps in registers": (
        layer("NDHWC", 8, [4, 6, 5], 3, stride=[1, 2, 2], dtype="int8"),
        DIRECT,
        {"flat": False},
    ),
    "loop over outer taps": (layer("NCDHW", 3, [5, 7, 8], [3, 4, 3], 2, stride=[2, 3, 1]), DIRECT, {"flat": True}),
    "banded planes": (layer("NCHW", 5, [12, 40], [31, 17], padding=[[20, 9], [3, 18]]), BANDED, {}),
    "banded signal": (layer("NWC", 8, 90, 63), BANDED, {}),
    "banded strips": (layer("NHWC", 24, [9, 43], 7, epilogue="relu(acc + bias)"), STRIPS, {}),
}
TARGETS = ("host", "host:gfx942", "host:gfx1100")


def kinds():
    """The quick run takes each kind once, and the first three in every direction."""
    for i, kind in enumerate(KINDS):
        for j, direction in enumerate(DIRECTIONS):
            yield pytest.param(kind, direction, None, marks=pytest.mark.gpu)
            for k, target in enumerate(TARGETS):
                if KINDS[kind][1] == STRIPS and target == "host:gfx1100":
                    continue
                is_quick = k == (i + j + i // 3) % 3 and (i < 3 or j == i % 3)
                yield pytest.param(kind, direction, target, marks=() if is_quick else pytest.mark.full)


@pytest.mark.parametrize(("kind", "direction", "target"), list(kinds()))
def test_each_kind_of_kernel_matches_float64(request, kind, direction, target):
    fields, family, settings = KINDS[kind]
    fields, library = fields | {"direction": direction}, "numpy" if target else "torch:cuda"
    target = target or request.getfixturevalue("gpu")
    instance = Instance(parse_problem(fields), parse_target(target), best(fields, target, family, **settings))
    Arrangement(Trial(fields, target, library)).check(instance)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("side", "more"),
    [
        (14, {}),
        pytest.param(14, {"stride": 2}, marks=pytest.mark.full),
        pytest.param(13, {"stride": 2}, marks=pytest.mark.full),
        pytest.param(14, {"dilation": 2}, marks=pytest.mark.full),
        pytest.param(21, {"dilation": 2}, marks=pytest.mark.full),
        pytest.param(7, {"layout": "NCHW"}, marks=pytest.mark.full),
    ],
)
def test_open_squares_of_sevens_match_float64(side, more, direction):
    """Where their strips divide the image, those have no check of the output's columns."""
    fields = layer("NHWC", 8, [side, side], 3, direction=direction) | more
    trial = Trial(fields, open=["batch", "input_size"])
    arrangement, target = Arrangement(trial), parse_target("host")
    problem = parse_problem({name: value for name, value in fields.items() if name not in trial.open})
    usable = (each for each in _usable(problem, target, arrangement) if each.family == DIRECT)
    arrangement.check(Instance(problem, target, next(each for each in usable if each.settings["columns"] % 7 == 0)))


def tall_filter(random):
    """Its padding may be longer than the filter, and its image shorter."""
    taps, stride = random.randint(5, 8), random.choice([1, 1, 2, 3])
    dilation, direction = random.choice([1, 1, 2]), random.choice(DIRECTIONS[:2]) if stride == 1 else "forward"
    reach = (taps - 1) * dilation
    padding = [random.choice([0, 0, reach // 2, reach // 2, reach + 2]) for _ in range(2)]
    height = max(reach + 1 - sum(padding), 1) + random.choice([0, 1, 5, 18])
    axes = {"input_size": [height, 6], "filter_size": [taps, 3], "stride": [stride, 1], "dilation": [dilation, 1]}
    axes["padding"] = [padding, [1, 1]]
    if random.random() < 0.2:
        depth = {"input_size": 3, "filter_size": 2, "stride": 1, "dilation": 1, "padding": [1, 1]}
        axes = {name: [depth[name], *values] for name, values in axes.items()}
    layout = "NDHWC" if len(axes["stride"]) == 3 else "NHWC"
    return layer(layout, 4, 0, 0, direction=direction, epilogue=random.choice([None, "acc + bias"])) | axes


@pytest.mark.parametrize("place", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(each, marks=pytest.mark.full) for each in range(2, 40))])
def test_the_transposed_form_matches_float64_with_tasks_of_any_length(request, monkeypatch, place, seed):
    random = Random(seed)
    fields, schedule = tall_filter(random), StripSchedule(random.choice([1, 2, 4, 7, 64]), random.choice([1, 3]))
    monkeypatch.setattr(SlidingWindowCost, "best_schedule", lambda _: schedule)
    target, library = ("host", "numpy") if place == "host" else (request.getfixturevalue("gpu"), "torch:cuda")
    candidate = best(fields, target, DIRECT, flat=False, columns=2)
    instance = Instance(parse_problem(fields), parse_target(target), candidate)
    Arrangement(Trial(fields, target, library)).check(instance)
    assert "int lead = 0;" not in instance.source


def small_filter(random):
    taps = [random.randint(2, 7), random.randint(5, 9)]
    padding = [[random.randint(0, each + 1) for _ in "ab"] for each in taps]
    size = [max(random.randint(1, 21), each - sum(pads)) for each, pads in zip(taps, padding, strict=True)]
    more = {"batch": random.randint(1, 12), "padding": padding, "direction": random.choice(DIRECTIONS)}
    more |= random.choice([{}, {"dtype": "fp16"}, {"out_dtype": "fp32"}, {"a_op": "relu(a)"}])
    if more["direction"] != "backward_weight":
        more["epilogue"] = random.choice([None, "relu(acc + bias) + r"])
    return layer("NHWC", random.choice([4, 16, 20, 40]), size, taps, **more)


@pytest.mark.parametrize("place", ["host", "host:gfx942", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(each, marks=pytest.mark.full) for each in range(2, 40))])
def test_banded_strips_match_float64_wherever_blocks_cut_them(request, monkeypatch, place, seed):
    random = Random(seed)
    fields, rows = small_filter(random), random.choice([1, 3, 8, 30])
    monkeypatch.setattr(BandedStripsConfig, "block_iterations", lambda self, sizes: rows)
    target, library = (request.getfixturevalue("gpu"), "torch:cuda") if place == "gpu" else (place, "numpy")
    trial = Trial(fields, target, library)
    if seed % 2 and fields["direction"] != "backward_data":
        fields = {name: value for name, value in fields.items() if name not in ("batch", "input_size")}
    usable = [each for each in ConvolutionBuilder(fields, target).candidates() if each.family == STRIPS]
    Arrangement(trial).check(Instance(parse_problem(fields), parse_target(target), random.choice(usable)))


@pytest.mark.parametrize("direction", ["forward", "backward_weight"])
@pytest.mark.parametrize("family", [DIRECT, BANDED, STRIPS])
def test_an_infinite_pixel_reaches_only_the_results_that_depend_on_it(family, direction):
    fields = layer("NHWC", 4, [37, 17], 5, dtype="fp16", out_dtype="fp32", padding=0, batch=1, direction=direction)
    generator = np.random.default_rng(0)
    x, w, dy = (
        generator.integers(1, 4, shape).astype(np.float16) for shape in ((1, 37, 17, 4), (4, 5, 5, 1), (1, 33, 13, 4))
    )
    x[0, 36, 16, 0], x[0, 1, 2, 1], x[0, 35, 0, 2] = np.inf, np.nan, -np.inf
    windows = np.lib.stride_tricks.sliding_window_view(x[0].astype(np.float64), (5, 5), (0, 1))
    if direction == "forward":
        other, expected = w, (windows * w[..., 0]).sum((3, 4))[None]
    else:
        other, expected = dy, (windows * dy[0, ..., None, None]).sum((0, 1))[..., None]
    result = ConvolutionBuilder(fields, "host").build(candidate=best(fields, "host", family)).run(x, other)
    assert 0 < np.isfinite(expected).mean() < 1
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("target", ["sm_90", "gfx942", "gfx1100"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_models_layers_select_these_families(target, direction):
    for fields, family in (
        (layer("NHWC", 144, 56, 5, stride=2), DIRECT),
        (layer("NCHW", 728, 19, 3), DIRECT),
        (layer("NWC", 512, 500, 31, dtype="fp32"), DIRECT),
        (layer("NDHWC", 108, [16, 28, 28], 3), DIRECT),
        (layer("NHWC", 128, 56, 27), BANDED),
        (layer("NHWC", 192, 96, 7), DIRECT if target == "gfx1100" else STRIPS),
    ):
        names = ConvolutionBuilder(fields | {"batch": 32, "direction": direction}, target).kernel_names()
        assert names[0].startswith(family), fields


@pytest.mark.parametrize("family", [DIRECT, BANDED, STRIPS])
def test_estimates_give_the_costs_and_depend_on_every_coefficient(family):
    model = next(each for each in FAMILIES if each.name == family).coefficients.of(parse_target("sm_90"))
    layers = (layer("NHWC", 136, 56, 7), layer("NCHW", 728, 14, 3), layer("NCHW", 64, 32, 31))
    candidates = [
        each
        for fields in layers
        for direction in ("forward", "backward_weight")
        for each in ConvolutionBuilder(fields | {"batch": 32, "direction": direction}, "sm_90").candidates()
        if each.family == family and each.refusal is None
    ]
    assert [each._estimate(model) for each in candidates] == [each.cost for each in candidates]
    for name, value in asdict(model).items():
        changed = replace(model, **{name: 2 * value})
        assert any(each._estimate(changed) != each.cost for each in candidates), name


@pytest.mark.parametrize(
    ("asked", "reason"), [({"gemm": "dl"}, 'gemm="dl"'), ({"implementation": {"split_k": 2}}, "implementation.split_k")]
)
def test_requests_for_a_gemm_are_left_to_one(asked, reason):
    listed = ConvolutionBuilder(layer("NHWC", 32, 28, 7, **asked), "gfx942").candidates()
    assert listed[0].refusal is None
    assert [reason in each.refusal for each in listed if each.family in (DIRECT, BANDED)] == [True, True]


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_open_sizes_share_kernels(layout):
    instance = ConvolutionBuilder({"layout": layout, "dtype": "fp16", "groups": 16, "padding": 1}, "host").build()
    sources = set()
    for batch, side in ((2, 19), (3, 23), (5, 29), (7, 17), (4, 21), (2, 27), (9, 25), (6, 19)):
        image = {"N": batch, "H": side + 2, "W": side, "C": 16}
        x, w = np.zeros([image[axis] for axis in layout], np.float16), np.zeros((16, 3, 3, 1), np.float16)
        instance.check(x, w if layout == "NHWC" else w.reshape(16, 1, 3, 3))
        assert instance.configuration["family"] == DIRECT
        sources.add(instance.source)
    assert len(sources) <= 4


@pytest.mark.parametrize("direction", ["forward", "backward_weight"])
def test_planes_of_open_sizes_are_staged(direction):
    fields = layer("NCHW", 24, [13, 14], 3, direction=direction)
    arrangement = Arrangement(Trial(fields))
    problem = parse_problem({name: value for name, value in fields.items() if name not in ("batch", "input_size")})
    instance = Instance(problem, parse_target("host"), None)
    instance.check(*arrangement.operands)
    staged = next(
        each for each in rank(instance._latest.bound.work, parse_target("host")) if each.settings.get("staged")
    )
    arrangement.check(Instance(problem, parse_target("host"), staged))


def test_planes_of_a_declared_size_are_staged_alike_for_any_batch():
    fields = layer("NCHW", 32, [3, 5], 3, batch=None, direction="backward_data", implementation={"family": DIRECT})
    candidates = ConvolutionBuilder(parse_problem(fields), "host:gfx942").candidates()
    staged = [each.settings["staged"] for each in candidates if each.settings.get("staged")]
    assert staged and all(type(threads) is int for threads in staged)


@pytest.mark.parametrize("layout", ["NHWC", pytest.param("NCHW", marks=pytest.mark.full)])
def test_a_weight_gradient_is_reduced_in_passes_where_lds_is_short(layout):
    fields, target = layer(layout, 5, [9, 8], 7, direction="backward_weight"), "host:gfx942"
    instance = Instance(parse_problem(fields), parse_target(target), best(fields, target, DIRECT, staged=0))
    Arrangement(Trial(fields, target, "numpy")).check(instance)
    assert instance.resources[0].shared_bytes <= parse_target(target).multiprocessor_shared_bytes // 4


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("layout", "expected"), [("NHWC", "true"), ("NCHW", "false")])
def test_adjacent_threads_follow_memory_under_a_channel_multiplier(direction, layout, expected):
    fields = layer(layout, 16, 40, 3, multiplier=2, direction=direction)
    kernel = best(fields, "sm_90", DIRECT)._plan().launches[0].kernel
    assert f"channels_last = {expected};" in kernel.source
