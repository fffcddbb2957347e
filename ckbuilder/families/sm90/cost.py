"""How long a configuration of Hopper's kernel takes, in cycles."""

from dataclasses import dataclass
from typing import NamedTuple

from ckbuilder.families.common.cost import GemmSizes, overlapped
from ckbuilder.families.sm90.config import Config, Memory, line_bytes
from ckbuilder.targets import Target


class Load(NamedTuple):
    """What a configuration has to get through."""

    tiles: float
    """Of single blocks, slices included."""
    steps: int
    """Of one tile."""
    blocks: int
    rounds: float
    share: float
    """Of the steps, those that are not skipped."""


class Traffic(NamedTuple):
    """How a slot of the problem's A, and one of its B, is filled; and how the result is written."""

    line_bytes: tuple[int, int]
    boxes: tuple[int, int]
    is_im2col: tuple[bool, bool] = False, False
    partial_sectors: float = 0
    """Stores to a part of a sector, for each element of the result. L2 has to read, merge and write."""
    is_read_once: bool = False
    """Whether L2 drops A first, and so keeps more of the result."""
    lockstep: float = 1
    """How much longer it takes because two blocks wait for one another."""

    @staticmethod
    def of(config: Config, transposed: tuple[bool, bool]) -> "Traffic":
        """An operand's lines run along the tile's side if wgmma has to transpose it, and else along k."""
        runs = [config.parts[i] if transposed[i] else config.tile_k for i in (0, 1)]
        a, b = (line_bytes(run * config.size) for run in runs)
        a_bytes, b_bytes = (config.tile[i] * config.size if transposed[i] else config.depth_bytes for i in (0, 1))
        return Traffic((a, b), (a_bytes // a, b_bytes // b))


@dataclass(frozen=True)
class Rates:
    """Cycles for one of each thing, on an H100: a least-squares fit of the model below to timed configurations."""

    launch: float = 2450
    flop: float = 1 / 4180
    """With 16-bit operands."""
    shared_byte: float = 1 / 146
    l2_byte: float = 1 / 49
    """With every SM loading."""
    line: float = 1.26
    stacked_line: float = 2.5
    stacked_byte: float = 1.1
    """A stack's lines do not follow one another in memory, which slows TMA and, by this factor, memory."""
    box: float = 115
    im2col_line: float = 4.23
    step: float = 193
    lone_step: float = 40
    """Added where no second consumer fills the gaps."""
    promotion: float = 120
    promoted_sum: float = 2
    """A consumer issues no products while it waits for a block's and adds them up."""
    latency: float = 1600
    """Of a load; a ring's slots share it."""
    tile: float = 31.7
    staged_element: float = 1 / 21.1
    direct_element: float = 1 / 56.4
    staged_box: float = 119
    partial_sector: float = 10
    kept_byte: float = 1 / 35.3
    resident_byte: float = 1 / 932
    cluster: float = 1830
    memory_byte: float = 1 / 12.3
    second_stage: float = 2290
    partial_byte: float = 1 / 9.32
    """Of fp32 slices, written and read again."""


RATES = Rates()
_L2_KEEPS = 16 << 20


def _multiplying(config: Config) -> float:
    m, n = config.tile
    return m * n * config.depth_bytes * RATES.flop


def least_cycles(config: Config, load: Load) -> float:
    step = max(_multiplying(config), RATES.step)
    return RATES.launch + RATES.cluster * bool(config.multicast) + load.rounds * load.steps * load.share * step


def cycles(config: Config, load: Load, traffic: Traffic, memory: Memory, sizes: GemmSizes, target: Target) -> float:
    rates, (m, n), steps = RATES, config.tile, load.steps * load.share
    arriving = fetched = lines = issuing = walking = waiting = 0.0
    for i, slots_a_step in enumerate((1 / config.period, 0 if config.resident else 1)):
        size, own = memory.slot_bytes[i] * slots_a_step, 0.5 if config.multicast == "ab"[i] else 1
        arriving, fetched, lines = arriving + size, fetched + size * own, lines + size / traffic.line_bytes[i]
        issuing += max(traffic.boxes[i] * own, 1) * rates.box * slots_a_step
        walking += traffic.is_im2col[i] * size * own / traffic.line_bytes[i] * rates.im2col_line
        waiting = max(waiting, rates.latency * slots_a_step / max(memory.slots[i] - 1, 1))
    read = m * n / 64 / config.part_cols * (64 + config.part_cols) * config.depth_bytes
    is_stacked = config.halo is not None and config.halo.form == "stack"
    promoting = config.blocks_m * (rates.promotion + config.part_cols / 2 * rates.promoted_sum)
    step = overlapped(
        6,
        _multiplying(config) + rates.lone_step * (config.consumers == 1),
        (_multiplying(config) / config.parts_m / config.parts_n + promoting) * config.promotes,
        (read + arriving) * rates.shared_byte,
        fetched * rates.l2_byte * load.blocks / target.multiprocessors,
        lines * (rates.stacked_line if is_stacked else rates.line),
        issuing,
        walking,
        waiting * (steps * load.rounds > min(memory.slots)),
        rates.step,
    )
    storing = rates.tile + m * n * (rates.staged_element if memory.staged_boxes else rates.direct_element)
    storing += bool(memory.staged_boxes) * config.blocks_m * config.part_cols / config.box_cols * rates.staged_box
    merging = 0 if config.two_stage else m * n * config.phases * traffic.partial_sectors * rates.partial_sector
    if config.in_turn:
        computing = load.rounds * max(steps * step, (steps * step + storing * config.phases) / 2)
    else:
        computing = load.rounds * (steps * step + storing * config.phases) - storing
    computing += config.resident * load.steps * memory.slot_bytes[1] * rates.resident_byte
    moving = sizes.least_bytes / target.multiprocessors * rates.memory_byte * (rates.stacked_byte if is_stacked else 1)
    moving -= traffic.is_read_once * min(2 * sizes.m * sizes.n, _L2_KEEPS) / target.multiprocessors * rates.kept_byte
    summing = rates.second_stage + 4 * m * n * load.tiles * config.phases / target.multiprocessors * rates.partial_byte
    # Nothing hides the last tile's epilogue.
    alone = rates.launch + rates.cluster * bool(config.multicast) + storing + summing * config.two_stage
    return alone + overlapped(5, computing, moving, merging * load.rounds) * traffic.lockstep
