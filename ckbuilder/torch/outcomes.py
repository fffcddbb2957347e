"""Remembers what the last call of each converted module ran on."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ckbuilder.backends import torch_private as private

Status: TypeAlias = Literal["converted", "fused", "left", "not fused"]
Result: TypeAlias = tuple[Status, str]
"""With what was fused, or the reason."""

CONVERTED: Result = "converted", ""


@dataclass(slots=True)
class Record:
    """A captured graph holds its layers' records, so that it need not look them up at each call."""

    was_called: bool = False
    last: Result | None = None


RECORDS: WeakKeyDictionary[nn.Module, Record] = WeakKeyDictionary()


def record_of(module: nn.Module) -> Record:
    return RECORDS.get(module) or RECORDS.setdefault(module, Record())


def note_first_call(model: nn.Module, _: Any) -> None:
    """A forward pre-hook that removes itself. Pickles name it, so it may not move.

    Without it, a model that never calls its layers would look like one that has yet to run.
    """
    if not torch.compiler.is_compiling():
        record_of(model).was_called = True
        private.remove_forward_pre_hook(model, note_first_call)
