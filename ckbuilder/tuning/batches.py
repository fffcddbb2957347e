"""Tuning and compiling many problems on an executor. The caller stores each result as it arrives."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, as_completed, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from ckbuilder.backends import CodeObject, compile_kernel
from ckbuilder.backends.compilation import source_digest
from ckbuilder.backends.service import compile_pool
from ckbuilder.binding import Arguments, Bound, bind
from ckbuilder.errors import ArgumentError, CkBuilderError, CompilerError, ProblemFileError
from ckbuilder.families import rank
from ckbuilder.kernel import Kernel
from ckbuilder.problem import Entry, Problem, parse_problem
from ckbuilder.reference.shapes import Form
from ckbuilder.selection import Choice, choose, winners
from ckbuilder.selection.keys import key_of
from ckbuilder.selection.winners import Winner
from ckbuilder.targets import Target, parse_target
from ckbuilder.tuning import trials
from ckbuilder.tuning.bundle import Bundle
from ckbuilder.tuning.declared import dense_arguments, usual_form, with_open_sizes

Problems: TypeAlias = Iterable[Problem | Entry | Mapping[str, Any]]
_MAX_UNITS = 4096


@dataclass(frozen=True)
class Outcome:
    """What `tune` or `compile` did with one problem."""

    problem: Problem
    kernel: str = ""
    failure: str = ""
    microseconds: float | None = None
    """From `tune`: the winner's time. The next is that of the choice that is made without tuning."""
    default_microseconds: float | None = None
    rejected: tuple[str, ...] = ()
    """From `tune`: candidates that failed to compile or gave a wrong result."""


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, CkBuilderError) else f"{type(error).__name__}: {error}"


def _descriptors(problems: Problems) -> list[Problem]:
    if isinstance(problems, str | Mapping | Problem) or not isinstance(problems, Iterable):
        raise ArgumentError(f"problems: expected a list of descriptors or entries; got {type(problems).__name__}")
    bare = (each.problem if isinstance(each, Entry) else each for each in problems)
    return [each if isinstance(each, Problem) else parse_problem(each) for each in bare]


def _executor(executor: Executor | None, stack: ExitStack) -> Executor:
    if not isinstance(executor, Executor | None):
        raise ArgumentError(f"executor: expected a concurrent.futures.Executor; got {type(executor).__name__}")
    return executor or stack.enter_context(compile_pool())


def _cancel(jobs: Iterable[Future[Any]]) -> None:
    """The caller's executor outlives the batch, so an interrupted batch must take its queued jobs off it."""
    for job in jobs:
        job.cancel()


def _in_order(problems: Sequence[Problem], outcomes: Iterable[Outcome]) -> list[Outcome]:
    found = {outcome.problem: outcome for outcome in outcomes}
    return [found[problem] for problem in problems]


def _worker_target(named: Target | None) -> Target:
    return trials.local_device(named)[0]


def _tuned_call(problem: Problem, target: Target, open_sizes: bool) -> tuple[Bound, Arguments]:
    arguments = dense_arguments(problem, target, usual_form(problem))
    return bind(with_open_sizes(problem) if open_sizes else problem, target.fp8, arguments), arguments


def _prepare(problem: Problem, target: Target, open_sizes: bool) -> None:
    bound, _ = _tuned_call(problem, target, open_sizes)
    trials.compile_all(bound, target, trials.leading(bound, target))


def _measure(problem: Problem, named: Target | None, open_sizes: bool) -> Winner:
    target, device = trials.local_device(named)
    return trials.measure(*_tuned_call(problem, target, open_sizes), target, device)


def _tuned(problem: Problem, winner: Winner) -> Outcome:
    return Outcome(problem, winner.kernel, "", winner.microseconds, winner.default_microseconds, winner.rejected)


