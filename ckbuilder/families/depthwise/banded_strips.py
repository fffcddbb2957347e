"""The configurations, cost model and plan of `kernel_src/depthwise/banded_strips.hpp`. A task is a whole strip."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from ckbuilder.codegen.program import Program
from ckbuilder.families.base import Candidate, Decline, Plan
from ckbuilder.families.common.cost import SIMDS, occupancy, overlapped
from ckbuilder.families.common.mma import matrix_instructions, write_matrix_op
from ckbuilder.families.depthwise.base import DepthwiseCoefficients, DepthwiseFamily, StripGrid
from ckbuilder.families.depthwise.geometry import INPUT, OUTPUT, DepthwiseGeometry, Strips, StripSizes
from ckbuilder.index.dynamic import maximum, minimum
from ckbuilder.index.values import ceil_div, round_up
from ckbuilder.index.views import SECTOR_BYTES, View
from ckbuilder.index.work import Convolution, Work
from ckbuilder.targets import MatrixInstruction, Target

_STRIPS, _WIDTH, _MMA_K = 16, 8, 16
"""The M, N and K of an MMA."""
_WAVE_CHANNELS = 4
_MAX_TAPS = 7, _MMA_K - _WIDTH + 1
"""Registers limit the filter's rows, and the MMA's K its columns."""
_MIN_TAPS = 9
_REGISTERS_PER_ROW = 6 * _WAVE_CHANNELS
"""Each channel has 4 accumulators and 2 registers of B for each row of the filter."""
_OTHER_REGISTERS = 72
_ELEMENT_BYTES, _ACCUMULATOR_BYTES = 2, 4
_SWIZZLE_LINES = 8
_CP_ASYNC_STAGES = 4


class SharedMatrix(NamedTuple):
    """An element is a line with all of the block's channels. `pitch` counts lines; `start` and `end` are in bytes."""

    rows: int
    cols: int
    element_bytes: int
    pitch: int
    start: int
    end: int

    @staticmethod
    def of(rows: int, cols: int, element_bytes: int, start: int, channels: int, pitch: int = 0) -> "SharedMatrix":
        """A fragment takes every other column of adjacent rows, so an odd pitch spreads it over the banks."""
        pitch = pitch or cols | 1
        end = start + round_up(rows * pitch, _SWIZZLE_LINES) * channels * element_bytes
        return SharedMatrix(rows, cols, element_bytes, pitch, start, end)


