"""How long a sliding depthwise kernel takes, and the cut of its work that makes that least."""

import math
from typing import NamedTuple

from ckbuilder.families.common.cost import overlapped
from ckbuilder.families.depthwise.launch import LATENCY, launch_cycles
from ckbuilder.families.depthwise.sliding import THREADS, Sliding
from ckbuilder.families.depthwise.strips import OUTPUT, Sizes
from ckbuilder.index.values import ceil_div

_OVERLAP = 1.8
"""The norm by which issue, latency and memory add up."""


class Schedule(NamedTuple):
    cycles: float
    steps: int
    """In a task."""
    turns: int
    """The tasks that a thread takes, one after another."""


class Estimate:
    """Of one kernel at these sizes. The factors are fitted to timings on an H100."""

    def __init__(self, kernel: Sliding, sizes: Sizes) -> None:
        self.kernel, self.sizes, frame, rows = kernel, sizes, kernel.strips.frame, kernel.strips.rows
        self.strips, self.resident = sizes.strips(kernel.strips.cols), kernel.resident
        self.teams = ceil_div(frame.channel_count, kernel.group * kernel.channels) * int(frame.batches)
        """Sets of blocks that differ in their channels or their batch."""
        self.memory = self._memory_cycles()

        # A thread's instructions for a step, for the start of a task, and for its filters.
        row = kernel.layers * (3 * kernel.row_loads + kernel.row_elements)
        products = kernel.layers * len(rows.links) * len(kernel.strips.cols.links) * kernel.channels
        others = 2 * kernel.held_taps if frame.looped else 3 * kernel.result_accesses + kernel.results
        self.for_step = products + rows.advance * row + others + 15
        self.for_task = (rows.span - rows.advance) * row + 80
        self.for_filters = 3 * kernel.held_taps + 9 * ceil_div(kernel.group * kernel.channels * frame.taps, THREADS)

    def _memory_cycles(self) -> float:
        """Narrow accesses and short runs fall below the memory's rate, and stores suffer most."""
        kernel, sizes, frame, target = self.kernel, self.sizes, self.kernel.strips.frame, self.kernel.target
        read, written = (n * each.tensor.element.bytes for n, each in zip(sizes.planes, frame.operands, strict=True))
        moved = read * (1 + 0.1 * frame.flat * math.log(frame.layer_count * int(frame.batches))) + written
        if not kernel.staged:
            channels = kernel.group * kernel.channels
            splits_lines = frame.channels_last and channels < frame.channel_count and channels * kernel.size % 128 > 0
            moved *= 1 + 0.2 / (kernel.vectors[OUTPUT] * kernel.size) + 0.07 * splits_lines
            if not frame.channels_last:
                moved *= 1 + (60 if frame.is_wgrad else 200) / (sizes.width * kernel.size)
        return 0.88 * moved * sizes.batch * frame.channel_count / target.multiprocessors / target.dram_bytes_per_cycle

    def _all_turns(self, steps: int) -> int:
        """If one block were to do all its team's work. A staged kernel takes an image in each turn."""
        if self.kernel.staged:
            return self.sizes.batch
        return max(ceil_div(self.strips * ceil_div(self.sizes.length, steps), self.kernel.workers), 1)

    def _blocks(self, rounds: int) -> int:
        """Those of one team that fill the device so many times."""
        return max(rounds * self.resident * self.kernel.target.multiprocessors // self.teams, 1)

    def _weigh(self, steps: int, turns: int, all_turns: int) -> Schedule:
        kernel, frame, target = self.kernel, self.kernel.strips.frame, self.kernel.target
        passes, blocks = frame.layer_count if frame.looped else steps, ceil_div(all_turns, turns)
        on_unit = ceil_div(blocks * self.teams, target.multiprocessors)
        instructions = turns * (passes * self.for_step + self.for_task) + self.for_filters
        issue = on_unit * instructions * THREADS / target.fmas_per_cycle
        waits = 4 if kernel.staged else 1 + (passes - 1) * (1 if frame.looped else 0.55) / kernel.ahead
        latency = ceil_div(on_unit, self.resident) * (instructions + (2 + turns * waits) * LATENCY)
        cycles = overlapped(_OVERLAP, issue, latency, self.memory)
        cycles *= 1 + 0.1 / max(on_unit / self.resident, 1)  # Units finish unevenly, by a share of one block's time.
        return Schedule(cycles + launch_cycles(frame, blocks, target), steps, turns)

    def _cuts(self, free: tuple[int, ...]) -> tuple[int, ...]:
        """Into how many tasks a strip may be cut: any of `free`, unless the kernel fixes it."""
        if self.kernel.staged:
            return (max(self.kernel.workers * self.sizes.batch // self.strips, 1),)
        return (self.sizes.length,) if self.kernel.strips.frame.looped else free

    def rough(self) -> float:
        """The cycles of one likely schedule, which just fills the device. They serve to shorten the list."""
        (cut,) = self._cuts((max(self._blocks(1) * self.kernel.workers // max(self.strips, 1), 1),))
        steps = ceil_div(self.sizes.length, cut)
        all_turns = self._all_turns(steps)
        blocks = self._blocks(1 if self.kernel.strips.frame.is_wgrad else 4)
        return self._weigh(steps, ceil_div(all_turns, blocks), all_turns).cycles

    def best(self) -> Schedule:
        length, fills, schedules = self.sizes.length, [self._blocks(rounds) for rounds in (1, 2, 4)], []
        for steps in {ceil_div(length, cut) for cut in self._cuts((1, 2, 3, 4, 8, 16, 128, length))}:
            all_turns = self._all_turns(steps)
            for turns in {1, *(ceil_div(all_turns, blocks) for blocks in fills)}:
                schedules.append(self._weigh(steps, turns, all_turns))
        return min(schedules)
