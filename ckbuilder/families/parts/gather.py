"""Configures and launches `kernel_src/gather.hpp`."""

from dataclasses import asdict, dataclass

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.families.base import Candidate, Launch, Plan, printed
from ckbuilder.families.parts.estimates import CLOCKS_PER_US, LAUNCH_CLOCKS, size_class
from ckbuilder.index.sums import Sum
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import ceil_div, is_constant, most
from ckbuilder.targets import Target

SUM_SLICES = "DeviceSumSlices"
IMAGE_TO_COLUMN = "DeviceImageToColumn"
THREADS = 256


@dataclass(frozen=True)
class Gather:
    source_vector: int
    result_vector: int
    items: int
    """Vectors that a thread makes."""
    together: int
    """Terms whose loads are in flight at once."""
    ways: int
    """Threads that share one vector's terms."""

    @staticmethod
    def choose(job: Sum, target: Target) -> "Gather":
        vectors = job.source.vector(True), job.result.vector(True)
        pieces, extent = max(vectors) // vectors[0], job.source.cols.extent
        terms = size_class(most(extent), target, smallest=4)
        threads = size_class(most(job.result.rows.extent), target) * size_class(job.batches, target, 1) // max(vectors)
        ways = 1
        while ways < 64 and threads * ways < target.units * 1024 and terms >= 16 * ways:
            ways *= 4
        # Enough loads in flight to cover memory's latency, and no more than registers hold.
        together = ceil_div(terms, ways) if type(extent) is int else 8
        together = ceil_div(together, ceil_div(together, max(16 // pieces, 1)))
        items = max(4 // (together * pieces), 1) if ways == 1 and threads >= target.units * 8192 else 1
        return Gather(*vectors, items, together, ways)

    @property
    def width(self) -> int:
        return max(self.source_vector, self.result_vector)

    @property
    def rows(self) -> int:
        """Vectors that a block makes."""
        return THREADS // self.ways * self.items

    def name(self, family: str) -> str:
        return printed(family, THREADS, self.rows, self.width, min(self.source_vector, self.result_vector))

    def launch(self, entry: str, job: Sum, signature: Signature, target: Target) -> Launch:
        program, is_integer = Program(signature, target), job.source.tensor.element.is_integer
        blocks = ceil_div(most(job.result.rows.extent), self.rows * self.width) * job.batches
        views = {
            "From": write_view(program, "Terms", job.source, True, self.source_vector, is_integer),
            "To": write_view(program, "Result", job.result, True, self.result_vector, is_integer),
        }
        program.struct(
            "Config",
            types={"Parameters": "::Parameters", "Tile": "::Tile", **views},
            constants={
                "items": self.items,
                "together": self.together,
                "ways": self.ways,
                "single_term": is_constant(job.source.cols.extent, 1),
            },
            sizes={"blocks": blocks, "batches": job.batches},
        )
        shared_bytes = THREADS * self.width * 4 if self.ways > 1 else 0
        made = program.finish(
            entry, "Gather<Config>", ["gather.hpp"], blocks, threads=THREADS, shared_bytes=shared_bytes
        )
        return Launch(*made, int(blocks))


def gather_launch(entry: str, job: Sum, signature: Signature, target: Target) -> Launch:
    return Gather.choose(job, target).launch(entry, job, signature, target)


def gather_candidate(family: str, job: Sum, signature: Signature, target: Target) -> Candidate:
    """A sum that is a whole problem. It has one configuration, whose cost is its memory traffic."""
    gather = Gather.choose(job, target)
    traffic = sum(view.tensor.span * view.tensor.element.bytes for view in (job.source, job.result))
    cost = (LAUNCH_CLOCKS + traffic / target.memory_bytes / target.units) / CLOCKS_PER_US

    def plan() -> Plan:
        return Plan((gather.launch(family, job, signature, target),))

    return Candidate(family, gather.name(family), None, cost, asdict(gather), (gather.name(family),), plan)
