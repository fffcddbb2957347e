"""The instance: reads a call's arguments, finds the prepared call for their kind, and launches it."""

import numbers
import struct
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from ckbuilder.backends import LIBRARIES, Device, Resources, adopt, compile_kernels, library_of, stream_handle
from ckbuilder.binding import Arguments, Bound, Given, bind, keyword_names, operand_names
from ckbuilder.binding.arguments import Argument
from ckbuilder.binding.storage import names_of
from ckbuilder.call import Call, Choice
from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.families.base import Candidate
from ckbuilder.index.tensors import Scalar
from ckbuilder.kernel import Kernel
from ckbuilder.overlap import Overlaps, check_distinct_elements
from ckbuilder.problem import DataType, Problem
from ckbuilder.problem.spelling import suggest
from ckbuilder.selection import select
from ckbuilder.targets import Target

MOST_CALLS = 256
"""Kinds of call that an instance keeps prepared. Compiled kernels outlive them."""
_LARGEST_FLOAT = struct.unpack("<f", b"\xff\xff\x7f\x7f")[0]


class Instance:
    """A problem that is ready to run. `ConvolutionBuilder.build` makes one."""

    def __init__(self, problem: Problem, target: Target | None, wanted: Candidate | None) -> None:
        self.problem = problem
        self._target, self._wanted = target, wanted
        self._operands, self._names = operand_names(problem), keyword_names(problem)
        self._keeps_integers = problem.dtype is DataType.INT8
        self._calls: dict[Hashable, Call] = {}
        self._latest: Choice

    def run(self, /, *operands: Any, out: Any = None, stream: Any = None, workspace: Any = None, **named: Any) -> Any:
        """Compute the result, asynchronously on the arrays' current stream or on `stream`, and return it.

        Operands are (x, w), (dy, w) for backward data, (x, dy) for backward weight, (a, b), (columns,) or (image,).
        The other keywords are the expressions' names, `offsets` for packed groups and `accumulate` for column to image.
        """
        call, addresses, scalars = self._prepare(operands, out, named)
        buffer = None if workspace is None else self._workspace(call, workspace, addresses)
        if stream is None:
            return self._launch(call, addresses, scalars, out, call.current_stream(), buffer)
        handle = stream_handle(stream, "stream")
        with call.library.on_stream(handle, call.device):
            return self._launch(call, addresses, scalars, out, handle, buffer)

    def check(
        self, /, *operands: Any, out: Any = None, stream: Any = None, workspace: Any = None, **named: Any
    ) -> None:
        """Raise what `run` would raise for these arguments. Nothing is compiled or launched."""
        call, addresses, _ = self._prepare(operands, out, named)
        if workspace is not None:
            self._workspace(call, workspace, addresses)
        if stream is not None:
            stream_handle(stream, "stream")

    def workspace_size(self, /, *operands: Any, out: Any = None, **named: Any) -> int:
        """Bytes of workspace that `run` needs for these operands; with none, for the declared sizes."""
        if not operands and self._latest.bound.is_declared:
            return self._latest.workspace_bytes
        return self._prepare(operands, out, dict.fromkeys(self._names, 1.0) | named)[0].workspace_bytes

    # What follows describes the latest call or, before any, the declared sizes.

    @property
    def target(self) -> str:
        return self._latest.target.name

    def kernel_names(self) -> list[str]:
        """The kernels, in launch order."""
        return list(self._latest.candidate._kernels)

    @property
    def configuration(self) -> dict[str, Any]:
        candidate = self._latest.candidate
        return {"family": candidate.family, "target": self.target, **candidate.settings}

    @property
    def source(self) -> str:
        """The generated C++ of each kernel. The headers that it includes are in `kernel_src`."""
        return "\n".join(kernel.source for kernel in self._kernels)

    @property
    def resources(self) -> tuple[Resources, ...]:
        """Registers, spills and shared memory of each kernel."""
        return tuple(code.resources for code in compile_kernels(self._kernels, self._latest.target))

    def __repr__(self) -> str:
        return f"<ckbuilder.Instance on {self.target}: {' then '.join(self.kernel_names())}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (
            self.problem,
            self._target,
            self._wanted and replace(self._wanted, _plan=None),
            self._latest.target,
        )

    @property
    def _kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for launch in self._latest.plan.launches))

    def _choose(self, bound: Bound, target: Target) -> Choice:
        return Choice(bound, target, select(bound.work, target, self._wanted))

    def _anticipate(self, bound: Bound, target: Target) -> None:
        self._latest = self._choose(bound, target)
        if bound.is_declared and not bound.is_empty:
            compile_kernels(self._kernels, target)

    def _launch(
        self, call: Call, addresses: list[int], scalars: list[float], out: Any, stream: int, buffer: int | None
    ) -> Any:
        library = call.library
        if out is not None:
            call.launch(addresses, scalars, stream, buffer)
            for array in out if call.is_list else (out,):
                if type(array) in LIBRARIES:
                    LIBRARIES[type(array)].mark_written(array)
        elif call.is_list:
            out = [allocate() for allocate in call.allocators]
            call.launch(addresses + [library.address(array) for array in out], scalars, stream, buffer)
        else:
            out = call.allocators[0]()
            addresses.append(library.address(out))
            call.launch(addresses, scalars, stream, buffer)
        return out

    def _workspace(self, call: Call, workspace: Any, addresses: list[int]) -> int:
        workspace = adopt(workspace, "workspace")
        address = call.check_workspace(workspace, library_of(workspace, "workspace"))
        used = Given("workspace", (call.workspace_bytes,), (1,), Element.INT8, len(addresses))
        Overlaps([*call.arrays, used], {used.slot}, set()).check([*addresses, address])
        return address

    def _prepare(
        self, operands: tuple[Any, ...], out: Any, named: dict[str, Any]
    ) -> tuple[Call, list[int], list[float]]:
        """The hot path. Two calls with one key differ only in their addresses and in the values of their numbers."""
        if len(operands) != len(self._operands):
            raise ArgumentError(f"expected the operands ({', '.join(self._operands)}); got {len(operands)} of them")
        values, accumulate = operands, False
        if named or self._names:
            values, accumulate = self._with_keywords(operands, named)
        if out is not None:
            values = (*values, out)
        addresses: list[int] = []
        scalars: list[float] = []
        key: list[Hashable] = [accumulate, out is None]
        for value in values:
            library = LIBRARIES.get(type(value))
            if library is None:
                key.append(self._read_other(value, addresses, scalars))
            else:
                address, kind = library.inspect(value)
                addresses.append(address)
                key += kind, address & 15
        call = self._calls.get(frozen := tuple(key))
        if call is None:
            call = self._bind(values, out is not None, accumulate, addresses)
            if len(self._calls) >= MOST_CALLS:
                self._calls.clear()
            self._calls[frozen] = call
        if call.overlaps is not None:
            call.overlaps.check(addresses)
        self._latest = call.choice
        return call, addresses, scalars

    def _with_keywords(self, operands: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], bool]:
        own = {"grouped_gemm": ("offsets",), "column_to_image": ("accumulate",)}.get(self.problem.op, ())
        for name in named:
            if name not in self._names and name not in own:
                known = (*self._names, *own, "out", "stream", "workspace")
                raise ArgumentError(f"{name[:80]!r} is not a keyword of this problem; {suggest(name, known)}")
        try:
            values = (*operands, *[named[name] for name in self._names])
        except KeyError as missing:
            raise ArgumentError(
                f"{missing.args[0]}: the problem's expressions name it, and it was not passed"
            ) from None
        offsets, accumulate = named.get("offsets"), named.get("accumulate", False)
        if not isinstance(accumulate, bool | np.bool_):
            raise ArgumentError(f"accumulate: expected True or False; got {type(accumulate).__name__}")
        return values if offsets is None else (*values, offsets), bool(accumulate)

    def _read_other(self, value: Any, addresses: list[int], scalars: list[float]) -> Hashable:
        """A number, a list of arrays, or an array of a type not seen before. `_bind` refuses anything else."""
        if _is_number(value):
            if self._keeps_integers and isinstance(value, numbers.Integral):
                scalars.append(int(value))
                return int if -(2**31) <= int(value) < 2**31 else None
            scalars.append(
                float(value) if abs(value) <= _LARGEST_FLOAT or value != value else np.inf * (1 if value > 0 else -1)
            )
            return float
        keys = []
        for each in value if isinstance(value, list | tuple) else (value,):
            each = adopt(each)
            library = LIBRARIES.get(type(each))
            address, kind = library.inspect(each) if library else (0, None)
            addresses.append(address)
            keys.append((kind, address & 15))
        return (isinstance(value, list | tuple), *keys)

    def _bind(self, values: tuple[Any, ...], has_out: bool, accumulate: bool, addresses: list[int]) -> Call:
        """The slow path, which makes every check."""
        count = len(self._operands) + len(self._names)
        names = (*self._operands, *self._names, *["offsets"] * (len(values) - count - has_out), *["out"] * has_out)
        arrays: list[Given] = []
        homes: list[tuple[Any, Device]] = []
        described: list[Argument] = []

        def describe(value: Any, name: str) -> Given:
            value = adopt(value, name)
            library = library_of(value, name)
            array, address = library.describe(value, name), addresses[len(arrays)] | 16
            if homes and array.device is not homes[0][1]:
                raise ArgumentError(
                    f"{name}: expected an array on {homes[0][1]}, as {arrays[0].name} is; got one on {array.device}"
                )
            alignment = address & -address if all(array.shape) else 16
            arrays.append(Given(name, array.shape, array.strides, array.element, len(arrays), alignment))
            homes.append((library, array.device))
            if has_out and len(described) == len(values) - 1:
                if not array.writable:
                    raise ArgumentError(f"{name}: expected a writable array; got a read-only one")
                check_distinct_elements(arrays[-1])
            return arrays[-1]

        result_slot = 0
        for position, (name, value) in enumerate(zip(names, values, strict=True)):
            if len(self._operands) <= position < count and _is_number(value):
                is_integer = self._keeps_integers and isinstance(value, numbers.Integral)
                if is_integer and not -(2**31) <= int(value) < 2**31:
                    raise ArgumentError(
                        f"{name}: expected an integer that fits int32. Pass a float for fp32 arithmetic"
                    )
                described.append(Scalar(sum(isinstance(each, Scalar) for each in described), is_integer))
            elif isinstance(value, list | tuple):
                described.append([describe(each, f"{name}[{i}]") for i, each in enumerate(value)])
            else:
                described.append(describe(value, name))
            if position < len(values) - has_out:
                result_slot = len(arrays)
        if accumulate and not has_out:
            raise ArgumentError("accumulate: expected out=, the array to add into; got none")
        if not homes:
            raise ArgumentError(f"{names[0]}: expected at least one group; got an empty list")

        library, device = homes[0]
        target = self._target_for(device)
        arguments = Arguments(
            tuple(described[: len(self._operands)]),
            dict(zip(self._names, described[len(self._operands) : count], strict=True)),
            result_slot,
            described[count] if len(values) - has_out > count else None,
            described[-1] if has_out else None,
            accumulate,
        )
        overlaps = None
        if has_out:
            in_place = set(names_of(self.problem, "acc")) - {*names_of(self.problem, "a"), *names_of(self.problem, "b")}
            listed = [arguments.named[name] for name in in_place]
            slots = {
                given.slot
                for each in listed
                for given in (each if isinstance(each, list) else [each])
                if isinstance(given, Given)
            }
            overlaps = Overlaps(arrays, set(range(result_slot, len(arrays))), slots)
        return Call(self._choose(bind(self.problem, target.fp8, arguments), target), library, device, arrays, overlaps)

    def _target_for(self, device: Device) -> Target:
        named, own = self._target, device.target
        if named is None or (named.backend, named.arch) == (own.backend, own.arch):
            return own
        if named.on_host and device.is_host:
            return named
        where = "the CPU" if named.on_host else f"a GPU that is {named.arch}"
        raise ArgumentError(
            f"{self._operands[0]}: target={named.name!r} runs arrays on {where}; got arrays on {device} ({own.name}). "
            "Move them, or build with target=None"
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, np.generic) and value.dtype.kind in "fiubV")


def _revive(problem: Problem, target: Target | None, wanted: Candidate | None, listed: Target) -> Instance:
    instance = Instance(problem, target, wanted)
    instance._latest = instance._choose(bind(problem, listed.fp8), listed)
    return instance
