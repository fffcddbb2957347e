"""The direct kernels' cost model: the cycles of one tile, and from those the time of a launch.

A launch is bound by DRAM, by the throughput of an SM or CU, or by the latency of one block's tiles.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ckbuilder.families.common.coefficients import Coefficients
from ckbuilder.families.common.cost import SIMDS, overlapped
from ckbuilder.families.direct.config import DirectConfig
from ckbuilder.families.direct.geometry import ATOM, CHUNK_BYTES
from ckbuilder.index.values import ceil_div, round_up
from ckbuilder.index.views import LINE_BYTES, SECTOR_BYTES

ROUNDING_INSTRUCTIONS = 12
"""For rounding a chunk to TF32."""
SPLITTING_INSTRUCTIONS = 24
"""For splitting a fragment of fp32 into two of bf16."""


@dataclass(frozen=True)
class DirectCoefficients(Coefficients):
    section = "direct"

    # One tile.
    mma_slowdown: float
    """The MMAs' time over that at the peak rate."""
    shared_slowdown: float
    """The same for shared memory."""
    issue_slowdown: float
    """The same for issuing instructions."""
    l2_bytes_per_cycle: float
    l2_split_line_penalty: float
    """The share of L2 traffic that each further channel tile within a cache line adds."""
    tile_overlap_norm: float
    barrier_loss: float
    """The share of a tile's time that is lost at its barriers, times the block's waves."""
    barrier_loss_one_atom: float
    """What adds to that if a wave has a single atom. It is divided by the count of atoms."""

    # The instructions of a wave.
    atom_instructions: float
    """For the MMAs of one atom in one k-step."""
    pass_instructions: float
    window_address_instructions: float
    """For each of a pass's m atoms."""
    atom_store_instructions: float
    """For putting one atom's accumulators into shared memory."""
    wgrad_pass_instructions: float
    wgrad_unrolled_pass_instructions: float
    gather_pass_instructions: float
    """For a pass of backward weight without ldmatrix, which gathers its fragments element by element."""
    gather_address_instructions: float
    """For each of the m atoms of such a pass."""
    gather_slowdown: float
    """The plain reads of a fragment that one gather is worth."""
    copy_instructions: float
    """For each of a tile's two copies."""
    chunk_instructions: float
    """For the address of each chunk that a thread copies."""
    hoisted_chunk_instructions: float
    vector_instructions: float
    """For each load or store of a chunk."""

    # DRAM. A penalty adds to `dram_passes`.
    dram_passes: float
    """How often the least bytes that must move cross DRAM."""
    split_line_penalty: float
    """For each channel tile within a cache line."""
    split_sector_penalty: float
    """For a channel tile that ends within a 32-byte sector."""
    row_end_elements: float
    """The 16-bit elements that are wasted at the ends of each of a tile's rows."""
    lone_block_penalty: float
    """For an SM or CU with a single block. It is divided by the count of blocks."""

    # The launch.
    overlap_norm: float
    lone_wave_slowdown: float
    """For a block that leaves each SIMD a single wave."""
    channels_first_slowdown: float
    """A margin by which the kernel has to win with channels first, since the other values come from channels last."""
    partial_sector_cycles: float
    """With channels first, for each row of a tile's result that is not whole sectors. L2 has to merge those."""

    # Forward and backward data.
    latency_factor: float
    """A tile's time in a block that runs alone, over the time for which it keeps the SM or CU busy."""
    hiding_waves: float
    """A block with fewer waves takes longer, by (hiding_waves / waves) ** hiding_exponent."""
    hiding_exponent: float
    tile_latency: float
    single_stage_latency: float
    """The wait for cp.async when there is no second stage to hide it."""
    exposed_latency: float
    """The share of a block's latency that nothing overlaps."""
    prologue_tiles: float
    """The time until the first MMA, in units of one tile's time in DRAM."""
    filter_cycles_per_element: float
    """It is paid once for storing the filters, and once for each of the loads that a chunk of them takes."""

    # Backward weight.
    wgrad_tile_factor: float
    """A tile's time over what the terms that it shares with the other directions give."""
    wgrad_scatter_factor: float
    """The same for the penalties of split lines, split sectors and row ends."""
    wgrad_barrier_factor: float
    """The same for the loss at barriers."""
    wgrad_split_line_penalty: float
    """For the square of the further channel tiles within a cache line."""
    wgrad_block_penalty: float
    """For each further block on an SM or CU."""
    wgrad_halo_miss_rate: float
    """The share of the halos' bytes that L2 does not have."""
    wgrad_idle_share: float
    """A block that has its SM or CU to itself leaves it idle between tiles, for this share of a tile's time."""
    wgrad_idle_cycles: float
    """What adds to that if the patch passes through registers."""
    wgrad_idle_cycles_async: float
    """What adds to it with cp.async."""
    wgrad_latency_factor: float
    wgrad_tile_latency: float
    wgrad_overlap_norm: float
    """For the overlap of throughput with the other two bounds."""
    wgrad_prologue_tiles: float
    wgrad_prologue_tiles_per_stage: float
    """For each stage past the second."""
    wgrad_atom_cycles: float
    """For taking one atom's accumulators to the partials."""
    reduction_launch_cycles: float
    reduction_cycles_per_partial: float

    # The halo kernel of `sliced_cost.py`.
    sliced_slowdown: float
    """How long a tile keeps an SM or CU busy, over what the terms above make of it."""
    sliced_filter_latency: float
    """Of a load from L2, under load."""
    sliced_block_latency: float
    """Until a block's first patch has come."""
    sliced_overlap_norm: float


