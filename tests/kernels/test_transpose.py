"""An image to column of one tap, between the two memory formats."""

import numpy as np
import pytest

from ckbuilder import ConvolutionBuilder, ImageToColumnDescriptor
from ckbuilder.backends import current_device
from kernels.space import space
from kernels.trial import check, reaches


@pytest.mark.parametrize("target", ["host", "host:gfx942"])
@pytest.mark.parametrize("to_channels_first", [True, False])
@pytest.mark.parametrize("is_open", [True, False])
@pytest.mark.parametrize(
    ("dtype", "channels", "length"), [("fp16", 72, 300), ("fp32", 5, 131), ("int8", 50, 36), ("fp16", 9, 50)]
)
@pytest.mark.sample(every=18)
def test_it_copies_every_element_and_no_other(dtype, channels, length, is_open, to_channels_first, target):
    sizes = {} if is_open else {"batch": 3, "channels": channels, "input_size": length}
    problem = ImageToColumnDescriptor(layout="NCW", dtype=dtype, out_dtype=dtype, filter_size=1, **sizes)
    numpy_type = {"fp16": np.float16, "fp32": np.float32, "int8": np.int8}[dtype]

    def within_a_longer_one(is_channels_first):
        shape = (3, channels, length + 8) if is_channels_first else (3, length + 8, channels)
        whole = np.random.default_rng(is_channels_first).integers(-99, 99, shape).astype(numpy_type)
        whole = whole if is_channels_first else whole.swapaxes(1, 2)
        return whole, whole[:, :, :length]

    (_, source), (whole, result) = within_a_longer_one(not to_channels_first), within_a_longer_one(to_channels_first)
    expected = np.concatenate([source, whole[:, :, length:]], 2)
    instance = ConvolutionBuilder(problem, target).build()
    instance.run(source, out=result)
    np.testing.assert_array_equal(whole, expected)
    assert instance.kernel_names()[0].endswith("transposed>")


def one_tap(seed, target=None):
    """A random rearrangement between two formats, with all that other trials vary."""
    draws = space(seed, target)
    while True:
        trial = draws.trial()
        if trial.problem["op"] == "image_to_column":
            trial.problem |= {"filter_size": 1, "stride": 1, "dilation": 1, "padding": 0}
            if reaches(trial, is_transposed):
                return trial


def is_transposed(candidate):
    return "transposed" in candidate.settings


@pytest.mark.full
@pytest.mark.parametrize("seed", range(12))
def test_random_problems(seed):
    check(one_tap(seed), is_transposed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_random_problems_on_the_gpu(seed):
    check(one_tap(seed, current_device().target.name), is_transposed)
