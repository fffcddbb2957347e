"""The causal kernel's configurations, and their cost model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from ckbuilder.families.common.cost import occupancy, overlapped, size_class
from ckbuilder.families.common.split_k import reduction_cycles
from ckbuilder.families.depthwise.base import DepthwiseCoefficients
from ckbuilder.index.causal import CausalConvolution
from ckbuilder.index.values import ceil_div, is_constant, round_up
from ckbuilder.index.views import LINE_BYTES, SECTOR_BYTES, View
from ckbuilder.problem.causal import STATE_ARRAYS
from ckbuilder.targets import Target

THREADS = 128

_MAX_SHARED_BYTES = 48 << 10
_MAX_REGISTERS = {"ptxas": 168, "amdgpu": 150}
"""AMD's compiler needs more than are counted here."""
_AMDGPU_MAX_CONDITIONS = 48
"""Of a task: its bounds checks and its comparisons of sequences. AMD's compiler keeps each in scalar registers."""
_INDEX_REGISTERS = 32
_STATE_REGISTERS = 28
_ITERATIONS = (1, 4, 16)


@dataclass(frozen=True)
class CausalCoefficients(DepthwiseCoefficients):
    section = "depthwise_causal"

    # A thread's instructions. Each FMA, and each conversion of an element, counts as one.
    access_instructions: float
    """For one load or store, with its address and bounds check."""
    activation_instructions: float
    """For SiLU or its derivative."""
    task_instructions: float
    """For finding a task's coordinates."""

    line_cycles: float
    """What the L1 cache takes for each line that a wave's access touches."""
    halo_miss_rate: float
    """The share of the halo's loads that cost as much as one from DRAM."""
    narrow_store_penalty: float
    """The share by which DRAM falls short of its rate, times the bytes in one store."""
    partial_sector_penalty: float
    """What the result's bytes cost more for each further store that it takes to fill a sector."""
    tail_penalty: float
    """The share of one wave of blocks by which the SMs or CUs finish unevenly."""


class Access(NamedTuple):
    """How a thread reads or writes an array."""

    along_channels: bool
    vector: int


class CausalArrays:
    """The views, and all that every configuration needs to know of them."""

    def __init__(self, work: CausalConvolution, target: Target) -> None:
        self.work, self.target = work, target
        self.views = {name: work.view(name) for name in work.tensors}
        self.channels, self.taps = work.extents["g"], work.extents["x"]
        self.is_one_step = is_constant(work.extents["w"], 1)
        self.channels_last = self.is_one_step or self.views["x"].along_rows
        self.reduces = "dweight" in work.tensors or "dbias" in work.tensors
        self.has_states = any(name in work.tensors for name in STATE_ARRAYS)
        self.batch = max(size_class(work.extents["n"], target, 1), 1)
        self.length = size_class(work.extents["w"], target, 4)
        """This and `batch` are size classes where the sizes are open."""

        weight = self.views["w"]
        self.filter_vector = View(weight.operand, weight.rows + weight.cols).vector(True)

    def access(self, name: str, channels: int, positions: int) -> Access:
        """The widest one for a thread with so many channels and positions."""
        view = self.views[name]
        if name == "w":
            return Access(False, math.gcd(self.filter_vector, channels * self.taps))
        if name in STATE_ARRAYS:  # A thread moves a state's positions in runs, whatever the size of its task.
            return Access(False, view.vector(False))
        return Access(view.along_rows, math.gcd(view.width, channels if view.along_rows else positions))


