"""Checks and times a call's leading candidates, on random arrays that are laid out as the call's own."""

import math
import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ckbuilder.backends import CPU, Device, compile_kernels, current_device, library_of
from ckbuilder.binding import Arguments, Bound, Given, Reader, bind
from ckbuilder.binding.arguments import Argument, arrays_in
from ckbuilder.errors import ArgumentError, CkBuilderError, DeviceError, UnsupportedProblem
from ckbuilder.families import rank
from ckbuilder.families.base import Candidate
from ckbuilder.problem import Problem
from ckbuilder.reference import Arrays, Case, CupyArrays, TorchArrays, arrays_for, make_case
from ckbuilder.reference.random_case import Kind
from ckbuilder.reference.timing import rotate, time_calls
from ckbuilder.runtime.call import Call
from ckbuilder.selection import Choice, choose
from ckbuilder.selection.keys import key_of
from ckbuilder.selection.winners import Winner, bare_name, find, store
from ckbuilder.targets import Target
from ckbuilder.tuning.declared import declare, dense_arguments, usual_form

MAX_TRIALS = 8
_HOPELESS = 4  # A candidate whose estimate is this many times the default's is not tried.
_NOISE = 0.01  # The default stays unless it loses by more.

_timing_lock = threading.RLock()  # Two timings at once would spoil each other.
os.register_at_fork(after_in_child=_timing_lock._at_fork_reinit)  # type: ignore[attr-defined]


def leading(bound: Bound, target: Target, candidates: Sequence[Candidate] = ()) -> list[Candidate]:
    """The default first. The rest are cheap by the cost model, and get a discount for being unlike those before."""
    candidates = candidates or rank(bound.work, target)
    chosen = [choose(bound, target, ranking=lambda *_: candidates).candidate]
    limit = _HOPELESS * (chosen[0].cost or math.inf)
    left = [each for each in candidates[1:] if each.refusal is None and (each.cost or 0) <= limit]

    def price(candidate: Candidate) -> float:
        kin = (each.settings for each in chosen if each.family == candidate.family)
        differences = (sum(each.get(name) != value for name, value in candidate.settings.items()) for each in kin)
        return (candidate.cost or 0) / (1 + 0.15 * min((min(count, 3) for count in differences), default=10))

    while left and len(chosen) < MAX_TRIALS:
        chosen.append(min(left, key=price))
        left.remove(chosen[-1])
    return chosen


def compile_all(bound: Bound, target: Target, candidates: Sequence[Candidate]) -> None:
    """Fills the cache on all cores. A failure shows again when its candidate is tried."""
    with suppress(CkBuilderError):
        compile_kernels([kernel for each in candidates for kernel in Choice(bound, target, each).kernels], target)


def local_device(named: Target | None) -> tuple[Target, Device]:
    """Where a target is timed in this process, and the target as that device has it."""
    if named and named.on_host:
        return named, CPU
    device = current_device()
    own = device.target
    if named is None:
        return own, device
    if target := named.on_device(own):
        return target, device
    raise DeviceError(f"target: tuning for {named.name} needs that GPU; the current device is {device} ({own.name})")


def _arrays(target: Target) -> Arrays:
    prefers_cupy = not target.on_host and "cupy" in sys.modules and "torch" not in sys.modules
    return CupyArrays() if prefers_cupy else arrays_for(target)


def _make_current(arrays: Arrays, device: Device) -> AbstractContextManager[Any]:
    if device.is_host:
        return nullcontext()
    make = arrays.xp.cuda.device if isinstance(arrays, TorchArrays) else arrays.xp.cuda.Device
    scope: AbstractContextManager[Any] = make(device.index)
    return scope


def _bits(arrays: Arrays, array: Any) -> Any:
    return array.view(arrays.dtype(f"int{8 * array.itemsize}"))


def _like(arrays: Arrays, value: Any, model: Argument | None) -> Any:
    """The same values, with their axes in the order that the model's have in memory."""
    if isinstance(value, list) and isinstance(model, list):
        return [_like(arrays, *pair) for pair in zip(value, model, strict=True)]
    if not isinstance(model, Given) or getattr(value, "shape", None) != model.shape:
        return value
    order = sorted(range(len(model.shape)), key=lambda axis: -abs(model.strides[axis]))
    if order == sorted(order):
        return value
    stored = arrays.zeros(tuple(model.shape[axis] for axis in order), f"int{8 * value.itemsize}")
    made = arrays.permute(stored, [order.index(axis) for axis in range(len(order))])
    made[...] = _bits(arrays, value)
    return made.view(value.dtype)


