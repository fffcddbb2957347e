"""The compilers' real machine code, executed by `amd.emulator` through an instance's own launches, against float64.

`make test-emulator TINYGRAD=path` runs this file, which pytest does not collect by itself.
"""

import os
import re
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from kernels import experts

from amd.emulator.alu import TESTED_COMMIT, Alu
from amd.emulator.device import EmulatedGpu
from amd.emulator.isa import ENCODINGS, KernelFault
from amd.problems import (
    ASYNC,
    ASYNC_FAULTS,
    CAUSAL,
    DIRECT,
    DTYPES,
    FAMILIES,
    FURTHER_DTYPES,
    HALO_TILES,
    NORMS,
    PERSISTENT,
    REAL_TILES,
    SCHEDULES,
    TRANSPOSED_READS,
    asynchronous,
    direct_cases,
    distinct_instructions,
    fp32_direct_cases,
    halo_instance,
    has_family,
    implemented,
    in_fp32,
    persistent_instance,
    using,
    with_many_tiles,
    with_real_tile,
)
from ckbuilder import families, parse_problem
from ckbuilder.backends import numpy_arrays
from ckbuilder.instance import Instance
from ckbuilder.reference import make_case
from ckbuilder.reference.arrays import NumpyArrays
from ckbuilder.tuning.declared import usual_form, with_open_sizes

ARCHS = tuple(ENCODINGS)


@pytest.fixture(scope="session")
def alu(needs, pytestconfig):
    if not (checkout := os.environ.get("TINYGRAD")):
        pytest.skip(f"needs tinygrad's emulator: set TINYGRAD to a checkout at commit {TESTED_COMMIT}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", str(needs("clang")))
        patch.setenv("CACHELEVEL", "0")  # Otherwise tinygrad keeps a cache of its own in the home folder.
        yield Alu(Path(checkout).expanduser().resolve(), pytestconfig.cache.mkdir("amd-routines"))


@pytest.fixture
def emulate(alu, compile_for, monkeypatch):
    """Makes a GPU of this architecture, on which NumPy's arrays then count as lying."""

    def emulate_(arch):
        gpu = EmulatedGpu(alu, arch, compile_for)
        monkeypatch.setattr(numpy_arrays, "CPU", gpu)

        def allocate(shape, element):  # The tests pass only a call's first result.
            gpu.arrays.append(np.full(shape, -2 if element.is_integer else np.nan, element.numpy))
            return gpu.arrays[-1]

        monkeypatch.setattr(numpy_arrays.NumPy, "_allocator", lambda _, *what: partial(allocate, *what[:2]))
        return gpu

    return emulate_


def instance_on(gpu, problem):
    """This skips the builder, which would compile ahead with hiprtc even for gfx950."""
    return Instance(problem, gpu.target, None)


def check(gpu, instance, problem, form="list"):
    return check_case(gpu, instance, make_case(problem, gpu.target.name, arrays=NumpyArrays(), form=form))


def check_case(gpu, instance, case):
    out = case.blank()
    workspace = np.full(instance.workspace_size(*case.operands, out=out, **case.arguments), 0xFF, np.uint8)
    given = [*case.operands, *case.arguments.values(), out, workspace]
    listed = [each for argument in given for each in (argument if isinstance(argument, list) else [argument])]
    gpu.arrays = [each for each in listed if isinstance(each, np.ndarray)]
    return case.compare(case.run(instance, out=out, workspace=workspace))


def verdict(gpu, fields):
    problem = parse_problem(fields)
    return check(gpu, instance_on(gpu, problem), problem)


def passes(gpu, fields, sizes="declared", form="list"):
    problem = parse_problem(fields)
    instance = instance_on(gpu, with_open_sizes(problem) if sizes == "open" else problem)
    found = check(gpu, instance, problem, form)
    assert found, f"{instance.kernel_names()}: {found.complaint}"
    return instance


GENERATIONS = ("gfx942", "gfx1100", "gfx1201")
# A dot product does a small part of an MFMA's work and takes as long to emulate, so the DL families get fewer pixels.
PROBLEMS = {
    name: fields | {"input_size": [5, 7]} if fields.get("gemm") == "dl" and "input_size" in fields else fields
    for name, fields in (FAMILIES | DIRECT).items()
}
TYPED = [
    *direct_cases(ARCHS),
    *(
        (arch, name, dtype)
        for arch, name, dtype in product(ARCHS, FAMILIES, DTYPES)
        if has_family(arch, name, dtype) and (name.endswith("xdl") or arch in GENERATIONS or dtype in ("fp16", "bf16"))
    ),
]
# Neighbouring types and architectures take turns, so a family meets both kinds of sizes on each and in each.
EVERY_FAMILY = [
    (arch, name, dtype, ("declared", "open")[(ARCHS.index(arch) + DTYPES.index(dtype)) % 2])
    for arch, name, dtype in TYPED
]
SMALL = implemented(FAMILIES["forward_xdl"], tile=[64, 64, 32]) | {"dtype": "fp16", "batch": 1, "out_channels": 64}


