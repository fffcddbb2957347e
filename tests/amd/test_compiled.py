"""What the real compilers make of the kernels. Nothing here runs them."""

import re
from contextlib import nullcontext
from itertools import product

import pytest
from kernels.experts import step

from amd.disassembly import cycles, kind, loads_left
from amd.problems import (
    CAUSAL,
    DIRECT,
    DTYPES,
    FAMILIES,
    HALO,
    NORMS,
    direct_cases,
    distinct_instructions,
    dtype_of,
    fp32_direct_cases,
    has_family,
    implemented,
    in_fp32,
    persistent_instance,
    sampled,
    using,
)
from amd.workloads import ARCHS, DL_ONLY, choose, choose_for, workloads
from ckbuilder import UnsupportedProblem, families, parse_problem
from ckbuilder.binding import bind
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


@pytest.mark.parametrize("arch", ["gfx942", "gfx90a", "gfx1100", "gfx1201", *DL_ONLY, "sm_80", "sm_90", "gfx950"])
@pytest.mark.sample(every=3)
def test_every_family_compiles(compile_for, arch):
    for family, fields in FAMILIES.items():
        if has_family(arch, family, "fp16"):
            assert_fits(choose(fields | {"dtype": "fp16"}, arch), arch, compile_for)


@pytest.mark.parametrize(
    ("arch", "family", "dtype"), sampled(direct_cases((*ARCHS, *DL_ONLY, "gfx908", "gfx950", "sm_80", "sm_90")), 23)
)
def test_every_direct_family_compiles(compile_for, arch, family, dtype):
    # This kernel's reduction takes over half of the LDS, and gfx908 lacks the registers for a block of eight waves.
    has_lone_wave = (arch, family) == ("gfx908", "ConvDirect_Halo/backward_weight")
    with pytest.raises(AssertionError, match=r"spills=0.*waves_per_simd=1") if has_lone_wave else nullcontext():
        assert_fits(choose(DIRECT[family] | {"dtype": dtype}, arch), arch, compile_for)


@pytest.mark.parametrize(("arch", "name"), sampled(list(product(("sm_90", *ARCHS, "gfx950", "sm_80"), CAUSAL)), 25))
def test_the_causal_kernel_compiles(compile_for, arch, name):
    assert_fits(choose(CAUSAL[name] | {"dtype": "bf16"}, arch), arch, compile_for)


@pytest.mark.parametrize(("arch", "name"), sampled(list(product((*ARCHS, "gfx950", "sm_80", "sm_90"), NORMS)), 19))
def test_norms_compile(compile_for, arch, name):
    assert_fits(choose(NORMS[name] | {"dtype": "bf16"}, arch), arch, compile_for)


@pytest.mark.parametrize(
    ("arch", "tf32", "name", "layout"),
    sampled([*fp32_direct_cases(), *(("sm_80", *case[1:]) for case in fp32_direct_cases() if case[0] == "gfx950")], 26),
)
def test_the_direct_kernels_compile_in_fp32(compile_for, arch, tf32, name, layout):
    assert_fits(choose(in_fp32(name, tf32, layout), arch), arch, compile_for)


def test_the_problems_reach_every_family_that_amd_has():
    problems = [*(FAMILIES | DIRECT | NORMS | CAUSAL).values(), step("sum")]
    chosen = {choose(fields | {"dtype": "fp16"}, "gfx942").name for fields in problems}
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
@pytest.mark.sample(every=2)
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


_LATE_LOADS = "in fp32 with both operands transposed, v3 waits for some loads a few MFMAs after it issues them"
SHORTFALLS = {
    ("gfx90a", "istft/4096/backward_data"): _LATE_LOADS,
    ("gfx942", "istft/4096/backward_data"): _LATE_LOADS,
    ("gfx942", "istft/4096/backward_weight"): _LATE_LOADS,
}
"""Default choices that are known to miss the bar below. Each has to leave this table once it meets it."""


def some_names(every, first):
    return list(workloads())[first::every]


