"""Depthwise convolution with a large filter on matrix cores: configures `kernel_src/depthwise/banded.hpp`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from ckbuilder.families.base import Candidate, Decline, Plan, printed
from ckbuilder.families.common.cost import CYCLES_PER_US, overlapped
from ckbuilder.families.common.mma import matrix_instructions, write_matrix_op
from ckbuilder.families.depthwise.launch import LATENCY, DepthwiseFamily, Grid, launch_cycles
from ckbuilder.families.depthwise.strips import INPUT, OUTPUT, Frame, Sizes, Slide, Strips
from ckbuilder.index.values import ceil_div, round_up, upper_bound
from ckbuilder.index.views import View
from ckbuilder.index.work import Work
from ckbuilder.targets import MatrixInstruction, Target

_SIDE = 16
"""Of the matrix instruction."""
_FEWEST_TAPS = 25
_MAX_THREADS = 256


class Area(NamedTuple):
    """A matrix in a channel's shared memory. `pitch` and `start` are in bytes."""

    rows: int
    cols: int
    pitch: int
    start: int = 0


@dataclass(frozen=True)
class Bands:
    """One kernel. A task is a single step of a strip, which here is a tile of up to 32 by 32 outputs."""

    strips: Strips
    target: Target
    instruction: MatrixInstruction
    group: int
    """Channels in a block, each with a wave of its own."""

    @property
    def depth(self) -> int:
        """Columns of the patch in one fragment."""
        return 32 if self.instruction.lanes == "Cdna" else 16

    @cached_property
    def _held(self) -> tuple[range, range]:
        """The first task's patch. Where one tile spans the image, it has no padding but a last row of zeros."""

        def held(slide: Slide, spare: int, unit: int) -> range:
            first, count = (0, slide.sizes[INPUT] + spare) if slide.is_whole else (slide.start, slide.span)
            return range(first, first + round_up(count, unit))

        return held(self.strips.rows, 1, 1), held(self.strips.cols, 0, self.depth)

    @cached_property
    def areas(self) -> dict[str, Area]:
        """The sums take the patch's place. Each row of taps has zeros on either side, which make it a band."""
        rows, cols = self.strips.rows, self.strips.cols
        tile, window = (rows.outputs, cols.outputs), (rows.axis.taps, cols.axis.taps)
        (tap_rows, tap_cols), (sum_rows, sum_cols) = (tile, window) if self.strips.frame.is_wgrad else (window, tile)
        # An odd number of 16-byte chunks puts eight adjacent rows in different banks.
        patch = Area(len(self._held[0]), len(self._held[1]), 2 * len(self._held[1]) + 16)
        sums = Area(sum_rows, sum_cols, 4 * round_up(sum_cols, _SIDE) + 16)
        end, zeros = max(patch.rows * patch.pitch, round_up(sum_rows, _SIDE) * sums.pitch), 2 * (self.depth + _SIDE)
        taps = Area(tap_rows, tap_cols, round_up(2 * tap_cols, 16) + zeros, end + zeros)
        return {"Patch": patch, "Sums": sums, "Taps": taps}

    @property
    def channel_bytes(self) -> int:
        taps = self.areas["Taps"]
        return taps.start + taps.rows * taps.pitch

    @property
    def tiles(self) -> tuple[int, int]:
        """Instructions down and across the sums."""
        return ceil_div(self.areas["Sums"].rows, _SIDE), ceil_div(self.areas["Sums"].cols, _SIDE)

    @property
    def resident(self) -> int:
        """Blocks that a unit holds. Sixteen waves leave each enough registers."""
        room = self.target.multiprocessor_shared_bytes // (self.group * self.channel_bytes + self.target.shared_reserve)
        return max(min(room, 16 // self.group), 1)

    @cached_property
    def _views(self) -> dict[str, tuple[View, bool, int]]:
        """Each with the side that its vectors run along, and their length."""
        views = {}
        for name, view, cols in (
            ("In", self.strips.patch(*self._held), len(self._held[1])),
            ("Out", self.strips.output, self.strips.cols.outputs),
        ):
            deep = math.gcd(view.vector(True), self.group, self.strips.frame.channel_count)
            views[name] = (view, True, deep) if deep > 1 else (view, False, math.gcd(view.vector(False), cols))
        return views

    def _turns(self, tasks: int) -> int:
        """Several rounds of blocks balance the units, but each block of a gradient adds a slice."""
        blocks = (1 if self.strips.frame.is_wgrad else 4) * self.resident * self.target.multiprocessors
        return max(ceil_div(tasks, max(blocks // ceil_div(self.strips.frame.channel_count, self.group), 1)), 1)

    @property
    def _task_cycles(self) -> float:
        """How long one of a block's tasks keeps its unit busy."""
        frame, target, (m, n) = self.strips.frame, self.target, self.tiles
        patch, taps = self.areas["Patch"], self.areas["Taps"]
        staged, tile = patch.rows * patch.cols, self.strips.rows.outputs * self.strips.cols.outputs
        # For each row of taps: the parts of its band that are not all zeros, and the reads of shared memory.
        fragments = n * min(patch.cols, round_up(taps.cols + _SIDE - 1, self.depth)) / _SIDE
        reading = 4 * m * patch.cols / _SIDE + 2 * min(4 * fragments, (taps.cols + 2 * _SIDE) / 8)
        multiplying = 1.2 * taps.rows * max(m * fragments * 2 * _SIDE**3 / target.matrix_flops_per_cycle, reading)
        moved = zip((staged, tile), self._views.values(), strict=True)
        moving = sum(count * (4 + 40 / vector) / target.fmas_per_cycle for count, (_, _, vector) in moved)
        # With channels last, each pixel is a cache line of its own.
        scattered = 0.75 * staged + (0.75 if frame.is_wgrad else 2) * tile if frame.channels_last else 0
        return self.group * (multiplying + moving + 50) + scattered

    def cycles(self, sizes: Sizes) -> float:
        """The factors are fitted to timings on an H100."""
        frame, target, busy = self.strips.frame, self.target, self._task_cycles
        tasks, tile = sizes.strips(self.strips.cols) * sizes.length, self.strips.rows.outputs * self.strips.cols.outputs
        turns = self._turns(tasks)
        on_unit = ceil_div(ceil_div(tasks, turns) * ceil_div(frame.channel_count, self.group), target.multiprocessors)
        start = 1000 + LATENCY * ceil_div(frame.taps, 4 * target.wave_size)
        latency = ceil_div(on_unit, self.resident) * (start + turns * (2 * LATENCY + busy))
        memory = 2 * tasks * frame.channel_count * 2 * tile / target.multiprocessors / target.dram_bytes_per_cycle
        total = overlapped(3, on_unit * turns * busy, latency, memory)
        return total + launch_cycles(frame, ceil_div(tasks, turns), target)

    def plan(self, entry: str) -> Plan:
        grid = Grid(self.strips, self.target, self.group, 1, self._turns(int(upper_bound(self.strips.tasks.extent))))
        types = {name: grid.view(name, *view) for name, view in self._views.items()}
        types |= {
            name: grid.program.struct(f"Area{name}", constants=area._asdict()) for name, area in self.areas.items()
        }
        types["Op"] = write_matrix_op(grid.program, self.instruction)
        constants = {
            "channel_bytes": self.channel_bytes,
            "row_shift": self.strips.rows.start + self.strips.rows.shift - self._held[0].start,
            "col_shift": self.strips.cols.start + self.strips.cols.shift - self._held[1].start,
        }
        return grid.plan(
            entry,
            "DepthwiseBands",
            "depthwise/banded.hpp",
            types,
            constants,
            min_occupancy=1 if self.target.compiler == "amdgpu" else self.resident,
            threads=self.group * self.target.wave_size,
            shared_bytes=self.group * self.channel_bytes,
        )


def _side(size: int, unit: int) -> int:
    """Of a tile: at most two instructions, and as even a share of the image as can be."""
    if type(size) is not int:
        return _SIDE if size <= _SIDE else 2 * _SIDE
    return max(size, 1) if size <= 2 * _SIDE else round_up(ceil_div(size, ceil_div(size, 2 * _SIDE)), unit)


class Banded(DepthwiseFamily):
    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        work = self.accepted(work)
        axes = work.window.axes
        probe = Frame(work, flat=len(axes) == 1)
        element = probe.element
        if element.bytes != 2 or not target.matrix:
            raise Decline("it needs matrix instructions for fp16 or bf16")
        instruction = next(each for each in matrix_instructions(work.problem, target) if each.size == _SIDE)
        if len(axes) > 2 or probe.layer_count > 1 or any(axis.stride > 1 or axis.dilation > 1 for axis in axes):
            raise Decline("it takes 1-D and 2-D filters without stride or dilation, and no multiplier in backward data")
        if probe.taps < _FEWEST_TAPS:
            raise Decline(f"it pays only with {_FEWEST_TAPS} taps or more")
        height, width = _side(probe.rows.sizes[OUTPUT], 1), _side(probe.slides[-1].sizes[OUTPUT], 8)
        strips = Strips(Frame(work, probe.flat, height), width)
        listed = [Bands(strips, target, instruction, group) for group in (8, 4, 2)]
        fitting = [
            bands
            for bands in listed
            if bands.group * target.wave_size <= _MAX_THREADS
            and bands.group * bands.channel_bytes <= target.shared_bytes
            and math.prod(bands.tiles) <= 4
        ]
        if not fitting:
            raise Decline("the filter is too large for shared memory or registers")
        for bands in fitting:
            settings = {"channels": bands.group, "rows": int(height), "columns": int(width)}
            name = printed(self.name, bands.group * target.wave_size, *settings.values())
            cost, plan = bands.cycles(strips.frame.sizes(target)) / CYCLES_PER_US, partial(bands.plan, self.name)
            yield Candidate(self.name, name, None, cost, settings, self.kernels(work, name), plan)
