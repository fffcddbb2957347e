"""The cycles that a patch kernel takes. The factors are fitted to timings on an H100."""

import math

from ckbuilder.families.common.cost import SIMDS, overlapped
from ckbuilder.families.direct.block import Block, Shape, Tiling
from ckbuilder.families.direct.stencil import CHUNK, SIDE
from ckbuilder.index.values import ceil_div, round_up


class Estimate:
    """For one tiling of so many places, in so many tiles."""

    def __init__(self, tiling: Tiling, places: int, tiles: float) -> None:
        self.tiling, self.tiles = tiling, tiles
        layout, stencil, target, last = (
            tiling.layout,
            tiling.layout.stencil,
            tiling.target,
            tiling.layout.stencil.slides[-1],
        )
        moved, channels = (tiling.patch, tiling.results), layout.bundles * layout.span
        self.tile_bytes = sum(2 * each.items * each.access.width for each in moved)
        self.copying = sum(each.items * (each.access.width + each.pieces * each.access.lines) / 32 for each in moved)
        """The cycles for which a tile's copies keep shared memory busy."""

        # So many teams share each 128 bytes of the result.
        sharers = 64 / channels if layout.teams > 1 and not stencil.channels_first else 0
        self.cache = self.tile_bytes / 42 * max(0.5 + 0.5 * sharers, 1)
        # Traffic is added where a block's rows or channels end within a sector of memory.
        row = layout.tile[-1] * stencil.groups * min(stencil.inputs * last.stride, stencil.outputs * last.phases)
        ragged = 5 / max(row, 16) + (0.14 if sharers and channels % 16 else 0)
        self.least_memory = places * stencil.place_bytes / target.dram_bytes_per_cycle / target.multiprocessors
        self.sharers, self.scatter = sharers, 0.01 * sharers + ragged

    def _tile_cycles(self, block: Block, waves: float) -> float:
        """How long a tile keeps the unit's busiest part busy, if it issues instructions as for so many waves."""
        tiling, layout, target, shape = self.tiling, self.tiling.layout, self.tiling.target, block.shape
        m, n, depth = shape.m, shape.n, layout.step_chunks * CHUNK
        # A wave makes passes of so many steps. Each step reads fragments; a pass has stores and other instructions.
        if not layout.stencil.is_wgrad:
            steps, fragments = layout.steps, m + n * (not shape.in_registers)
            stores, others = m * n, 10 + 12 * m + 14 * m * n
        elif not target.has_ldmatrix:  # It gathers a fragment element by element.
            steps, fragments, stores, others = 1, 4 * (m + n), 0, 8 * (25 + m)
        else:
            steps, fragments, stores, others = 1, m + n, 0, m + (14 if block.unrolled else 58)
        matrix = 1.1 * waves * block.passes * steps * m * n * 2 * SIDE * SIDE * depth / target.matrix_flops_per_cycle

        fragment_cycles = depth / 4 * (2 if tiling.instruction.lanes == "Rdna3" else 1)
        reading = shape.waves * block.passes * (steps * fragments * fragment_cycles + stores * 2 * tiling.held.bytes)
        shared = 0.66 * (reading + self.copying) / target.shared_ports

        instructions = block.passes * (steps * (fragments + 2 * m * n) + others)
        for each in (tiling.patch, tiling.results):
            instructions += ceil_div(each.items, block.threads) * ((8 if shape.hoisted else 24) + 6 * each.pieces) + 30
        issue = 1.12 * instructions * waves * target.wave_size / target.fmas_per_cycle
        return overlapped(3, matrix, shared, issue, self.cache)

    def cycles(self, block: Block) -> float:
        layout, target = self.tiling.layout, self.tiling.target
        crew = min(block.room, math.ceil(self.tiles))
        on_unit, rounds = ceil_div(crew * layout.teams, target.multiprocessors), math.ceil(self.tiles / crew)
        if layout.stencil.is_wgrad:
            steady, ends = self._gradient(block, on_unit, rounds, crew)
        else:
            steady, ends = self._filter(block, on_unit, rounds)
        if block.resident * block.shape.waves < 2 * SIMDS and target.compiler == "amdgpu":
            steady *= 4  # A last resort, as in the tiled kernel: nothing hides a lone wave's stalls.
        # No timing of channels first went into the factors, so there it has to win by a margin.
        return (steady + ends) * (1.2 if layout.stencil.channels_first else 1)

    def _filter(self, block: Block, on_unit: int, rounds: int) -> tuple[float, float]:
        """The steady state, which memory, a unit's blocks together or one block's latency bounds, and the two ends."""
        tiling, shape = self.tiling, block.shape
        busy = self._tile_cycles(block, shape.waves)
        memory = self.least_memory * (0.89 + self.scatter + 0.02 / on_unit)
        together = rounds * busy * (on_unit + _skew(shape))
        # Without a second buffer, only other blocks can hide the wait for an asynchronous copy.
        waiting = 1900 if shape.buffers == 1 and tiling.is_async else 0
        alone = rounds * (0.85 * busy * max(8 / shape.waves, 1) ** 0.4 + 400 + waiting)

        first_tile = 0.9 * self.tile_bytes / tiling.target.dram_bytes_per_cycle
        filters = 0.015 * tiling.layout.filter_elements * (1 + tiling.accesses.filter_pieces)
        return overlapped(4, memory, together, alone) + 0.02 * alone, 1500 + on_unit * (first_tile + filters)

    def _gradient(self, block: Block, on_unit: int, rounds: int, crew: int) -> tuple[float, float]:
        """The same. Its ends have the first tiles, the sums' way to a slice, and the second kernel."""
        shape, stencil, target = block.shape, self.tiling.layout.stencil, self.tiling.target
        busy = 0.78 * self._tile_cycles(block, round_up(shape.waves * on_unit, SIMDS) / on_unit)
        waste = 0.83 * self.scatter + 0.01 * max(self.sharers - 1, 0) ** 2 + 0.014 * (on_unit - 1)
        memory = self.least_memory * (0.89 + waste)
        # A block that has its unit to itself leaves it idle between tiles, and longer if it stores the patch there.
        is_copied = self.tiling.patch.is_async
        idle = 0 if on_unit > 1 else 0.1 * busy + (140 if is_copied else 275)
        together = rounds * (busy * (on_unit + 3.3 * _skew(shape)) + idle)
        # A buffer is filled and multiplied in turn. Registers that hold the next tile count as a second one.
        buffers = shape.buffers if self.tiling.is_async else 2
        alone = rounds * (1560 + 0.76 * busy) / (buffers if is_copied else min(buffers, 2))
        tile = on_unit * self.tile_bytes / target.dram_bytes_per_cycle
        halos = 0.08 * max(rounds * tile - self.least_memory, 0)
        steady = overlapped(7, overlapped(4, memory, alone), together) + halos

        slices = crew * stencil.groups * stencil.outputs * stencil.filter_weights / target.multiprocessors
        sums = 24 * on_unit * shape.waves * shape.m * shape.n
        return steady, 3100 + tile * (1.14 + 0.21 * max(buffers - 2, 0)) + sums + 0.3 * slices


def _skew(shape: Shape) -> float:
    """The share of a tile's time that a unit loses at its barriers."""
    return (0.4 + 0.6 / (shape.m * shape.n)) / shape.waves
