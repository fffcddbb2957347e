"""Reading words as users spell them, and quoting them safely in messages."""

import difflib
import re
import reprlib
from collections.abc import Iterable

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80

_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2043\u2212\u2500\u2e3a\ufe58\ufe63\uff0d"
# Word processors make one dash of the two before a long flag.
_LONG_FLAG_DASH = re.compile(rf"(?<![\w{_DASHES}-])[{_DASHES}](?=[a-z_]{{2}})")
_PROSE_DASH = re.compile(rf"(?<=\s)[{_DASHES}](?=\s)")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_TYPOGRAPHY = {
    **dict.fromkeys(map(ord, _DASHES), "-"),
    **dict.fromkeys([*range(0x2018, 0x2020), 0xAB, 0xB4, 0xBB, 0x2032, 0x2033, 0x2039, 0x203A], '"'),
    **dict.fromkeys([*range(0x2000, 0x200B), 0xA0, 0x202F, 0x205F, 0x3000], " "),
    **dict.fromkeys([*range(0x200B, 0x2010), *range(0x202A, 0x202F), 0xAD, 0x2060, 0xFEFF]),  # These are invisible.
    0x2026: "...",
}


def as_typed(text: str) -> str:
    """A command line without a terminal's colours, or a word processor's dashes, quotes and spaces."""
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if text.isascii():
        return text
    return _LONG_FLAG_DASH.sub("--", _PROSE_DASH.sub("", text)).translate(_TYPOGRAPHY)


def quote(value: object) -> str:
    """A short form of a user's value, with control characters escaped."""
    return _SHORT.repr(value)


def squash(word: str) -> str:
    """The form in which `BwdData`, `bwd_data` and `bwd-data` are one word."""
    return word.strip().lower().replace("_", "").replace("-", "").replace(" ", "")


def suggest(word: object, known: Iterable[str]) -> str:
    """`did you mean 'stride'?`, or the whole list if nothing is close."""
    squashed = {squash(name): name for name in known}
    close = difflib.get_close_matches(squash(word[:80]), squashed, n=1) if isinstance(word, str) else []
    return f"did you mean {squashed[close[0]]!r}?" if close else f"expected one of {', '.join(squashed.values())}"


def printable(text: str) -> str:
    """The text on one line, with nothing that a terminal would act on."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
