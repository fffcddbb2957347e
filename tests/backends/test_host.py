"""Launches on the CPU."""

import gc
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from backends import tiny
from ckbuilder.backends import CPU, host
from ckbuilder.errors import ArgumentError, DeviceError
from ckbuilder.targets import HOST, parse_target

UNISTD = "#include <unistd.h>"


@pytest.mark.parametrize("blocks", [0, 1, 2, 3, 1000, 1_500_001])
def test_every_block_runs_once(blocks):
    assert np.array_equal(tiny.run(tiny.kernel(), blocks, value=3), np.full(blocks, 3))


def test_long_launches_spread_over_the_cores_and_short_ones_do_not(monkeypatch):
    monkeypatch.setattr(host, "cores", lambda: 4)
    thread_ids = tiny.kernel("if (p.value) usleep(p.value); p.out[block] = gettid();", UNISTD)
    assert len(set(tiny.run(thread_ids, 200, value=2000))) == 4
    assert min(len(set(tiny.run(thread_ids, 8, value=0))) for _ in range(5)) == 1


def test_threads_share_a_function():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda value: tiny.run(tiny.kernel(), 5000, value), range(32)))
    assert [set(result) for result in results] == [{value} for value in range(32)]


def test_the_order_of_threads_is_read_at_each_launch(monkeypatch):
    for setting, order in [("", 0), ("reverse", 1), ("Shuffle", 2)]:
        monkeypatch.setenv("CKBUILDER_HOST_ORDER", setting)
        assert tiny.run(tiny.constant("order"))[0] == order
    monkeypatch.setenv("CKBUILDER_HOST_ORDER", "sideways")
    with pytest.raises(ArgumentError, match=r"CKBUILDER_HOST_ORDER.*sideways"):
        tiny.run(tiny.constant("order"))


@pytest.mark.parametrize(("status", "words"), [(1, "out of memory"), (2, "deadlocked")])
def test_a_failing_block_is_an_error(status, words):
    with pytest.raises(DeviceError, match=words):
        tiny.run(tiny.kernel("if (block == 70) return p.value;"), 100, status)


def test_a_gpu_target_is_refused():
    with pytest.raises(ArgumentError, match=r"target: arrays on cpu.*got gfx942"):
        CPU.load(tiny.kernel(), parse_target("gfx942"))


def test_a_library_is_unloaded_only_when_nothing_refers_to_it():
    function, out = CPU.load(tiny.constant(41), HOST), np.zeros(1, np.int32)
    name = f"ckbuilder-{hash(function.code):x}-"
    host._load.cache_clear()
    gc.collect()
    function.launch(1, tiny.pack(out.ctypes.data), 0)
    assert out[0] == 41
    assert name in Path("/proc/self/maps").read_text()
    del function
    gc.collect()
    assert name not in Path("/proc/self/maps").read_text()


def test_upload_copies():
    out = np.zeros(4, np.uint8)
    CPU.upload(out.ctypes.data + 1, b"\1\2", 0)
    assert out.tolist() == [0, 1, 2, 0]


def test_ctrl_c_stops_a_long_launch():
    process = tiny.start(f"""
        import signal
        import threading
        from backends import tiny

        try:
            tiny.run(tiny.kernel('if (block == 300) write(1, "running\\\\n", 8); usleep(1000);', "{UNISTD}"), 10**6)
        except KeyboardInterrupt:
            print(threading.active_count())
    """)
    assert process.stdout.readline() == "running\n"
    start = time.monotonic()
    os.kill(process.pid, signal.SIGINT)
    assert tiny.finish(process) == "1"
    assert time.monotonic() - start < 5


def test_a_fork_is_survived():
    script = f"""
        import os
        from backends import tiny

        slow = tiny.kernel("usleep(500); p.out[block] += 1;", "{UNISTD}")
        tiny.run(slow, 50)
        child = os.fork()
        total = tiny.run(slow, 50).sum()
        if not child:
            os._exit(total)
        print(total, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert tiny.python(script) == "50 50"
