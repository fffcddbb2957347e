"""Sizes far beyond real use give the right result or a quick refusal, and time and memory stay in proportion."""

import gc
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from calls.small import CONVOLUTION, FOLD, GROUPS, SIZES, build, case_of, convolved, whole
from ckbuilder import instance as instance_module
from ckbuilder.limits import MAX_SIZE

HUGE = {
    "stride and padding": {"stride": MAX_SIZE, "padding": MAX_SIZE},
    "dilation and padding": {"dilation": MAX_SIZE, "padding": MAX_SIZE},
    "odd dilation": {"stride": 2, "dilation": [2**32 + 1, 1], "padding": [2**32 + 1, 1]},
    "just past 32 bits": {"stride": 2**32 + 1, "padding": [[2**32, 2**32], [0, 0]]},
}


@pytest.mark.parametrize("window", HUGE)
@pytest.mark.parametrize(
    "job",
    [
        "forward",
        "backward_data",
        pytest.param("backward_weight", marks=pytest.mark.full),
        "column_to_image",
        pytest.param("image_to_column", marks=pytest.mark.full),
    ],
)
@pytest.mark.sample(every=2)
def test_huge_strides_and_paddings_do_not_wrap(job, window):
    fields = (
        FOLD | {"op": job, "batch": 2, "channels": 8} if "column" in job else CONVOLUTION | SIZES | {"direction": job}
    )
    instance = build(fields | HUGE[window])
    assert sum(launch.blocks for launch in instance._shown.plan.launches) < 10_000, "the work follows the arrays' sizes"
    verdict = case_of(fields | HUGE[window]).check(instance)
    assert verdict, verdict.complaint


def test_the_stride_of_an_axis_of_one_element_means_nothing():
    x, w = whole(1, 6, 6, 8), whole(8, 3, 3, 8)
    assert np.array_equal(
        build(CONVOLUTION).run(as_strided(x, strides=(2**63 - 1, *x.strides[1:])), w), convolved(x, w)
    )


UNDER_A_CAP = """
import resource, time
import numpy as np
from calls.small import CONVOLUTION, GROUPS, build, ends, whole
from ckbuilder import CkBuilderError

def vast(*shape):
    return np.broadcast_to(np.float32(1), shape)

w, plain, groups = whole(8, 3, 3, 8), build(CONVOLUTION), build(GROUPS)
wide, split = build(CONVOLUTION, padding=2**40), build(CONVOLUTION, implementation={"split_k": 4096})
tiled = build(CONVOLUTION, gemm="dl")  # The direct kernels' persistent blocks take any number of tiles.
x, out = whole(2, 64, 64, 8), np.full((2, 64, 64, 8), 7, np.float32)
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
for call in (
    lambda: plain.run(vast(2**40, 2**5, 2**5, 8), w),
    lambda: wide.run(x, w),
    lambda: tiled.run(vast(2**34, 2**5, 2**5, 8), w),
    lambda: groups.run([w] * (2**20 + 1), [w]),
    lambda: groups.run(vast(1, 8), vast(2**20 + 1, 8, 8), offsets=np.zeros(2**20 + 1, np.int32)),
    lambda: groups.run(vast(2**31, 8), vast(1, 8, 8), offsets=ends(1)),
    lambda: plain.run(vast(2**16, 2**5, 2**5, 8), w),
    lambda: split.run(x, w, out=out),
):
    start = time.process_time()
    try:
        call()
    except CkBuilderError as error:
        print(type(error).__name__, error)
    assert time.process_time() - start < 1 and (out == 7).all()
"""


def test_refusals_are_quick_under_a_memory_cap():
    tests = Path(__file__).parent.parent
    environment = os.environ | {"PYTHONPATH": f"{tests}:{tests.parent}", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = [
        "ArgumentError x: expected at most 2**48 elements",
        "ArgumentError out: expected at most 2**48 elements",
        "UnsupportedProblem a launch takes fewer than 2**31 tiles",
        "ArgumentError a: expected an array, or one for each of 1 to 1048576 groups",
        "ArgumentError offsets: expected at most 1048576 groups",
        "ArgumentError a: int32 offsets reach 2**31 - 1",
        "DeviceError could not allocate (65536, 32, 32, 8)",
        "DeviceError could not allocate (1073741824,)",
    ]
    assert [line[: len(start)] for line, start in zip(done.stdout.splitlines(), expected, strict=True)] == expected


def test_time_is_linear_in_the_number_of_groups():
    """All share one b, and the results are column blocks of one matrix: the worst for the search for overlaps."""

    def seconds(count):
        a, b, out = whole(count, 3, 8), whole(4, 8), np.zeros((3, count, 4), np.float32)
        instance, start = build(GROUPS), time.process_time()
        instance.run(list(a), [b] * count, out=list(out.swapaxes(0, 1)))
        taken = time.process_time() - start
        assert np.array_equal(out.swapaxes(0, 1), a @ b.T)
        return taken

    assert seconds(2000) < 25 * min(seconds(200), seconds(200))


def test_ever_new_shapes_hold_bounded_memory(monkeypatch):
    monkeypatch.setattr(instance_module, "MAX_CALLS", 10)
    instance, w = build(CONVOLUTION), whole(8, 3, 3, 8)

    def objects_after(widths):
        for width in widths:
            instance.run(np.zeros((2, 3, width, 8), np.float32), w)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(180, 200))
    assert objects_after(range(200, 300)) - before < 100


def test_calls_with_many_arrays_are_forgotten_sooner(monkeypatch):
    monkeypatch.setattr(instance_module, "MAX_ARRAYS", 100)
    instance = build(GROUPS)
    for rows in range(1, 10):
        instance.check([whole(rows, 8)] * 20, [whole(4, 8)] * 20)
        assert len(instance._calls) <= 3
