"""Finding `MIOpenDriver` commands in logs, scripts and pasted text, with what surrounds them taken off."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ckbuilder.errors import ProblemFileError
from ckbuilder.limits import MAX_LINE_LENGTH
from ckbuilder.problem.miopen_flags import DEPTH_GEOMETRY, GEOMETRY, LONG_NAMES, SIZES
from ckbuilder.problem.spelling import as_typed

SEARCH = "LogCmdFind"
OLD_CALLERS = {
    "miopenConvolutionForward": "1",
    "miopenConvolutionBackwardData": "2",
    "miopenConvolutionBackwardWeights": "4",
}
"""Old logs have no `-F`. The calling function gives its value."""

# Where Docker, journald, Google Cloud and most JSON loggers keep a record's text.
_MESSAGE_KEYS = ("log", "MESSAGE", "textPayload", "message", "msg")
_LONGEST_COMMAND = 2048
"""Characters; twice what all the long flags take. A longer command is not continued, which bounds the work."""

_CALLER = re.compile(rf"LogCmd(?:Find)?|(?:{'|'.join(OLD_CALLERS)})(?=\w*[:\]])")
_DRIVER = re.compile(r"MIOpenDriver(?:\.exe)?[:\s\"'`,\\^*]+(?=conv|con?$|c$|CB?AInfer)", re.IGNORECASE)
_SUB_COMMAND = re.compile(
    r"(?<![\w./-])(?<!-m )(?<!-mode )(?:conv|CB?AInfer)(?:b?fp\d+|int8)?[\s\"',\\^`]+-", re.IGNORECASE
)
_PROSE_BEFORE = re.compile(r"\b[^\W\d]+ [^\W\d]+,? \S*$")
_PROMPT = re.compile(r"^[\s>]*(?=-)")
_COMMENTED = re.compile(r"^\s*(?:#|//)+")
_CONTINUATION_MARK = re.compile(r"(?:\\|(?<!-)\^| `)$")

_SHELL = re.compile(r"[>|;<]| (?:\d>|[&#])")
_PUNCTUATION = re.compile(r"[\"'`,\[\]()]|\\[nrt]|(?<!-)\^")
# The sub-command, and then flags with their values, and unexpanded variables.
_ARGUMENTS = re.compile(r"\S*(?: -\S* \S+| \$\S*)*+")
_ELLIPSIS = re.compile(r"\.\.\.|\btrunc|\bsnip|\betc\b")
# A flag whose dash may be lost or garbled, with its number.
_SIZE = r"(?<![A-Za-z])(?:[ncHWkyxpquvljgF]|batchsize|[a-z_]{2,16}_(?:[dhw]|channels)) \d+\b"
_GARBLED_FLAG = re.compile(rf"\S*?{_SIZE}")
_TWO_SIZES = re.compile(rf"{_SIZE} \S{{0,16}}?{_SIZE}")


class Command(NamedTuple):
    arguments: str
    """The sub-command and the flags, one space apart. Text that follows is kept only if it shows damage."""
    caller: str | None
    """The function that logged it. None if a person wrote it."""
    has_other_text: bool
    """Whether words around the command were dropped."""
    sign_of_cut: str | None
    """Why more flags may have followed."""


def has_command(text: str) -> bool:
    text = as_typed(text)
    return bool(_DRIVER.search(text) or _SUB_COMMAND.search(text))


def message_of(line: str) -> str | None:
    """The text in one record of a JSON log. None if the line is not such a record."""
    try:
        record = json.loads(line)
        message = next(record[key] for key in _MESSAGE_KEYS if key in record)
        if isinstance(message, list):  # journald lists the bytes of a text that has control characters.
            return bytes(message).decode(errors="replace")
    except (ValueError, TypeError, RecursionError, StopIteration):
        return None
    return message if isinstance(message, str) else None


def find_commands(lines: Iterable[str]) -> Iterator[tuple[int, Command]]:
    """Each command, with the number of its first line."""
    pending: _Pending | None = None
    previous_line = previous_arguments = ""
    ends_in_newline = True
    for number, line, ends_in_newline in _shell_lines(lines):  # noqa: B007 (the last line's is needed)
        if not line or (pending and pending.absorb(line)):
            continue
        # A narrow terminal may have wrapped MIOpen's prefix.
        caller = _last_caller(previous_line) if "Convolution]" in previous_line else None
        found = _split(line)
        previous_line = "" if found else line
        if pending:
            yield pending.number, (command := pending.finish())
            pending, previous_arguments = None, command.arguments
        for before, text in found:
            if pending:
                yield pending.number, pending.finish()
            caller = _last_caller(before) or caller
            pending = _Pending(number, before, text, caller)
    if pending:
        command = pending.finish()
        if not ends_in_newline and _stops_short_of(command.arguments, previous_arguments):
            command = command._replace(sign_of_cut="the file ends without a newline")
        yield pending.number, command


class _Pending:
    """A command that the next line may continue."""

    def __init__(self, number: int, before: str, text: str, caller: str | None) -> None:
        self.number, self.before, self.text, self.caller = number, before, text, caller

    def absorb(self, line: str) -> bool:
        """Append the line if it is the rest of this command, wrapped or continued by `^` or a backtick."""
        if (self.caller and " -t " in self.text) or "miopendriver" in line.lower():
            return False  # MIOpen writes nothing after `-t` that changes the problem.
        if len(self.text) > _LONGEST_COMMAND:
            return False
        if _COMMENTED.match(self.before):
            line = _COMMENTED.sub("", line)
        line = _PROMPT.sub("", line)
        if not self._is_continued_by(line):
            return False
        self.text = f"{self.text.partition(' #')[0]} {line}"
        return True

    def _is_continued_by(self, line: str) -> bool:
        own, words = _words(self.text.partition(" #")[0]), _words(line)
        if not own or not words or line.lstrip().startswith("#"):
            return False
        starts_with_value = len(words) == 1 or words[1].startswith("-")
        if own[-1] in LONG_NAMES:
            return starts_with_value
        if _size_flags(own) & _size_flags(words):
            return False
        if _CONTINUATION_MARK.search(self.text) or words[0] in LONG_NAMES:
            return True
        # In the remaining cases the line was broken inside a number, or each of its parts has a prefix. Joining them
        # puts a stray word among the flags, so the command is refused.
        if words[0].isdigit() and starts_with_value:
            return True
        return bool(_TWO_SIZES.search(" ".join(words)))

    def finish(self) -> Command:
        command = _command(self.text, self.caller)
        if " " not in command.arguments and _PROSE_BEFORE.search(self.before[-200:]):
            return command._replace(has_other_text=True)
        return command


def _check_length(length: int, number: int) -> None:
    if length > MAX_LINE_LENGTH:
        raise ProblemFileError(f"line {number}: expected at most {MAX_LINE_LENGTH} characters in a line")


def _unwrapped(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Lines with their numbers. The lines of a JSON record's text share the record's number."""
    for number, line in enumerate(lines, 1):
        _check_length(len(line), number)
        if line.startswith("{") and (message := message_of(line)) is not None:
            yield from ((number, f"{each}\n") for each in message.splitlines())
        else:
            yield number, line


