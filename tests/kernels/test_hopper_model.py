"""The model of sm_90 notices faults: each test puts one into Hopper's kernel, and expects its check to fail."""

import re

import pytest

from ckbuilder import DeviceError, folders
from ckbuilder.backends import clear_cache
from kernels.test_hopper import MODEL, every_configuration, verdicts_on  # noqa: F401 (the fixture applies here too)
from kernels.trial import Trial, check

# Every statement that waits, releases, commits or fences.
SYNCHRONISATION = re.compile(
    r"(?:[\w.]+\([\w. -]+\)\.(?:wait|arrive|arrive_in_block|arrive_after_cp_async)"
    r"|[ab]\.release|warpgroup_(?:arrive|commit_batch|wait<\d>)"
    r"|tma_store_(?:commit|wait<.*>)|fence_proxy_async|(?:warpgroup_|cluster_|\b)barrier|grid_dependency_wait_and_launch)"
    r"\(.*\);"
)

# For each header, those statements in their order, each with a trait of test_hopper.py that needs it.
STATEMENTS = {
    "sm90/gemm.hpp": {
        "arrival at an empty stage": "ping-pong",
        "arrival at a multicast stage": "shared filters in a cluster",
        "the producer's wait": "ping-pong",
        "the gathering producer's wait": "gathered and gated",
        "the arrival of gathered lines": "gathered K",
        "promotion's fence": "fp8 with fast sums",
        "promotion's commit": "fp8 with fast sums",
        "promotion's wait": "fp8 with fast sums",
        "the fence after loading fragments": "TF32 through registers",
        "the commit of MMAs from registers": "TF32 through registers",
        "the wait for MMAs from registers": "TF32 through registers",
        "the wait for A": "ping-pong",
        "the wait for B": "ping-pong",
        "promotion's release of A": "fp8 with fast sums",
        "promotion's release of B": "fp8 with fast sums",
        "the main loop's fence": "ping-pong",
        "the main loop's commit": "ping-pong",
        "the main loop's wait": "ping-pong",
        "the main loop's release of A": "ping-pong",
        "the main loop's release of B": "ping-pong",
        "the wait for the last MMAs": "ping-pong",
        "the last release of A": "ping-pong",
        "the last release of B": "ping-pong",
        "ping-pong's wait": "ping-pong",
        "ping-pong's arrival": "ping-pong",
        "the cluster's first barrier": "shared filters in a cluster",
        "the block's first barrier": "ping-pong",
        "the wait for the previous kernel": "ping-pong",
        "the cluster's last barrier": "shared filters in a cluster",
    },
    "sm90/epilogue.hpp": {
        "the wait before a residual's load": "a residual",
        "the proxy fence": "ping-pong",
        "the wait for a buffer": "shared filters in a cluster",
        "the barrier after staging": "ping-pong",
        "the stores' commit": "ping-pong",
        "the barrier after shuffling": "two large arrays",
        "the wait for the residual": "a residual",
        "the barrier after taking moments": "moments beside a residual",
        "the wait for the last stores": "ping-pong",
    },
    "gather/transpose.hpp": {
        "the barrier of a transpose": "a thinned result",
        "a transpose's wait for the previous kernel": "a thinned result",
    },
}
SAMPLE = ("the wait for A", "the main loop's wait", "the last release of B", "the wait for a buffer")


@pytest.mark.parametrize("header", STATEMENTS)
def test_the_list_of_statements_is_whole(header):
    found = SYNCHRONISATION.findall((folders.KERNEL_SOURCES / header).read_text())
    assert len(found) == len(STATEMENTS[header]), found


@pytest.mark.parametrize(
    ("header", "name"),
    [
        pytest.param(header, name, id=name, marks=() if name in SAMPLE else pytest.mark.full)
        for header, names in STATEMENTS.items()
        for name in names
    ],
)
def test_a_missing_wait_or_release_fails(monkeypatch, edit_header, header, name):
    edit_header(header, SYNCHRONISATION, ";", list(STATEMENTS[header]).index(name))
    try:
        passes = all(verdicts_on(STATEMENTS[header][name], MODEL, monkeypatch))
    except DeviceError:
        passes = False
    assert not passes


def test_a_tma_store_writes_past_a_row_that_ends_inside_16_bytes(monkeypatch, empty_cache):
    problem = {"layout": "NHWC", "dtype": "bf16", "batch": 1, "input_size": 1, "filter_size": 1}
    problem |= {"in_channels": 64, "out_channels": 76, "implementation": {"family": "GroupedConvFwd_Wgmma"}}
    trial = Trial(problem, MODEL.name, views={"out": "padded"})
    assert check(trial)
    clear_cache()  # It has the mended plan.
    monkeypatch.setattr("ckbuilder.families.common.tma.has_whole_chunks", lambda _: True)
    with pytest.raises(AssertionError, match="4 elements outside out were written, from offset 76"):
        check(trial)