@pytest.mark.parametrize(
    ("arch", "every"), [*product(ARCHS, [97]), *(pytest.param(arch, 1, marks=pytest.mark.full) for arch in ARCHS)]
)
def test_default_choices(compile_for, main_loop, subtests, arch, every):
    for name, choice in distinct(arch, some_names(every, ARCHS.index(arch) * 10 % every)):
        with subtests.test(name), pytest.raises(AssertionError) if (arch, name) in SHORTFALLS else nullcontext():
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
    loop = main_loop(choice.kernels[0], "gfx942")
    assert choice.is_compute_bound
    assert_tight(choice, loop, "gfx942")
    shape = "32x32x8" if direction == "backward_weight" else "16x16x16"
    assert {each.split()[0] for each in loop.code if kind(each) == "matrix"} == {f"v_mfma_f32_{shape}_bf16"}


XDL = "GroupedConvFwdMultipleABD_Xdl_CShuffle"
HALO_LAYERS = {
    "wide": LAYER,
    "channels first": LAYER | {"layout": "NCHW", "in_channels": 128, "out_channels": 128},
    "volume": LAYER
    | {"layout": "NDHWC", "batch": 1, "in_channels": 96, "out_channels": 96, "input_size": [4, 240, 416]},
}


@pytest.mark.full
@pytest.mark.parametrize("name", HALO_LAYERS)
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_the_halo_kernels_main_loop(needs, compile_for, main_loop, arch, name):
    halo, tiled = (choose(implemented(HALO_LAYERS[name], family=family), arch) for family in (HALO, XDL))
    assert_fits(halo, arch, compile_for)
    loop, tiled_loop = main_loop(halo.kernels[0], arch), main_loop(tiled.kernels[0], arch)
    assert loop.count("division") == 0
    assert loop.count("waterfall") <= 1  # The last round of the patch's copy leaves some threads out.
    assert not any(each.startswith("v_readfirstlane") for each in loop.code)
    assert min(loop.products_behind_loads) >= 16
    assert loop.has_only_wide_loads == (name != "channels first")
    share, tiled_share = (each.matrix_share(arch, needs("llvm-mca")) for each in (loop, tiled_loop))
    print(f"{halo.name}: {share:.0%}; {tiled.name}: {tiled_share:.0%}")
    # Only gfx950's loads to the LDS do better.
    assert share > (0.75 if (arch, name) == ("gfx950", "wide") else tiled_share)


def assert_loads_to_the_lds(choice, loop, mca):
    assert loop.count("write") == loop.count("division") == loop.count("waterfall") == 0
    assert all(
        re.match(r"buffer_load_dwordx4 .* lds|global_load_lds_dwordx4", x) for x in loop.code if kind(x) == "load"
    )
    assert not any(each.startswith("v_perm") for each in loop.code)
    assert loop.count("barrier") == 1
    assert loop.minds_dma_hazards
    assert 0 not in map(loads_left, loop.code)
    # Smaller tiles have more instructions for each MFMA than one wave can hide, and so have transposed reads.
    tiling, has_transposed_reads = choice.tiling, any(each.startswith("ds_read_b64_tr") for each in loop.code)
    if tiling.wave_tile == (128, 64) or (tiling.wave_tile == (64, 64) and not has_transposed_reads):
        assert loop.matrix_share("gfx950", mca) >= 0.9


@pytest.mark.parametrize("direction", sampled([("backward_weight",), ("forward",), ("backward_data",)], 3))
def test_a_compute_bound_layer_on_gfx950(needs, compile_for, main_loop, direction):
    choice = choose(LAYER | {"direction": direction}, "gfx950")
    assert (choice.settings["pipeline"], choice.tiling.wave_tile) == ("async", (128, 64))
    used, loop = compile_for(choice.kernels[0], "gfx950").resources, main_loop(choice.kernels[0], "gfx950")
    assert (used.spills, used.shared_bytes, used.waves_per_simd) == (0, 160 * 1024, 2)
    assert_loads_to_the_lds(choice, loop, needs("llvm-mca"))
    assert any(each.startswith("ds_read_b64_tr_b16") for each in loop.code) == (direction != "forward")


@pytest.mark.full
def test_default_choices_on_gfx950(needs, compile_for, main_loop, subtests):
    for name, choice in distinct("gfx950", workloads()):
        if choice.tiling is None:
            continue
        with subtests.test(name):
            assert_fits(choice, "gfx950", compile_for)
            if choice.settings["pipeline"] == "async":
                assert_loads_to_the_lds(choice, main_loop(choice.kernels[0], "gfx950"), needs("llvm-mca"))