class DirectSizes(NamedTuple):
    """A problem's size as selection sees it, under one tiling."""

    pixels: int
    pixel_tiles: float


class _Residency(NamedTuple):
    """How a launch's persistent blocks share the device and the tiles."""

    blocks_per_channel_tile: int
    blocks_per_multiprocessor: int
    tiles_per_block: int


def microseconds(config: DirectConfig, sizes: DirectSizes, model: DirectCoefficients) -> float:
    """The whole launch, and in backward weight also the reduction."""
    target, stencil = config.target, config.stencil
    blocks = min(config.max_blocks_per_channel_tile, math.ceil(sizes.pixel_tiles))
    residency = _Residency(
        blocks_per_channel_tile=blocks,
        blocks_per_multiprocessor=ceil_div(blocks * config.blocks_per_pixel_tile, target.multiprocessors),
        tiles_per_block=math.ceil(sizes.pixel_tiles / blocks),
    )
    least_dram = sizes.pixels * stencil.dram_bytes_per_pixel / target.dram_bytes_per_cycle / target.multiprocessors
    cycles_of = _wgrad_cycles if stencil.is_wgrad else _convolution_cycles
    main_loop, overhead = cycles_of(config, residency, least_dram, model)
    if config.occupancy * config.schedule.waves < 2 * SIMDS:
        main_loop *= model.lone_wave_slowdown
    slowdown = model.channels_first_slowdown if stencil.channels_first else 1
    return (main_loop + overhead) * slowdown / model.cycles_per_microsecond


def _convolution_cycles(
    config: DirectConfig, residency: _Residency, least_dram: float, model: DirectCoefficients
) -> tuple[float, float]:
    """Forward and backward data: the loop over tiles, and what comes before it."""
    tiling, schedule = config.tiling, config.schedule
    blocks, tiles = residency.blocks_per_multiprocessor, residency.tiles_per_block
    tile = _tile_cycles(config, schedule.waves, model)

    dram = least_dram * (model.dram_passes + _scatter_penalty(config, model) + model.lone_block_penalty / blocks)
    throughput = tiles * tile * (blocks + _barrier_loss(config, model))
    few_waves = max(model.hiding_waves / schedule.waves, 1) ** model.hiding_exponent
    load_wait = model.single_stage_latency if schedule.stages == 1 and tiling.has_async_load else 0
    latency = tiles * (model.latency_factor * tile * few_waves + model.tile_latency + load_wait)
    main_loop = overlapped(model.overlap_norm, dram, throughput, latency) + model.exposed_latency * latency
    main_loop = max(main_loop, blocks * tiles * _partial_sectors(config) * model.partial_sector_cycles)

    first_tile = model.prologue_tiles * tiling.tile_bytes / config.target.dram_bytes_per_cycle
    filters = model.filter_cycles_per_element * config.layout.filter_elements * (1 + tiling.loads_per_filter_chunk)
    return main_loop, model.launch_cycles + blocks * (first_tile + filters)


