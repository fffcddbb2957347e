"""One configuration of `kernel_src/depthwise/sliding.hpp`, and what it takes of a unit."""

import math
from copy import copy
from functools import lru_cache

from ckbuilder.families.common.cost import occupancy
from ckbuilder.families.depthwise.strips import INPUT, OUTPUT, Sizes, Strips
from ckbuilder.index.values import ceil_div, round_up
from ckbuilder.targets import Target

THREADS = 128
_MAX_SHARED = 56 << 10
_MAX_REGISTERS = 232


class Sliding:
    """A thread takes a set of adjacent `channels`, and has the loads of `ahead` steps in flight.

    If `staged` is not 0, whole planes pass through shared memory, and so many threads share each. How long the strips
    are, and how many a thread takes in turn, are launch arguments; the rest goes by the `typical` sizes.
    """

    def __init__(self, strips: Strips, typical: Sizes, target: Target, channels: int, staged: int = 0) -> None:
        self.strips, self.typical, self.target = strips, typical, target
        self.channels, self.staged, self.ahead = channels, staged, 1
        frame, rows, cols = strips.frame, strips.rows, strips.cols
        self.size = frame.element.bytes
        self.layers = 1 if frame.looped else frame.layer_count
        """Those that the window holds at once."""
        self.held_taps = channels * self.layers * rows.axis.taps * cols.axis.taps
        self.filter_pitch = (ceil_div(channels * frame.taps * self.size, 4) | 1) * 4
        """Bytes of a set's filters in shared memory. An odd number of words spreads the threads over the banks."""

        self.vectors = self._vectors()
        """Elements in an access to the input, and to the output."""
        pixels = set(cols.links)
        self.row_elements = len(pixels) * channels
        self.row_loads = len({pixel * channels // self.vectors[INPUT] for pixel in pixels})
        """The accesses that bring those elements of a window's row."""
        self.results = rows.outputs * cols.outputs * channels
        self.result_accesses = self.results // self.vectors[OUTPUT]

        self.group, self.workers = self._block()
        """A block's sets of channels, and its threads on each."""
        self.capacities = [_capacity(frame.plane_size(side)) for side in (INPUT, OUTPUT)] if staged else [0, 0]
        self.bases, self.shared_bytes = self._shared_memory()
        self.registers = self._registers()

    def _vectors(self) -> tuple[int, int]:
        frame, cols = self.strips.frame, self.strips.cols
        if self.channels > 1:
            return self.channels, self.channels
        adjacent = cols.outputs if cols.spacing == 1 else 1
        return math.gcd(frame.row_vectors[INPUT], cols.piece), math.gcd(frame.row_vectors[OUTPUT], adjacent)

    def _block(self) -> tuple[int, int]:
        frame = self.strips.frame
        sets = frame.channel_count // self.channels
        if self.staged:
            group = THREADS // self.staged
            return min(group - group % 8 if group > 8 else group, sets), self.staged
        tasks = self.typical.strips(self.strips.cols) * self.typical.length // (1 if frame.looped else 4)
        most_sets = min(sets, THREADS, max(_MAX_SHARED * 2 // 3 // self.filter_pitch, 1))
        set_bytes = self.channels * self.size if frame.channels_last else None
        group = _sets_in_block(sets, most_sets, set_bytes, min(tasks + 1, THREADS))
        return group, THREADS // group

    def _shared_memory(self) -> tuple[tuple[int, int], int]:
        """Where the staged input and output start, and the end. A gradient's threads add up their sums over them."""
        frame = self.strips.frame
        input_at = 0 if frame.is_wgrad else round_up(self.group * self.filter_pitch, 16)
        output_at = input_at + round_up(self.group * self.capacities[INPUT] * self.size, 16)
        output_bytes = self.group * self.capacities[OUTPUT] * frame.operands[OUTPUT].tensor.element.bytes
        sums_bytes = self.held_taps * (THREADS + 1) * 4 if frame.is_wgrad else 0
        return (input_at, output_at), max(output_at + round_up(output_bytes, 16), sums_bytes)

    def _registers(self) -> int:
        frame, rows, cols = self.strips.frame, self.strips.rows, self.strips.cols
        window = self.layers * rows.span * self.row_elements
        coming = self.layers * rows.advance * self.row_loads * ceil_div(self.vectors[INPUT] * self.size, 4)
        if frame.is_wgrad:
            coming += self.result_accesses * ceil_div(self.vectors[OUTPUT] * self.size, 4)
        formulas = frame.formula_arrays * (6 + cols.outputs * self.channels)
        decoding = 50 if self.size == 1 and not frame.element.is_integer else 0
        return self.held_taps + window + self.ahead * coming + self.results + formulas + decoding + 28

    def depths(self) -> list["Sliding"]:
        """This kernel and, if that can help and fits, the same with the loads of more steps in flight."""
        rows = self.strips.rows
        if self.staged or self.strips.frame.looped or rows.span > 3 * rows.advance:
            return [self]
        deeper = copy(self)
        deeper.ahead = 3 if (rows.span, rows.advance) == (3, 1) else 2
        deeper.registers = deeper._registers()
        return [self, deeper] if deeper.fits else [self]

    @property
    def fits(self) -> bool:
        """AMD's compiler takes more registers than counted, and scalar ones for each access's test."""
        accesses = self.layers * self.strips.rows.advance * self.ahead * self.row_loads + self.result_accesses
        if self.target.compiler == "amdgpu" and (self.registers > 176 or (accesses > 56 and self.strips.width > 1)):
            return False
        return self.registers <= _MAX_REGISTERS and self.shared_bytes <= _MAX_SHARED

    @property
    def resident(self) -> int:
        """Blocks that a unit holds."""
        return max(occupancy(self.target, THREADS, round_up(self.registers, 8), self.shared_bytes), 1)

    @property
    def unrolled(self) -> int:
        """After so many steps, the window and the loads in flight are back in their first registers."""
        rows = self.strips.rows
        return math.lcm(self.ahead, ceil_div(rows.span, rows.advance) if rows.span > 2 * rows.advance else 1)


def _capacity(plane: int) -> int:
    """Room for a staged plane. If its size is open, that is the next power of 4."""
    return plane if type(plane) is int else int(max(4 ** math.ceil(math.log2(plane) / 2), 64))


@lru_cache(maxsize=256)
def _sets_in_block(sets: int, most_sets: int, set_bytes: int | None, tasks: int) -> int:
    """The count that keeps most threads busy and, where sets lie `set_bytes` apart in memory, reads whole lines."""

    def merit(group: int) -> float:
        workers = THREADS // group
        busy = sets / ceil_div(sets, group) * min(workers, tasks) / THREADS
        if set_bytes is None:
            return busy * (1 + workers / THREADS / 10)
        run = group * set_bytes
        return busy * (1 if group == sets or run % 128 == 0 else run / (run + (16 if run % 32 == 0 else 48)))

    return max(range(1, most_sets + 1), key=merit)
