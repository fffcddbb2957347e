"""The tiled kernel's cost model: the cycles of one k-tile, and from those the time of a launch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ckbuilder.families.common.coefficients import Coefficients
from ckbuilder.families.common.cost import SIMDS, GemmSizes, overlapped
from ckbuilder.families.common.split_k import reduction_cycles
from ckbuilder.families.tiled.config import TiledConfig
from ckbuilder.families.tiled.stream_k import StreamK
from ckbuilder.index.values import ceil_div, value_range
from ckbuilder.targets import MatrixInstruction

# By llvm-mca, MFMAs fill about this much more of the async loop than of v3's. Others have timed gains of 7% to 30%.
_LDS_DMA_SPEEDUP = 1.25


@dataclass(frozen=True)
class TiledCoefficients(Coefficients):
    section = "tiled"

    # One k-tile.
    mma_slowdown: float
    """The MMAs' time over that at the peak rate."""
    dot_slowdown: float
    """The same for dot products and FMAs."""
    exposed_issue: float
    """The share of the loaders' instructions that the MMAs do not hide."""
    exposed_issue_narrow: float
    """The same where an operand is loaded in under 8 bytes."""
    exposed_lds_plain: float
    """The share of shared memory's time for which the matrix cores stand idle."""
    exposed_lds_interleaved: float
    """The same in an interleaved pipeline."""
    valu_cycles_hidden_by_mfma: float
    """The cycles of vector instructions that can issue in the shadow of one MFMA."""
    exposed_valu_slowdown: float
    """What each cycle of vector instructions beyond those costs on CDNA."""
    shared_cycles_per_byte: float
    broadcast_cycles_per_byte: float
    """For dot products, whose lanes read the same fragments in groups. Each lane's bytes count."""
    global_load_cycles: float
    """For each wave's load instruction."""
    l2_cycles_per_byte: float
    load_8_bytes_penalty: float
    """The share that an operand adds if it is loaded by 8 bytes, which passes through L1."""
    load_narrow_penalty: float
    """The same for narrower loads."""
    conversion_penalty: float
    """The same where fragments are rounded to TF32, or converted, in registers."""
    k_tile_cycles: float
    """The loop's own overhead."""

    # One block.
    epilogue_cycles_per_element: float
    epilogue_cycles_per_vector: float
    block_cycles: float
    """What starting a block takes of its SM or CU."""
    partial_cycles_per_byte: float
    """For Stream-K's stores of partial results."""

    # A block that has no others to hide its latencies.
    barrier_latency_one_stage: float
    """A plain loop with one stage has two barriers in each k-tile."""
    barrier_latency: float
    load_latency: float
    epilogue_latency_factor: float
    block_latency: float
    overlapped_tile_latency: float
    """In its place, for a tile whose loads start before the one before is stored."""
    max_hiding_waves: float
    """Past this many waves on a SIMD, further ones hide nothing."""
    lone_wave_slowdown: float
    """For a block that leaves each SIMD a single wave."""

    # The multistage loop, in which every access costs the MMAs a little and none stops them.
    multistage_mma_slowdown: float
    multistage_exposed_issue: float
    multistage_exposed_lds: float
    multistage_cycles_per_byte: float
    """For each byte of a k-tile."""
    multistage_short_line_penalty: float
    """The share that each operand adds to that if a k-tile takes only half of each of its cache lines."""
    multistage_k_tile_cycles: float
    multistage_lone_wave_issue: float
    """The further share of the loaders' instructions that shows where each SIMD has a single wave."""
    multistage_lone_wave_cycles: float
    """What each k-tile's barrier then adds."""
    multistage_lone_block_slowdown: float
    """For a block that is alone on its SM, so that all waves reach a barrier together."""
    multistage_load_latency: float
    multistage_exposed_stores: float
    """The share of the epilogue's time that other blocks cannot use."""
    multistage_store_latency: float
    """The share that they can."""
    multistage_input_penalty: float
    """The share that the epilogue adds for each array that it reads."""
    multistage_rounded_share: float
    """What is left of the epilogue where the results are rounded before their shuffle."""
    multistage_block_latency: float
    multistage_tile_latency: float
    """In its place, for a further tile of a persistent block."""
    multistage_padding_share: float
    """What the rows past a group's end cost, beside its own. They are zeros that are not loaded."""
    multistage_launch_cycles: float
    multistage_l2_cycles_per_byte: float
    multistage_l2_interference: float
    """The share of that time by which it holds up DRAM."""
    multistage_dram_passes: float
    multistage_overlap_norm: float

    # The launch.
    uneven_placement: float
    """The chance that an SM or CU with room for one more block gets it, while others have fewer."""
    uneven_placement_split: float
    """The same under split-K, where a launch can start while the reduction before it holds some of them."""
    uneven_placement_persistent: float
    """The same for the persistent blocks that have one more tile than the rest."""
    uneven_k_tail: float
    """Where the tiles differ in K, the share of a block's time for which the last ones run alone."""
    stream_k_slowdown: float
    """Of its k-tiles. Where it was never timed, this is the margin by which it has to win."""
    stream_k_cached_bytes: float
    """Stream-K's shares are at different k, so only a cache lets them share operands. Of so many bytes, half miss."""
    fixup_dram_passes: float
    dram_passes: float
    """How often the least bytes that must move cross DRAM."""
    reduction_launch_cycles: float
    reduction_dram_passes: float
    overlap_norm: float


