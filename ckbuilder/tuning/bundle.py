"""Bundles: folders of compiled kernels with all that launching them takes.

Each problem and target has a manifest, which holds whole plans. Running one needs no family, header or compiler, so
only the layout of a launch's parameters has to stay as it is for an old bundle to run.
"""

import json
import os
import platform
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ckbuilder.backends import CodeObject, Resources, compile_kernels
from ckbuilder.backends.compilation import Precompiled, source_digest
from ckbuilder.binding import Arguments, Bound, Given
from ckbuilder.binding.arguments import Argument, arrays_in
from ckbuilder.errors import ArgumentError, CompilerError, ProblemFileError, UnsupportedProblem
from ckbuilder.families.base import Candidate
from ckbuilder.index.tensors import Scalar
from ckbuilder.index.work import Groups
from ckbuilder.kernel import Kernel
from ckbuilder.problem import Problem
from ckbuilder.selection import Choice, choose
from ckbuilder.selection.stored import StoredPlan
from ckbuilder.selection.winners import bare_name, ranked
from ckbuilder.targets import Target

VERSION = 1


class _Code(BaseModel, defer_build=True):
    entry: str
    threads: int
    shared_bytes: int
    cluster: int
    overlaps: bool
    is_long: bool = False
    binary: str
    """Its SHA-256, which also names its file."""
    resources: Resources


class _Call(StoredPlan):
    arguments: str
    """What the plan was made for."""


class _Manifest(BaseModel, defer_build=True):
    units: int
    calls: list[_Call]
    kernels: dict[str, _Code]
    """Each kernel, under the digest of its source."""