@pytest.mark.parametrize("arch", GENERATIONS)
def test_a_barrier_that_does_not_wait_for_the_lds_fails(emulate, edit_header, arch):
    passes(emulate(arch), SMALL)
    edit_header("arch/amd.hpp", r"s_wait_dscnt 0" if arch == "gfx1201" else r"s_waitcnt lgkmcnt\(0\)", "s_nop 0")
    with pytest.raises(KernelFault, match="a barrier with LDS accesses in flight"):
        verdict(emulate(arch), SMALL)


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("arch", GENERATIONS)
def test_a_load_fails_unless_it_is_waited_for(emulate, edit_header, arch, waits):
    """The compiler does not count a load in inline assembly, so it adds no wait of its own."""
    load = "global_load_dwordx4" if arch == "gfx942" else "global_load_b128"
    wait = "s_wait_loadcnt 0" if arch == "gfx1201" else "s_waitcnt vmcnt(0)"
    in_assembly = f"""
      Access<16> v;
      const void* from = valid ? static_cast<const void*>(data + offset) : &ck_zeros;
      asm volatile("{load} %0, %1, off\\n {wait if waits else ""}" : "=&v"(v) : "v"(from) : "memory");
      return to_words<16>(v);
    """
    edit_header("arch/amd.hpp", r"return to_words<bytes>\(buffer_load.*", in_assembly)
    assert bool(verdict(emulate(arch), SMALL).wrong) != waits


@pytest.mark.parametrize("arch", GENERATIONS)
def test_swapped_operands_of_a_matrix_instruction_fail(emulate, edit_header, arch):
    passes(emulate(arch), SMALL)
    edit_header("common/mma.hpp", r"CK_MMA_ARGUMENTS\(x, y, d\)", "CK_MMA_ARGUMENTS(y, x, d)")
    assert verdict(emulate(arch), SMALL).wrong


@pytest.mark.parametrize("arch", GENERATIONS)
def test_a_buffer_without_its_range_check_fails(emulate, edit_header, arch):
    passes(emulate(arch), SMALL)
    edit_header("arch/amd.hpp", r"data, end - 1,", "data, ~0u,")
    with pytest.raises(KernelFault, match="outside the arrays"):
        verdict(emulate(arch), SMALL)


@pytest.mark.parametrize(
    ("arch", "instruction"), distinct_instructions(DTYPES + FURTHER_DTYPES), ids=lambda x: getattr(x, "name", x)
)
def test_every_matrix_instruction(emulate, arch, instruction):
    gpu = emulate(arch)
    assert passes(gpu, using(instruction) | {"batch": 1}).configuration["instruction"] == instruction.name
    shape = f"{instruction.size}X{instruction.size}X{instruction.k}_"
    assert any(re.match(rf"V_(MFMA|WMMA)_..._{shape}", mnemonic) for mnemonic in gpu.executed)


# The three types move along the families from one architecture to the next.
@pytest.mark.parametrize(
    ("arch", "name", "dtype"),
    [
        (arch, name, dtype)
        for (i, arch), (j, name) in product(enumerate(("gfx942", "gfx1100", "gfx1201", "gfx950")), enumerate(FAMILIES))
        if has_family(arch, name, dtype := FURTHER_DTYPES[(i + j) % 3]) and (arch != "gfx950" or name.endswith("xdl"))
    ],
)
def test_further_types(emulate, arch, name, dtype):
    passes(emulate(arch), PROBLEMS[name] | {"dtype": dtype})


@pytest.mark.parametrize("arch", ["gfx906", *GENERATIONS])
def test_the_dot_product_of_uint8(emulate, arch):
    gpu = emulate(arch)
    passes(gpu, PROBLEMS["forward_dl"] | {"dtype": "uint8", "batch": 1})
    assert gpu.executed["V_DOT4_U32_U8"]


@pytest.mark.parametrize(("name", "side"), [("forward_xdl", 16), ("backward_weight_xdl", 32)])
def test_tf32_as_three_bf16_products(emulate, name, side):
    gpu = emulate("gfx950")
    passes(gpu, implemented(FAMILIES[name], tf32=True, tile=[2 * side, 2 * side, 32]) | {"dtype": "fp32"})
    assert gpu.executed[f"V_MFMA_F32_{side}X{side}X{512 // side}_BF16"]


