"""The direct kernels on dense layers, a slice of channels at a time. CKBUILDER_TEST_DRAWS sets the count of draws."""

from contextlib import suppress
from random import Random

import numpy as np
import pytest
from amd.problems import HALO, HALO_TILES, halo_instance, host_for, implemented
from amd.workloads import workloads

from ckbuilder import ConvolutionBuilder, Direction, UnsupportedProblem, parse_problem
from ckbuilder.backends import current_device
from ckbuilder.elements import Element
from ckbuilder.families import FAMILIES, rank
from ckbuilder.reference import check
from ckbuilder.targets import parse_target
from ckbuilder.tuning.declared import bind_usual
from ckbuilder.tuning.trials import leading
from kernels.guarded import VIEWS
from kernels.test_direct import DRAWS, WITH_MATRIX_CORES, check_one, layer, only
from kernels.trial import Arrangement, Trial


def random_dense_layer(random, target):
    pick, rank = random.choice, random.choice([1, 2, 2, 2, 3])
    summed, other = pick([32, 33, 40, 64, 72, 96, 130]), pick([3, 16, 20, 48, 64, 75, 96, 128, 280][: 11 - 2 * rank])
    direction, groups = pick(list(Direction)), pick([1, 1, 1, 2])
    c, k = (other, summed) if direction is Direction.BACKWARD_DATA else (summed, other)
    taps = [pick([3, 3, 3, 3, 2, 1, *[4, 5, 7][: 9 - 3 * rank]]) for _ in range(rank)]
    stride = [pick([1, 1, 1, 2]) for _ in range(rank)]
    dilation = [pick([1, 1, 1, 2]) for _ in range(rank)]
    size = [(t - 1) * d + random.randint(1, (300, 22, 6)[rank - 1]) for t, d in zip(taps, dilation, strict=True)]
    padding = pick(["same", "same", 0, [[random.randint(0, 3), random.randint(0, 3)] for _ in range(rank)]])
    fields = layer(groups, c, k, size, taps, stride, dilation=dilation, padding=padding, direction=direction.value)
    fields |= {"batch": pick([1, 2, 3])} | pick([{}, {}, {"layout": "NC" + fields["layout"][1:-1]}])
    fields |= pick(
        [{}, {}, {"epilogue": "relu(acc + bias) + d"}, {"out_dtype": "fp32"}, {"a_op": "a + 1", "b_op": "b * 2"}]
    )
    precisions = {
        (str(x.element.value), x.tf32) for x in target.matrix if x.element in (Element.FP32, Element.FP16, Element.BF16)
    }
    dtype, tf32 = pick(sorted(precisions))
    return implemented(fields | {"dtype": dtype}, family=HALO, tf32=tf32)


@pytest.mark.parametrize(
    ("on_gpu", "number"),
    [
        *(pytest.param(False, n, marks=pytest.mark.full if n else ()) for n in range(int(DRAWS or 60))),
        *(pytest.param(True, number, marks=pytest.mark.gpu) for number in range(int(DRAWS or 200))),
    ],
)
def test_random_layers_match_float64(on_gpu, number, monkeypatch):
    random = Random(number)
    target = current_device().target.name if on_gpu else random.choice(["host", random.choice(WITH_MATRIX_CORES)])
    if not parse_target(target).matrix:
        pytest.skip(f"{target} has no matrix cores")
    for _ in range(50):
        fields = random_dense_layer(random, parse_target(target))
        names = {"bias": [-1, "vector", "fp32"], "d": [-1, "array", fields["dtype"]]} if "epilogue" in fields else {}
        trial = Trial(fields, target, "torch:cuda" if on_gpu else "numpy", names=names, seed=number)
        trial.order = random.choice(["", "reverse", "shuffle"])
        trial.open = random.choice([[], [], ["batch", "input_size"]])
        views = [view for view in VIEWS if not (on_gpu and view == "reversed")]  # PyTorch has no negative strides.
        trial.views = random.choice([{}, {}, {name: random.choice(views) for name in "ab"} | {"out": "padded"}])
        # Its windows may not overlap enough, or its groups not divide into slices.
        with suppress(UnsupportedProblem):
            check_one(trial, monkeypatch)
            return
    pytest.fail("the family declined every draw")


@pytest.mark.full
@pytest.mark.parametrize("order", ["", "reverse"])
@pytest.mark.parametrize(("arch", "fields", "settings"), HALO_TILES, ids=str)
def test_the_tiles_of_real_layers(arch, fields, settings, order, monkeypatch):
    monkeypatch.setenv("CKBUILDER_HOST_ORDER", order)
    instance = halo_instance(fields, host_for(arch), settings)
    assert check(instance, instance.problem)


