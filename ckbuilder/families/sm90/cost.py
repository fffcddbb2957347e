"""The cost model of Hopper's kernel: the cycles of one k-tile and of one epilogue, and from those a call's time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ckbuilder.elements import Element
from ckbuilder.families.common.coefficients import Coefficients
from ckbuilder.families.common.cost import GemmSizes, overlapped
from ckbuilder.families.common.split_k import reduction_cycles
from ckbuilder.families.sm90.config import (
    MAX_WGMMA_N,
    STAGED_ELEMENT_BYTES,
    WGMMA_M,
    SharedMemory,
    Sm90Config,
    swizzle_bytes,
)
from ckbuilder.index.dynamic import maximum, minimum
from ckbuilder.index.views import LINE_BYTES, SECTOR_BYTES
from ckbuilder.targets import Target


@dataclass(frozen=True)
class Sm90Coefficients(Coefficients):
    section = "sm90"

    # One k-tile.
    wgmma_flops_per_cycle: float
    """The rate for 16-bit operands. It scales inversely with the element's size."""
    promotion_cycles_per_atom: float
    promotion_cycles_per_accumulator: float
    """A consumer issues no MMAs while it waits for an atom and adds it up."""
    shared_bytes_per_cycle: float
    shared_a_weight: float
    """How many times a byte of wgmma's A counts there. A narrow atom has too few MMAs to hide the reading of its A."""
    l2_bytes_per_cycle: float
    """What one SM gets while all are loading."""
    lone_sm_l2_share: float
    """The share of that time which the same loads take if no other SM is loading."""
    tf32_l2_slowdown: float
    resident_column_penalty: float
    """Beside a resident B each column of tiles reads A at its own pace. This share is added as their count doubles."""
    split_sector_penalty: float
    """The share of its bytes that an operand adds if its lines start within 32-byte sectors."""
    split_line_penalty: float
    """The same if all of them span two cache lines."""
    zero_fill_penalty: float
    """The same for the part of a tile that lies past the operand's end."""
    tma_cycles_per_line: float
    tma_cycles_per_stacked_line: float
    """The lines of a halo stack lie in different images, which slows TMA."""
    tma_cycles_per_im2col_line: float
    tma_cycles_per_short_im2col_line: float
    """For one of under 128 bytes."""
    wgrad_im2col_share: float
    """The share of those that a line takes in backward weight."""
    wgrad_cycles_per_padding_line: float
    """For one that lies in the padding there, which TMA is slow to fill with zeros."""
    tma_issue_cycles_per_box: float
    cp_async_cycles_per_copy: float
    """For each of a warp's instructions."""
    load_latency: float
    """The stages in flight share it."""
    min_k_tile_cycles: float
    k_tile_overlap_norm: float
    multicast_a_k_tile_cycles: float
    multicast_b_k_tile_cycles: float
    """What a k-tile adds where its stage waits for the consumers of two blocks."""
    narrowing_penalty: float
    """The share that it adds in a tile of 256 filters that narrows, since those are loaded at any width."""

    # One tile's epilogue.
    epilogue_cycles: float
    direct_elements_per_cycle: float
    partial_elements_per_cycle: float
    """Split-K's partials also take the direct path."""
    staged_elements_per_cycle: float
    staged_cycles_per_box: float
    """It also serves the shuffled path."""
    shuffled_elements_per_cycle: float
    partial_sector_cycles: float
    """A TMA store that fills only a part of a 32-byte sector makes L2 read, merge and write it."""
    partial_sector_wait_cycles: float
    """For how long any such store holds up its consumer."""
    partial_sector_load_cycles: float
    """The same for its load of a residual there, unless TMA brings that."""
    strided_partial_sectors: float
    """How many such stores an element counts as, where the result has no contiguous axis."""

    # The launch.
    cluster_launch_cycles: float
    first_stage_bytes_per_cycle: float
    resident_bytes_per_cycle: float
    """The rates at which a block's first stage, and the rest of a resident operand, delay it."""
    phase_imbalance: float
    """A stride's phases differ in length, so one ping-pong consumer gets this much more than half of their MMAs."""
    throttling: float
    l2_throttling: float
    """The shares of the MMAs' time, padding included, and of the loads' time that the power limit adds."""
    dram_bytes_per_cycle: float
    """What one SM gets."""
    idle_sm_dram_penalty: float
    """It is multiplied by the share of SMs that have no block, and so no loads in flight."""
    residual_dram_passes: float
    stacked_dram_slowdown: float
    l2_interference: float
    long_sum_l2_interference: float
    """The share of the time of the loads from L2 by which they hold up DRAM. The second is for K > M."""
    split_result_penalty: float
    """The share of its bytes that the result adds if all of its lines span two cache lines."""
    hot_line_cycles: float
    """L2 serves any one line only this often, and every row of tiles loads the same lines of B."""
    l2_kept_bytes: float
    """How much of the result L2 can keep from DRAM while it evicts A first."""
    kept_bytes_per_saved_cycle: float
    drifting_dram_slowdown: float
    """Under a long split-K, clusters can drift apart, and then no longer share their loads in L2."""
    overlap_norm: float
    open_overlap_norm: float
    """It is lower, since the sizes of one class differ in what bounds them."""
    few_channels_slowdown: float
    """A stem takes up to twice as long as the other terms say."""

    # The kernels before and after it.
    reduction_launch_cycles: float
    reduction_dram_passes: float
    evicted_reduction_dram_passes: float
    """The further passes of the partials, where the operands are large enough to push them out of L2."""
    packing_launch_cycles: float
    packing_dram_passes: float


