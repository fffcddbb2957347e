"""The sliding-window kernel's configurations: a block's shape, shared memory and registers, and which of them fit."""

import math
from collections.abc import Iterator
from copy import copy
from functools import lru_cache

from ckbuilder.families.common.cost import IMAGENET_UNIT, SIMDS, occupancy
from ckbuilder.families.depthwise.geometry import INPUT, OUTPUT, DepthwiseGeometry, Strips, StripSizes
from ckbuilder.index.values import ceil_div, even_share, is_constant, round_up
from ckbuilder.targets import Target

THREADS = 128
MAX_TAPS_OR_STRIDE = 64

_MAX_SHARED_BYTES = 56 << 10
_MAX_FILTER_BYTES = _MAX_SHARED_BYTES * 2 // 3
_MAX_REGISTERS = 232
_MAX_ROW_VECTORS = 64
"""The kernel keeps a mask with one bit for each vector in a row."""

# AMD's compiler needs more vector registers than are counted here, and scalar registers for each access's bounds check.
_AMDGPU_MAX_REGISTERS = 176
_AMDGPU_MAX_ACCESSES = 56

_INDEX_REGISTERS = 28
_OP_TENSOR_INDEX_REGISTERS = 6
_FP8_DECODING_REGISTERS = 50
_TYPICAL_TASK_STEPS = 4
_MAX_LOOP_FMAS = 1400
_L2_PREFETCH_STEPS = 3
_MAX_L2_PREFETCH_TAPS = 7
_MIN_TRANSPOSED_TAPS = 5
"""Shorter filters are bound by DRAM in either form."""


