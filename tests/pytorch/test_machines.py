"""What depends on the machine: TF32's default on each vendor's build, and Ctrl-C while compiling."""

import signal
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ckbuilder.torch
from ckbuilder.backends import code
from ckbuilder.instance import Instance
from ckbuilder.torch.calls import permits_tf32

ON_A_GPU = SimpleNamespace(dtype=torch.float32, is_cuda=True)


@pytest.mark.parametrize(
    ("hip", "settings", "expected"),
    [
        (None, [], (True, False)),
        ("7.0", [], (False, False)),
        ("7.0", [(torch.backends, "tf32")], (True, True)),
        ("7.0", [(torch.backends.cudnn, "tf32")], (True, True)),
        ("7.0", [(torch.backends.cuda.matmul, "tf32")], (False, True)),
        ("7.0", [(torch.backends, "tf32"), (torch.backends.cudnn.conv, "ieee")], (False, True)),
    ],
)
def test_rocm_gets_tf32_only_on_request(monkeypatch, hip, settings, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    for backend, precision in settings:
        monkeypatch.setattr(backend, "fp32_precision", precision)
    assert permits_tf32(ON_A_GPU) == expected


def test_ctrl_c_in_precompile_drops_the_queued_compiles(monkeypatch):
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
