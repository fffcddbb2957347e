"""Plans in worker processes. Planning takes tens of milliseconds of Python, for which a thread would hold the GIL."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckbuilder import folders
from ckbuilder.backends.code import Settings, settings
from ckbuilder.backends.compilation import poll_for_kernels
from ckbuilder.backends.processes import Crash, Worker, borrow_worker
from ckbuilder.backends.service import Poll, Service
from ckbuilder.errors import CompilerError
from ckbuilder.selection.plan_cache import ClassEntry, kernels_of

_PLANNING = Service(background_share=1 / 4)
"""A planner takes as long to start as to make ten plans, and one can keep several compilers busy."""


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

    def run(self) -> Poll:
        """Has the plan made, and starts its kernels at once, since the next call may be long in coming."""
        record = self._plan()
        if record:
            self.entry.remember(record)
        compiling = poll_for_kernels(kernels_of(record) if record else (), self.entry.target)
        compiling()
        return compiling

    def has_finished(self) -> bool:
        """Whether the plan and its kernels have."""
        return _PLANNING.start([self]) and _PLANNING.wait([self])[0]()

    def _plan(self) -> bytes | None:
        """The record, or None if the worker could not make it."""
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


def start_planning(entry: ClassEntry) -> Poll | None:
    """None if the cache has the plan. If not, a worker makes it, and the result says when its kernels are compiled too.

    A worker that fails counts as finished. The caller then plans for itself, and so meets the error.
    """
    if entry.find():
        return None
    job = _Planning(entry)
    _PLANNING.start([job])
    return job.has_finished