class _Load(NamedTuple):
    """What the busiest SM or CU gets."""

    blocks: float
    tiles: float
    """Those that it stores as results, or as split-K's partials."""
    parts: float
    """Those that it stores to Stream-K's slots."""
    k_tiles: float
    """Of all these together."""

    @property
    def further_items(self) -> float:
        """The tiles and parts that are not the first of their block."""
        return self.tiles + self.parts - self.blocks


def _issue_cycles(config: TiledConfig) -> float:
    return sum(loader.instructions for loader in config.loaders) * config.threads / config.target.fmas_per_cycle


def _operand_penalty(config: TiledConfig, instruction: MatrixInstruction, model: TiledCoefficients) -> float:
    """The share of a k-tile's time that narrow loads and conversions add."""
    penalties, views = {16: 0.0, 8: model.load_8_bytes_penalty}, (config.product.a, config.product.b)
    loads = sum(penalties.get(view.width * config.element_bytes, model.load_narrow_penalty) for view in views)
    return loads + (model.conversion_penalty if instruction.tf32 or instruction.converts_to else 0)


def k_tile_cycles(config: TiledConfig, model: TiledCoefficients) -> float:
    """How long one block's k-tile keeps an SM or CU busy: arithmetic, shared memory and global loads overlap."""
    target, instruction, (rows, cols) = config.target, config.instruction, config.wave_tile
    waves = config.threads // target.wave_size
    tile_bytes = (config.tile_m + config.tile_n) * config.tile_k_bytes
    flops = 2 * config.tile_m * config.tile_n * config.tile_k
    issue_cycles = _issue_cycles(config)

    if instruction is None:
        lane_bytes = (rows / config.atom_shape[0] + cols / config.atom_shape[1]) * config.tile_k_bytes
        read_cycles = lane_bytes * config.threads * model.broadcast_cycles_per_byte
    else:
        copies = 2 if instruction.lanes == "Rdna3" else 1  # Both halves of its wave read the same fragments.
        read_cycles = waves * (rows + cols) * config.tile_k_bytes * copies * model.shared_cycles_per_byte
    read_cycles /= target.shared_banks // 32
    shared_cycles = (read_cycles + tile_bytes * model.shared_cycles_per_byte) / target.shared_ports

    load_instructions = sum(loader.loads for loader in config.loaders) * waves
    load_cycles = load_instructions * model.global_load_cycles + tile_bytes * model.l2_cycles_per_byte
    load_cycles /= target.shared_ports

    if instruction is None:
        # An fp64 FMA counts as two in fp32. Some chips are slower still, but then no other kernel competes.
        elements_per_dot = 4 / (config.element_bytes if config.dot else config.accumulator_bytes)
        math_cycles = model.dot_slowdown * flops / (2 * target.fmas_per_cycle * elements_per_dot) + issue_cycles
        return overlapped(model.overlap_norm, math_cycles, shared_cycles, load_cycles)

    vector_bytes = [view.width * config.element_bytes for view in (config.product.a, config.product.b)]
    math_cycles = model.mma_slowdown * flops * instruction.relative_time / target.matrix_flops_per_cycle
    math_cycles += issue_cycles * (model.exposed_issue_narrow if min(vector_bytes) < 8 else model.exposed_issue)
    exposed_lds = model.exposed_lds_interleaved if config.pipeline.interleaved else model.exposed_lds_plain
    math_cycles += shared_cycles * exposed_lds
    math_cycles += _exposed_valu_cycles(instruction, flops, issue_cycles, model)
    penalty = _operand_penalty(config, instruction, model)
    cycles = overlapped(model.overlap_norm, math_cycles, shared_cycles, load_cycles) * (1 + penalty)
    return cycles / _LDS_DMA_SPEEDUP if config.pipeline.dma else cycles


