"""What a family is, and what it hands to the builder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ckbuilder.index.work import Work
from ckbuilder.kernel import Kernel, TensorMap
from ckbuilder.targets import Target

Settings: TypeAlias = Mapping[str, int | str | bool | None]


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    constants: bytes
    """The parameters that follow the call's own addresses and numbers."""
    blocks: int
    maps: tuple[tuple[TensorMap, int, int], ...] = ()
    """The parameters end with these, each at a number of bytes from one of the call's addresses."""


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    table: NDArray[np.int64] | None = field(default=None, repr=False)
    """Goes to the start of the workspace, once the call's addresses are in it."""


@dataclass(frozen=True)
class Candidate:
    """One configuration of one family, or a family's reason for having none."""

    family: str
    name: str
    """The family with its configuration, as CK prints it."""
    refusal: str | None = None
    """Why it cannot run this problem; None if it can."""
    cost: float | None = None
    """Estimated microseconds. It serves for ranking, and is no measurement."""
    settings: Settings = field(default_factory=dict, repr=False, hash=False)
    """What tells it from the family's other candidates."""
    _kernels: tuple[str, ...] = field(default=(), repr=False)
    _plan: Callable[[], Plan] | None = field(default=None, repr=False, compare=False)

    def has_settings(self, stored: Settings) -> bool:
        """Whether it is the configuration that a tuning file, a bundle or a pickle names.

        The matrix instruction follows from the other settings, and a later release may use a more exact one.
        """
        return {**self.settings, "instruction": None} == {**stored, "instruction": None}


class Decline(Exception):
    """Raised by a family with the reason why none of its kernels can run a problem, and what would let it."""


class Family(ABC):
    """A module in this package offers a family by naming an instance `FAMILY`."""

    name: str

    @abstractmethod
    def serves(self, work: Work) -> bool:
        """Whether this is its kind of problem. If not, it is left out of the list without a word."""

    @abstractmethod
    def candidates(self, work: Work, target: Target) -> Iterable[Candidate]:
        """Its configurations, with their costs. Raises `Decline`."""


def printed(family: str, *parameters: object) -> str:
    return f"{family}<{', '.join(map(str, parameters))}>"
