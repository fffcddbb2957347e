"""The forms of grouped GEMM, and offsets that make no sense."""

from random import Random

import numpy as np
import pytest
from kernels.guarded import Guarded

from calls.small import GROUPS, build, ends, whole
from ckbuilder import ConvolutionBuilder, GroupedGemmDescriptor
from ckbuilder.backends import current_device

LOWEST, HIGHEST = -(2**31), 2**31 - 1


def packed_product(a, b, offsets):
    result = np.zeros((len(a), b.shape[1]))
    for start, end, matrix in zip([0, *offsets], offsets, b, strict=False):
        result[start:end] = a[start:end] @ matrix.T
    return result


def test_lists_with_shared_and_own_arguments():
    a, b = [whole(m, 8) for m in (5, 0, 20)], [whole(4, 8, seed=seed) for seed in range(3)]
    bias, instance = [whole(4, seed=seed) for seed in range(3)], build(GROUPS, epilogue="bias")
    for passed, each in ((bias, bias), (bias[0], bias[:1] * 3)):
        results = instance.run(tuple(a), b, bias=passed)
        assert isinstance(results, list)
        assert all(np.array_equal(e, x @ y.T + d) for e, x, y, d in zip(results, a, b, each, strict=True))


def test_groups_that_are_all_empty():
    results = build(GROUPS).run([whole(0, 8), whole(3, 8)], [whole(4, 8), whole(0, 8)])
    assert [each.shape for each in results] == [(0, 4), (3, 0)]
    assert build(GROUPS).run(whole(0, 8), whole(2, 4, 8), offsets=ends(0, 0)).shape == (0, 4)


def test_offsets_override_declared_sizes_and_are_read_at_each_call():
    instance, a, b, offsets = build(GROUPS, sizes=[[1, 4, 8]] * 3), whole(40, 8), whole(3, 4, 8), ends(0, 0, 0)
    for values in ([3, 20, 40], [0, 0, 7], [0, 0, 0], [40, 40, 40]):
        offsets[:] = values
        result = instance.run(a, b, offsets=offsets, out=np.full((40, 4), np.nan, np.float32))
        assert np.array_equal(result, packed_product(a, b, values))


@pytest.mark.parametrize("target", ["host", "host:gfx942", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ragged", ["m", "k"])
@pytest.mark.sample(every=3)
def test_bad_offsets_stay_in_bounds(target, ragged):
    """Ends are clamped to the arrays. A load from the guard bands would give a NaN."""
    target, library = (current_device().target.name, "torch:cuda") if target == "gpu" else (target, "numpy")
    instance, random = build(GROUPS, target, dtype="fp16", layout="RCR" if ragged == "m" else "CRR"), Random(0)
    a, b = whole(300, 64), whole(4, 64, 64) if ragged == "m" else whole(300, 64, seed=1)

    def placed(values):
        return Guarded(values, "dense", library, random)

    operands = [placed(each.astype(np.float16)).array for each in (a, b)]
    choices = [LOWEST, -300, -1, 0, 1, 130, 299, 300, 301, 5000, HIGHEST]
    for attempt in range(60):
        values = random.choices(choices, k=4)
        values = sorted(values) if attempt % 2 else values
        out = placed(np.zeros((300, 64) if ragged == "m" else (4, 64, 64), np.float16))
        instance.run(*operands, offsets=placed(ends(*values)).array, out=out.array)
        result, clamped = out.read("out"), np.clip(values, 0, 300).tolist()
        assert np.isfinite(result).all(), values
        if ragged == "k" or clamped == sorted(clamped):
            spans = zip([0, *clamped], clamped, strict=False)
            expected = packed_product(a, b, clamped) if ragged == "m" else [a[i:j].T @ b[i:j] for i, j in spans]
            assert np.array_equal(result, expected), values


def test_thousands_of_packed_groups():
    counts = np.random.default_rng(0).integers(0, 3, 5000)
    a, b, offsets = whole(int(counts.sum()), 8), whole(5000, 4, 8), counts.cumsum().astype(np.int32)
    assert np.array_equal(build(GROUPS).run(a, b, offsets=offsets), packed_product(a, b, offsets))


@pytest.mark.parametrize("sizes", [None, [[70, 128, 64], [150, 128, 64]]])
@pytest.mark.parametrize(
    ("dtype", "how"), [("bf16", {"family": "DeviceGroupedGemm_Wgmma"}), ("fp8", {"fast_sums": True})]
)
def test_a_request_that_only_packed_groups_meet_can_be_built(sizes, dtype, how):
    problem = GroupedGemmDescriptor(layout="RCR", dtype=dtype, sizes=sizes, implementation=how)
    builder = ConvolutionBuilder(problem, "sm_90")
    assert builder.kernel_names() == builder.build().kernel_names() == ["DeviceGroupedGemm_Wgmma"]
