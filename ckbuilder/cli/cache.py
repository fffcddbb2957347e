"""`ckbuilder cache`."""

from enum import StrEnum
from typing import Annotated

import typer

from ckbuilder.backends import cache_info, clear_cache
from ckbuilder.cli import options
from ckbuilder.cli.output import say, show_json


class Action(StrEnum):
    SHOW = "show"
    CLEAR = "clear"


def cache(action: Annotated[Action, typer.Argument()] = Action.SHOW, as_json: options.AsJson = False) -> None:
    """Show the cache of compiled kernels, or clear it."""
    if action is Action.CLEAR:
        clear_cache()
    info = cache_info()
    if as_json:
        show_json(folder=str(info.folder), entries=info.entries, bytes=info.bytes, limit_bytes=info.limit_bytes)
    else:
        say(f"{info.folder}: {info.entries} kernels, {info.bytes / 2**20:.1f} of {info.limit_bytes / 2**20:.0f} MiB")
