"""Small kernels for every compiler, and a way to run Python in a fresh process."""

import os
import struct
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

from ckbuilder.backends import CPU
from ckbuilder.kernel import Kernel
from ckbuilder.targets import HOST

TESTS = Path(__file__).parent.parent

_FRAME = """
struct Parameters { int* out; int value; };
#if defined(__CUDACC_RTC__)
extern "C" __global__ void tiny(Parameters p) { long block = blockIdx.x; BODY }
#elif defined(__HIP__)
extern "C" __attribute__((global)) void tiny(Parameters p) { long block = __builtin_amdgcn_workgroup_id_x(); BODY }
#else
extern "C" __attribute__((visibility("default"))) int tiny(const void* bytes, long first, long end, int order) {
  Parameters p;
  __builtin_memcpy(&p, bytes, sizeof p);
  for (long block = first; block < end; ++block) { BODY }
  return 0;
}
#endif
"""


def kernel(body="p.out[block] += p.value;", prelude="", shared_bytes=0, **options):
    return Kernel("tiny", prelude + "\n" + _FRAME.replace("BODY", body), 64, shared_bytes, **options)


def constant(expression, prelude=""):
    """A kernel whose result shows which build of it ran."""
    return kernel(f"p.out[block] = {expression};", prelude)


def pack(address, value=1):
    return struct.pack("Pi4x", address, value)


def run(tiny, blocks=1, value=1):
    out = np.zeros(blocks, np.int32)
    CPU.load(tiny, HOST).launch(blocks, pack(out.ctypes.data, value), 0)
    return out


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def start(code, *arguments, python=sys.executable, **environment):
    """Start a script, given as text or as a path. It can import this package, as `backends`."""
    script = [code] if isinstance(code, Path) else ["-c", textwrap.dedent(code)]
    path = os.pathsep.join(filter(None, [str(TESTS.parent), str(TESTS), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [python, *script, *arguments],
        env=os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What a script printed. It must succeed."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, output + errors
    return output.strip()


def python(code, *arguments, **options):
    return finish(start(code, *arguments, **options))
