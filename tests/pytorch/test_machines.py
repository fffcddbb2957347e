"""What depends on the machine: TF32's default on each vendor's build."""

import subprocess
import sys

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
