"""The disk cache never gives a wrong kernel, and never stands in the way of a build."""

import os
import signal

import pytest

from backends import tiny
from ckbuilder.backends import CodeObject, Resources, cache, cache_info, clear_cache, code, compilation, compile_kernel
from ckbuilder.targets import HOST, parse_target

pytestmark = pytest.mark.usefixtures("empty_cache")

CODE = CodeObject(b"\n\0binary" * 1000, Resources(registers=7))
RUN_SEVEN = "from backends import tiny; print(tiny.run(tiny.constant(7))[0])"


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """A script in place of c++, which counts its runs in the file `runs` beside it."""
    script = tmp_path / "compiler"
    script.write_text('#!/bin/sh\necho >> "$(dirname "$0")/runs"\nexec c++ -DRELEASE=1 "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    return script


def runs(compiler):
    return len((compiler.parent / "runs").read_text())


def run_from_disk(kernel):
    compilation.SERVICE.close()
    return tiny.run(kernel)[0]


def test_a_kernel_is_compiled_once(compiler):
    assert [run_from_disk(tiny.constant(7)), int(tiny.python(RUN_SEVEN))] == [7, 7]
    assert runs(compiler) == 1


EACH_COMPILER = pytest.mark.parametrize(("target", "tool"), [("host", "c++"), ("gfx942", "hiprtc"), ("sm_90", "nvrtc")])


def cached_build(target):
    """Its seconds in a fresh process, and the modules and processes that it loads."""
    script = """
        import sys, time
        from backends import tiny
        from ckbuilder.backends import compile_kernel
        from ckbuilder.targets import parse_target

        events = []
        sys.addaudithook(lambda event, _: event in ("import", "subprocess.Popen") and events.append(event))
        start = time.thread_time()
        code = compile_kernel(tiny.kernel(), parse_target(sys.argv[1]))
        print(time.thread_time() - start, len(events), code.resources)
    """
    resources_here = compile_kernel(tiny.kernel(), parse_target(target)).resources
    seconds, events, resources = tiny.python(script, target).split(maxsplit=2)
    assert resources == str(resources_here)
    return float(seconds), int(events)


@EACH_COMPILER
def test_a_cached_build_in_a_fresh_process_imports_and_starts_nothing(needs, target, tool):
    needs(tool)
    assert cached_build(target)[1] == 0


@pytest.mark.full
@EACH_COMPILER
def test_a_cached_build_in_a_fresh_process_is_quick(needs, target, tool):
    needs(tool)
    assert any(cached_build(target)[0] < 0.005 for _ in range(5))  # A busy machine slows even a thread's own time.


def test_the_key_covers_compiler_flags_and_headers(compiler, headers, monkeypatch):
    kernel = tiny.constant("RELEASE * 100 + HEADER * 10 + FLAG", '#include "a.hpp"')
    (headers / "a.hpp").write_text('#include "b.hpp"\n')
    (headers / "b.hpp").write_text("#define HEADER 1\n")
    monkeypatch.setenv("CXXFLAGS", "-DFLAG=1")
    assert tiny.run(kernel)[0] == 111
    monkeypatch.setenv("CXXFLAGS", "-DFLAG=2")
    assert tiny.run(kernel)[0] == 112
    (headers / "b.hpp").write_text("#define HEADER 2\n")
    assert tiny.run(kernel)[0] == 122
    compiler.write_text(compiler.read_text().replace("RELEASE=1", "RELEASE=2"))
    assert tiny.run(kernel)[0] == 222


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:20],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data: data.replace(b'"registers": null', b'"registers": 1000'),
    ],
)
def test_a_damaged_entry_is_built_again(empty_cache, compiler, damage):
    run_from_disk(tiny.constant(7))
    (entry,) = empty_cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [run_from_disk(tiny.constant(7)), run_from_disk(tiny.constant(7))] == [7, 7]
    assert runs(compiler) == 2


def test_an_entry_under_another_key_is_not_used():
    cache.write(cache.entry_path("a"), CODE)
    assert cache.read(cache.entry_path("a")) == CODE
    assert cache.read(cache.entry_path("a").rename(cache.entry_path("b"))) is None


