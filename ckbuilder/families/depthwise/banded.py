"""The banded family, for large filters: the configuration, cost and plan of `kernel_src/depthwise/banded.hpp`.

A task is a single step of a strip, which here is a tile of up to 32 x 32 outputs. A wave takes one channel of it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from ckbuilder.codegen.program import Program
from ckbuilder.families.base import Candidate, Decline, Plan
from ckbuilder.families.common.cost import overlapped
from ckbuilder.families.common.mma import matrix_instructions, write_matrix_op
from ckbuilder.families.depthwise.base import DepthwiseCoefficients, DepthwiseFamily, StripGrid, launch_bound
from ckbuilder.families.depthwise.geometry import INPUT, OUTPUT, DepthwiseGeometry, StripAxis, Strips, StripSizes
from ckbuilder.index.dynamic import maximum
from ckbuilder.index.values import ceil_div, round_up
from ckbuilder.index.views import View
from ckbuilder.index.work import Convolution
from ckbuilder.targets import MatrixInstruction, Target

_ATOM = 16
"""The M and N of one MMA."""
_MAX_ATOMS = 4
"""The MMA atoms whose accumulators a wave can hold."""
_MAX_TILE_SIDE = 2 * _ATOM
_MAX_THREADS = 256
_MAX_RESIDENT_WAVES = 16
"""This many waves on an SM or CU leave each enough registers."""
_MIN_TAPS = 25
_ELEMENT_BYTES = 2
_ACCUMULATOR_BYTES = 4
_ROW_PADDING_BYTES = 16
"""It makes a pitch an odd count of 16-byte chunks, which puts eight adjacent rows in different banks."""
_LOADS_IN_FLIGHT = 4
"""The loads that a thread has in flight while it copies to shared memory."""


class SharedMatrix(NamedTuple):
    """A matrix in one channel's shared memory. `pitch` and `start` are in bytes."""

    rows: int
    cols: int
    pitch: int
    start: int = 0


class VectorisedView(NamedTuple):
    view: View
    along_channels: bool
    vector: int


