"""Options and fixtures for the whole suite."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from ckbuilder import folders
from ckbuilder.backends import CodeObject, amdgpu, compile_kernel, current_device, hiprtc
from ckbuilder.errors import CompilerError
from ckbuilder.kernel import Kernel
from ckbuilder.targets import parse_target

TOOLS = Path(__file__).parent.parent / ".tools"  # What `make test` installs.
PROGRAMS = {
    "clang": TOOLS / "clang/bin/clang",
    "llvm-objdump": TOOLS / "clang/bin/llvm-objdump",
    "llvm-mca": TOOLS / "clang/bin/llvm-mca",
    "cupy-rocm": TOOLS / "cupy-rocm/bin/python",
}

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--shared", type=Path, metavar="DIR", help="a folder with outside cases/ and lane_layouts/")
    parser.addoption("--full", action="store_true", help="also run the whole matrices")
    parser.addoption("--require-tools", action="store_true", help="fail, not skip, when a compiler or tool is missing")


def pytest_configure(config):
    # A shell starts its background jobs with SIGINT ignored, and so would the tests of Ctrl-C and their processes be.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # xdist's workers, and the processes that tests start, inherit both variables.
    if "CKBUILDER_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="ckbuilder-test-cache-")
        config.add_cleanup(folder.cleanup)
        os.environ["CKBUILDER_CACHE_DIR"] = folder.name
    if (TOOLS / "rocm").is_dir():
        os.environ.setdefault("ROCM_PATH", str(TOOLS / "rocm"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        counts = defaultdict(count)
        for item in items:
            sample = item.get_closest_marker("sample")
            is_usual = not (item.get_closest_marker("gpu") or item.get_closest_marker("full"))
            if sample and is_usual and next(counts[item.function]) % sample.kwargs["every"]:
                item.add_marker("full")
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and current_device().is_host:
        pytest.skip("needs a GPU")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The folder of entries of a cache that this test has to itself."""
    monkeypatch.setenv("CKBUILDER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/kernels"


@pytest.fixture
def edit_header(monkeypatch, tmp_path):
    """Has kernels built from a copy of the headers, in which one piece of text is replaced."""

    def edit(name, pattern, new, occurrence=0):
        copy = shutil.copytree(folders.KERNEL_SOURCES, tmp_path / "headers")
        path = copy / name
        found = list(re.finditer(pattern, text := path.read_text()))[occurrence]
        path.write_text(text[: found.start()] + new + text[found.end() :])
        monkeypatch.setattr(folders, "KERNEL_SOURCES", copy)

    return edit


@pytest.fixture(scope="session")
def shared(request):
    """The folder of outside test files."""
    folder = request.config.getoption("--shared")
    if folder is None:
        pytest.skip("needs outside test files: pass --shared=DIR")
    return folder.resolve()


@cache
def _find(tool):
    """A program's path, or None for a library; and why the tool is missing, or None."""
    if tool in ("hiprtc", "nvrtc"):
        source = 'extern "C" __attribute__((global)) void probe() {}'
        try:
            compile_kernel(Kernel("probe", source, 64, 0), parse_target("gfx942" if tool == "hiprtc" else "sm_80"))
        except CompilerError as error:
            return None, str(error)
        return None, None
    if tool in ("torch", "cupy", "dask", "matplotlib", "scipy"):
        return None, None if find_spec(tool) else "it is not installed"
    path = shutil.which(PROGRAMS.get(tool, tool))  # A system's clang and objdump are too old for current GPUs.
    return path, None if path else f"{PROGRAMS.get(tool, tool)} was not found; `make tools` installs ours"


@pytest.fixture(scope="session")
def needs(request):
    """`needs("hiprtc")` skips the test if that tool is missing. For a program, it returns the path."""

    def need(tool):
        path, missing = _find(tool)
        if missing:
            (pytest.fail if request.config.getoption("--require-tools") else pytest.skip)(f"needs {tool}: {missing}")
        return path

    return need


@pytest.fixture(scope="session")
def compile_with_clang(needs):
    """`compile_kernel` for AMD architectures that are newer than the hiprtc at hand, such as gfx950."""
    clang = needs("clang")

    def compile_(kernel, target):
        command = [clang, "-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpulib", *hiprtc.OPTIONS]
        command += [f"--offload-arch={target.compiler_arch}", f"-I{folders.KERNEL_SOURCES}", "-c", "-"]
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "kernel.hsaco")
            done = subprocess.run([*command, "-o", output], input=kernel.source, capture_output=True, text=True)
            if done.returncode:
                raise CompilerError(f"clang could not compile {kernel.entry} for {target.name}", done.stderr)
            binary = output.read_bytes()
        return CodeObject(binary, amdgpu.resources(binary, kernel.entry, done.stderr))

    return compile_