class TileCounts(NamedTuple):
    """How a configuration divides the GEMM."""

    tiles: float
    """Each split of K counts as a tile."""
    blocks: int
    tiles_per_block: float
    """The count on the busiest block."""
    k_tiles_per_tile: int
    useful_share: float
    """The share of the k-tiles that are not skipped as padding."""

    @property
    def k_tiles_per_block(self) -> float:
        """Those that the busiest block multiplies."""
        return self.tiles_per_block * self.k_tiles_per_tile * self.useful_share


_ROUGH_OVERLAP_NORM = 3
_L2_BYTES = 50_000_000
_MIN_DRIFTING_K_TILES = 100
_CLASS_SAMPLES = tuple(2 ** ((i + 0.5) / 6 - 1) for i in range(12))
"""Sizes that are spread evenly over a size class, as multiples of the class's own."""
_MAX_SPLIT_GROWTH = 2
"""A size class reaches down to half its own size, where twice the splits fill the same SMs."""


def width_times(config: Sm90Config, model: Sm90Coefficients) -> tuple[tuple[int, int], ...]:
    """Each of `launch_widths`, with a rough time for its tile in percent of the widest's."""
    if not config.narrows:
        return ((config.wgmma_n, 100),)

    def k_tile_cycles(width: int) -> float:
        filters = config.tile[1]
        loaded_rows = width / config.k_tiles_per_stage + (0 if config.resident_b else filters)
        mma = width * filters * config.tile_k_bytes / model.wgmma_flops_per_cycle
        loads = loaded_rows * config.tile_k_bytes / model.l2_bytes_per_cycle
        return overlapped(_ROUGH_OVERLAP_NORM, mma, loads, model.min_k_tile_cycles)

    widest = k_tile_cycles(config.wgmma_n)
    return tuple((width, round(100 * k_tile_cycles(width) / widest)) for width in config.launch_widths)


def _class_mean(time: Callable[[float], float]) -> float:
    """The time of a whole size class, scaled to its own size. Its large sizes count most, as they do in a step."""
    return sum(map(time, _CLASS_SAMPLES)) / sum(_CLASS_SAMPLES)


@lru_cache(maxsize=4096)
def expected_waves(waves: float, times: tuple[tuple[int, int], ...]) -> float:
    """For open sizes, the time of a launch in full tiles. The class's own size has `waves` of those for each block.

    A launch takes whole waves, at the best of `width_times`.
    """
    full_width = times[0][0]

    def time(scale: float) -> float:
        return min([math.ceil(scale * waves * full_width / width) * percent for width, percent in times]) / 100

    return _class_mean(time)


