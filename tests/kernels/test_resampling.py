"""`padding_mode`, `upsample` and `fold_upsample`."""

import pickle

import numpy as np
import pytest
from pydantic import ValidationError

from ckbuilder import ArgumentError, ConvolutionBuilder, Direction, UnsupportedProblem, parse_problem
from ckbuilder.backends import current_device
from ckbuilder.reference import NumpyArrays, make_case
from kernels.space import space
from kernels.trial import Trial, check

MODES = ("zeros", "replicate", "reflect", "circular")
CONV = {"layout": "NCHW", "dtype": "fp32", "batch": 2, "in_channels": 4, "out_channels": 6, "groups": 2}
CONV |= {"input_size": [4, 5], "filter_size": 3, "padding": [[2, 1], [0, 3]]}
DECODER = {"layout": "NHWC", "dtype": "bf16", "batch": 1, "in_channels": 64, "out_channels": 32, "input_size": [5, 6]}
DECODER |= {"filter_size": 3, "padding": 1, "upsample": 2}
FOLDED = {"implementation": {"fold_upsample": True}}


def build(fields, target="host"):
    return ConvolutionBuilder(parse_problem(fields), target).build()


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("modes", [("replicate", "zeros"), ("reflect", "circular"), ("circular", "replicate")])
@pytest.mark.parametrize(("upsample", "stride", "dilation"), [((1, 1), 1, 1), ((2, 3), 2, 1), ((3, 1), 1, 2)])
def test_the_reference_is_pytorchs_repeat_pad_and_convolution(needs, direction, modes, upsample, stride, dilation):
    needs("torch")
    import torch
    from torch.nn import functional as F

    def convolve(x, weight):
        x = x.repeat_interleave(upsample[0], 2).repeat_interleave(upsample[1], 3)
        for ends, mode in zip([(0, 0, 2, 1), (0, 3, 0, 0)], modes, strict=True):
            x = F.pad(x, ends, "constant" if mode == "zeros" else mode)
        return F.conv2d(x, weight, stride=stride, dilation=dilation, groups=2)

    settings = {"padding_mode": modes, "upsample": upsample, "stride": stride, "dilation": dilation}
    case = make_case(parse_problem(CONV | settings | {"direction": direction}), "host", arrays=NumpyArrays())
    a, b = (torch.from_numpy(each).double() for each in case.operands)
    got = torch.from_numpy(case.expected())
    if direction is Direction.FORWARD:
        expected = convolve(a, b)
    elif direction is Direction.BACKWARD_DATA:
        expected = torch.func.vjp(lambda x: convolve(x, b), got)[1](a)[0]
    else:
        expected = torch.func.vjp(lambda weight: convolve(a, weight), got)[1](b)[0]
    torch.testing.assert_close(got, expected)


def resampled(seed, target=None):
    """A random convolution, with all that other trials vary."""
    draws = space(seed, target)
    while True:
        trial = draws.trial()
        problem = trial.problem
        if problem["op"] != "conv":
            continue
        factors = [draws.pick(1, 2, 2, 3) for _ in problem["input_size"]]
        problem["input_size"] = [-(-size // each) for size, each in zip(problem["input_size"], factors, strict=True)]
        problem |= {"upsample": factors, "padding_mode": [draws.pick(*MODES) for _ in factors]}
        if problem["direction"] == "forward" and draws.chance(0.6):
            problem["implementation"] = problem.get("implementation", {}) | {"fold_upsample": True}
        try:
            ConvolutionBuilder(parse_problem(problem), trial.target).kernel_names()
        except (ValidationError, ArgumentError, UnsupportedProblem):
            continue
        return trial


@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.full if n >= 3 else ()) for n in range(60)])
def test_random_problems(seed):
    check(resampled(seed))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(60))
def test_random_problems_on_the_gpu(seed):
    check(resampled(seed, current_device().target.name))


@pytest.mark.full
@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize(
    ("target", "how"), [("host:sm_90", {}), ("host:gfx950", {"pipeline": "async", "tile": [256, 256, 64]})]
)
def test_loads_that_bypass_the_registers(direction, target, how):
    fields = {"direction": direction.value, "padding_mode": ["circular", "zeros"], "implementation": how}
    check(Trial(DECODER | fields, target))


