"""A choice as text for people to read."""

from collections.abc import Mapping

from ckbuilder.problem.spelling import printable
from ckbuilder.selection.choice import Choice

_MAX_GROUPS_SHOWN = 4


def describe(choice: Choice) -> str:
    """The problem's fields, the kernels in launch order, and the settings of the selected candidate."""
    fields = choice.bound.work.problem.model_dump(mode="json", exclude_none=True)
    op = fields.pop("op")
    if requests := fields.pop("implementation", None):
        fields |= {f"implementation.{name}": value for name, value in requests.items() if value is not False}
    if len(sizes := fields.get("sizes", ())) > _MAX_GROUPS_SHOWN:
        fields["sizes"] = f"{sizes[:_MAX_GROUPS_SHOWN]} and {len(sizes) - _MAX_GROUPS_SHOWN} more"
    caveat = "" if choice.bound.is_declared else ", for typical values of the open sizes"
    lines = [
        f"Problem: {op}",
        *_table(fields),
        f"Kernels on {choice.target.name}, in launch order:",
        *(f"  {name}" for name in choice.names),
        f"Parameters of {choice.candidate.family}{caveat}:",
        *_table(choice.candidate.settings),
    ]
    return "\n".join(lines)


def _table(values: Mapping[str, object]) -> list[str]:
    """One line for each value. An expression may hold line breaks and control characters, which are escaped."""
    width = max(map(len, values), default=0)
    return [f"  {name:{width}}  {printable(str(value))}" for name, value in values.items()]