def _exposed_valu_cycles(
    instruction: MatrixInstruction, flops: int, issue_cycles: float, model: TiledCoefficients
) -> float:
    """On CDNA an MFMA hides a few vector instructions, and the rest stall the matrix core."""
    if instruction.lanes != "Cdna":
        return 0
    mfmas_per_simd = flops / (2 * instruction.size**2 * instruction.k) / SIMDS
    return max(issue_cycles - model.valu_cycles_hidden_by_mfma * mfmas_per_simd, 0) * model.exposed_valu_slowdown


def _tile_load(config: TiledConfig, sizes: GemmSizes, tiles: float, splits: int, model: TiledCoefficients) -> _Load:
    """Without Stream-K. A split of a tile counts as a tile."""
    mean = tiles * splits / config.target.multiprocessors
    if config.multistage and sizes.is_ragged and sizes.m > config.tile_m and not config.product.is_transposed:
        mean *= 1 - (1 - model.multistage_padding_share) * config.tile_m / (2 * sizes.m + config.tile_m)
    most: float = math.ceil(mean)
    if config.multistage and (sizes.is_open or sizes.is_ragged) and splits == 1:
        most = max(mean + 0.5, 1)  # The count is a guess, so on average the last round is half full.
    elif config.multistage and config.has_uneven_k:
        most += model.uneven_k_tail * min(mean, 1)
    elif most > config.occupancy and most % config.occupancy and (config.multistage or config.persistent):
        chance = model.uneven_placement_split if splits > 1 else model.uneven_placement
        most += (model.uneven_placement_persistent if config.persistent else chance) * (mean / most) ** 2
    k_tiles = ceil_div(ceil_div(sizes.k, config.tile_k), splits)
    # In strided backward data K is a mean, and some block has the longest phase.
    longest_k = value_range(config.product.a.cols.extent)[1] if config.has_uneven_k and not config.product.groups else 0
    all_k_tiles = max(most * k_tiles, ceil_div(longest_k, config.tile_k * splits))
    return _Load(min(most, config.occupancy) if config.persistent else most, most, 0, all_k_tiles)


def _stream_k_load(config: TiledConfig, stream_k: StreamK, model: TiledCoefficients) -> _Load:
    tiles = stream_k.whole_tiles / config.target.multiprocessors
    shares = min(config.occupancy, stream_k.used_shares)
    parts = shares * (2 if stream_k.k_tiles % stream_k.share_k_tiles else 1)
    k_tiles = tiles * stream_k.k_tiles + shares * stream_k.share_k_tiles
    return _Load(min(tiles + shares, config.occupancy), tiles, parts, k_tiles * model.stream_k_slowdown)


def _store_cycles(config: TiledConfig, load: _Load, model: TiledCoefficients) -> float:
    per_element = model.epilogue_cycles_per_element + model.epilogue_cycles_per_vector / config.product.e.width
    per_element *= model.multistage_rounded_share if config.multistage and config.rounds_first else 1
    per_partial = config.accumulator_bytes * model.partial_cycles_per_byte
    return config.tile_m * config.tile_n * (load.tiles * per_element + load.parts * per_partial)


def _launch_cycles(config: TiledConfig, load: _Load, dram: float, model: TiledCoefficients) -> float:
    """A launch is bound by throughput, by the latency of its blocks, or by DRAM."""
    pipeline, k_tile, stores = config.pipeline, k_tile_cycles(config, model), _store_cycles(config, load, model)

    # The blocks on one SM or CU share its throughput.
    throughput = load.k_tiles * (k_tile + model.k_tile_cycles) + stores + (load.tiles + load.parts) * model.block_cycles

    # They also hide one another's latencies, as far as they are resident together.
    k_tiles_in_flight = pipeline.prefetch
    if all(loader.is_async for loader in config.loaders):
        k_tiles_in_flight += pipeline.stages - 2
    has_two_barriers = pipeline.stages == 1 and not pipeline.interleaved
    barriers = model.barrier_latency_one_stage if has_two_barriers else model.barrier_latency
    k_tile_latency = max(k_tile + barriers, model.load_latency / max(k_tiles_in_flight, 1))
    further_item = model.overlapped_tile_latency if config.overlaps_tiles else model.block_latency
    latency = load.k_tiles * k_tile_latency + model.epilogue_latency_factor * stores
    latency += load.blocks * model.block_latency + load.further_items * further_item
    waves_per_simd = config.threads / config.target.wave_size / SIMDS
    latency /= min(config.occupancy, model.max_hiding_waves / waves_per_simd, load.blocks)
    if config.occupancy * waves_per_simd < 2:
        throughput, latency = throughput * model.lone_wave_slowdown, latency * model.lone_wave_slowdown
    return model.launch_cycles + overlapped(model.overlap_norm, throughput, latency, dram)


