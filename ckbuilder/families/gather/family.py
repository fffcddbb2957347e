"""Column to image and image to column. Each is one launch, in which every result gathers and sums its own terms."""

from dataclasses import dataclass

from ckbuilder.families.base import Candidate, Family, Plan
from ckbuilder.families.common.coefficients import Coefficients
from ckbuilder.families.common.cost import size_class
from ckbuilder.families.gather.plan import GatherConfig
from ckbuilder.index.sums import GatherSum, column_to_image, image_to_column
from ckbuilder.index.work import Rearrangement, Work
from ckbuilder.targets import Target


@dataclass(frozen=True)
class GatherCoefficients(Coefficients):
    section = "gather"

    dram_passes: float
    """How often the bytes of the source and the result cross DRAM."""

    def microseconds(self, traffic: float, target: Target, launches: int = 1) -> float:
        dram_cycles = self.dram_passes * traffic / target.dram_bytes_per_cycle / target.multiprocessors
        return (launches * self.launch_cycles + dram_cycles) / self.cycles_per_microsecond


def traffic_of(job: GatherSum, target: Target) -> int:
    return sum(size_class(view.tensor.span, target) * view.tensor.element.bytes for view in (job.source, job.result))


class Rearrange(Family):
    """It has one configuration for a problem, whose cost is its memory traffic."""

    coefficients = GatherCoefficients

    def candidates(self, work: Work, target: Target) -> list[Candidate]:
        assert isinstance(work, Rearrangement)
        is_sum = work.problem.op == "column_to_image"
        job = column_to_image(work.window, work.columns, work.image) if is_sum else image_to_column(work)
        config = GatherConfig.choose(job, target)
        traffic = traffic_of(job, target)

        def estimate(model: GatherCoefficients) -> float:
            return model.microseconds(traffic, target)

        def plan() -> Plan:
            return Plan((config.launch(self.name, job, work.signature, target),))

        name, cost = config.name(self.name), estimate(GatherCoefficients.of(target))
        settings = {
            "source_vector": config.source_vector,
            "result_vector": config.result_vector,
            "items": config.vectors_per_thread,
            "together": config.unroll,
            "ways": config.threads_per_sum,
        }
        return [Candidate(self.name, name, None, cost, settings, (name,), plan, estimate)]
