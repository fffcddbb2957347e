"""The cost models' coefficients, which lie in a data file for each architecture."""

import json
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, Self

from ckbuilder.folders import COEFFICIENTS
from ckbuilder.targets import Target


@dataclass(frozen=True)
class Coefficients:
    """The numbers of one cost model that timings can determine. A subclass names and explains them.

    Models count the cycles of one SM or CU, and serve only to rank configurations.
    """

    section: ClassVar[str]
    """The model's key in the data files."""

    cycles_per_microsecond: float
    launch_cycles: float
    """The time of a kernel that has nothing to do."""

    @classmethod
    def of(cls, target: Target) -> Self:
        return cls(**_sections(target.coefficients)[cls.section])


@cache
def _sections(file_name: str) -> dict[str, dict[str, float]]:
    return dict(json.loads((COEFFICIENTS / f"{file_name}.json").read_text(encoding="utf-8")))