def _shell_lines(lines: Iterable[str]) -> Iterator[tuple[int, str, bool]]:
    """Lines continued after a backslash, each with its first number and whether a newline ends it."""
    held: list[str] = []
    first = length = 0
    for number, line in _unwrapped(lines):
        text = as_typed(line).rstrip()
        if not held:
            first, length = number, 0
        elif _COMMENTED.match(held[0]):
            text = _COMMENTED.sub("", text)
        held.append(_PROMPT.sub("", text) if held else text)
        length += len(line)
        _check_length(length, first)
        if not text.endswith("\\"):
            yield first, " ".join(held).rstrip(), line.endswith("\n")
            held = []
    if held:
        yield first, " ".join(held), True


def _split(line: str) -> list[tuple[str, str]]:
    """For each command on the line, the text before it and the text from its sub-command on."""
    lowered = line.lower()
    if "miopendriver" in lowered:
        parts = _DRIVER.split(line)
        return list(pairwise(parts))
    # Lists of shapes leave out the driver's name. Other programs may have a sub-command `conv` and a flag `-n` too.
    if ("conv" in lowered or "ainfer" in lowered) and (found := _SUB_COMMAND.search(line)):
        before, text = line[: found.start()], line[found.start() :]
        if len(_size_flags(_words(text))) >= (3 if re.search("[A-Za-z]", before) else 1):
            return [(before, text)]
    elif line.startswith("-") and len(_size_flags(_words(line))) >= 3:
        return [("", line)]  # It is refused for want of a sub-command, and not dropped silently.
    return []


def _last_caller(text: str) -> str | None:
    callers: list[str] = _CALLER.findall(text)
    return callers[-1] if callers else None


def _words(text: str) -> list[str]:
    return _PUNCTUATION.sub(" ", text).replace("\\", "").split()


def _size_flags(words: list[str]) -> set[str]:
    return {LONG_NAMES[word] for word in words if word in LONG_NAMES}.intersection(SIZES)


def _stops_short_of(arguments: str, earlier: str) -> bool:
    """Whether the flags are those of an earlier command that gave every size, in the same order, but for the last."""
    own, others = ([word for word in text.split() if word in LONG_NAMES] for text in (arguments, earlier))
    return len(_size_flags(others)) == len(SIZES) and 0 < len(own) < len(others) and own == others[: len(own)]


@lru_cache(maxsize=256)
def _command(text: str, caller: str | None) -> Command:
    """What follows the flags is dropped here, so that lines that differ only in a time stamp count as one command."""
    text = text.replace("\t", " ")
    shell = _SHELL.search(text)
    end = shell.start() if shell else len(text)
    words, for_shell = " ".join(_words(text[:end])), text[end:]
    flags = _ARGUMENTS.match(words)
    assert flags  # The pattern matches any text.
    arguments, rest = flags[0], words[flags.end() :].lstrip()
    if rest and _shows_damage(arguments, rest):
        arguments = words
    sign_of_cut = None
    if _CONTINUATION_MARK.search(text[-2:]):
        sign_of_cut = "no line continues it"
    elif _ELLIPSIS.search(f"{rest} {for_shell}"[:20]):
        sign_of_cut = "its end is left out"
    elif not for_shell.startswith(" #") and _TWO_SIZES.search(for_shell):
        sign_of_cut = "other text interrupts its flags"
    return Command(arguments, caller, bool(rest) or " $" in arguments or for_shell.startswith("<"), sign_of_cut)


def _shows_damage(arguments: str, rest: str) -> bool:
    """Whether the text after the last flag is part of the command, as opposed to prose or a progress bar."""
    words = rest.split()
    if rest.startswith("-") or _GARBLED_FLAG.match(rest[:40]) or not LONG_NAMES.keys().isdisjoint(words):
        return True
    # A number after a size may be the rest of it, as in `-n 1,024`.
    last_flag = arguments.rpartition(" ")[0].rpartition(" ")[2]
    return words[0].isdigit() and LONG_NAMES.get(last_flag) in GEOMETRY + DEPTH_GEOMETRY
