"""What the depthwise families share: the problems that they take, their grid of blocks, and wgrad's split-K."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.families.base import Candidate, Decline, Family, Launch, Plan, Settings, printed
from ckbuilder.families.common.coefficients import Coefficients
from ckbuilder.families.common.cost import size_class
from ckbuilder.families.common.split_k import REDUCTION_KERNEL, SplitK, reduction_cycles
from ckbuilder.families.depthwise.geometry import INPUT, OUTPUT, DepthwiseGeometry, Strips
from ckbuilder.index.dynamic import maximum
from ckbuilder.index.products import Product
from ckbuilder.index.values import Dynamic, ceil_div
from ckbuilder.index.views import View
from ckbuilder.index.work import Convolution, Work
from ckbuilder.problem import Gemm
from ckbuilder.targets import Target


class DepthwiseFamily(Family):
    def serves(self, work: Work) -> bool:
        """Each group has one input channel. A single such group with several filters is a stem, and is left out."""
        return isinstance(work, Convolution) and work.window.c == 1 and (work.window.groups > 1 or work.window.k == 1)

    @abstractmethod
    def configurations(self, work: Convolution, target: Target) -> Iterator[Candidate]:
        """A candidate for each. Raises `Decline`."""

    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        assert isinstance(work, Convolution)
        gemm = work.problem.gemm
        if gemm is not Gemm.AUTO:
            raise Decline(f'gemm="{gemm.value}" asks for a GEMM, and this is a direct kernel: use gemm="auto"')
        share = _share_that_gemms_count(work, target)
        for each in self.configurations(work, target):
            yield replace(each, cost=each.cost * share) if each.cost and share < 1 else each

    def candidate(
        self,
        geometry: DepthwiseGeometry,
        threads: int,
        settings: Settings,
        cost: float,
        plan: Callable[[], Plan],
        estimate: Callable[[Any], float],
    ) -> Candidate:
        """Its name lists the block size and then the settings, with 0 and 1 for the flags."""
        figures = (int(value) if isinstance(value, bool) else value for value in settings.values())
        name = printed(self.name, threads, *figures)
        kernels = (name, REDUCTION_KERNEL) if geometry.is_wgrad else (name,)
        return Candidate(self.name, name, None, cost, settings, kernels, plan, estimate)


def _share_that_gemms_count(work: Convolution, target: Target) -> float:
    """Of the pixels that our cost models count. Our costs are scaled by it, so that both are for the same work.

    With open sizes we take a size class for each axis, while a GEMM takes one for all pixels together. Ours may all
    round up, and its classes end at about a million: on a 4096 x 4096 image it estimates a sixteenth of the work.
    """
    geometry = DepthwiseGeometry(work, rows_are_batch=True)
    actual = geometry.call_sizes()
    if not actual.is_open:
        return 1
    side = INPUT if geometry.is_backward_data else OUTPUT  # A GEMM counts the pixels of y, or of dy.
    typical = geometry.selection_sizes(target)
    own_pixels = typical.batch * typical.plane_pixels[side]
    gemm_pixels = size_class(actual.batch * actual.plane_pixels[side], target)
    return min(2 * gemm_pixels / own_pixels, 1)  # A class reaches up to twice its own size.


def launch_bound(occupancy: int, target: Target) -> int:
    """AMD's compiler needs more registers than most configurations count, and would spill to meet a bound."""
    return 1 if target.compiler == "amdgpu" else occupancy


@dataclass(frozen=True)
class DepthwiseCoefficients(Coefficients):
    """The coefficients that all depthwise kernels' models have."""

    load_latency: float
    """The cycles of one load from DRAM."""
    block_latency: float
    """The cycles for which a block waits before its first task and after its last."""
    dram_passes: float
    """How often the activations' bytes cross DRAM."""
    overlap_norm: float
    """The norm by which the times of throughput, latency and DRAM add up."""
    reduction_launch_cycles: float
    reduction_dram_passes: float

    def overhead_cycles(self, geometry: DepthwiseGeometry, splits: int, target: Target) -> float:
        """The launch, and in wgrad the reduction of each split's partial filter."""
        if not geometry.is_wgrad:
            return self.launch_cycles
        partials = splits * geometry.channel_count * geometry.taps * int(geometry.batches)
        partial_bytes = partials * geometry.element.accumulator.bytes
        reduction = reduction_cycles(partial_bytes, target, self.reduction_launch_cycles, self.reduction_dram_passes)
        return self.launch_cycles + reduction


@dataclass(frozen=True)
class StripGrid:
    """How blocks divide the work, as `kernel_src/depthwise/grid.hpp` reads it.

    A block takes a tile of `tile_channels` channels and one split of their tasks. It goes through that split in
    `block_iterations` iterations. In wgrad the tasks are the K dimension, so these splits are those of split-K.
    """

    strips: Strips
    tile_channels: int
    tasks_per_iteration: int
    block_iterations: int
    iterations_per_task: int = 1
    """It is more than one where a block may take a part of a task."""

    def write_view(self, program: Program, name: str, view: View, along_rows: bool, vector: int) -> str:
        return write_view(program, f"View{name}", view, along_rows, vector, self.strips.geometry.element)

    def plan(
        self,
        program: Program,
        entry: str,
        kernel_type: str,
        header: str,
        types: Mapping[str, str],
        constants: Mapping[str, int],
        *,
        threads: int,
        shared_bytes: int,
        min_occupancy: int,
        sizes: Mapping[str, int] | None = None,
    ) -> Plan:
        """Completes the kernel's `Config` with the grid and the filter, and gives the launches."""
        strips, geometry, target = self.strips, self.strips.geometry, program.target
        iterations = ceil_div(strips.task_count, self.tasks_per_iteration) * self.iterations_per_task
        splits = Dynamic(maximum(ceil_div(iterations, self.block_iterations), 1), "splits")
        blocks = splits * geometry.batches * geometry.channel_tiles(self.tile_channels)

        split_k = None
        if geometry.is_wgrad:
            product = Product(strips.output, strips.input, strips.filter, geometry.batches, strips.task_count)
            split_k = SplitK(product, splits, geometry.signature)
        filter_view = split_k.partials() if split_k else strips.filter

        program.struct(
            "Config",
            types={
                "Parameters": "::Parameters",
                "Tile": "::Tile",
                "Visitor": "NoVisitor",
                "Filter": self.write_view(program, "Filter", filter_view, False, 1),
                **types,
            },
            constants={"is_wgrad": geometry.is_wgrad, "tile_channels": self.tile_channels, **constants},
            sizes={
                "blocks": blocks,
                "batches": geometry.batches,
                "tasks": strips.tasks.extent,
                "task_steps": strips.task_steps,
                "block_iterations": Dynamic(self.block_iterations, "block_iterations"),
                "iterations": iterations,
                "tasks_per_iteration": self.tasks_per_iteration,
                **(sizes or {}),
            },
        )
        kernel, parameters = program.finish(
            entry,
            f"{kernel_type}<Config>",
            [header],
            blocks,
            min_occupancy=min_occupancy,
            threads=threads,
            shared_bytes=shared_bytes,
        )
        launch = Launch(kernel, parameters, blocks)
        return split_k.plan(launch, target) if split_k else Plan((launch,))
