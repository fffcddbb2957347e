"""Batch, group, instance, layer and RMS norm. A problem has one configuration, whose cost is its memory traffic."""

from ckbuilder.families.base import Candidate, Family
from ckbuilder.families.common.cost import size_class
from ckbuilder.families.gather.family import GatherCoefficients
from ckbuilder.families.normalization.plan import NormPlanner
from ckbuilder.index.work import Normalization, Work
from ckbuilder.targets import Target


class Norm(Family):
    coefficients = GatherCoefficients

    def serves(self, work: Work) -> bool:
        return isinstance(work, Normalization) and work.problem.direction in self.operations

    def candidates(self, work: Work, target: Target) -> list[Candidate]:
        assert isinstance(work, Normalization)
        planner = NormPlanner(work, target)
        kernels, tiling = planner.kernel_names, planner.tiling
        read = [work.x, work.y.tensor] if work.dx else [work.x]
        moved = [*read, *read * (len(kernels) > 2), work.dx or work.y.tensor, *work.array_gradients]
        traffic = size_class(tiling.rows * tiling.cols, target) * sum(tensor.element.bytes for tensor in moved)

        def estimate(model: GatherCoefficients) -> float:
            return model.microseconds(traffic, target, len(kernels))

        cost = estimate(GatherCoefficients.of(target))
        settings = {"across": tiling.across, "lanes": tiling.lanes, "vector": tiling.width, "unroll": tiling.unroll}
        name = next(each for each in kernels if "<" in each)
        return [Candidate(self.name, name, None, cost, settings, kernels, planner.plan, estimate)]
