"""The three compilers: headers, resources, errors, and hiprtc's worker processes."""

import os
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from backends import tiny
from ckbuilder.backends import amdgpu, compile_kernel, compile_kernels, hiprtc, nvrtc, processes
from ckbuilder.errors import CompilerError
from ckbuilder.targets import HOST, parse_target

pytestmark = pytest.mark.usefixtures("empty_cache")

GFX942 = parse_target("gfx942")
SCRATCH = "volatile int a[500]; for (int i = 0; i < p.value; ++i) a[i] = i; p.out[block] = a[p.out[0]];"
LDS = (
    "static __attribute__((shared)) int s[256]; s[__builtin_amdgcn_workitem_id_x()] = p.value;"
    "__builtin_amdgcn_s_barrier(); p.out[block] = s[p.value];"
)


def test_an_error_has_the_log_and_does_not_harm_the_next_build(target, headers):
    (headers / "empty.hpp").touch()
    (headers / "seven.hpp").write_text('#include "empty.hpp"\ninline constexpr int seven = 7;\n')
    with pytest.raises(CompilerError) as caught:
        compile_kernel(tiny.constant("seven"), target)
    assert "seven" in caught.value.log
    assert compile_kernel(tiny.constant("seven", '#include "seven.hpp"'), target).binary.startswith(b"\x7fELF")


def test_several_kernels_come_back_in_order(target):
    kernels = [tiny.constant(value) for value in (1, 2, 1, 3)]
    codes = compile_kernels(kernels, target)
    assert codes == [compile_kernel(kernel, target) for kernel in kernels]
    assert len(set(codes)) == 3
    assert compile_kernels([], target) == []


def test_nvidia_resources(needs):
    needs("nvrtc")
    plain, heavy = compile_kernels([tiny.kernel(), tiny.kernel(SCRATCH, shared_bytes=4096)], parse_target("sm_80"))
    assert plain.resources.registers > 0
    assert (plain.resources.scratch_bytes, plain.resources.shared_bytes, plain.resources.spills) == (0, 0, 0)
    assert (heavy.resources.scratch_bytes, heavy.resources.shared_bytes) == (2000, 4096)


def test_amd_resources(needs):
    needs("hiprtc")
    shared, heavy = compile_kernels([tiny.kernel(LDS), tiny.kernel(SCRATCH)], parse_target("gfx942:sramecc+:xnack-"))
    assert (shared.resources.shared_bytes, shared.resources.scratch_bytes) == (1024, 0)
    assert shared.resources.waves_per_simd == 8
    assert heavy.resources.scratch_bytes >= 2000
    assert amdgpu.metadata(shared.binary, "tiny")[".args"][0][".size"] == len(tiny.pack(0))


def test_clang_compiles_gfx950(compile_with_clang):
    code = compile_with_clang(tiny.kernel(LDS), parse_target("gfx950"))
    assert (code.resources.shared_bytes, code.resources.waves_per_simd) == (1024, 8)
    assert b"gfx950" in code.binary


