"""How long a `Tiling` is estimated to take."""

import math

from ckbuilder.families.parts.estimates import LAUNCH_CLOCKS, SIMDS, Sizes, overlapped
from ckbuilder.families.parts.tiling import Tiling
from ckbuilder.index.values import ceil_div


def step_clocks(tiling: Tiling) -> float:
    """How long a step keeps the unit's busiest part busy."""
    target, (rows, cols), waves = tiling.target, tiling.wave_tile, tiling.threads // tiling.target.wave
    flops, depth = 2 * tiling.tile_m * tiling.tile_n * tiling.tile_k, tiling.tile_k * tiling.size
    issue = sum(loader.instructions for loader in tiling.loaders) * tiling.threads / target.lanes
    if tiling.instruction is None:
        packed = 4 // tiling.size if tiling.dot else 1
        arithmetic = 1.15 * flops / (2 * target.lanes * packed) + issue
        reading = (rows / tiling.op_shape[0] + cols / 8) * depth / 16 * waves * target.wave / 16
    else:
        slower = tiling.instruction.relative_time
        # On an H100 the instructions around wide loads half hide behind the products; those of narrow ones do not.
        is_narrow = not target.is_amd and min(tiling.product.a.width, tiling.product.b.width) * tiling.size < 8
        arithmetic = flops * slower / target.matrix_flops + (1 if is_narrow else 0.5) * issue
        reading = waves * (rows + cols) * depth / 128 * (2 if tiling.instruction.lanes == "Rdna3" else 1)
    tile_bytes = (tiling.tile_m + tiling.tile_n) * depth
    fetching = sum(loader.loads for loader in tiling.loaders) * waves * 2 + tile_bytes / 40
    sharing = (reading + tile_bytes / 128) / target.shared_ports
    if target.is_amd and tiling.instruction:
        # Nothing but the kernel's own order of instructions keeps AMD's matrix cores busy during the accesses.
        arithmetic += sharing * (0.1 if tiling.loop.overlapped else 0.4)
        if tiling.instruction.lanes == "Cdna":  # Each hides up to three vector instructions; the rest add time.
            products = flops / (2 * tiling.instruction.size**2 * tiling.instruction.k) / SIMDS
            arithmetic += max(issue - 4 * 2.5 * products, 0) * 2
    fetching /= target.shared_ports
    return overlapped(3, arithmetic, sharing, fetching) * _beside_wgmma(tiling)


def _beside_wgmma(tiling: Tiling) -> float:
    """How much longer than that a step takes on an H100, where it is weighed against Hopper's own kernel."""
    if tiling.target.arch != "sm_90" or tiling.instruction is None:
        return 1
    # Loads of under 16 bytes pass through L1.
    a, b = tiling.product.a, tiling.product.b
    narrow = sum({16: 0, 8: 0.12}.get(view.width * tiling.size, 0.3) for view in (a, b))
    return 1 + narrow


def launch_clocks(tiling: Tiling, step: float, sizes: Sizes, tiles: float, slices: int) -> float:
    """`step` is its `step_clocks`. Blocks on one unit share its throughput and hide one another's latencies."""
    target, pipeline = tiling.target, tiling.loop
    steps = ceil_div(ceil_div(sizes.k, tiling.tile_k), slices)
    storing = tiling.tile_m * tiling.tile_n * (0.06 + 0.25 / tiling.product.e.width)
    busy = steps * (step + (60 if target.is_amd else 30)) + storing + 200
    in_flight = pipeline.prefetch + (pipeline.buffers - 2) * all(loader.is_async for loader in tiling.loaders)
    barriers = 60 if pipeline.buffers > 1 or pipeline.overlapped else 200
    alone = steps * max(step + barriers + 60, 900 / max(in_flight, 1)) + 1.5 * storing + 2000
    blocks = math.ceil(tiles * slices / target.units)
    # Past four waves a SIMD, further ones hide nothing on AMD.
    hiding = min(tiling.resident, 4 * SIMDS * target.wave / tiling.threads) if target.is_amd else tiling.resident
    computing = [blocks * busy, max(blocks / hiding, 1) * alone]
    if target.is_amd and tiling.resident * tiling.threads < 2 * SIMDS * target.wave:
        # A last resort: nothing hides the stalls of a wave that is alone on its SIMD.
        computing = [4 * each for each in computing]
    moving = (sizes.least_bytes + 4 * (slices > 1) * slices * sizes.m * sizes.n * sizes.batches) / target.units
    return (
        LAUNCH_CLOCKS + overlapped(3, *computing, moving / target.memory_bytes) + sizes.summing_clocks(slices, target)
    )
