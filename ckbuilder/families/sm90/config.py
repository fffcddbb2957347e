"""One configuration of `kernel_src/sm90/gemm.hpp`: its tile, and how shared memory is spent."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ckbuilder.families.sm90.maps import LARGEST_BOX
from ckbuilder.families.sm90.schemes import Halo
from ckbuilder.index.values import ceil_div, round_up
from ckbuilder.targets import Target

SIGNAL_BYTES = 1024
MAX_SLOTS = 24
STAGED_BYTES = 2
"""Results of this size pass through shared memory."""
MAX_SUMS = {1: 128, 2: 192, 3: 96}
"""For each thread, by the number of consumers."""
# Each consumer's blocks of 64 rows, the consumers that share a tile, and whether two take tiles in turn.
_CREWS = (
    (1, 1, False), (1, 2, False), (2, 2, False), (4, 2, False), (1, 3, False),
    (1, 1, True), (2, 1, True), (4, 1, True),
)  # fmt: skip


def line_bytes(run_bytes: int) -> int:
    """The widest swizzle that divides a run."""
    return math.gcd(run_bytes, 128)


def patch_boxes(halo: Halo, pixels: int) -> tuple[int, int]:
    """How many boxes load a patch, and the lines of each."""
    lines = math.prod(halo.box(pixels))
    count = ceil_div(lines, LARGEST_BOX) if halo.form == "line" else 1
    return count, lines if count == 1 else ceil_div(lines, 8 * count) * 8


def padded(size: int) -> int:
    """The swizzle repeats every 1024 bytes, and each box starts with it."""
    return round_up(size, 1024)


class Memory(NamedTuple):
    """In the problem's own order: its A, then its B."""

    slot_bytes: tuple[int, int]
    slots: tuple[int, int]
    staged_boxes: int
    total: int


class Config(NamedTuple):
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
    shuffles: bool = False
    """Whether the sums pass through shared memory before the formula, rather than its results after it."""
    stages_input: bool = False
    """Whether TMA brings the formula's large array to where the results are staged."""
    phases: int = 1
    """In backward data, the phases of the stride that a block takes one after another."""
    slices: int = 1
    two_stage: bool = False
    """Whether the sums go to the workspace, for a second kernel to add and store."""
    size: int = 2
    """Bytes of an operand's element."""
    promotes: bool = False
    """Whether each step is summed apart and then added in fp32, as fp8's wgmma keeps too few bits for long sums."""

    @property
    def depth_bytes(self) -> int:
        return self.tile_k * self.size

    @property
    def sums(self) -> int:
        """The registers that they take in each thread."""
        return (self.blocks_m + self.promotes) * self.part_cols // 2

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
    def parts(self) -> tuple[int, int]:
        """One consumer's share of it."""
        return (self.part_cols, 64 * self.blocks_m) if self.swapped else (64 * self.blocks_m, self.part_cols)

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
        return math.gcd(self.part_cols, 32 if self.shuffles else 64)

    def slot_bytes(self) -> tuple[int, int]:
        (m, n), depth = self.tile, self.depth_bytes
        if self.halo is None:
            return padded(m * depth), padded(n * depth)
        if self.block:
            return padded(m * depth), padded(math.prod(patch_boxes(self.halo, self.tile_k)) * self.block * self.size)
        width = line_bytes(depth)
        return padded(math.prod(patch_boxes(self.halo, m)) * width) * (depth // width), padded(n * depth)

    def memory(self, steps: int, all_steps: int, is_staged: bool, target: Target) -> Memory | None:
        """None if the rings would be too short. A block with little to do takes little, so that the next kernel's
        blocks can start beside it."""
        (a, b), period = self.slot_bytes(), self.period
        box = 64 * self.box_cols * (4 if self.shuffles else STAGED_BYTES) * self.consumers
        all_boxes = self.blocks_m * self.part_cols // self.box_cols
        boxes = all_boxes if self.stages_input else 2 * is_staged
        room = target.shared_bytes - SIGNAL_BYTES - boxes * box
        most_slots = max(min(all_steps, MAX_SLOTS), 2)
        if self.resident:
            slots = min((room - steps * b) // a, 3 if period > 1 else most_slots, 8), steps
            is_short = slots[0] < (2 if period > 1 else 3) or steps > 2 * MAX_SLOTS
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
        if is_staged and not self.shuffles and not self.stages_input:
            boxes = max(min(boxes + room // box, all_boxes + 1), 2)
        return Memory((a, b), slots, boxes, slots[0] * a + slots[1] * b + boxes * box + SIGNAL_BYTES)


class Option(NamedTuple):
    """A configuration, and the product's padded sizes under it."""

    config: Config
    tiles: float
    """Of clusters, before the reduction is split."""
    steps: int
    share: float = 1
    """Of the steps, those that a tile takes on average."""


def tile_shapes(m: int, n: int, base: Config, m_step: int = 16, n_step: int = 16) -> Iterator[Config]:
    """`base` with tiles in both orientations whose sides are multiples of the steps. Of the widths that need the same
    number of tiles, only the narrowest is worth weighing."""
    for swapped, rows, cols, step in ((True, n, m, m_step), (False, m, n, n_step)):
        widths = {ceil_div(cols, width): width for width in range(256 // step * step, 0, -step)}.values()
        for blocks, parts, in_turn in _CREWS:
            if 64 * blocks * parts < max(2 * rows, 65) and (blocks * parts <= 4 or rows > 4096):
                most_cols = 2 * MAX_SUMS[2 if in_turn else parts] // (blocks + base.promotes)
                for width in widths:
                    if width <= most_cols and (width >= min(cols, 96) or rows * cols < 2**21):
                        yield base._replace(
                            blocks_m=blocks, part_cols=width, parts_m=parts, in_turn=in_turn, swapped=swapped
                        )
