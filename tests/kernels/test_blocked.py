"""The register-blocked depthwise kernel, and selection for one-channel images and signals."""

from random import Random

import numpy as np
import pytest

from ckbuilder import ConvolutionBuilder, Direction, load_problems, parse_problem
from ckbuilder.binding import bind
from ckbuilder.reference import make_case
from ckbuilder.selection import select
from ckbuilder.targets import parse_target
from ckbuilder.tuning.declared import dense_arguments, with_open_sizes
from kernels.trial import Trial, check

FAMILY = "DeviceDepthwiseConv_Blocked"
PLANE = {"layout": "NCHW", "dtype": "fp32", "batch": 1, "in_channels": 1, "out_channels": 1, "padding": "same"}
SIGNAL = PLANE | {"layout": "NCW"}
RGB = {"groups": 3, "in_channels": 3, "out_channels": 3}
PROBLEMS = {
    "several tiles": PLANE | {"input_size": [37, 172], "filter_size": [4, 7], "epilogue": "acc + residual"},
    "passes along a row": SIGNAL | {"input_size": 700, "filter_size": 9001},
    "passes on both axes": PLANE | {"input_size": [9, 20], "filter_size": [131, 150]},
    "whole runs": SIGNAL | {"batch": 5, "input_size": 2700, "filter_size": 64, "padding": [63, 0]},
    "one tap": PLANE | {"input_size": [3, 8], "filter_size": 1},
    "a full convolution": SIGNAL | {"dtype": "bf16", "input_size": 1000, "filter_size": 45, "padding": 44},
    "interleaved channels": PLANE | RGB | {"layout": "NHWC", "batch": 2, "input_size": [19, 45], "filter_size": 9},
    "many long filters": SIGNAL
    | {"groups": 9, "in_channels": 9, "out_channels": 18, "input_size": 96, "filter_size": 70},
    "borders": PLANE | {"input_size": [21, 40], "filter_size": 11, "padding_mode": ["reflect", "replicate"]},
    "inner tiles": PLANE | {"input_size": [140, 1400], "filter_size": [3, 6], "padding_mode": "reflect"},
    "inner runs": SIGNAL | {"batch": 33, "input_size": 1999, "filter_size": 7, "padding_mode": "circular"},
    "a ring": SIGNAL | {"batch": 3, "input_size": 200, "filter_size": 33, "padding_mode": "circular", "upsample": 2},
    "fp64": PLANE | {"dtype": "fp64", "input_size": [18, 50], "filter_size": [3, 19], "a_op": "a - scale"},
    "bytes": PLANE | {"dtype": "uint8", "input_size": [20, 48], "filter_size": 5, "padding": [[0, 3], [9, 1]]},
    "backward data": PLANE | RGB | {"direction": "backward_data", "input_size": [20, 36], "filter_size": [6, 35]},
}


def on_each_place(names):
    for name in names:
        yield pytest.param(name, "host", marks=() if name == "several tiles" else pytest.mark.full)
        yield pytest.param(name, "gpu", marks=pytest.mark.gpu)


def is_blocked(candidate):
    return candidate.family == FAMILY


@pytest.mark.parametrize(("name", "place"), list(on_each_place(PROBLEMS)))
def test_it_matches_float64(name, place, request):
    """The best candidate with declared sizes, and then a random one with open sizes, between guard bands."""
    where = (request.getfixturevalue("gpu"), "torch:cuda") if place == "gpu" else ("host:gfx942", "numpy")
    check(Trial(PROBLEMS[name], *where, order="reverse"), is_blocked)
    random = Random(name)
    shape = {"rows": random.choice([1, 2]) if "H" in PROBLEMS[name]["layout"] else 1, "across": random.choice([8, 32])}
    trial = Trial(PROBLEMS[name], *where, open=["batch", "input_size"], views={"a": "sliced", "out": "padded"})
    check(trial, lambda each: is_blocked(each) and shape.items() <= each.settings.items())


@pytest.mark.full
@pytest.mark.parametrize("name", ["several tiles", "a full convolution"])
def test_an_infinity_reaches_only_what_depends_on_it(name):
    problem = parse_problem(PROBLEMS[name] | {"implementation": {"family": FAMILY}})
    case = make_case(problem)
    case.operands[0].flat[[0, 501]] = np.inf
    assert case.check(ConvolutionBuilder(problem, "host").build())


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("gfx942", marks=pytest.mark.full)])
@pytest.mark.parametrize("is_open", [pytest.param(False, marks=pytest.mark.full), True])
def test_no_gemm_is_selected_for_a_large_plane(arch, is_open):
    """With open sizes, a GEMM's estimate is for fewer pixels than a large image has."""
    target = parse_target(arch)
    for entry in load_problems("filters"):
        can_slide = entry.problem.filter_size[-1] <= 31  # Only the sliding window has a weight gradient.
        for direction in Direction if can_slide else [Direction.FORWARD, Direction.BACKWARD_DATA]:
            problem = entry.problem.model_copy(update={"direction": direction})
            arguments = dense_arguments(problem, target, "list")
            work = bind(with_open_sizes(problem) if is_open else problem, target.fp8, arguments).work
            assert select(work, target).family.startswith("DeviceDepthwiseConv"), (entry.name, direction)
