"""Tables, progress and JSON. Users' text is never taken for markup, and a pipe gets plain, unwrapped lines."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from ckbuilder.problem.spelling import printable

T = TypeVar("T")

JSON_VERSION = 1
_UNWRAPPED = 10_000


def _safe(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, force_terminal=is_terminal, width=None if is_terminal else _UNWRAPPED)


def say(text: str = "", style: str = "") -> None:
    _console().print(Text(_safe(text), style), soft_wrap=True)


def complain(text: str) -> None:
    _console(stderr=True).print(Text(_safe(text), "red"), soft_wrap=True)


def complain_about(findings: Iterable[tuple[str, str, str]]) -> None:
    """Each is a problem's name, its job, and a message or nothing. A message that several share is printed once."""
    sharing: dict[str, list[str]] = {}
    for name, job, message in findings:
        if message:
            sharing.setdefault(message, []).append(f"{printable(name)} ({job})")
    for message, (first, *others) in sharing.items():
        complain(f"{first}{f' and {len(others)} more' * bool(others)}: {message}")


def show_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A header that starts with `>` is right-aligned."""
    columns = (
        Column(header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold")
        for header in headers
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = _console()
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())


def show_json(**fields: Any) -> None:
    print(json.dumps({"version": JSON_VERSION, **fields}, indent=1, allow_nan=False))


def figure(value: float | None, form: str = ".1f") -> str:
    return "-" if value is None else format(value, form)


def with_progress(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    console = _console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2) as progress:
        yield from progress.track(items, total, description=description)
