"""One configuration of the direct kernels: a tiling and a schedule, and the shared memory and registers they take."""

from typing import NamedTuple

from ckbuilder.elements import Element
from ckbuilder.families.common.cost import occupancy
from ckbuilder.families.direct.geometry import ATOM, CHUNK_BYTES, PatchLayout
from ckbuilder.families.direct.views import ChunkAccess, NarrowestAccesses
from ckbuilder.index.values import ceil_div, round_up
from ckbuilder.targets import MatrixInstruction, Target

_MAX_REGISTERS = 240
_MAX_UNROLLED_PASSES = 9
SHARED_GRANULE = 128
"""Shared memory is allotted in multiples of this many bytes, so a block may take up to this much more than it asks."""


def step_chunks(instruction: MatrixInstruction) -> int:
    """The chunks of a window that one k-step takes, as in `kernel_src/direct/convolution.hpp`."""
    lane_groups = 4 if instruction.lanes == "Cdna" else 2
    return max(lane_groups, instruction.k * instruction.element.bytes // CHUNK_BYTES)


def fragment_registers(instruction: MatrixInstruction) -> int:
    return 8 if instruction.lanes == "Rdna3" or instruction.splits else 4


class TileTransfer(NamedTuple):
    """The copy of one tile's patch or results between their array and shared memory."""

    access: ChunkAccess
    chunks: int
    shared_elements: int
    """The room that one stage of it takes, with padding."""
    is_async: bool
    """Whether it is loaded with cp.async. Other loads pass through registers."""


class DirectTiling:
    """A layout on a target, with the copies that each tile needs. Many schedules share one."""

    def __init__(
        self, layout: PatchLayout, accesses: NarrowestAccesses, target: Target, instruction: MatrixInstruction
    ) -> None:
        self.layout, self.target, self.instruction = layout, target, instruction
        self.stencil = stencil = layout.stencil
        self.rounds_to_tf32 = instruction.tf32 and not instruction.splits
        """Whether operands are rounded once in shared memory, which saves doing it for every tap."""
        self.loads_per_filter_chunk = accesses.loads_per_filter_chunk

        def can_be_async(access: ChunkAccess) -> bool:
            """cp.async cannot apply a prologue op. Single elements are too narrow for it, or would meet in one bank."""
            return target.has_cp_async and access.vector > 1 and not access.has_op

        self.patch = TileTransfer(
            accesses.patch, layout.patch_chunks, layout.patch_elements, can_be_async(accesses.patch)
        )
        self.results = TileTransfer(
            accesses.results,
            chunks=layout.pixels * layout.gemms * layout.columns // accesses.results.width,
            shared_elements=layout.pixels * layout.result_pitch,
            is_async=stencil.is_wgrad and can_be_async(accesses.results),
        )
        self.transfers = (self.patch, self.results)
        self.loads = self.transfers if stencil.is_wgrad else (self.patch,)
        self.has_async_load = any(each.is_async for each in self.loads)
        self.tile_bytes = sum(each.chunks * each.access.width * stencil.element_bytes for each in self.transfers)

        result = stencil.result
        is_rounded_early = result.op is None and result.tensor.element.bytes == stencil.element_bytes == 2
        self.staged_element = result.tensor.element if is_rounded_early else Element.FP32
        """The type in which results pass through shared memory. An epilogue op needs the unrounded accumulators."""

    def waves_across(self, m: int, n: int) -> tuple[int, int]:
        """The waves that cover one GEMM's columns and, in backward weight, its window, with m x n atoms each."""
        waves_window = ceil_div(self.stencil.window_elements, ATOM * m) if self.stencil.is_wgrad else 1
        return ceil_div(self.layout.columns, ATOM * n), waves_window


class DirectSchedule(NamedTuple):
    """The choices that are left once the tiling is made."""

    waves: int
    m: int
    """A wave's MMA atoms along the pixels or, in backward weight, along the window."""
    n: int
    """A wave's MMA atoms along the columns."""
    stages: int = 1
    """The tiles that shared memory holds of each operand that is loaded with cp.async."""
    filters_in_registers: bool = False
    hoisted: bool = False
    """Whether the copies' address arithmetic is hoisted out of the loop over tiles, which takes registers."""


class DirectConfig:
    """One kernel. It fits the target if `occupancy` is not 0."""

    def __init__(self, tiling: DirectTiling, schedule: DirectSchedule) -> None:
        self.tiling, self.schedule = tiling, schedule
        self.stencil, self.layout, self.target = stencil, layout, target = tiling.stencil, tiling.layout, tiling.target
        self.threads = schedule.waves * target.wave_size

        # The waves form a grid of GEMMs x columns x window x pixels.
        self.waves_n, self.waves_window = tiling.waves_across(schedule.m, schedule.n)
        self.waves_pixels = schedule.waves // (layout.gemms * self.waves_n * self.waves_window)
        pixels_per_pass = layout.step_k if stencil.is_wgrad else ATOM * schedule.m
        self.passes = ceil_div(layout.pixels, self.waves_pixels * pixels_per_pass)
        """The iterations of a wave's loop over its pixels of one tile."""
        self.unrolls_passes = stencil.is_wgrad and schedule.hoisted and self.passes <= _MAX_UNROLLED_PASSES

        self.shared_offsets, self.shared_bytes = self._lay_out_shared_memory()
        registers = round_up(self._estimate_registers(), 8)
        fits = self.shared_bytes <= target.shared_bytes and registers <= _MAX_REGISTERS
        allotted_bytes = self.shared_bytes + SHARED_GRANULE
        self.occupancy = occupancy(target, self.threads, registers, allotted_bytes) if fits else 0
        self.blocks_per_pixel_tile = layout.channel_tiles * stencil.slices
        """In backward weight, each slice of a channel tile has blocks of its own."""
        self.max_blocks_per_channel_tile = max(target.multiprocessors * self.occupancy // self.blocks_per_pixel_tile, 1)
        """The blocks are persistent, so no more are launched than the device holds at once."""

        self.reduction_buffers = 1
        """In backward weight, the waves that split the pixels add up their accumulators in so many buffers.

        Each such wave gets a buffer of its own, as far as that costs no occupancy.
        """
        if stencil.is_wgrad and self.occupancy:
            share = target.multiprocessor_shared_bytes // self.occupancy - target.shared_reserve - SHARED_GRANULE
            self.reduction_buffers = min(min(share, target.shared_bytes) // layout.reduction_bytes, self.waves_pixels)
            self.shared_bytes = max(self.shared_bytes, self.reduction_buffers * layout.reduction_bytes)

    def _lay_out_shared_memory(self) -> tuple[dict[str, int], int]:
        """The byte offsets of what follows the patch, by their names in the kernel, and the total size."""
        tiling, layout, element_bytes = self.tiling, self.layout, self.stencil.element_bytes

        def loaded_bytes(load: TileTransfer) -> int:
            return element_bytes * load.shared_elements * (self.schedule.stages if load.is_async else 1)

        results = loaded_bytes(tiling.patch)
        if self.stencil.is_wgrad:
            zeros = results + loaded_bytes(tiling.results)
            # After the last tile, the reduction buffers overwrite everything else.
            size = max(zeros + CHUNK_BYTES, layout.reduction_bytes)
            return {"results_offset": results, "zeros_offset": zeros}, size
        results_end = results + tiling.results.shared_elements * tiling.staged_element.bytes
        # Filters that stay in registers only pass through shared memory, before the first results need the room.
        filters = results if self.schedule.filters_in_registers else results_end
        size = max(results_end, filters + element_bytes * layout.filter_elements)
        return {"results_offset": results, "filters_offset": filters}, size

    def _estimate_registers(self) -> int:
        tiling, schedule, target, m, n = self.tiling, self.schedule, self.target, self.schedule.m, self.schedule.n
        bookkeeping = 56 if target.compiler == "amdgpu" else 32
        accumulators = m * n * ATOM * ATOM // target.wave_size

        fragment = fragment_registers(tiling.instruction)
        if self.stencil.is_wgrad:
            operands = m + (n + 2) * fragment  # These are m chunk offsets, all of B, and two fragments of A.
            if not target.has_ldmatrix:  # Each element of a fragment has its own address and its own load.
                operands += 12 * fragment
            elif self.stencil.element_bytes == 4:  # A lane has two addresses for each fragment.
                operands += m + 4 * fragment + (3 * self.passes if self.unrolls_passes else 0)
            if self.unrolls_passes:
                operands += 3 * self.passes
        elif schedule.filters_in_registers:
            operands = (self.layout.k_steps * n + 2 * m) * fragment
        else:
            operands = 2 * (m + n) * fragment

        prefetched = sum(
            self.chunks_per_thread(load)
            * load.access.vectors
            * ceil_div(load.access.vector * self.stencil.element_bytes, 4)
            for load in tiling.loads
            if not load.is_async
        )
        per_chunk = 3 if self.stencil.element_bytes == 2 else 5  # Rounding keeps addresses in shared memory alive too.
        addresses = per_chunk * sum(map(self.chunks_per_thread, tiling.transfers)) if schedule.hoisted else 0
        result = self.stencil.result
        epilogue_inputs = 16 if result.op and len(result.tensors) > 1 else 0
        return bookkeeping + accumulators + operands + prefetched + addresses + epilogue_inputs

    def chunks_per_thread(self, transfer: TileTransfer) -> int:
        return ceil_div(transfer.chunks, self.threads)
