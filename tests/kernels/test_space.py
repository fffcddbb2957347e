"""Draws from the whole space. CKBUILDER_TEST_DRAWS sets their number, and CKBUILDER_TEST_SEED picks other ones."""

import math
import os
from random import Random

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from ckbuilder import ConvolutionBuilder, Direction, parse_problem
from ckbuilder.backends import current_device
from ckbuilder.reference import NumpyArrays
from ckbuilder.reference.shapes import Window
from ckbuilder.targets import parse_target
from kernels.guarded import Guarded, download
from kernels.space import space
from kernels.trial import check

SHARD = 4
"""Draws in one test. A fault ends its shard, so short ones find more faults in a run."""


def shards(on_host, on_gpu, share=1):
    for place, usual, marks in (("host", on_host, ()), ("gpu", on_gpu, pytest.mark.gpu)):
        for shard in range(math.ceil(int(os.environ.get("CKBUILDER_TEST_DRAWS", usual)) * share / SHARD)):
            yield pytest.param(place, shard, marks=marks, id=f"{place}-{shard}")


def for_each_space(place, shard, test):
    # Every step of shrinking would be a compilation, so a failure prints its problem as it was drawn.
    target = current_device().target.name if place == "gpu" else None
    key = f"{test.__name__} {os.environ.get('CKBUILDER_TEST_SEED', 0)} {shard}"

    @seed(key)
    @settings(max_examples=SHARD, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 2**64))
    def draws(number):
        test(space(f"{key} {number}", target))

    draws()


def every_family(drawn):
    check(drawn.trial())


@pytest.mark.parametrize(("place", "shard"), list(shards(32, 1000)))
@pytest.mark.sample(every=2)
def test_every_family_matches_float64(place, shard):
    for_each_space(place, shard, every_family)


def adjoints(drawn):
    """On small whole numbers every sum is exact, and so the inner products are equal."""
    fields = drawn.window(drawn.pick("conv", "conv", "column_to_image"))
    fields["out_dtype"] = "int32" if fields["dtype"] == "int8" else "fp32"
    problem, generator = parse_problem(fields), np.random.default_rng(0)
    window, element = Window(problem), problem.dtype.element(parse_target(drawn.target).fp8)
    roles = ("image", "weight", "output") if problem.op == "conv" else ("image", "columns")
    values = {role: generator.integers(-2, 3, getattr(window, role).shape).astype(np.float64) for role in roles}
    library = "torch:cuda" if drawn.on_gpu else "numpy"
    arrays = {role: Guarded(NumpyArrays().store(x, element), "dense", library, Random(0)) for role, x in values.items()}

    def inner_product(changes, *operands):
        instance = ConvolutionBuilder(parse_problem(fields | changes), drawn.target).build()
        (other,) = set(roles) - set(operands)
        return np.vdot(download(instance.run(*(arrays[role].array for role in operands))), values[other])

    if problem.op == "conv":
        operands = [("image", "weight"), ("output", "weight"), ("image", "output")]
        products = [inner_product({"direction": way}, *pair) for way, pair in zip(Direction, operands, strict=True)]
    else:
        products = [inner_product({}, "columns"), inner_product({"op": "image_to_column"}, "image")]
    assert len(set(products)) == 1, f"{products} on {drawn.target} for {problem.model_dump_json(exclude_none=True)}"


@pytest.mark.parametrize(("place", "shard"), list(shards(16, 1000, share=0.05)))
def test_directions_are_adjoint(place, shard):
    for_each_space(place, shard, adjoints)
