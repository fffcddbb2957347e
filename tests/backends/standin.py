"""The Python half of the stand-in HIP runtime. It checks each launch against the code object that was loaded, and
then runs the host's build of the same source on the same argument bytes.
"""

import ctypes
import re
import struct
import subprocess
import threading
import traceback
from collections import defaultdict
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import NamedTuple

from ckbuilder.backends import CPU, amdgpu, hip
from ckbuilder.targets import parse_target

ARCHITECTURES = ("gfx942", "gfx1100")


def build(environment, folder):
    """Make the libraries that the CuPy of this virtual environment needs, with a stub for each symbol it imports."""
    extensions = list(environment.glob("lib/*/site-packages/cupy*/**/*.so"))
    symbols = subprocess.run(["nm", "-D", "-u", *extensions], capture_output=True, text=True, check=True).stdout
    for library, prefix, sources in [
        ("libamdhip64.so.7", "hip_", [Path(__file__).with_name("standin_hip.cpp")]),
        ("libroctracer64.so.4", "ROCTRACER_", []),
        ("librocfft.so.0", "nothing", []),
    ]:
        versions, stubs = defaultdict(str), ""
        for name, version in sorted(set(re.findall(rf"(\w+)@({prefix}[\d.]+)", symbols))):
            versions[version] += f"{name}; "
            stubs += f'extern "C" __attribute__((weak)) long {name}() {{ return 801; }}\n'  # hipErrorNotSupported
        script = "".join(f"{version} {{ {names}}};\n" for version, names in versions.items())
        (folder / "stubs.cpp").write_text(stubs)
        (folder / "versions").write_text(script or "{ local: *; };")
        link = f"-Wl,-soname,{library},--version-script=versions"
        subprocess.run(["c++", "-shared", "-fPIC", link, "stubs.cpp", *sources, "-o", library], cwd=folder, check=True)


class Launch(NamedTuple):
    entry: str
    grid: tuple[int, ...]
    stream: int
    device: int


def _code_object(address):
    """The bytes of the ELF file at this address. Its table of sections comes last."""
    table, stride, count = struct.unpack("<40xQ10xHH", ctypes.string_at(address, 62))
    return ctypes.string_at(address, table + stride * count)


class Runtime:
    """`launches` lists what the runtime was asked to launch, and `waits` which streams were made to wait."""

    def __init__(self):
        self.launches, self.waits = [], []
        self._backlogs = {}
        self._library = ctypes.CDLL("libamdhip64.so.7")
        self._graphs = {}
        self._launch_callback = self._hook("launch", c_void_p, c_char_p, POINTER(c_uint), c_void_p, c_int, c_void_p)
        self._upload_callback = self._hook("upload", c_void_p, c_void_p, c_size_t, c_void_p)
        self._wait_callback = self._hook("wait", c_void_p, c_void_p)
        self._synchronize_callback = self._hook("synchronize", c_void_p)
        bind = hip._HipFunction.bind

        def note_source(function, blocks, parameters, stream):  # A code object does not hold its source.
            start = bind(function, blocks, parameters, stream)

            def noted():
                self._sent = function.kernel, parameters.raw
                return start()

            return noted

        hip._HipFunction.bind = note_source

    def _hook(self, name, *types):
        def report(*arguments):
            try:
                getattr(self, f"_{name}")(*arguments)
            except Exception:  # ctypes would swallow it.
                traceback.print_exc()
                return 719  # hipErrorLaunchFailure
            return 0

        callback = CFUNCTYPE(c_int, *types)(report)
        c_void_p.in_dll(self._library, f"standin_{name}").value = ctypes.cast(callback, c_void_p).value
        return callback

    def _submit(self, stream, work):
        if stream in self._graphs:
            self._graphs[stream].append(work)
        else:
            work()

    def _upload(self, to, source, size, stream):
        self._submit(stream, lambda: ctypes.memmove(to, source, size))

    def _wait(self, waiting, awaited):
        self.waits.append((waiting or 0, awaited or 0, len(self.launches)))

    def _synchronize(self, stream):
        if backlog := self._backlogs.get(stream):
            assert threading.current_thread() is not threading.main_thread(), "the caller must not wait for a stream"
            backlog.wait()

    @contextmanager
    def backlog(self, stream):
        """Meanwhile, no event on the stream completes."""
        done = self._backlogs[stream.ptr] = threading.Event()
        try:
            yield
        finally:
            del self._backlogs[stream.ptr]
            done.set()

    def _launch(self, image, name, shape, stream, device, argument):
        kernel, parameters = self._sent
        binary, target = _code_object(image), parse_target(f"host:{ARCHITECTURES[device]}")
        record = amdgpu.metadata(binary, name.decode())
        grid, block, dynamic_lds = tuple(shape[:3]), tuple(shape[3:6]), shape[6]
        (struct_argument,) = (each for each in record[".args"] if not each[".value_kind"].startswith("hidden"))

        assert f"amdgcn-amd-amdhsa--{target.arch}".encode() in binary
        assert record[".wavefront_size"] == target.wave_size
        assert block == (kernel.threads, 1, 1)
        assert block[0] <= record[".max_flat_workgroup_size"]
        assert 0 < grid[0] * block[0] < 2**32 and 0 < grid[1] < 2**16 and grid[2] == 1
        assert dynamic_lds == 0
        assert record[".group_segment_fixed_size"] == kernel.shared_bytes <= 65536
        assert (struct_argument[".offset"], struct_argument[".size"]) == (0, len(parameters))
        received = ctypes.string_at(argument, struct_argument[".size"])
        assert received == parameters

        self.launches.append(Launch(name.decode(), grid, stream or 0, device))
        function = CPU.load(kernel, target)
        self._submit(stream, lambda: function.launch(grid[0] * grid[1], received, 0))

    @contextmanager
    def capture(self, stream):
        """Record the stream's work instead of doing it. Gives a function that replays it."""
        graph = self._graphs[stream.ptr] = []
        self._library.hipStreamBeginCapture(c_void_p(stream.ptr), 0)
        yield lambda: [work() for work in graph]
        self._library.hipStreamEndCapture(c_void_p(stream.ptr), None)
        del self._graphs[stream.ptr]