def _multistage_launch_cycles(config: TiledConfig, load: _Load, dram: float, model: TiledCoefficients) -> float:
    target, instruction, waves = config.target, config.instruction, config.threads // config.target.wave_size
    assert instruction is not None
    resident, issue = min(load.blocks, config.occupancy), _issue_cycles(config)
    flops = 2 * config.tile_m * config.tile_n * config.tile_k
    tile_bytes = (config.tile_m + config.tile_n) * config.tile_k_bytes
    read_bytes = waves * sum(config.wave_tile) * config.tile_k_bytes
    short_lines = sum(
        not view.along_rows and config.tile_k_bytes < 128 for view in (config.product.a, config.product.b)
    )

    k_tile = model.multistage_mma_slowdown * flops * instruction.relative_time / target.matrix_flops_per_cycle
    k_tile += model.multistage_exposed_issue * issue + model.multistage_k_tile_cycles
    k_tile += model.multistage_exposed_lds * read_bytes * model.shared_cycles_per_byte
    k_tile += model.multistage_cycles_per_byte * tile_bytes * (1 + model.multistage_short_line_penalty * short_lines)
    k_tile *= 1 + _operand_penalty(config, instruction, model)
    lone_share = max(2 - resident * waves / SIMDS, 0)
    k_tile += lone_share * (model.multistage_lone_wave_issue * issue + model.multistage_lone_wave_cycles)
    k_tile = max(
        k_tile * (model.multistage_lone_block_slowdown if resident < 2 else 1), tile_bytes * model.l2_cycles_per_byte
    )
    latency = model.multistage_load_latency / (config.pipeline.stages - 1) / resident
    loop = load.k_tiles * overlapped(model.multistage_overlap_norm, k_tile, latency)

    # While one block starts or stores, the others can multiply.
    stores = _store_cycles(config, load, model)
    stores *= 1 + model.multistage_input_penalty * (len(config.product.e.operand.tensors) - 1)
    further_item = model.multistage_tile_latency if config.overlaps_tiles else model.multistage_block_latency
    waits = model.multistage_store_latency * stores + load.blocks * model.multistage_block_latency
    busy = loop + model.multistage_exposed_stores * stores + (waits + load.further_items * further_item) / resident
    l2 = load.k_tiles * tile_bytes * (1 + short_lines / 2) * model.multistage_l2_cycles_per_byte
    dram = dram * model.multistage_dram_passes + l2 * model.multistage_l2_interference
    return model.multistage_launch_cycles + overlapped(model.multistage_overlap_norm, busy, l2, dram)


def microseconds(config: TiledConfig, sizes: GemmSizes, tiles: float, splits: int, model: TiledCoefficients) -> float:
    """The GEMM's launch, and any that adds its partial results."""
    target, second_launch = config.target, 0.0
    dram_bytes = model.dram_passes * (sizes.least_bytes + sizes.all_residual_bytes)
    if config.stream_k:
        stream_k = StreamK(math.ceil(tiles), ceil_div(sizes.k, config.tile_k), config.resident_blocks)
        load = _stream_k_load(config, stream_k, model)
        miss_rate = sizes.least_bytes / (sizes.least_bytes + model.stream_k_cached_bytes)
        dram_bytes += miss_rate * stream_k.shared_k_tiles * (config.tile_m + config.tile_n) * config.tile_k_bytes
        slot_bytes = stream_k.slots * config.tile_m * config.tile_n * config.accumulator_bytes
        second_launch = reduction_cycles(slot_bytes, target, model.reduction_launch_cycles, model.fixup_dram_passes)
    else:
        load = _tile_load(config, sizes, tiles, splits, model)
    if splits > 1:
        partials = splits * sizes.m * sizes.n * sizes.batches * config.accumulator_bytes
        dram_bytes += partials
        second_launch = reduction_cycles(partials, target, model.reduction_launch_cycles, model.reduction_dram_passes)
    dram = dram_bytes / target.multiprocessors / target.dram_bytes_per_cycle
    first_launch = (_multistage_launch_cycles if config.multistage else _launch_cycles)(config, load, dram, model)
    return (first_launch + second_launch) / model.cycles_per_microsecond
