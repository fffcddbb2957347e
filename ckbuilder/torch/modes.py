"""Tells our own function and dispatch modes from those of other tools."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ckbuilder.backends import torch_private as private


class OwnMode:
    """Marks a mode that expects our operators. Another tool's mode knows only PyTorch's."""


def active() -> list[Any]:
    """Outermost first. The mode of `torch.set_default_device` is left out, since it changes only factory functions."""
    if not (private.has_function_modes() or private.has_dispatch_modes()):
        return []
    modes = (*private.dispatch_modes(), *private.function_modes())
    return [each for each in modes if type(each) is not private.DefaultDeviceMode]


def foreign(modes: Sequence[Any]) -> str | None:
    """The name of the first mode that is not ours."""
    return next((type(each).__name__ for each in modes if not isinstance(each, OwnMode)), None)


@contextmanager
def suspended(modes: Sequence[Any]) -> Iterator[None]:
    for mode in reversed(modes):
        mode.__exit__(None, None, None)
    try:
        yield
    finally:
        for mode in modes:
            mode.__enter__()
