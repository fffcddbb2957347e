"""The manual's expressions for CK's element-wise operations compute what those operations do."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

from ckbuilder import ConvolutionBuilder
from ckbuilder.problem.expression import parse_expression
from ckbuilder.reference import NumpyArrays, check
from ckbuilder.reference.bounds import Bounded, evaluate

PAGE = (Path(__file__).parents[2] / "docs/composable-kernel.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| (`.*`) \| `(.*)` \|$", PAGE.split("## Element-wise operations")[1].split("\n## ")[0], re.M)
EXPRESSIONS = {name: text for names, text in ROWS for name in re.findall(r"`(\w+)`", names)}

X = np.float32([np.nan, -300, -7.5, -1, -0.6, -0.01, 0, 0.25, 0.9, 1, 1.5, 4, 20, 1e4])
NUMBERS = {"alpha": 0.75, "beta": 1.5, "gamma": 2.0, "scale": 3.0, "lo": -1.0, "hi": 2.0, "d0": 0.5, "d1": -2.0}
NUMBERS |= {"bias": 0.25, "mean": 0.5, "mean_square": 4.25, "variance": 3.0, "epsilon": 1.0}
# What CK computes with those numbers. These are all the operations whose expression is not plainly their definition.
DEFINITIONS = {
    "ScaleAndResetNaNToMinusInfinity": lambda x: np.where(np.isnan(x), -np.inf, 3 * x),
    "Ceil": np.ceil,
    "Tan": np.tan,
    "ASin": np.arcsin,
    "ACos": np.arccos,
    "ASinH": np.arcsinh,
    "SinH": np.sinh,
    "CosH": np.cosh,
    "ACosH": np.arccosh,
    "ATanH": np.arctanh,
    "SoftRelu": lambda x: np.logaddexp(0, 0.75 * x) / 0.75,
    "Swish": lambda x: x / (1 + np.exp(-1.5 * x)),
    "FastGelu": lambda x: x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "AddHardswishAdd": lambda x: (x + 0.5) * np.clip(x + 3.5, 0, 6) / 6 - 2,
    "Normalize": lambda x: (x - 0.5) / math.sqrt(5) * 2 + 1.5,
    "BIAS_BNORM_CLAMP": lambda x: np.clip(x + 1.25, -1, 2),
}
ON_A_KERNEL_BY_DEFAULT = ("ScaleAndResetNaNToMinusInfinity", "Ceil")
LAYER = {"layout": "NWC", "dtype": "fp32", "batch": 1, "in_channels": 1, "out_channels": 1, "filter_size": 1}
LAYER |= {"input_size": len(X), "gemm": "dl"}
EVERY_ADDED_FUNCTION = "fmax(sin(acc * 100), cos(acc)) + atan(acc) + floor(acc * 4)"


def numbers_of(name):
    return {each: NUMBERS[each] for each in parse_expression(EXPRESSIONS[name], "acc").names}


def assert_is_defined_so(name, values):
    with np.errstate(all="ignore"):
        wanted = DEFINITIONS[name](X.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(np.float32(values), wanted, rtol=1e-5, atol=3e-7)


def test_every_expression_parses():
    assert len(ROWS) > 70 and DEFINITIONS.keys() <= EXPRESSIONS.keys()
    for text in EXPRESSIONS.values():
        assert ConvolutionBuilder(LAYER | {"epilogue": text}, "host").problem.epilogue == text


@pytest.mark.parametrize("name", DEFINITIONS)
def test_an_expression_means_the_operation(name):
    inputs = {each: Bounded.exactly(np.float64(value)) for each, value in (numbers_of(name) | {"acc": X}).items()}
    with np.errstate(all="ignore"):
        result = evaluate(NumpyArrays(), parse_expression(EXPRESSIONS[name], "acc").tree, inputs)
    assert_is_defined_so(name, result.value)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ON_A_KERNEL_BY_DEFAULT else pytest.mark.full) for name in DEFINITIONS],
)
def test_a_kernel_computes_the_operation(name):
    instance = ConvolutionBuilder(LAYER | {"epilogue": EXPRESSIONS[name]}, "host").build()
    result = instance.run(X.reshape(1, -1, 1), np.ones((1, 1, 1), np.float32), **numbers_of(name))
    assert_is_defined_so(name, result.ravel())


def test_the_maths_library_matches_float64():
    instance = ConvolutionBuilder(LAYER | {"input_size": 500, "epilogue": EVERY_ADDED_FUNCTION}, "host").build()
    verdict = check(instance, instance.problem)
    assert verdict, verdict.complaint


@pytest.mark.full
@pytest.mark.parametrize(("tool", "target"), [("hiprtc", "gfx942"), ("hiprtc", "gfx1100"), ("nvrtc", "sm_90")])
def test_the_maths_library_is_there_on_a_gpu(needs, tool, target):
    needs(tool)
    (used,) = ConvolutionBuilder(LAYER | {"epilogue": EVERY_ADDED_FUNCTION}, target).build().resources
    assert used.spills == 0
