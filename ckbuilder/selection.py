"""From a bound problem to the one candidate that will run it."""

from ckbuilder.errors import UnsupportedProblem
from ckbuilder.families import rank
from ckbuilder.families.base import Candidate
from ckbuilder.index.work import Work
from ckbuilder.targets import Target


def select(work: Work, target: Target, wanted: Candidate | None = None) -> Candidate:
    """The cheapest usable candidate, or the one that has the settings of `wanted`."""
    candidates = rank(work, target)
    for candidate in candidates:
        is_wanted = wanted is None or (candidate.family, candidate.settings) == (wanted.family, wanted.settings)
        if candidate.refusal is None and is_wanted:
            return candidate
    reasons: dict[str, dict[str, None]] = {}
    for candidate in candidates:
        reasons.setdefault(candidate.family, {})[candidate.refusal or "it has other configurations that fit"] = None
    lines = "".join(f"\n  {family}: {'; '.join(list(why)[:4])}" for family, why in reasons.items())
    what = f"{wanted.name} does not fit" if wanted else "no kernel fits"
    raise UnsupportedProblem(f"{what} this {work.problem.op} problem on {target.name}:{lines}")
