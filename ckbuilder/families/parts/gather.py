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
_SLICE_VECTOR = 4
_MOST_DISCARDED = 10 << 20
"""Bytes. On an H100, dropping more takes longer than it saves."""


def _ways(vectors: int, terms: int, target: Target) -> int:
    """Terms are shared out while threads have many each, or while the device has few threads. Eight adjacent threads
    always stay in one way, so that they read a whole line."""
    ways = 1
    while ways < THREADS // 8:
        threads_on_unit, own_terms = vectors * ways / target.units, terms / ways
        if not ((own_terms > 8 and threads_on_unit < 1024) or (own_terms >= 8 and threads_on_unit < 192)):
            break
        ways *= 2
    return ways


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
    discards: bool = False
    """Whether the cache is told to drop the terms once they are summed."""

    @staticmethod
    def choose(job: Sum, target: Target) -> "Gather":
        source_vector, result_vector = job.source.vector(True), job.result.vector(True)
        # Slices outweigh the result, so a wave's loads are to be adjacent, and its stores may be narrow.
        if job.of_slices:
            result_vector = min(result_vector, _SLICE_VECTOR)
        width, extent = max(source_vector, result_vector), job.source.cols.extent
        pieces, terms = width // source_vector, size_class(most(extent), target, smallest=4)
        vectors = size_class(most(job.result.rows.extent), target) * size_class(job.batches, target, 1) // width
        ways = _ways(vectors, terms, target)
        # Enough loads in flight to cover memory's latency, and no more than registers hold.
        together = ceil_div(terms, ways) if type(extent) is int else 8
        together = ceil_div(together, ceil_div(together, max(16 // pieces, 1)))
        loads = 8 if source_vector == 1 and terms > 1 else 4
        items = max(loads // (together * pieces), 1) if ways == 1 and vectors >= target.units * 8192 else 1

        is_dense = source_vector == _SLICE_VECTOR and len(job.source.row_walks) == 1 and not job.source.rows.window
        pays = terms >= 4 and 16 * vectors * terms <= _MOST_DISCARDED and items == 1
        discards = job.of_slices and is_dense and pays and not target.is_amd
        return Gather(source_vector, result_vector, items, together, ways, discards)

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
        run = job.source.row_walks[-1].extent
        is_even = type(run) is int and run < 2**31 and not job.source.rows.window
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
                "discards": self.discards,
                "run": most(run) if is_even else 0,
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

    settings = {name: value for name, value in asdict(gather).items() if name != "discards"}
    return Candidate(family, gather.name(family), None, cost, settings, (gather.name(family),), plan)
