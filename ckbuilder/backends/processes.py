"""The processes in which compilers run.

No compiler runs in the user's process. NVRTC and hiprtc hold process-wide locks, which keep threads from compiling side
by side and which a fork would inherit locked. They cannot be interrupted, and they can crash.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from shutil import rmtree
from typing import Any, Protocol

from ckbuilder.backends.code import Settings
from ckbuilder.errors import CompilerError

IDLE_SECONDS = 20.0
"""For how long an idle worker is reused. It ends by itself after twice as long, which frees its memory."""
_WORKER_MAIN = Path(__file__).with_name("worker_main.py")

# A fork waits for this lock. A child that inherited the far end of a starting process's pipes would keep them open,
# and the parent would wait for that child to end.
_starting = threading.RLock()
_running: set["Process"] = set()
_idle_lock = threading.Lock()
_idle: dict["Worker", tuple["Installation", float]] = {}
"""With the time at which each expires."""


class Process:
    """Its output goes to a file, and it has a session of its own: Ctrl-C is for the parent."""

    def __init__(self, command: Sequence[str], settings: Settings, **options: Any) -> None:
        environment = {name: value for name, value in {**os.environ, **dict(settings)}.items() if value is not None}
        with _starting:
            self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as the process)
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": self._output, "stderr": self._output}
            self.popen = subprocess.Popen(command, env=environment, start_new_session=True, **streams, **options)
            _running.add(self)

    def take_output(self) -> str:
        """What the process has printed since the last call."""
        self._output.seek(0)
        text = self._output.read().decode(errors="replace")
        self._output.seek(0)
        self._output.truncate()
        return text

    def kill(self) -> None:
        """Safe from any thread. It reaches the process's own children too."""
        if self.popen.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self.popen.wait()
        with _starting:
            _running.discard(self)
            self._close()

    def _close(self) -> None:
        self._output.close()


class Crash(Exception):
    """A worker ended in the middle of a call."""

    def __init__(self, status: int, log: str) -> None:
        self.status, self.log = status, log


class Worker(Process):
    """Calls the functions of one Python file.

    It is a plain subprocess: `multiprocessing` would import the user's script again, and refuses daemons children.
    """

    def __init__(self, module: Path, settings: Settings, *flags: str) -> None:
        self._connection: Connection
        with _starting:
            self._connection, theirs = Pipe()
            with theirs:
                arguments = str(module), str(theirs.fileno()), str(2 * IDLE_SECONDS)
                command = sys.executable, "-P", *flags, str(_WORKER_MAIN), *arguments
                super().__init__(command, settings, pass_fds=[theirs.fileno()])

    def call(self, function: str, *arguments: Any) -> Any:
        """Raises `Crash` if the function raises. The worker is stopped then."""
        try:
            self._connection.send((function, arguments))
            return self._connection.recv()
        except (EOFError, OSError):
            crash = Crash(self.popen.wait(), self.take_output())
            self.stop()
            raise crash from None

    def _close(self) -> None:
        super()._close()
        self._connection.close()


class Installation(Protocol):
    """All that a worker is started with. Equal installations share their workers."""

    def start(self) -> Worker: ...


def _take_idle(installation: Installation) -> Worker | None:
    """The one that was used last. Those that have expired or died are stopped on the way."""
    with _idle_lock:
        for worker, (its_own, expiry) in reversed(list(_idle.items())):
            if expiry < time.monotonic() or worker.popen.poll() is not None:
                del _idle[worker]
                worker.stop()
            elif its_own == installation:
                del _idle[worker]
                return worker
    return None


@contextmanager
def borrow_worker(installation: Installation) -> Iterator[Worker]:
    """An idle worker, or a new one."""
    try:
        worker = _take_idle(installation) or installation.start()
    except OSError as error:
        raise CompilerError(f"could not start a process for the compiler: {error}") from error
    try:
        yield worker
    except BaseException:
        worker.stop()  # It may be halfway through a request, or damaged.
        raise
    with _idle_lock:
        _idle[worker] = installation, time.monotonic() + IDLE_SECONDS


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Unlike `TemporaryDirectory`, it is not deleted by the exit of a forked child."""
    with _starting:  # `tempfile` has a lock of its own.
        folder = tempfile.mkdtemp(prefix="ckbuilder-")
    try:
        yield Path(folder)
    finally:
        rmtree(folder, ignore_errors=True)


def kill_all() -> None:
    """Every compilation in progress then fails at once."""
    for process in list(_running):
        process.kill()


def stop_idle() -> None:
    with _idle_lock:
        while _idle:
            _idle.popitem()[0].stop()


def _disown_all() -> None:
    """In a forked child. The processes go on working for the parent."""
    for lock in (_starting, _idle_lock):
        lock._at_fork_reinit()  # type: ignore[union-attr]
    _idle.clear()
    while _running:
        process = _running.pop()
        process.popen.returncode = 0
        process._close()


os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_disown_all)
