"""What the real compilers make of the kernels. Nothing here runs them."""

from itertools import product

import pytest

from amd.disassembly import kind, loads_left
from amd.problems import (
    DIRECT,
    DTYPES,
    FAMILIES,
    direct_cases,
    distinct_instructions,
    dtype_of,
    has_family,
    implemented,
    sampled,
    using,
)
from amd.workloads import ARCHS, DL_ONLY, choose, choose_for, workloads
from ckbuilder import UnsupportedProblem, families
from ckbuilder.targets import parse_target

LAYER = {
    "layout": "NHWC",
    "dtype": "bf16",
    "batch": 128,
    "in_channels": 256,
    "out_channels": 256,
    "input_size": 28,
    "filter_size": 3,
}
LAYER |= {"padding": 1}


def assert_fits(choice, arch, compile_for):
    for kernel in choice.kernels:
        used = compile_for(kernel, arch).resources
        assert (used.spills, used.scratch_bytes) == (0, 0), f"{choice.name}: {used}"
        assert arch.startswith("sm_") or used.waves_per_simd >= 2, f"{choice.name}: {used}"


@pytest.mark.parametrize("arch", [*ARCHS, *DL_ONLY, "gfx950", "sm_80", "sm_90"])
def test_every_family_compiles(compile_for, arch):
    for family, fields in FAMILIES.items():
        if has_family(arch, family, "fp16"):
            assert_fits(choose(fields | {"dtype": "fp16"}, arch), arch, compile_for)


@pytest.mark.parametrize(
    ("arch", "family", "dtype"), sampled(direct_cases((*ARCHS, *DL_ONLY, "gfx908", "gfx950", "sm_80", "sm_90")), 23)
)
def test_every_direct_family_compiles(compile_for, arch, family, dtype):
    assert_fits(choose(DIRECT[family] | {"dtype": dtype}, arch), arch, compile_for)


def test_the_problems_reach_every_family_that_amd_has():
    chosen = {choose(fields | {"dtype": "fp16"}, "gfx942").name for fields in (FAMILIES | DIRECT).values()}
    portable = {family.name for family in families.FAMILIES if not family.name.endswith("_Wgmma")}
    assert {name.partition("<")[0] for name in chosen} == portable


@pytest.mark.parametrize(("arch", "instruction"), distinct_instructions(), ids=lambda x: getattr(x, "name", x))
def test_every_matrix_instruction_is_issued(main_loop, arch, instruction):
    choice = choose(using(instruction), arch)
    assert choice.tiling.instruction == instruction
    (mnemonic,) = {each.split()[0] for each in main_loop(choice.kernels[0], arch).code if kind(each) == "matrix"}
    # The builtin and the assembly place their underscores differently, and only the builtin has these words.
    spelled = instruction.name.removesuffix("_gfx12").removesuffix("_w32").replace("_scale", "").replace("_", "")
    assert spelled.removesuffix("1k") == mnemonic.replace("_", "").removeprefix("v").removesuffix("1k")


@pytest.mark.parametrize(("arch", "dtype"), sampled(list(product((*DL_ONLY, "gfx908", *ARCHS, "gfx950"), DTYPES)), 4))
def test_dl_uses_packed_dot_products(main_loop, compile_for, arch, dtype):
    choice = choose(LAYER | {"gemm": "dl", "dtype": dtype}, arch)
    assert_fits(choice, arch, compile_for)
    has_dot = any(dtype_of(element) == dtype for element, _ in parse_target(arch).dots)
    assert any("_dot" in each for each in main_loop(choice.kernels[0], arch).code) == has_dot


def test_an_array_past_two_gigabytes_is_read_without_branches(main_loop):
    loop = main_loop(choose(LAYER | {"batch": 6000}, "gfx942").kernels[0], "gfx942")
    assert any(each.startswith("global_load_dwordx4") for each in loop.code)
    assert loop.count("branch") == 1


def scheduled(arch, pipeline, scheduler):
    return choose(implemented(LAYER, tile=[128, 128, 32], pipeline=pipeline, scheduler=scheduler), arch)


