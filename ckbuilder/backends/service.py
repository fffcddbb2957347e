"""The process's queues of compilations and of plans, and the threads that see each job through another process.

Threads exist only while there is work. A caller only waits for them, so Ctrl-C cannot leave a job half done.
"""

import atexit
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeAlias

from ckbuilder.backends import processes
from ckbuilder.backends.code import cores

MAX_FINISHED = 256
_MAX_THREADS = 32  # Each compiler takes about 100 MB, and a container may see far more cores than it has memory for.

Poll: TypeAlias = Callable[[], bool]
"""`Service.start` for jobs that are known already. It takes microseconds, where finding them takes a millisecond."""


class Job(Protocol):
    """Work that another process does. Equal jobs are done once."""

    def cached(self) -> Any:
        """The result if the disk has it, and else None."""

    def run(self) -> Any: ...

    def __hash__(self) -> int: ...


class Service:
    def __init__(self, background_share: float) -> None:
        """Jobs that nobody waits for take this share of the cores."""
        self._background_share = background_share
        self.reset()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        """Forgets everything, as a forked child must: it has none of its parent's threads."""
        self._lock = threading.Lock()
        self._queued: OrderedDict[Job, Future[Any]] = OrderedDict()
        self._running: dict[Job, Future[Any]] = {}
        self._finished: OrderedDict[Job, Future[Any]] = OrderedDict()
        self._threads: set[threading.Thread] = set()

    def start(self, jobs: Sequence[Job]) -> bool:
        """Queues what is needed, and says whether all have finished. Failed ones have, and are not started again."""
        futures = [self._submit(job, is_awaited=False) for job in jobs]
        if self._queued:
            self._add_threads(math.ceil(cores() * self._background_share))
        return all(future.done() for future in futures)

    def wait(self, jobs: Sequence[Job]) -> list[Any]:
        """The jobs go ahead of the queue. After an error or Ctrl-C, those that have not begun are dropped."""
        try:
            futures = [self._submit(job, is_awaited=True) for job in reversed(jobs)][::-1]
            if not all(future.done() for future in futures):
                self._add_threads(cores())
            return [self._result(job, future) for job, future in zip(jobs, futures, strict=True)]
        except BaseException:
            self._drop(jobs)
            raise

    def close(self) -> None:
        """Abandons all work. Threads are seen out, so that they remove their temporary files."""
        while threads := [thread for thread in list(self._threads) if thread.is_alive()]:
            self._drop(list(self._queued))
            processes.kill_all()  # Repeatedly, since a thread may have been about to start its compiler.
            threads[0].join(0.01)
        self._finished.clear()
        processes.stop_idle()

    def _submit(self, job: Job, is_awaited: bool) -> Future[Any]:
        with self._lock:
            if future := self._finished.get(job):
                # A caller gets no failure from before its call, since the cause may have passed. It compiles again.
                if not (is_awaited and future.exception()):
                    self._finished.move_to_end(job)
                    return future
                del self._finished[job]
            if future := self._running.get(job):
                return future
            if job not in self._queued:
                future = Future()
                if result := job.cached():
                    future.set_result(result)
                    self._remember(job, future)
                    return future
                self._queued[job] = future
            if is_awaited:
                self._queued.move_to_end(job, last=False)
            return self._queued[job]

    def _result(self, job: Job, future: Future[Any]) -> Any:
        while True:
            with self._lock:  # An awaited job does not wait for a free thread.
                lacks_thread = job in self._queued and not self._start_thread(job)
            if lacks_thread:
                self._work(job)
            with suppress(CancelledError):
                return future.result()
            future = self._submit(job, is_awaited=True)  # Another caller dropped it.

    def _drop(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            for job in jobs:
                if future := self._queued.pop(job, None):
                    future.cancel()

    def _remember(self, job: Job, future: Future[Any]) -> None:
        self._finished[job] = future
        if len(self._finished) > MAX_FINISHED:
            self._finished.popitem(last=False)

    def _add_threads(self, limit: int) -> None:
        with self._lock:
            wanted = min(limit, _MAX_THREADS, len(self._queued) + len(self._running)) - len(self._threads)
            for _ in range(wanted):
                self._start_thread(None)

    def _start_thread(self, job: Job | None) -> bool:
        """Called with the lock held. It fails past the system's limit, and while the interpreter exits."""
        thread = threading.Thread(target=self._work, args=(job,), name="ckbuilder-compile", daemon=True)
        with suppress(RuntimeError):
            thread.start()
            self._threads.add(thread)
            return True
        return False

    def _work(self, job: Job | None) -> None:
        """Runs that one job or, with None, the queue."""
        while True:
            with self._lock:
                if not (job in self._queued if job else self._queued):
                    self._threads.discard(threading.current_thread())
                    return
                taken = job or next(iter(self._queued))
                future = self._running[taken] = self._queued.pop(taken)
            self._run(taken, future)

    def _run(self, job: Job, future: Future[Any]) -> None:
        try:
            # Another process may have done it while it was queued.
            finish = partial(future.set_result, job.cached() or job.run())
        except BaseException as error:
            finish = partial(future.set_exception, error)
        with self._lock:
            finish()
            self._remember(job, self._running.pop(job))


SERVICE = Service(background_share=7 / 8)
"""With a compiler on every core, the program's own steps took twice as long."""


@contextmanager
def compile_pool() -> Iterator[Executor]:
    """A thread for each core, for work that waits for kernels. Ctrl-C or an error leaves the block promptly."""
    pool = ThreadPoolExecutor(min(cores(), _MAX_THREADS))
    try:
        yield pool
    except KeyboardInterrupt:
        pool.shutdown(wait=False, cancel_futures=True)
        SERVICE.close()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
