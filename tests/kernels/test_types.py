"""The types that the seeded draws of test_space.py leave out, in every operation and family that takes them."""

from dataclasses import replace
from fractions import Fraction
from itertools import product

import ml_dtypes
import numpy as np
import pytest
from amd.problems import DIRECT, FAMILIES, distinct_instructions, has_family, implemented, sampled, using
from amd.problems import FURTHER_DTYPES as TYPES

from ckbuilder import ArgumentError, ConvolutionBuilder, parse_problem
from ckbuilder.problem.expression import FUNCTIONS
from ckbuilder.reference import make_case
from ckbuilder.targets import parse_target
from kernels.space import space
from kernels.trial import Trial, check

MODELS = ("host", "host:gfx942", "host:gfx1100")
PROBLEMS = FAMILIES | {name: fields for name, fields in DIRECT.items() if "Conv_Direct" in name or "Patches" in name}
COPY = {"layout": "NWC", "gemm": "dl", "batch": 1, "in_channels": 1, "out_channels": 1, "filter_size": 1}


def cases(targets):
    return [
        (target, name, dtype)
        for dtype, target, name in product(TYPES, targets, PROBLEMS)
        if has_family(target, "xdl" if "Xdl" in name else name, dtype)
    ]


def through_a_kernel(values, dtype, out_dtype, target="host", epilogue=None, **named):
    """The values times one."""
    fields = COPY | {"dtype": dtype, "out_dtype": out_dtype, "epilogue": epilogue, "input_size": len(values)}
    instance = ConvolutionBuilder(fields, target).build()
    return instance.run(values.reshape(1, -1, 1), np.ones((1, 1, 1), values.dtype), **named).ravel()


@pytest.mark.parametrize(("target", "name", "dtype"), sampled(cases(MODELS), 37))
def test_every_family_matches_float64(target, name, dtype):
    assert check(Trial(PROBLEMS[name] | {"dtype": dtype}, target))


@pytest.mark.full
@pytest.mark.parametrize(("arch", "instruction"), distinct_instructions(TYPES), ids=lambda x: getattr(x, "name", x))
def test_every_matrix_instruction(arch, instruction):
    (chosen,) = check(Trial(using(instruction), f"host:{arch}"))
    assert chosen.settings["instruction"] == instruction.name


@pytest.mark.full
@pytest.mark.parametrize(("target", "name", "dtype"), cases(("gfx942", "gfx1100", "sm_90")))
def test_every_family_compiles_without_spills(needs, target, name, dtype):
    needs("hiprtc" if target.startswith("gfx") else "nvrtc")
    resources = ConvolutionBuilder(PROBLEMS[name] | {"dtype": dtype}, target).build().resources
    assert [used.spills for used in resources] == [0] * len(resources)


@pytest.mark.full
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("target", ["gfx906", "gfx908", "gfx90a", "gfx950", "gfx1030", "gfx1201", "sm_80", "sm_120"])
def test_a_large_layer_compiles_on_the_other_targets(needs, request, target, dtype):
    layer = {"layout": "NHWC", "batch": 64, "in_channels": 256, "out_channels": 256, "input_size": 28, "filter_size": 3}
    for gemm in ("auto", "dl"):
        instance = ConvolutionBuilder(layer | {"dtype": dtype, "gemm": gemm}, target)
        if target == "gfx950":  # It is newer than the hiprtc at hand.
            (launch,) = instance.candidates()[0]._plan().launches
            used = request.getfixturevalue("compile_with_clang")(launch.kernel, parse_target(target)).resources
        else:
            needs("hiprtc" if target.startswith("gfx") else "nvrtc")
            used = instance.build().resources[0]
        assert used.spills == 0


