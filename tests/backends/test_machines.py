"""Machines unlike the usual one: newer chips, WSL2, other processors, no home folder, and old libraries."""

import os
import re
import subprocess
import tomllib
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from backends import tiny
from ckbuilder import ConvolutionBuilder
from ckbuilder.backends import CPU, cuda, discovery, hip
from ckbuilder.cli.doctor import _outdated
from ckbuilder.errors import ArgumentError
from ckbuilder.targets import parse_target

ROOT = tiny.TESTS.parent
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize(
    ("name", "kin"),
    [("sm_107", "sm_100"), ("sm_122", "sm_120"), ("sm_130", "sm_120"), ("gfx1154", "gfx1150"), ("gfx1202", "gfx1201")],
)
def test_a_newer_chip_gets_the_kernels_of_its_kin(name, kin):
    problem = {"layout": "NHWC", "dtype": "fp16", "filter_size": 3}
    assert ConvolutionBuilder(problem, name).kernel_names() == ConvolutionBuilder(problem, kin).kernel_names()
    assert parse_target(name).compiler_arch == name


def test_the_refusal_lists_exactly_the_architectures_that_are_accepted():
    with pytest.raises(ArgumentError) as refusal:
        parse_target("sm_75")
    listed = set()
    for item in re.search("one of (.*), host,", str(refusal.value))[1].split(", "):
        if span := re.fullmatch(r"sm_(\d+) to sm_(\d+)", item):
            listed |= {f"sm_{number}" for number in range(int(span[1]), int(span[2]) + 1)}
        else:
            listed |= {re.sub("x$", f"{digit:x}", item) for digit in range(16)}
    accepted = set()
    for name in [
        *(f"sm_{n}" for n in range(300)),
        *(f"gfx{n}{digit:x}" for n in range(80, 140) for digit in range(16)),
    ]:
        try:
            accepted.add(parse_target(name).name)
        except ArgumentError:
            continue
    assert listed == accepted


@pytest.mark.parametrize(
    ("node", "has_nvidia", "expected"),
    [("/dev/kfd", False, "amd"), ("/dev/dxg", False, "amd"), ("/dev/dxg", True, "nvidia"), (None, False, "cpu")],
)
def test_amds_gpu_is_found_natively_and_under_wsl2(monkeypatch, node, has_nvidia, expected):
    devices = {"amd": SimpleNamespace(target="gfx1100"), "nvidia": SimpleNamespace(target="sm_89"), "cpu": CPU}
    modules = {}
    rocm_torch = SimpleNamespace(version=SimpleNamespace(hip="7.0"))
    monkeypatch.setattr(discovery, "os", SimpleNamespace(path=SimpleNamespace(exists=lambda path: path == node)))
    monkeypatch.setattr(discovery, "sys", SimpleNamespace(modules=modules))
    monkeypatch.setattr(discovery, "import_module", lambda name: modules.update(torch=rocm_torch))
    monkeypatch.setattr(hip, "current", lambda: devices["amd"])
    monkeypatch.setattr(cuda, "current", lambda: devices["nvidia"] if has_nvidia else None)
    assert discovery.current_device() is devices[expected]


def test_a_user_with_no_home_runs_uncached(tmp_path):
    script = """
        import os, pwd, sys
        for name in ("HOME", "XDG_CACHE_HOME", "CKBUILDER_CACHE_DIR", "CKBUILDER_TUNING_FILE"):
            os.environ.pop(name, None)
        pwd.getpwuid = {}.__getitem__
        os.chdir(sys.argv[1])
        import numpy as np
        from ckbuilder import ConvolutionBuilder, ProblemDescriptor
        from ckbuilder.backends import cache_info, clear_cache

        sizes = dict(batch=1, input_size=4, filter_size=3, in_channels=2, out_channels=1)
        instance = ConvolutionBuilder(ProblemDescriptor(layout="NWC", dtype="fp32", **sizes), "host").build()
        print(instance.run(np.ones((1, 4, 2), "f"), np.ones((1, 3, 2), "f")).ravel().tolist(), cache_info().entries)
        clear_cache()
    """
    assert tiny.python(script, tmp_path) == "[6.0, 6.0] 0"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("machine", "has_rocm"), [("x86_64", True), ("aarch64", False)])
def test_the_tests_install_rocm_only_where_it_exists(needs, tmp_path, machine, has_rocm):
    requirements = map(Requirement, EXTRAS["test"])
    wanted = [each for each in requirements if not each.marker or each.marker.evaluate({"platform_machine": machine})]
    assert any("rocm" in each.extras for each in wanted) == has_rocm
    (tmp_path / "pyproject.toml").touch()
    command = [needs("make"), "--dry-run", "-f", ROOT / "Makefile", "test-full", f"MACHINE={machine}", "CONDA=conda"]
    environment = {"PATH": os.environ["PATH"], "MAKEFILES": str(ROOT / "Makefile")}  # For the nested `make`.
    plan = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout
    assert ("cupy-rocm" in plan, "hip-runtime-amd" in plan) == (has_rocm, has_rocm)


def test_the_cuda_extra_admits_what_pytorch_pins():
    """These are the pins of PyTorch 2.10.0 and 2.11.0 on PyPI."""
    pins = {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": "12.8.93", "nvidia-cuda-nvrtc": "13.0.88"}
    for requirement in map(Requirement, EXTRAS["cuda"]):
        assert pins[requirement.name] in requirement.specifier


def test_doctor_names_the_remedy_for_old_libraries():
    assert (
        _outdated({"torch": "2.10.0+rocm7.0", "cupy-cuda12x": "13.0.0", "hip-python": "10.0.0", "numpy": "2.2"}) == {}
    )
    assert _outdated({"torch": "2.8.0+cu126", "cupy-cuda12x": "12.3.0", "hip_python": "6.4.1"}) == {
        "torch": "2.8.0+cu126 is too old: `pip install 'torch>=2.9'`",
        "cupy-cuda12x": "12.3.0 is too old: `pip install 'cupy-cuda12x>=13.0'`",
        "hip_python": "6.4.1 is too old: `pip install 'hip_python>=7.0'`",
    }