class SlidingWindowConfig:
    """One kernel. The length of a task and a block's iterations are launch arguments, and so no part of it.

    A thread owns a *channel vector* of `thread_channels` adjacent channels. A block is `channel_vectors` of those,
    with `task_threads` threads on each, which take different tasks.

    If `threads_per_plane` is not 0 the kernel is *staged*: each iteration passes the block's planes of one image
    through shared memory, and so many threads share each plane.
    """

    def __init__(
        self, strips: Strips, sizes: StripSizes, target: Target, thread_channels: int, threads_per_plane: int = 0
    ) -> None:
        geometry, rows, cols = strips.geometry, strips.rows, strips.cols
        self.geometry, self.rows, self.cols, self.width = geometry, rows, cols, strips.width
        self.target, self.element_bytes = target, geometry.element.bytes
        self.accumulator_bytes = geometry.element.accumulator.bytes
        self.thread_channels, self.threads_per_plane = thread_channels, threads_per_plane
        self.is_staged = threads_per_plane > 0
        self.prefetch = 1
        """The steps whose loads are in flight."""

        # One thread.
        self.window_outer_taps = 1 if geometry.loops_over_outer_taps else geometry.outer_taps
        """The outer taps whose pixels are in the window at once."""
        self.filter_values = thread_channels * self.window_outer_taps * rows.taps * cols.taps
        self.vectors = self._vectors()
        """The elements in one access to the input, and in one to the output."""
        row_pixels = set(cols.multiplied_pixels)  # The compiler drops the rest of the window.
        self.row_elements = len(row_pixels) * thread_channels
        self.row_loads = len({pixel * thread_channels // self.vectors[INPUT] for pixel in row_pixels})
        self.step_outputs = rows.outputs * cols.outputs * thread_channels
        self.output_accesses = self.step_outputs // self.vectors[OUTPUT]
        self.held_rows = rows.advance if self._takes_transposed_form() else rows.span
        """The window's rows that stay in registers."""
        self.lead = ceil_div(rows.span - self.held_rows, rows.advance)
        """The later steps whose outputs stay there in place of the other rows."""

        # One block.
        word = self.accumulator_bytes
        self.filter_pitch = (ceil_div(thread_channels * geometry.taps * self.element_bytes, word) | 1) * word
        """The bytes between channel vectors' filters in shared memory. An odd count of words avoids bank conflicts."""
        self.channel_vectors, self.task_threads = self._block_shape(sizes)
        self.tile_channels = self.channel_vectors * thread_channels
        self.plane_capacities = [self._plane_capacity(side) for side in (INPUT, OUTPUT)]
        self.plane_starts, self.shared_bytes = self._shared_memory()

    def _takes_transposed_form(self) -> bool:
        """On an H200 it was slower with channels first, and in wgrad, which has to move and test its rows of dy."""
        geometry, rows = self.geometry, self.rows
        suits = geometry.channels_last and not geometry.is_wgrad and rows.upsampling == 1
        return suits and rows.taps >= _MIN_TRANSPOSED_TAPS and self.step_outputs <= self.row_elements

    def _vectors(self) -> tuple[int, int]:
        """Accesses run along the thread's channels if it has several, and otherwise along a row."""
        if self.thread_channels > 1:
            return self.thread_channels, self.thread_channels
        widest = self.geometry.row_vectors
        adjacent_outputs = self.cols.outputs if self.cols.phases == 1 else 1
        return math.gcd(widest[INPUT], self.cols.alignment), math.gcd(widest[OUTPUT], adjacent_outputs)

    def _block_shape(self, sizes: StripSizes) -> tuple[int, int]:
        """The channel vectors in a block, and the threads on each."""
        geometry = self.geometry
        all_vectors = geometry.channel_count // self.thread_channels
        if self.is_staged:
            planes = THREADS // self.threads_per_plane
            if planes > 8:  # A multiple of 8 planes can be copied in wide vectors, whatever the size of one.
                planes -= planes % 8
            return min(planes, all_vectors), self.threads_per_plane
        task_steps = 1 if geometry.loops_over_outer_taps else _TYPICAL_TASK_STEPS
        tasks = sizes.strips(self.cols) * sizes.strip_steps // task_steps + 1
        max_vectors = min(all_vectors, THREADS, max(_MAX_FILTER_BYTES // self.filter_pitch, 1))
        vector_bytes = self.thread_channels * self.element_bytes if geometry.channels_last else None
        vectors = _best_channel_vectors(all_vectors, max_vectors, vector_bytes, min(tasks, THREADS))
        return vectors, THREADS // vectors

    def _plane_capacity(self, side: int) -> int:
        """The elements reserved for a staged plane. An open size gets the next power of 4, so sizes share kernels."""
        if not self.is_staged:
            return 0
        pixels = self.geometry.plane_pixels(side)
        if type(pixels) is int:
            return pixels
        capacity = 64
        while capacity < pixels:
            capacity *= 4
        return capacity

    def _shared_memory(self) -> tuple[tuple[int, int], int]:
        """The offsets of the input's and the output's planes, and the bytes in all.

        The filters come first. Wgrad reads none, and in the end reuses everything to reduce its accumulators.
        """
        geometry, vectors = self.geometry, self.channel_vectors
        filter_bytes = 0 if geometry.is_wgrad else round_up(vectors * self.filter_pitch, 16)
        input_bytes = round_up(vectors * self.plane_capacities[INPUT] * self.element_bytes, 16)
        output_bytes = round_up(vectors * self.plane_capacities[OUTPUT] * geometry.output_element.bytes, 16)
        total = max(filter_bytes + input_bytes + output_bytes, self._reduction_bytes() if geometry.is_wgrad else 0)
        return (filter_bytes, filter_bytes + input_bytes), total

    def _reduction_bytes(self) -> int:
        """The accumulators take as many equal passes as leave room for two waves on each SIMD."""
        target, row_bytes = self.target, (THREADS + 1) * self.accumulator_bytes
        blocks = 2 * SIMDS * target.wave_size // THREADS
        max_rows = (target.multiprocessor_shared_bytes // blocks - target.shared_reserve) // row_bytes
        return even_share(self.filter_values, max_rows) * row_bytes

    @property
    def registers(self) -> int:
        """An estimate for one thread. The window and the filter are widened, and loads in flight are not."""
        geometry = self.geometry
        window = self.window_outer_taps * self.held_rows * self.row_elements
        in_flight = self._step_loads * ceil_div(self.vectors[INPUT] * self.element_bytes, 4)
        if geometry.is_wgrad:
            in_flight += self.output_accesses * ceil_div(self.vectors[OUTPUT] * self.element_bytes, 4)
        ops = geometry.op_tensors * (_OP_TENSOR_INDEX_REGISTERS + self.cols.outputs * self.thread_channels)
        overhead = _INDEX_REGISTERS + (_FP8_DECODING_REGISTERS if geometry.element.is_float8 else 0)
        widened = (self.filter_values + window + (self.lead + 1) * self.step_outputs) * self.accumulator_bytes // 4
        return widened + self.prefetch * in_flight + ops + overhead

    @property
    def _step_loads(self) -> int:
        return self.window_outer_taps * self.rows.advance * self.row_loads

    @property
    def fits(self) -> bool:
        max_registers = _MAX_REGISTERS
        if self.target.compiler == "amdgpu":
            if self.prefetch * self._step_loads + self.output_accesses > _AMDGPU_MAX_ACCESSES and self.width > 1:
                return False
            max_registers = _AMDGPU_MAX_REGISTERS
        return self.registers <= max_registers and self.shared_bytes <= _MAX_SHARED_BYTES

    @property
    def occupancy(self) -> int:
        return max(occupancy(self.target, THREADS, round_up(self.registers, 8), self.shared_bytes), 1)

    @property
    def l2_prefetch(self) -> int:
        """The further steps whose rows are prefetched into L2.

        That pays where a step loads little, and has too few FMAs to hide it. A strided or a wgrad step loads more.
        """
        geometry = self.geometry
        slides_by_rows = geometry.channels_last and not geometry.rows_are_batch and geometry.outer_taps == 1
        loads_little = self.rows.advance == 1 and not geometry.is_wgrad and self.width > 1
        pays = slides_by_rows and loads_little and self.rows.taps <= _MAX_L2_PREFETCH_TAPS
        return _L2_PREFETCH_STEPS if self.target.compiler == "ptxas" and pays else 0

    @property
    def unroll(self) -> int:
        """The steps after which the window's rows and the prefetched loads are back in their first registers.

        A window's rows are copied instead if it keeps no more than it loads, or if the loop would outgrow the
        instruction cache.
        """
        span, advance = self.held_rows, self.rows.advance
        window_period = ceil_div(span, advance) if span > 2 * advance else 1
        fitting = max(_MAX_LOOP_FMAS // (self.step_fmas * self.prefetch), 1) * self.prefetch
        return min(math.lcm(self.prefetch, window_period), fitting)

    @property
    def step_fmas(self) -> int:
        plane_fmas = len(self.rows.multiplied_pixels) * len(self.cols.multiplied_pixels)
        return max(self.window_outer_taps * plane_fmas * self.thread_channels, 1)

    def prefetch_variants(self) -> list["SlidingWindowConfig"]:
        """This configuration and, if a step has too little arithmetic to hide a load, one that prefetches further."""
        span, advance = self.rows.span, self.rows.advance
        if self.is_staged or self.geometry.loops_over_outer_taps or span > 3 * advance:
            return [self]
        deeper = copy(self)
        deeper.prefetch = 3 if (span, advance) == (3, 1) else 2  # A depth of 3 matches that window's period.
        return [self, deeper] if deeper.fits else [self]


@lru_cache(maxsize=256)
def _best_channel_vectors(all_vectors: int, max_vectors: int, vector_bytes: int | None, tasks: int) -> int:
    """The count for a block that keeps most threads busy, with the best coalescing.

    `vector_bytes` is the distance between channel vectors in memory, or None with channels first.
    """

    def efficiency(vectors: int) -> float:
        task_threads = THREADS // vectors
        busy_share = all_vectors / ceil_div(all_vectors, vectors) * min(task_threads, tasks) / THREADS
        if vector_bytes is None:  # Neighbouring tasks are adjacent in memory, so more of them get up to a tenth more.
            return busy_share * (1 + task_threads / THREADS / 10)
        contiguous_bytes = vectors * vector_bytes
        if vectors == all_vectors or contiguous_bytes % 128 == 0:
            return busy_share
        wasted_bytes = 16 if contiguous_bytes % 32 == 0 else 48  # A split cache line, or also a split 32-byte sector.
        return busy_share * (contiguous_bytes / (contiguous_bytes + wasted_bytes))

    return max(range(1, max_vectors + 1), key=efficiency)


def fitting_configs(geometry: DepthwiseGeometry, sizes: StripSizes, target: Target) -> Iterator[SlidingWindowConfig]:
    """Every strip width, channel vector and staging that fits, each with a prefetch depth of 1."""
    if not _can_slide(geometry):
        return
    can_stage, positions = _can_stage(geometry), geometry.last_axis.steps
    # A width that divides the image wastes no columns, and one that spans it has no products with padding.
    further_widths = [width for width in range(3, 17) if positions % width == 0] if type(positions) is int else []
    if geometry.has_imagenet_image:
        further_widths.append(IMAGENET_UNIT)
    elif geometry.may_overhang:  # Open sizes take more registers, which a strip of 4 may not leave.
        further_widths.append(3)
    for width in sorted({1, 2, 4, 8, 16, *further_widths}):
        strips = Strips(geometry, width)
        cols = strips.cols
        if max(cols.span // cols.alignment, cols.outputs) > _MAX_ROW_VECTORS:
            continue
        for thread_channels in (1, 2, 4, 8):
            if geometry.channel_vector % thread_channels:
                break
            config = SlidingWindowConfig(strips, sizes, target, thread_channels)
            if not config.fits:
                break
            yield config
        if can_stage:
            for threads in _threads_per_plane(strips):
                config = SlidingWindowConfig(strips, sizes, target, 1, threads)
                if config.fits:
                    yield config


def _can_slide(geometry: DepthwiseGeometry) -> bool:
    for axis in (geometry.rows, geometry.last_axis):
        if max(axis.taps, axis.stride, axis.upsampling) > MAX_TAPS_OR_STRIDE:
            return False
        if axis.upsampling > 1 and axis.dilation > 1:
            return False
    # Phases differ in their counts of taps, which only the loop over outer taps can follow.
    return geometry.rows_are_batch or geometry.batches == 1


def _can_stage(geometry: DepthwiseGeometry) -> bool:
    """Whether the planes of each image are contiguous, and are read without a prologue op."""
    if geometry.rows_are_batch or geometry.channels_last or geometry.multiplier > 1 or not geometry.batch:
        return False
    sides_read = (INPUT, OUTPUT) if geometry.is_wgrad else (INPUT,)
    if any(geometry.operands[side].op for side in sides_read):
        return False
    modes_by_side = (geometry.planes(side).col_modes for side in (INPUT, OUTPUT))
    return all(len(modes) == 1 and is_constant(modes[0].steps[0], 1) for modes in modes_by_side)


def _threads_per_plane(strips: Strips) -> list[int]:
    """The counts of threads that may share a staged plane. Each of its strips needs at least one."""
    geometry = strips.geometry
    sizes = geometry.call_sizes()
    plane_strips = sizes.strips(strips.cols) // sizes.batch
    if type(geometry.plane_pixels(INPUT)) is int:
        counts = [int(plane_strips) * tasks for tasks in (1, 2, 4, 7, 8) if tasks <= sizes.strip_steps]
    else:
        counts = [1, 2, 4, 8, 16, 32, 64, 128]
    return [count for count in counts if plane_strips <= count <= THREADS]
