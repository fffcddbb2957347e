"""The tuning file, and how a call finds its winner there.

The file is JSON lines. Each line stands alone and has its own version, and lines are only ever appended: so no writer
can lose another's result, files merge by concatenation, and a line that a crash tore spoils no other.
"""

import fcntl
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from ckbuilder.backends import cache_folder
from ckbuilder.backends.code import Stamp, stamps
from ckbuilder.families import rank, stored_candidate
from ckbuilder.families.base import Candidate, Settings
from ckbuilder.index.work import Work
from ckbuilder.json_lines import Piece, append_lines, pieces
from ckbuilder.selection.keys import Key, key_of
from ckbuilder.targets import Target

_UNSAVED: dict[Path, bytes] = {}
"""Lines that the disk refused. They serve until the process ends, and go along with the next write."""
_stored_count = 0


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

    def candidate(self, work: Work, target: Target, ranked: Sequence[Candidate]) -> Candidate | None:
        return stored_candidate(work, target, ranked, self.family, self.settings)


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


def _parse(piece: Piece) -> Winner | None:
    try:
        return Winner.model_validate_json(piece.data)
    except ValidationError:
        return None


def unreadable_lines() -> list[int]:
    """The numbers of the lines that hold something torn, mistyped or of a later version."""
    return [number for number, line in enumerate(_contents().splitlines(), 1) if not all(map(_parse, pieces(line)))]


def _pieces_with(text: bytes, data: bytes) -> Iterator[Piece]:
    """The objects that contain `text`, latest first. Searching for it spares a build from parsing the whole file."""
    start = len(data)
    while (found := data.rfind(text, 0, start)) >= 0:
        start, end = data.rfind(b"\n", 0, found) + 1, data.find(b"\n", found)
        for line in reversed(data[start : end if end >= 0 else None].splitlines()):
            yield from (piece for piece in reversed(pieces(line)) if text in piece.data)


def covering(key: Key, target: Target) -> list[Winner]:
    """The winners for this call and its bucket of sizes, the latest first."""
    lines = filter(None, map(_parse, _pieces_with(json.dumps(key.call).encode(), _contents())))
    wanted = bare_name(target), target.multiprocessors, key.call
    return [each for each in lines if (each.target, each.units, each.call) == wanted and key.covers(each.sizes)]


def find(key: Key, work: Work, target: Target, candidates: Sequence[Candidate]) -> Winner | None:
    """Of the bucket's winners that can run the work, the nearest in size, and then the latest."""
    usable = [each for each in covering(key, target) if each.candidate(work, target, candidates)]
    if len(usable) > 1:
        return min(usable, key=lambda each: key.distance(each.sizes))
    return usable[0] if usable else None


def has_lines() -> bool:
    return bool(_contents())


def lines_for(key: Key) -> list[bytes]:
    """All of the file that can bear on a call."""
    return [piece.data for piece in _pieces_with(json.dumps(key.call).encode(), _contents())]


def stored_count() -> int:
    """How many winners this process has stored. Each may outdate a plan that an instance holds."""
    return _stored_count


def ranked(work: Work, target: Target) -> list[Candidate]:
    """The cost model's ranking, but with any stored winner first."""
    candidates = rank(work, target)
    winner = find(key_of(work), work, target, candidates)
    first = winner and winner.candidate(work, target, candidates)
    return [first, *(each for each in candidates if each is not first)] if first else candidates


def append(lines: bytes) -> None:
    path = tuning_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)  # Over NFS, appending alone is not atomic.
        append_lines(file, lines)
        file.flush()
        os.fsync(file.fileno())


def store(winner: Winner) -> None:
    global _stored_count
    _stored_count += 1
    path, line = tuning_file(), winner.model_dump(exclude_defaults=True)
    text = json.dumps(line | {"settings": dict(winner.settings)})
    lines = _UNSAVED.pop(path, b"") + text.encode() + b"\n"
    try:
        append(lines)
    except OSError as error:
        _UNSAVED[path] = _UNSAVED.get(path, b"") + lines
        warnings.warn(f"could not write {path}: {error}. To keep this result, add the line\n{text}", stacklevel=2)
