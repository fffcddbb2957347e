"""The sliding-window kernel's cost model, and the search for the schedule that it rates fastest."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ckbuilder.families.common.cost import expected_tiles, overlapped
from ckbuilder.families.depthwise.base import DepthwiseCoefficients
from ckbuilder.families.depthwise.geometry import OUTPUT, StripSizes
from ckbuilder.families.depthwise.sliding_config import THREADS, SlidingWindowConfig
from ckbuilder.index.dynamic import maximum
from ckbuilder.index.values import ceil_div
from ckbuilder.index.views import LINE_BYTES, VECTOR_BYTES

_WAVES = (1, 2, 4)
"""The counts of waves of blocks that a schedule may fill the chip with."""


@dataclass(frozen=True)
class SlidingWindowCoefficients(DepthwiseCoefficients):
    section = "depthwise"

    # A thread's instructions. Each FMA, and each conversion of an element, counts as one.
    load_instructions: float
    """For one load of the input, with its address and bounds check."""
    output_access_instructions: float
    """The same for one store of the output, or in wgrad one load of it."""
    step_instructions: float
    """The main loop's own overhead."""
    task_instructions: float
    """For finding a task's coordinates and masks."""
    filter_copy_instructions: float
    """For copying one tap from global to shared memory."""
    filter_read_instructions: float
    """For reading one tap from there into a register, once in a block."""
    filter_reread_instructions: float
    """The same in each step of a loop over outer taps."""

    # A block's waits, in units of `load_latency`.
    exposed_step_latency: float
    """The share of a load's latency that one step's arithmetic does not hide."""
    staged_iteration_latency: float
    """The waits of one iteration that passes planes through shared memory."""

    # The shares by which DRAM falls short of its rate.
    reread_penalty: float
    """On the input, times the logarithm of the outer taps that read each of its rows again."""
    narrow_store_penalty: float
    """It is divided by the bytes in one access to the output."""
    split_line_penalty: float
    """For channels last, where a channel tile ends within a cache line."""
    wide_strip_penalty: float
    """For channels first, where a thread's outputs take several stores, each to a part of a sector."""
    short_row_penalty: float
    """For channels first. It is divided by the bytes in a row of the output."""
    short_row_penalty_wgrad: float
    """The same for wgrad, which stores no rows."""

    tail_penalty: float
    """The share of one wave of blocks by which the SMs or CUs finish unevenly."""


class StripSchedule(NamedTuple):
    """The launch arguments that divide the work."""

    task_steps: int
    block_iterations: int


