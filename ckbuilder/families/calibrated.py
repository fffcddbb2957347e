"""Putting a user's coefficients to work.

They change the costs of the configurations that a family lists, and never which ones it lists. Some families list only
their cheapest few, so a search with the user's values could drop the one that a tuning file or a pickle names.
"""

from collections.abc import Iterable
from dataclasses import replace

from ckbuilder.families.base import Candidate, Family
from ckbuilder.families.common.coefficients import bad_file, user_file, user_sections
from ckbuilder.targets import Target


def with_calibrated_costs(family: Family, candidates: Iterable[Candidate], target: Target) -> Iterable[Candidate]:
    if not user_sections(target):
        return candidates
    listed = list(candidates)
    if not any(each._estimate for each in listed):  # Then the target may have no values for its model.
        return listed
    shipped, calibrated = family.coefficients.of(target), family.coefficients.calibrated(target)

    def recost(candidate: Candidate) -> Candidate:
        if candidate.cost is None or candidate._estimate is None:
            return candidate
        try:  # The ratio keeps any handicap that the family has put on its estimate.
            ratio = candidate._estimate(calibrated) / candidate._estimate(shipped)
        except ArithmeticError as error:
            raise bad_file(user_file(target), f"the {shipped.section} model fails with its values: {error}") from None
        return replace(candidate, cost=candidate.cost * ratio)

    return map(recost, listed)
