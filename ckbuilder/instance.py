"""The instance: finds the prepared call for its arguments' signature, and launches it."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from ckbuilder.backends import (
    LIBRARIES,
    Device,
    ForeignArrayFound,
    Importer,
    Library,
    Resources,
    compile_kernels,
    current_device,
    start_kernels,
    stream_handle,
)
from ckbuilder.backends.compilation import poll_for_kernels
from ckbuilder.backends.service import Poll
from ckbuilder.binding import Arguments, Bound, Reader, bind
from ckbuilder.binding.reader import split_signature
from ckbuilder.bounded import put_bounded
from ckbuilder.errors import ArgumentError, CkBuilderError
from ckbuilder.families.base import Candidate
from ckbuilder.index.trace import Replay
from ckbuilder.problem import Problem
from ckbuilder.runtime.call import Call
from ckbuilder.selection import Choice, choose
from ckbuilder.selection.background import start_planning
from ckbuilder.selection.keys import key_of
from ckbuilder.selection.plan_cache import MAX_CLASSES, ClassEntry, choose_for_class
from ckbuilder.selection.winners import covering, has_lines, ranked, stored_count
from ckbuilder.targets import Target
from ckbuilder.tuning.bundle import Bundle
from ckbuilder.tuning.declared import bind_expected, dense_arguments
from ckbuilder.tuning.trials import tune_call, tune_declared

# An instance keeps this many prepared calls, with this many arrays in all. Their compiled kernels stay cached.
MAX_CALLS = 1024
MAX_ARRAYS = 2**15
_MAX_KINDS = 64
"""The signatures, apart from their sizes, for which an instance keeps classes."""
_FREE_LOANS = 100
"""After a compilation in the background, so many calls that can borrow an adjacent class's kernels start no other.

