"""Compiling in the background: order, failures, and a process that exits, forks or is interrupted meanwhile."""

import signal
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from backends import tiny
from backends.tiny import eventually
from ckbuilder.backends import (
    CodeObject,
    Resources,
    compilation,
    compile_kernel,
    compile_kernels,
    service,
    start_kernels,
)
from ckbuilder.errors import CompilerError
from ckbuilder.targets import HOST

pytestmark = pytest.mark.usefixtures("empty_cache")

A, B, C, D = map(tiny.constant, range(4))


class Gated:
    """A compiler that holds each kernel until the test lets it through."""

    def __init__(self):
        self.begun, self.failing = [], set()
        self.gates = {kernel: threading.Event() for kernel in (A, B, C, D)}

    def compile(self, kernel, headers):
        self.begun.append(kernel)
        assert self.gates[kernel].wait(30)
        if kernel in self.failing:
            raise CompilerError("refused")
        return CodeObject(kernel.source.encode(), Resources())

    def open(self, *kernels):
        for kernel in kernels:
            self.gates[kernel].set()


@pytest.fixture
def compiler(monkeypatch):
    """On a machine of two cores."""
    gated = Gated()
    monkeypatch.setitem(compilation._COMPILERS, "host", lambda target: gated)
    monkeypatch.setattr(service, "cores", lambda: 2)
    service.SERVICE.close()
    yield gated
    gated.open(A, B, C, D)
    service.SERVICE.close()


def test_starting_returns_at_once_and_tells_when_all_are_ready(compiler):
    assert not start_kernels([A, B, C], HOST)
    eventually(lambda: set(compiler.begun) == {A, B})
    compiler.open(A, B)
    eventually(lambda: start_kernels([A, B], HOST))
    assert not start_kernels([A, B, C], HOST)
    compiler.open(C)
    eventually(lambda: start_kernels([A, B, C], HOST))
    eventually(lambda: all(thread.name != "ckbuilder-compile" for thread in threading.enumerate()))
    service.SERVICE.reset()
    assert start_kernels([A, B, C], HOST)  # They are on the disk.
    assert len(compiler.begun) == 3


def test_a_kernel_in_flight_is_compiled_once(compiler):
    start_kernels([A], HOST)
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(compile_kernel, A, HOST) for _ in range(8)]
        eventually(lambda: all(future.running() for future in futures))
        compiler.open(A)
    assert {future.result().binary for future in futures} == {A.source.encode()}
    assert compiler.begun == [A]


def test_a_call_waits_only_for_its_own_kernel(compiler):
    start_kernels([A, B, C, D], HOST)
    eventually(lambda: len(compiler.begun) == 2)
    compiler.open(D)
    assert compile_kernel(D, HOST).binary == D.source.encode()
    assert set(compiler.begun) == {A, B, D}


def test_a_failure_in_the_background_is_the_callers_and_does_not_last(compiler):
    compiler.failing = {A, B}
    compiler.open(A, B)
    eventually(lambda: start_kernels([A, B], HOST))
    assert start_kernels([A, B], HOST) and len(compiler.begun) == 2  # Polling does not start them again.
    with pytest.raises(CompilerError, match="refused"):
        compile_kernel(A, HOST)
    compiler.failing = set()
    assert [code.binary for code in compile_kernels([A, B], HOST)] == [A.source.encode(), B.source.encode()]