def tune_each(
    problems: Sequence[Problem],
    target: str | None,
    open_sizes: bool,
    executor: Executor | None,
    compilers: Executor | None = None,
) -> Iterator[Outcome]:
    """One outcome for each distinct problem, as it ends. `compilers` fills this machine's cache ahead of the timing."""
    named = None if target is None else parse_target(target)
    try:
        winners.append(b"")
    except OSError as error:
        raise ProblemFileError(
            f"cannot write the tuning file: {error}. Name another in CKBUILDER_TUNING_FILE"
        ) from None
    with ExitStack() as stack:
        pool = _executor(executor, stack) if executor else None
        resolved = pool.submit(_worker_target, named).result() if pool else _worker_target(named)
        jobs: dict[Future[Any], Problem] = {}
        stack.callback(_cancel, jobs.keys())
        left = []
        for problem in dict.fromkeys(problems):
            try:
                bound, _ = _tuned_call(problem, resolved, open_sizes)
                key = replace(key_of(bound.work), is_open=False)
                stored = winners.find(key, bound.work, resolved, rank(bound.work, resolved))
            except CkBuilderError as error:
                yield Outcome(problem, failure=str(error))
                continue
            if stored or bound.is_empty:
                yield _tuned(problem, stored) if stored else Outcome(problem)
            elif pool:
                jobs[pool.submit(_measure, problem, named, open_sizes)] = problem
            elif compilers:
                jobs[compilers.submit(_prepare, problem, resolved, open_sizes)] = problem
            else:
                left.append(problem)
        if resolved.on_host and not pool:  # Compilers would take the cores that are being timed.
            wait(jobs)
        arrivals = ((jobs[job], job) for job in as_completed(jobs)) if jobs else ((each, None) for each in left)
        for problem, done in arrivals:
            try:
                winner = done.result() if pool and done else _measure(problem, named, open_sizes)
            except Exception as error:
                yield Outcome(problem, failure=describe(error))
            else:
                winners.store(winner)
                yield _tuned(problem, winner)


def tune(
    problems: Problems, target: str | None = None, *, open_sizes: bool = False, executor: Executor | None = None
) -> list[Outcome]:
    """Time each problem's leading candidates, and add the winners to this machine's tuning file.

    With `open_sizes`, the winners are for descriptors that leave these batches and images open, as converted models do.
    Problems that the file has already are not timed again. Each of the executor's workers needs a device to itself.
    """
    descriptors = _descriptors(problems)
    return _in_order(descriptors, tune_each(descriptors, target, open_sizes, executor))


def _compile(kernel: Kernel, target: Target, digest: str) -> CodeObject:
    if source_digest(kernel) != digest:
        raise CompilerError("a worker has other kernel headers: install the same ckbuilder on every machine")
    return compile_kernel(kernel, target)


def _calls(problem: Problem, target: Target) -> list[tuple[Choice, Arguments]]:
    forms: list[Form] = [usual_form(problem), "list"]
    every = [dense_arguments(problem, target, form) for form in dict.fromkeys(forms)]
    return [(choose(bind(problem, target.fp8, each), target, ranking=winners.ranked), each) for each in every]


def compile_each(
    problems: Sequence[Problem], target: str, out: str | os.PathLike[str], units: int | None, executor: Executor | None
) -> Iterator[Outcome]:
    """One outcome for each distinct problem."""
    resolved = replace(parse_target(target), features="")  # Code for a bare name runs whatever the features.
    if units is not None:
        if type(units) is not int or not 1 <= units <= _MAX_UNITS:
            raise ArgumentError(f"units: expected a whole number from 1 to {_MAX_UNITS}; got {units!r}")
        resolved = replace(resolved, multiprocessors=units)
    with ExitStack() as stack:
        pool = _executor(executor, stack)
        try:
            Path(out).mkdir(parents=True, exist_ok=True)
        except (OSError, TypeError) as error:
            raise ArgumentError(f"out: expected a folder to write; {error}") from None
        bundle = Bundle(out)
        jobs: dict[Kernel, Future[CodeObject]] = {}
        stack.callback(_cancel, jobs.values())
        left = []
        for problem in dict.fromkeys(problems):
            try:
                calls = _calls(problem, resolved)
                kernels = [kernel for choice, _ in calls for kernel in choice.kernels]
            except CkBuilderError as error:
                yield Outcome(problem, failure=str(error))
                continue
            if bundle.has(calls):
                yield Outcome(problem, calls[0][0].candidate.name)
                continue
            left.append((problem, calls, kernels))
            for kernel in kernels:
                if kernel not in jobs:
                    jobs[kernel] = pool.submit(_compile, kernel, resolved, source_digest(kernel))
        for problem, calls, kernels in left:
            try:
                bundle.add(calls, {kernel: jobs[kernel].result() for kernel in kernels})
            except Exception as error:
                yield Outcome(problem, failure=describe(error))
            else:
                yield Outcome(problem, calls[0][0].candidate.name)


def compile(
    problems: Problems,
    target: str,
    out: str | os.PathLike[str],
    *,
    units: int | None = None,
    executor: Executor | None = None,
) -> list[Outcome]:
    """Compile the problems into the bundle `out`, for `build(bundle=out)`. Needs no GPU.

    `units` is the device's count of compute units, where that is not its architecture's usual one.
    """
    descriptors = _descriptors(problems)
    return _in_order(descriptors, compile_each(descriptors, target, out, units, executor))
