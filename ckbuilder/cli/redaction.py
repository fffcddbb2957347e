"""Removes from a report what tells of its owner: paths, and the names of the user and the machine."""

import getpass
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ckbuilder.folders import PACKAGE, cache_folder

_NAME = r"[^\s'\",:;()\[\]/]"
# The names of layers, units and expressions hold slashes too, but do not start with one.
_PATH = re.compile(rf"(?:<path>|(?<![\w)])(?:~|\.\.?|(?:-[A-Z])?/{_NAME}+)(?=/))(?:{_NAME}|/)*")
# A library's file name holds its version, and a header's says where a compiler stopped.
_TELLING_FILE = re.compile(r"lib[\w+-]+\.so[\w.-]*|\w+\.hpp")


class Redactor:
    def __init__(self, paths: Iterable[str]) -> None:
        """No pattern finds the end of a path that has spaces, so the known ones, and `paths`, are looked for whole."""
        known = [*paths, os.path.expanduser("~"), os.getcwd(), tempfile.gettempdir(), sys.prefix]
        known += [str(PACKAGE), str(cache_folder()), os.environ.get("ROCM_PATH", "")]
        self._paths = re.compile(rf"{_any_of(path for path in known if path.strip('/'))}(?!\w)")
        names = [platform.node(), platform.node().partition(".")[0]]
        with suppress(KeyError, OSError):  # A container's user may have no name.
            names.append(getpass.getuser())
        self._names = re.compile(rf"(?<!\w){_any_of(filter(None, names))}(?!\w)")

    def __call__(self, value: Any) -> Any:
        """A copy of text, or of what JSON holds."""
        if isinstance(value, dict):
            return {key: self(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self(each) for each in value]
        if not isinstance(value, str):
            return value
        text = _PATH.sub(_without_folders, self._paths.sub("<path>", value))
        # A lone word is a field's value, such as a target, after which a machine may well be named.
        return text if text.isidentifier() else self._names.sub("<name>", text)


def _any_of(texts: Iterable[str]) -> str:
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return f"(?:{choices or '(?!)'})"


def _without_folders(path: re.Match[str]) -> str:
    name = path[0].rpartition("/")[2]
    return f"<path>/{name}" if _TELLING_FILE.fullmatch(name) else "<path>"
