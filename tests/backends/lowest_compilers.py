"""Every family compiles with the lowest NVRTC and hiprtc that the manual names.

`make test-nvrtc12` and `make test-rocm6` install those and run this file, which pytest does not collect by itself.
"""

import pytest
from kernels.test_depthwise import layer
from kernels.test_hopper import SM_90, candidate_for

from backends import tiny
from ckbuilder import parse_problem
from ckbuilder.backends import compile_kernels, cuda_versions, hiprtc, nvrtc
from ckbuilder.binding import bind
from ckbuilder.cli.doctor import _trials
from ckbuilder.families import FAMILIES
from ckbuilder.selection import choose
from ckbuilder.targets import parse_target
from ckbuilder.tuning.declared import bind_usual, dense_arguments, usual_form, with_open_sizes

TOOLS = tiny.TESTS.parent / ".tools"


def compile_every_family(target):
    """The code objects, by family."""
    codes = {}
    for problem, candidate in _trials(target):
        kernels = choose(bind_usual(problem, target), target, candidate).kernels
        codes.setdefault(candidate.family, []).extend(compile_kernels(kernels, target))
    return codes


# This NVRTC does not know sm_120, which therefore gets PTX.
@pytest.mark.parametrize("name", ["sm_90", "sm_89", "sm_120"])
def test_nvrtc(name, monkeypatch):
    monkeypatch.setattr(nvrtc, "_library_folders", lambda: [str(TOOLS / "nvrtc12/nvidia/cuda_nvrtc/lib")])
    target = parse_target(name)
    assert nvrtc.find(target).version == cuda_versions.MIN_NVRTC
    codes = compile_every_family(target)
    assert set(codes) == {family.name for family in FAMILIES if name == "sm_90" or "Wgmma" not in family.name}


@pytest.mark.parametrize("trait", ["TF32 through registers", "fp8 widened in registers"])
def test_nvrtc_with_wgmma_from_registers(trait, monkeypatch):
    monkeypatch.setattr(nvrtc, "_library_folders", lambda: [str(TOOLS / "nvrtc12/nvidia/cuda_nvrtc/lib")])
    monkeypatch.setattr("ckbuilder.families.sm90.family.MAX_CANDIDATES", 1000)
    kernels = [launch.kernel for launch in candidate_for(trait, SM_90)[1]._plan().launches]
    assert [code.resources.spills for code in compile_kernels(kernels, SM_90)] == [0] * len(kernels)


@pytest.mark.parametrize(("channels", "side", "taps"), [(144, 56, 3), (192, 28, 3), (128, 28, 7)])
def test_nvrtc_keeps_a_sliding_window_in_registers(channels, side, taps, monkeypatch):
    monkeypatch.setattr(nvrtc, "_library_folders", lambda: [str(TOOLS / "nvrtc12/nvidia/cuda_nvrtc/lib")])
    fields = layer("NHWC", channels, [side, side], taps, batch=64, padding=taps // 2, direction="backward_weight")
    problem = parse_problem(fields | {"implementation": {"family": "DeviceDepthwiseConv_Direct"}})
    arguments = dense_arguments(problem, SM_90, usual_form(problem))
    kernels = choose(bind(with_open_sizes(problem), SM_90.fp8, arguments), SM_90).kernels
    assert [code.resources.scratch_bytes for code in compile_kernels(kernels, SM_90)] == [0] * len(kernels)


@pytest.mark.parametrize("name", ["gfx942", "gfx90a", "gfx1100"])
def test_hiprtc(name, monkeypatch):
    monkeypatch.setattr(hiprtc, "_library_folders", lambda: [str(TOOLS / "rocm-lowest/lib")])
    codes = compile_every_family(parse_target(name))
    absent = ("Wgmma", "BandedStrips") if name == "gfx1100" else "Wgmma"
    assert set(codes) == {family.name for family in FAMILIES if not family.name.endswith(absent)}
    assert all(b"clang version 17." in code.binary for family in codes.values() for code in family)