@pytest.mark.full
@pytest.mark.parametrize("open", [[], ["batch", "input_size"]], ids=["declared", "open"])
@pytest.mark.parametrize(
    "change",
    [
        FOLDED | {"epilogue": "silu(acc + bias) + residual", "a_op": "a * scale"},
        FOLDED | {"layout": "NCHW", "padding_mode": "replicate"},
        {"upsample": 1, "padding_mode": "replicate", "implementation": {"split_k": 2}},
        {"upsample": 1, "padding_mode": "reflect", "direction": "backward_weight", "layout": "NCHW"},
    ],
    ids=str,
)
def test_hoppers_own_copies_and_partials_come_after_the_staged_ones(change, open):
    check(Trial(DECODER | change, "host:sm_90", open=open), lambda candidate: "Wgmma" in candidate.family)


@pytest.mark.parametrize("direction", [Direction.FORWARD, Direction.BACKWARD_WEIGHT])
def test_the_upsampled_image_is_never_stored(direction):
    problem = DECODER | {"direction": direction, "padding_mode": "reflect", "implementation": {"split_k": 1}}
    instance, case = build(problem, "host:gfx942"), make_case(parse_problem(problem), "host:gfx942")
    assert (len(instance.kernel_names()), instance.workspace_size(*case.operands)) == (1, 0)


