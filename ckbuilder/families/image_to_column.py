"""Image to column: a copy whose stores are adjacent and as wide as alignment allows."""

from ckbuilder.families.base import Candidate, Family
from ckbuilder.families.parts.gather import gather_candidate
from ckbuilder.index.sums import image_to_column
from ckbuilder.index.work import Rearrangement, Work
from ckbuilder.targets import Target


class ImageToColumn(Family):
    name = "DeviceImageToColumn"

    def serves(self, work: Work) -> bool:
        return work.problem.op == "image_to_column"

    def candidates(self, work: Work, target: Target) -> list[Candidate]:
        assert isinstance(work, Rearrangement)
        return [gather_candidate(self.name, image_to_column(work), work.signature, target)]


FAMILY = ImageToColumn()
