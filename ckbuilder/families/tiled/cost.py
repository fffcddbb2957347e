"""The tiled kernel's cost model: the cycles of one k-tile, and from those the time of a launch."""

import math
from dataclasses import dataclass

from ckbuilder.families.common.coefficients import Coefficients
from ckbuilder.families.common.cost import SIMDS, GemmSizes, overlapped
from ckbuilder.families.common.split_k import reduction_cycles
from ckbuilder.families.tiled.config import TiledConfig
from ckbuilder.index.values import ceil_div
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
    k_tile_cycles: float
    """The loop's own overhead."""

    # One block.
    epilogue_cycles_per_element: float
    epilogue_cycles_per_vector: float
    block_cycles: float
    """What starting a block takes of its SM or CU."""

    # A block that has no others to hide its latencies.
    barrier_latency_one_stage: float
    """A plain loop with one stage has two barriers in each k-tile."""
    barrier_latency: float
    load_latency: float
    epilogue_latency_factor: float
    block_latency: float
    max_hiding_waves: float
    """Past this many waves on a SIMD, further ones hide nothing."""
    lone_wave_slowdown: float
    """For a block that leaves each SIMD a single wave."""

    # The launch.
    dram_passes: float
    """How often the least bytes that must move cross DRAM."""
    reduction_launch_cycles: float
    reduction_dram_passes: float
    overlap_norm: float


def k_tile_cycles(config: TiledConfig, model: TiledCoefficients) -> float:
    """How long one block's k-tile keeps an SM or CU busy: arithmetic, shared memory and global loads overlap."""
    target, instruction, (rows, cols) = config.target, config.instruction, config.wave_tile
    waves = config.threads // target.wave_size
    tile_bytes = (config.tile_m + config.tile_n) * config.tile_k_bytes
    flops = 2 * config.tile_m * config.tile_n * config.tile_k
    issue_cycles = sum(loader.instructions for loader in config.loaders) * config.threads / target.fmas_per_cycle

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
    penalties = {16: 0.0, 8: model.load_8_bytes_penalty}
    penalty = sum(penalties.get(size, model.load_narrow_penalty) for size in vector_bytes)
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


def microseconds(config: TiledConfig, sizes: GemmSizes, tiles: float, splits: int, model: TiledCoefficients) -> float:
    """The whole launch. It is bound by throughput, by the latency of its blocks, or by DRAM."""
    target, pipeline = config.target, config.pipeline
    k_tiles, k_tile = ceil_div(ceil_div(sizes.k, config.tile_k), splits), k_tile_cycles(config, model)
    per_element = model.epilogue_cycles_per_element + model.epilogue_cycles_per_vector / config.product.e.width
    epilogue = config.tile_m * config.tile_n * per_element
    blocks = math.ceil(tiles * splits / target.multiprocessors)  # On the busiest SM or CU.

    # The blocks on one SM or CU share its throughput.
    throughput = blocks * (k_tiles * (k_tile + model.k_tile_cycles) + epilogue + model.block_cycles)

    # They also hide one another's latencies, as far as they are resident together.
    k_tiles_in_flight = pipeline.prefetch
    if all(loader.is_async for loader in config.loaders):
        k_tiles_in_flight += pipeline.stages - 2
    has_two_barriers = pipeline.stages == 1 and not pipeline.interleaved
    barriers = model.barrier_latency_one_stage if has_two_barriers else model.barrier_latency
    k_tile_latency = max(k_tile + barriers, model.load_latency / max(k_tiles_in_flight, 1))
    block_latency = k_tiles * k_tile_latency + model.epilogue_latency_factor * epilogue + model.block_latency
    waves_per_simd = config.threads / target.wave_size / SIMDS
    concurrent_blocks = min(config.occupancy, model.max_hiding_waves / waves_per_simd)
    latency = max(blocks / concurrent_blocks, 1) * block_latency
    if config.occupancy * waves_per_simd < 2:
        throughput, latency = throughput * model.lone_wave_slowdown, latency * model.lone_wave_slowdown

    partials = splits * sizes.m * sizes.n * sizes.batches if splits > 1 else 0
    partial_bytes = partials * config.accumulator_bytes
    dram_bytes = model.dram_passes * sizes.least_bytes + partial_bytes
    dram = dram_bytes / target.multiprocessors / target.dram_bytes_per_cycle

    cycles = model.launch_cycles + overlapped(model.overlap_norm, throughput, latency, dram)
    if splits > 1:
        cycles += reduction_cycles(partial_bytes, target, model.reduction_launch_cycles, model.reduction_dram_passes)
    return cycles / model.cycles_per_microsecond
