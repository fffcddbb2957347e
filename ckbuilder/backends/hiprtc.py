"""AMD's run-time compiler. It lives in worker processes, since it holds a process-wide lock and can crash."""

import atexit
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe
from pathlib import Path

from ckbuilder.backends import amdgpu
from ckbuilder.backends.code import CodeObject, Stamp, folders_in, settings, stamps
from ckbuilder.errors import CompilerError
from ckbuilder.kernel import Kernel
from ckbuilder.targets import Target

OPTIONS = ("-O3", "-std=c++17", "-nogpuinc", "-fuse-cuid=none", "-Rpass-analysis=kernel-resource-usage")
_WORKER = Path(__file__).with_name("hiprtc_worker.py")
_MAX_IDLE_WORKERS = 16


@dataclass(frozen=True)
class _Installation:
    """All that a worker is started with."""

    hiprtc: Stamp
    comgr: Stamp
    environment: tuple[tuple[str, str], ...]


class _Worker:
    """A plain subprocess: `multiprocessing` would import the user's script again, and refuses daemons children."""

    def __init__(self, installation: _Installation) -> None:
        self.installation = installation
        self.output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as the worker)
        self.connection, theirs = Pipe()
        hiprtc, comgr = Path(installation.hiprtc[0]), installation.comgr[0]
        # hip-python opens only "libhiprtc.so", which a ROCm without its development packages lacks. A link of that
        # name lies on the worker's library path until the worker has loaded it.
        with tempfile.TemporaryDirectory(prefix="ckbuilder-") as links:
            Path(links, "libhiprtc.so").symlink_to(hiprtc)
            environment = os.environ | {
                # hip-python 10 goes by the first of these, and older ones by the second.
                "ROCM_PATH": str(hiprtc.parent.parent),
                "LD_LIBRARY_PATH": os.pathsep.join([str(hiprtc.parent), links, *folders_in("LD_LIBRARY_PATH")]),
                "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            }
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", _WORKER, str(theirs.fileno()), comgr, hiprtc],
                    stdin=subprocess.DEVNULL,
                    stdout=self.output,
                    stderr=self.output,
                    pass_fds=[theirs.fileno()],
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for the parent, which stops a busy worker itself.
                )
            try:
                self.connection.recv()
            except EOFError:
                log = self._take_output()
                self.stop()
                raise CompilerError(f"could not load {hiprtc}: set ROCM_PATH to a complete ROCm", log) from None

    def _take_output(self) -> str:
        """What the worker has printed since the last call."""
        self.output.seek(0)
        text = self.output.read().decode(errors="replace")
        self.output.seek(0)
        self.output.truncate()
        return text

    def compile(self, kernel: Kernel, headers: Mapping[str, str], arch: str, options: tuple[str, ...]) -> CodeObject:
        try:
            self.connection.send((kernel.source, dict(headers), arch, options))
            failure, binary, log, instructions = self.connection.recv()
        except (EOFError, OSError):
            failure, binary, log, instructions = f"hiprtc crashed with status {self.process.wait()}", b"", "", []
        log += self._take_output()
        if failure:
            raise CompilerError(f"could not compile {kernel.entry} for {arch}: {failure}", log)
        return CodeObject(binary, amdgpu.resources(binary, kernel.entry, log, instructions))

    def stop(self) -> None:
        """In a forked child this only lets go: `kill` finds that the process is not its child, and sends nothing."""
        self.process.kill()
        self.process.wait()
        self.connection.close()
        self.output.close()


_idle: deque[_Worker] = deque()  # Its operations are atomic, so no lock can be caught held by a fork.


def _stop_idle(keep: int = 0) -> None:
    with suppress(IndexError):
        while len(_idle) > keep:
            _idle.popleft().stop()


atexit.register(_stop_idle)
os.register_at_fork(after_in_child=_stop_idle)


def _take_worker(installation: _Installation) -> _Worker:
    with suppress(IndexError):
        while True:
            worker = _idle.pop()
            if worker.installation == installation and worker.process.poll() is None:
                return worker
            worker.stop()
    try:
        return _Worker(installation)
    except OSError as error:
        raise CompilerError(f"could not start a process for hiprtc: {error}") from error


@dataclass(frozen=True)
class Hiprtc:
    installation: _Installation
    arch: str
    options: tuple[str, ...]

    def compile(self, kernel: Kernel, headers: Mapping[str, str]) -> CodeObject:
        worker = _take_worker(self.installation)
        try:
            code = worker.compile(kernel, headers, self.arch, self.options)
        except BaseException:
            worker.stop()  # It may be halfway through a request, or damaged.
            raise
        _idle.append(worker)
        _stop_idle(keep=_MAX_IDLE_WORKERS)
        return code


def _library_folders() -> list[str]:
    """Where ROCm's libraries may be, in order of preference.

    hip-python insists on AMD's wheels if they are installed. PyTorch's copy goes before the system's, because it
    matches the runtime that will load the code.
    """
    return [
        *(f"{root}/_rocm_sdk_core/lib" for root in sys.path),
        *(f"{root}/lib" for root in folders_in("ROCM_PATH", "ROCM_HOME")),
        *(f"{root}/torch/lib" for root in sys.path),
        "/opt/rocm/lib",
        *folders_in("LD_LIBRARY_PATH"),
        f"{sys.prefix}/lib",
        "/usr/lib64",
        "/usr/lib/x86_64-linux-gnu",
    ]


def find(target: Target) -> Hiprtc:
    """The first hiprtc that has comgr, which holds the compiler proper, beside it."""
    for folder in filter(os.path.isdir, _library_folders()):
        hiprtc = stamps(f"{folder}/libhiprtc.so{version}" for version in ("", ".7", ".6"))
        comgr = stamps(f"{folder}/libamd_comgr.so{version}" for version in ("", ".3", ".2"))
        if hiprtc and comgr:
            environment = settings(
                "HIPRTC_COMPILE_OPTIONS_APPEND",
                "HIPRTC_LINK_OPTIONS_APPEND",
                "GPU_ENABLE_WGP_MODE",
                "AMD_COMGR_DRIVER_OPTIONS_APPEND",
            )
            options = (f"--offload-arch={target.compiler_arch}", "--hiprtc-no-builtin-header", *OPTIONS)
            return Hiprtc(_Installation(hiprtc[0], comgr[0], environment), target.arch, options)
    raise CompilerError(
        f"target {target.name} needs hiprtc, and libhiprtc.so was not found: install ROCm, or conda-forge's "
        "hip-runtime-amd, and set ROCM_PATH to the folder that holds its lib/"
    )
