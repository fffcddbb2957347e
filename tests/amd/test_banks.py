"""A model of the LDS, fed with the addresses that the kernels' main loops really use."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from amd.problems import FAMILIES, implemented, sampled
from amd.workloads import ARCHS, choose_for, workloads
from ckbuilder import ConvolutionBuilder, parse_problem
from ckbuilder.reference import check
from ckbuilder.targets import parse_target

BANKS = 32
# A cycle serves 128 bytes. For 16-byte reads CDNA's lanes are not adjacent: 0-3 go with 20-23, and so on. RDNA's
# grouping is not published, so reads must be free of conflicts both ways.
SPLIT_QUADS = [0, 5, 1, 4, 2, 7, 3, 6]
# gfx950 serves reads of 8 and 16 bytes from 64 banks, and the latter to these quads of lanes together.
WIDE_QUADS = [0, 3, 5, 6, 1, 2, 4, 7]


def worst_conflict(at, size, is_store, read_banks=BANKS):
    """The most cycles that any group of lanes takes for one instruction. Lanes that name one word share it."""
    orders, banks = [at], read_banks if size >= 8 and not is_store else BANKS
    if size == 16 and not is_store:
        quads = at.reshape(-1, 8, 4)
        orders = [at, quads[:, SPLIT_QUADS]] if banks == BANKS else [quads[:, WIDE_QUADS]]
    words = max(size // 4, 1)
    groups = np.concatenate([order.reshape(-1, banks // words) for order in orders])
    return max(np.bincount(np.unique(group[:, None] // 4 + np.arange(words)) % banks).max() for group in groups)


def test_the_model_sees_conflicts():
    lanes = np.arange(64)
    assert worst_conflict(16 * lanes, 16, False) == worst_conflict(0 * lanes, 16, False) == 1
    assert worst_conflict(128 * lanes, 16, False) == 8
    assert worst_conflict(8 * lanes, 4, True) == 2
    rotated = 16 * (lanes // 8 * 8 + (lanes + lanes // 16 * 4) % 8)
    assert (worst_conflict(rotated, 16, True), worst_conflict(rotated, 16, False)) == (1, 2)
    halves = 16 * (lanes // 8 * 16 + lanes % 8)
    assert [worst_conflict(halves, 16, False, banks) for banks in (32, 64)] == [1, 2]
    assert [worst_conflict(at, 8, False, 64) for at in (8 * lanes, 16 * lanes)] == [1, 2]


@pytest.fixture
def assert_no_conflicts(monkeypatch, tmp_path_factory):
    def assert_(arch, fields):
        trace, hook = tmp_path_factory.mktemp("trace") / "accesses", Path(__file__).with_name("trace_shared.hpp")
        monkeypatch.setenv("CXXFLAGS", shlex.join(["-O0", "-include", str(hook), f'-DCK_TRACE="{trace}"']))
        problem = parse_problem(fields)
        instance = ConvolutionBuilder(problem, f"host:{arch}").build()
        assert check(instance, problem)
        records = np.fromfile(trace, np.int32).reshape(-1, 5)
        records = records[records[:, 1] < records[:, 1].max()]  # The result's shuffle follows the last barrier.
        # In the main loop all threads make the same accesses, so the n-th of each belong to one instruction.
        threads = records[np.argsort(records[:, 0], kind="stable")].reshape(instance.configuration["threads"], -1, 5)
        waves = threads.reshape(-1, parse_target(arch).wave_size, *threads.shape[1:])
        accesses = np.unique(waves[..., 2:].transpose(0, 2, 1, 3).reshape(-1, waves.shape[1], 3), axis=0)
        assert set(accesses[:, 0, 2]) == ({0} if instance.configuration["pipeline"] == "async" else {0, 1})
        for at, size, is_store in accesses.transpose(0, 2, 1):
            cycles = worst_conflict(at, size[0], is_store[0], parse_target(arch).shared_banks)
            assert cycles == 1, f"{instance.kernel_names()}: {size[0]} bytes at {at}"

    return assert_


def small(family, dtype, tile, pipeline):
    """Addresses in the LDS depend on the tile and on the operands' vectors, and not on the problem's size."""
    sizes = {"batch": 1, "input_size": 4, "in_channels": 16, "out_channels": 16, "filter_size": 1, "padding": 0}
    return implemented(
        FAMILIES[family] | sizes | {"dtype": dtype, "stride": 1}, tile=tile, pipeline=pipeline, split_k=1
    )


@pytest.mark.parametrize(
    ("arch", "family", "dtype", "tile", "pipeline"),
    sampled(
        [
            ("gfx942", "forward_xdl", "bf16", [128, 128, 64], "v3"),
            ("gfx942", "backward_weight_xdl", "fp32", [128, 128, 16], "v3"),
            ("gfx942", "backward_weight_xdl", "bf16", [128, 128, 32], "v3"),
            ("gfx942", "backward_data_xdl", "int8", [128, 128, 128], "v3"),
            ("gfx1100", "backward_data_xdl", "fp16", [128, 128, 32], "v3"),
            ("gfx906", "forward_dl", "fp32", [64, 64, 16], "v4"),
            ("gfx1201", "backward_weight_xdl", "bf16", [32, 128, 64], "v1"),
            ("gfx1030", "backward_weight_dl", "fp16", [128, 128, 32], "v4"),
        ],
        2,
    ),
)
def test_no_conflicts(assert_no_conflicts, arch, family, dtype, tile, pipeline):
    assert_no_conflicts(arch, small(family, dtype, tile, pipeline))


@pytest.mark.parametrize(
    ("family", "dtype", "tile", "pipeline"),
    sampled(
        [
            ("backward_data_xdl", "bf16", [128, 128, 64], "async"),
            ("backward_data_xdl", "fp8", [256, 256, 128], "async"),
            ("backward_weight_xdl", "int8", [128, 128, 128], "async"),
            ("backward_data_xdl", "bf16", [128, 128, 32], "v3"),
            ("backward_data_xdl", "bf16", [128, 128, 64], "v3"),
            ("backward_data_xdl", "bf16", [64, 64, 32], "v1"),
            ("forward_xdl", "bf16", [64, 64, 16], "v1"),
            ("forward_xdl", "bf16", [64, 64, 128], "v1"),
            ("backward_weight_xdl", "bf16", [256, 256, 32], "v3"),
            ("backward_weight_xdl", "bf16", [32, 128, 64], "v1"),
            ("backward_weight_xdl", "fp32", [128, 128, 16], "v3"),
            ("backward_weight_xdl", "fp32", [128, 128, 32], "v3"),
            ("backward_data_xdl", "int8", [128, 128, 128], "v3"),
            ("backward_data_xdl", "fp8", [128, 128, 128], "v3"),
            ("forward_xdl", "fp8", [32, 32, 128], "v1"),
            ("backward_weight_dl", "fp16", [128, 128, 32], "v4"),
        ],
        16,
    ),
)
def test_no_conflicts_among_64_banks(assert_no_conflicts, family, dtype, tile, pipeline):
    assert_no_conflicts("gfx950", small(family, dtype, tile, pipeline))


@pytest.mark.full
@pytest.mark.parametrize("arch", [*ARCHS, "gfx950"])
def test_no_conflicts_on_compute_bound_workloads(assert_no_conflicts, subtests, arch):
    patterns = {}
    for name, fields in workloads().items():
        choice = choose_for(name, arch)
        if choice.is_compute_bound:
            # A grouped GEMM in RCR stores and reads as a forward convolution does.
            family, tile = f"{fields.get('direction', 'forward')}_xdl", [choice.settings[f"tile_{x}"] for x in "mnk"]
            problem = small(family, fields["dtype"], tile, choice.settings["pipeline"])
            patterns.setdefault((family, *tile, choice.tiling.element_bytes, choice.tiling.atom_shape), (name, problem))
    for name, problem in patterns.values():
        with subtests.test(name):
            assert_no_conflicts(arch, problem)
