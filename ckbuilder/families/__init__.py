"""The kernel families, and selection among them: enumerate, filter, rank."""

import importlib
import math
import pkgutil

from ckbuilder.families.base import Candidate, Decline, Family
from ckbuilder.index.work import Work
from ckbuilder.problem.spelling import quote, suggest
from ckbuilder.targets import Target

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
FAMILIES: tuple[Family, ...] = tuple(module.FAMILY for module in _MODULES if hasattr(module, "FAMILY"))


def rank(work: Work, target: Target, only: str | None = None) -> list[Candidate]:
    """Every configuration for this work, or `only` a family's: the usable ones from the cheapest, then the refused."""
    wanted = getattr(getattr(work.problem, "implementation", None), "family", None)
    if wanted is not None and wanted.lower() not in (family.name.lower() for family in FAMILIES):
        hint = suggest(wanted, (family.name for family in FAMILIES if family.serves(work)))
        return [Candidate("implementation.family", "implementation.family", f"no family is {quote(wanted)}; {hint}")]
    serving = [family for family in FAMILIES if only in (None, family.name) and family.serves(work)]
    candidates: list[Candidate] = []
    for family in serving:
        try:
            if wanted is not None and wanted.lower() != family.name.lower():
                raise Decline(f"implementation.family asks for {wanted!r}")
            candidates += family.candidates(work, target)
        except Decline as reason:
            candidates.append(Candidate(family.name, family.name, str(reason)))
    return sorted(candidates, key=lambda each: math.inf if each.refusal or each.cost is None else each.cost)