@pytest.mark.parametrize(
    "mode", ["replicate", *(pytest.param(x, marks=pytest.mark.full) for x in ("zeros", "circular"))]
)
def test_added_weights_are_exact_where_their_sums_are_and_take_four_taps_of_nine(mode):
    fields, random = DECODER | {"padding_mode": mode, "dtype": "fp16", "out_dtype": "fp32"}, np.random.default_rng(0)
    x, weight = (random.integers(-8, 9, shape).astype(np.float16) for shape in ((1, 5, 6, 64), (32, 3, 3, 64)))
    padded = np.pad(
        x.astype(float).repeat(2, 1).repeat(2, 2),
        [(0, 0), (1, 1), (1, 1), (0, 0)],
        {"zeros": "constant", "replicate": "edge", "circular": "wrap"}[mode],
    )
    expected = np.einsum("nhwcyx,kyxc->nhwk", np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)), weight)
    instance = build(fields | {"implementation": {"fold_upsample": True, "split_k": 1}})
    np.testing.assert_array_equal(instance.run(x, weight), expected)
    padded_bytes = 0 if mode == "zeros" else 7 * 8 * 64 * 2
    assert instance.workspace_size(x, weight) == padded_bytes + 4 * (weight.nbytes * 4 // 9)  # Four phases of 2x2.


@pytest.mark.parametrize(
    "extra", [{"direction": "backward_data"}, pytest.param(FOLDED, marks=pytest.mark.full)], ids=str
)
def test_new_sizes_share_their_kernels(extra):
    fields = DECODER | {"padding_mode": ["replicate", "circular"], "in_channels": 8, "out_channels": 8} | extra
    instance, sources = build(fields | {"batch": None, "input_size": None}), set()
    for size in ([6, 5], [7, 4], [5, 7], [6, 4]):
        verdict = make_case(parse_problem(fields | {"input_size": size}), "host").check(instance)
        assert verdict, verdict.complaint
        sources.add(instance.source)
    assert len(sources) == 1


def test_a_mode_without_padding_leaves_every_family_in():
    plain = CONV | {"groups": 4, "out_channels": 4, "padding": 0}
    assert build(plain | {"padding_mode": "reflect"}).kernel_names() == build(plain).kernel_names()


@pytest.mark.parametrize(("mode", "padding", "limit"), [("reflect", 4, "less than"), ("circular", 5, "at most")])
def test_padding_wider_than_the_image_is_refused(mode, padding, limit):
    fields = CONV | {"padding_mode": mode, "padding": [padding, 0]}
    message = f"padding_mode '{mode}' needs a padding of {limit} the image's 4 pixels along H; got {padding}"
    parse_problem(fields | {"padding": [padding - 1, 0]})
    with pytest.raises(ValidationError, match=message):
        parse_problem(fields)
    with pytest.raises(ArgumentError, match=message):
        build(fields | {"input_size": None}).run(np.ones((2, 4, 4, 5), "f"), np.ones((6, 2, 3, 3), "f"))


@pytest.mark.parametrize(
    "change",
    [
        {"direction": "backward_data"},
        {"dtype": "int8"},
        {"padding_mode": "reflect", "padding": 2},
        {"dilation": 3},
        {"stride": 3},
        {"padding": 3},
    ],
    ids=str,
)
def test_what_cannot_be_folded_keeps_its_taps(change):
    assert build(DECODER | FOLDED | change).kernel_names() == build(DECODER | change).kernel_names()


def test_a_forward_family_that_is_asked_for_keeps_its_taps():
    how = {"family": "GroupedConvFwdMultipleABD_Xdl_CShuffle", "fold_upsample": True, "split_k": 1}
    (name,) = build(DECODER | {"implementation": how}, "host:gfx942").kernel_names()
    assert name.startswith(how["family"])


def foldable(seed, target=None):
    """A random convolution whose strides, dilations and padding let its taps be added."""
    draws = space(seed, target)
    while True:
        trial = draws.trial()
        problem = trial.problem
        if problem["op"] != "conv" or problem["direction"] != "forward":
            continue
        factors = [draws.pick(1, 2, 2, 3, 4) for _ in problem["input_size"]]
        problem["input_size"] = [-(-size // each) for size, each in zip(problem["input_size"], factors, strict=True)]
        problem |= {"upsample": factors, "padding_mode": [draws.pick("zeros", *MODES) for _ in factors], **FOLDED}
        problem["stride"] = [draws.pick(1, 1, 2 - each % 2, each) for each in factors]
        try:
            if "DeviceSumTaps" in ConvolutionBuilder(parse_problem(problem), trial.target).kernel_names():
                return trial
        except (ValidationError, ArgumentError, UnsupportedProblem):
            continue


@pytest.mark.parametrize("seed", range(50))
@pytest.mark.sample(every=25)
def test_random_folded_problems(seed):
    check(foldable(seed))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(50))
def test_random_folded_problems_on_the_gpu(seed):
    check(foldable(seed, current_device().target.name))


@pytest.mark.parametrize(
    ("change", "kernels"),
    [
        (FOLDED, ["DeviceSumTaps", "GroupedConvBwdData_Wgmma"]),
        (FOLDED | {"padding_mode": "reflect"}, ["DevicePadImage", "DeviceSumTaps", "GroupedConvBwdData_Wgmma"]),
        ({"upsample": 1, "padding_mode": "circular"}, ["DevicePadImage", "GroupedConvFwd_Wgmma"]),
        ({"direction": "backward_data"}, ["GroupedConvBwdData_Wgmma", "DeviceSumPositions"]),
        ({"upsample": 1, "padding_mode": "reflect", "groups": 64, "out_channels": 64}, ["DevicePadImage", "Depthwise"]),
    ],
    ids=str,
)
def test_the_fast_families_take_resampled_images(change, kernels):
    fields = DECODER | {"out_channels": 128, "epilogue": "acc + bias + residual"} | change
    names = build(fields | {"batch": 8, "input_size": [128, 128]}, "host:sm_90").kernel_names()
    names = [name for name in names if name != "DevicePackOperand"]
    assert all(part in name for part, name in zip(kernels, names, strict=True))


def test_the_fields_take_one_value_or_one_for_each_axis():
    problem = parse_problem(CONV | {"padding_mode": " Reflect", "upsample": np.array([2, 1])})
    assert (problem.padding_mode, problem.upsample) == (("reflect", "reflect"), (2, 1))
    assert pickle.loads(pickle.dumps(problem)) == parse_problem(problem.model_dump(mode="json")) == problem
    for field, value in (("padding_mode", "mirror"), ("padding_mode", MODES), ("upsample", 0), ("upsample", 1.5)):
        with pytest.raises(ValidationError, match=field):
            parse_problem(CONV | {field: value})