@dataclass(frozen=True)
class BandedConfig:
    strips: Strips
    target: Target
    instruction: MatrixInstruction
    tile_channels: int
    """The channels in a block, each with a wave of its own."""

    @property
    def geometry(self) -> DepthwiseGeometry:
        return self.strips.geometry

    @property
    def threads(self) -> int:
        return self.tile_channels * self.target.wave_size

    @property
    def fragment_k(self) -> int:
        """The patch's columns in one fragment."""
        return 32 if self.instruction.lanes == "Cdna" else 16

    @property
    def output_tile(self) -> tuple[int, int]:
        return self.strips.rows.outputs, self.strips.cols.outputs

    @cached_property
    def patch_pixels(self) -> tuple[range, range]:
        """The rows and columns of the first task's input patch, halo included.

        Where one tile spans the image, the patch leaves out the padding. One last row of zeros stands for all of it.
        """

        def pixels(axis: StripAxis, zeros: int, unit: int) -> range:
            first, count = (0, axis.sizes[INPUT] + zeros) if axis.is_single_step else (axis.start, axis.span)
            return range(first, first + round_up(count, unit))

        return pixels(self.strips.rows, zeros=1, unit=1), pixels(self.strips.cols, zeros=0, unit=self.fragment_k)

    @cached_property
    def patch(self) -> SharedMatrix:
        rows, cols = map(len, self.patch_pixels)
        return SharedMatrix(rows, cols, _ELEMENT_BYTES * cols + _ROW_PADDING_BYTES)

    @cached_property
    def result(self) -> SharedMatrix:
        """The accumulators on their way to the epilogue: a tile of the output, or in wgrad the filter.

        They overwrite the patch.
        """
        rows, cols = self._filter_shape if self.geometry.is_wgrad else self.output_tile
        return SharedMatrix(rows, cols, _ACCUMULATOR_BYTES * round_up(cols, _ATOM) + _ROW_PADDING_BYTES)

    @cached_property
    def taps(self) -> SharedMatrix:
        """What the Toeplitz matrices are made of: the filter, or in wgrad a tile of dy.

        Each row has enough zeros on either side for a fragment that reaches past the band.
        """
        rows, cols = self.output_tile if self.geometry.is_wgrad else self._filter_shape
        patch, result = self.patch, self.result
        bytes_before = max(patch.rows * patch.pitch, round_up(result.rows, _ATOM) * result.pitch)
        zero_bytes = _ELEMENT_BYTES * (self.fragment_k + _ATOM)
        return SharedMatrix(rows, cols, round_up(_ELEMENT_BYTES * cols, 16) + zero_bytes, bytes_before + zero_bytes)

    @property
    def _filter_shape(self) -> tuple[int, int]:
        return self.strips.rows.taps, self.strips.cols.taps

    @property
    def channel_bytes(self) -> int:
        return self.taps.start + self.taps.rows * self.taps.pitch

    @property
    def shared_bytes(self) -> int:
        return self.tile_channels * self.channel_bytes

    @property
    def atoms(self) -> tuple[int, int]:
        """The MMA atoms down and across the result."""
        return ceil_div(self.result.rows, _ATOM), ceil_div(self.result.cols, _ATOM)

    @property
    def fits(self) -> bool:
        fits_registers = self.threads <= _MAX_THREADS and math.prod(self.atoms) <= _MAX_ATOMS
        return fits_registers and self.shared_bytes <= self.target.shared_bytes

    @property
    def occupancy(self) -> int:
        by_shared_memory = self.target.multiprocessor_shared_bytes // (self.shared_bytes + self.target.shared_reserve)
        return max(min(by_shared_memory, _MAX_RESIDENT_WAVES // self.tile_channels), 1)

    @cached_property
    def input(self) -> VectorisedView:
        return self._vectorised(self.strips.input_patches(*self.patch_pixels), self.patch.cols)

    @cached_property
    def output(self) -> VectorisedView:
        return self._vectorised(self.strips.output, self.output_tile[1])

    def _vectorised(self, view: View, row_pixels: int) -> VectorisedView:
        """Vectors run along the channels if they can, and otherwise along a row."""
        channels = math.gcd(view.vector(True), self.tile_channels, self.geometry.channel_count)
        if channels > 1:
            return VectorisedView(view, True, channels)
        return VectorisedView(view, False, math.gcd(view.vector(False), row_pixels))

    def block_iterations(self, tasks: int) -> int:
        """Four waves of blocks balance the SMs or CUs. Wgrad has one, since each block adds a partial result."""
        waves = 1 if self.geometry.is_wgrad else 4
        channel_tiles = self.geometry.channel_tiles(self.tile_channels)
        splits = max(waves * self.occupancy * self.target.multiprocessors // channel_tiles, 1)
        return maximum(ceil_div(tasks, splits), 1)


@dataclass(frozen=True)
class BandedCoefficients(DepthwiseCoefficients):
    section = "depthwise_banded"

    patch_fragment_cycles: float
    """For reading 16 x 16 elements of the patch from shared memory."""
    toeplitz_register_cycles: float
    """For filling one register of a Toeplitz fragment, which takes two 2-byte reads."""
    main_loop_slowdown: float
    """The main loop's time over that of its MMAs or its reads, whichever is longer."""
    copy_instructions_per_element: float
    """For moving the activations between global and shared memory."""
    copy_instructions_per_vector: float
    wave_task_cycles: float
    """A wave's own overhead in each task."""
    scattered_load_cycles: float
    """For each pixel that is loaded with channels last, where it lies in a cache line of its own."""
    scattered_store_cycles: float
    """The same for each pixel that is stored."""
    task_latency: float
    """The cycles for which each task waits for global memory."""


def _task_cycles(config: BandedConfig, model: BandedCoefficients) -> float:
    """How long one block's task keeps an SM or CU busy."""
    geometry, target, patch, taps, (m, n) = config.geometry, config.target, config.patch, config.taps, config.atoms

    # The main loop has an iteration for each row of taps. It skips the Toeplitz fragments that are all zeros.
    band_cols = min(patch.cols, round_up(taps.cols + _ATOM - 1, config.fragment_k))
    toeplitz_atoms = n * band_cols / _ATOM
    mma_cycles = m * toeplitz_atoms * 2 * _ATOM**3 / target.matrix_flops_per_cycle
    # An atom is four registers, each 8 x 8 elements. Those on one diagonal are equal, and are read only once.
    toeplitz_registers = min(4 * toeplitz_atoms, (taps.cols + 2 * _ATOM) / 8)
    read_cycles = model.patch_fragment_cycles * m * patch.cols / _ATOM
    read_cycles += model.toeplitz_register_cycles * toeplitz_registers
    main_loop = model.main_loop_slowdown * taps.rows * max(mma_cycles, read_cycles)

    input_pixels, output_pixels = patch.rows * patch.cols, math.prod(config.output_tile)
    copies = 0.0
    for pixels, vector in ((input_pixels, config.input.vector), (output_pixels, config.output.vector)):
        instructions = model.copy_instructions_per_element + model.copy_instructions_per_vector / vector
        copies += pixels * instructions / target.fmas_per_cycle

    scattered = 0.0
    if geometry.channels_last:
        per_output = model.scattered_load_cycles if geometry.is_wgrad else model.scattered_store_cycles
        scattered = model.scattered_load_cycles * input_pixels + per_output * output_pixels
    return config.tile_channels * (main_loop + copies + model.wave_task_cycles) + scattered


def _microseconds(config: BandedConfig, sizes: StripSizes, model: BandedCoefficients) -> float:
    """The whole launch. It is bound by throughput, by the latency of its blocks, or by DRAM."""
    geometry, target, task_cycles = config.geometry, config.target, _task_cycles(config, model)
    tasks = sizes.strips(config.strips.cols) * sizes.strip_steps
    iterations = config.block_iterations(tasks)
    splits = ceil_div(tasks, iterations)
    channel_tiles = geometry.channel_tiles(config.tile_channels)
    blocks = ceil_div(splits * channel_tiles, target.multiprocessors)  # On the busiest SM or CU.

    throughput = blocks * iterations * task_cycles

    filter_latency = model.load_latency * ceil_div(geometry.taps, _LOADS_IN_FLIGHT * target.wave_size)
    block_latency = model.block_latency + filter_latency + iterations * (model.task_latency + task_cycles)
    latency = ceil_div(blocks, config.occupancy) * block_latency

    activation_bytes = tasks * geometry.channel_count * math.prod(config.output_tile) * _ELEMENT_BYTES
    dram = model.dram_passes * 2 * activation_bytes / target.multiprocessors / target.dram_bytes_per_cycle

    cycles = overlapped(model.overlap_norm, throughput, latency, dram) + model.overhead_cycles(geometry, splits, target)
    return cycles / model.cycles_per_microsecond


def _plan(entry: str, config: BandedConfig) -> Plan:
    geometry, strips = config.geometry, config.strips
    grid = StripGrid(strips, config.tile_channels, 1, config.block_iterations(strips.task_count))
    program = Program(geometry.signature, config.target)
    types = {
        "Input": grid.write_view(program, "Input", *config.input),
        "Output": grid.write_view(program, "Output", *config.output),
        "Patch": program.struct("SharedPatch", constants=config.patch._asdict()),
        "Taps": program.struct("SharedTaps", constants=config.taps._asdict()),
        "Result": program.struct("SharedResult", constants=config.result._asdict()),
        "Op": write_matrix_op(program, config.instruction),
    }
    rows, cols, (patch_rows, patch_cols) = strips.rows, strips.cols, config.patch_pixels
    constants = {
        "channel_bytes": config.channel_bytes,
        # The place in the patch of the pixel that the first output's first tap meets.
        "row_shift": rows.start + rows.shift - patch_rows.start,
        "col_shift": cols.start + cols.shift - patch_cols.start,
    }
    return grid.plan(
        program,
        entry,
        "BandedDepthwise",
        "depthwise/banded.hpp",
        types,
        constants,
        threads=config.threads,
        shared_bytes=config.shared_bytes,
        min_occupancy=launch_bound(config.occupancy, config.target),
    )


def _tile_side(size: int, unit: int) -> int:
    """The whole axis if it fits in a tile, and otherwise an even share of it, as a multiple of `unit`."""
    if type(size) is not int:  # An open size takes whole atoms, so that sizes share kernels.
        return _ATOM if size <= _ATOM else _MAX_TILE_SIDE
    if size <= _MAX_TILE_SIDE:
        return max(size, 1)
    tiles = ceil_div(size, _MAX_TILE_SIDE)
    return round_up(ceil_div(size, tiles), unit)


class BandedFamily(DepthwiseFamily):
    coefficients = BandedCoefficients

    def configurations(self, work: Convolution, target: Target) -> Iterator[Candidate]:
        axes = work.window.axes
        untiled = DepthwiseGeometry(work, rows_are_batch=len(axes) == 1)
        if untiled.element.bytes != _ELEMENT_BYTES or not target.matrix:
            raise Decline("it needs matrix instructions for fp16 or bf16")
        instruction = next(each for each in matrix_instructions(work.problem, target) if each.size == _ATOM)
        if len(axes) > 2 or untiled.outer_taps > 1 or any(axis.stride > 1 or axis.dilation > 1 for axis in axes):
            raise Decline("it takes 1-D and 2-D filters without stride or dilation, and no multiplier in backward data")
        if untiled.taps < _MIN_TAPS:
            raise Decline(f"it pays only with {_MIN_TAPS} taps or more")

        height = _tile_side(untiled.rows.sizes[OUTPUT], unit=1)
        width = _tile_side(untiled.last_axis.sizes[OUTPUT], unit=8)  # Tiles start at whole 16-byte vectors.
        geometry = DepthwiseGeometry(work, untiled.rows_are_batch, step_rows=height)
        strips = Strips(geometry, width)
        configs = [BandedConfig(strips, target, instruction, tile_channels) for tile_channels in (8, 4, 2)]
        fitting = [config for config in configs if config.fits]
        if not fitting:
            raise Decline("the filter is too large for shared memory or registers")

        sizes, model = geometry.selection_sizes(target), BandedCoefficients.of(target)
        for config in fitting:
            settings = {"channels": config.tile_channels, "rows": height, "columns": width}
            plan, estimate = partial(_plan, self.name, config), partial(_microseconds, config, sizes)
            yield self.candidate(geometry, config.threads, settings, estimate(model), plan, estimate)
