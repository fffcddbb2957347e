"""One configuration of `kernel_src/hopper_gemm.hpp`: its tile, how shared memory is spent, and its cost."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckbuilder.families.hopper.maps import LARGEST_BOX
from ckbuilder.families.hopper.schemes import Halo
from ckbuilder.families.parts.estimates import Sizes
from ckbuilder.index.values import ceil_div
from ckbuilder.targets import Target

SIGNAL_BYTES = 1024
MOST_SLOTS = 24
ELEMENT_BYTES = 2


def line_bytes(elements: int) -> int:
    """The widest swizzle that divides a run of elements."""
    return math.gcd(elements * ELEMENT_BYTES, 128)


def patch_boxes(halo: Halo, pixels: int) -> tuple[int, int]:
    """How many boxes load a patch, and the lines of each."""
    lines = halo.lines(pixels)
    count = ceil_div(lines, LARGEST_BOX) if halo.is_line else 1
    return count, lines if count == 1 else ceil_div(lines, 8 * count) * 8


def padded(size: int) -> int:
    """The swizzle repeats every 1024 bytes, and each box starts with it."""
    return ceil_div(size, 1024) * 1024


class Memory(NamedTuple):
    """In the problem's own order: its A, then its B."""

    slot_bytes: tuple[int, int]
    slots: tuple[int, int]
    staged_boxes: int
    total: int


@dataclass(frozen=True, slots=True)
class Config:
    blocks_m: int
    """wgmma's blocks of 64 rows that each consumer has."""
    part_cols: int
    tile_k: int
    parts_m: int = 1
    parts_n: int = 1
    """The consumers that share a tile."""
    in_turn: bool = False
    """Whether two consumers take whole tiles in turn."""
    swapped: bool = False
    """Whether the problem's N is on wgmma's rows."""
    halo: Halo | None = None
    """Set if the sliding operand comes as patches. In backward weight it has one tile's taps."""
    block: int = 0
    """In backward weight, the channels of a tap that one box holds."""
    resident: bool = False
    """Whether the problem's B is loaded once, and serves all of a block's tiles."""
    multicast: Literal["a", "b"] | None = None
    """The problem's operand that two blocks load together."""
    slices: int = 1

    @property
    def consumers(self) -> int:
        return 2 if self.in_turn else self.parts_m * self.parts_n

    @property
    def threads(self) -> int:
        return 128 * (1 + self.consumers)

    @property
    def tile(self) -> tuple[int, int]:
        """In the problem's own orientation."""
        rows, cols = 64 * self.blocks_m * self.parts_m, self.part_cols * self.parts_n
        return (cols, rows) if self.swapped else (rows, cols)

    @property
    def cluster_tile(self) -> tuple[int, int]:
        m, n = self.tile
        return m * (2 if self.multicast == "b" else 1), n * (2 if self.multicast == "a" else 1)

    @property
    def period(self) -> int:
        """Steps that a slot of the problem's A serves."""
        return self.halo.across * self.halo.down if self.halo and not self.block else 1

    @property
    def box_cols(self) -> int:
        return math.gcd(self.part_cols, 64)

    def slot_bytes(self) -> tuple[int, int]:
        (m, n), depth = self.tile, self.tile_k * ELEMENT_BYTES
        if self.halo is None:
            return padded(m * depth), padded(n * depth)
        if self.block:
            return padded(m * depth), padded(
                math.prod(patch_boxes(self.halo, self.tile_k)) * self.block * ELEMENT_BYTES
            )
        width = line_bytes(self.tile_k)
        return padded(math.prod(patch_boxes(self.halo, m)) * width) * (depth // width), padded(n * depth)

    def memory(self, steps: int, rounds: int, is_staged: bool, target: Target) -> Memory | None:
        """None if the rings would be too short. A block with little to do takes little, so that the next kernel's
        blocks can start beside it."""
        (a, b), period = self.slot_bytes(), self.period
        box = 64 * self.box_cols * ELEMENT_BYTES * self.consumers
        boxes = 2 * is_staged
        room = target.shared_bytes - SIGNAL_BYTES - boxes * box
        most_slots = max(min(steps * rounds, MOST_SLOTS), 2)
        if self.resident:
            slots = min((room - steps * b) // a, 3 if period > 1 else most_slots, 8), steps
            is_short = slots[0] < (2 if period > 1 else 3) or steps > 2 * MOST_SLOTS
        elif period > 1:
            patches = 3 if room >= 3 * a + 6 * b and period < 9 else 2
            slots = patches, min((room - patches * a) // b, most_slots, 12)
            is_short = slots[1] < min(3, most_slots)
        else:
            slots = (min(room // (a + b), most_slots, 12),) * 2
            is_short = slots[0] < min(3, most_slots)
        if is_short:
            return None
        room -= slots[0] * a + slots[1] * b
        if is_staged:
            boxes = max(min(boxes + room // box, self.blocks_m * self.part_cols // self.box_cols + 1), 2)
        return Memory((a, b), slots, boxes, slots[0] * a + slots[1] * b + boxes * box + SIGNAL_BYTES)


class Load(NamedTuple):
    """What a configuration has to get through."""

    tiles: float
    """Of single blocks, slices included."""
    steps: int
    """Of one tile."""
    blocks: int
    rounds: int


def clocks(config: Config, load: Load, memory: Memory, sizes: Sizes, target: Target) -> float:
    (m, n), (a, b) = config.tile, memory.slot_bytes
    arriving = a / config.period + (0 if config.resident else b)
    fetched = arriving - (a / 2 if config.multicast == "a" else b / 2 if config.multicast == "b" else 0)
    arithmetic = 2 * m * n * config.tile_k / 3800
    reading = (m * n / 64 / config.part_cols * (64 + config.part_cols) * config.tile_k * ELEMENT_BYTES + arriving) / 128
    fetching = fetched / min(40 * target.units / load.blocks, 64)
    step = (arithmetic**6 + reading**6 + fetching**6 + 200**6) ** (1 / 6)
    storing = 400 + m * n * (0.04 if memory.staged_boxes else 0.12)
    multiplying = load.steps * step
    tile = max(multiplying, (multiplying + storing) / 2) if config.in_turn else multiplying + storing
    computing = load.rounds * tile + storing * config.in_turn + config.resident * load.steps * b / 80
    moving = (sizes.least_bytes + 4 * (config.slices > 1) * m * n * load.tiles) / target.units / target.memory_bytes
    return float(4000 + (computing**4 + moving**4) ** (1 / 4) + sizes.summing_clocks(config.slices, target))
