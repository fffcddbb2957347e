"""Calls on which a kernel once failed, here or in another library."""

from dataclasses import replace

import pytest

from kernels.trial import Trial, check

ROWS = {"layout": "NHWC", "dtype": "fp32", "batch": 1, "in_channels": 1, "out_channels": 1, "input_size": 10}
LAYER = {"layout": "NHWC", "dtype": "bf16", "batch": 2, "in_channels": 16, "out_channels": 32, "input_size": 9}
BACKWARD = LAYER | {"direction": "backward_data"}
TRIALS = {
    "rows with a pitch": Trial(
        ROWS | {"filter_size": [1, 5], "padding": [0, 2]}, views={"a": "sliced", "out": "sliced"}, seed=1
    ),
    "a broadcast filter": Trial(ROWS | {"filter_size": 2}, views={"b": "broadcast"}),
    "a stride above the filter's size": Trial(BACKWARD | {"filter_size": 1, "stride": 2, "padding": 2}),
    "a stride that does not divide the filter": Trial(BACKWARD | {"filter_size": [7, 1], "stride": [3, 1]}),
    "phases whose taps continue another axis's": Trial(
        BACKWARD
        | {"layout": "NCHW", "in_channels": 1, "input_size": [9, 5], "filter_size": [3, 5], "padding": [[1, 0], [4, 4]]}
        | {"stride": [2, 1], "dilation": [2, 1], "gemm": "dl"}
    ),
    "many slices of a bf16 sum": Trial(
        LAYER | {"direction": "backward_weight", "filter_size": 1, "batch": 64, "implementation": {"split_k": 64}}
    ),
    "experts with no tokens": Trial(
        {"op": "grouped_gemm", "layout": "CRR", "dtype": "bf16", "sizes": [[64, 64, k] for k in (0, 83, 0, 8)]},
        form="ragged",
    ),
    "a tile narrower than any instruction that fits its depth": Trial(
        LAYER | {"dtype": "int8", "filter_size": 1, "implementation": {"tile": [32, 16, 32]}}, "host:gfx908"
    ),
}


@pytest.mark.parametrize("name", TRIALS)
@pytest.mark.sample(every=2)
def test_on_the_host(name):
    assert check(TRIALS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", TRIALS)
def test_on_the_gpu(name, gpu):
    assert check(replace(TRIALS[name], target=gpu, library="torch:cuda"))
