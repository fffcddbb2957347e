"""The instance: finds the prepared call for its arguments' signature, and launches it."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any

from ckbuilder.backends import (
    Device,
    ForeignArrayFound,
    Importer,
    Resources,
    compile_kernels,
    current_device,
    stream_handle,
)
from ckbuilder.binding import Reader, bind
from ckbuilder.call import Call
from ckbuilder.errors import ArgumentError
from ckbuilder.families.base import Candidate
from ckbuilder.index.work import Work
from ckbuilder.problem import Problem
from ckbuilder.selection import Choice, choose
from ckbuilder.targets import Target
from ckbuilder.tuning.bundle import Bundle
from ckbuilder.tuning.choices import choose_declared
from ckbuilder.tuning.declared import bind_expected, dense_arguments
from ckbuilder.tuning.trials import tune_call, tune_declared
from ckbuilder.tuning.winners import ranked

# An instance drops its prepared calls when they, or their arrays, reach these counts. Compiled kernels stay cached.
MAX_CALLS = 1024
MAX_ARRAYS = 2**15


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
        self._arrays_held = 0
        self._latest: Choice | None = None
        self._declared: Work | None = None

    def run(self, /, *operands: Any, out: Any = None, stream: Any = None, workspace: Any = None, **named: Any) -> Any:
        """Compute the result, asynchronously on the arrays' current stream or on `stream`, and return it.

        Operands are (x, w), (dy, w) for backward data, (x, dy) for backward weight, (a, b), (columns,) or (image,).
        The other keywords are the expressions' names, `offsets` for packed groups and `accumulate` for column to image.
        """
        try:
            call, addresses, numbers = self._prepare(operands, out, named, True, stream)
            scratch = None if workspace is None else call.check_workspace(workspace, addresses)
        except ForeignArrayFound:
            pass  # The call is repeated outside this handler, so that its errors are not chained to this one.
        else:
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
        return result if out is None else out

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
        wanted = self._wanted and replace(self._wanted, _plan=None)
        return Instance, (self.problem, self._target, wanted, self._tune, self._bundle)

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
        if self._bundle and bound.is_declared:
            return self._bundle.choose(bound, dense_arguments(self.problem, target, "list"), target, compiles=True)
        if bound.is_declared and not self._wanted:
            self._declared = bound.work
            return choose_declared(bound, target)
        return choose(bound, target, self._wanted, ranked)

    def _compile_ahead(self) -> None:
        if self._tune and bind(self.problem, self._listed_for.fp8).is_declared:
            tune_declared(self.problem, self._target)
        if self._expected.bound.is_declared:
            compile_kernels(self._expected.kernels, self._expected.target)

    def _prepare(
        self, operands: tuple[Any, ...], out: Any, named: dict[str, Any], runs: bool = False, stream: Any = None
    ) -> tuple[Call, list[int], list[float]]:
        """The hot path. A call with a known signature only has its addresses checked for overlap."""
        signature, addresses, numbers = self._reader.read(operands, out, named)
        call = self._calls.get(signature)
        if call is None:
            call, is_cacheable = self._new_call(operands, out, named, runs, stream)
            if len(self._calls) >= MAX_CALLS or self._arrays_held >= MAX_ARRAYS:
                self._calls, self._arrays_held = {}, 0
            if is_cacheable:
                self._calls[signature] = call
                self._arrays_held += len(addresses)
        if out is not None:
            call.overlaps.check(addresses)
        self._latest = call.choice
        return call, addresses, numbers

    def _new_call(
        self, operands: tuple[Any, ...], out: Any, named: dict[str, Any], runs: bool, stream: Any
    ) -> tuple[Call, bool]:
        """Prepares a call, and says whether to cache it.

        It is not cached if a later call still has to tune, or to compile what a bundle lacks.
        """
        arguments, library, device = self._reader.describe(operands, out, named)
        target = self._target_on(device)
        bound = bind(self.problem, target.fp8, arguments)
        if self._bundle:
            return Call(self._bundle.choose(bound, arguments, target, runs), arguments, library, device), runs
        if self._tune and runs:
            streams = {library.current_stream(device)(), *([] if stream is None else [stream_handle(stream, "stream")])}
            if not any(map(device.is_capturing, streams)):
                return Call(tune_call(bound, arguments, target, device), arguments, library, device), True
        is_expected = bound.work == self._declared
        choice = choose_declared(bound, target) if is_expected else choose(bound, target, self._wanted, ranked)
        return Call(choice, arguments, library, device), not self._tune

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
