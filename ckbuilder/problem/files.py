"""Finding and reading problem files: JSON, TOML, MIOpen logs, and the bundled workloads."""

import gc
import io
import json
import os
import re
import tomllib
import warnings
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from ckbuilder.errors import ProblemFileError
from ckbuilder.folders import PROBLEM_SPECS
from ckbuilder.limits import MAX_FILE_BYTES, MAX_FILE_NESTING, MAX_GROUPS, MAX_LINE_LENGTH, MAX_LOG_BYTES, MAX_PROBLEMS
from ckbuilder.problem.entries import Entry, entries_of, normal_keys
from ckbuilder.problem.miopen import read_log
from ckbuilder.problem.miopen_log import has_command, message_of
from ckbuilder.problem.spelling import printable, quote, suggest

_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\[\s\S]?|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?|' r"'{3}(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#.*"
)
_DEEP_KEY = re.compile(rf"\.(?:[\w \t-]*+\.){{{MAX_FILE_NESTING - 1}}}")
_TOO_DEEP = f"expected lists and tables nested at most {MAX_FILE_NESTING} deep"


class SkippedLineWarning(UserWarning):
    """A log holds a damaged command, or one that no descriptor can express. The other lines were read."""


def bundled_names() -> list[str]:
    return sorted(path.stem for path in PROBLEM_SPECS.glob("*.json"))


def load_problems(path: str | os.PathLike[str]) -> list[Entry]:
    """Read a `.json` or `.toml` file, an MIOpen log (any other suffix), a bundled workload, or `MIOpenDriver` lines.

    Lines that cannot be honoured each give a `SkippedLineWarning`, or a `ProblemFileError` if there are no others.
    """
    if not isinstance(path, str | os.PathLike):
        raise ProblemFileError(f"path: expected a file, a bundled name or an MIOpenDriver line; got {quote(path)}")
    source = os.fspath(path)
    is_text = not os.path.exists(source) and has_command(source)
    label = "the MIOpenDriver text" if is_text else printable(source[:500])
    try:
        entries, skipped = _read_log(io.StringIO(source, newline=None), "line") if is_text else _read(_find(source))
    except OSError as error:
        raise ProblemFileError(f"{label}: {error.strerror}") from None
    except UnicodeError as error:
        raise ProblemFileError(f"{label}: expected UTF-8 text; {error}") from None
    except RecursionError:
        raise ProblemFileError(f"{label}: {_TOO_DEEP}") from None
    except json.JSONDecodeError as error:
        raise ProblemFileError(f"{label}: not valid JSON: {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise ProblemFileError(f"{label}: not valid TOML: {printable(str(error)[:4000])}") from None
    except ValueError as error:  # Ours, and Python's refusal of a number with thousands of digits.
        raise ProblemFileError(f"{label}: {printable(str(error)[:4000])}") from None
    for reason in skipped:
        warnings.warn(f"{label}: skipped {reason}", SkippedLineWarning, stacklevel=2)
    return entries


def _find(source: str) -> Path:
    if os.path.exists(source) and not os.path.isdir(source):
        return Path(source)
    names = bundled_names()
    if (name := source.lower().removesuffix(".json")) in names:
        return PROBLEM_SPECS / f"{name}.json"
    what = "this is a folder, not a file or" if os.path.isdir(source) else "there is no such file, nor"
    raise ProblemFileError(f"{what} a bundled workload of that name; {suggest(source, names)}")


def _read(path: Path) -> tuple[list[Entry], list[str]]:
    suffix = path.suffix.lower()
    if suffix not in (".json", ".toml") or (suffix == ".json" and _is_json_log(path)):
        if path.stat().st_size > MAX_LOG_BYTES:
            raise ProblemFileError(f"expected a log of at most {MAX_LOG_BYTES} bytes; got {path.stat().st_size}")
        with path.open(encoding="utf-8-sig", errors="replace") as log:
            return _read_log(log, path.stem)
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ProblemFileError(f"expected a file of at most {MAX_FILE_BYTES} bytes")
    document = _json(data) if suffix == ".json" else _toml(data.decode("utf-8-sig"))
    level = [document]  # A sample is enough, as this only words the refusal: no valid problem is so deep.
    for _ in range(MAX_FILE_NESTING):
        members = islice(chain.from_iterable(map(_members, level)), MAX_PROBLEMS)
        level = [each for each in members if isinstance(each, list | dict)]
    if level:
        raise ProblemFileError(_TOO_DEEP)
    return entries_of(document, path.stem), []


def _is_json_log(path: Path) -> bool:
    if not path.is_file():  # A pipe can be read only once.
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        line = file.readline(2**16)
    return line.startswith("{") and '"layout"' not in line and message_of(line) is not None


def _json(data: bytes) -> object:
    tables = count()

    def table(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if next(tables) > 2 * MAX_PROBLEMS:  # A problem has its own, and perhaps its implementation's.
            raise ProblemFileError(f"expected at most {MAX_PROBLEMS} problems")
        return normal_keys(pairs)

    collects = gc.isenabled()
    gc.disable()  # With millions of lists, collections would take three quarters of the time.
    try:
        return json.loads(data, object_pairs_hook=table)
    finally:
        if collects:
            gc.enable()


def _toml(text: str) -> object:
    """tomllib reads a megabyte a second, and dotted keys in quadratic time, so the limits are checked before it."""
    bare = _STRING_OR_COMMENT.sub("_", text)
    codes = np.frombuffer(bare.encode(), np.uint8)
    opens = np.isin(codes[np.isin(codes, list(b"[{}]"))], list(b"[{"))
    depths = (2 * opens.view(np.int8) - 1).cumsum(dtype=np.int32)[opens]
    if _DEEP_KEY.search(bare) or depths.max(initial=0) > MAX_FILE_NESTING:
        raise ProblemFileError(_TOO_DEEP)
    # A problem has a header, or braces of its own and perhaps its implementation's.
    if max(bare.lower().count("[[problems]]"), bare.count("{") / 2) > MAX_PROBLEMS:
        raise ProblemFileError(f"expected at most {MAX_PROBLEMS} problems")
    if np.bincount(depths.clip(0), minlength=1).max() > MAX_GROUPS:
        raise ProblemFileError(f"expected at most {MAX_GROUPS} groups, or other lists side by side")
    return tomllib.loads(text)


def _members(value: object) -> Iterator[object]:
    return iter(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())


def _read_log(log: TextIO, stem: str) -> tuple[list[Entry], list[str]]:
    entries, skipped = read_log(iter(lambda: log.readline(MAX_LINE_LENGTH + 1), ""), stem)
    if not entries:
        raise ProblemFileError(
            "; ".join(skipped[:10])
            or "found no MIOpenDriver convolution. A log must be UTF-8 text; other problem files end in .json or .toml"
        )
    return entries, skipped
