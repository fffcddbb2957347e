"""Column to image and image to column. Each is one launch, in which every result gathers and sums its own terms."""

import math
from dataclasses import dataclass

from ckbuilder.families.base import Candidate, Family, Plan, printed
from ckbuilder.families.common.coefficients import Coefficients
from ckbuilder.families.common.cost import size_class
from ckbuilder.families.gather.plan import THREADS, GatherConfig
from ckbuilder.families.gather.transpose import Transpose, transposes_launch
from ckbuilder.index.sums import GatherSum, column_to_image, image_to_column
from ckbuilder.index.values import ceil_div, upper_bound
from ckbuilder.index.views import VECTOR_BYTES, Dim, Side, View, along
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
    """In bytes. Only what the open sizes make of a span takes a size class, as with a convolution's pixels."""
    fixed = max(math.prod(dim.extent for dim in job.result.rows.dims if type(dim.extent) is int), 1)
    tensors = job.source.tensor, job.result.tensor
    return sum(size_class(ceil_div(each.span, fixed), target, 1) * fixed * each.element.bytes for each in tensors)


class Rearrange(Family):
    """It has one configuration for a problem, or two for a change of memory format. The cost is the memory traffic."""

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
        candidates = [Candidate(self.name, name, None, cost, settings, (name,), plan, estimate)]
        if transpose := _transpose(work):
            name, settings = printed(self.name, THREADS, *transpose.tile, "transposed"), {"transposed": True}

            def plan_transpose() -> Plan:
                return Plan((transposes_launch(self.name, [transpose], work.signature, target),))

            candidates.insert(0, Candidate(self.name, name, None, cost, settings, (name,), plan_transpose, estimate))
        return candidates


def _transpose(work: Rearrangement) -> Transpose | None:
    """The work as a copy through shared memory, if it only moves the channels to the end of memory's order, or back."""
    window, image, columns = work.window, work.image, work.columns
    is_copy = work.problem.op == "image_to_column" and window.is_pointwise and all(a.stride == 1 for a in window.axes)
    element = image.tensor.element
    if not is_copy or image.op or columns.op or columns.tensor.element is not element or element.bytes > 4:
        return None
    pixels = Side(tuple(Dim(axis.output_size, {axis.image: 1, axis.output: 1}) for axis in window.axes))
    rows, cols = along("n", window.batch) + pixels, along("g", window.groups) + along("c", window.c)
    source, result = View(image, rows, cols), View(columns, rows, cols)
    if source.along_rows == result.along_rows or upper_bound(cols.extent) * element.bytes < VECTOR_BYTES:
        return None
    return Transpose(source, result, False) if source.along_rows else Transpose(result, source, True)
