"""A model of the LDS, fed with the addresses that the kernels really use."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from amd.problems import FAMILIES, HALO_TILES, halo_instance, host_for, implemented, sampled
from amd.workloads import ARCHS, choose_for, workloads
from ckbuilder import Instance, parse_problem
from ckbuilder.reference import check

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
def trace(monkeypatch, tmp_path_factory):
    """Checks an instance that is yet to be compiled, and returns its first block's records of trace_shared.hpp."""

    def trace_(instance):
        path, hook = tmp_path_factory.mktemp("trace") / "accesses", Path(__file__).with_name("trace_shared.hpp")
        monkeypatch.setenv("CXXFLAGS", shlex.join(["-O0", "-include", str(hook), f'-DCK_TRACE="{path}"']))
        assert check(instance, instance.problem)
        return np.fromfile(path, np.int32).reshape(-1, 5)

    return trace_


def instructions(records, wave_size):
    """The lanes' addresses, the bytes, and whether it stores, for each distinct access of a wave.

    All threads must make the same accesses, so that the n-th of each belong to one instruction.
    """
    threads = records[np.argsort(records[:, 0], kind="stable")].reshape(records[:, 0].max() + 1, -1, 5)
    waves = threads.reshape(-1, wave_size, *threads.shape[1:])
    accesses = np.unique(waves[..., 2:].transpose(0, 2, 1, 3).reshape(-1, wave_size, 3), axis=0)
    return [(at, size[0], is_store[0]) for at, size, is_store in accesses.transpose(0, 2, 1)]


@pytest.fixture
def assert_no_conflicts(trace):
    def assert_(arch, fields):
        target = host_for(arch)
        instance = Instance(parse_problem(fields), target, None)
        records = trace(instance)
        records = records[records[:, 1] < records[:, 1].max()]  # The result's shuffle follows the last barrier.
        accesses = instructions(records, target.wave_size)
        assert {is_store for *_, is_store in accesses} == (
            {0} if instance.configuration["pipeline"] == "async" else {0, 1}
        )
        for at, size, is_store in accesses:
            cycles = worst_conflict(at, size, is_store, target.shared_banks)
            assert cycles == 1, f"{instance.kernel_names()}: {size} bytes at {at}"

    return assert_


@pytest.mark.full
@pytest.mark.parametrize(("arch", "fields", "settings"), HALO_TILES, ids=str)
def test_the_halo_kernel_reads_its_patch_without_conflicts(trace, arch, fields, settings):
    target = host_for(arch)
    instance = halo_instance(fields, target, settings)
    records = trace(instance)
    reads = instructions(records[records[:, 4] == 0], target.wave_size)
    assert {worst_conflict(*each, target.shared_banks) for each in reads} == {1}
    # The last round of a copy leaves threads out, so only the first is taken.
    stores = records[records[:, 4] == 1]
    first_round = stores[np.unique(stores[:, 0], return_index=True)[1]]
    if arch != "sm_80":  # cp.async is not traced.
        worst = max(worst_conflict(*each) for each in instructions(first_round, target.wave_size))
        assert worst <= (1 if instance.configuration["slice"] == 64 else 2)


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


@pytest.mark.parametrize(
    ("arch", "family", "dtype", "tile", "pipeline"),
    sampled(
        [
            ("gfx942", "forward_xdl", "bf16", [128, 128, 64], "v3"),
            ("gfx90a", "forward_xdl", "bf16", [128, 256, 32], "v3"),
            ("gfx942", "forward_xdl", "bf16", [128, 16, 64], "v1"),
            ("gfx942", "forward_xdl", "fp32", [128, 128, 32], "v3"),
            ("gfx942", "forward_xdl", "int8", [128, 128, 128], "v3"),
            ("gfx90a", "forward_xdl", "fp64", [64, 64, 16], "v1"),
            ("gfx950", "forward_xdl", "bf16", [256, 256, 64], "async"),
            ("gfx950", "forward_xdl", "fp8", [128, 128, 128], "v3"),
            ("gfx950", "backward_weight_xdl", "bf16", [64, 64, 64], "v1"),
            ("gfx1100", "forward_xdl", "fp16", [128, 128, 32], "v3"),
            ("gfx1201", "forward_xdl", "bf16", [128, 128, 64], "v3"),
            ("gfx906", "forward_dl", "fp16", [64, 64, 32], "v4"),
            ("gfx1030", "forward_dl", "fp16", [128, 128, 32], "v4"),
        ],
        13,
    ),
)
def test_no_conflicts_in_the_results_shuffle(trace, arch, family, dtype, tile, pipeline):
    # The results fill the tile, so that all threads make the same accesses.
    sides = {"input_size": [tile[0], 1], "out_channels": tile[1]}
    if "weight" in family:
        sides = {"out_channels": tile[0], "in_channels": tile[1]}
    target = host_for(arch)
    records = trace(Instance(parse_problem(small(family, dtype, tile, pipeline) | sides), target, None))
    accesses = instructions(records[records[:, 1] == records[:, 1].max()], target.wave_size)
    assert {is_store for *_, is_store in accesses} == {0, 1}
    assert {worst_conflict(*each, target.shared_banks) for each in accesses} == {1}


@pytest.mark.full
@pytest.mark.parametrize("tile", [[128, 128, 64], [128, 64, 64], [64, 64, 64], [128, 16, 64]])
@pytest.mark.parametrize("changes", [{}, {"epilogue": None}, {"epilogue": None, "out_dtype": "fp32"}], ids=str)
def test_no_conflicts_in_nvidias_shuffle(trace, tile, changes):
    """Without an epilogue, the results are rounded first."""
    fields = small("forward_xdl", "bf16", tile, None) | {"input_size": [tile[0], 1], "out_channels": tile[1]} | changes
    records = trace(Instance(parse_problem(fields), host_for("sm_80"), None))
    accesses = instructions(records[records[:, 1] == records[:, 1].max()], 32)
    assert {is_store for *_, is_store in accesses} == {0, 1}
    # NVIDIA serves adjacent lanes together in loads too, as the model does in stores.
    assert {worst_conflict(at, size, True) for at, size, _ in accesses} == {1}