def test_a_missing_compiler_names_the_remedy(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(CompilerError, match=r"no-such-compiler.*install g\+\+"):
        compile_kernel(tiny.kernel(), HOST)
    monkeypatch.setattr(hiprtc, "_library_folders", list)
    with pytest.raises(CompilerError, match="ROCM_PATH"):
        compile_kernel(tiny.kernel(), GFX942)


def test_missing_hip_python_names_the_extra(needs, tmp_path):
    needs("hiprtc")
    script = """
        import sys
        from backends import tiny
        from ckbuilder.backends import compile_kernel
        from ckbuilder.errors import CompilerError
        from ckbuilder.targets import parse_target

        sys.path.insert(0, sys.argv[1])
        try:
            compile_kernel(tiny.kernel(), parse_target("gfx942"))
        except CompilerError as error:
            print(error)
    """
    (tmp_path / "hip.py").write_text("raise ImportError('not installed')")
    assert "`rocm` extra" in tiny.python(script, tmp_path)


def test_an_nvrtc_that_is_too_old_is_named_with_the_remedy(needs, tmp_path, monkeypatch):
    source = 'extern "C" int nvrtcVersion(int* major, int* minor) { *major = 12; *minor = 1; return 0; }'
    command = [needs("c++"), "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libnvrtc.so.12"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setattr(nvrtc, "_library_folders", lambda: [str(tmp_path)])
    with pytest.raises(CompilerError, match=r"NVRTC 12\.1, and ckbuilder needs 12\.4.*`cuda` extra"):
        compile_kernel(tiny.kernel(), parse_target("sm_90"))


def test_a_runtime_only_rocm_has_no_unversioned_libraries(needs, tmp_path, monkeypatch):
    needs("hiprtc")
    (tmp_path / "lib").mkdir()
    for library in Path(hiprtc.find(GFX942).installation.hiprtc[0]).parent.glob("*.so.*"):
        (tmp_path / "lib" / library.name).symlink_to(library)
    monkeypatch.setattr(hiprtc, "_library_folders", lambda: [str(tmp_path / "lib")])
    assert compile_kernel(tiny.kernel(), GFX942).resources.registers > 0


def test_a_hiprtc_that_cannot_be_loaded_is_named(tmp_path, monkeypatch):
    for name in ("libhiprtc.so.6", "libamd_comgr.so.2"):
        (tmp_path / name).touch()
    monkeypatch.setattr(hiprtc, "_library_folders", lambda: [str(tmp_path)])
    with pytest.raises(CompilerError, match=r"could not load .*libhiprtc\.so\.6: set ROCM_PATH"):
        compile_kernel(tiny.kernel(), GFX942)


def test_pytorchs_hiprtc_goes_before_the_systems_and_after_the_users(monkeypatch):
    monkeypatch.syspath_prepend("/site")
    monkeypatch.setenv("ROCM_PATH", "/chosen")
    folders = hiprtc._library_folders()
    assert folders.index("/chosen/lib") < folders.index("/site/torch/lib") < folders.index("/opt/rocm/lib")


class TestHiprtcWorkers:
    @pytest.fixture(autouse=True)
    def _hiprtc(self, needs):
        needs("hiprtc")

    def test_an_unknown_architecture_is_refused_before_it_can_crash(self):
        with pytest.raises(CompilerError, match=r"does not know gfx9999.*newer ROCm"):
            compile_kernel(tiny.kernel(), replace(GFX942, arch="gfx9999"))

    def test_a_crash_is_an_exception_with_the_log(self):
        fatal = tiny.kernel(prelude="#pragma clang __debug llvm_fatal_error")
        with pytest.raises(CompilerError, match="crashed") as caught:
            compile_kernel(fatal, GFX942)
        assert "LLVM ERROR" in caught.value.log
        assert compile_kernel(tiny.kernel(), GFX942).resources.registers > 0

    def test_a_worker_is_reused_and_a_dead_one_replaced(self):
        compile_kernel(tiny.constant(1), GFX942)
        *_, worker = processes._idle
        compile_kernel(tiny.constant(2), GFX942)
        assert list(processes._idle)[-1] is worker
        worker.kill()
        worker.popen.wait()
        compile_kernel(tiny.constant(3), GFX942)
        assert worker not in processes._idle

    def test_an_idle_worker_ends_by_itself(self, monkeypatch):
        processes.stop_idle()
        monkeypatch.setattr(processes, "IDLE_SECONDS", 0.5)
        compile_kernel(tiny.constant(1), GFX942)
        (worker,) = processes._idle
        assert worker.popen.wait(30) == 0

    @pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
    def test_builds_go_in_parallel_processes(self, monkeypatch):
        both, pids, call = threading.Barrier(2, timeout=60), set(), processes.Worker.call

        def meet(worker, function, *arguments):
            if function == "build":
                pids.add(worker.popen.pid)
                both.wait()
            return call(worker, function, *arguments)

        monkeypatch.setattr(processes.Worker, "call", meet)
        compile_kernels([tiny.constant(1), tiny.constant(2)], GFX942)
        assert len(pids) == 2

    @pytest.mark.full
    def test_a_script_with_no_main_guard_and_its_data_loader_workers(self, needs, tmp_path):
        needs("torch")
        script = tmp_path / "script.py"
        script.write_text("""
from torch.utils.data import DataLoader
from backends import tiny
from ckbuilder.backends import compile_kernel, processes
from ckbuilder.targets import parse_target

def build(values):
    code = compile_kernel(tiny.constant(0x12345600 + values[0]), parse_target("gfx942"))
    assert (0x12345600 + values[0]).to_bytes(4, "little") in code.binary
    return list(processes._idle)[-1].popen.pid

print("started")
first = build([0])
forked = set(DataLoader(range(1, 5), num_workers=2, collate_fn=build, multiprocessing_context="fork"))
print(len(forked), first in forked, build([5]) == first)
""")
        assert tiny.python(script).split("\n") == ["started", "2 False True"]

    def test_standard_streams_that_are_not_files_as_in_a_notebook(self):
        script = """
            import asyncio, io, sys
            from backends import tiny
            from ckbuilder.backends import compile_kernel
            from ckbuilder.targets import parse_target

            async def cell():
                return compile_kernel(tiny.kernel(), parse_target("gfx1100"))

            sys.stdin = sys.stdout = sys.stderr = io.StringIO()
            print(asyncio.run(cell()).resources.waves_per_simd, file=sys.__stdout__, flush=True)
        """
        assert tiny.python(script) == "16"
