"""What the depthwise families share: the problems that they take, and the launches around their kernels."""

from dataclasses import dataclass
from functools import cached_property

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.families.base import Decline, Family, Launch, Plan
from ckbuilder.families.common.cost import LAUNCH_CYCLES
from ckbuilder.families.common.split_k import REDUCTION_KERNEL, SplitK
from ckbuilder.families.depthwise.strips import Frame, Strips
from ckbuilder.index.products import Product
from ckbuilder.index.values import Dynamic, ceil_div, upper_bound
from ckbuilder.index.views import View
from ckbuilder.index.work import Convolution, Work
from ckbuilder.problem import Direction, Gemm
from ckbuilder.targets import Target

LATENCY = 700
"""Cycles of a load from device memory."""


class DepthwiseFamily(Family):
    def serves(self, work: Work) -> bool:
        return isinstance(work, Convolution) and work.window.c == 1 and (work.window.groups > 1 or work.window.k == 1)

    def accepted(self, work: Work) -> Convolution:
        """`gemm`, and all of `implementation` but the family, describe an implicit GEMM."""
        assert isinstance(work, Convolution)
        gemm = work.problem.gemm
        if gemm is not Gemm.AUTO:
            raise Decline(f'gemm="{gemm.value}" asks for a GEMM, and this is a direct kernel: use gemm="auto"')
        return work

    def kernels(self, work: Convolution, name: str) -> tuple[str, ...]:
        return (name, REDUCTION_KERNEL) if work.problem.direction is Direction.BACKWARD_WEIGHT else (name,)


def launch_cycles(frame: Frame, slices: int, target: Target) -> float:
    """What the launches add, and a gradient's second stage."""
    if not frame.is_wgrad:
        return LAUNCH_CYCLES
    partial_bytes = 4 * slices * frame.channel_count * frame.taps * int(frame.batches)
    return 2 * LAUNCH_CYCLES + 2.4 * partial_bytes / target.multiprocessors / target.dram_bytes_per_cycle


@dataclass(frozen=True)
class Grid:
    """A block takes `channels` channels, and `width` tasks in each of its turns."""

    strips: Strips
    target: Target
    channels: int
    width: int
    turns: int

    @cached_property
    def program(self) -> Program:
        return Program(self.strips.frame.work.signature, self.target)

    @cached_property
    def _slices(self) -> SplitK:
        strips, tasks = self.strips, upper_bound(self.strips.tasks.extent)
        count = Dynamic(max(ceil_div(ceil_div(tasks, self.width), self.turns), 1), "slices")
        product = Product(strips.output, strips.input, strips.filter, strips.frame.batches, tasks)
        return SplitK(product, count, strips.frame.work.signature)

    def view(self, name: str, view: View, along_rows: bool, vector: int) -> str:
        is_integer = self.strips.frame.element.is_integer
        return write_view(self.program, f"View{name}", view, along_rows, vector, is_integer)

    def plan(
        self,
        entry: str,
        body: str,
        header: str,
        types: dict[str, str],
        constants: dict[str, int],
        **launch: int,
    ) -> Plan:
        """A gradient's blocks store unrounded slices, which a second kernel sums in a fixed order."""
        strips, frame, slices = self.strips, self.strips.frame, self._slices
        blocks = slices.count * frame.batches * ceil_div(frame.channel_count, self.channels)
        filters = slices.partials() if frame.is_wgrad else strips.filter
        own = {"Parameters": "::Parameters", "Tile": "::Tile", "Filter": self.view("Filter", filters, False, 1)}
        self.program.struct(
            "Config",
            types=own | types,
            constants={"gradient": frame.is_wgrad, "block_channels": self.channels, **constants},
            sizes={
                "blocks": blocks,
                "batches": frame.batches,
                "tasks": strips.tasks.extent,
                "steps": strips.steps,
                "turns": Dynamic(self.turns, "turns"),
                "all_turns": ceil_div(upper_bound(strips.tasks.extent), self.width),
                "width": self.width,
            },
        )
        first = Launch(*self.program.finish(entry, f"{body}<Config>", [header], blocks, **launch), int(blocks))
        if not frame.is_wgrad:
            return Plan((first,))
        return slices.plan(first, self.target)
