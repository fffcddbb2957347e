"""The tuning file, and how a call finds its winner there.

The file is JSON lines. Each line stands alone and has its own version, and lines are only ever appended: so no writer
can lose another's result, files merge by concatenation, and a line that a crash tore spoils no other.
"""

import fcntl
import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from ckbuilder.backends import cache_folder
from ckbuilder.backends.code import Stamp, stamps
from ckbuilder.families import rank
from ckbuilder.families.base import Candidate, Settings
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import Dynamic, Value
from ckbuilder.index.work import Convolution, Groups, Work
from ckbuilder.targets import Target

_UNSAVED: dict[Path, bytes] = {}
"""Lines that the disk refused. They serve until the process ends, and go along with the next write."""


class Winner(BaseModel, frozen=True, defer_build=True, allow_inf_nan=False):
    """One line."""

    version: Literal[1]
    target: str
    units: int
    call: str
    sizes: tuple[NonNegativeInt, ...]
    family: str
    settings: Settings
    kernel: str
    microseconds: float
    default_microseconds: float | None
    """Of the cost model's choice; None if that was rejected."""
    rejected: tuple[str, ...] = ()
    """Candidates that failed to compile or gave a wrong result."""

    def among(self, candidates: Sequence[Candidate]) -> Candidate | None:
        usable = (each for each in candidates if each.refusal is None and each.family == self.family)
        return next((each for each in usable if each.settings == self.settings), None)


@dataclass(frozen=True)
class Key:
    """What a winner is for. It tells of the arrays' order in memory, not of the descriptor's layout."""

    call: str
    """Files hold this text, so its wording must not change."""
    sizes: tuple[int, ...]
    """Those that may change from call to call."""
    is_open: bool

    def distance(self, sizes: Sequence[int]) -> float:
        """Infinite outside the size class. Open sizes are of one class if they round up to the same powers of two."""
        if len(sizes) != len(self.sizes) or (tuple(sizes) != self.sizes and not self.is_open):
            return math.inf
        pairs = list(zip(sizes, self.sizes, strict=True))
        if any((theirs - 1).bit_length() != (ours - 1).bit_length() for theirs, ours in pairs):
            return math.inf
        return sum(abs(theirs - ours) / max(ours, 1) for theirs, ours in pairs)


def _innermost(operands: Sequence[Operand], extents: Mapping[str, Value]) -> str:
    """Each array's most nearly contiguous axis."""
    letters = []
    for operand in operands:
        steps = ((axis, step) for axis, step in operand.tensor.strides.items() if extents.get(axis) != 1)
        letters.append(min(((abs(x), axis) for axis, x in steps if isinstance(x, int) and x), default=(0, "-"))[1])
    return "".join(letters)


def key_of(work: Work) -> Key:
    problem = work.problem
    words = [str(getattr(problem, "direction", problem.op)), f"{problem.dtype}>{problem.result_dtype}"]
    sizes: Sequence[Value]
    if not isinstance(work, Groups):
        window, axes = work.window, work.window.axes
        extents = {"g": window.groups, "c": window.c, "k": window.k}
        words += [f"{axis}{extent}" for axis, extent in extents.items()]
        for letter, field in (("f", "taps"), ("s", "stride"), ("d", "dilation")):
            words.append(letter + "x".join(str(getattr(axis, field)) for axis in axes))
        same = work.problem.padding == "same" and any(axis.stride > 1 for axis in axes)  # It varies with the image.
        words.append("psame" if same else "p" + "x".join(str(int(axis.before)) for axis in axes))
        for axis in axes:
            extents |= {axis.image: axis.size, axis.output: axis.places, axis.filter: axis.taps}
        arrays = (work.image, work.weight, work.output) if isinstance(work, Convolution) else (work.image, work.columns)
        words.append(f"inner={_innermost(arrays, extents | {'n': 1})}")
        sizes = [window.batch, *(axis.size for axis in axes)]
        # Open sizes are not compiled in, which makes for other candidates and other times.
        letters = zip(["n", *(axis.image for axis in axes)], sizes, strict=True)
        open_axes = "".join(letter for letter, size in letters if isinstance(size, Dynamic))
        is_open = bool(open_axes)
        words += [f"open={open_axes}"] * is_open
    elif work.table:
        ms, ns, ks = zip(*work.table.sizes, strict=True)
        sizes, is_open = [len(ms), sum(ms), max(ns), max(ks)], work.problem.sizes is None
        words += ["list", problem.layout, *["open"] * is_open]
    else:
        words += [work.form, *(f"{axis}{work.extents[axis]}" for axis in "gmnk" if axis != work.form[-1])]
        words.append(f"inner={_innermost((work.a, work.b, work.e), work.extents)}")
        sizes, is_open = [work.extents[work.form[-1]]], True
    wishes = problem.model_dump(include={"gemm", "epilogue", "a_op", "b_op", "implementation"}, exclude_defaults=True)
    wishes |= wishes.pop("implementation", {})
    words += [f"{field}={value}" for field, value in sorted(wishes.items())]
    return Key(" ".join(words), tuple(int(size) for size in sizes if isinstance(size, int)), is_open)