def test_a_pipe_in_place_of_an_entry_does_not_hang(empty_cache):
    empty_cache.mkdir(parents=True)
    os.mkfifo(cache.entry_path("a"), 0o600)
    assert cache.read(cache.entry_path("a")) is None


def test_entries_are_private_and_others_are_not_trusted(empty_cache, monkeypatch):
    entry = cache.entry_path("a")
    cache.write(entry, CODE)
    assert (empty_cache.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o660)
    assert cache.read(entry) is None
    entry.chmod(0o600)
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert cache.read(entry) is None


def test_sixteen_processes_build_at_once(empty_cache):
    script = """
        import os
        from backends import tiny

        for _ in range(16):
            if not os.fork():
                os._exit(tiny.run(tiny.constant(7))[0])
        print(*(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(16)))
    """
    assert tiny.python(script).split() == ["7"] * 16
    (entry,) = empty_cache.iterdir()
    assert cache.read(entry) is not None


def test_a_killed_writer_leaves_nothing_in_the_way(empty_cache):
    killed = tiny.start(f"import os; os.replace = lambda *_: os.kill(os.getpid(), 9); {RUN_SEVEN}")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert run_from_disk(tiny.constant(7)) == 7
    assert cache_info().entries == 2
    clear_cache()
    assert not list(empty_cache.iterdir())


def test_a_write_that_runs_out_of_room_leaves_nothing(empty_cache):
    tiny.python("""
        import resource
        from ckbuilder.backends import CodeObject, Resources, cache

        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        cache.write(cache.entry_path("a"), CodeObject(bytes(100_000), Resources()))
    """)
    assert not list(empty_cache.iterdir())


def test_builds_go_on_where_the_cache_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    monkeypatch.setenv("CKBUILDER_CACHE_DIR", str(tmp_path / "file/cache"))
    assert compile_kernel(tiny.constant(7), HOST).binary.startswith(b"\x7fELF")
    assert cache_info().entries == 0


def test_the_least_recently_used_entries_are_evicted(empty_cache, monkeypatch):
    for age, key in enumerate("abc"):
        cache.write(cache.entry_path(key), CODE)
        os.utime(cache.entry_path(key), (age, age))
    monkeypatch.setattr(cache, "LIMIT_BYTES", cache_info().bytes)
    cache.read(cache.entry_path("a"))
    cache.write(cache.entry_path("d"), CODE)
    assert sorted(path.stem for path in empty_cache.iterdir()) == ["a", "c", "d"]


def test_few_writes_list_the_cache_and_yet_it_stays_near_its_limit(monkeypatch):
    listings, entries = [], cache._entries
    monkeypatch.setattr(cache, "_entries", lambda folder: listings.append(folder) or entries(folder))
    monkeypatch.setattr(cache, "LIMIT_BYTES", 200_000)
    for key in range(400):
        cache.write_body(cache.entry_path(str(key)), bytes(4000 if key >= 200 and key % 4 == 0 else 40))
        if key == 199:
            assert len(listings) < 20
    assert 190_000 < cache_info().bytes < 210_000


def test_installed_files_are_examined_once_a_second_and_fresh_ones_always(tmp_path, monkeypatch):
    file = tmp_path / "header"
    paths = (str(file),)

    def size_after(text):
        file.write_text(text)
        return code.recent_stamps(paths)[0][1]

    assert [size_after("a"), size_after("ab")] == [1, 2]
    monkeypatch.setattr(code, "_SETTLED_SECONDS", -10)
    monkeypatch.setattr(code.time, "monotonic", lambda: now)
    now = 100
    assert [size_after("abc"), size_after("abcd")] == [3, 3]
    now = 101.1
    assert size_after("abcde") == 5


def test_clearing_deletes_only_entries(empty_cache):
    cache.write(cache.entry_path("a"), CODE)
    others = [empty_cache / "notes.txt", empty_cache.parent / "tuning.json"]
    for path in others:
        path.touch()
    assert cache_info().entries == 1
    clear_cache()
    assert cache_info().entries == cache_info().bytes == 0
    assert all(path.exists() for path in others)
