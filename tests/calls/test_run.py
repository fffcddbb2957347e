"""What `run` takes and gives."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from calls.small import CONVOLUTION, FOLD, GROUPS, SIZES, build, case_of, convolved, whole
from ckbuilder import ArgumentError

X, W = whole(2, 6, 6, 8), whole(8, 3, 3, 8)
Y = convolved(X, W)
TWO_STAGES = CONVOLUTION | SIZES | {"direction": "backward_weight", "implementation": {"split_k": 2}}


def test_the_result_is_new_or_is_out():
    instance, out = build(CONVOLUTION), np.empty_like(X)
    first, second = instance.run(X, W), instance.run(X, W)
    assert instance.run(X, W, out=out) is out
    assert not np.shares_memory(first, second)
    assert all(each.dtype == np.float32 and np.array_equal(each, Y) for each in (first, second, out))


def test_pytorch_tensors_give_tensors_and_autograd_sees_the_write(needs):
    needs("torch")
    import torch

    instance, x, w = build(CONVOLUTION), torch.tensor(X), torch.nn.Parameter(torch.tensor(W))
    out = instance.run(x, w)
    assert isinstance(out, torch.Tensor) and np.array_equal(out, Y)
    loss = (out * w.sum()).sum()
    instance.run(x, w, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_another_librarys_arrays_come_by_dlpack():
    def foreign(array):
        return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__)

    instance, out = build(CONVOLUTION), np.empty_like(X)
    assert np.array_equal(instance.run(foreign(X), foreign(W)), Y)
    instance.run(foreign(X), W, out=foreign(out))
    assert np.array_equal(out, Y)


def test_read_only_operands():
    x, w = (np.broadcast_to(each, each.shape) for each in (X, W))
    assert np.array_equal(build(CONVOLUTION).run(x, w), Y)


def test_one_instance_tells_arrays_of_one_shape_apart():
    instance, shifted = build(CONVOLUTION), np.empty(X.size + 1, np.float32)[1:].reshape(X.shape)
    shifted[...] = X
    for x in (X, X[:, ::-1], shifted, X):
        assert np.array_equal(instance.run(x, W), convolved(x, W))


def test_sizes_that_operands_cannot_tell_come_from_out():
    fields = CONVOLUTION | {"direction": "backward_data", "stride": 2}
    instance = build(fields)
    for size in (5, 6):  # Both have three output places.
        assert case_of(fields | SIZES, input_size=size).check(instance)


def test_an_empty_batch():
    assert build(CONVOLUTION).run(X[:0], W).shape == (0, 6, 6, 8)
    gradient = build(CONVOLUTION, direction="backward_weight").run(X[:0], X[:0], out=np.full_like(W, np.nan))
    assert not gradient.any()


def test_column_to_image_overwrites_or_accumulates():
    instance, columns = build(FOLD), np.ones((72, 72), np.float32)
    reached = np.broadcast_to(convolved(np.ones((2, 6, 6, 1)), np.ones((1, 3, 3, 1))), X.shape)
    assert np.array_equal(instance.run(columns, out=X.copy()), reached)
    assert np.array_equal(instance.run(columns, out=X.copy(), accumulate=True), reached + X)
    assert np.array_equal(instance.run(columns, out=X.copy(), accumulate=False), reached)


@pytest.mark.parametrize("how", [{}, {"split_k": 2}, {"algorithm": "explicit"}], ids=str)
def test_out_may_be_the_residual(how):
    instance, out = build(CONVOLUTION, epilogue="acc + residual", implementation=how), X.copy()
    assert np.array_equal(instance.run(X, W, residual=out, out=out), Y + X)


def test_out_may_interleave_with_an_operand():
    both = np.concatenate([X, X], axis=-1)
    build(CONVOLUTION).run(both[..., :8], W, out=both[..., 8:])
    assert np.array_equal(both, np.concatenate([X, Y], axis=-1))


def test_a_name_may_be_that_of_an_operand_or_of_self():
    instance = build(CONVOLUTION, epilogue="acc * self + x")
    assert np.array_equal(instance.run(X, W, self=2.0, x=1.0), 2 * Y + 1)


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        (3.4028235e38, np.finfo(np.float32).max),
        (1e39, math.inf),
        (-(10**400), -math.inf),
        (2**40, 2.0**40),
        (math.nan, math.nan),
        (np.float64(-1e300), -math.inf),
        (np.longdouble(0.5), 0.5),
        (np.float16(1.5), 1.5),
        (ml_dtypes.bfloat16(2.5), 2.5),
        (np.True_, 1.0),
    ],
    ids=lambda value: str(value)[:12],
)
def test_numbers_are_rounded_to_fp32(number, expected):
    result = build(CONVOLUTION, epilogue="acc * self + x").run(X, W, self=0.0, x=number)
    np.testing.assert_array_equal(result, np.full(Y.shape, expected))


def test_integers_stay_exact_in_an_int8_problem():
    instance, x, w = build(CONVOLUTION, dtype="int8", epilogue="bias"), X.astype(np.int8), W.astype(np.int8)
    assert np.array_equal(instance.run(x, w, bias=2**30 + 1), Y + 2**30 + 1)
    with pytest.raises(ArgumentError, match="bias: expected an integer that fits int32"):
        instance.run(x, w, bias=2**31)


def test_the_callers_workspace_is_used():
    instance, case = build(TWO_STAGES), case_of(TWO_STAGES)
    size = instance.workspace_size(*case.operands)
    workspace = np.full(size // 4 + 10, np.nan, np.float32)
    assert case.compare(case.run(instance, workspace=workspace))
    assert np.array_equal(np.isnan(workspace), np.arange(workspace.size) >= size // 4)
    assert build(CONVOLUTION, epilogue="bias").workspace_size(X, W) == 0


def test_threads_share_an_instance():
    instance, w = build(CONVOLUTION, implementation={"split_k": 2}), W.copy()
    images = [whole(2 + seed % 3, 6, 6, 8, seed=seed) for seed in range(48)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: instance.run(x, w), images))
    assert all(np.array_equal(y, convolved(x, w)) for x, y in zip(images, results, strict=True))


SPOILT = CONVOLUTION | {"dtype": "fp16", "batch": 2, "input_size": 7, "filter_size": 3, "stride": 2}
SPOILT_JOBS = {
    "forward": SPOILT | {"groups": 2, "in_channels": 6, "out_channels": 10},
    "dl": SPOILT | {"groups": 2, "in_channels": 6, "out_channels": 10, "gemm": "dl"},
    "depthwise": SPOILT | {"groups": 8, "in_channels": 8, "out_channels": 8},
    "small groups": SPOILT | {"groups": 8, "in_channels": 32, "out_channels": 32, "stride": 1},
    "stem": SPOILT | {"in_channels": 3, "out_channels": 32},
    "merged": SPOILT | {"groups": 4, "in_channels": 8, "out_channels": 8, "implementation": {"merged_groups": 4}},
    "wide": SPOILT | {"groups": 2, "in_channels": 144, "out_channels": 80},
}
IN_CI = {("forward", "forward"), ("depthwise", "backward_data"), ("small groups", "backward_weight")}


def spoilt_cases():
    for job, fields in SPOILT_JOBS.items():
        for direction in ("forward", "backward_data", "backward_weight"):
            in_ci = job == "merged" or (job, direction) in IN_CI
            yield f"{job}-{direction}", fields | {"direction": direction}, "list", in_ci
    yield "column_to_image", FOLD | {"batch": 2, "channels": 6, "stride": 2}, "list", True
    groups = GROUPS | {"dtype": "fp16", "sizes": [[5, 24, 40], [0, 24, 40], [9, 24, 40]]}
    yield from ((form, groups, form, True) for form in ("list", "packed"))
    yield "ragged", groups | {"layout": "CRR", "sizes": [[24, 40, 5], [24, 40, 0], [24, 40, 9]]}, "ragged", True


@pytest.mark.parametrize(
    ("fields", "form", "target"),
    [
        pytest.param(fields, form, target, id=f"{name}-{target}", marks=marks)
        for name, fields, form, in_ci in spoilt_cases()
        for target, marks in (("host", [] if in_ci else [pytest.mark.full]), ("gpu", [pytest.mark.gpu]))
    ],
)
@pytest.mark.sample(every=2)
def test_nan_and_infinity_reach_only_the_results_that_they_belong_to(fields, form, target):
    """In the first operand, and then in the second. A tap that meets padding multiplies a zero, as in the reference."""
    instance = build(fields, None if target == "gpu" else target)
    case, random = case_of(fields, instance.target, form), np.random.default_rng(0)

    def spoilt(array):
        if isinstance(array, list):
            return [spoilt(each) if position == 0 else each for position, each in enumerate(array)]
        array = array * 1
        for value in (math.nan, math.inf, -math.inf):
            array[tuple(int(random.integers(size)) for size in array.shape)] = value
        return array

    for role in range(len(case.operands)):
        operands = tuple(spoilt(each) if index == role else each for index, each in enumerate(case.operands))
        verdict = replace(case, operands=operands).check(instance)
        assert verdict, f"operand {role}: {verdict.complaint}"