@dataclass(frozen=True)
class CausalConfig:
    """A thread's task is `channels` channels at `positions` positions, and it takes `iterations` of them."""

    arrays: CausalArrays
    channels: int
    positions: int
    iterations: int

    def access(self, name: str) -> Access:
        return self.arrays.access(name, self.channels, self.positions)

    @cached_property
    def channel_vectors(self) -> int:
        """Of a block. One wave spans the axis that is adjacent in memory, as far as that is long enough."""
        arrays = self.arrays
        if arrays.channels_last:
            return min(_next_power_of_2(arrays.channels // self.channels), max(32, THREADS // self._tasks_per_channel))
        return max(THREADS // _next_power_of_2(ceil_div(arrays.length, self.positions)), 1)

    @property
    def task_threads(self) -> int:
        return THREADS // self.channel_vectors

    @property
    def _tasks_per_channel(self) -> int:
        return _next_power_of_2(self.tasks)

    @property
    def tasks(self) -> int:
        """Of one channel vector, for the size class."""
        return self.arrays.batch * ceil_div(self.arrays.length, self.positions)

    @property
    def filter_values(self) -> int:
        return self.channels * (self.arrays.taps + 1)

    @property
    def shared_bytes(self) -> int:
        return 4 * self.filter_values * (THREADS + 1) if self.arrays.reduces else 0

    @cached_property
    def halos(self) -> dict[str, tuple[int, int]]:
        """For each array that a task loads, the further positions before and after its own."""
        history, work = self.arrays.taps - 1, self.arrays.work
        future = history if work.is_backward else 0
        halos = {"x": (history, future), "seq_idx": (history, future), "dy": (0, future)}
        return {name: halo for name, halo in halos.items() if name in work.tensors}

    def vectors(self, name: str) -> int:
        """A task's accesses to an array."""
        rows, (along_channels, vector) = 1 if name == "seq_idx" else self.channels, self.access(name)
        runs = (self.positions, *self.halos.get(name, ()))
        return rows // vector * sum(runs) if along_channels else rows * sum(ceil_div(run, vector) for run in runs)

    def vector_bytes(self, name: str) -> int:
        return self.access(name).vector * self.arrays.views[name].tensor.element.bytes

    @cached_property
    def registers(self) -> int:
        """An estimate for one thread: the loads in flight, the filter and its gradient, and the widened window."""
        arrays, out = self.arrays, self.access("out")
        loaded = sum(self.vectors(name) * ceil_div(self.vector_bytes(name), 4) for name in self.halos)
        filters = self.filter_values * (1 + arrays.reduces)
        windows = self.channels * arrays.taps * (1 + arrays.work.is_backward)
        results = self.channels * (1 if out.along_channels else out.vector)
        # The compiler starts many positions' activations at once, so their gradients are all live.
        results += self.channels * self.positions * arrays.work.is_backward
        return loaded + filters + windows + results + _INDEX_REGISTERS + _STATE_REGISTERS * arrays.has_states

    @property
    def occupancy(self) -> int:
        registers, shared_bytes = round_up(self.registers, 8), max(self.shared_bytes, 1)
        return max(occupancy(self.arrays.target, THREADS, registers, shared_bytes), 1)

    @property
    def comparisons(self) -> int:
        """Of two positions' sequences, in one task."""
        return (self.positions + self.halos["x"][1]) * self.arrays.taps if "seq_idx" in self.halos else 0

    @property
    def fits(self) -> bool:
        checks = self.positions + sum(self.halos["x"])
        if self.arrays.target.compiler == "amdgpu" and 2 * checks + self.comparisons // 2 > _AMDGPU_MAX_CONDITIONS:
            return False
        return self.registers <= _MAX_REGISTERS[self.arrays.target.compiler] and self.shared_bytes <= _MAX_SHARED_BYTES

    def _lane_bytes(self, name: str) -> int:
        """How far apart two adjacent lanes access an array; a line's bytes if they are further."""
        view = self.arrays.views[name]
        if not self.arrays.channels_last:
            distance = LINE_BYTES if view.along_rows else self.positions
        elif name == "seq_idx":
            distance = 0
        elif name in STATE_ARRAYS and not view.along_rows:
            distance = self.channels * self.arrays.work.extents["s"]
        else:
            distance = self.channels if view.along_rows or self.arrays.is_one_step else LINE_BYTES
        return min(distance * view.tensor.element.bytes, LINE_BYTES)

    def microseconds(self, model: CausalCoefficients) -> float:
        """The launch is bound by instruction issue, by the L1 cache, by DRAM, or by the latency of its blocks."""
        arrays, target, work = self.arrays, self.arrays.target, self.arrays.work
        splits = ceil_div(self.tasks, self.task_threads * self.iterations)
        iterations = min(self.iterations, ceil_div(self.tasks, self.task_threads))
        blocks = splits * ceil_div(arrays.channels, self.channels * self.channel_vectors) / target.multiprocessors
        waves = max(blocks / self.occupancy, 1)

        accesses: dict[str, float] = {name: self.vectors(name) for name in (*self.halos, "out")}
        for name in work.tensors.keys() & STATE_ARRAYS:  # Only a sequence's first task moves them.
            elements = self.channels * (arrays.taps - 1 + work.extents["s"])
            accesses[name] = elements / ceil_div(arrays.length, self.positions)
        filter_loads = self.channels * arrays.taps // self.access("w").vector
        instructions = iterations * (self._arithmetic(model) + model.access_instructions * sum(accesses.values()))
        instructions += model.access_instructions * filter_loads + 2 * self.filter_values
        issue = math.ceil(blocks) * instructions * THREADS / target.fmas_per_cycle

        def lines(lane_bytes: int) -> float:
            return max(min(lane_bytes, LINE_BYTES) * THREADS / LINE_BYTES, THREADS / target.wave_size)

        task_lines = sum(count * lines(self._lane_bytes(name)) for name, count in sorted(accesses.items()))
        filter_bytes = self.channels * arrays.taps * work.tensors["w"].element.bytes
        filter_lines = filter_loads * lines(filter_bytes if arrays.channels_last else 0)
        cache = math.ceil(blocks) * (iterations * task_lines + filter_lines) * model.line_cycles

        waits = iterations * (1 + arrays.has_states / ceil_div(arrays.length, self.positions))
        latency = waves * (instructions + waits * model.load_latency + model.block_latency)
        cycles = overlapped(model.overlap_norm, issue, cache, latency, self._dram_cycles(model))
        cycles = cycles * (1 + model.tail_penalty / waves) + model.launch_cycles
        if arrays.reduces:
            partial_bytes = 4 * splits * arrays.channels * (arrays.taps + 1)
            cycles += reduction_cycles(
                partial_bytes, target, model.reduction_launch_cycles, model.reduction_dram_passes
            )
        return cycles / model.cycles_per_microsecond

    def _arithmetic(self, model: CausalCoefficients) -> float:
        """A task's instructions apart from its accesses."""
        work, taps = self.arrays.work, self.arrays.taps
        activation = model.activation_instructions if work.problem.activation else 0
        conversions = sum(self.positions + sum(halo) for halo in self.halos.values()) + self.positions / 2
        if not work.is_backward:
            arithmetic = self.positions * (taps + activation)
        else:
            recomputed = (self.positions + taps - 1) * (taps + activation) if activation else 0
            arithmetic = recomputed + self.positions * (taps + (taps + 1) * self.arrays.reduces)
        return self.channels * (conversions + arithmetic) + 2 * self.comparisons + model.task_instructions

    def _dram_cycles(self, model: CausalCoefficients) -> float:
        arrays, target = self.arrays, self.arrays.target
        read = (halo for name, halo in self.halos.items() if name != "seq_idx")
        halo_share = 0 if arrays.length <= self.positions else model.halo_miss_rate / self.positions
        passes = sum(1 + halo_share * sum(halo) for halo in read)
        stores_per_sector = min(self._lane_bytes("out"), SECTOR_BYTES) / self.vector_bytes("out")
        passes += 1 + model.partial_sector_penalty * max(stores_per_sector - 1, 0)
        passes *= 1 + model.narrow_store_penalty / self.vector_bytes("out")
        positions = passes * arrays.length + 2 * arrays.work.extents["s"] * arrays.has_states
        moved = positions * arrays.batch * arrays.channels * arrays.views["x"].tensor.element.bytes
        return model.dram_passes * moved / target.multiprocessors / target.dram_bytes_per_cycle


def _next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def fitting_configs(arrays: CausalArrays) -> Iterator[CausalConfig]:
    """The smallest task is listed even if it spills, so that every filter has a kernel."""
    # Only a sequence's first task may reach into its initial state.
    fewest = arrays.taps - 1 if arrays.has_states else 1
    all_positions = [1] if arrays.is_one_step else [count for count in (1, 2, 4, 8, 16, 32) if count >= fewest]
    all_channels = [count for count in (1, 2, 4, 8) if arrays.channels % count == 0]
    if arrays.reduces and not arrays.channels_last and "seq_idx" not in arrays.work.tensors:
        all_channels = [1]  # A second channel would share no load with the first, and its sums take registers.
    for channels, positions, iterations in product(all_channels, all_positions, _ITERATIONS):
        config = CausalConfig(arrays, channels, positions, iterations)
        if config.fits or (channels, positions) == (1, all_positions[0]):
            yield config
