"""Backward data as a GEMM and an overlap-add, and selection for inverse STFTs."""

import numpy as np
import pytest

from ckbuilder import ConvolutionBuilder, load_problems, parse_problem
from ckbuilder.binding import bind
from ckbuilder.reference import make_case
from ckbuilder.selection import select
from ckbuilder.targets import parse_target
from ckbuilder.tuning.declared import dense_arguments, with_open_sizes
from kernels.trial import Trial, check

FAMILY = "ConvBwdDataOverlapAdd"
SIGNAL = {"direction": "backward_data", "layout": "NCW", "dtype": "fp32", "batch": 2, "in_channels": 1}
SIGNAL |= {"out_channels": 34, "input_size": 288, "filter_size": 32, "stride": 8}
IMAGE = SIGNAL | {"layout": "NHWC", "in_channels": 3, "input_size": [19, 31]}
PROBLEMS = {
    "centred frames": SIGNAL | {"padding": 16, "epilogue": "acc * scale + residual"},
    "a stride that does not divide the filter": SIGNAL | {"input_size": 203, "filter_size": 25, "stride": 10},
    "stereo": SIGNAL | {"layout": "NWC", "dtype": "bf16", "in_channels": 2, "padding": [3, 9], "a_op": "a * scale"},
    "one frame": SIGNAL | {"dtype": "fp16", "input_size": 32},
    "gaps": SIGNAL | {"filter_size": 5, "stride": 12, "dilation": 2},
    "dilated": SIGNAL | {"filter_size": 9, "stride": 4, "dilation": 3, "padding": 5},
    "an image": IMAGE | {"dtype": "fp16", "filter_size": [5, 11], "stride": [2, 4], "padding": 2},
    "no stride": IMAGE | {"dtype": "bf16", "filter_size": [3, 7], "stride": 1, "padding": [1, 3]},
    "a stem": IMAGE | {"layout": "NCHW", "filter_size": 7, "stride": 2, "padding": 3},
    "patches": IMAGE | {"layout": "NCHW", "filter_size": 4, "stride": 4},
    "reflected": SIGNAL | {"padding": 16, "padding_mode": "reflect", "implementation": {"split_k": 2}},
    "split-K": SIGNAL | {"out_channels": 300, "implementation": {"split_k": 3, "tf32": True}},
    "integers": SIGNAL | {"dtype": "int8"},
    "pairs of integers": IMAGE
    | {"dtype": "int8", "in_channels": 2, "input_size": [13, 18], "filter_size": [5, 3], "stride": [8, 1]}
    | {"dilation": [2, 1], "padding": [[3, 3], [1, 2]], "epilogue": "acc + bias"},
    "fp64": SIGNAL | {"dtype": "fp64", "gemm": "dl"},
}


def on_each_place(names):
    for name in names:
        yield pytest.param(name, "host", marks=pytest.mark.full)
        yield pytest.param(name, "gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("name", "place"), list(on_each_place(PROBLEMS)))
def test_it_matches_float64(name, place, request):
    """With declared sizes, and then with open ones in other views, between guard bands."""
    where = (request.getfixturevalue("gpu"), "torch:cuda") if place == "gpu" else ("host:gfx942", "numpy")
    for more in ({}, {"open": ["batch", "input_size"], "views": {"a": "sliced", "out": "padded"}}):
        (candidate,) = check(Trial(PROBLEMS[name], *where, **more), lambda each: each.family == FAMILY)
        assert candidate.family == FAMILY


@pytest.mark.full
def test_it_inverts_an_stft():
    """Hann windows at half their length add up to one, so all but the ends of each signal come back."""
    size, hop, random = 64, 32, np.random.default_rng(0)
    bins = np.eye(size // 2 + 1)
    basis = np.fft.irfft(np.concatenate([bins, 1j * bins]))[:, None].astype(np.float32)
    sizes = {"batch": None, "input_size": None, "out_channels": len(basis), "filter_size": size, "stride": hop}
    problem = parse_problem(SIGNAL | sizes | {"implementation": {"family": FAMILY}})
    instance = ConvolutionBuilder(problem, "host").build()
    for frames in (9, 14):
        signal = random.standard_normal((2, size + (frames - 1) * hop))
        windows = np.lib.stride_tricks.sliding_window_view(signal, size, 1)[:, ::hop]
        spectrum = np.fft.rfft(windows * np.hanning(size + 1)[:-1]).swapaxes(1, 2)
        dy, out = np.concatenate([spectrum.real, spectrum.imag], 1), np.empty((2, 1, signal.shape[1]), np.float32)
        instance.run(dy.astype(np.float32), basis, out=out)
        np.testing.assert_allclose(out[:, 0, hop:-hop], signal[:, hop:-hop], atol=1e-5)


@pytest.mark.full
def test_an_infinity_reaches_only_its_own_window():
    problem = PROBLEMS["a stride that does not divide the filter"] | {"implementation": {"family": FAMILY}}
    case = make_case(parse_problem(problem))
    case.operands[0][0, 3, 5] = np.inf
    assert case.check(ConvolutionBuilder(case.problem, "host").build())


@pytest.mark.parametrize("arch", ["sm_90", *(pytest.param(x, marks=pytest.mark.full) for x in ("gfx942", "gfx1100"))])
def test_it_is_selected_for_inverse_stfts(arch):
    target = parse_target(arch)
    for entry in load_problems("synthesis"):
        if entry.problem.stride[0] >= 128:
            for problem in (entry.problem, with_open_sizes(entry.problem)):
                work = bind(problem, target.fp8, dense_arguments(entry.problem, target, "list")).work
                assert select(work, target).family == FAMILY, entry.name


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"out_channels": 2, "filter_size": 192}, "workspace would have over 16 times"),
        ({"implementation": {"algorithm": "implicit"}}, "does not take implementation.algorithm"),
        ({"gemm": "xdl"}, "no matrix instruction for float32"),
    ],
)
def test_it_declines_with_the_reason(changes, cause):
    candidates = ConvolutionBuilder(parse_problem(SIGNAL | changes), "sm_90").candidates()
    (own,) = (each for each in candidates if each.family == FAMILY)
    assert cause in own.refusal