Their own would save microseconds a call, while compiling them slows the program by milliseconds.
"""

_Described: TypeAlias = tuple[Arguments, Library, Device]


class _Pending(NamedTuple):
    """A call whose plan or kernels are being made in the background.

    An instance has one at a time. So every layer of a model gets its first kernels before any layer its second, and
    those can then serve the adjacent size classes too.
    """

    has_finished: Poll
    signature: tuple[Hashable, ...]
    described: _Described


class Instance:
    """A problem that is ready to run. `ConvolutionBuilder.build` makes one."""

    def __init__(
        self,
        problem: Problem,
        target: Target | None,
        wanted: Candidate | None,
        tune: bool = False,
        bundle: Bundle | None = None,
    ) -> None:
        self.problem = problem
        self._target, self._wanted, self._reader = target, wanted, Reader(problem)
        self._tune, self._bundle = tune, bundle
        self._calls: dict[Hashable, Call] = {}
        self._classes: dict[Hashable, list[tuple[Replay, Call]]] = {}
        self._latest: Choice | None = None
        self._pending: _Pending | None = None
        self._free_loans = 0

    def run(self, /, *operands: Any, out: Any = None, stream: Any = None, workspace: Any = None, **named: Any) -> Any:
        """Compute the result, asynchronously on the arrays' current stream or on `stream`, and return it.

        Operands are (x, w), (dy, w) for backward data, (x, dy) for backward weight, (a, b), (columns,) or (image,).
        The other keywords are the expressions' names, `offsets` for packed groups and `accumulate` for column to image.
        A causal convolution takes (x, w) or (x, w, dy), and its `arrays` as keywords.
        Several results come as a tuple, such as (y, mean, variance). `out` is then the first, or a tuple of all.
        """
        try:
            call, addresses, numbers = self._prepare(operands, out, named, True, stream)
            scratch = None if workspace is None else call.check_workspace(workspace, addresses)
        except ForeignArrayFound:
            pass  # The call is repeated outside this handler, so that its errors are not chained to this one.
        else:
            for name in self._reader.written:
                if library := LIBRARIES.get(type(named[name])):
                    library.mark_written(named[name])
            if stream is None:
                return call.run(addresses, numbers, out, scratch, call.current_stream())
            handle = stream_handle(stream, "stream")
            with call.library.on_stream(handle, call.device):
                return call.run(addresses, numbers, out, scratch, handle)

        importer = Importer(stream)
        operands, out_view, named = self._reader.map_arrays(importer.view, operands, out, named)
        workspace = importer.view(workspace, "workspace")
        with importer.launching():
            result = self.run(*operands, out=out_view, stream=stream, workspace=workspace, **named)
        if out is None:
            return result
        return (out, *result[1:]) if isinstance(result, tuple) and not isinstance(out, list | tuple) else out

    def check(
        self, /, *operands: Any, out: Any = None, stream: Any = None, workspace: Any = None, **named: Any
    ) -> None:
        """Raise what `run` would raise for these arguments. Nothing is compiled or launched."""
        importer = Importer(stream)
        call, addresses, _ = self._prepare(*self._reader.map_arrays(importer.view, operands, out, named))
        if workspace is not None:
            call.check_workspace(importer.view(workspace, "workspace"), addresses)

    def workspace_size(self, /, *operands: Any, out: Any = None, **named: Any) -> int:
        """Bytes of workspace that `run` needs for these arguments; with none, for dense arrays of the declared sizes.

        The expressions' names may be left out, and then count as numbers.
        """
        if not operands and self._expected.bound.is_declared:
            return int(self._expected.plan.workspace_bytes)
        named = dict.fromkeys(self._reader.names, 1.0) | named
        call, _, _ = self._prepare(*self._reader.map_arrays(Importer(None).view, operands, out, named))
        return call.workspace_bytes

    # What follows describes the latest call or, before any, the declared sizes.

    @property
    def target(self) -> str:
        return (self._latest.target if self._latest else self._listed_for).name

    def kernel_names(self) -> list[str]:
        """The kernels, in launch order."""
        return self._shown.names

    @property
    def configuration(self) -> dict[str, Any]:
        choice = self._shown
        return {"family": choice.candidate.family, "target": choice.target.name, **choice.candidate.settings}

    @property
    def source(self) -> str:
        """The generated C++ of each kernel. The headers that it includes are in `kernel_src`."""
        return "\n".join(kernel.source for kernel in self._shown.kernels)

    @property
    def resources(self) -> tuple[Resources, ...]:
        """Registers, spills and shared memory of each kernel."""
        choice = self._shown
        return tuple(code.resources for code in compile_kernels(choice.kernels, choice.target))

    def __repr__(self) -> str:
        return f"<ckbuilder.Instance on {self.target}: {' then '.join(self.kernel_names())}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Instance, (self.problem, self._target, self._wanted, self._tune, self._bundle)

    @property
    def _shown(self) -> Choice:
        return self._latest or self._expected

    @property
    def _listed_for(self) -> Target:
        return self._target or current_device().target

    @cached_property
    def _expected(self) -> Choice:
        """The choice for dense arrays of the declared sizes."""
        target = self._listed_for
        bound = bind_expected(self.problem, target)
        if not bound.is_declared:
            return choose(bound, target, self._wanted, ranked)
        return self._choose(bound, dense_arguments(self.problem, target, "list"), target, compiles=True)[0]

    def _choose(
        self, bound: Bound, arguments: Arguments, target: Target, compiles: bool
    ) -> tuple[Choice, Replay | None]:
        if self._bundle:
            return self._bundle.choose(bound, arguments, target, compiles), None
        return choose_for_class(bound, arguments, target, self._wanted)

    def _compile_ahead(self, wait: bool) -> None:
        if wait and self._tune and bind(self.problem, self._listed_for.fp8).is_declared:
            tune_declared(self.problem, self._target)
        if (wait or not self._bundle) and self._expected.bound.is_declared:
            (compile_kernels if wait else start_kernels)(self._expected.kernels, self._expected.target)

    def _prepare(
        self,
        operands: tuple[Any, ...],
        out: Any,
        named: dict[str, Any],
        runs: bool = False,
        stream: Any = None,
        is_new: bool = False,
    ) -> tuple[Call, list[int], list[float]]:
        """The hot path. A call with a known signature only has its addresses checked for overlap.

        That is skipped if the caller has just allocated `out`, so that it `is_new`. Such a caller keeps the call too.
        """
        signature, addresses, numbers = self._reader.read(operands, out, named)
        call = self._calls.get(signature)
        if call is None:
            call, is_cacheable = self._resized_call(signature), not is_new
            if call is None:
                described = self._reader.describe(operands, out, named)
                call, is_cacheable = self._new_call(signature, described, runs, stream)
            if is_cacheable:
                limit = max(min(MAX_CALLS, MAX_ARRAYS // len(addresses)), 1)
                put_bounded(self._calls, signature, call, limit)
        if (out is not None or self._reader.written) and not is_new:
            call.check_out(addresses)
        self._latest = call.choice
        return call, addresses, numbers

    def _start(self, operands: tuple[Any, ...], out: Any, named: dict[str, Any], waits: bool) -> Call | None:
        """Starts what a call needs in the background. Returns the call if it can run at once, or if the caller `waits`.

        Calling this again is the way to poll. A failure counts as finished, and is left for the call to raise.
        """
        signature, _, _ = self._reader.read(operands, out, named)
        try:
            is_busy = not waits and not self._finish_pending()
        except CkBuilderError:  # The cause may lie in the other call's sizes. If not, this call now meets it too.
            is_busy, waits = False, True
        call = self._calls.get(signature) or self._resized_call(signature)
        if call and call.is_loaded:
            return call
        if waits:
            call = call or self._prepare(operands, out, named)[0]
            start_kernels(call.choice.kernels, call.choice.target)
            return call
        if is_busy:
            return None
        if call is None and self._free_loans and self._resized_call(signature, borrows=True):
            self._free_loans -= 1
            return None
        arguments, _, device = described = self._reader.describe(operands, out, named)
        poll = None
        if call is None:
            poll = start_planning(ClassEntry.of(self.problem, arguments, self._target_on(device), self._wanted))
        if poll is None:
            call = call or self._prepare(operands, out, named)[0]
            poll = poll_for_kernels(call.choice.kernels, call.choice.target)
            if poll():
                return call
        self._pending = _Pending(poll, signature, described)
        return None

    def _finish_pending(self) -> bool:
        """Says whether the background is free. It loads what has finished there, so that other sizes can borrow it."""
        if pending := self._pending:
            if not pending.has_finished():
                return False
            self._pending, self._free_loans = None, _FREE_LOANS
            (self._resized_call(pending.signature) or self._new_call(pending.signature, pending.described)[0]).load()
        return True

    def _has_winner(self, operands: tuple[Any, ...], out: Any, named: dict[str, Any]) -> bool:
        """Whether the tuning file has a line for this call."""
        if not has_lines():
            return False
        arguments, _, device = self._reader.describe(operands, out, named)
        target = self._target_on(device)
        return bool(covering(key_of(bind(self.problem, target.fp8, arguments).work), target))

    def _borrowed_call(self, operands: tuple[Any, ...], out: Any, named: dict[str, Any]) -> Call | None:
        """A call that can run at once, on the kernels of an adjacent size class."""
        return self._resized_call(self._reader.read(operands, out, named)[0], borrows=True)

    def _resized_call(self, signature: tuple[Hashable, ...], borrows: bool = False) -> Call | None:
        """The call for new sizes, if they are of a class that has been planned for."""
        if split := split_signature(signature):
            kind, sizes = split
            for replay, call in self._classes.get((kind, stored_count()), ()):
                if (call.is_loaded or not borrows) and (replayed := replay(*sizes, ignores_hints=borrows)):
                    return call.resized(sizes, *replayed)
        return None

    def _new_call(
        self, signature: tuple[Hashable, ...], described: _Described, runs: bool = False, stream: Any = None
    ) -> tuple[Call, bool]:
        """Prepares a call, and says whether to cache it.

        It is not cached if a later call still has to tune, or to compile what a bundle lacks.
        """
        arguments, library, device = described
        target = self._target_on(device)
        bound = bind(self.problem, target.fp8, arguments)
        is_cacheable = runs or not (self._tune or self._bundle)
        if self._tune and runs:
            streams = {library.current_stream(device)(), *([] if stream is None else [stream_handle(stream, "stream")])}
            if any(map(device.is_capturing, streams)):
                is_cacheable = False
            else:
                tune_call(bound, arguments, target, device)
        choice, replay = self._choose(bound, arguments, target, compiles=runs)
        call = Call(choice, arguments, library, device)
        if replay and is_cacheable and (split := split_signature(signature)):
            key = split[0], stored_count()
            put_bounded(self._classes, key, [(replay, call), *self._classes.get(key, ())][:MAX_CLASSES], _MAX_KINDS)
        return call, is_cacheable

    def _target_on(self, device: Device) -> Target:
        named, own = self._target, device.target
        if named is None:
            return own
        if named.on_host and device.is_host:
            return named
        if target := named.on_device(own):
            return target
        where = "the CPU" if named.on_host else f"a GPU that is {named.arch}"
        raise ArgumentError(
            f"{self._reader.operands[0]}: target={named.name!r} runs arrays on {where}; got arrays on {device} "
            f"({own.name}). Move them, or build with target=None"
        )
