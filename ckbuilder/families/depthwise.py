"""Depthwise convolution in every direction without matrix cores: configures and launches `kernel_src/depthwise.hpp`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

from ckbuilder.families.base import Candidate, Decline, Plan, printed
from ckbuilder.families.parts.depthwise_launch import LATENCY, DepthwiseFamily, Grid, launch_clocks
from ckbuilder.families.parts.depthwise_strips import Strips
from ckbuilder.families.parts.estimates import CLOCKS_PER_US, resident_blocks
from ckbuilder.index.values import Dynamic, ceil_div, is_constant, most, round_up
from ckbuilder.index.work import Convolution, Work
from ckbuilder.targets import Target

THREADS = 128
_LONGEST = 64
"""Taps or stride along an axis that slides."""
_MOST_SHARED = 56 << 10
_MOST_PIECES = 64
"""Accesses in a row of the window: the kernel keeps a bit for each."""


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


@dataclass(frozen=True)
class Sliding:
    """One kernel. How long its strips are, and how many a thread takes in turn, are launch arguments."""

    strips: Strips
    target: Target
    channels: int
    ahead: int
    """Steps whose loads are in flight."""
    staged: int = 0
    """If not 0, whole planes pass through shared memory, and so many threads share each."""

    @cached_property
    def size(self) -> int:
        return self.strips.element.bytes

    @property
    def layers(self) -> int:
        return 1 if self.strips.looped else self.strips.layers

    @property
    def held_taps(self) -> int:
        return self.channels * self.layers * self.strips.rows.axis.taps * self.strips.cols.axis.taps

    @property
    def filter_pitch(self) -> int:
        """An odd number of words, which spreads the threads over the banks."""
        return (ceil_div(self.channels * self.strips.taps * self.size, 4) | 1) * 4

    @cached_property
    def vectors(self) -> tuple[int, int]:
        strips = self.strips
        if self.channels > 1:
            return self.channels, self.channels
        return math.gcd(strips.input.vector(False), strips.cols.piece), math.gcd(
            strips.output.vector(False), strips.cols.outputs
        )

    @cached_property
    def unrolled(self) -> int:
        """After so many steps, the window and the loads in flight are back in their first registers."""
        rows = self.strips.rows
        return math.lcm(self.ahead, ceil_div(rows.span, rows.advance) if rows.span > 2 * rows.advance else 1)

    @cached_property
    def _loads(self) -> tuple[int, int]:
        """Accesses for a row of the window, and for a step's outputs."""
        cols, (read, written) = self.strips.cols, self.vectors
        pieces = {pixel * self.channels // read for pixel in cols.links}
        return len(pieces), self.strips.rows.outputs * cols.outputs * self.channels // written

    @cached_property
    def registers(self) -> int:
        strips, rows, cols = self.strips, self.strips.rows, self.strips.cols
        window = self.layers * rows.span * len(set(cols.links)) * self.channels
        words = [ceil_div(vector * self.size, 4) for vector in self.vectors]
        coming = self.layers * rows.advance * self._loads[0] * words[0] + strips.is_gradient * self._loads[1] * words[1]
        results = rows.outputs * cols.outputs * self.channels
        arrays = sum(len(operand.tensors) - 1 for operand in strips.operands)
        epilogue = arrays * (6 + cols.outputs * self.channels)
        decoding = 50 if self.size == 1 and not strips.element.is_integer else 0
        return self.held_taps + window + self.ahead * coming + results + epilogue + decoding + 28

    @property
    def fits(self) -> bool:
        """AMD's compiler takes more registers than counted, and scalar ones for each access's test."""
        accesses = self.layers * self.strips.rows.advance * self.ahead * self._loads[0] + self._loads[1]
        if self.target.is_amd and (self.registers > 176 or (accesses > 56 and self.strips.width > 1)):
            return False
        return self.registers <= 232 and self.regions[2] <= _MOST_SHARED

    @cached_property
    def _typical(self) -> Strips:
        return self.strips.typical(self.target)

    @cached_property
    def block(self) -> tuple[int, int]:
        """Sets of channels, and workers on each."""
        strips, sets = self.strips, self.strips.channel_count // self.channels
        if self.staged:
            group = THREADS // self.staged
            return min(group - group % 8 if group > 8 else group, sets), self.staged
        tasks = int(most(self._typical.tasks.extent)) // (1 if strips.looped else 4)
        most_sets = min(sets, THREADS, max(_MOST_SHARED * 2 // 3 // self.filter_pitch, 1))
        set_bytes = self.channels * self.size if strips.channels_last else None
        group = _sets_in_block(sets, most_sets, set_bytes, min(tasks + 1, THREADS))
        return group, THREADS // group

    @cached_property
    def capacities(self) -> list[int]:
        """Room for a staged plane of the input and of the output. If open, it is the next power of 4."""
        sizes = self.strips.plane_sizes if self.staged else (0, 0)
        return [size if type(size) is int else max(4 ** math.ceil(math.log2(size) / 2), 64) for size in sizes]

    @cached_property
    def regions(self) -> tuple[int, int, int]:
        """Where the staged input and output start in shared memory, and its size."""
        strips, group = self.strips, self.block[0]
        sizes = [0 if strips.is_gradient else group * self.filter_pitch]
        sizes += [
            group * plane * each.tensor.element.bytes
            for plane, each in zip(self.capacities, strips.operands, strict=True)
        ]
        filters, inputs, outputs = (round_up(size, 16) for size in sizes)
        return (
            filters,
            filters + inputs,
            max(filters + inputs + outputs, strips.is_gradient * self.held_taps * (THREADS + 1) * 4),
        )

    @cached_property
    def resident(self) -> int:
        """Blocks that a unit holds."""
        return max(resident_blocks(self.target, THREADS, round_up(self.registers, 8), self.regions[2]), 1)

    @cached_property
    def _instructions(self) -> tuple[int, int, int]:
        """A thread's for a step, for the start of a strip, and for the filters."""
        strips, rows, cols, (loads, stores) = self.strips, self.strips.rows, self.strips.cols, self._loads
        row = self.layers * (3 * loads + len(set(cols.links)) * self.channels)
        products = self.layers * len(rows.links) * len(cols.links) * self.channels
        rest = 2 * self.held_taps if strips.looped else 3 * stores + rows.outputs * cols.outputs * self.channels
        filters = 3 * self.held_taps + 9 * ceil_div(self.block[0] * self.channels * strips.taps, THREADS)
        return products + rows.advance * row + rest + 15, (rows.span - rows.advance) * row + 80, filters

    def _memory_clocks(self, sized: Strips) -> float:
        """Narrow accesses and short runs fall below the memory's rate, and stores suffer most."""
        strips, target, (group, _) = self.strips, self.target, self.block
        pairs = zip(sized.plane_sizes, strips.operands, strict=True)
        read, written = (int(size) * operand.tensor.element.bytes for size, operand in pairs)
        moved = read * (1 + 0.1 * strips.flat * math.log(strips.layers * int(strips.batches))) + written
        if not self.staged:
            is_partial = group * self.channels * self.size % 128 and group * self.channels < strips.channel_count
            moved *= 1 + 0.2 / (self.vectors[1] * self.size) + 0.07 * bool(strips.channels_last and is_partial)
            if not strips.channels_last:
                moved *= 1 + (60 if strips.is_gradient else 200) / (int(sized.cols.sizes[1]) * self.size)
        return 0.88 * moved * int(sized.work.window.batch) * strips.channel_count / target.units / target.memory_bytes

    def schedule(self, sized: Strips) -> tuple[float, int, int]:
        """The least clocks for these sizes, with the steps in a strip and the turns of a block that give them."""
        strips, target, (group, workers), (step, start, filters) = (
            self.strips,
            self.target,
            self.block,
            self._instructions,
        )
        length, batch, memory = max(int(sized.rows.length), 1), int(sized.work.window.batch), self._memory_clocks(sized)
        groups = ceil_div(strips.channel_count, group * self.channels) * int(strips.batches)
        cuts = [length] if strips.looped else [1, 2, 3, 4, 8, 16, 128, length]
        found = []
        for steps in {
            ceil_div(length, cut) for cut in ([max(workers * batch // sized.columns, 1)] if self.staged else cuts)
        }:
            all_turns = batch if self.staged else max(ceil_div(sized.columns * ceil_div(length, steps), workers), 1)
            passes = strips.layers if strips.looped else steps
            waits = 4 if self.staged else 1 + (passes - 1) * (1 if strips.looped else 0.55) / self.ahead
            fills = (max(rounds * self.resident * target.units // groups, 1) for rounds in (1, 2, 4))
            for turns in {1, *(ceil_div(all_turns, slices) for slices in fills)}:
                slices, busy = ceil_div(all_turns, turns), turns * (passes * step + start) + filters
                each = ceil_div(slices * groups, target.units)
                alone = ceil_div(each, self.resident) * (busy + (2 + turns * waits) * LATENCY)
                total = math.fsum(part**1.8 for part in (each * busy * THREADS / target.lanes, alone, memory)) ** (
                    1 / 1.8
                )
                # Units finish unevenly, by a share of one block's time.
                total *= 1 + 0.1 / max(each / self.resident, 1)
                found.append((total + launch_clocks(strips, slices, target), steps, turns))
        return min(found)

    @property
    def clocks(self) -> float:
        return self.schedule(self._typical)[0]

    def plan(self, entry: str) -> Plan:
        _, steps, turns = self.schedule(self.strips)
        strips = self.strips if self.strips.looped else replace(self.strips, steps=Dynamic(steps, "steps"))
        target, (group, workers) = self.target, self.block
        width = most(strips.tasks.extent) // strips.work.window.batch if self.staged else workers
        grid = Grid(strips, target, group * self.channels, width, turns)
        if not target.is_amd:  # NVIDIA's loads can add a constant only to an offset that does not wrap at 32 bits.
            grid.program.need_offset(2**33)
        types = {
            "Rows": grid.program.struct("AxisRows", constants=strips.rows.constants),
            "Cols": grid.program.struct("AxisCols", constants=strips.cols.constants),
        }
        constants = {name: getattr(self, name) for name in ("channels", "layers", "ahead", "unrolled")}
        constants |= {"filter_taps": strips.taps, "filter_pitch": self.filter_pitch, "group": group, "workers": workers}
        constants |= {"looped": strips.looped, "staged": self.staged > 0, "async": not target.is_amd}
        constants["channels_last"] = strips.channels_last
        for side, (name, view) in enumerate((("In", strips.input), ("Out", strips.output))):
            types[name] = types[f"{name}Planes"] = grid.view(name, view, self.channels > 1, self.vectors[side])
            if self.staged:
                run = math.gcd(strips.planes(side).vector(False), group * strips.plane_sizes[side])
                types[f"{name}Planes"] = grid.view(f"{name}Planes", strips.planes(side), False, run)
            guard = view.guards.index(strips.cols.names[side]) if strips.cols.names[side] in view.guards else -1
            own = {"capacity": self.capacities[side], "base": self.regions[side], "guard": guard}
            constants |= {f"{name.lower()}_{key}": value for key, value in own.items()}
        return grid.plan(
            entry,
            "Depthwise",
            "depthwise.hpp",
            types,
            constants,
            blocks_per_unit=1 if target.is_amd else self.resident,
            threads=THREADS,
            shared_bytes=self.regions[2],
        )


def _can_stage(strips: Strips) -> bool:
    """Whether each image is one dense run of planes, which is read as it is."""
    window, read = strips.work.window, strips.operands[: 1 + strips.is_gradient]
    if strips.flat or window.k > 1 or not window.batch or any(each.formula for each in read):
        return False
    walks = (strips.planes(side).col_walks for side in (0, 1))
    return all(len(each) == 1 and is_constant(each[0].steps[0], 1) for each in walks)


def _kernels(work: Convolution, target: Target, flat: bool) -> Iterator[Sliding]:
    probe = Strips(work, flat, 1)
    if any(max(s.axis.taps, s.stride, s.up) > _LONGEST or s.up > 1 < s.axis.dilation for s in (probe.rows, probe.cols)):
        return
    if probe.batches > 1 and not flat:
        return
    widest = math.gcd(probe.input.vector(True), probe.output.vector(True), probe.channel_count)
    length, can_stage = probe.cols.length, _can_stage(probe)
    deep = 3 if (probe.rows.span, probe.rows.advance) == (3, 1) else 2
    depths = (1,) if probe.looped or probe.rows.span > 3 * probe.rows.advance else (1, deep)
    # A width that divides the image wastes nothing, and one that spans it knows where the padding is.
    exact = [n for n in range(3, 17) if length % n == 0] if type(length) is int else []
    for width in sorted({1, 2, 4, 8, 16, *exact}):
        strips = Strips(work, flat, width)
        if max(strips.cols.span // strips.cols.piece, strips.cols.outputs) > _MOST_PIECES:
            continue
        for channels in (n for n in (1, 2, 4, 8) if widest % n == 0):
            yield from (Sliding(strips, target, channels, ahead) for ahead in depths)
        if can_stage:
            least = strips.columns // int(work.window.batch)
            cuts = (least * cut for cut in (1, 2, 4, 7, 8) if cut <= strips.rows.length)
            counts = cuts if type(strips.plane_sizes[0]) is int else (2**i for i in range(8))
            yield from (Sliding(strips, target, 1, 1, workers) for workers in counts if least <= workers <= THREADS)


class Depthwise(DepthwiseFamily):
    name = "DeviceDepthwiseConv_Direct"

    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        work = self.accepted(work)
        forms = (True,) if len(work.window.axes) == 1 else (False, True)
        kernels = [kernel for flat in forms for kernel in _kernels(work, target, flat) if kernel.fits]
        if not kernels:
            raise Decline(
                "the last axis has too many taps or too long a stride for registers, or in backward data both stride "
                "and dilation"
            )
        for kernel in kernels:
            settings = {
                "channels": kernel.channels,
                "columns": kernel.strips.cols.outputs,
                "ahead": kernel.ahead,
                "staged": kernel.staged,
                "flat": kernel.strips.flat,
            }
            name = printed(self.name, THREADS, *map(int, settings.values()))
            cost, plan = kernel.clocks / CLOCKS_PER_US, partial(kernel.plan, self.name)
            yield Candidate(self.name, name, None, cost, settings, self.kernels(work, name), plan)


FAMILY = Depthwise()
