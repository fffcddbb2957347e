"""Reading and appending JSON lines, in files that users concatenate and whose writers may be killed."""

import json
import os
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_DECODER = json.JSONDecoder()
_GAP = re.compile(r"[\s\0\ufeff]*")
_OPENING = re.compile(r'\{\s*"')


class Piece(NamedTuple):
    """One JSON object of a line, or a stretch of the line that is not one."""

    data: bytes
    is_whole: bool


def pieces(line: bytes) -> list[Piece]:
    """Split a line into its objects and the damaged text between them.

    A line holds several when `cat` appends to a file whose last newline is missing, or whose last line is torn.
    """
    text = line.decode(errors="surrogateescape")
    spans, position = [], _skip_gap(text, 0)
    # A line that starts with anything else has been commented out, so its object must not be revived.
    for start, end in _objects(text) if text.startswith("{", position) else ():
        if start > position:
            spans.append((position, start, False))
        spans.append((start, end, True))
        position = _skip_gap(text, end)
    if position < len(text):
        spans.append((position, len(text), False))
    return [Piece(text[start:end].encode(errors="surrogateescape"), is_whole) for start, end, is_whole in spans]


def append_lines(file: BinaryIO, lines: bytes) -> None:
    """Write to a file opened with `a+b`, starting on a new line even if its last newline is missing."""
    file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
    file.write(lines if file.read(1) in b"\n" else b"\n" + lines)


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _objects(text: str) -> Iterator[tuple[int, int]]:
    position = 0
    while opening := _OPENING.search(text, position):
        try:
            _, position = _DECODER.raw_decode(text, opening.start())
        except ValueError:
            position = opening.start() + 1
        except RecursionError:
            return
        else:
            yield opening.start(), position