@dataclass(frozen=True)
class BandedStripsConfig:
    strips: Strips
    target: Target
    instruction: MatrixInstruction
    tile_channels: int
    vector: int
    """The channels in one access to global memory."""

    @property
    def geometry(self) -> DepthwiseGeometry:
        return self.strips.geometry

    @property
    def waves(self) -> int:
        return self.tile_channels // _WAVE_CHANNELS

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave_size

    @property
    def by_cp_async(self) -> bool:
        loaded = self.geometry.operands if self.geometry.is_wgrad else self.geometry.operands[:OUTPUT]
        return self.target.has_cp_async and not any(operand.op for operand in loaded)

    @property
    def stages(self) -> int:
        return _CP_ASYNC_STAGES if self.by_cp_async else 2

    @cached_property
    def shared(self) -> dict[str, SharedMatrix]:
        """The stages come first. The results follow them or, since wgrad has none until the end, reuse them."""
        rows, cols, matrix = self.strips.rows, self.strips.cols, partial(SharedMatrix.of, channels=self.tile_channels)
        input_row = matrix(_STRIPS, _MMA_K, _ELEMENT_BYTES, 0)
        dy_row = matrix(_STRIPS if self.geometry.is_wgrad else 0, _WIDTH, _ELEMENT_BYTES, input_row.end)
        after_stages = 0 if self.geometry.is_wgrad else self.stages * dy_row.end
        return {
            "InputRow": input_row,
            "DyRow": dy_row,
            "Results": matrix(_STRIPS, _WIDTH, _ACCUMULATOR_BYTES, after_stages),
            # A fragment takes only one row of these, and every row is swizzled alike.
            "Taps": matrix(rows.taps, cols.taps + 1, _ELEMENT_BYTES, after_stages, pitch=2 * _SWIZZLE_LINES),
        }

    @property
    def shared_bytes(self) -> int:
        return max(self.shared["Results"].end, self.stages * self.shared["DyRow"].end)

    @cached_property
    def occupancy(self) -> int:
        registers = _REGISTERS_PER_ROW * self.strips.rows.taps + _OTHER_REGISTERS
        return occupancy(self.target, self.threads, registers, self.shared_bytes)

    @property
    def fits(self) -> bool:
        """A SIMD needs a second wave, to multiply while the first waits."""
        return self.shared_bytes <= self.target.shared_bytes and self.occupancy * self.waves >= 2 * SIMDS

    def iterations(self, sizes: StripSizes) -> int:
        return ceil_div(sizes.strips(self.strips.cols), _STRIPS) * sizes.strip_steps

    def block_iterations(self, sizes: StripSizes) -> int:
        """One wave of blocks shares the rows evenly. Blocks take whole strips if that costs less than a cut in one."""
        channel_tiles = self.geometry.channel_tiles(self.tile_channels)
        splits = max(self.occupancy * self.target.multiprocessors // channel_tiles, 1)
        rows = maximum(ceil_div(self.iterations(sizes), splits), 1)
        missing = round_up(rows, sizes.strip_steps) - rows
        is_cheap = minimum(self.strips.rows.taps // maximum(missing, 1), 1)
        return rows + is_cheap * missing


@dataclass(frozen=True)
class BandedStripsCoefficients(DepthwiseCoefficients):
    section = "depthwise_banded_strips"

    mma_slowdown: float
    """The time of the MMAs over that at the chip's peak rate."""
    wave_step_cycles: float
    """For how long the rest of a wave's step keeps its SM or CU busy."""
    store_cycles: float
    """What a wave adds to that where the step stores a row of outputs."""
    lone_block_step_cycles: float
    """What a step adds where no other block runs while this one waits at its barriers."""
    step_latency: float
    """The least cycles of a step, apart from its wait for global memory."""
    narrow_tile_penalty: float
    """The share by which DRAM falls short of its rate. It is divided by the bytes of a pixel in the block's tile."""
    split_sector_penalty: float
    """The same in addition, where pixels start within 32-byte sectors."""


def _microseconds(config: BandedStripsConfig, sizes: StripSizes, model: BandedStripsCoefficients) -> float:
    """The launch is bound by throughput, by the latency of its blocks, or by DRAM."""
    geometry, target, taps, height = config.geometry, config.target, config.strips.rows.taps, sizes.strip_steps
    iterations = config.block_iterations(sizes)
    splits = ceil_div(config.iterations(sizes), iterations)
    channel_tiles = geometry.channel_tiles(config.tile_channels)
    blocks = ceil_div(splits * channel_tiles, target.multiprocessors)  # On the busiest SM or CU.

    # Each run of rows fills the pipeline again. A whole strip leaves out the padding at one end.
    runs = iterations / height + (iterations % height > 0)
    steps = iterations + runs * (taps - 1) / (1 if iterations % height else 2)

    mma_flops = 2 * _STRIPS * _MMA_K * (_WIDTH if config.instruction.lanes == "MmaSync" else 2 * _WIDTH)
    mma = model.mma_slowdown * _WAVE_CHANNELS * taps * mma_flops / target.matrix_flops_per_cycle
    stores = 0 if geometry.is_wgrad else iterations * model.store_cycles
    throughput = blocks * config.waves * (steps * (mma + model.wave_step_cycles) + stores)
    throughput += blocks * steps * model.lone_block_step_cycles if config.occupancy == 1 else 0

    step_latency = model.step_latency + model.load_latency / (config.stages - 1)
    block_latency = model.block_latency + runs * model.load_latency + steps * step_latency
    latency = ceil_div(blocks, config.occupancy) * block_latency

    splits_sectors = geometry.channel_count * _ELEMENT_BYTES % SECTOR_BYTES > 0
    penalty = model.narrow_tile_penalty + splits_sectors * model.split_sector_penalty
    dram_bytes = model.dram_passes * sum(geometry.activation_bytes(sizes))
    dram_bytes *= 1 + penalty / (config.tile_channels * _ELEMENT_BYTES)
    dram = dram_bytes / target.multiprocessors / target.dram_bytes_per_cycle

    cycles = overlapped(model.overlap_norm, throughput, latency, dram) + model.overhead_cycles(geometry, splits, target)
    return cycles / model.cycles_per_microsecond


def _input_rows(strips: Strips) -> View:
    """Each step's patch is the one row that is new to it."""
    rows, cols = strips.rows, strips.cols
    return strips.input_patches(range(rows.start, rows.start + 1), range(cols.start, cols.start + cols.span))


def _plan(entry: str, config: BandedStripsConfig) -> Plan:
    geometry, strips, rows = config.geometry, config.strips, config.strips.rows
    block_iterations = config.block_iterations(geometry.call_sizes())
    grid = StripGrid(strips, config.tile_channels, _STRIPS, block_iterations, iterations_per_task=rows.steps)
    program = Program(geometry.signature, config.target)
    types = {
        "Input": grid.write_view(program, "Input", _input_rows(strips), True, config.vector),
        "Output": grid.write_view(program, "Output", strips.output, True, config.vector),
        "Op": write_matrix_op(program, config.instruction, fragment_k=_MMA_K),
    }
    types |= {name: program.struct(f"Shared{name}", constants=each._asdict()) for name, each in config.shared.items()}
    constants = {
        "by_cp_async": config.by_cp_async,
        "stages": config.stages,
        "stage_bytes": config.shared["DyRow"].end,
        "skipped_top_rows": min(max(-rows.start, 0), rows.taps - 1),
    }
    return grid.plan(
        program,
        entry,
        "BandedStrips",
        "depthwise/banded_strips.hpp",
        types,
        constants,
        sizes={"output_rows": maximum(rows.steps, 1), "image_end": maximum(rows.sizes[INPUT] - rows.start, 0)},
        threads=config.threads,
        shared_bytes=config.shared_bytes,
        # Without a bound, AMD's compiler keeps two copies of wgrad's accumulators. An op's tensors are not counted.
        min_occupancy=1 if geometry.op_tensors else config.occupancy,
    )


class BandedStripsFamily(DepthwiseFamily):
    coefficients = BandedStripsCoefficients

    def serves(self, work: Work) -> bool:
        return isinstance(work, Convolution) and super().serves(work) and len(work.window.axes) == 2

    def configurations(self, work: Convolution, target: Target) -> Iterator[Candidate]:
        axes, geometry = work.window.axes, DepthwiseGeometry(work, rows_are_batch=False)
        instruction = _instruction(work, geometry, target)
        if any(axis.stride > 1 or axis.dilation > 1 for axis in axes) or geometry.multiplier > 1:
            raise Decline("it takes no stride, dilation or channel multiplier")
        if geometry.taps < _MIN_TAPS or any(axis.taps > most for axis, most in zip(axes, _MAX_TAPS, strict=True)):
            raise Decline(f"it takes filters of {_MIN_TAPS} taps or more, up to {_MAX_TAPS[0]} x {_MAX_TAPS[1]}")
        vector = math.gcd(geometry.channel_vector, geometry.channel_count)
        if vector < _WAVE_CHANNELS:
            raise Decline(f"it needs channels last, in aligned vectors of {_WAVE_CHANNELS} or more")

        strips = Strips(geometry, _WIDTH, task_steps=maximum(geometry.rows.steps, 1) + geometry.rows.taps - 1)
        sizes, model = geometry.selection_sizes(target), BandedStripsCoefficients.of(target)
        configs = [BandedStripsConfig(strips, target, instruction, tile_channels, vector) for tile_channels in (32, 16)]
        fitting = [config for config in configs if config.fits]
        if not fitting:
            raise Decline("the filter's rows take too many registers")
        for config in fitting:
            plan, estimate = partial(_plan, self.name, config), partial(_microseconds, config, sizes)
            settings = {"channels": config.tile_channels}
            yield self.candidate(geometry, config.threads, settings, estimate(model), plan, estimate)


def _instruction(work: Convolution, geometry: DepthwiseGeometry, target: Target) -> MatrixInstruction:
    """WMMA's fragments would take two or three times the registers, and so would those of gfx950's longer MFMAs."""
    target = replace(target, matrix=target.matrix + target.legacy_matrix)
    if geometry.element.bytes == _ELEMENT_BYTES and target.matrix:
        for each in matrix_instructions(work.problem, target):
            if each.size == _STRIPS and each.k <= _MMA_K and not each.lanes.startswith("Rdna"):
                return each
    raise Decline("it needs mma.sync or MFMA instructions for fp16 or bf16")