def test_a_missing_compiler_is_left_for_the_call_to_report(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert start_kernels([A], HOST)


def test_ctrl_c_drops_what_has_not_begun_unless_another_caller_waits_for_it(compiler):
    def interrupt_and_wait():
        eventually(lambda: len(compiler.begun) == 2)
        future = service.SERVICE._submit(job, is_awaited=False)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        eventually(future.cancelled)
        compiler.open(C)
        return service.SERVICE._result(job, future)

    (job,) = compilation._jobs([C], HOST)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(interrupt_and_wait)
        with pytest.raises(KeyboardInterrupt):
            compile_kernels([A, B, C, D], HOST)
        assert other.result().binary == C.source.encode()
    compiler.open(A, B, D)
    eventually(lambda: not service.SERVICE._threads)
    assert D not in compiler.begun


def test_a_call_compiles_where_no_thread_can_be_started(compiler, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    compiler.open(A, B)
    assert len(set(compile_kernels([A, B], HOST))) == 2


def test_a_queued_kernel_gets_the_environment_of_its_key(tmp_path, monkeypatch):
    for value in "12":
        (tmp_path / value).mkdir()
        (tmp_path / value / "value.h").write_text(value)
    kernel = tiny.constant("\n#include <value.h>\n")
    monkeypatch.setenv("CPATH", str(tmp_path / "1"))
    jobs = compilation._jobs([kernel], HOST)
    monkeypatch.setenv("CPATH", str(tmp_path / "2"))
    service.SERVICE.wait(jobs)
    monkeypatch.setenv("CPATH", str(tmp_path / "1"))
    assert tiny.run(kernel)[0] == 1


PRELUDE = """
import os, signal, sys, threading, time
from backends import tiny
from ckbuilder.backends import compile_kernel, processes, start_kernels
from ckbuilder.backends.service import compile_pool
from ckbuilder.targets import parse_target

target = parse_target(sys.argv[1])
kernel = tiny.constant(0x12345678, "".join(f"struct S{n} {{ int a; }};" for n in range(10_000)))
compile_kernel(tiny.kernel(), target)  # So that a worker is past its start, and is caught inside the compiler.

def freeze():
    # The compilation stays in progress for as long as the test needs.
    while not (busy := processes._running - set(processes._idle)):
        time.sleep(0.001)
    time.sleep(0.005)
    pid = busy.pop().popen.pid
    os.killpg(pid, signal.SIGSTOP)
    print(pid, flush=True)
    return pid

def interrupt():
    freeze()
    os.kill(os.getpid(), signal.SIGINT)
"""


@pytest.fixture
def script(target, tmp_path):
    """Runs code after the prelude. It must end promptly and silently, and leave no compiler and none of our folders."""

    def run(code):
        (temporary := tmp_path / "temporary").mkdir()
        process = tiny.start(PRELUDE + textwrap.dedent(code), target.name, TMPDIR=temporary)
        try:
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
        assert (process.returncode, errors) == (0, "")
        pid, *words = output.split()
        assert not Path("/proc", pid).exists()
        assert not list(temporary.glob("ckbuilder-*"))
        return words

    return run


@pytest.mark.sample(every=2)
def test_exit_during_a_compilation(script):
    assert script("start_kernels([kernel], target); freeze()") == []


@pytest.mark.parametrize("where", ["call", pytest.param("pool", marks=pytest.mark.full)])
@pytest.mark.sample(every=2)
def test_ctrl_c_during_a_compilation(script, where):
    code = f"""
        threading.Thread(target=interrupt).start()
        try:
            if {where == "call"}:
                compile_kernel(kernel, target)
            with compile_pool() as pool:
                pool.submit(compile_kernel, kernel, target).result()
        except KeyboardInterrupt:
            print(compile_kernel(tiny.constant(1), target).binary[1:4].decode())
    """
    assert script(code) == ["ELF"]


@pytest.mark.sample(every=3)
def test_a_forked_child_compiles_what_is_in_flight_and_leaves_the_parents_alone(script):
    code = """
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        start_kernels([kernel], target)
        pid = freeze()
        if not os.fork():
            print((0x12345678).to_bytes(4, "little") in compile_kernel(kernel, target).binary)
            sys.exit()
        print(os.wait()[1], start_kernels([kernel], target), flush=True)
        from ckbuilder.backends import cache_info, clear_cache
        clear_cache()
        os.killpg(pid, signal.SIGCONT)
        while not start_kernels([kernel], target):
            time.sleep(0.01)
        print(cache_info().entries)
    """
    assert script(code) == ["True", "0", "False", "1"]


@pytest.mark.sample(every=3)
def test_children_forked_while_compilers_start_hold_up_nothing(target):
    code = """
        import os, sys
        from backends import tiny
        from ckbuilder.backends import compile_kernels, start_kernels
        from ckbuilder.targets import parse_target

        target, kernels, (end, keep) = parse_target(sys.argv[1]), list(map(tiny.constant, range(4))), os.pipe()
        start_kernels(kernels, target)
        for _ in range(30):
            if not os.fork():
                os.close(keep)
                os._exit(len(os.read(end, 1)))  # It lives as long as the parent.
        print(len(set(compile_kernels(kernels, target))))
    """
    assert tiny.python(code, target.name) == "4"
