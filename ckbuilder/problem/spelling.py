"""Reading words as users spell them, and quoting them safely in messages."""

import difflib
import reprlib
from collections.abc import Iterable

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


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
