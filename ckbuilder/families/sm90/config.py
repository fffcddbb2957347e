"""One configuration of Hopper's kernel: its tile, the schedule of its consumers, and its shared memory."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ckbuilder.families.common.tma import MAX_BOX_EXTENT
from ckbuilder.index.values import ceil_div, round_up
from ckbuilder.targets import Target

WGMMA_M = 64
MAX_WGMMA_N = 256
MAX_ACCUMULATORS = {1: 128, 2: 192, 3: 96}
"""The registers that a thread can spare for accumulators, by the number of consumers."""
PATCH_WIDTH = 8
STAGED_ELEMENT_BYTES = 2
"""Results of this size take the epilogue's staged path, since stmatrix moves 16-bit elements."""
MBARRIER_BYTES = 1024
"""The end of shared memory, which holds all mbarriers."""

_L1_BYTES_PER_CP_ASYNC_OPERAND = 32 << 10
"""A cp.async of under 16 bytes holds a line of L1 while it is in flight, and L1 has what shared memory leaves."""
_MAX_STAGES = 12
_MAX_STAGES_BESIDE_RESIDENT = 8
_MAX_RESIDENT_STAGES = 48
_MAX_LAUNCH_WIDTHS = 5
"""Each width has its own copy of the main loop, which has to be compiled."""


class Schedule(NamedTuple):
    """How consumer warpgroups cover the M of wgmma."""

    m_atoms: int
    """The 64-row wgmma atoms that each consumer has."""
    consumers: int
    pingpong: bool
    """Whether the consumers take alternate tiles. Otherwise they cooperate, and split each tile along M."""


_SCHEDULES = (
    Schedule(m_atoms=1, consumers=1, pingpong=False),
    Schedule(m_atoms=1, consumers=2, pingpong=False),
    Schedule(m_atoms=2, consumers=2, pingpong=False),
    Schedule(m_atoms=4, consumers=2, pingpong=False),
    Schedule(m_atoms=1, consumers=3, pingpong=False),
    Schedule(m_atoms=1, consumers=2, pingpong=True),
    Schedule(m_atoms=2, consumers=2, pingpong=True),
    Schedule(m_atoms=4, consumers=2, pingpong=True),
)


def swizzle_bytes(run_bytes: int) -> int:
    """The widest swizzle that divides a contiguous run. It is also the width of a line in shared memory."""
    return math.gcd(run_bytes, 128)


def swizzle_aligned(size: int) -> int:
    """The swizzle's pattern repeats every 1024 bytes, and each box starts where the pattern does."""
    return round_up(size, 1024)


class Halo(NamedTuple):
    """A tile of pixels that is loaded once with its border, so that each tap of the filter reads it in place.

    Im2col would load every pixel once for each tap. In shared memory a pixel is one line, and a wgmma descriptor takes
    lines in evenly spaced sets of 8. That leaves these forms for the tile:

    line   A run of pixels in one row.
    patch  Several rows of 8 pixels, each of which is one set.
    rows   Several rows of 64 pixels, each of which is one atom. A channels-first result then has runs of 128 bytes.
    stack  A short run of pixels in one row of 8 or 16 images, with the image as the fastest axis. A set is then one
           pixel of 8 images, so this form fits any width and stride.
    """

    form: Literal["line", "patch", "rows", "stack"]
    taps_x: int
    taps_y: int
    dilation_x: int
    dilation_y: int
    images: int = 1
    stride_x: int = 1

    @property
    def taps(self) -> int:
        return self.taps_x * self.taps_y

    def tile_extents(self, pixels: int) -> tuple[int, ...]:
        """The extents of a tile of so many pixels: (width), (height, width) or (height, width, images)."""
        if self.form == "line":
            return (pixels,)
        if self.form == "stack":
            return 1, pixels // self.images, self.images
        width = PATCH_WIDTH if self.form == "patch" else WGMMA_M
        return pixels // width, width

    def box_extents(self, pixels: int) -> tuple[int, ...]:
        """The same with the border."""
        border_x, border_y = (self.taps_x - 1) * self.dilation_x, (self.taps_y - 1) * self.dilation_y
        if self.form == "line":
            return (pixels + border_x,)
        height, width, *images = self.tile_extents(pixels)
        return height + border_y, (width - 1) * self.stride_x + 1 + border_x, *images

    def boxes(self, pixels: int) -> tuple[int, int]:
        """How many TMA boxes load it, and the lines in each. Only a line can be too long for one box."""
        lines = math.prod(self.box_extents(pixels))
        if self.form != "line" or lines <= MAX_BOX_EXTENT:
            return 1, lines
        count = ceil_div(lines, MAX_BOX_EXTENT)
        return count, ceil_div(lines, 8 * count) * 8

    def line_distances(self, pixels: int) -> tuple[int, int, int, int]:
        """The lines from a tile's first pixel to its 9th, to its 17th, to the next tap along x, and along y."""
        row = math.prod(self.box_extents(pixels)[1:])
        if self.form in ("line", "rows"):
            next_8, next_16 = 8, 16
        elif self.form == "patch":
            next_8, next_16 = row, 2 * row
        else:
            next_8, next_16 = 8 * (self.stride_x if self.images == 8 else 1), 16 * self.stride_x
        return next_8, next_16, self.dilation_x * self.images, self.dilation_y * row