@pytest.mark.parametrize(("arch", "tf32", "name", "layout"), fp32_direct_cases())
def test_the_direct_kernels_in_fp32(emulate, arch, tf32, name, layout):
    gpu = emulate(arch)
    passes(gpu, in_fp32(name, tf32, layout), "open" if layout == "NCHW" else "declared")
    suffix = "4_?F32" if not tf32 else "8_XF32" if arch == "gfx942" else "32_BF16"
    assert any(re.fullmatch(f"V_MFMA_F32_16X16X{suffix}", mnemonic) for mnemonic in gpu.executed)


def test_gfx950_rounds_to_bf16_in_hardware(emulate):
    ties = np.arange(0, 2**16, 61, dtype=np.uint32) << 16 | 0x8000
    special = np.float32([0, np.inf, -np.inf, np.nan, np.finfo(np.float32).max]).view(np.uint32)
    values = np.concatenate([ties - 1, ties, ties + 1, special]).view(np.float32).reshape(1, -1, 1)
    fields = {"layout": "NWC", "gemm": "dl", "dtype": "fp32", "out_dtype": "bf16", "filter_size": 1, "batch": 1}
    problem = parse_problem(fields | {"in_channels": 1, "out_channels": 1, "input_size": values.size})
    gpu, out = emulate("gfx950"), np.zeros(values.shape, ml_dtypes.bfloat16)
    gpu.arrays = [values, np.ones((1, 1, 1), np.float32), out]
    instance_on(gpu, problem).run(*gpu.arrays[:2], out=out)
    assert gpu.executed["V_CVT_PK_BF16_F32"]
    with np.errstate(invalid="ignore", over="ignore"):
        np.testing.assert_array_equal(out.astype(np.float32), values.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize(("dtype", "tile"), TRANSPOSED_READS)
def test_transposed_reads(emulate, dtype, tile):
    gpu = emulate("gfx950")
    passes(gpu, implemented(FAMILIES["backward_weight_xdl"], tile=tile, pipeline="v3") | {"dtype": dtype})
    assert gpu.executed[f"DS_READ_B64_TR_B{16 if '16' in dtype else 8}"]


@pytest.mark.parametrize("case", ASYNC, ids=lambda case: "-".join(map(str, case)))
def test_the_async_pipeline(emulate, case):
    passes(emulate("gfx950"), asynchronous(*case), ("declared", "open")[ASYNC.index(case) % 2])


def test_the_async_pipeline_with_the_loads_for_two_gigabytes(emulate, edit_header):
    edit_header("tiled/dma_loop.hpp", r"View::under_2gb", "false")
    gpu = emulate("gfx950")
    passes(gpu, asynchronous(*ASYNC[0]))
    assert gpu.executed["GLOBAL_LOAD_LDS_DWORDX4"]


@pytest.mark.parametrize(("fault", "scheduler"), ASYNC_FAULTS)
def test_a_fault_in_the_async_pipeline_fails(emulate, edit_header, fault, scheduler):
    edit_header("tiled/dma_loop.hpp", *ASYNC_FAULTS[fault, scheduler])
    # Waves run in ascending order here, so a late load shows only in a column that a later wave loads.
    fields = asynchronous("forward_xdl", "bf16", [256, 256, 64], scheduler) | {"out_channels": 256}
    assert verdict(emulate("gfx950"), fields).wrong


@pytest.mark.parametrize(("pipeline", "scheduler"), SCHEDULES)
@pytest.mark.parametrize("arch", GENERATIONS)
def test_every_pipeline(emulate, arch, pipeline, scheduler):
    passes(emulate(arch), implemented(SMALL, pipeline=pipeline, scheduler=scheduler))


@pytest.mark.parametrize(("arch", "name", "tile", "pipeline"), [x for x in REAL_TILES if x[0] in ARCHS])
def test_the_tiles_of_real_layers(emulate, arch, name, tile, pipeline):
    passes(emulate(arch), with_real_tile(name, tile, pipeline))


@pytest.mark.parametrize(("arch", "fields", "settings"), [x for x in HALO_TILES if x[0] in ARCHS], ids=str)
def test_the_halo_tiles_of_real_layers(emulate, arch, fields, settings):
    gpu = emulate(arch)
    instance = halo_instance(fields, gpu.target, settings)
    found = check(gpu, instance, instance.problem)
    assert found, found.complaint


@pytest.mark.parametrize("form", ["packed", "ragged"])
@pytest.mark.parametrize("arch", GENERATIONS)
def test_groups_whose_offsets_are_on_the_device(emulate, arch, form):
    sizes = [[count, 48, 32] if form == "packed" else [48, 32, count] for count in (3, 0, 70)]
    layout = "RCR" if form == "packed" else "CRR"
    passes(emulate(arch), {"op": "grouped_gemm", "layout": layout, "dtype": "bf16", "sizes": sizes}, form=form)


@pytest.mark.parametrize(("arch", "name", "form", "tile", "pipeline"), PERSISTENT, ids=str)
def test_persistent_blocks_and_stream_k(emulate, monkeypatch, arch, name, form, tile, pipeline):
    gpu, problem = emulate(arch), with_many_tiles(name, tile, pipeline)
    monkeypatch.setattr(EmulatedGpu, "target", replace(gpu.target, multiprocessors=2))
    found = check(gpu, persistent_instance(problem, gpu.target, form), problem, usual_form(problem))
    assert found, found.complaint


@pytest.mark.parametrize("form", ["packed", "ragged"])
def test_the_async_pipeline_with_offsets_on_the_device(emulate, form):
    sizes = [[count, 80, 200] if form == "packed" else [48, 80, count] for count in (3, 0, 270)]
    fields = {"op": "grouped_gemm", "layout": "RRR" if form == "packed" else "CRR", "dtype": "bf16", "sizes": sizes}
    passes(emulate("gfx950"), implemented(fields, tile=[64, 64, 64], pipeline="async"), form=form)


@pytest.mark.parametrize("name", ["forward_xdl", "backward_data_xdl", "backward_weight_xdl"])
@pytest.mark.parametrize("arch", GENERATIONS)
def test_an_instance_with_open_sizes_takes_others_channels_first(emulate, arch, name):
    gpu, fields = emulate(arch), FAMILIES[name] | {"dtype": "bf16", "layout": "NCHW", "out_channels": 16}
    instance, other = passes(gpu, fields, "open"), parse_problem(fields | {"input_size": [9, 10]})
    found = check(gpu, instance, other)
    assert found, found.complaint


@pytest.mark.parametrize(
    "more",
    [
        {"upsample": 2, "padding_mode": ["reflect", "circular"], "statistics": "channel"},
        {"upsample": [1, 2], "padding_mode": "replicate", "direction": "backward_data", "statistics": 4},
        {"upsample": 2, "implementation": {"fold_upsample": True}},
    ],
    ids=["forward", "backward_data", "folded"],
)
@pytest.mark.parametrize("arch", GENERATIONS)
def test_resampled_images_and_statistics(emulate, arch, more):
    passes(emulate(arch), SMALL | {"input_size": [5, 4]} | more)


@pytest.mark.parametrize("arch", GENERATIONS)
def test_a_change_of_memory_format(emulate, arch):
    gpu, source = emulate(arch), np.random.default_rng(0).standard_normal((2, 24, 40)).astype(np.float16)
    gpu.arrays = [source, np.zeros((2, 40, 24), np.float16)]
    result = gpu.arrays[1].swapaxes(1, 2)
    problem = parse_problem({"op": "image_to_column", "layout": "NCW", "dtype": "fp16", "filter_size": 1})
    instance = instance_on(gpu, problem)
    instance.run(source, out=result)
    np.testing.assert_array_equal(result, source)
    assert instance.kernel_names()[0].endswith("transposed>")


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("arch", "dtype"), list(zip(GENERATIONS, ("bf16", "fp16", "fp32"), strict=True)))
def test_norms(emulate, arch, dtype, name):
    passes(emulate(arch), NORMS[name] | {"dtype": dtype}, "open" if arch == "gfx942" else "declared")


