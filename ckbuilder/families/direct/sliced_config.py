"""The configurations of `kernel_src/direct/sliced.hpp`: their waves, shared memory and registers."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache

from ckbuilder.families.common.cost import SIMDS, occupancy
from ckbuilder.families.direct.config import SHARED_GRANULE, DirectTiling, fragment_registers, step_chunks
from ckbuilder.families.direct.cost import DirectSizes
from ckbuilder.families.direct.geometry import ATOM, CHUNK_BYTES, PatchLayout, Stencil
from ckbuilder.families.direct.search import Extents, pixel_tile
from ckbuilder.families.direct.views import NarrowestAccesses
from ckbuilder.index.values import ceil_div, even_share, round_up
from ckbuilder.targets import MatrixInstruction, Target

MAX_COLUMNS = 256
_MAX_REGISTERS = {"MmaSync": 216, "Cdna": 232, "Rdna3": 248, "Rdna4": 248}
"""The largest estimate with which each lane layout's compiler did not spill."""
_WAVES = (4, 8)
_PIXEL_ATOMS = (2, 4, 7, 8)
"""A wave's. Seven suit the sides of 7 x 2**i that many networks have."""
_MAX_UNROLLED_ATOMS = 1800
"""The loop over a slice is unrolled, so this bounds the size of the code."""
_LONG_WINDOW_CHUNKS = 128
"""A longer window takes several times as long to compile, so it gets the smallest slice."""
_LOAD_WEIGHT = 0.15
"""Roughly what loading a pixel of the patch costs, beside multiplying one with all its taps."""


class SlicedConfig:
    """One kernel, whose waves form a grid of pixels x columns. It fits the target if `occupancy` is not 0."""

    def __init__(self, tiling: DirectTiling, waves_pixels: int, waves_n: int, stages: int) -> None:
        self.tiling, self.waves_pixels, self.waves_n, self.stages = tiling, waves_pixels, waves_n, stages
        self.stencil, self.layout, self.target = stencil, layout, target = tiling.stencil, tiling.layout, tiling.target
        self.waves = waves_pixels * waves_n
        self.threads = self.waves * target.wave_size
        self.m, self.n = ceil_div(layout.pixels, ATOM * waves_pixels), ceil_div(layout.columns, ATOM * waves_n)
        """A wave's MMA atoms along the pixels and the columns."""
        self.rows_ahead = max(16 // fragment_registers(tiling.instruction) // self.n, 1) + 1
        """The fragments of the patch that a wave reads ahead. Fewer do if each is multiplied for longer."""
        self.shared_bytes = stages * layout.patch_elements * stencil.element_bytes
        self.patch_rounds = ceil_div(tiling.patch.chunks, self.threads)

        # The deepest prefetch that the registers allow. A short k-step hides less of L2's latency, and so takes more.
        most_sets = 6 if self.m < 4 else 4
        depths = [sets for sets in range(most_sets, 1, -1) if layout.k_steps % sets == 0]
        budget = _MAX_REGISTERS[tiling.instruction.lanes]
        self.filter_sets = next((sets for sets in depths if self._estimate_registers(sets) <= budget), 0)
        """The k-steps whose filters are in registers, or on their way there."""

        fits = self.filter_sets and self.shared_bytes <= target.shared_bytes
        fits = fits and layout.k_steps * self.m * self.n <= _MAX_UNROLLED_ATOMS
        self.registers = round_up(self._estimate_registers(self.filter_sets), 8)
        allotted_bytes = self.shared_bytes + SHARED_GRANULE
        self.occupancy = occupancy(target, self.threads, self.registers, allotted_bytes) if fits else 0

    @property
    def min_occupancy(self) -> int:
        """The launch bound. AMD's compiler would spill to meet one, so it is only held to two waves on a SIMD."""
        if self.target.compiler == "amdgpu":
            return min(self.occupancy, 2 * SIMDS // self.waves)
        return self.occupancy

    @property
    def packed_elements(self) -> int:
        """The size of the packed filters."""
        layout, columns = self.layout, self.waves_n * self.n * ATOM
        return layout.channel_tiles * columns * self.stencil.slices * self.stencil.window_elements

    def _estimate_registers(self, filter_sets: int) -> int:
        tiling, target, patch = self.tiling, self.target, self.tiling.patch
        accumulators = self.m * self.n * ATOM * ATOM // target.wave_size
        fragments = filter_sets * self.n + self.rows_ahead + 1 + tiling.instruction.splits
        if tiling.instruction.converts_to and not tiling.instruction.splits:  # Converted operands are held beside them.
            fragments += 2 * (self.n + 1)
        prefetched = 0 if patch.is_async else self.patch_rounds * max(patch.access.vectors, CHUNK_BYTES // 4)
        bookkeeping = 32
        return accumulators + fragments * fragment_registers(tiling.instruction) + self.m + prefetched + bookkeeping


def sliced_configs(
    stencils: Sequence[Stencil], target: Target, instruction: MatrixInstruction
) -> Iterator[tuple[SlicedConfig, DirectSizes]]:
    """All that fit. The stencils differ in their slices alone, which ascend."""
    extents, accesses = Extents.of(stencils[0], target), NarrowestAccesses(stencils[0])
    stencils = [each for each in stencils if each.window_chunks <= _LONG_WINDOW_CHUNKS] or stencils[:1]

    @cache
    def tile_of(waves_pixels: int, m: int) -> tuple[int, ...]:
        return pixel_tile(stencils[0], extents, waves_pixels * m * ATOM, waves_pixels * ATOM, _LOAD_WEIGHT)

    for stencil, (channels, waves_n), waves in itertools.product(stencils, _channel_tiles(stencils[0]), _WAVES):
        waves_pixels = waves // waves_n
        for tile in dict.fromkeys(tile_of(waves_pixels, m) for m in _PIXEL_ATOMS):
            layout = PatchLayout(stencil, tile, 1, channels, step_chunks(instruction), target.shared_banks)
            tiling = DirectTiling(layout, accesses, target, instruction)
            # cp.async needs a second stage to write to. Registers can stand in for one, at the price of a barrier.
            for stages in (1,) if stencil.slices == 1 else (2,) if tiling.patch.is_async else (2, 1):
                config = SlicedConfig(tiling, waves_pixels, waves_n, stages)
                if config.occupancy:
                    yield config, extents.sizes(tile)


def _channel_tiles(stencil: Stencil) -> list[tuple[int, int]]:
    """The result channels that a block may take, each with the waves that share them. A wave has up to four atoms."""
    channels, phases = stencil.result_channels, stencil.phases
    counts = {channels}
    if stencil.groups == 1 and phases == 1:
        balanced = (round_up(even_share(channels, most), most // 4) for most in (64, 128, 256))
        counts = {min(count, channels) for count in balanced}
    found: list[tuple[int, int]] = []
    for count, waves_n in itertools.product(sorted(counts), (1, 2, 4)):
        n = ceil_div(count * phases, ATOM * waves_n)
        has_idle_wave = (waves_n - 1) * n * ATOM >= count * phases
        if n <= 4 and (waves_n == 1 or n > 1) and not (has_idle_wave and found):
            found.append((count, waves_n))
    return found
