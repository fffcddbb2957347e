"""The cost of `kernel_src/direct/sliced.hpp`, from the terms and coefficients of the other direct kernels' model."""

import math

from ckbuilder.families.common.cost import SIMDS, overlapped
from ckbuilder.families.direct.config import fragment_registers
from ckbuilder.families.direct.cost import (
    ROUNDING_INSTRUCTIONS,
    SPLITTING_INSTRUCTIONS,
    DirectCoefficients,
    DirectSizes,
)
from ckbuilder.families.direct.geometry import ATOM, CHUNK_BYTES
from ckbuilder.families.direct.sliced_config import SlicedConfig
from ckbuilder.families.tiled.cost import TiledCoefficients
from ckbuilder.index.views import LINE_BYTES, SECTOR_BYTES


def sliced_microseconds(config: SlicedConfig, sizes: DirectSizes, model: DirectCoefficients) -> float:
    """Both launches. The second is bound by DRAM, by the throughput of an SM or CU, or by its blocks' latency."""
    target, stencil, layout = config.target, config.stencil, config.layout
    blocks = math.ceil(sizes.pixel_tiles * layout.channel_tiles / target.multiprocessors)  # On the busiest SM or CU.
    resident = min(blocks, config.occupancy)
    one_slice, stores = _slice_cycles(config, model), _store_cycles(config, model)

    barrier_loss = model.barrier_loss / config.waves / resident
    throughput = blocks * (stencil.slices * one_slice * (1 + barrier_loss) + stores)
    # A k-step cannot end before its filters arrive, and nothing within a block hides its first patch.
    filter_wait = layout.k_steps * model.sliced_filter_latency / (config.filter_sets - 1)
    slice_latency = max(one_slice, filter_wait) + model.tile_latency * (2 if config.stages == 1 else 1)
    latency = blocks / resident * (model.sliced_block_latency + stencil.slices * slice_latency + stores)

    filter_bytes = config.packed_elements * stencil.element_bytes
    least_bytes = sizes.pixels * stencil.dram_bytes_per_pixel + filter_bytes
    dram = model.dram_passes * least_bytes / target.dram_bytes_per_cycle / target.multiprocessors
    main = overlapped(model.sliced_overlap_norm, dram, model.sliced_slowdown * throughput, latency)
    if config.occupancy * config.waves < 2 * SIMDS:
        main *= model.lone_wave_slowdown

    packed = config.packed_elements / target.multiprocessors
    packing = model.reduction_launch_cycles + model.reduction_cycles_per_partial * packed
    slowdown = model.channels_first_slowdown if stencil.channels_first else 1
    return (model.launch_cycles + packing + main) * slowdown / model.cycles_per_microsecond


def _slice_cycles(config: SlicedConfig, model: DirectCoefficients) -> float:
    """How long one block's slice keeps an SM or CU busy: MMAs, shared memory, instruction issue and caches overlap."""
    tiling, layout, target, instruction = config.tiling, config.layout, config.target, config.tiling.instruction
    m, n, patch, wave_steps = config.m, config.n, tiling.patch, config.waves * layout.k_steps
    flops = wave_steps * m * n * 2 * ATOM * ATOM * layout.step_k
    mma = model.mma_slowdown * flops * instruction.relative_time / target.matrix_flops_per_cycle

    # The filters' fragments pass through L1, which on NVIDIA is the shared memory, and on AMD has half its width.
    fragment_bytes = 4 * fragment_registers(instruction) * target.wave_size
    has_own_l1, filter_lines = target.compiler == "amdgpu", wave_steps * n * fragment_bytes / LINE_BYTES
    l1 = 2 * filter_lines / target.shared_ports if has_own_l1 else 0
    read_cycles = wave_steps * m * fragment_bytes / (4 * target.shared_banks) + (0 if has_own_l1 else filter_lines)
    patch_bytes = patch.chunks * CHUNK_BYTES
    patch_passes = 4 if tiling.rounds_to_tf32 and patch.is_async else 2
    cache_lines = patch.chunks * patch.access.vectors * patch.access.cache_lines / 32
    shared_cycles = read_cycles + patch_passes * patch_bytes / LINE_BYTES + cache_lines
    shared = model.shared_slowdown * shared_cycles / target.shared_ports

    per_chunk = model.chunk_instructions + model.vector_instructions * patch.access.vectors
    per_chunk += ROUNDING_INSTRUCTIONS * tiling.rounds_to_tf32
    per_step = m * (1 + SPLITTING_INSTRUCTIONS * instruction.splits) + n + model.atom_instructions * m * n
    copying = config.patch_rounds * per_chunk + model.copy_instructions
    instruction_cycles = config.threads / target.fmas_per_cycle
    issue = model.issue_slowdown * (layout.k_steps * per_step + copying) * instruction_cycles

    # It competes with the tiled kernel, so its loads and reads hold up the MMAs by that model's shares.
    tiled = TiledCoefficients.of(target)
    mma += tiled.exposed_issue * (copying + layout.k_steps * n) * instruction_cycles
    mma += tiled.exposed_lds_interleaved * shared_cycles / target.shared_ports

    # Waves with the same columns load the same filters at about the same time, so that L1 serves all but the first.
    filter_bytes = config.waves_n * n * ATOM * config.stencil.window_chunks * CHUNK_BYTES
    split_lines = model.l2_split_line_penalty * max(LINE_BYTES / (layout.pixel_chunks * CHUNK_BYTES) - 1, 0)
    l2 = (filter_bytes + patch_bytes * (1 + split_lines)) / model.l2_bytes_per_cycle
    return overlapped(model.tile_overlap_norm, mma, shared, issue, l1, l2)


def _store_cycles(config: SlicedConfig, model: DirectCoefficients) -> float:
    """A block's results leave straight from its registers. With channels first, a store fills only half a sector."""
    stencil, target, access = config.stencil, config.target, config.tiling.results.access
    elements = config.m * config.n * ATOM * ATOM / target.wave_size
    instructions = config.m * (model.chunk_instructions + model.atom_store_instructions * config.n)
    instructions += model.vector_instructions * elements / access.vector
    issue = model.issue_slowdown * instructions * config.threads / target.fmas_per_cycle
    element_bytes = max(stencil.result.tensor.element.bytes, SECTOR_BYTES // 8 if stencil.channels_first else 0)
    l2 = config.layout.pixels * config.layout.columns * element_bytes / model.l2_bytes_per_cycle
    return overlapped(model.tile_overlap_norm, issue, l2)