@pytest.mark.parametrize("arch", sampled([(arch,) for arch in ("gfx942", "gfx90a", "gfx1100", "gfx1201", "gfx908")], 3))
def test_pipelines_differ_and_keep_their_order(main_loop, arch):
    loops = set()
    for pipeline, scheduler in product(("v1", "v2", "v3", "v4", "v5"), ("intrawave", "interwave")):
        if pipeline > "v2" and scheduler == "interwave":
            with pytest.raises(UnsupportedProblem, match="interwave scheduling goes with pipelines v1 and v2"):
                scheduled(arch, pipeline, scheduler)
            continue
        choice = scheduled(arch, pipeline, scheduler)
        loop, prefetch = main_loop(choice.kernels[0], arch), choice.tiling.pipeline.prefetch
        loops.add(tuple(loop.only("matrix", "load", "read", "write", "barrier", "priority")))
        assert (loop.count("priority") > 0) == (scheduler == "interwave")
        assert loop.count("barrier") == prefetch * (1 if pipeline == "v4" else 2)
        # No wait asks for a load before most of the products of the steps that it is meant to fly for.
        assert min(loop.products_behind_loads) >= loop.count("matrix") * (1 - 0.25 / prefetch)
        if pipeline > "v2":
            order = "".join("M" if each == "matrix" else "." for each in loop.only("matrix", "load", "read", "write"))
            assert "M" * 5 not in order and "." * 6 not in order, order
    assert len(loops) == 7


@pytest.mark.parametrize("arch", ["gfx906", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201"])
def test_barriers_wait_for_lds_and_not_for_global_loads(main_loop, arch):
    code = main_loop(choose(implemented(LAYER | {"gemm": "dl"}, pipeline="v2"), arch).kernels[0], arch).code
    for i in (i for i, each in enumerate(code) if kind(each) == "barrier"):
        assert code[i - 1] in ("s_waitcnt lgkmcnt(0)", "s_wait_dscnt 0x0")
        assert code[i] == "s_barrier" or code[i + 1].startswith("s_barrier_wait")
    assert 0 not in map(loads_left, code)


def test_pipelines_follow_arithmetic_intensity():
    for arch in ARCHS:
        dense, thin = (choose_for(name, arch).settings for name in ("sd_vae/3/forward", "qwen3_30b_t64/up"))
        assert dense["pipeline"] in ("v3", "v4", "v5") and dense["tile_m"] * dense["tile_n"] >= 128 * 128
        assert (thin["pipeline"], thin["scheduler"]) in (("v1", "intrawave"), ("v2", "interwave"))
        assert thin["tile_m"] <= 32


def distinct(arch, names, **changes):
    """The default choices, less those that repeat an earlier one's configuration and loaders."""
    choices = {}
    for name in names:
        choice = choose_for(name, arch, **changes)
        choices.setdefault((choice.name.rpartition(",")[0], choice.tiling and choice.tiling.loaders), (name, choice))
    return choices.values()


def assert_tight(choice, loop, arch):
    assert loop.has_only_wide_loads
    assert loop.count("division") == loop.count("waterfall") == 0
    assert arch != "gfx942" or loop.count("vector") <= 3 * loop.count("matrix")
    assert min(loop.products_behind_loads) >= loop.count("matrix") / choice.tiling.pipeline.prefetch / 4


def some_names(every, first):
    return list(workloads())[first::every]


@pytest.mark.parametrize(
    ("arch", "every"), [*product(ARCHS, [47]), *(pytest.param(arch, 1, marks=pytest.mark.full) for arch in ARCHS)]
)
def test_default_choices(compile_for, main_loop, subtests, arch, every):
    for name, choice in distinct(arch, some_names(every, ARCHS.index(arch) * 10 % every)):
        with subtests.test(name):
            assert_fits(choice, arch, compile_for)
            if choice.is_compute_bound:
                assert_tight(choice, main_loop(choice.kernels[0], arch), arch)


@pytest.mark.parametrize(
    ("arch", "every"),
    [*product(DL_ONLY, [101]), *(pytest.param(arch, 17, marks=pytest.mark.full) for arch in ARCHS + DL_ONLY)],
)
def test_default_choices_without_matrix_cores(compile_for, subtests, arch, every):
    for name, choice in distinct(arch, some_names(every, (ARCHS + DL_ONLY).index(arch)), gemm="dl"):
        with subtests.test(name):
            assert_fits(choice, arch, compile_for)


@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weight"])
def test_a_compute_bound_layer_on_gfx942(main_loop, direction):
    choice = choose(LAYER | {"direction": direction}, "gfx942")
    assert choice.is_compute_bound
    assert_tight(choice, main_loop(choice.kernels[0], "gfx942"), "gfx942")


def test_the_disassembly_shows_narrow_loads(main_loop):
    assert not main_loop(choose(LAYER | {"in_channels": 252}, "gfx942").kernels[0], "gfx942").has_only_wide_loads