def drawn(dtype, number, target):
    """A random trial with this type: in turn for the operands, and for the result and arguments of another type."""
    trial = space(f"{dtype} {number}", target).trial()
    problem, names = dict(trial.problem), trial.names
    if number % 3:
        requests = problem.pop("implementation", {}).items()
        kept = {name: value for name, value in requests if name not in ("tf32", "fast_sums")}
        problem |= {"dtype": dtype} | ({"implementation": kept} if kept else {})
    if number % 3 != 1:
        problem["out_dtype"] = dtype
        names = {name: [role, kind, dtype] for name, (role, kind, _) in names.items()}
    return replace(trial, problem=problem, names=names)


@pytest.mark.full
@pytest.mark.parametrize("number", range(24))
@pytest.mark.parametrize("dtype", TYPES)
def test_random_problems_match_float64(dtype, number):
    assert check(drawn(dtype, number, (*MODELS, "host:sm_90")[number % 4]))


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(24))
@pytest.mark.parametrize("dtype", TYPES)
def test_random_problems_on_the_gpu(gpu, dtype, number):
    assert check(drawn(dtype, number, gpu))


@pytest.mark.full
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", [*(name for name in DIRECT if name not in PROBLEMS), "forward_xdl"])
def test_the_families_of_16_bit_types_store_the_type(name, dtype):
    fields = (DIRECT | FAMILIES)[name] | {"dtype": "fp16", "out_dtype": dtype, "epilogue": "acc * 8 + d"}
    assert check(Trial(fields, "host:sm_90"))


@pytest.mark.parametrize("dtype", TYPES)
def test_hoppers_families_decline_with_a_reason(dtype):
    listed = ConvolutionBuilder(FAMILIES["forward_xdl"] | {"dtype": dtype, "gemm": "auto"}, "sm_90").candidates()
    (refusal,) = [each.refusal for each in listed if "Wgmma" in each.family]
    assert listed[0].refusal is None and dtype in refusal


def test_uint8_is_unsigned_and_saturates():
    values = np.uint8([0, 1, 127, 128, 255])
    result = through_a_kernel(values, "uint8", None, epilogue="acc + shift", shift=2**30 + 1)
    assert result.dtype == np.int32 and result.tolist() == [2**30 + 1 + int(each) for each in values]
    floats = np.float32([-3, 0.5, 1.5, 200, 255.5, 1e9, np.nan])
    assert through_a_kernel(floats, "fp32", "uint8").tolist() == [0, 0, 2, 200, 255, 255, 0]


BF8_FORMATS = [
    ("host", ml_dtypes.float8_e5m2),
    pytest.param("host:gfx942", ml_dtypes.float8_e5m2fnuz, marks=pytest.mark.full),
]


@pytest.mark.parametrize(("target", "stored"), BF8_FORMATS)
def test_every_bf8_code_is_read_as_ml_dtypes_does(target, stored):
    codes = np.arange(256, dtype=np.uint8).view(stored)
    result = through_a_kernel(codes, "bf8", None, target)
    assert result.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(result.astype(np.float32), codes.astype(np.float32))


@pytest.mark.parametrize(("target", "stored"), BF8_FORMATS)
def test_bf8_rounds_to_nearest_even_and_saturates(target, stored):
    ties = np.arange(2**13, dtype=np.uint32) << 19
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    with np.errstate(invalid="ignore"):
        wanted = values.clip(-57344, 57344).astype(stored)
    result = through_a_kernel(values, "fp32", "bf8", target)
    assert result.dtype == stored
    np.testing.assert_array_equal(result.astype(np.float32), wanted.astype(np.float32))


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["fp8", "bf8"])
def test_the_model_of_nvidias_conversion_to_fp16(dtype):
    fields = implemented(FAMILIES["forward_xdl"], pipeline="v1") | {"dtype": dtype}
    (chosen,) = check(Trial(fields, "host:sm_90"))
    assert chosen.settings["instruction"].endswith("f16.f16.f32")


def test_the_other_format_of_bf8_is_refused():
    instance = ConvolutionBuilder(COPY | {"dtype": "bf8"}, "host:gfx942").build()
    with pytest.raises(ArgumentError, match=r"expected float8_e5m2fnuz \(this target's bf8; the same bits"):
        instance.run(*[np.ones((1, 1, 1), ml_dtypes.float8_e5m2)] * 2)


