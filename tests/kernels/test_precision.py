"""Arithmetic that differs by chip: MI200's fp16 instructions flush subnormals, and Ada's fp8 one has a short sum."""

import pickle
import re

import numpy as np
import pytest
from amd.problems import DIRECT, FAMILIES, implemented

from ckbuilder import ConvolutionBuilder, UnsupportedProblem, parse_problem
from ckbuilder.reference import make_case
from kernels.trial import Trial, check

SMALL_GRADIENT = np.float16(3e-5)
PRODUCTS = {name: fields for name, fields in (FAMILIES | DIRECT).items() if "column" not in name}
BACKWARD = [name for name in PRODUCTS if "forward" not in name]
IN_CI = ("backward_data_xdl", "backward_weight_dl", "ConvDirect_FewChannels/backward_weight")


def run_with_small_gradient(fields, target):
    """The result and the reference, where dy (in a forward pass, x) is subnormal and the other operand is ones."""
    problem = parse_problem(fields | {"dtype": "fp16", "out_dtype": "fp32", "epilogue": None})
    case = make_case(problem, target)
    small = 1 if fields.get("direction") == "backward_weight" else 0
    for number, operand in enumerate(case.operands):
        for array in case.as_list(operand):
            array[...] = SMALL_GRADIENT if number == small else 1
    results = case.run(ConvolutionBuilder(problem, target).build(), out=case.blank()), case.expected()
    return (np.concatenate([each.ravel() for each in case.as_list(result)]) for result in results)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.full) for name in BACKWARD]
)
def test_mi200_keeps_small_gradients(name):
    result, expected = run_with_small_gradient(PRODUCTS[name], "host:gfx90a")
    assert expected.any()
    np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["forward_xdl", "forward_dl"])
def test_the_model_of_mi200_flushes_in_the_forward_pass(name):
    result, expected = run_with_small_gradient(PRODUCTS[name], "host:gfx90a")
    assert expected.all() and not result.any()


@pytest.mark.parametrize(
    ("target", "mode", "tolerance"), [("host:gfx90a", "bf16", 2**-8), ("host:gfx942", "flush", 1e-6)]
)
def test_a_forward_pass_can_keep_subnormals(target, mode, tolerance):
    result, expected = run_with_small_gradient(implemented(PRODUCTS["forward_xdl"], subnormals=mode), target)
    np.testing.assert_allclose(result, expected, rtol=tolerance)


def test_random_cases_tell_when_subnormals_were_flushed():
    fields = PRODUCTS["backward_data_xdl"] | {"dtype": "fp16", "out_dtype": "fp32"}
    flushing = ConvolutionBuilder(implemented(fields, subnormals="flush"), "host:gfx90a").build()
    assert make_case(flushing.problem, "host:gfx90a").check(flushing)
    assert not make_case(parse_problem(fields), "host:gfx90a").check(flushing)


@pytest.mark.parametrize("mode", ["keep", "bf16"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "backward_data_xdl" else pytest.mark.full) for name in BACKWARD]
)
def test_mi200_has_no_flushing_instruction_in_a_backward_pass(needs, name, mode):
    needs("hiprtc")
    fields = implemented(PRODUCTS[name], subnormals=mode) | {"dtype": "fp16"}
    assert check(Trial(fields, "host:gfx90a"), lambda each: "Dl" not in each.family or name.endswith("dl"))
    instance = ConvolutionBuilder(fields, "gfx90a").build()
    assert not re.search(r"mfma_f32_\w+x\d+f16|Fdot2", instance.source)
    assert [used.spills for used in instance.resources] == [0] * len(instance.resources)


FP8 = {"layout": "NHWC", "dtype": "fp8", "batch": 8, "input_size": 28, "filter_size": 3, "padding": 1}
FP8 |= {"in_channels": 512, "out_channels": 256}


@pytest.mark.parametrize("target", ["sm_89", "sm_120"])
def test_ada_uses_its_fp8_instruction_only_on_request(needs, target):
    needs("nvrtc")
    exact, fast = (ConvolutionBuilder(implemented(FP8, fast_sums=each), target).build() for each in (False, True))
    assert exact.configuration["instruction"].endswith("f32.f16.f16.f32")
    assert fast.configuration["instruction"].endswith("f32.e4m3.e4m3.f32")
    assert exact.resources[0].spills == fast.resources[0].spills == 0


STEM = FP8 | {"batch": 128, "input_size": 224, "filter_size": 7, "stride": 2, "in_channels": 3, "out_channels": 64}


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
@pytest.mark.parametrize("fields", [FP8, STEM, FP8 | {"direction": "backward_weight"}, FP8 | {"groups": 256}])
def test_fast_sums_never_selects_a_costlier_kernel(target, fields):
    exact, fast = (ConvolutionBuilder(implemented(fields, fast_sums=each), target) for each in (False, True))
    assert fast.candidates()[0].cost <= exact.candidates()[0].cost
    names = [each.name for each in fast.candidates()]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("is_listed", [True, False])
def test_an_exact_kernel_under_fast_sums_stays_exact_when_it_is_stored(monkeypatch, is_listed):
    fields = FP8 | {"batch": 1, "input_size": 6, "in_channels": 64, "out_channels": 32, "out_dtype": "fp32"}
    builder = ConvolutionBuilder(implemented(fields, fast_sums=True, family="GroupedConvFwd_Wgmma"), "host:sm_90")
    *_, last = (each for each in builder.candidates() if each.name.endswith(", exact>"))
    if not is_listed:
        monkeypatch.setattr("ckbuilder.families.sm90.family.MAX_CANDIDATES", 1)
    instance = builder.build(candidate=pickle.loads(pickle.dumps(last)))
    assert instance.configuration["exact_sums"] and "DevicePackOperand" in instance.source  # The copies to fp16.
    assert make_case(parse_problem(fields), "host:sm_90").check(instance)


def test_fast_sums_is_refused_where_it_would_change_nothing():
    with pytest.raises(UnsupportedProblem, match="fast_sums asks for the fp8 wgmma of sm_90 or the fp8 mma"):
        ConvolutionBuilder(implemented(FP8, fast_sums=True), "gfx942").build()


@pytest.mark.gpu
@pytest.mark.parametrize("fast_sums", [False, True])
def test_a_long_fp8_sum_on_the_gpu(gpu, fast_sums):
    fields = implemented(FP8, fast_sums=fast_sums) | {"batch": 1, "out_dtype": "fp32"}
    assert check(Trial(fields, gpu, "torch:cuda"))
