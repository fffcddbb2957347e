"""The kernels on the host, with each AMD architecture's tiles, waves and lanes, against float64."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest

from amd.problems import (
    ASYNC,
    ASYNC_FAULTS,
    DIRECT,
    DTYPES,
    FAMILIES,
    PERSISTENT,
    REAL_TILES,
    SCHEDULES,
    STRIPS,
    TRANSPOSED_READS,
    asynchronous,
    direct_cases,
    distinct_instructions,
    has_family,
    host_for,
    implemented,
    persistent_instance,
    sampled,
    using,
    with_many_tiles,
    with_real_tile,
)
from ckbuilder import ConvolutionBuilder, folders, parse_problem
from ckbuilder.reference import check
from ckbuilder.tuning.declared import usual_form

INSTRUCTION_SETS = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
# The host models every dot product by plain arithmetic, so without matrix cores only the wave's size matters.
WAVE_SIZES = ("gfx906", "gfx1030")


def run(arch, fields):
    problem = parse_problem(fields)
    instance = ConvolutionBuilder(problem, f"host:{arch}").build()
    return instance, check(instance, problem)


def passes(arch, fields):
    instance, verdict = run(arch, fields)
    assert verdict, f"{instance.kernel_names()}: {verdict.complaint}"
    return instance


EVERY_FAMILY = [
    (arch, family, dtype)
    for family in FAMILIES
    for arch, dtype in product(INSTRUCTION_SETS if family.endswith("xdl") else WAVE_SIZES, DTYPES)
    if has_family(arch, family, dtype)
]


@pytest.mark.parametrize(("arch", "family", "dtype"), sampled(EVERY_FAMILY, 7))
def test_every_family_and_type(arch, family, dtype):
    passes(arch, FAMILIES[family] | {"dtype": dtype})


@pytest.mark.parametrize(("arch", "family", "dtype"), sampled(direct_cases(INSTRUCTION_SETS + WAVE_SIZES), 41))
def test_every_direct_family_in_any_order_of_threads(monkeypatch, arch, family, dtype):
    for order in ("", "reverse", "shuffle"):
        monkeypatch.setenv("CKBUILDER_HOST_ORDER", order)
        passes(arch, DIRECT[family] | {"dtype": dtype})


@pytest.mark.parametrize(
    ("arch", "instruction"), sampled(distinct_instructions(), 5), ids=lambda x: getattr(x, "name", x)
)
def test_every_instruction(arch, instruction):
    assert passes(arch, using(instruction)).configuration["instruction"] == instruction.name


@pytest.mark.parametrize(
    ("arch", "family", "pipeline", "scheduler"),
    sampled(
        [
            (arch, family, *schedule)
            for schedule in SCHEDULES[:5]
            for arch, family in product(("gfx942", "gfx1100"), ("forward_xdl", "backward_weight_xdl"))
        ],
        3,
    ),
)
def test_pipelines_in_any_order_of_threads(monkeypatch, arch, family, pipeline, scheduler):
    fields = implemented(FAMILIES[family], tile=[64, 64, 32], pipeline=pipeline, scheduler=scheduler)
    for order in ("", "reverse", "shuffle"):
        monkeypatch.setenv("CKBUILDER_HOST_ORDER", order)
        passes(arch, fields | {"dtype": "fp16"})


@pytest.mark.parametrize("pipeline", ["v1", "v2", "v3", "v4", "v5"])
def test_every_count_of_steps_round_a_pipeline(pipeline):
    sizes = [[20, 40, k] for k in range(0, 7 * 32, 24)]
    fields = {"op": "grouped_gemm", "layout": "RCR", "dtype": "bf16", "sizes": sizes}
    passes("gfx1201", implemented(fields, tile=[16, 32, 32], pipeline=pipeline))


@pytest.mark.parametrize(("arch", "family", "tile", "pipeline"), sampled(REAL_TILES, 3))
def test_the_tiles_of_real_layers(monkeypatch, arch, family, tile, pipeline):
    monkeypatch.setenv("CKBUILDER_HOST_ORDER", "shuffle")
    passes(arch, with_real_tile(family, tile, pipeline))


@pytest.mark.parametrize(("dtype", "tile"), sampled(TRANSPOSED_READS, 4))
def test_transposed_reads(dtype, tile):
    fields = implemented(FAMILIES["backward_weight_xdl"], tile=tile, pipeline="v3") | {"dtype": dtype}
    assert re.search("transpose_[ab] = false", passes("gfx950", fields).source)


def verdicts_in_any_order(monkeypatch, arch, fields):
    for order in ("", "reverse", "shuffle"):
        monkeypatch.setenv("CKBUILDER_HOST_ORDER", order)
        yield bool(run(arch, fields)[1])


@pytest.mark.parametrize(("family", "dtype", "tile", "scheduler"), sampled(ASYNC, len(ASYNC)))
def test_the_async_pipeline_in_any_order_of_threads(monkeypatch, family, dtype, tile, scheduler):
    assert all(verdicts_in_any_order(monkeypatch, "gfx950", asynchronous(family, dtype, tile, scheduler)))


@pytest.mark.full
@pytest.mark.parametrize("layout", ["RCR", "RRR", "CRR"])
@pytest.mark.parametrize(("tile", "scheduler"), [([64, 64, 64], "intrawave"), ([256, 64, 64], "interwave")])
def test_every_count_of_steps_round_the_async_pipeline(layout, tile, scheduler):
    sizes = [[40, 72, k] for k in range(16, 7 * 64, 48)]
    fields = {"op": "grouped_gemm", "layout": layout, "dtype": "bf16", "sizes": sizes}
    passes("gfx950", implemented(fields, tile=tile, pipeline="async", scheduler=scheduler))


def persistent_verdicts(monkeypatch, arch, name, form, tile, pipeline):
    problem = with_many_tiles(name, tile, pipeline)
    instance = persistent_instance(problem, replace(host_for(arch), multiprocessors=2), form)
    for order in ("", "reverse", "shuffle"):
        monkeypatch.setenv("CKBUILDER_HOST_ORDER", order)
        yield bool(check(instance, problem, form=usual_form(problem)))


@pytest.mark.parametrize(("arch", "name", "form", "tile", "pipeline"), sampled(PERSISTENT, len(PERSISTENT)))
def test_persistent_blocks_in_any_order_of_threads(monkeypatch, arch, name, form, tile, pipeline):
    assert all(persistent_verdicts(monkeypatch, arch, name, form, tile, pipeline))


BARRIER = r"\bbarrier\(\);"
# Each of the kernel's block-wide barriers in turn, with a pipeline that runs it. A persistent block has one more.
BARRIERS = {"filled": "v1", "quarters_read": "v3", "read_ahead": "v3", "read": "v1", "shuffle": "v4"}


def test_the_list_of_barriers_is_whole():
    assert len(re.findall(BARRIER, (folders.KERNEL_SOURCES / "tiled/gemm.hpp").read_text())) == len(BARRIERS) + 1


@pytest.mark.full
def test_a_missing_barrier_between_two_tiles_fails(monkeypatch, edit_header):
    edit_header("tiled/gemm.hpp", BARRIER, ";", len(BARRIERS))
    assert not all(persistent_verdicts(monkeypatch, *PERSISTENT[0]))


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_missing_barrier_fails(monkeypatch, edit_header, barrier):
    tile = [64, 64, 64 if barrier == "read_ahead" else 32]  # A k-tile of 32 is taken in quarters.
    fields = implemented(FAMILIES["forward_xdl"], tile=tile, pipeline=BARRIERS[barrier]) | {"dtype": "fp16"}
    passes("gfx942", fields)
    edit_header("tiled/gemm.hpp", BARRIER, ";", list(BARRIERS).index(barrier))
    assert not all(verdicts_in_any_order(monkeypatch, "gfx942", fields))


@pytest.mark.full
@pytest.mark.parametrize(("fault", "scheduler"), ASYNC_FAULTS)
def test_a_fault_in_the_async_pipeline_fails(monkeypatch, edit_header, fault, scheduler):
    edit_header("tiled/dma_loop.hpp", *ASYNC_FAULTS[fault, scheduler])
    fields = asynchronous("forward_xdl", "bf16", [256, 256, 64], scheduler)
    assert not all(verdicts_in_any_order(monkeypatch, "gfx950", fields))


SANITIZED = """
import sys
from pathlib import Path
from ckbuilder import ConvolutionBuilder, folders, parse_problem
from ckbuilder.reference import check
folders.KERNEL_SOURCES = Path(sys.argv[1])
problem = parse_problem({fields})
assert check(ConvolutionBuilder(problem, "{target}").build(), problem)
"""


@pytest.fixture
def sanitized(needs):
    """Checks a problem in a process that has AddressSanitizer's allocator, so that arrays end in red zones."""
    compiler = needs("g++")
    library = subprocess.run([compiler, "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    environment = os.environ | {
        "CXX": compiler,
        "CXXFLAGS": "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": library,
        "ASAN_OPTIONS": "detect_leaks=0",
    }

    def run_(target, fields):
        command = [sys.executable, "-c", SANITIZED.format(fields=fields, target=target), folders.KERNEL_SOURCES]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run_


@pytest.mark.parametrize(
    ("target", "family", "dtype"),
    sampled(
        list(
            zip(
                ["host:gfx942", "host:gfx1100", "host:gfx1201", "host"] * 3,
                FAMILIES,
                ["bf16", "int8"] * 5,
                strict=False,
            )
        ),
        8,
    ),
)
@pytest.mark.sample(every=2)
def test_sanitizers_find_nothing(sanitized, target, family, dtype):
    done = sanitized(target, FAMILIES[family] | {"dtype": dtype})
    assert done.returncode == 0, done.stderr


@pytest.mark.full
@pytest.mark.parametrize(("target", "layout"), [("host", "NHWC"), ("host:gfx942", "NCHW")])
@pytest.mark.parametrize("family", DIRECT)
def test_sanitizers_find_nothing_in_the_direct_families(sanitized, family, target, layout):
    layout = "NHWC" if family.startswith(STRIPS) else layout
    done = sanitized(target, DIRECT[family] | {"dtype": "fp16", "layout": layout})
    assert done.returncode == 0, done.stderr


@pytest.mark.full
def test_sanitizers_see_a_read_past_an_array(sanitized, edit_header):
    # Rows past the end are never stored, so without their clamp the result would still be right.
    edit_header("tiled/loader.hpp", r"math::min\(first_row \+ row_of\(i\), last_row\)", "first_row + row_of(i)")
    done = sanitized("host:gfx942", {"op": "grouped_gemm", "layout": "RCR", "dtype": "fp16", "sizes": [[17, 32, 64]]})
    assert "ERROR: AddressSanitizer: heap-" in done.stderr
