"""Plans in worker processes. Planning takes tens of milliseconds of Python, for which a thread would hold the GIL."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ckbuilder import folders
from ckbuilder.backends.code import Settings, settings
from ckbuilder.backends.compilation import start_kernels
from ckbuilder.backends.processes import Crash, Worker, borrow_worker
from ckbuilder.backends.service import SERVICE, Poll
from ckbuilder.bounded import put_bounded
from ckbuilder.errors import CompilerError
from ckbuilder.selection.plan_cache import ClassEntry, kernels_of

_MAX_PENDING = 4096


@dataclass(frozen=True)
class _Planners:
    environment: Settings

    def start(self) -> Worker:
        return Worker(Path(__file__), self.environment)


@dataclass(frozen=True)
class _Planning:
    entry: ClassEntry

    def cached(self) -> None:
        """`start_planning` has just looked."""

    def run(self) -> bytes | None:
        """The record, or None if the worker could not make it.

        Its kernels start compiling at once, since the next call of this class may be long in coming.
        """
        record = self._plan()
        if record:
            start_kernels(kernels_of(record), self.entry.target)
        return record

    def _plan(self) -> bytes | None:
        search_path = os.pathsep.join([str(folders.PACKAGE.parent), *filter(None, sys.path)])
        environment = (
            ("PYTHONPATH", search_path),
            ("OPENBLAS_NUM_THREADS", "1"),
            *settings("CKBUILDER_CACHE_DIR", "CKBUILDER_TUNING_FILE"),
        )
        with suppress(Crash, CompilerError), borrow_worker(_Planners(environment)) as worker:
            record: bytes | None = worker.call("plan_in_worker", self.entry)
            return record
        return None


def plan_in_worker(entry: ClassEntry) -> bytes | None:
    """A worker that sees other files than its parent, as after an upgrade, would make another plan, and makes none."""
    if ClassEntry.of(entry.problem, entry.arguments, entry.target, entry.wanted) != entry:
        return None
    return entry.find() or entry.plan()


_pending: dict[Path, _Planning] = {}


def start_planning(entry: ClassEntry) -> Poll | None:
    """None if the call can go ahead. If not, a worker is planning it, and the result says when to call again.

    An entry has one job at a time, since the sizes that come meanwhile are mostly of the same class. If the job
    fails, the call goes ahead: it then plans for itself, and so meets the error.
    """
    job = _pending.get(entry.path)
    if job and SERVICE.start([job]):
        _pending.pop(entry.path, None)
        (record,) = SERVICE.wait([job])
        if record is None:
            return None
        entry.remember(record)
        job = None
    if entry.find():
        return None
    if job is None:
        put_bounded(_pending, entry.path, job := _Planning(entry), _MAX_PENDING)
        SERVICE.start([job])
    return partial(SERVICE.start, [job])
