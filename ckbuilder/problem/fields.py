"""The types of the models' fields, and the base that all models share."""

from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ckbuilder.limits import MAX_SIZE
from ckbuilder.problem.spelling import quote, suggest


def _not_bool(value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool):
        raise ValueError(f"expected a whole number; got {value}")
    return value


Positive = Annotated[int, Field(ge=1, le=MAX_SIZE), BeforeValidator(_not_bool)]
Natural = Annotated[int, Field(ge=0, le=MAX_SIZE), BeforeValidator(_not_bool)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def spelt(choices: type[Enum]) -> BeforeValidator:
    """Takes any of an enum's spellings. From Python 3.12 on, pydantic refuses the class itself as a validator."""
    return BeforeValidator(lambda value: choices(value))


def plain(value: Any) -> Any:
    """A NumPy array as a list. Sets are refused: pydantic would take them for tuples, in any order."""
    if isinstance(value, set | frozenset):
        raise ValueError(f"expected a list, which has an order; got {quote(value)}")
    return value.tolist() if isinstance(value, np.ndarray) else value


def per_axis(value: object, rank: int, one: str = "a number") -> list[Any]:
    """One value for each spatial axis; a scalar means every axis."""
    value = plain(value)
    if not isinstance(value, list | tuple):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(f"expected {one}, or {rank} of them for this {rank}-D layout; got {quote(value)}")
    return list(value)


class Model(BaseModel):
    """Frozen, and strict about its keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: object) -> object:
        if isinstance(data, Mapping):
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown field {quote(key)}; {suggest(key, cls.model_fields)}")
        return data

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with some fields changed. Unlike pydantic's own, it validates them."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return self.model_validate({**given, **(update or {})})

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle from an earlier release lacks the fields that were added since, which take their defaults."""
        defaults = {name: field.default for name, field in type(self).model_fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        return [(name, value.value if hasattr(value, "value") else value) for name, value in self if value is not None]