@pytest.mark.parametrize("name", experts.PROBLEMS)
@pytest.mark.parametrize("arch", [*GENERATIONS, "gfx950"])
def test_the_parts_of_an_expert_layer(emulate, arch, name):
    passes(emulate(arch), experts.PROBLEMS[name])


def test_gfx942_takes_a_checkpoints_fp8_weights(emulate):
    gpu, problem = emulate("gfx942"), parse_problem(experts.PROBLEMS["fp8 down"])
    case = experts.with_ocp_weights(make_case(problem, gpu.target.name, arrays=NumpyArrays()))
    found = check_case(gpu, instance_on(gpu, problem), case)
    assert found, found.complaint


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize("arch", ARCHS)
def test_causal_convolution(emulate, arch, name):
    turn = ARCHS.index(arch) + list(CAUSAL).index(name)
    passes(emulate(arch), CAUSAL[name] | {"dtype": DTYPES[turn % 3]}, ("declared", "open")[turn % 2])


def test_the_problems_reach_every_portable_family(emulate):
    gpu = emulate("gfx942")
    every = [*(PROBLEMS | NORMS | CAUSAL).values(), experts.step("sum")]
    problems = [parse_problem(fields | {"dtype": "fp16"}) for fields in every]
    reached = {instance_on(gpu, problem).configuration["family"] for problem in problems}
    assert reached == {family.name for family in families.FAMILIES if "Wgmma" not in family.name}


@pytest.mark.parametrize(("arch", "name", "dtype", "sizes"), EVERY_FAMILY)
def test_every_family_and_type(emulate, arch, name, dtype, sizes):
    passes(emulate(arch), PROBLEMS[name] | {"dtype": dtype}, sizes)