class SlidingWindowCost:
    """The model of one configuration at these sizes, for any schedule."""

    def __init__(self, config: SlidingWindowConfig, sizes: StripSizes, model: SlidingWindowCoefficients) -> None:
        geometry, rows, cols = config.geometry, config.rows, config.cols
        self.config, self.geometry, self.target, self.sizes, self.model = config, geometry, config.target, sizes, model
        self.strips, self.occupancy = sizes.strips(cols), config.occupancy
        self.blocks_per_split = geometry.channel_tiles(config.tile_channels) * int(geometry.batches)
        self.dram_cycles = self._dram_cycles()

        # A thread's instructions for each step, for each task, and once for its block.
        window_row = config.window_outer_taps * (model.load_instructions * config.row_loads + config.row_elements)
        if geometry.loops_over_outer_taps:
            other_accesses = model.filter_reread_instructions * config.filter_values
        else:
            other_accesses = model.output_access_instructions * config.output_accesses + config.step_outputs
        self.step_instructions = config.step_fmas + rows.advance * window_row + other_accesses + model.step_instructions
        self.task_instructions = (config.held_rows - rows.advance) * window_row + model.task_instructions
        self.task_instructions += config.lead * (other_accesses + config.lead * config.step_outputs / 2)
        if geometry.may_overhang:
            width, strip = sizes.output_width, cols.phases * cols.outputs
            self.step_instructions *= expected_tiles(width, strip, is_open=True) / ceil_div(width, strip)
        copied_taps = ceil_div(config.tile_channels * geometry.taps, THREADS)
        self.block_instructions = model.filter_read_instructions * config.filter_values
        self.block_instructions += model.filter_copy_instructions * copied_taps

    def _dram_cycles(self) -> float:
        config, geometry, target, sizes, model = self.config, self.geometry, self.target, self.sizes, self.model
        input_bytes, output_bytes = geometry.activation_bytes(sizes)
        rereads = math.log(geometry.outer_taps * int(geometry.batches)) if geometry.rows_are_batch else 0
        dram_bytes = model.dram_passes * (input_bytes * (1 + model.reread_penalty * rereads) + output_bytes)

        if not config.is_staged:  # Staged planes move as whole, coalesced runs.
            slowdown = 1 + model.narrow_store_penalty / (config.vectors[OUTPUT] * config.element_bytes)
            ends_within_line = config.tile_channels * config.element_bytes % LINE_BYTES != 0
            if geometry.channels_last and config.tile_channels < geometry.channel_count and ends_within_line:
                slowdown += model.split_line_penalty
            dram_bytes *= slowdown
            if not geometry.channels_last:
                penalty = model.short_row_penalty_wgrad if geometry.is_wgrad else model.short_row_penalty
                dram_bytes *= 1 + penalty / (sizes.output_width * config.element_bytes)
                if not geometry.is_wgrad and config.cols.outputs * geometry.output_element.bytes > VECTOR_BYTES:
                    dram_bytes *= 1 + model.wide_strip_penalty
        return dram_bytes / target.multiprocessors / target.dram_bytes_per_cycle

    def microseconds(self, schedule: StripSchedule) -> float:
        """The whole launch. It is bound by instruction issue, by the latency of its blocks, or by DRAM."""
        config, geometry, target, model = self.config, self.geometry, self.target, self.model
        steps: float = geometry.outer_taps if geometry.loops_over_outer_taps else schedule.task_steps
        steps += self._lead_steps(schedule.task_steps)
        iterations = schedule.block_iterations
        splits = ceil_div(self._iterations(schedule.task_steps, self.sizes), iterations)
        blocks = ceil_div(splits * self.blocks_per_split, target.multiprocessors)  # On the busiest SM or CU.

        instructions = iterations * (steps * self.step_instructions + self.task_instructions) + self.block_instructions
        issue = blocks * instructions * THREADS / target.fmas_per_cycle

        if config.is_staged:
            task_waits = model.staged_iteration_latency
        else:  # A task waits for all of its first load, and for a share of each later one.
            exposed = 1 if geometry.loops_over_outer_taps else model.exposed_step_latency
            task_waits = 1 + (steps - 1) * exposed / config.prefetch
        block_latency = instructions + model.block_latency + iterations * task_waits * model.load_latency
        latency = ceil_div(blocks, self.occupancy) * block_latency

        cycles = overlapped(model.overlap_norm, issue, latency, self.dram_cycles)
        cycles *= 1 + model.tail_penalty / max(blocks / self.occupancy, 1)
        return (cycles + model.overhead_cycles(geometry, splits, target)) / model.cycles_per_microsecond

    def _lead_steps(self, task_steps: int) -> float:
        """What the transposed form adds to a task, on average. It skips the padding at both ends of a strip."""
        rows, lead = self.config.rows, self.config.lead
        skipped = min(2 * max(-rows.start, 0) / rows.advance, lead)
        return lead - skipped / ceil_div(self.sizes.strip_steps, task_steps)

    def likely_schedule(self) -> StripSchedule:
        """A guess without a search, whose tasks are just short enough to fill the chip. It serves for a shortlist."""
        filling_tasks = self._filling_splits(waves=1) * self.config.task_threads
        tasks_per_strip = self._fixed_tasks_per_strip(self.sizes) or max(filling_tasks // max(self.strips, 1), 1)
        task_steps = ceil_div(self.sizes.strip_steps, tasks_per_strip)
        splits = self._filling_splits(waves=1 if self.geometry.is_wgrad else 4)
        return StripSchedule(task_steps, ceil_div(self._iterations(task_steps, self.sizes), splits))

    def best_schedule(self) -> StripSchedule:
        """The fastest of several task lengths, with one iteration a block or with 1, 2 or 4 waves of blocks."""
        strip_steps, fixed = self.sizes.strip_steps, self._fixed_tasks_per_strip(self.sizes)
        task_counts = (fixed,) if fixed else (1, 2, 3, 4, 8, 16, 128, strip_steps)
        split_counts = [self._filling_splits(waves) for waves in _WAVES]
        schedules = set()
        for task_steps in {ceil_div(strip_steps, tasks) for tasks in task_counts}:
            iterations = self._iterations(task_steps, self.sizes)
            schedules.add(StripSchedule(task_steps, 1))
            schedules.update(StripSchedule(task_steps, ceil_div(iterations, splits)) for splits in split_counts)
        return min(sorted(schedules), key=self.microseconds)

    def scaled(self, schedule: StripSchedule, sizes: StripSizes) -> StripSchedule:
        """The schedule for other sizes of the class: its tasks are about as long, and it has as many splits.

        This is integer arithmetic, which a trace can repeat for each call. A search would be too slow for that.
        """
        if not sizes.is_open:
            return schedule
        tasks_per_strip = self._fixed_tasks_per_strip(sizes) or ceil_div(sizes.strip_steps, schedule.task_steps)
        task_steps = ceil_div(sizes.strip_steps, tasks_per_strip)
        if schedule.block_iterations == 1 and not self.geometry.is_wgrad:
            return StripSchedule(task_steps, 1)
        splits = ceil_div(self._iterations(schedule.task_steps, self.sizes), schedule.block_iterations)
        filling = next((count for count in map(self._filling_splits, _WAVES) if count >= splits), splits)
        return StripSchedule(task_steps, maximum(ceil_div(self._iterations(task_steps, sizes), filling), 1))

    def _fixed_tasks_per_strip(self, sizes: StripSizes) -> int | None:
        """Into how many tasks each strip is cut, unless the schedule is free to choose."""
        if self.config.is_staged:
            return maximum(self.config.task_threads * sizes.batch // sizes.strips(self.config.cols), 1)
        return sizes.strip_steps if self.geometry.loops_over_outer_taps else None

    def _iterations(self, task_steps: int, sizes: StripSizes) -> int:
        """The iterations of one channel tile, over all its splits."""
        if self.config.is_staged:
            return sizes.batch
        tasks = sizes.strips(self.config.cols) * ceil_div(sizes.strip_steps, task_steps)
        return maximum(ceil_div(tasks, self.config.task_threads), 1)

    def _filling_splits(self, waves: int) -> int:
        """The splits whose blocks fill the chip `waves` times."""
        return max(waves * self.occupancy * self.target.multiprocessors // self.blocks_per_split, 1)