class SharedMemory(NamedTuple):
    """A block's shared memory holds both pipelines, the epilogue's buffers and the mbarriers. Pairs are (A, B)."""

    stage_bytes: tuple[int, int]
    stages: tuple[int, int]
    epilogue_buffers: int
    """How many each consumer has."""
    total_bytes: int


class Sm90Config(NamedTuple):
    """A, B and every pair here are in the problem's own order. Only the fields named `_m` and `_n` are wgmma's."""

    element_bytes: int
    tile_k: int
    promotes: bool = False
    """Whether each k-tile is accumulated apart and then added in fp32, since fp8's wgmma keeps too few bits."""
    a_in_registers: bool = False
    """Whether consumers load wgmma's A as fragments, which transposes it in TF32, and in fp16 widens it from fp8."""
    cp_async_operands: int = 0
    """The channels-first activations that cp.async loads, where TMA could load only their copies."""

    m_atoms: int = 1
    wgmma_n: int = 0
    consumers_m: int = 1
    consumers_n: int = 1
    """The consumers that cooperate on one tile form a grid of `consumers_m` by `consumers_n`."""
    pingpong: bool = False
    swap_ab: bool = False
    """Whether wgmma's M is the problem's N. wgmma's M is always 64, and its N any multiple of 8."""

    halo: Halo | None = None
    """Set if the image comes as halo patches. In backward weight it has only the taps of one tile."""
    wgrad_channels: int = 0
    """In backward weight, the image's channels in one line. It is 0 in all other problems."""
    resident_b: bool = False
    """Whether B is loaded once, and serves all of a block's tiles."""
    multicast: Literal["a", "b"] | None = None
    """The operand that the two blocks of a cluster share. Each loads half of it for both."""
    stride_phases: int = 1
    """In backward data, the phases of the stride that a block takes one after another."""

    narrows: bool = False
    """Whether a launch may narrow its tiles along wgmma's N, which then counts pixels, so as to fill its last wave."""

    splits: int = 1
    stores_partials: bool = False
    """Whether accumulators go to the workspace, for split-K's reduction to add and store."""
    shuffle_epilogue: bool = False
    stages_residual: bool = False
    """These two select among the paths that `kernel_src/sm90/epilogue.hpp` describes."""

    @property
    def tile_k_bytes(self) -> int:
        return self.tile_k * self.element_bytes

    @property
    def widens_a(self) -> bool:
        """Whether wgmma's A is fp8 in memory, though wgmma multiplies fp16."""
        return self.a_in_registers and self.element_bytes == 2

    @property
    def accumulators(self) -> int:
        """The registers that accumulators take in each thread. Promotion needs one more atom."""
        return (self.m_atoms + self.promotes) * self.wgmma_n // 2

    @property
    def fragment_registers(self) -> int:
        """The registers that hold a k-tile of A in each thread."""
        return self.m_atoms * self.tile_k_bytes // 8 if self.a_in_registers else 0

    @property
    def consumers(self) -> int:
        return 2 if self.pingpong else self.consumers_m * self.consumers_n

    @property
    def threads(self) -> int:
        """The producers' warpgroup and the consumers."""
        return 128 * (1 + self.consumers)

    @property
    def tile(self) -> tuple[int, int]:
        m, n = WGMMA_M * self.m_atoms * self.consumers_m, self.wgmma_n * self.consumers_n
        return (n, m) if self.swap_ab else (m, n)

    @property
    def consumer_tile(self) -> tuple[int, int]:
        m, n = WGMMA_M * self.m_atoms, self.wgmma_n
        return (n, m) if self.swap_ab else (m, n)

    @property
    def cluster_size(self) -> int:
        return 2 if self.multicast else 1

    @property
    def cluster_tile(self) -> tuple[int, int]:
        m, n = self.tile
        return m * (2 if self.multicast == "b" else 1), n * (2 if self.multicast == "a" else 1)

    @property
    def k_tiles_per_stage(self) -> int:
        """How many k-tiles a stage of A serves. In backward weight the taps lie along N instead of K."""
        return self.halo.taps if self.halo and not self.wgrad_channels else 1

    @property
    def box_n(self) -> int:
        """The columns in one of the epilogue's boxes, which span up to 128 bytes."""
        return math.gcd(self.wgmma_n, 32 if self.shuffle_epilogue else 64)

    @property
    def epilogue_boxes(self) -> int:
        """The boxes in a consumer's part of a tile."""
        return self.m_atoms * self.wgmma_n // self.box_n

    @property
    def launch_widths(self) -> range:
        """The values of wgmma's N that a launch can choose from, the widest first. They are whole epilogue boxes."""
        return range(self.wgmma_n, 0, -self.box_n)[: _MAX_LAUNCH_WIDTHS if self.narrows else 1]

    def stage_bytes(self) -> tuple[int, int]:
        m, n = self.tile
        a_bytes, b_bytes = swizzle_aligned(m * self.tile_k_bytes), swizzle_aligned(n * self.tile_k_bytes)
        if self.widens_a:
            a_bytes, b_bytes = (a_bytes, b_bytes // 2) if self.swap_ab else (a_bytes // 2, b_bytes)
        elif self.halo and self.wgrad_channels:  # The patch is B, and its pixels are K.
            lines = math.prod(self.halo.boxes(self.tile_k))
            b_bytes = swizzle_aligned(lines * self.wgrad_channels * self.element_bytes)
        elif self.halo:  # The patch is A, and comes once for each line's worth of channels.
            lines, line_bytes = math.prod(self.halo.boxes(m)), swizzle_bytes(self.tile_k_bytes)
            a_bytes = swizzle_aligned(lines * line_bytes) * (self.tile_k_bytes // line_bytes)
        return a_bytes, b_bytes

    def shared_memory(self, k_tiles: int, block_k_tiles: int, has_buffers: bool, target: Target) -> SharedMemory | None:
        """As many stages as fit, or None if too few do. A tile has `k_tiles`, and all of a block's `block_k_tiles`.

        A block takes no more stages than it can fill, so that the next kernel's blocks can start beside a short one.
        """
        a_bytes, b_bytes = self.stage_bytes()
        buffer_bytes = WGMMA_M * self.box_n * (4 if self.shuffle_epilogue else STAGED_ELEMENT_BYTES) * self.consumers
        buffers = self.epilogue_boxes if self.stages_residual else 2 if has_buffers else 0
        max_bytes = target.shared_bytes - self.cp_async_operands * _L1_BYTES_PER_CP_ASYNC_OPERAND
        free_bytes = max_bytes - MBARRIER_BYTES - buffers * buffer_bytes
        max_stages = max(min(block_k_tiles, _MAX_STAGES), 2)
        min_stages, is_halo = min(3, max_stages), self.k_tiles_per_stage > 1

        if self.resident_b:
            b_stages, max_a_stages = k_tiles, 3 if is_halo else min(max_stages, _MAX_STAGES_BESIDE_RESIDENT)
            a_stages = min((free_bytes - b_stages * b_bytes) // a_bytes, max_a_stages)
            fits = a_stages >= (2 if is_halo else 3) and b_stages <= _MAX_RESIDENT_STAGES
        elif is_halo:  # A patch of 9 taps or more lasts so long that two hide the load.
            has_room_for_three = free_bytes >= 3 * a_bytes + 6 * b_bytes
            a_stages = 3 if has_room_for_three and self.k_tiles_per_stage < 9 else 2
            b_stages = min((free_bytes - a_stages * a_bytes) // b_bytes, max_stages)
            fits = b_stages >= min_stages
        else:
            a_stages = b_stages = min(free_bytes // (a_bytes + b_bytes), max_stages)
            fits = a_stages >= min_stages
        if not fits:
            return None

        # What is left goes to further buffers, so that fewer boxes wait for an earlier one's store.
        pipeline_bytes = a_stages * a_bytes + b_stages * b_bytes
        if has_buffers and not self.shuffle_epilogue and not self.stages_residual:
            buffers = max(min(buffers + (free_bytes - pipeline_bytes) // buffer_bytes, self.epilogue_boxes + 1), 2)
        total_bytes = pipeline_bytes + buffers * buffer_bytes + MBARRIER_BYTES
        return SharedMemory((a_bytes, b_bytes), (a_stages, b_stages), buffers, total_bytes)


def with_each_tile(base: Sm90Config, m: int, n: int, m_step: int = 16, n_step: int = 16) -> Iterator[Sm90Config]:
    """`base` with each tile and schedule that could suit an m x n result. Tile sides are multiples of the steps."""
    for swap_ab, rows, cols, step in ((True, n, m, m_step), (False, m, n, n_step)):
        # Of the widths that need equally many tiles, only the narrowest can win.
        narrowest = {ceil_div(cols, width): width for width in range(MAX_WGMMA_N // step * step, 0, -step)}
        # A narrow tile reuses its operands badly, and pays only where the result is too small to fill the chip.
        widths = [width for width in narrowest.values() if width >= min(cols, 96) or rows * cols < 2**21]
        for m_atoms, consumers, pingpong in _SCHEDULES:
            consumers_m = 1 if pingpong else consumers
            tile_rows = WGMMA_M * m_atoms * consumers_m
            is_half_empty = tile_rows > WGMMA_M and tile_rows >= 2 * rows
            if is_half_empty or (tile_rows > 256 and rows <= 4096):
                continue
            if base.cp_async_operands and (consumers > 2 or tile_rows > MAX_WGMMA_N):  # Producers need registers too.
                continue
            registers = MAX_ACCUMULATORS[consumers] - m_atoms * base.fragment_registers
            max_width = 2 * registers // (m_atoms + base.promotes)
            for width in widths:
                if width <= max_width:
                    yield base._replace(
                        m_atoms=m_atoms, wgmma_n=width, consumers_m=consumers_m, pingpong=pingpong, swap_ab=swap_ab
                    )