@pytest.mark.full
@pytest.mark.parametrize(("barrier", "buffers"), [(0, 1), (1, 1), (1, 2)])
def test_each_barrier_is_needed(barrier, buffers, edit_header):
    def is_right():
        instance = halo_instance(HALO_TILES[0][1], host_for("gfx942"), ("1x8x14", 128, 32, 4, 7, 2, buffers))
        return check(instance, instance.problem)

    assert is_right()
    edit_header("direct/sliced.hpp", r"barrier\(\);", "{}", barrier)
    assert not is_right()


@pytest.mark.parametrize("target", ["host", "host:gfx942", "host:gfx1100"])
@pytest.mark.full
def test_infinity_reaches_only_its_own_results(target):
    """Backward data's phases pad the filter with zeros, which make no NaN."""
    fields = layer(1, 4, 72, [13, 12], 3, 2, direction="backward_data", dtype="fp16")
    dy, w = (np.ones_like(each) for each in Arrangement(Trial(fields, target)).operands)
    dy[0, -1, -1, 1] = dy[1, 2, 3, 70] = np.inf
    expected = ConvolutionBuilder(fields | {"gemm": "dl"}, target).build().run(dy, w)
    assert 0 < np.isinf(expected).mean() < 0.5 and not np.isnan(expected).any()
    np.testing.assert_array_equal(ConvolutionBuilder(only(fields, HALO), target).build().run(dy, w), expected)


@pytest.mark.full
@pytest.mark.parametrize(
    "more",
    [
        {"statistics": "channel"},
        {"padding_mode": "reflect", "statistics": 4},
        {"padding_mode": "replicate", "upsample": 2, "direction": "backward_data"},
        {"upsample": 2, "implementation": {"fold_upsample": True}},
    ],
    ids=str,
)
def test_it_shares_the_workspace_with_the_launches_around_it(more):
    how = more.get("implementation", {}) | {"family": HALO}
    problem = parse_problem(layer(1, 64, 48, [9, 11], 3, padding=1) | more | {"implementation": how})
    instance = ConvolutionBuilder(problem, "host").build()
    assert check(instance, problem)
    assert "DevicePackFilters" in instance.kernel_names() and len(instance.kernel_names()) > 2


def ranked(fields, arch):
    target = parse_target(arch)
    bound = bind_usual(parse_problem(fields), target)
    return bound, [each for each in rank(bound.work, target) if not each.refusal]


CHANNELS_FIRST = layer(1, 128, 128, [28, 28], 3, batch=128, layout="NCHW")


@pytest.mark.parametrize(("arch", "margin"), [("gfx942", 1.25), ("sm_80", 1)])
def test_it_needs_a_margin_where_it_was_not_timed_and_tuning_tries_it_otherwise(arch, margin):
    model = next(each for each in FAMILIES if each.name == HALO).coefficients.of(parse_target(arch))
    best = ranked(CHANNELS_FIRST, arch)[1][0]
    assert best.family == HALO and best.cost == pytest.approx(margin * best._estimate(model))
    bound, candidates = ranked(layer(1, 256, 256, [28, 28], 3, 1 if margin > 1 else 2, batch=128), arch)
    default, *others = leading(bound, parse_target(arch), candidates)
    assert default.family != HALO and HALO in {each.family for each in others}


def test_on_hopper_it_leads_only_among_the_portable_kernels():
    assert ranked(CHANNELS_FIRST, "sm_90")[1][0].family == "GroupedConvFwd_Wgmma"
    assert ranked(implemented(CHANNELS_FIRST, scheduler="intrawave"), "sm_90")[1][0].family == HALO


@pytest.mark.full
def test_it_takes_no_workload_that_was_timed_on_hopper():
    convolutions = {name: fields for name, fields in workloads().items() if fields["op"] == "conv"}
    timed = {name: fields for name, fields in convolutions.items() if fields["dtype"] != "fp32"}
    assert [name for name, fields in timed.items() if ranked(fields, "sm_90")[1][0].family == HALO] == []


def test_it_takes_the_fp32_data_gradient_of_a_stem_whose_filters_exceed_the_lds():
    fields = layer(1, 3, 64, [224, 224], 7, 2, batch=128, direction="backward_data", dtype="fp32", layout="NCHW")
    assert ranked(fields, "gfx942")[1][0].family == HALO


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (layer(2, 40, 40, [9, 9], 3), "a multiple of 32"),
        (layer(1, 80, 64, [9, 9], 3, 2, direction="backward_data"), "at most 256"),
        (layer(1, 64, 64, [9, 9], 3, dtype="int8"), "fp32, fp16 and bf16"),
        (layer(1, 64, 64, [9, 9], 3, upsample=2), "an upsample only in backward data"),
        (layer(1, 64, 64, [900, 900], 3, dilation=90), "do not fit one block"),
    ],
)
def test_declines_with_the_reason(fields, reason):
    with pytest.raises(UnsupportedProblem, match=reason):
        ConvolutionBuilder(only(fields, HALO), "host").build()
