"""Configures and launches `kernel_src/gather/gather.hpp`."""

from dataclasses import dataclass

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.families.base import Launch, printed
from ckbuilder.families.common.cost import size_class
from ckbuilder.index.sums import GatherSum
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import ceil_div, even_share, is_constant, upper_bound
from ckbuilder.targets import Target

IMAGE_TO_COLUMN = "DeviceImageToColumn"
THREADS = 256
_PARTIALS_VECTOR = 4
_MAX_LOADS_IN_FLIGHT = 16
_TYPICAL_TILE_ELEMENTS = 128 * 128
_MAX_DISCARDED_BYTES = 10 << 20
"""On an H100, discarding more partials from L2 takes longer than it saves."""


def _threads_per_sum(vectors: int, terms: int, target: Target) -> int:
    """Threads share a sum while each has many terms, or while the chip has few threads.

    Eight adjacent threads always take the same terms of adjacent sums, so that together they read a 128-byte line.
    """
    threads = 1
    while threads < THREADS // 8:
        threads_per_multiprocessor, own_terms = vectors * threads / target.multiprocessors, terms / threads
        has_many_terms = own_terms > 8 and threads_per_multiprocessor < 1024
        has_few_threads = own_terms >= 8 and threads_per_multiprocessor < 192
        if not (has_many_terms or has_few_threads):
            break
        threads *= 2
    return threads


@dataclass(frozen=True)
class GatherConfig:
    source_vector: int
    result_vector: int
    vectors_per_thread: int
    unroll: int
    """The terms whose loads are in flight at once."""
    threads_per_sum: int
    discards: bool = False
    """Whether L2 is told to drop the terms once they are summed, in place of writing them back."""

    @staticmethod
    def choose(job: GatherSum, target: Target) -> "GatherConfig":
        source_vector, result_vector = job.source.vector(True), job.result.vector(True)
        # Partials outweigh the result, so a wave's loads are kept contiguous even if that makes its stores narrow.
        if job.of_partials:
            result_vector = min(result_vector, _PARTIALS_VECTOR)
        width, extent = max(source_vector, result_vector), job.source.cols.extent
        loads_per_term = width // source_vector
        terms = job.usual_terms or size_class(upper_bound(extent), target, smallest=4)
        results = size_class(upper_bound(job.result.rows.extent), target) * size_class(job.batches, target, 1)
        is_known = job.usual_terms is not None or type(extent) is int
        if job.of_partials and not is_known and type(job.result.rows.extent) is int:
            # A weight gradient's splits follow its open sizes. All counts get the kernel for one that fills the chip.
            terms = max(target.multiprocessors * _TYPICAL_TILE_ELEMENTS // results, 4)
        vectors = results // width
        threads_per_sum = _threads_per_sum(vectors, terms, target)

        # A thread's terms are loaded in equal batches, as few as the registers allow.
        own_terms = ceil_div(terms, threads_per_sum) if is_known else 8
        unroll = even_share(own_terms, max(_MAX_LOADS_IN_FLIGHT // loads_per_term, 1))
        # In a large launch, a thread with too few loads to cover DRAM's latency takes several vectors.
        vectors_per_thread = 1
        if threads_per_sum == 1 and vectors >= target.multiprocessors * 8192:
            wanted_loads = 8 if source_vector == 1 and terms > 1 else 4
            vectors_per_thread = max(wanted_loads // (unroll * loads_per_term), 1)

        is_dense = source_vector == _PARTIALS_VECTOR and len(job.source.row_modes) == 1 and not job.source.rows.window
        pays = terms >= 4 and 16 * vectors * terms <= _MAX_DISCARDED_BYTES and vectors_per_thread == 1
        discards = job.of_partials and is_dense and pays and target.has_l2_discard
        return GatherConfig(source_vector, result_vector, vectors_per_thread, unroll, threads_per_sum, discards)

    @property
    def width(self) -> int:
        return max(self.source_vector, self.result_vector)

    @property
    def vectors_per_block(self) -> int:
        return THREADS // self.threads_per_sum * self.vectors_per_thread

    def name(self, family: str) -> str:
        narrower_vector = min(self.source_vector, self.result_vector)
        return printed(family, THREADS, self.vectors_per_block, self.width, narrower_vector)

    def launch(self, entry: str, job: GatherSum, signature: Signature, target: Target) -> Launch:
        program, element = Program(signature, target), job.source.tensor.element
        blocks = ceil_div(upper_bound(job.result.rows.extent), self.vectors_per_block * self.width) * job.batches
        row_run = job.source.row_modes[-1].extent
        is_run_known = type(row_run) is int and row_run < 2**31 and not job.source.rows.window
        views = {
            "Terms": write_view(program, "ViewTerms", job.source, True, self.source_vector, element),
            "Result": write_view(program, "ViewResult", job.result, True, self.result_vector, element),
        }
        program.struct(
            "Config",
            types={"Parameters": "::Parameters", "Tile": "::Tile", "Visitor": "NoVisitor", **views},
            constants={
                "vectors_per_thread": self.vectors_per_thread,
                "unroll": self.unroll,
                "threads_per_sum": self.threads_per_sum,
                "discards": self.discards,
                "row_run": upper_bound(row_run) if is_run_known else 0,
                "single_term": is_constant(job.source.cols.extent, 1),
            },
            sizes={"blocks": blocks, "batches": job.batches},
        )
        shared_bytes = THREADS * self.width * element.accumulator.bytes if self.threads_per_sum > 1 else 0
        kernel, parameters = program.finish(
            entry, "Gather<Config>", ["gather/gather.hpp"], blocks, threads=THREADS, shared_bytes=shared_bytes
        )
        return Launch(kernel, parameters, blocks)


def gather_launch(entry: str, job: GatherSum, signature: Signature, target: Target) -> Launch:
    return GatherConfig.choose(job, target).launch(entry, job, signature, target)
