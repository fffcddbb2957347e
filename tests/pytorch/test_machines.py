"""What depends on the machine: TF32's default on each vendor's build, and Ctrl-C while compiling."""

import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch import nn

import ckbuilder.torch
from ckbuilder.backends import code
from ckbuilder.instance import Instance

# PyTorch's precision flags are global and cannot be put back to their defaults, so each case gets a forked process.
TF32_SCRIPT = """
import os, sys, types, torch
from ckbuilder.torch.calls import permits_tf32

for statements in sys.argv[1:]:
    if not os.fork():
        exec(statements, {"backends": torch.backends, "version": torch.version})
        print(permits_tf32(types.SimpleNamespace(dtype=torch.float32, is_cuda=True)), flush=True)
        os._exit(0)
    os.wait()
"""


def test_rocm_gets_tf32_only_on_request():
    rocm = "version.hip = '7.0'; "
    expected = {
        "version.hip = None": (True, False),
        rocm: (False, False),
        rocm + "backends.fp32_precision = 'tf32'": (True, True),
        rocm + "backends.cudnn.fp32_precision = 'tf32'": (True, True),
        rocm + "backends.cuda.matmul.fp32_precision = 'tf32'": (False, True),
        rocm + "backends.fp32_precision = 'tf32'; backends.cudnn.conv.fp32_precision = 'ieee'": (False, True),
    }
    output = subprocess.check_output([sys.executable, "-c", TF32_SCRIPT, *expected], text=True)
    assert output.splitlines() == list(map(str, expected.values()))


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with SIGINT ignored, and Python then installs no handler."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_in_precompile_drops_the_queued_compiles(monkeypatch, ctrl_c):
    layers = [nn.Conv1d(channels, channels + 1, 1) for channels in range(1, 5)]
    model = ckbuilder.torch.convert(nn.Sequential(*layers))
    all_queued, compiled = threading.Event(), []
    model.register_forward_hook(lambda *_: all_queued.set())

    def slow_compile(instance):
        compiled.append(instance)
        if len(compiled) == 1:
            all_queued.wait(60)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(1)

    monkeypatch.setattr(code.os, "sched_getaffinity", lambda pid: {0})
    monkeypatch.setattr(Instance, "resources", property(slow_compile))
    with torch.no_grad(), pytest.raises(KeyboardInterrupt):
        ckbuilder.torch.precompile(model, torch.ones(1, 1, 8))
    assert len(compiled) == 1
