"""One configuration of `kernel_src/tiled/gemm.hpp` for one product: its waves, loaders, shared memory and registers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckbuilder.codegen.views import column_run
from ckbuilder.elements import Element
from ckbuilder.families.common.cost import SIMDS, occupancy, run_alignment
from ckbuilder.index.products import Product
from ckbuilder.index.values import Expr, ceil_div, round_up, value_range
from ckbuilder.index.views import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, View
from ckbuilder.problem.expert_steps import SCALE_BLOCK
from ckbuilder.targets import MatrixInstruction, Target

MAX_REGISTERS = 255
MAX_THREADS = 1024
PANEL_BYTES = 128
_MIN_SHUFFLE_HEIGHT = 16
_MAX_LINE_STRIDE = 2**22
_MAX_L1_OPERAND_BYTES = 128 << 10


class Pipeline(NamedTuple):
    """The settings of the one main loop."""

    prefetch: int
    """K-tiles whose global loads are in flight in registers."""
    stages: int
    """K-tiles that shared memory holds."""
    interleaved: bool = False
    """Whether every memory instruction is scheduled between MMAs."""
    dma: bool = False
    """Whether global loads go straight to the LDS. A then has three stages, and B has two if three do not fit."""


# CK's five pipelines, gfx950's, and NVIDIA's multistage ones, which load with cp.async.
PIPELINES = {
    "v1": Pipeline(prefetch=1, stages=1),
    "v2": Pipeline(prefetch=3, stages=1),
    "v3": Pipeline(prefetch=1, stages=1, interleaved=True),
    "v4": Pipeline(prefetch=2, stages=2, interleaved=True),
    "v5": Pipeline(prefetch=2, stages=1, interleaved=True),
    "async": Pipeline(prefetch=1, stages=3, interleaved=True, dma=True),
    "async2": Pipeline(prefetch=1, stages=2),
    "async3": Pipeline(prefetch=1, stages=3),
    "async4": Pipeline(prefetch=1, stages=4),
}


class Loader(NamedTuple):
    """How one operand's tile gets to shared memory, and what that costs a thread in each k-tile.

    `kernel_src/tiled/loader.hpp` derives the same mapping of threads to vectors.
    """

    transposes: bool
    """Whether the threads transpose the tile in registers, to make K contiguous."""
    is_async: bool
    """Whether it uses cp.async or LDS DMA, which need no registers."""
    masked_taps: int
    """For LDS DMA, the filter's taps if each row keeps a bit mask of those that are not padding. Otherwise 0."""
    loads_per_tap: int
    """For LDS DMA, how many of a thread's adjacent panels lie within one tap. Scalar registers then hold the guards."""
    loads: int
    data_registers: int
    address_registers: int
    instructions: int


def result_vector(product: Product) -> int:
    """The elements that a lane stores at once. For a gate it takes two such vectors, which the narrowest wave has."""
    vector = product.e.vector(False)
    return min(vector, product.gate.result.vector(False), 8) if product.gate else vector


def _panels_per_tap(view: View) -> int:
    """The 128-byte runs of rows within which the guarded coordinates stay the same, or 0 unless they are whole."""
    extent = view.row_modes[-1].extent
    if not view.inner_rows_share_guards or type(extent) is not int:
        return 0
    panels, rest = divmod(extent * view.tensor.element.bytes, PANEL_BYTES)
    return 0 if rest else panels


def _masked_taps(view: View) -> int:
    """The taps along K, if a word has a bit for each and no k-tile straddles two. Otherwise 0."""
    if view.along_rows or view.maps or not view.guards or not _panels_per_tap(view.transposed()):
        return 0
    taps = math.prod(value_range(mode.extent)[1] for mode in view.col_modes[:-1])
    return taps if taps <= 32 else 0


