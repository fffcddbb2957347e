"""The cost models' coefficients: those that ship for each architecture, and those that a user has fitted."""

import json
from dataclasses import dataclass, fields, replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Annotated, ClassVar, Self, TypeAlias

from pydantic import Field, TypeAdapter, ValidationError

from ckbuilder.errors import ProblemFileError
from ckbuilder.folders import COEFFICIENTS, cache_folder
from ckbuilder.problem.entries import explain
from ckbuilder.problem.spelling import printable
from ckbuilder.targets import Target

Sections: TypeAlias = dict[str, dict[str, Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]]]
"""A data file: each model's coefficients by name."""


@dataclass(frozen=True)
class Coefficients:
    """The numbers of one cost model that timings can determine. A subclass names and explains them.

    Models count the cycles of one SM or CU, and serve only to rank configurations. No coefficient is negative, and
    one that is zero stands for an effect that the architecture lacks.
    """

    section: ClassVar[str]
    """The model's key in the data files."""

    cycles_per_microsecond: float
    launch_cycles: float
    """The time of a kernel that has nothing to do."""

    @classmethod
    def of(cls, target: Target) -> Self:
        """The shipped values. Families search and plan with these alone, whatever the user has fitted."""
        return cls(**shipped_sections(target)[cls.section])

    @classmethod
    def calibrated(cls, target: Target) -> Self:
        """The user's values, and the shipped ones for the rest. Unknown names may be another release's."""
        own = user_sections(target).get(cls.section, {})
        return replace(cls.of(target), **{each.name: own[each.name] for each in fields(cls) if each.name in own})


def shipped_sections(target: Target) -> Sections:
    return _read_shipped(target.coefficients)


@cache
def _read_shipped(file_name: str) -> Sections:
    return dict(json.loads((COEFFICIENTS / f"{file_name}.json").read_text(encoding="utf-8")))


def user_file(target: Target) -> Path:
    """Where the user's values lie. Each architecture has its own, even if it shares the shipped ones with another."""
    return cache_folder() / "coefficients" / f"{replace(target, features='').name.replace(':', '-')}.json"


def user_sections(target: Target) -> Sections:
    """What the user's file holds; nothing if there is none."""
    return read_sections(user_file(target))


@cache
def read_sections(path: Path) -> Sections:
    """A process reads a file once, so that its selections agree with one another and with `coefficients_digest`."""
    try:
        return TypeAdapter(Sections).validate_json(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # A cache folder may be closed to this user.
        return {}
    except ValidationError as error:
        raise bad_file(path, explain(error)) from None
    except (OSError, UnicodeError) as error:
        raise bad_file(path, str(error)) from None


def bad_file(path: Path, reason: str) -> ProblemFileError:
    return ProblemFileError(f"{path}: {printable(reason[:1000])}. Correct it, or delete it to use the shipped values")


def coefficients_digest(target: Target) -> str:
    """A hash of every coefficient that selection for this target reads. A stored selection's key must include it."""
    return sha256(_shipped_digest(target) + repr(user_sections(target)).encode()).hexdigest()


@cache
def _shipped_digest(target: Target) -> bytes:
    return sha256(repr(shipped_sections(target)).encode()).digest()
