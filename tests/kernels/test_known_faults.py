"""A small problem for each kind of fault that other libraries have shipped: wrong results, refusals and slow paths.

Offsets past 32 bits are in test_large.py, and strided views, uneven phases and split sums in test_awkward.py.
"""

from dataclasses import replace

import pytest

from ckbuilder import ConvolutionBuilder
from kernels.trial import Trial, check


def layer(layout, dtype, batch, channels, size, taps, **more):
    sizes = {"in_channels": channels[0], "out_channels": channels[1], "input_size": size, "filter_size": taps}
    return {"layout": layout, "dtype": dtype, "batch": batch} | sizes | more


def groups(dtype, *sizes):
    return {"op": "grouped_gemm", "layout": "RCR", "dtype": dtype, "sizes": sizes}


WRONG = {
    "a very long reduction": Trial(layer("NCHW", "fp32", 1, (2, 1), 300, 1, direction="backward_weight", gemm="dl")),
    "three channels and uneven padding": Trial(
        layer("NHWC", "fp16", 1, (3, 20), 12, 5, stride=2, padding=[[1, 2]] * 2)
    ),
    "rows that no vector is aligned in": Trial(
        layer("NHWC", "fp16", 1, (18, 9), 6, 3, direction="backward_data"), "host:gfx1030"
    ),
    "more blocks than a grid's y or z holds": Trial(
        layer("GNWC", "fp32", 1, (66_000, 132_000), 1, 1, groups=66_000, gemm="dl")
    ),
    "fp8 with a depth of one": Trial(
        layer("NDHWC", "fp8", 2, (16, 16), [1, 5, 5], [1, 3, 3], direction="backward_data", gemm="xdl"), "host:gfx942"
    ),
    # NVRTC took the constant out of a 32-bit offset whose rest was negative.
    "a filter that is read backwards": Trial(
        layer("NGCHW", "fp16", 5, (4, 32), [28, 12], [5, 4], groups=1, dilation=[1, 5], padding=[[4, 2], [0, 4]])
        | {"upsample": [2, 1], "padding_mode": ["circular", "zeros"], "implementation": {"fold_upsample": True}}
    ),
    "fp8 with three channels first": Trial(layer("NCHW", "fp8", 1, (3, 8), 6, 3)),
    "groups with no depth, one row, or no whole tile": Trial(groups("fp8", [16, 16, 0], [1, 40, 200], [0, 8, 8])),
    "the smallest product, of a type without matrix cores": Trial(groups("fp32", [4, 4, 4]), "host:gfx1200"),
}


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", WRONG)
@pytest.mark.sample(every=2)
def test_the_result_is_right_and_repeats(request, name, on_gpu):
    trial = WRONG[name]
    assert check(replace(trial, target=request.getfixturevalue("gpu"), library="torch:cuda") if on_gpu else trial)


def test_an_image_too_large_for_immediate_offsets_compiles(needs):
    needs("hiprtc")
    (used,) = ConvolutionBuilder(layer("NCHW", "fp32", 1, (24, 24), 1000, 3), "gfx90a").build().resources
    assert used.scratch_bytes == 0


@pytest.mark.parametrize(("target", "dtype"), [("gfx1030", "int8"), ("gfx1100", "fp8"), ("gfx906", "fp8")])
def test_small_tiles_serve_where_all_large_ones_are_refused(target, dtype):
    for channels in (1, 3, 5, 17, 70, 127):
        fields = layer("NCHW", dtype, 256, (channels, 128), 57, 3, padding=1)
        assert ConvolutionBuilder(fields, target).candidates()[0].refusal is None


PLAIN = layer("NHWC", "fp16", 32, (128, 128), 56, 3, padding="same")
# Each has as much useful arithmetic as PLAIN.
SLOW = {
    "3-D": PLAIN | {"layout": "NDHWC", "batch": 1, "in_channels": 64, "input_size": [16, 56, 75], "padding": 1},
    "channels first": PLAIN | {"layout": "NCHW"},
    "dilation": PLAIN | {"dilation": 3},
    "a large dilation": PLAIN | {"layout": "NWC", "input_size": 3 * 56 * 56, "dilation": 256},
    "strided backward data": PLAIN | {"direction": "backward_data", "input_size": 112, "stride": 2},
    "a repeatable weight gradient": PLAIN | {"direction": "backward_weight", "dilation": 2},
    "a filter as large as the image": layer("NCDHW", "fp16", 9830, (3, 1280), [2, 14, 14], [2, 14, 14]),
}


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "sm_90"])
def test_no_kind_of_layer_falls_to_a_slow_path(target):
    """By the cost model, which counts padded tiles, narrow loads and idle units. `ckbuilder bench` measures."""
    plain = ConvolutionBuilder(PLAIN, target).candidates()[0]
    for name, fields in SLOW.items():
        best = ConvolutionBuilder(fields, target).candidates()[0]
        assert "Dl" not in best.family and best.cost < 3 * plain.cost, name