@dataclass(frozen=True)
class TiledConfig:
    product: Product
    """It is oriented so that the result is contiguous along N. The tile's sides follow it."""
    target: Target
    instructions: tuple[MatrixInstruction, ...]
    """The MMA instructions to choose from. With none, the kernel uses dot products."""
    dot: str | None
    """The packed dot product, if the target has one for the type."""
    tile_m: int
    tile_n: int
    tile_k: int
    pipeline_name: str
    interwave: bool = False
    persistent: bool = False
    """Whether a block takes one tile after another. Stream-K's blocks do."""
    stream_k: bool = False
    has_moments: bool = False
    """Whether the epilogue takes the result's moments."""

    @cached_property
    def element_bytes(self) -> int:
        return self.product.a.tensor.element.bytes

    @cached_property
    def accumulator_bytes(self) -> int:
        return self.product.a.tensor.element.accumulator.bytes

    @property
    def _accumulator_sets(self) -> int:
        """Under block scales each k-tile is summed in a second set."""
        return 2 if self.product.scales else 1

    @property
    def tile_k_bytes(self) -> int:
        return self.tile_k * self.element_bytes

    @cached_property
    def pipeline(self) -> Pipeline:
        # Dot products have no MMAs to interleave with, so their v4 is plain double buffering.
        if self.pipeline_name == "v4" and not self.instructions:
            return Pipeline(prefetch=1, stages=2)
        pipeline = PIPELINES[self.pipeline_name]
        if pipeline.dma and 3 * (self.tile_m + self.tile_n) * self.tile_k_bytes > self._dma_shared_budget:
            return pipeline._replace(stages=2)
        return pipeline

    @property
    def _dma_shared_budget(self) -> int:
        """A block's share of the LDS, where each SIMD is to have two waves: all for 8 waves, and half for 4."""
        half = self.target.shared_bytes // 2
        return half if (3 * self.tile_m + 2 * self.tile_n) * self.tile_k_bytes <= half else 2 * half

    # Waves and instructions.

    @cached_property
    def waves(self) -> tuple[int, int]:
        """The waves along M and N. A block has one for each SIMD if it can, and more if its accumulators need them."""
        target, is_amdgpu = self.target, self.target.compiler == "amdgpu"
        # AMD's compiler fits 128 accumulators only into the 512 registers of CDNA2 and later, and with a short k-tile.
        has_room = not is_amdgpu or (target.registers == 512 and self.tile_k_bytes <= 64)
        min_waves = SIMDS
        if self.pipeline.dma:  # No k-tile waits in registers.
            has_room, min_waves = True, 2 * SIMDS * self._dma_shared_budget // target.shared_bytes
        max_accumulators = (128 if self.instructions and has_room else 64) * 4 // self.accumulator_bytes
        max_accumulators //= self._accumulator_sets
        # Dot products read the least when each lane's accumulators form a square, and RDNA's lanes form a 4 x 8 grid.
        lane_aspect = 2 if is_amdgpu and target.wave_size == 32 and not self.instructions else 1
        waves_m = waves_n = 1
        while True:
            rows, cols = self.tile_m // waves_m, self.tile_n // waves_n
            fills_simds = waves_m * waves_n >= min_waves
            if max(rows, cols) <= 16 or (fills_simds and rows * cols <= max_accumulators * target.wave_size):
                return waves_m, waves_n
            # The async loop holds two sets of B's fragments but not of A's, so it prefers a tall wave tile.
            if rows * lane_aspect >= cols + self.pipeline.dma and rows > 16:
                waves_m *= 2
            else:
                waves_n *= 2

    @cached_property
    def wave_tile(self) -> tuple[int, int]:
        return self.tile_m // self.waves[0], self.tile_n // self.waves[1]

    @cached_property
    def threads(self) -> int:
        return self.waves[0] * self.waves[1] * self.target.wave_size

    def _fragment_k_bytes(self, instruction: MatrixInstruction | None) -> int:
        """The bytes of K that a wave covers when each lane reads one fragment."""
        if instruction is None:
            return 16
        if instruction.lanes == "Rdna3":
            return instruction.k * self.element_bytes
        return max(16 * self.target.wave_size // instruction.size, instruction.k * self.element_bytes)

    @cached_property
    def by_quarters(self) -> bool:
        """Whether an interleaved loop takes the wave's tile in quarters, so that one fragment along K is enough.

        A k-tile of 64 bytes can then use 16 x 16 instructions.
        """
        rows, cols = self.wave_tile
        # That takes a few more registers where both operands are transposed, and 128 accumulators leave none.
        may_spill = self.product.a.along_rows and self.product.b.along_rows and rows * cols > 64 * 64
        suits = self.element_bytes == 2 and self.tile_k_bytes == 64 and min(rows, cols) >= 32 and not may_spill
        return self.target.has_faster_small_atoms and self.pipeline.interleaved and suits

    @cached_property
    def instruction(self) -> MatrixInstruction | None:
        """16 x 16 instructions are the faster ones for 16-bit types. For other types 32 x 32 saves issue slots."""
        fitting = [each for each in self.instructions if each.size <= min(self.wave_tile)]
        fitting = [each for each in fitting if self._fragment_k_bytes(each) <= self.tile_k_bytes] or fitting
        # An interleaved loop reads one fragment while it multiplies another, so a k-tile needs two.
        if self.pipeline.interleaved and not self.by_quarters:
            twice = [each for each in fitting if self._fragment_k_bytes(each) < self.tile_k_bytes]
            # The first of a size is picked. Plain loops keep the half-rate ones, whose fragments take fewer registers.
            fitting = sorted(twice, key=lambda each: each.half_rate) or fitting
        pick = min if self.element_bytes == 2 else max
        return pick(fitting, key=lambda each: each.size, default=None)

    @property
    def _lane_layout(self) -> str | None:
        return self.instruction.lanes if self.instruction else None

    @cached_property
    def atom_shape(self) -> tuple[int, int]:
        """The rows and columns of results that a wave gets from one MMA or dot product."""
        return (self.instruction.size, self.instruction.size) if self.instruction else (self.target.wave_size // 8, 8)

    # Loads from global memory.

    @cached_property
    def loaders(self) -> tuple[Loader, Loader]:
        return self._loader(self.product.a, self.tile_m), self._loader(self.product.b, self.tile_n)

    @cached_property
    def multistage(self) -> bool:
        """Whether it runs `multistage_loop.hpp`, which needs cp.async for all that it loads, and two steps a k-tile."""
        if self._lane_layout != "MmaSync" or self.product.scales or self._gathers_k:
            return False
        copies_both = self._is_async(self.product.a, self.tile_m) and self._is_async(self.product.b, self.tile_n)
        return copies_both and self.tile_k_bytes >= 64

    def line_stride(self, view: View) -> int:
        """The elements between the lines of the multistage loop's k-tile, or 0 unless that is one small constant."""
        if not self.multistage or view.guards or view.gathers(view.rows):
            return 0
        is_even = column_run(view) % self.tile_k == 0 if view.along_rows else len(view.row_modes) == 1
        stride = (view.col_modes if view.along_rows else view.row_modes)[-1].steps[0]
        return stride if is_even and type(stride) is int and 0 < stride < _MAX_LINE_STRIDE else 0

    def bypasses_l1(self, view: View) -> bool:
        """Whether cp.async should take an operand past L1, which is the faster way unless L1 saves L2 requests.

        It does where all tiles load the same small B, and where adjacent loads of a tile share a 32-byte sector.
        """
        product, span = self.product, view.tensor.span
        run_bytes, splits_sectors = self._run_bytes(view), run_alignment(view) < SECTOR_BYTES
        if view is (product.a if product.is_transposed else product.b):
            is_small = type(span) is int and span * self.element_bytes <= _MAX_L1_OPERAND_BYTES
            return not (is_small or (splits_sectors and run_bytes > VECTOR_BYTES))
        # A's other lines would push B out of L1, which costs more than a long run's one shared sector.
        has_short_runs = not view.along_rows and VECTOR_BYTES < run_bytes < LINE_BYTES
        return not (has_short_runs and (splits_sectors or run_bytes == SECTOR_BYTES))

    def _run_bytes(self, view: View) -> int:
        """Those of an operand's contiguous runs. An open size counts as long, and so splits no class."""
        extent = view.inner_mode.extent
        return extent * self.element_bytes if type(extent) is int else LINE_BYTES

    @property
    def streams_weights(self) -> bool:
        """Whether it is a grouped GEMM whose tile is so thin that it only waits for DRAM."""
        return self.multistage and self.product.groups is not None and min(self.tile_m, self.tile_n) <= 32

    @property
    def has_uneven_k(self) -> bool:
        """Whether K differs between tiles: by the phase of a stride in backward data, or by the group."""
        return isinstance(self.product.a.cols.extent, Expr)

    @property
    def _gathers_k(self) -> bool:
        return any(view.gathers(view.cols) for view in (self.product.a, self.product.b))

    @cached_property
    def overlaps_tiles(self) -> bool:
        """Whether a persistent block starts a tile's loads before it stores the one before, beside their stages."""
        if not self.persistent or self._gathers_k:
            return False
        if self.multistage:
            return self._shuffle_bytes(_MIN_SHUFFLE_HEIGHT) <= self._pipeline_bytes // self.pipeline.stages
        return not any(loader.is_async for loader in self.loaders)

    def _has_transposed_reads(self, vector_bytes: int, rows: int) -> bool:
        """Whether an MN-major tile can lie in shared memory as it is, in panels, for gfx950's reads to transpose."""
        fills_panels = vector_bytes == 16 and rows * self.element_bytes >= PANEL_BYTES
        return self.target.has_transposed_reads and bool(self.instructions) and self.element_bytes <= 2 and fills_panels

    def _transposes(self, view: View, rows: int) -> bool:
        vector_bytes = view.width * self.element_bytes
        ldmatrix_transposes = self._lane_layout == "MmaSync" and self.element_bytes == 2 and vector_bytes >= 4
        return view.along_rows and not (ldmatrix_transposes or self._has_transposed_reads(vector_bytes, rows))

    def _is_async(self, view: View, rows: int) -> bool:
        can_copy = view.width * self.element_bytes >= 4 and view.operand.op is None
        return self.pipeline_name.startswith("async") and can_copy and not self._transposes(view, rows)

    def _loader(self, view: View, rows: int) -> Loader:
        vector_bytes = view.width * self.element_bytes
        in_panels = view.along_rows and self._has_transposed_reads(vector_bytes, rows)
        transposes, is_async = self._transposes(view, rows), self._is_async(view, rows)

        # A thread loads `vectors` vectors from each of `lines` lines.
        run = max(view.width, rows // self.threads) if transposes else 16 // self.element_bytes
        vectors = run // view.width
        divides_k = column_run(view) % self.tile_k != 0
        if in_panels or (is_async and view.along_rows and vector_bytes == 16 and divides_k and self.multistage):
            vectors = ceil_div(rows // view.width, max(self.threads // self.tile_k, PANEL_BYTES // 16))
        lines = max(rows * self.tile_k // (vectors * view.width * self.threads), 1)
        loads = lines * vectors
        row_coords, k_coords = (vectors, lines) if view.along_rows else (lines, vectors)

        masked_taps = _masked_taps(view) if self.pipeline.dma else 0
        panels = _panels_per_tap(view) if self.pipeline.dma and in_panels else 0
        loads_per_tap = panels and math.gcd(panels, vectors)
        offset_registers = 1 if view.tensor.span <= 2**32 else 2
        coord_registers = len(view.guards) + len(view.operand.tensors) * offset_registers

        # Where a k-tile can straddle two filter taps, each thread divides its own k into channel and taps.
        dividing = 6 * (len(view.col_modes) - 1) if divides_k else 0
        if transposes:
            k_coords //= min(max(column_run(view), 1), lines)
        address_registers = row_coords * (coord_registers - bool(panels) * len(view.guards))
        if view.gathers(view.cols):
            address_registers += k_coords
        if self.pipeline.dma and dividing:  # The results of divisions wait in registers, as do their temporaries.
            address_registers += k_coords * coord_registers + 2 * len(view.col_modes)
        is_repacked = not is_async and (transposes or vector_bytes < 4)
        repacking = loads * view.width // 2 if is_repacked else 0
        return Loader(
            transposes,
            is_async,
            masked_taps,
            loads_per_tap,
            loads,
            data_registers=0 if is_async else loads * ceil_div(vector_bytes, 4),
            address_registers=address_registers,
            instructions=loads * (4 + 2 * len(view.guards)) + k_coords * dividing + repacking,
        )

    # Shared memory. The epilogue's CShuffle reuses the main loop's.

    @cached_property
    def _pipeline_bytes(self) -> int:
        stages_a = 3 if self.pipeline.dma else self.pipeline.stages
        scale_bytes = (
            round_up(4 * (self.tile_m + self.tile_n), 256) * self.pipeline.stages if self.product.scales else 0
        )
        return (stages_a * self.tile_m + self.pipeline.stages * self.tile_n) * self.tile_k_bytes + scale_bytes

    @cached_property
    def rounds_first(self) -> bool:
        """Whether the shuffle passes finished results. They have no epilogue, and a lane holds a word of them."""
        result = self.product.e
        is_plain = result.operand.op is None and self.product.gate is None and not self.has_moments
        return is_plain and self._lane_layout == "MmaSync" and result.tensor.element.bytes in (2, 4)

    def _shuffle_bytes(self, rows: int) -> int:
        size = self.product.e.tensor.element.bytes if self.rounds_first else self.accumulator_bytes
        return self.threads // self.target.wave_size * rows * self.wave_tile[1] * size

    @property
    def _free_bytes(self) -> int:
        """What the main loop leaves to the epilogue. While the next tile's copies are in flight, that is one stage."""
        is_shared = self.multistage and self.overlaps_tiles
        return self._pipeline_bytes // self.pipeline.stages if is_shared else self._pipeline_bytes

    @cached_property
    def shuffle_height(self) -> int:
        """The rows of a wave's accumulators that one CShuffle pass takes: as many as the main loop's memory holds."""
        rows = self.wave_tile[0]
        heights = (height for height in range(rows, 0, -_MIN_SHUFFLE_HEIGHT) if rows % height == 0)
        return next((each for each in heights if self._shuffle_bytes(each) <= self._free_bytes), _MIN_SHUFFLE_HEIGHT)

    @property
    def epilogue_bytes(self) -> int:
        return max(self._free_bytes, self._shuffle_bytes(self.shuffle_height))

    @cached_property
    def shared_bytes(self) -> int:
        return max(self._pipeline_bytes, self.epilogue_bytes)

    # Registers and occupancy.

    @cached_property
    def registers(self) -> int:
        """An estimate of a thread's registers, from what the compilers report for these kernels."""
        rows, cols = self.wave_tile
        accumulators = rows * cols // self.target.wave_size * self.accumulator_bytes // 4
        has_wide_fragments = self._lane_layout == "Rdna3" and self.element_bytes == 2
        fragments = rows // self.atom_shape[0] + cols // self.atom_shape[1]
        operands = fragments * (8 if has_wide_fragments else self._fragment_registers)
        if self.pipeline.dma:  # One step's fragments arrive as those of the step before are used up.
            operands += 0 if self.interwave else operands // 2
        elif self.pipeline.interleaved:  # It holds all the fragments of a k-tile.
            operands *= self.tile_k_bytes // self._fragment_k_bytes(self.instruction)
        if self.instruction and self.instruction.converts_to:  # The converted operands are held beside the fragments.
            operands += 2 * fragments
        has_scales_on_nvidia = bool(self.product.scales) and self.target.compiler == "ptxas"
        if not self.instruction and (self.product.a.tensor.element is Element.BF8_OCP or has_scales_on_nvidia):
            operands += fragments  # ptxas widens these to fp16 ahead of their FMAs.
        loading = sum(each.data_registers * self.pipeline.prefetch + each.address_registers for each in self.loaders)
        other = self._other_amdgpu_registers(has_wide_fragments) if self.target.compiler == "amdgpu" else 36
        scaling = 8 + 2 * self.pipeline.prefetch if self.product.scales else 0
        needed = accumulators * self._accumulator_sets + operands + loading + scaling + other
        if not self.multistage:
            return needed + (self._persistent_registers if self.persistent else 0)
        # The multistage loop would like a second set of fragments. ptxas finds room for some, and can do without.
        wanted = needed + max(operands - 20, 0) + 8 * self.persistent
        return max(needed, min(wanted, MAX_REGISTERS))

    @property
    def _persistent_registers(self) -> int:
        """What AMD's compiler keeps from tile to tile: addresses for transpositions and for a long k-tile."""
        holds_long_k_tile = self.pipeline.interleaved and not self.pipeline.dma and self.tile_k_bytes > 64
        return 16 * sum(loader.transposes for loader in self.loaders) + 32 * holds_long_k_tile

    @property
    def _fragment_registers(self) -> int:
        if self.instruction is None or self.instruction.lanes != "Cdna":
            return 4
        return self._fragment_k_bytes(self.instruction) * self.instruction.size // self.target.wave_size // 4

    def _other_amdgpu_registers(self, has_wide_fragments: bool) -> int:
        count = 28
        # A transposition takes a second copy of part of the tile. Interleaved on RDNA4, it copies the whole too.
        transposed = [each.data_registers for each in self.loaders if each.transposes]
        count += sum(min(registers, 12) for registers in transposed)
        if self.pipeline.interleaved and self._lane_layout == "Rdna4":
            count += sum(transposed)
        # Loads of a word or less are many, and their addresses and masks are computed ahead: all, in a deep pipeline.
        narrow_loads = sum(each.loads for each in self.loaders if each.loads == each.data_registers)
        is_deep = self.pipeline.interleaved or self.pipeline.prefetch > 1
        count += 4 * narrow_loads if is_deep else 5 * max(narrow_loads - 48, 0)
        if has_wide_fragments:  # Operands of eight adjacent registers fragment the register file.
            count += 16
        return count

    @cached_property
    def occupancy(self) -> int:
        """The blocks that one SM or CU holds at once."""
        return max(occupancy(self.target, self.threads, self.registers, self.shared_bytes), 1)

    @property
    def resident_blocks(self) -> int:
        return self.occupancy * self.target.multiprocessors

    @cached_property
    def min_occupancy(self) -> int:
        """The launch bound: the blocks that the compiler must leave registers for.

        AMD's compiler aims for the most waves by itself, and spills to meet a bound. CDNA is held to 256 registers all
        the same, which keeps its accumulators out of the AGPRs, from which they would have to be copied.
        """
        target = self.target
        if target.compiler == "ptxas":
            return min(self.occupancy, max(target.registers * target.wave_size // self.threads // 32, 1))
        if target.wave_size == 32:
            return 1
        return max(target.registers // 256 * SIMDS * target.wave_size // self.threads, 1)

    @property
    def _dma_refusal(self) -> str | None:
        if not (self.target.has_lds_dma and self.instructions):
            return "pipeline async needs gfx950's loads to the LDS, and its matrix instructions: take v1 to v5"
        if self.element_bytes > 2:
            return "pipeline async takes operands of 8 or 16 bits: take v1 to v5"
        if any(view.width * self.element_bytes != 16 or view.operand.op for view in (self.product.a, self.product.b)):
            return "pipeline async copies 16 bytes at a time, and applies no op to an operand: take v1 to v5"
        if self._gathers_k:
            return "pipeline async gathers no K: take v1 to v5"
        if self.tile_k_bytes != PANEL_BYTES:
            return f"pipeline async takes a tile's K of {PANEL_BYTES // self.element_bytes} for this type"
        if not all(loader.is_async for loader in self.loaders):
            return f"pipeline async transposes lines of {PANEL_BYTES} bytes or more: take a larger tile"
        waves = self.threads // self.target.wave_size
        if waves < SIMDS or self._fragment_k_bytes(self.instruction) == self.tile_k_bytes:
            return "pipeline async needs four waves, and two steps in a k-tile: take a larger tile"
        if self.interwave and waves != 2 * SIMDS:
            return "ping-pong needs a block of eight waves: take a tile of 256 x 64 or more"
        return None

    @cached_property
    def refusal(self) -> str | None:
        """Why this configuration cannot run. Reasons that no other tile would mend come first."""
        if self.product.scales and (self.pipeline.interleaved or self.tile_k > SCALE_BLOCK):
            return f"block scales need pipeline v1 or v2, and a tile's K of at most {SCALE_BLOCK}"
        if self.pipeline.dma and (reason := self._dma_refusal):
            return reason
        if self.pipeline.interleaved and self.instruction is None:
            return (
                f"pipeline {self.pipeline_name} hides accesses behind matrix instructions: "
                "take v1, v2 or v4 without them"
            )
        if self.interwave and PIPELINES[self.pipeline_name].interleaved and not self.pipeline.dma:
            return "interwave scheduling goes with pipelines v1 and v2"
        min_k = max(self._fragment_k_bytes(self.instruction), 32) // self.element_bytes
        if self.tile_k < min_k:
            return f"a tile's K must be at least {min_k} for this type on {self.target.name}; got {self.tile_k}"
        if self.threads > MAX_THREADS or self.shared_bytes > self.target.shared_bytes:
            return (
                f"it needs {self.threads} threads and {self.shared_bytes} bytes of shared memory, and a block of "
                f"{self.target.name} has at most {MAX_THREADS} and {self.target.shared_bytes}: take a smaller tile"
            )
        budget = min(MAX_REGISTERS, self.target.registers * SIMDS * self.target.wave_size // self.threads)
        if self.registers > budget:
            return f"it needs about {self.registers} registers a thread and would have {budget}: take a smaller tile"
        if self.tile_k_bytes > 16 * self.threads:
            return "the tile's K is too long"
        return None
