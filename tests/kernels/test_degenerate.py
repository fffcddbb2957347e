"""Every family with ragged extents, of which every combination is shrunk to one, between guard bands.

An axis of one element has no stride to constrain, so such arrays pass alignment checks that their larger kin fail.
Random draws seldom make several extents one at once, and seldom end an aligned row inside a 16-byte chunk.
"""

from dataclasses import replace
from itertools import combinations
from random import Random

import pytest

from ckbuilder import Direction
from ckbuilder.families import FAMILIES
from kernels.experts import STEPS, step
from kernels.trial import Trial, check, reaches

PIXELS = {"n": 2, "h": 3, "w": 5}
DENSE = PIXELS | {"c": 70, "k": 107, "g": 2}
# TMA takes groups only with channel counts that are multiples of 8, so Hopper's families get one group.
ONE_GROUP = PIXELS | {"c": 70, "k": 76}
MATRICES = {"m": 37, "n": 76, "k": 70, "g": 3}
FORWARD, DATA, WEIGHT = ([each.value] for each in Direction)
ALL = FORWARD + DATA + WEIGHT

# For each family: its jobs, the extents that may shrink, and those that have to stay.
SHAPES = {
    "DeviceGroupedConvFwdDlMultipleD_NHWC_KYXC_NHWK": (FORWARD, DENSE, {}),
    "GroupedConvFwdMultipleABD_Xdl_CShuffle": (FORWARD, DENSE, {}),
    "GroupedConvFwd_Wgmma": (FORWARD * 2, ONE_GROUP, {}),
    "GroupedConvBwdDataMultipleD_Dl": (DATA, DENSE, {}),
    "GroupedConvBwdDataMultipleD_Xdl_CShuffle": (DATA, DENSE, {}),
    "GroupedConvBwdData_Wgmma": (DATA * 2, ONE_GROUP, {}),
    "GroupedConvBwdWeightTwoStage_Dl": (WEIGHT, DENSE, {}),
    "GroupedConvBwdWeightTwoStage_Xdl_CShuffle": (WEIGHT, DENSE, {}),
    "GroupedConvBwdWeightTwoStage_Wgmma": (WEIGHT, ONE_GROUP, {}),
    "DeviceDepthwiseConv_Direct": (ALL, PIXELS | {"g": 13}, {}),
    "DeviceDepthwiseConv_Banded": (ALL, PIXELS | {"g": 13}, {"taps": 7}),
    "DeviceDepthwiseConv_BandedStrips": (ALL, PIXELS, {"g": 12, "taps": 3, "layout": "NHWC"}),
    "DeviceDepthwiseConv_Blocked": (FORWARD + DATA, PIXELS | {"g": 3}, {}),
    "GroupedConvDirect_SmallGroups": (ALL, PIXELS | {"k": 3}, {"c": 5, "g": 3}),
    "ConvDirect_FewChannels": (ALL, PIXELS | {"c": 3, "k": 21}, {}),
    "ConvDirect_Halo": (ALL, PIXELS, {"c": 35, "k": 37, "taps": 3}),
    "ConvBwdDataPatches_Xdl_CShuffle": (DATA, PIXELS | {"c": 3, "k": 21}, {"taps": 2, "stride": 2}),
    "ConvBwdDataOverlapAdd": (DATA, PIXELS | {"c": 3, "k": 21}, {"taps": 5, "stride": 4}),
    "DeviceGroupedGemm_Dl": (["list", "packed", "ragged"], MATRICES, {}),
    "DeviceGroupedGemm_Xdl": (["list", "packed", "ragged"], MATRICES, {}),
    "DeviceGroupedGemm_Wgmma": (["packed"], MATRICES, {}),
    "DeviceExpertStep": (["sort", "sum", "quantize", "gate_gradient"], {"n": 5, "k": 3, "c": 70}, {}),
    "DeviceColumnToImage": (["column_to_image"], PIXELS | {"c": 13, "g": 2}, {}),
    "DeviceImageToColumn": (["image_to_column"], PIXELS | {"c": 13, "g": 2}, {}),
}


