"""What a kernel family is, and what it hands to the builder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ckbuilder.families.common.coefficients import Coefficients
from ckbuilder.index.dynamic import Packed
from ckbuilder.index.work import Convolution, Work
from ckbuilder.kernel import Kernel, TensorMap
from ckbuilder.problem import Implementation
from ckbuilder.targets import Target

Settings: TypeAlias = Mapping[str, int | str | bool | None]
"""A configuration as users read it and files store it. Its keys and values are a stored format."""

Honoured: TypeAlias = Mapping[str, Container[object] | None]
"""Fields of `implementation`, each with the values that a family takes, or with `ANY_VALUE`."""

ANY_VALUE = None

CONVOLUTIONS = ("forward", "backward_data", "backward_weight")


@dataclass(frozen=True)
class Launch:
    """One kernel launch, less the addresses and scalars that each call brings."""

    kernel: Kernel
    constants: bytes | Packed
    """The parameters that follow the call's own addresses and scalars."""
    blocks: int
    maps: tuple[tuple[TensorMap, int, int], ...] = ()
    """The parameters end with these tensor maps. Each comes with the number of an address and a byte offset from it."""

    @property
    def sizes(self) -> tuple[Any, ...]:
        return self.constants, self.blocks, tuple((tensor_map.sizes, offset) for tensor_map, _, offset in self.maps)

    def resized(self, sizes: tuple[Any, ...]) -> "Launch":
        constants, blocks, map_sizes = sizes
        pairs = zip(self.maps, map_sizes, strict=True)
        maps = tuple([(tensor_map.resized(own), slot, offset) for (tensor_map, slot, _), (own, offset) in pairs])
        return Launch(self.kernel, constants, blocks, maps)


@dataclass(frozen=True)
class Plan:
    """The launches that compute one call, in order."""

    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    table: NDArray[np.int64] | None = field(default=None, repr=False)
    """The sizes of a list of groups. It is uploaded to the start of the workspace, with the call's addresses in it."""
    has_statistics: bool = False
    """Whether its launches give a convolution's mean and variance. If not, selection adds a pass that does."""

    @property
    def sizes(self) -> tuple[Any, ...]:
        """All its numbers that can change with a call's sizes while the kernels stay the same, as nested tuples."""
        return tuple(launch.sizes for launch in self.launches), self.workspace_bytes

    def resized(self, sizes: tuple[Any, ...]) -> "Plan":
        """The same kernels with other `sizes`."""
        launch_sizes, workspace_bytes = sizes
        return Plan(tuple(map(Launch.resized, self.launches, launch_sizes)), workspace_bytes, self.table)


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
    """The names of its kernels, in launch order."""
    _plan: Callable[[], Plan] | None = field(default=None, repr=False, compare=False)
    """Generates its source and launch parameters, which is too slow to do for every candidate."""
    _estimate: Callable[[Any], float] | None = field(default=None, repr=False, compare=False)
    """Gives `cost` for other values of its family's coefficients, so that those can be fitted to timings."""

    def __getstate__(self) -> dict[str, object]:
        """The functions refer to one call's work, so a pickle leaves them out."""
        return vars(self) | {"_plan": None, "_estimate": None}

    def has_settings(self, stored: Settings) -> bool:
        """Whether it is the configuration that a tuning file, a bundle or a pickle names.

        The matrix instruction follows from the other settings, and a later release may use a more exact one.
        """
        return {**self.settings, "instruction": None} == {**stored, "instruction": None}


class Decline(Exception):
    """Raised by a family with the reason why none of its kernels can run a problem, and what would let it."""


class Family(ABC):
    """A kernel, for some operations, under the name by which users select it."""

    coefficients: ClassVar[type[Coefficients]] = Coefficients
    """Its cost model's."""
    maps_pixels: ClassVar[bool] = False
    """Whether its loads can upsample an image, and pad it with other values than zero."""
    widens_float8: ClassVar[bool] = False
    """Whether it takes a convolution's 8-bit floats by way of 16-bit copies."""

    def __init__(self, name: str, *operations: str) -> None:
        """An operation is a direction of convolution, or the `op` of another descriptor."""
        self.name, self.operations = name, operations

    def serves(self, work: Work) -> bool:
        """Whether this is its kind of problem. If not, it is left out of the list of candidates."""
        return (work.problem.direction if isinstance(work, Convolution) else work.problem.op) in self.operations

    @property
    def honours(self) -> Honoured:
        """The requests in `implementation` that its kernels follow. It declines all others, and so any new field."""
        return {}

    def check_requests(self, how: Implementation) -> None:
        """Raises `Decline` unless it honours every field that is set."""
        # Selection itself follows `family` and `fold_upsample`, and the choice of instructions `subnormals`.
        followed = {"family", "fold_upsample", "subnormals"}
        for name, value in how.model_dump(exclude_defaults=True, exclude=followed).items():
            if name not in self.honours:
                raise Decline(f"it does not take implementation.{name}: leave it out")
            taken = self.honours[name]
            if taken is not None and value not in taken:
                raise Decline(f"implementation.{name} {_describe_values(taken)}; got {value}")

    @abstractmethod
    def candidates(self, work: Work, target: Target) -> Iterable[Candidate]:
        """Its configurations, with their costs, for work that passed `check_requests`. Raises `Decline`."""

    def unlisted(self, work: Work, target: Target, settings: Settings) -> Candidate | None:
        """The candidate with these stored settings, if `candidates` leaves it out only because it is not cheap."""
        return None


def _describe_values(taken: Container[object]) -> str:
    if isinstance(taken, range):
        return f"can be at most {taken[-1]}"
    assert isinstance(taken, tuple)
    return f"can only be {' or '.join(map(str, taken))} in this family"


def requests_of(work: Work) -> Implementation:
    """The problem's `implementation`, or an empty one."""
    return getattr(work.problem, "implementation", None) or Implementation()


def printed(family: str, *parameters: object) -> str:
    """A kernel's name as CK prints it: `Family<256, 128, 64>`."""
    return f"{family}<{', '.join(map(str, parameters))}>"
