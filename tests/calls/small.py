"""Small problems and arrays, shared so that the tests share their kernels."""

import numpy as np

from ckbuilder import ConvolutionBuilder, parse_problem
from ckbuilder.reference import make_case

CONVOLUTION = {"layout": "NHWC", "dtype": "fp32", "padding": 1}
SIZES = {"batch": 2, "in_channels": 8, "out_channels": 8, "input_size": 6, "filter_size": 3}
GROUPS = {"op": "grouped_gemm", "layout": "RCR", "dtype": "fp32"}
FOLD = {"op": "column_to_image", "layout": "NHWC", "dtype": "fp32", "padding": 1, "filter_size": 3, "input_size": 6}


def builder(fields, target="host", **changes):
    return ConvolutionBuilder(parse_problem(fields | changes), target)


def build(fields, target="host", **changes):
    return builder(fields, target, **changes).build()


def case_of(fields, target="host", form="list", **changes):
    return make_case(parse_problem(fields | changes), target, form=form)


def whole(*shape, seed=0, dtype=np.float32):
    """Small whole numbers, whose products and sums are exact."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def convolved(x, w):
    """`CONVOLUTION` with a 3x3 filter, in float64."""
    padded = np.pad(np.asarray(x, np.float64), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    return np.einsum("nhwcyx,kyxc->nhwk", windows, np.asarray(w, np.float64))


def ends(*values):
    return np.array(values, np.int32)
