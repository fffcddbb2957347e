"""One entry of a problem file, and the forms in which JSON and TOML hold entries."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, ValidationError
from pydantic.json_schema import models_json_schema

from ckbuilder.errors import ProblemFileError
from ckbuilder.limits import MAX_PROBLEMS
from ckbuilder.problem.fields import Model, Positive
from ckbuilder.problem.models import MODELS, Problem, parse_problem
from ckbuilder.problem.spelling import quote, suggest


@dataclass(frozen=True)
class Entry:
    """A problem, with what its file says about it."""

    problem: Problem
    name: str
    count: int = 1
    """How often a model uses it."""
    note: str | None = None


class _Labels(Model):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str | None = None
    count: Positive = 1
    note: str | None = None


_LABELS = tuple(_Labels.model_fields)
_FILE_KEYS = ("problems", "about", "$schema")


def explain(error: ValidationError) -> str:
    """pydantic's complaints on one line, each with its field."""
    complaints = []
    for each in error.errors()[:5]:
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in each["loc"]).lstrip(".")
        got = "" if each["type"] in ("value_error", "missing") else f"; got {quote(each['input'])}"
        complaints.append(f"{field}{': ' * bool(field)}{each['msg'].removeprefix('Value error, ')}{got}")
    return "; ".join(complaints)


def normal_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A table with its keys in the models' spelling. A repeated key is ambiguous."""
    table: dict[str, Any] = {}
    for written, value in pairs:
        key = written.strip().lower().replace("-", "_").replace(" ", "_")
        if key in table:
            raise ProblemFileError(f"the key {quote(key)} is given twice, as {quote(table[key])} and {quote(value)}")
        table[key] = normal_keys(value.items()) if isinstance(value, dict) else value
    return table


def entries_of(document: object, stem: str) -> list[Entry]:
    """The entries of a parsed file: a table with `problems`, a bare list, or one problem."""
    if isinstance(document, dict):
        document = normal_keys(document.items())
        if "problems" not in document and document.keys() & _ALL_KEYS - {*_LABELS}:
            document = [{key: value for key, value in document.items() if key not in _FILE_KEYS[1:]}]
        elif unknown := [key for key in document if key not in _FILE_KEYS]:
            raise ProblemFileError(f"unknown key {quote(unknown[0])}; {suggest(unknown[0], _FILE_KEYS)}")
        else:
            document = document.get("problems")
    if not isinstance(document, list) or not document:
        raise ProblemFileError(
            f"expected a problem, a list of them, or such a list as 'problems'; got {quote(document)}"
        )
    if len(document) > MAX_PROBLEMS:
        raise ProblemFileError(f"expected at most {MAX_PROBLEMS} problems; got {len(document)}")
    return [_entry(table, stem, index) for index, table in enumerate(document)]


def _entry(table: object, stem: str, index: int) -> Entry:
    where = f"problem {index + 1}"
    if not isinstance(table, dict):
        raise ProblemFileError(f"{where}: expected a table of fields; got {quote(table)}")
    try:
        fields = normal_keys(table.items())
        where += f" ({quote(fields['name'])})" if "name" in fields else ""
        if unknown := [key for key in fields if key not in _ALL_KEYS]:  # The models would not suggest a label.
            raise ProblemFileError(f"unknown field {quote(unknown[0])}; {suggest(unknown[0], sorted(_ALL_KEYS))}")
        if "op" not in fields and "sizes" in fields:
            raise ProblemFileError("'sizes' is no field of a convolution; a grouped GEMM needs 'op': 'grouped_gemm'")
        labels = _Labels.model_validate({key: fields.pop(key) for key in _LABELS if key in fields})
        return Entry(parse_problem(fields), labels.name or f"{stem}/{index}", labels.count, labels.note)
    except ValidationError as error:
        raise ProblemFileError(f"{where}: {explain(error)}") from None
    except ProblemFileError as error:
        raise ProblemFileError(f"{where}: {error}") from None


_ALL_KEYS = {*_LABELS, *(key for model in MODELS.values() for key in model.model_fields)}


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a problem file. It knows each value by its main spelling only."""
    _, schema = models_json_schema([(model, "validation") for model in MODELS.values()])
    definitions = schema["$defs"]
    for op, model in MODELS.items():
        definition = definitions[model.__name__]
        definition["properties"] |= _Labels.model_json_schema()["properties"]
        definition["required"] += [] if op == "conv" else ["op"]
    definitions["Problem"] = {"anyOf": [{"$ref": f"#/$defs/{model.__name__}"} for model in MODELS.values()]}
    one = {"$ref": "#/$defs/Problem"}
    several = {"type": "array", "items": one, "minItems": 1, "maxItems": MAX_PROBLEMS}
    table = {
        "type": "object",
        "properties": {"problems": several, "about": {"type": "string"}, "$schema": {"type": "string"}},
        "required": ["problems"],
        "additionalProperties": False,
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "ckbuilder problem file",
        "anyOf": [table, several, one],
        "$defs": definitions,
    }