def _wgrad_cycles(
    config: DirectConfig, residency: _Residency, least_dram: float, model: DirectCoefficients
) -> tuple[float, float]:
    """Backward weight: the loop over tiles, and what comes before and after it."""
    tiling, schedule, stencil, target = config.tiling, config.schedule, config.stencil, config.target
    blocks, tiles = residency.blocks_per_multiprocessor, residency.tiles_per_block
    issuing_waves = round_up(schedule.waves * blocks, SIMDS) / blocks  # The SIMD with the most waves sets the pace.
    tile = model.wgrad_tile_factor * _tile_cycles(config, issuing_waves, model)

    penalty = model.wgrad_scatter_factor * _scatter_penalty(config, model)
    penalty += model.wgrad_split_line_penalty * max(_channel_tiles_per_line(config) - 1, 0) ** 2
    penalty += model.wgrad_block_penalty * (blocks - 1)
    dram = least_dram * (model.dram_passes + penalty)

    idle_cycles = model.wgrad_idle_cycles_async if tiling.patch.is_async else model.wgrad_idle_cycles
    idle = model.wgrad_idle_share * tile + idle_cycles if blocks == 1 else 0
    throughput = tiles * (tile * (blocks + model.wgrad_barrier_factor * _barrier_loss(config, model)) + idle)

    # A stage is filled and multiplied in turn. Registers that hold the next tile count as a second stage.
    stages = schedule.stages if tiling.has_async_load else 2
    tiles_in_flight = stages if tiling.patch.is_async else min(stages, 2)
    latency = tiles * (model.wgrad_tile_latency + model.wgrad_latency_factor * tile) / tiles_in_flight

    tile_dram = blocks * tiling.tile_bytes / target.dram_bytes_per_cycle
    halos = model.wgrad_halo_miss_rate * max(tiles * tile_dram - least_dram, 0)
    main_loop = overlapped(model.wgrad_overlap_norm, overlapped(model.overlap_norm, dram, latency), throughput) + halos

    prologue = tile_dram * (model.wgrad_prologue_tiles + model.wgrad_prologue_tiles_per_stage * max(stages - 2, 0))
    epilogue = model.wgrad_atom_cycles * blocks * schedule.waves * schedule.m * schedule.n
    weights = stencil.groups * stencil.result_channels * stencil.source_channels * stencil.filter_taps
    partials = residency.blocks_per_channel_tile * weights / target.multiprocessors
    launches = model.launch_cycles + model.reduction_launch_cycles
    return main_loop, launches + prologue + epilogue + model.reduction_cycles_per_partial * partials