@pytest.mark.full
@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weight"])
def test_in_ping_pong_a_wave_loads_for_less_time_than_the_other_multiplies(needs, compile_for, main_loop, direction):
    choice = choose(implemented(LAYER, tile=[256, 256, 64], scheduler="interwave") | {"direction": direction}, "gfx950")
    assert_fits(choice, "gfx950", compile_for)
    code = main_loop(choice.kernels[0], "gfx950").code
    *phases, last = (text.strip().splitlines() for text in "\n".join(code).split("s_barrier"))
    loading, multiplying = [last + phases[0], phases[2]], phases[1::2]
    assert [sum(kind(each) == "matrix" for each in phase) for phase in loading + multiplying] == [0, 0, 32, 32]
    assert not any(kind(each) in ("load", "read", "write") for phase in multiplying for each in phase)
    times = [[cycles(phase, "gfx950", needs("llvm-mca")) for phase in both] for both in (loading, multiplying)]
    assert max(times[0]) < min(times[1])


@pytest.mark.parametrize(
    ("arch", "changes", "how", "reason"),
    [
        ("gfx942", {}, {}, "needs gfx950's loads to the LDS"),
        ("sm_80", {}, {}, "needs gfx950's loads to the LDS"),
        ("gfx950", {"dtype": "fp32"}, {}, "operands of 8 or 16 bits"),
        ("gfx950", {"in_channels": 252}, {}, "16 bytes at a time"),
        ("gfx950", {}, {"tile": [128, 128, 32]}, "a tile's K of 64"),
        ("gfx950", {"direction": "backward_weight"}, {"tile": [32, 128, 64]}, "lines of 128 bytes"),
        ("gfx950", {}, {"tile": [16, 16, 64]}, "four waves"),
        ("gfx950", {}, {"tile": [128, 128, 64], "scheduler": "interwave"}, "ping-pong needs"),
    ],
)
def test_the_async_pipeline_refuses_with_a_reason(arch, changes, how, reason):
    with pytest.raises(UnsupportedProblem, match=reason):
        choose(implemented(LAYER | changes, pipeline="async", **how), arch)


@pytest.mark.full
@pytest.mark.parametrize(
    ("arch", "name", "form", "tile", "pipeline"),
    [
        ("gfx942", "mixtral_t8192/up", "persistent", [128, 128, 64], "v3"),
        ("gfx942", "resnet50_b128/22/forward", "stream_k", [128, 128, 64], "v3"),
        ("gfx942", "resnet50_b128/22/backward_weight", "stream_k", [128, 128, 32], "v3"),
        ("gfx950", "mixtral_t8192/up", "persistent", [256, 256, 64], "async"),
        ("gfx950", "resnet50_b128/22/forward", "stream_k", [256, 256, 64], "async"),
        ("gfx1100", "mixtral_t8192/up", "persistent", [128, 128, 32], "v3"),
        ("gfx1201", "resnet50_b128/22/forward", "stream_k", [128, 128, 32], "v3"),
    ],
)
def test_persistent_blocks_do_not_spill(compile_for, arch, name, form, tile, pipeline):
    problem = parse_problem(implemented(workloads()[name], tile=tile, pipeline=pipeline))
    for launch in persistent_instance(problem, parse_target(arch), form)._wanted._plan().launches:
        used = compile_for(launch.kernel, arch).resources
        assert (used.spills, used.scratch_bytes) == (0, 0) and used.waves_per_simd >= 2, used


def test_a_stored_split_count_is_found_though_it_is_no_longer_listed():
    target = parse_target("gfx950")
    work = bind(parse_problem(LAYER | {"direction": "backward_weight"}), target.fp8).work
    ranked = families.rank(work, target)
    best, settings = ranked[0], ranked[0].settings | {"split_k": 27}
    assert not any(each.has_settings(settings) for each in ranked)
    assert families.stored_candidate(work, target, ranked, best.family, settings).settings == settings
    for change in ({"split_k": 0}, {"split_k": "27"}, {"tile_k": 7}):
        assert families.stored_candidate(work, target, ranked, best.family, settings | change) is None


def test_the_disassembly_shows_narrow_loads(main_loop):
    assert not main_loop(choose(LAYER | {"in_channels": 252}, "gfx942").kernels[0], "gfx942").has_only_wide_loads