def make_trial(job, extents, random):
    n, h, w, c, k, g = (extents.get(axis, 1) for axis in "nhwckg")
    views = dict.fromkeys(("a", "b", "out"), "padded")
    if job in ("list", "packed", "ragged"):
        layout = "CRR" if job == "ragged" else "RCR"
        problem = {"op": "grouped_gemm", "layout": layout, "dtype": "bf16", "sizes": [[extents["m"], n, k]] * g}
        return Trial(problem, form=job, views=views)
    if job in STEPS:
        return Trial(step(job, tokens=n, top_k=k, width=c), views=views)
    problem = {
        "layout": extents.get("layout") or random.choice(["NHWC", "NHWC", "NCHW"]),
        "dtype": random.choice(["fp16", "bf16"]),
        "batch": n,
        "groups": g,
        "input_size": [h, w],
        "filter_size": extents.get("taps") or random.choice([1, 3]),
        "stride": extents.get("stride", 1),
        "padding": "same",
    }
    if "column" in job:
        return Trial(problem | {"op": job, "channels": g * c}, views=views)
    problem |= {"direction": job, "in_channels": g * c, "out_channels": g * k}
    return Trial(problem, views=random.choice([views, views, {}]))


def trials(family):
    jobs, extents, fixed = SHAPES[family]
    random = Random(family)
    subsets = [subset for count in range(len(extents) + 1) for subset in combinations(extents, count)]
    if family == "DeviceGroupedGemm_Wgmma":  # A result of one element has no 16-byte stride for TMA.
        subsets = [subset for subset in subsets if not {"m", "n"} <= set(subset)]
    return [make_trial(job, extents | dict.fromkeys(ones, 1) | fixed, random) for job in jobs for ones in subsets]


def check_family(family, trial):
    (candidate,) = check(trial, lambda each: each.family == family)
    assert candidate.family == family


def test_every_family_has_shapes():
    """Norms and the causal convolution have several results, and their own such tests."""
    names = {family.name for family in FAMILIES}
    assert set(SHAPES) == {name for name in names if "Normalization" not in name and "Causal" not in name}


PORTABLE = [family for family in SHAPES if not family.endswith("Wgmma")]


@pytest.mark.parametrize("every", [None, pytest.param(13, marks=pytest.mark.full)], ids=["all ones", "a sample"])
@pytest.mark.parametrize("family", PORTABLE)
def test_on_the_host(family, every):
    for trial in trials(family)[::every] if every else trials(family)[-1:]:
        check_family(family, trial)


SHARDS = 4


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("family", SHAPES)
def test_on_the_gpu(gpu, family, shard):
    on_gpu = [replace(trial, target=gpu, library="torch:cuda") for trial in trials(family)]
    if not reaches(on_gpu[0], lambda each: each.family == family):
        pytest.skip(f"{gpu} does not have this family")
    for trial in on_gpu[shard::SHARDS]:
        check_family(family, trial)


@pytest.mark.full
@pytest.mark.parametrize("family", SHAPES)
def test_every_trial_reaches_its_family_on_hopper(family):
    """So the GPU test skips nothing there."""
    assert all(reaches(replace(trial, target="sm_90"), lambda each: each.family == family) for trial in trials(family))


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [70, 76, 107])
@pytest.mark.parametrize("pixels", [1, 3])
@pytest.mark.parametrize("direction", FORWARD + DATA)
def test_a_row_that_ends_inside_16_bytes(gpu, direction, pixels, channels):
    counts = (64, channels) if direction == "forward" else (channels, 64)
    problem = {"layout": "NHWC", "dtype": "bf16", "direction": direction, "batch": 1, "input_size": [1, pixels]}
    problem |= {"filter_size": 1, "in_channels": counts[0], "out_channels": counts[1]}
    assert check(Trial(problem, gpu, "torch:cuda", views={"out": "padded"}))
