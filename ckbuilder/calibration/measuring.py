"""Checks and times samples on the device at hand, while other processes compile the next ones."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, wait

from ckbuilder.backends import Device, compile_kernels
from ckbuilder.backends.code import cores
from ckbuilder.binding import bind
from ckbuilder.calibration.sampling import Sample
from ckbuilder.calibration.timings import TimedProblem, Timing
from ckbuilder.families.base import Candidate
from ckbuilder.problem import Problem
from ckbuilder.selection import choose
from ckbuilder.selection.winners import bare_name
from ckbuilder.targets import Target
from ckbuilder.tuning.batches import describe
from ckbuilder.tuning.declared import bind_usual, dense_arguments, usual_form
from ckbuilder.tuning.trials import time_candidates

_QUEUED_JOBS_PER_CORE = 4


def measure(samples: Iterable[Sample], target: Target, device: Device, compilers: Executor) -> Iterator[TimedProblem]:
    # On the host, compilers would take the cores that are being timed, so they do not run ahead.
    max_queued = 0 if target.on_host else _QUEUED_JOBS_PER_CORE * cores()
    queue: deque[tuple[Sample, list[Future[None]]]] = deque()

    def time_oldest() -> TimedProblem:
        sample, jobs = queue.popleft()
        wait(jobs)  # A failure to compile shows again when its candidate is tried.
        return _time(sample, target, device)

    for sample in samples:
        queue.append((sample, [compilers.submit(_compile, sample.problem, target, each) for each in sample.candidates]))
        while sum(len(jobs) for _, jobs in queue) > max_queued:
            yield time_oldest()
    while queue:
        yield time_oldest()


def _compile(problem: Problem, target: Target, candidate: Candidate) -> None:
    compile_kernels(choose(bind_usual(problem, target), target, candidate).kernels, target)


def _time(sample: Sample, target: Target, device: Device) -> TimedProblem:
    problem, candidates = sample
    arguments = dense_arguments(problem, target, usual_form(problem))
    try:
        times, errors = time_candidates(bind(problem, target.fp8, arguments), arguments, target, device, candidates)
        rejected = [f"{name}: {error}" for name, error in errors.items()]
    except (MemoryError, RuntimeError) as error:  # The arrays' library found no memory, or a kernel's fault.
        times, rejected = {}, [describe(error)]
    timings = (
        Timing(family=candidates[index].family, settings=candidates[index].settings, microseconds=float(f"{time:.4g}"))
        for index, time in times.items()
    )
    return TimedProblem(
        version=1,
        target=bare_name(target),
        units=target.multiprocessors,
        problem=problem,
        timings=tuple(timings),
        rejected=tuple(reason.splitlines()[0] for reason in rejected),
    )
