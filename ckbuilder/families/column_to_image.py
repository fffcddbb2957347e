"""Column to image in one launch: each pixel gathers and sums its own terms."""

from ckbuilder.families.base import Candidate, Family
from ckbuilder.families.parts.gather import gather_candidate
from ckbuilder.index.sums import column_to_image
from ckbuilder.index.work import Rearrangement, Work
from ckbuilder.targets import Target


class ColumnToImage(Family):
    name = "DeviceColumnToImage"

    def serves(self, work: Work) -> bool:
        return work.problem.op == "column_to_image"

    def candidates(self, work: Work, target: Target) -> list[Candidate]:
        assert isinstance(work, Rearrangement)
        return [gather_candidate(self.name, column_to_image(work), work.signature, target)]


FAMILY = ColumnToImage()