def test_numbers_literals_and_arrays_keep_every_bit_in_fp64():
    values, third = np.array([1 + 2.0**-52, 1e-310, -1e300]), np.float32([1 / 3])
    result = through_a_kernel(
        values, "fp64", None, epilogue="max(acc + tiny, lo) * 0.1 / d", tiny=2.0**-51, lo=-1e200, d=third
    )
    assert result.dtype == np.float64
    np.testing.assert_array_equal(result, np.maximum(values + 2.0**-51, -1e200) * 0.1 / third.astype(np.float64))


@pytest.mark.parametrize(
    ("out_dtype", "tie", "step"),
    sampled(
        [
            ("fp16", 1 + 2.0**-11, 2.0**-11),
            ("bf16", 1 + 2.0**-8, 2.0**-8),
            ("int32", 2**30 + 0.5, 0.5),
            ("uint8", 200.5, 0.5),
        ],
        4,
    ),
)
def test_fp64_is_rounded_once(out_dtype, tie, step):
    """By way of the nearest fp32, a value just above a tie would become the tie, and then be rounded down."""
    values = np.array([np.nextafter(tie, 0), tie, np.nextafter(tie, np.inf)])
    result = through_a_kernel(values, "fp64", out_dtype)
    assert result.astype(np.float64).tolist() == [tie - step, tie - step, tie + step]
    case = make_case(parse_problem(COPY | {"dtype": "fp64", "out_dtype": out_dtype, "input_size": 3}))
    rounded = case.arrays.rounded_once(values, case.result_element)
    assert rounded.tolist() == [tie - step, tie - step, tie + step]


def calling(function):
    arguments = ["abs(acc)" if function in ("log", "sqrt", "rsqrt", "pow") else "acc * 3", "p", "q"]
    return f"{function}({', '.join(arguments[: FUNCTIONS[function]])})"


@pytest.mark.full
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_is_computed_in_fp64(function):
    problem = parse_problem(COPY | {"dtype": "fp64", "input_size": 2000, "epilogue": calling(function)})
    case = make_case(problem)
    case.operands[1][...] = 1.1
    result = case.run(ConvolutionBuilder(problem, "host").build())
    verdict = case.compare(result)
    assert verdict, verdict.complaint
    assert not case.compare(result * (1 + 1e-12))


@pytest.mark.full
@pytest.mark.parametrize(("tool", "target"), [("hiprtc", "gfx942"), ("hiprtc", "gfx1100"), ("nvrtc", "sm_90")])
def test_every_function_compiles_in_fp64(needs, tool, target):
    needs(tool)
    fields = COPY | {"dtype": "fp64", "input_size": 2000, "epilogue": " + ".join(map(calling, FUNCTIONS))}
    assert ConvolutionBuilder(fields, target).build().resources  # A function that the library lacks fails to link.


@pytest.mark.parametrize("size", [1.0, 1e150, 1e-158])
def test_the_fp64_bound_holds_any_order_and_no_fp32_step(size):
    problem = parse_problem({"op": "grouped_gemm", "layout": "RCR", "dtype": "fp64", "sizes": [[4, 4, 1000]]})
    case = make_case(problem)
    (a,), (b,) = case.operands
    short = a.astype(np.float32).astype(np.float64) * size
    a *= size
    b *= size
    terms = a[:, None] * b
    exact = [[float(sum(Fraction(x) * Fraction(y) for x, y in zip(row, col, strict=True))) for col in b] for row in a]
    for result in (np.array(exact), terms.cumsum(-1)[..., -1], np.sort(terms).cumsum(-1)[..., -1]):
        assert case.compare([result])
    assert case.compare([terms[..., 1:].sum(-1)]).wrong >= 12
    if size >= 1:  # Subnormal products have too few bits to show it.
        assert case.compare([short @ b.T]).wrong == 16
