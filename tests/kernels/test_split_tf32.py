"""gfx950 has no TF32 instruction, and adds three bf16 products in its place."""

from itertools import product

import numpy as np
import pytest
from amd.problems import DIRECT, FAMILIES, implemented, sampled

from ckbuilder import ConvolutionBuilder, parse_problem
from ckbuilder.reference import make_case
from ckbuilder.targets import parse_target

PRODUCTS = {name: fields for name, fields in (FAMILIES | DIRECT).items() if "xdl" in name.lower()}
LAYER = {"layout": "NHWC", "batch": 128, "in_channels": 256, "out_channels": 256, "input_size": 28, "filter_size": 3}
TILINGS = [{}, {"tile": [32, 32, 64], "pipeline": "v3"}, {"tile": [128, 128, 16], "pipeline": "v1"}]


def in_tf32(fields, **how):
    return parse_problem(implemented(fields, tf32=True, **how) | {"dtype": "fp32"})


@pytest.mark.parametrize(("name", "how"), sampled(list(product(PRODUCTS, TILINGS)), 15), ids=str)
def test_it_is_more_exact_than_tf32(name, how):
    problem = in_tf32(PRODUCTS[name], **how)
    instance = ConvolutionBuilder(problem, "host:gfx950").build()
    verdict = make_case(problem, "host:gfx950").check(instance)
    assert instance.configuration["instruction"].endswith("bf16")
    # With either tail left out, the error is over 2**-10.
    assert verdict and verdict.error < 2**-13, verdict


@pytest.mark.full
def test_an_infinite_operand_gives_nan_and_the_largest_number_stays():
    # The direct kernels compute such sums again, exactly.
    how = {"tf32": True, "family": "GroupedConvFwdMultipleABD_Xdl_CShuffle"}
    problem = in_tf32({"layout": "NWC"}).model_copy(update={"implementation": how})
    instance = ConvolutionBuilder(problem, "host:gfx950").build()
    largest = np.finfo(np.float32).max
    result = instance.run(np.float32([[[np.inf], [largest]]]), np.ones((1, 1, 1), np.float32))
    np.testing.assert_allclose(result.ravel(), [np.nan, largest], rtol=2**-15)


@pytest.mark.full
@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weight"])
def test_the_leading_candidates_compile_without_spills(compile_with_clang, direction):
    for candidate in ConvolutionBuilder(in_tf32(LAYER | {"direction": direction}), "gfx950").candidates()[:3]:
        used = compile_with_clang(candidate._plan().launches[0].kernel, parse_target("gfx950")).resources
        assert (used.spills, used.scratch_bytes) == (0, 0), candidate.name