def launch_splits(tiles: int, class_tiles: float, class_splits: int, multiprocessors: int) -> int:
    """For open sizes, the splits of a launch that has so many `tiles` before the split.

    They fill the blocks that the class's own size fills with `class_tiles` after it: half the SMs, or whole waves.
    """
    half = multiprocessors // 2
    blocks = half if class_tiles <= half else math.ceil(class_tiles / multiprocessors) * multiprocessors
    return maximum(minimum(blocks // maximum(tiles, 1), class_splits * _MAX_SPLIT_GROWTH), 1)


@lru_cache(maxsize=4096)
def expected_split_waves(rows: float, tiles: float, splits: int, multiprocessors: int) -> float:
    """`expected_waves` under split-K, with `launch_splits`.

    The class's own size has so many `tiles` before the split, in so many `rows`, of which the last may be a fraction.
    """

    def time(scale: float) -> float:
        launched_tiles = round(tiles * math.ceil(scale * rows) / math.ceil(rows))
        launched_splits = launch_splits(launched_tiles, tiles * splits, splits, multiprocessors)
        return math.ceil(launched_tiles * launched_splits / multiprocessors) * splits / launched_splits

    return _class_mean(time)


class TmaTraffic(NamedTuple):
    """How a stage of A and one of B are loaded, and how the result is stored."""

    line_bytes: tuple[int, int]
    boxes: tuple[int, int]
    is_im2col: tuple[bool, bool] = False, False
    cp_async_bytes: tuple[int, int] = 0, 0
    """Those of one copy, for an operand that TMA does not load."""
    partial_sectors: float = 0
    """The stores that fill only a part of a sector, for each element of a result that has a contiguous axis."""
    is_result_strided: bool = False
    evicts_a_first: bool = False
    has_few_channels: bool = False
    """Whether they fill at most half of the shortest k-tile, as a stem's do."""
    padding_lines: float = 0
    """In backward weight, the im2col lines of one k-tile that lie in the padding, for the tap that has most."""

    @staticmethod
    def of(config: Sm90Config, is_mn_major: tuple[bool, bool]) -> "TmaTraffic":
        """For operands whose stages take one box for each line's width of their contiguous side."""
        line_bytes, boxes = [], []
        for tile_side, consumer_side, along_side in zip(config.tile, config.consumer_tile, is_mn_major, strict=True):
            width = swizzle_bytes((consumer_side if along_side else config.tile_k) * config.element_bytes)
            line_bytes.append(width)
            boxes.append((tile_side if along_side else config.tile_k) * config.element_bytes // width)
        if config.widens_a:
            line_bytes[config.swap_ab], boxes[config.swap_ab] = config.tile_k, 1
        return TmaTraffic((line_bytes[0], line_bytes[1]), (boxes[0], boxes[1]))


def _split_share(alignment: int) -> float:
    """The share of an array's 128-byte lines that span two cache lines, if its runs have this alignment."""
    return 1 - alignment / LINE_BYTES


def _mma_cycles(config: Sm90Config, model: Sm90Coefficients) -> float:
    m, n = config.tile
    return m * n * config.tile_k_bytes / model.wgmma_flops_per_cycle


def _launch_cycles(config: Sm90Config, model: Sm90Coefficients) -> float:
    return model.launch_cycles + (model.cluster_launch_cycles if config.multicast else 0)


def min_cycles(config: Sm90Config, counts: TileCounts, model: Sm90Coefficients) -> float:
    """A cheap lower bound on `Sm90Cost.gemm_cycles`, from the MMAs alone."""
    k_tile = max(_mma_cycles(config, model), model.min_k_tile_cycles)
    return _launch_cycles(config, model) + counts.k_tiles_per_block * k_tile


class Sm90Cost(NamedTuple):
    """All that the model needs to know about one candidate."""

    config: Sm90Config
    memory: SharedMemory
    counts: TileCounts
    traffic: TmaTraffic
    sizes: GemmSizes
    target: Target
    packing_launches: int
    packing_bytes: int

    @property
    def _idle_share(self) -> float:
        return 1 - self.counts.blocks / self.target.multiprocessors

    @property
    def _is_stacked(self) -> bool:
        return self.config.halo is not None and self.config.halo.form == "stack"

    @property
    def _stages_per_k_tile(self) -> tuple[float, float]:
        return 1 / self.config.k_tiles_per_stage, 0 if self.config.resident_b else 1

    def _l2_cycles(self, model: Sm90Coefficients) -> float:
        """For the loads of one k-tile. Under multicast the cluster's other block requests half of an operand."""
        l2_bytes = 0.0
        for i, operand in enumerate("ab"):
            share = (0.5 if self.config.multicast == operand else 1) * self._stages_per_k_tile[i]
            tiles, alignment = (self.sizes.m, self.sizes.n)[i] / self.config.tile[i], self.sizes.alignments[i]
            if operand == "b" or not (self.sizes.is_open or self.sizes.is_ragged):  # Otherwise M is only a guess.
                share *= 1 + model.zero_fill_penalty * (1 - tiles / math.ceil(tiles))
            penalty = model.split_line_penalty * _split_share(alignment)
            penalty += model.split_sector_penalty if alignment < SECTOR_BYTES else 0
            l2_bytes += self.memory.stage_bytes[i] * share * (1 + penalty)
        if self.config.resident_b:
            l2_bytes *= 1 + model.resident_column_penalty * math.log2(math.ceil(self.sizes.n / self.config.tile[1]))
        l2_bytes *= model.tf32_l2_slowdown if self.config.element_bytes == 4 else 1
        return l2_bytes / model.l2_bytes_per_cycle * (1 - self._idle_share * (1 - model.lone_sm_l2_share))

    def _k_tile_cycles(self, l2_cycles: float, model: Sm90Coefficients) -> float:
        """The tensor cores, shared memory, L2 and TMA work side by side, and the slowest sets the pace."""
        config, memory, counts, traffic = self.config, self.memory, self.counts, self.traffic
        m, n = config.tile

        loaded_bytes = lines = im2col = copies = boxes = latency = 0.0
        stages_per_k_tile = self._stages_per_k_tile
        for i, operand in enumerate("ab"):
            operand_bytes = memory.stage_bytes[i] * stages_per_k_tile[i]
            own_share = 0.5 if config.multicast == operand else 1
            loaded_bytes += operand_bytes
            if traffic.cp_async_bytes[i]:
                copies += operand_bytes / traffic.cp_async_bytes[i] / self.target.wave_size
            else:
                lines += operand_bytes / traffic.line_bytes[i]
                boxes += max(traffic.boxes[i] * own_share, 1) * stages_per_k_tile[i]
            if traffic.is_im2col[i]:
                is_short = traffic.line_bytes[i] < 128
                per_line = model.tma_cycles_per_short_im2col_line if is_short else model.tma_cycles_per_im2col_line
                per_line *= model.wgrad_im2col_share if config.wgrad_channels else 1
                im2col += operand_bytes * own_share / traffic.line_bytes[i] * per_line
            latency = max(latency, model.load_latency * stages_per_k_tile[i] / max(memory.stages[i] - 1, 1))
        if counts.k_tiles_per_block <= min(memory.stages):
            latency = 0  # All of the block's loads are in flight at once.

        # Each atom reads its own 64 rows of one operand and all its columns of the other.
        atoms = m * n / WGMMA_M / config.wgmma_n
        read_bytes = atoms * (WGMMA_M * model.shared_a_weight + config.wgmma_n) * config.tile_k_bytes

        mma, waiting_consumer = _mma_cycles(config, model), 0.0
        if config.promotes or config.a_in_registers:
            # Loading a fragment's register and rearranging it counts like adding two accumulators.
            registers = config.wgmma_n / 2 if config.promotes else 2 * config.fragment_registers / config.m_atoms
            per_atom = model.promotion_cycles_per_atom + registers * model.promotion_cycles_per_accumulator
            waiting_consumer = mma / config.consumers_m / config.consumers_n + config.m_atoms * per_atom
        cycles = overlapped(
            model.k_tile_overlap_norm,
            mma,
            waiting_consumer,
            (read_bytes + loaded_bytes) / model.shared_bytes_per_cycle,
            l2_cycles,
            lines * (model.tma_cycles_per_stacked_line if self._is_stacked else model.tma_cycles_per_line),
            boxes * model.tma_issue_cycles_per_box,
            im2col,
            traffic.padding_lines * model.wgrad_cycles_per_padding_line,
            copies * model.cp_async_cycles_per_copy,
            latency,
            model.min_k_tile_cycles,
        )
        cycles *= 1 + model.narrowing_penalty * config.narrows * n / MAX_WGMMA_N
        multicast_cycles = {"a": model.multicast_a_k_tile_cycles, "b": model.multicast_b_k_tile_cycles, None: 0}
        return cycles + multicast_cycles[config.multicast]

    def _partial_sectors(self, model: Sm90Coefficients) -> float:
        """The stores to parts of sectors in one tile of the result."""
        per_element = model.strided_partial_sectors if self.traffic.is_result_strided else self.traffic.partial_sectors
        return 0 if self.config.stores_partials else math.prod(self.config.tile) * per_element

    def _epilogue_cycles(self, partial_sectors: float, model: Sm90Coefficients) -> float:
        config, elements = self.config, math.prod(self.config.tile)
        cycles = model.epilogue_cycles + partial_sectors * model.partial_sector_wait_cycles
        if self.sizes.residual_bytes and not config.stages_residual:
            cycles += partial_sectors * model.partial_sector_load_cycles
        if not self.memory.epilogue_buffers:
            rate = model.partial_elements_per_cycle if config.stores_partials else model.direct_elements_per_cycle
            return cycles + elements / rate
        rate = model.shuffled_elements_per_cycle if config.shuffle_epilogue else model.staged_elements_per_cycle
        return cycles + elements / rate + config.epilogue_boxes * model.staged_cycles_per_box

    def _dram_cycles(self, l2_cycles: float, model: Sm90Coefficients) -> float:
        sizes, counts, multiprocessors = self.sizes, self.counts, self.target.multiprocessors
        result_bytes = STAGED_ELEMENT_BYTES * sizes.m * sizes.n
        split_bytes = 0 if self.config.stores_partials else result_bytes * _split_share(self.sizes.alignments[2])
        dram_bytes = sizes.least_bytes + model.split_result_penalty * split_bytes * sizes.batches
        dram_bytes += model.residual_dram_passes * sizes.all_residual_bytes
        cycles = dram_bytes / multiprocessors / model.dram_bytes_per_cycle
        cycles *= 1 + model.idle_sm_dram_penalty * self._idle_share
        if self._is_stacked:
            cycles *= model.stacked_dram_slowdown
        if self.config.multicast and self.config.splits > 1 and counts.k_tiles_per_tile >= _MIN_DRIFTING_K_TILES:
            cycles *= model.drifting_dram_slowdown
        interference = model.l2_interference if sizes.k <= sizes.m else model.long_sum_l2_interference
        cycles += interference * counts.k_tiles_per_block * l2_cycles
        if self.traffic.evicts_a_first:
            kept_bytes = min(result_bytes, model.l2_kept_bytes)
            cycles -= kept_bytes / multiprocessors / model.kept_bytes_per_saved_cycle
        return max(cycles, 0)

    def gemm_cycles(self, model: Sm90Coefficients) -> float:
        """The GEMM with its split-K reduction. It is bound by its blocks, by DRAM, or by L2."""
        config, counts = self.config, self.counts
        l2_cycles, partial_sectors = self._l2_cycles(model), self._partial_sectors(model)
        k_tiles = counts.k_tiles_per_tile * counts.useful_share
        main_loop = k_tiles * self._k_tile_cycles(l2_cycles, model)
        epilogue = self._epilogue_cycles(partial_sectors, model)
        tile = main_loop + epilogue * config.stride_phases
        last_epilogue = epilogue * min(counts.tiles_per_block, 1)  # A narrowed tile counts as less than one.

        # Nothing hides the last epilogue, so it is counted apart. In ping-pong two tiles are under way at a time.
        if config.pingpong:
            imbalance = model.phase_imbalance * main_loop if config.stride_phases > 1 else 0
            block = counts.tiles_per_block * max(main_loop, (tile + imbalance) / 2)
        else:
            block = counts.tiles_per_block * tile - last_epilogue
        if config.resident_b:
            block += counts.k_tiles_per_tile * self.memory.stage_bytes[1] / model.resident_bytes_per_cycle

        reduction = 0.0
        if config.stores_partials:
            partials = math.prod(config.tile) * config.stride_phases * counts.tiles
            evicted_share = min(self.sizes.least_bytes / _L2_BYTES, 1)
            passes = model.reduction_dram_passes + model.evicted_reduction_dram_passes * evicted_share
            reduction = reduction_cycles(
                Element.FP32.bytes * partials, self.target, model.reduction_launch_cycles, passes
            )

        hot_line = 0 if config.resident_b else self.sizes.m / config.cluster_tile[0] * model.hot_line_cycles
        merges = 0.0
        if self.memory.epilogue_buffers and not config.shuffle_epilogue:
            merges = counts.tiles_per_block * config.stride_phases * partial_sectors
        in_l2 = max(hot_line, merges * model.partial_sector_cycles)
        norm = model.open_overlap_norm if self.sizes.is_open and not self.sizes.is_ragged else model.overlap_norm
        busy = overlapped(norm, block, self._dram_cycles(l2_cycles, model), in_l2)
        throttled = model.throttling * _mma_cycles(config, model) + model.l2_throttling * l2_cycles
        busy += throttled * counts.tiles * k_tiles / self.target.multiprocessors
        busy *= model.few_channels_slowdown if self.traffic.has_few_channels else 1
        first_stage = sum(self.memory.stage_bytes) / model.first_stage_bytes_per_cycle
        return _launch_cycles(config, model) + first_stage + busy + last_epilogue + reduction

    def microseconds(self, model: Sm90Coefficients) -> float:
        """The whole call, with the copies before and after the GEMM."""
        dram_bytes_per_cycle = self.target.dram_bytes_per_cycle * self.target.multiprocessors
        packing = self.packing_launches * model.packing_launch_cycles
        packing += model.packing_dram_passes * self.packing_bytes / dram_bytes_per_cycle
        return (packing + self.gemm_cycles(model)) / model.cycles_per_microsecond