class _Trials:
    def __init__(self, bound: Bound, arguments: Arguments, target: Target, arrays: Arrays) -> None:
        self.problem, self.target, self.arrays, self.arguments = bound.work.problem, target, arrays, arguments
        kinds: dict[str, Kind] = {}
        for name, argument in arguments.named.items():
            given = arrays_in(argument)
            kinds[name] = "number" if not given else "vector" if len(given[0].shape) < 2 else "array"
        declared, form = declare(bound, arguments)
        self.case: Case = make_case(declared, target.name, arrays=arrays, form=form, kinds=kinds)
        self.inputs = [
            (
                tuple(map(partial(_like, arrays), operands, arguments.operands)),
                {name: _like(arrays, value, arguments.named.get(name)) for name, value in named.items()},
            )
            for operands, named in rotate(arrays, (self.case.operands, self.case.arguments))
        ]
        if self.case.written():  # The case has to judge the copies that the trials write.
            self.case = replace(self.case, arguments=self.inputs[0][1])
        self._right: list[Any] | None = None

    def time(self, candidate: Candidate) -> float:
        """Microseconds. Raises if the result is wrong."""
        out = _like(self.arrays, self.case.blank(), self.arguments.out)
        run = self._runner(candidate, out)
        run(self.inputs[0])
        bits = [_bits(self.arrays, each) for each in (*self.case.as_list(out), *self.case.written())]
        # Candidates that sum in the same order agree to the bit, which saves the slow reference.
        if self._right is None or not all(bool((x == y).all()) for x, y in zip(bits, self._right, strict=True)):
            if complaint := self.case.compare(out).complaint:
                raise CkBuilderError(complaint)
            self._right = [each + 0 for each in bits]
        return time_calls(self.arrays, run, self.inputs)

    def _runner(self, candidate: Candidate, out: Any) -> Callable[[Any], object]:
        reader, (operands, named) = Reader(self.problem), self.inputs[0]
        arguments, library, device = reader.describe(operands, out, named)
        choice = choose(bind(self.problem, self.target.fp8, arguments), self.target, candidate)
        call = Call(choice, arguments, library, device)

        def run(inputs: Any) -> object:
            _, addresses, numbers = reader.read(inputs[0], out, inputs[1])
            return call.run(addresses, numbers, out, None, call.current_stream())

        return run


def time_candidates(
    bound: Bound, arguments: Arguments, target: Target, device: Device, candidates: Sequence[Candidate]
) -> tuple[dict[int, float], dict[str, CkBuilderError]]:
    """The microseconds of the candidates that give the right result, by index, and the others' errors, by name."""
    arrays = _arrays(target)
    times: dict[int, float] = {}
    errors: dict[str, CkBuilderError] = {}
    with _timing_lock, _make_current(arrays, device):
        trials = _Trials(bound, arguments, target, arrays)
        for index, candidate in enumerate(candidates):
            try:
                times[index] = trials.time(candidate)
            except CkBuilderError as error:
                errors[candidate.name] = error
    return times, errors


def check_usable(target: Target, device: Device) -> None:
    """Raises if a kernel's fault has left the GPU unable to run any other."""
    arrays = _arrays(target)
    try:
        with _make_current(arrays, device):
            arrays.zeros((1,)).tolist()
    except RuntimeError as error:
        raise DeviceError(f"the GPU is unusable: {error}") from None


def measure(
    bound: Bound, arguments: Arguments, target: Target, device: Device, listed: Sequence[Candidate] = ()
) -> Winner:
    candidates = leading(bound, target, listed)
    compile_all(bound, target, candidates)
    times, errors = time_candidates(bound, arguments, target, device, candidates)
    if not times:
        name, first = next(iter(errors.items()))
        raise type(first)(f"tuning found no candidate that works; {name}: {first}")
    best = min(times, key=lambda index: times[index] * (1 + _NOISE * bool(index)))
    key, winner = key_of(bound.work), candidates[best]
    return Winner(
        version=1,
        target=bare_name(target),
        units=target.multiprocessors,
        call=key.call,
        sizes=tuple(map(int, key.sizes)),
        family=winner.family,
        settings=winner.settings,
        kernel=winner.name,
        microseconds=float(f"{times[best]:.4g}"),
        default_microseconds=float(f"{times[0]:.4g}") if 0 in times else None,
        rejected=tuple(
            f"{name}: {str(error).splitlines()[0]}"
            for name, error in errors.items()
            if not isinstance(error, UnsupportedProblem)  # It fits the call, but not the arrays that stood in.
        ),
    )


def _tune(bound: Bound, arguments: Arguments, target: Target, device: Device) -> None:
    listed = rank(bound.work, target)
    with _timing_lock:  # Another thread may store this very winner meanwhile.
        if not bound.is_empty and find(key_of(bound.work), bound.work, target, listed) is None:
            winner = measure(bound, arguments, target, device, listed)
            store(winner)
            for reason in winner.rejected:
                warnings.warn(f"tuning rejected {reason}", stacklevel=2)


def tune_call(bound: Bound, arguments: Arguments, target: Target, device: Device) -> None:
    """Stores a winner for the call. If its trials cannot run, as when they find no memory, the call still can."""
    try:
        _tune(bound, arguments, target, device)
    except (MemoryError, RuntimeError, ArgumentError, DeviceError, UnsupportedProblem) as error:
        warnings.warn(f"could not tune, so the default kernel runs: {error}", stacklevel=2)


def tune_declared(problem: Problem, named: Target | None) -> None:
    """During a capture this is left to the first call after it."""
    target, device = local_device(named)
    stream = library_of(_arrays(target).zeros((0,)), "").current_stream(device)()
    if not device.is_capturing(stream):
        arguments = dense_arguments(problem, target, usual_form(problem))
        bound = bind(problem, target.fp8, arguments)
        _tune(bound, arguments, target, device)