def bare_name(target: Target) -> str:
    return replace(target, features="").name


def tuning_file() -> Path:
    return Path(os.environ.get("CKBUILDER_TUNING_FILE") or cache_folder() / "tuning.jsonl").expanduser()


@lru_cache(maxsize=1)
def _read(stamp: Stamp) -> bytes:
    return Path(stamp[0]).read_bytes()


def _contents() -> bytes:
    path, data = tuning_file(), b""
    for stamp in stamps([path]):
        with suppress(OSError):
            data = _read(stamp)
    return data + b"\n" + _UNSAVED[path] if path in _UNSAVED else data


def _parse(line: bytes) -> Winner | None:
    try:
        return Winner.model_validate_json(line.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError:
        return None


def unreadable_lines() -> list[int]:
    """Torn, mistyped, or of a later version."""
    return [number for number, line in enumerate(_contents().splitlines(), 1) if line.strip() and not _parse(line)]


def _lines_with(text: bytes, data: bytes) -> Iterator[bytes]:
    """From the last. Searching spares a build the parsing of the whole file."""
    start = len(data)
    while (found := data.rfind(text, 0, start)) >= 0:
        start, end = data.rfind(b"\n", 0, found) + 1, data.find(b"\n", found)
        yield data[start : end if end >= 0 else None]


def find(key: Key, target: Target, candidates: Sequence[Candidate]) -> Winner | None:
    """Of the class's winners that are still among the candidates, the nearest in size, and then the latest."""
    lines = filter(None, map(_parse, _lines_with(json.dumps(key.call).encode(), _contents())))
    own = [
        each for each in lines if (each.target, each.units, each.call) == (bare_name(target), target.units, key.call)
    ]
    own.sort(key=lambda each: key.distance(each.sizes))
    return next((each for each in own if key.distance(each.sizes) < math.inf and each.among(candidates)), None)


def ranked(work: Work, target: Target) -> list[Candidate]:
    """The cost model's ranking, but with any stored winner first."""
    candidates = rank(work, target)
    winner = find(key_of(work), target, candidates) if _contents() else None
    first = winner and winner.among(candidates)
    return sorted(candidates, key=lambda each: each is not first)


def append(lines: bytes) -> None:
    path = tuning_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)  # Over NFS, appending alone is not atomic.
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        file.write(lines if file.read(1) in b"\n" else b"\n" + lines)
        file.flush()
        os.fsync(file.fileno())


def store(winner: Winner) -> None:
    path, line = tuning_file(), winner.model_dump(exclude_defaults=True)
    text = json.dumps(line | {"settings": dict(winner.settings)})
    lines = _UNSAVED.pop(path, b"") + text.encode() + b"\n"
    try:
        append(lines)
    except OSError as error:
        _UNSAVED[path] = _UNSAVED.get(path, b"") + lines
        warnings.warn(f"could not write {path}: {error}. To keep this result, add the line\n{text}", stacklevel=2)
