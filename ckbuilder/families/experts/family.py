"""Each step of an expert layer has one configuration, whose cost is its memory traffic."""

from functools import partial

from ckbuilder.families.base import Candidate, Family
from ckbuilder.families.common.cost import size_class
from ckbuilder.families.experts.plan import PLANNERS, THREADS
from ckbuilder.families.gather.family import GatherCoefficients
from ckbuilder.index.work import ExpertStep, Work
from ckbuilder.targets import Target


class ExpertSteps(Family):
    coefficients = GatherCoefficients

    def candidates(self, work: Work, target: Target) -> list[Candidate]:
        assert isinstance(work, ExpertStep)
        kernels, planner = PLANNERS[work.problem.step]
        traffic = sum(size_class(tensor.span, target) * tensor.element.bytes for tensor in work.tensors.values())
        cost = GatherCoefficients.of(target).microseconds(traffic, target, len(kernels))
        name, settings = f"{self.name}<{work.problem.step}>", {"threads": THREADS}
        return [Candidate(self.name, name, None, cost, settings, kernels, partial(planner, work, target))]