def _tile_cycles(config: DirectConfig, issuing_waves: float, model: DirectCoefficients) -> float:
    """How long one block's tile keeps an SM or CU busy: MMAs, shared memory, instruction issue and L2 overlap."""
    tiling, layout, schedule, target = config.tiling, config.layout, config.schedule, config.target
    m, n, passes = schedule.m, schedule.n, config.passes

    # A wave's pass has k-steps, which read fragments, and it may end by storing its atoms.
    fragments: float
    element_bytes = config.stencil.element_bytes
    if not config.stencil.is_wgrad:
        k_steps, fragments, stored_atoms = layout.k_steps, m if schedule.filters_in_registers else m + n, m * n
        overhead = model.pass_instructions + model.window_address_instructions * m
        overhead += model.atom_store_instructions * stored_atoms
    elif target.has_ldmatrix:
        k_steps, fragments, stored_atoms = 1, m + n, 0
        overhead = model.wgrad_unrolled_pass_instructions if config.unrolls_passes else model.wgrad_pass_instructions
        overhead += m  # Each fragment of A has its own address.
        if element_bytes == 4:  # A lane addresses two pixels, and takes two plain reads in place of an ldmatrix.
            overhead = 2 * overhead + fragments
    else:
        k_steps, fragments, stored_atoms = 1, model.gather_slowdown * (m + n), 0
        overhead = model.gather_pass_instructions + model.gather_address_instructions * m
        if element_bytes == 4:  # Each read fills a whole bank, and a fragment's bytes take half as many.
            fragments, overhead = fragments / 2, overhead * layout.step_k / 32

    wave_flops = passes * k_steps * m * n * 2 * ATOM * ATOM * layout.step_k
    mma = model.mma_slowdown * issuing_waves * wave_flops / target.matrix_flops_per_cycle
    if element_bytes == 4:
        mma *= tiling.instruction.relative_time

    copies = 2 if tiling.instruction.lanes == "Rdna3" else 1  # Both halves of its wave read the same fragments.
    fragment_bytes = ATOM * layout.step_k * element_bytes * copies
    pass_bytes = k_steps * fragments * fragment_bytes + stored_atoms * ATOM * ATOM * tiling.staged_element.bytes
    # A copied byte passes through L1 and shared memory, and each cache line that a wave's access touches takes a cycle.
    cache_lines = sum(each.chunks * each.access.vectors * each.access.cache_lines / 32 for each in tiling.transfers)
    shared_cycles = (schedule.waves * passes * pass_bytes + 2 * tiling.tile_bytes) / LINE_BYTES + cache_lines
    # What cp.async has copied is read and written once more to be rounded.
    rounded = [each for each in tiling.loads if tiling.rounds_to_tf32]
    shared_cycles += sum(2 * each.chunks * CHUNK_BYTES / LINE_BYTES for each in rounded if each.is_async)
    shared = model.shared_slowdown * shared_cycles / target.shared_ports

    instructions = passes * (k_steps * (fragments + model.atom_instructions * m * n) + overhead)
    address_instructions = model.hoisted_chunk_instructions if schedule.hoisted else model.chunk_instructions
    for transfer in tiling.transfers:
        per_chunk = address_instructions + model.vector_instructions * transfer.access.vectors
        instructions += config.chunks_per_thread(transfer) * per_chunk + model.copy_instructions
    instructions += ROUNDING_INSTRUCTIONS * sum(config.chunks_per_thread(each) for each in rounded)
    if tiling.instruction.splits:
        split_fragments = m + n if config.stencil.is_wgrad else fragments
        instructions += SPLITTING_INSTRUCTIONS * passes * k_steps * split_fragments
    issue = model.issue_slowdown * instructions * issuing_waves * target.wave_size / target.fmas_per_cycle

    split_lines = model.l2_split_line_penalty * max(_channel_tiles_per_line(config) - 1, 0)
    l2 = tiling.tile_bytes / model.l2_bytes_per_cycle * (1 + split_lines)
    return overlapped(model.tile_overlap_norm, mma, shared, issue, l2)


def _channel_tiles_per_line(config: DirectConfig) -> float:
    """The blocks among which a cache line of the result, or of a sliced source, is split; 0 if no line is."""
    stencil, layout = config.stencil, config.layout
    parts = ((layout.channel_tiles, layout.tile_channels), (stencil.slices, stencil.slice_channels))
    channels = [each for count, each in parts if count > 1 and not stencil.channels_first]
    return LINE_BYTES / stencil.element_bytes / min(channels) if channels else 0


def _scatter_penalty(config: DirectConfig, model: DirectCoefficients) -> float:
    """The DRAM traffic that is added where a tile's rows or channels end within a cache line."""
    stencil, layout, last = config.stencil, config.layout, config.stencil.axes[-1]
    pixel_elements = stencil.groups * min(stencil.source_channels * last.stride, stencil.result_channels * last.phases)
    sector_elements = SECTOR_BYTES // stencil.element_bytes
    row_sectors = max(layout.tile[-1] * pixel_elements / sector_elements, 1)
    penalty = model.row_end_elements * 2 / SECTOR_BYTES / row_sectors
    tiles_per_line = _channel_tiles_per_line(config)
    if tiles_per_line and layout.tile_channels % sector_elements:
        penalty += model.split_sector_penalty
    return model.split_line_penalty * tiles_per_line + penalty


def _partial_sectors(config: DirectConfig) -> float:
    """The stores to parts of sectors in one tile."""
    stencil, layout = config.stencil, config.layout
    row = layout.tile[-1] * stencil.axes[-1].phases
    if not stencil.channels_first or row * stencil.result.tensor.element.bytes % SECTOR_BYTES == 0:
        return 0
    return layout.pixels * stencil.phases * layout.tile_channels / row


def _barrier_loss(config: DirectConfig, model: DirectCoefficients) -> float:
    """The share of a tile's time that an SM or CU loses at the tile's barriers."""
    schedule = config.schedule
    return (model.barrier_loss + model.barrier_loss_one_atom / (schedule.m * schedule.n)) / schedule.waves