def _checksum(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _subject(problem: Problem, target: Target) -> dict[str, Any]:
    name = bare_name(target) + f" on {platform.machine()}" * target.on_host
    return {"target": name, "problem": {"op": problem.op} | problem.model_dump(mode="json", exclude_defaults=True)}


def _steps(given: Given) -> list[int]:
    """The strides that are ever taken."""
    return [step for size, step in zip(given.shape, given.strides, strict=True) if size > 1 and all(given.shape)]


def _describe(bound: Bound, arguments: Arguments) -> str:
    """All that a plan depends on besides the problem. Bundles hold this text, so its wording must not change."""

    def text(argument: Argument) -> str:
        if isinstance(argument, Scalar):
            return "int" if argument.is_integer else "float"
        if isinstance(argument, list):
            return f"[{', '.join(map(text, argument))}]"
        is_dense = _steps(argument) == _steps(Given.dense("", argument.shape, argument.element, 0))
        words = [f"{argument.element.value}({'x'.join(map(str, argument.shape))})"]
        words += [] if is_dense else [f"strides {argument.strides}"]
        return " ".join(words + [f"aligned to {argument.alignment}"] * (argument.alignment < 16))

    parts = [*map(text, arguments.operands), *(f"{name}={text(each)}" for name, each in arguments.named.items())]
    parts += [f"offsets={text(arguments.offsets)}"] if arguments.offsets else []
    if any(" " in text(each) for each in arrays_in(arguments.out)):  # A plain `out` is as good as none.
        parts.append(f"out={text(arrays_in(arguments.out))}")
    parts += ["accumulate=True"] * arguments.accumulate
    table = bound.work.table if isinstance(bound.work, Groups) else None
    return f"{', '.join(parts)}; parameters {bound.work.signature.format}" + (
        f", addresses in columns {table.address_columns}" if table else ""
    )


def _stored_call(choice: Choice, arguments: Arguments) -> _Call:
    return _Call.of(choice, source_digest, arguments=_describe(choice.bound, arguments))


class Bundle:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.path.isdir(folder):
            given = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
            raise ArgumentError(f"bundle: expected a folder that `ckbuilder compile` made; got {given!r}")
        self.folder = Path(folder).absolute()

    def _path(self, subject: dict[str, Any]) -> Path:
        return self.folder / f"{_checksum(subject)[:32]}.json"

    def _manifest(self, problem: Problem, target: Target) -> _Manifest | None:
        subject = _subject(problem, target)
        path = self._path(subject)
        try:
            document = json.loads(path.read_bytes())
            if document["version"] != VERSION:
                raise ValueError(f"it has version {document['version']!r}, and this release reads {VERSION}")
            if document.pop("sha256") != _checksum(document) or {key: document[key] for key in subject} != subject:
                raise ValueError("it was altered")
            return _Manifest.model_validate(document)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise ProblemFileError(f"bundle: cannot use {path}: {error}") from None

    def _kernel(self, code: _Code) -> Kernel:
        path = self.folder / f"{code.binary}.bin"
        try:
            binary = path.read_bytes()
        except OSError as error:
            raise ProblemFileError(f"bundle: cannot use {path}: {error}") from None
        if sha256(binary).hexdigest() != code.binary:
            raise ProblemFileError(f"bundle: cannot use {path}: it was altered")
        fields = code.model_dump(exclude={"binary", "resources"})
        return Precompiled(source=f"// Compiled in {path.name}\n", code=CodeObject(binary, code.resources), **fields)

    def _stored_choice(self, manifest: _Manifest, call: _Call, bound: Bound, target: Target) -> Choice:
        kernels = {digest: self._kernel(manifest.kernels[digest]) for digest in {x.kernel for x in call.launches}}
        return Choice(bound, target, call.candidate(kernels))

    def _find(self, manifest: _Manifest, bound: Bound, arguments: Arguments, target: Target) -> Choice | None:
        described = _describe(bound, arguments)
        for call in manifest.calls:
            if call.arguments == described:
                return self._stored_choice(manifest, call, bound, target)
        for call in manifest.calls:  # Another count of packed rows often takes the same kernels, with other numbers.
            try:
                pinned = Candidate(call.family, call.name, settings=call.settings)
                planned = _stored_call(
                    choose(bound, replace(target, multiprocessors=manifest.units), pinned), arguments
                )
            except UnsupportedProblem:
                continue
            if all(launch.kernel in manifest.kernels for launch in planned.launches):
                return self._stored_choice(manifest, planned, bound, target)
        return None

    def choose(self, bound: Bound, arguments: Arguments, target: Target, compiles: bool) -> Choice:
        """What the bundle lacks is chosen as usual and, if `compiles`, compiled now, so that a failure says why."""
        manifest = self._manifest(bound.work.problem, target)
        if choice := manifest and self._find(manifest, bound, arguments, target):
            return choice
        choice = choose(bound, target, ranking=ranked)
        if compiles and choice.kernels:
            lack = f"the bundle {self.folder} lacks this problem for {bare_name(target)}"
            if manifest:
                known = " and for ".join(f"({call.arguments.partition(';')[0][:300]})" for call in manifest.calls)
                got = _describe(bound, arguments).partition(";")[0][:300]
                lack = f"the bundle {self.folder} has this problem for {known}, but not for ({got})"
            try:
                compile_kernels(choice.kernels, choice.target)
            except CompilerError as error:
                raise CompilerError(f"{lack}, and compiling failed: {error}") from None
            warnings.warn(f"{lack}, so a compiler was needed", stacklevel=2)
        return choice

    def has(self, calls: Sequence[tuple[Choice, Arguments]]) -> bool:
        """Whether one problem's calls are there, whole and just as they would be written now."""
        first = calls[0][0]
        try:
            manifest = self._manifest(first.bound.work.problem, first.target)
            if manifest is None or manifest.calls != [_stored_call(*call) for call in calls]:
                return False
            return all(self._kernel(code) for code in manifest.kernels.values())
        except ProblemFileError:
            return False

    def add(self, calls: Sequence[tuple[Choice, Arguments]], codes: Mapping[Kernel, CodeObject]) -> None:
        """The manifest comes last, so a problem is there whole or not at all."""
        kernels = {}
        for kernel, code in codes.items():
            name = sha256(code.binary).hexdigest()
            self._write(self.folder / f"{name}.bin", code.binary)
            kernels[source_digest(kernel)] = _Code(binary=name, resources=code.resources, **asdict(kernel))
        target = calls[0][0].target
        subject = _subject(calls[0][0].bound.work.problem, target)
        manifest = _Manifest(
            units=target.multiprocessors, calls=[_stored_call(*call) for call in calls], kernels=kernels
        )
        document = {"version": VERSION, **subject, **manifest.model_dump(mode="json")}
        self._write(self._path(subject), json.dumps(document | {"sha256": _checksum(document)}).encode() + b"\n")

    def _write(self, path: Path, data: bytes) -> None:
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".partial-") as folder:
            Path(folder, path.name).write_bytes(data)  # With the usual permissions, which a temporary file lacks.
            Path(folder, path.name).replace(path)
