"""Generates the `Config` of `kernel_src/sm90/gemm.hpp`, with its operands, its epilogue and their tensor maps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from ckbuilder.codegen import ptx
from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_pointer, write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.common.gate import write_gate
from ckbuilder.families.common.split_k import SplitK, split_count
from ckbuilder.families.common.tile_scheduler import write_tile_scheduler
from ckbuilder.families.common.tma import MAX_BOX_EXTENT, TmaMatrix, TmaTensor, if_addressable, logical_coordinates
from ckbuilder.families.normalization.moments import TileMoments
from ckbuilder.families.sm90.config import (
    MBARRIER_BYTES,
    STAGED_ELEMENT_BYTES,
    WGMMA_M,
    Halo,
    SharedMemory,
    Sm90Config,
    swizzle_aligned,
    swizzle_bytes,
)
from ckbuilder.index.dynamic import maximum, minimum
from ckbuilder.index.products import Product
from ckbuilder.index.tensors import Tensor
from ckbuilder.index.values import Expr, Value, ceil_div, upper_bound, value_range, variable
from ckbuilder.index.views import SECTOR_BYTES, Side, View, along
from ckbuilder.index.work import Work
from ckbuilder.kernel import TensorMap
from ckbuilder.targets import Target

RASTER_GROUP = 8

GATED_VECTOR = 8
"""The elements in the vectors of a gate's result, and of the ungated one."""
_MAX_UNPREFETCHED_BYTES = 4 << 20
"""An array of up to this size is likely to be in L2 already."""
_REGISTERS_PER_MOMENTS_SLOT, _MAX_KEPT_REGISTERS = 8, 168
_TILE_PARAMETERS = "const Parameters& p, const Tile& t"

TensorMaps: TypeAlias = list[tuple[TensorMap, Tensor]]


@dataclass(frozen=True)
class TmaGemm:
    """A problem as a GEMM whose tiles are TMA boxes. A and B are the problem's own, even under `swap_ab`."""

    product: Product
    a: TmaMatrix | None
    b: TmaMatrix | None
    """An operand's is None if it comes by cp.async."""
    e: TmaMatrix | None = None
    """It is None if TMA cannot store the result."""
    evict_first: str = ""
    """The operands, of "a" and "b", whose loads tell L2 to evict them first."""
    raster_group: int = RASTER_GROUP
    useful_k_tiles: Callable[[Value], tuple[Value, Value]] | None = None
    """Gives, for a tile's first row, the first and the end of the k-tiles that read more than padding."""

    gated: TmaMatrix | None = None
    """The result of the product's gate."""

    launch_n: int | None = None
    """The width of this launch's tiles, if the configuration `narrows`."""
    splits: int | None = None
    """This launch's split-K count, if it is not the configuration's."""
    overlaps: bool = True
    """Whether its blocks may start while the kernel before it ends."""

    def residual(self) -> TmaMatrix | None:
        """The epilogue's one large input, if TMA can load it by the same boxes as it stores the result."""
        result = self.product.e
        large = [result.operand.tensors[i] for i in large_inputs(result)]
        if self.e is None or self.product.groups or len(large) != 1 or large[0].element.bytes != STAGED_ELEMENT_BYTES:
            return None
        tensor = replace(large[0], strides=dict.fromkeys(result.tensor.strides, 0) | dict(large[0].strides))
        stored = self.e.source
        mapped = if_addressable(lambda: TmaTensor.of("the residual", tensor, stored.dims, stored.extents))
        return replace(self.e, source=mapped) if mapped else None


def multiplied_element(product: Product) -> Element:
    """What wgmma multiplies. If one operand is narrower, the consumers widen it."""
    return max(product.a.tensor.element, product.b.tensor.element, key=lambda element: element.bytes)


def sector_elements(tensor: Tensor) -> int:
    return SECTOR_BYTES // tensor.element.bytes


def large_inputs(result: View) -> list[int]:
    """The indices of the epilogue's inputs that vary along both M and N, as a residual does and a bias does not."""
    row_steps, col_steps = result.row_modes[-1].steps, result.col_modes[-1].steps
    return [i for i in range(1, len(result.operand.tensors)) if row_steps[i] != 0 and col_steps[i] != 0]


def plan_gemm(
    entry: str,
    gemm: TmaGemm,
    config: Sm90Config,
    memory: SharedMemory,
    work: Work,
    packed_bytes: int,
    target: Target,
) -> Plan:
    """The GEMM's launch, and with split-K the reduction. The workspace starts with `packed_bytes` of copies."""
    program, product = Program(work.signature, target), gemm.product
    splits = split_count(config.splits, product) if gemm.splits is None else gemm.splits
    split_k, result = None, product.e
    if config.stores_partials:  # The partials run the same way as the result, so that the reduction coalesces both.
        split_k = SplitK(product.oriented, splits, work.signature, packed_bytes, config.splits)
        result = split_k.partials().transposed() if split_k.product.is_transposed else split_k.partials()

    # The kernel's A and M are wgmma's, so `swap_ab` reverses every pair.
    first, second = (1, 0) if config.swap_ab else (0, 1)
    scheduled = replace(product, e=result, batches=product.batches // config.stride_phases)
    launch_n = config.tile[second] if gemm.launch_n is None else gemm.launch_n
    if config.narrows:  # The scheduler counts full tiles, and the kernel scales their positions.
        full_rows = ceil_div(upper_bound(result.rows.extent), launch_n) * config.wgmma_n
        scheduled = replace(scheduled, e=replace(result, rows=along("m", full_rows)))
    scheduler = write_tile_scheduler(
        program,
        scheduled.transposed() if config.swap_ab else scheduled,
        config.cluster_tile[first],
        config.cluster_tile[second],
        splits,
        1 if config.resident_b else gemm.raster_group,
    )
    types = {"Parameters": "::Parameters", "Tile": "::Tile", "TileGrid": "::TileGrid", "Scheduler": scheduler.name}

    # Shared memory: A's stages, B's stages, the epilogue's buffers, and then the mbarriers, of 8 bytes each.
    smem_offset, barrier_offset = 0, memory.total_bytes - MBARRIER_BYTES
    maps: TensorMaps = []
    operands = [TmaOperand.of(gemm, config, index) for index in (first, second)]
    for name, index, operand in zip("AB", (first, second), operands, strict=True):
        stages, stage_bytes = memory.stages[index], memory.stage_bytes[index]
        pipeline = {
            "smem_offset": smem_offset,
            "barrier_offset": barrier_offset,
            "stages": stages,
            "stage_bytes": stage_bytes,
            "k_tiles_per_stage": config.k_tiles_per_stage if index == 0 else 1,
            "resident": config.resident_b and index == 1,
        }
        types[name] = operand.write(program, name, pipeline, maps)
        smem_offset += stages * stage_bytes
        barrier_offset += stages * 16
    epilogue = _write_epilogue(program, gemm, result, config, memory, maps)
    # Blocks are persistent, so there is at most one for each SM.
    blocks = minimum(scheduler.blocks, target.multiprocessors // config.cluster_size) * config.cluster_size
    col_tiles = ceil_div(upper_bound(product.e.cols.extent), config.cluster_tile[1]) * product.batches
    if config.resident_b:  # With a multiple of the columns of tiles, each block keeps to one column.
        blocks = maximum(blocks // col_tiles, 1) * col_tiles

    # Moments are taken from staged boxes whose lines run along the channels.
    is_staged = memory.epilogue_buffers > 0 and not config.shuffle_epilogue and not split_k
    chunk_rows = launch_n if config.narrows else config.consumer_tile[0]
    moments, spanning = None, {}
    if is_staged and epilogue.constants["stores_along_m"] == config.swap_ab:
        moments = TileMoments.of(work, product, chunk_rows, packed_bytes, pads_images=config.halo is not None)
    keeps_its_channels = config.resident_b or col_tiles == 1
    if moments and moments.can_span_tiles and keeps_its_channels and _can_keep_moments(config):
        blocks_across = int(col_tiles) * config.cluster_tile[1] // config.tile[1]
        chunks_per_block = 1 if config.swap_ab and not config.pingpong else config.consumers
        moments = replace(moments, spanning_chunks=blocks // blocks_across * chunks_per_block)
        spanning = {"blocks_across": blocks_across, "moment_chunks_per_block": chunks_per_block}
    if moments:
        types["TileMoments"] = write_view(program, "ViewMoments", moments.view, False, 1, Element.FP32)
    for name, scales in zip(("ScalesA", "ScalesB"), product.scales, strict=False):
        types[name] = write_view(program, f"View{name}", scales, False, 1, Element.FP32)

    k_tiles = (product.a.cols.extent + (config.tile_k - 1)) // config.tile_k
    first_row = _device_index("t.col" if config.swap_ab else "t.row", product.a.rows)
    first_useful, end_useful = gemm.useful_k_tiles(first_row) if gemm.useful_k_tiles else (0, k_tiles)
    k_range = {"k_tiles": k_tiles, "first_useful_k_tile": first_useful, "end_useful_k_tile": end_useful}
    element = multiplied_element(product)
    a_is_k_major, b_is_k_major = (operand.is_k_major for operand in operands)
    members = [
        *(_function("index_t", name, "", f"return {program.index(value)};") for name, value in k_range.items()),
        *(
            ptx.wgmma(target, element, n, a_is_k_major, b_is_k_major, config.a_in_registers)
            for n in config.launch_widths
        ),
        *epilogue.members,
    ]
    producer_registers, consumer_registers = _reallocated_registers(config, has_cp_async=not (gemm.a and gemm.b))
    constants = {
        "tile_m": config.tile[first],
        "tile_n": config.tile[second],
        "tile_k_bytes": config.tile_k_bytes,
        "m_atoms": config.m_atoms,
        "wgmma_n": config.wgmma_n,
        "min_wgmma_n": config.launch_widths[-1],
        "consumers_m": config.consumers_m,
        "consumers_n": config.consumers_n,
        "pingpong": config.pingpong,
        "swap_ab": config.swap_ab,
        "cluster_size": config.cluster_size,
        "stride_phases": config.stride_phases,
        "promotes": config.promotes,
        "a_in_registers": config.a_in_registers,
        "widens_a": config.widens_a,
        "block_scales": bool(product.scales),
        "scale_run": config.wgmma_n // (2 if product.gate and product.gate.run != 1 else 1),
        "takes_moments": moments is not None,
        "moments_span_tiles": bool(spanning),
        **spanning,
        "ragged_m": product.groups is not None and product.groups.form == "ragged_m",
        "k_may_be_empty": bool(product.groups or split_k) or isinstance(end_useful, Expr),
        "has_tensor_maps": bool(maps),
        "producer_registers": producer_registers,
        "consumer_registers": consumer_registers,
        "epilogue_offset": smem_offset,
        "order_barrier_offset": barrier_offset,
        "residual_barrier_offset": barrier_offset + 16,
        **epilogue.constants,
    }
    sizes = {"launch_tile_n": launch_n}
    program.struct("Config", types=types | epilogue.types, constants=constants, sizes=sizes, members="\n".join(members))
    kernel, parameters = program.finish(
        entry,
        "Sm90Gemm<Config>",
        ["sm90/gemm.hpp", *(["sm90/moments.hpp"] if moments else [])],
        scheduler.blocks,
        maps=len(maps),
        threads=config.threads,
        shared_bytes=memory.total_bytes,
        cluster=config.cluster_size,
    )

    placed_maps = tuple(
        (tensor_map, upper_bound(tensor.address), upper_bound(tensor.shift) * tensor.element.bytes)
        for tensor_map, tensor in maps
    )
    launch = Launch(replace(kernel, overlaps=kernel.overlaps and gemm.overlaps), parameters, blocks, placed_maps)
    if moments:
        return moments.after(Plan((launch,)), target)
    return split_k.plan(launch, target) if split_k else Plan((launch,), packed_bytes)


def has_registers_for_moments(config: Sm90Config) -> bool:
    """Whether a consumer can take the moments of its tile."""
    return config.accumulators <= _MAX_KEPT_REGISTERS


def _can_keep_moments(config: Sm90Config) -> bool:
    """Whether it can also keep them in registers through the next tile's main loop."""
    slots = config.m_atoms if config.swap_ab else config.wgmma_n // config.box_n
    held = config.accumulators + config.fragment_registers
    return config.consumers <= 2 and held + _REGISTERS_PER_MOMENTS_SLOT * slots <= _MAX_KEPT_REGISTERS


def _reallocated_registers(config: Sm90Config, has_cp_async: bool) -> tuple[int, int]:
    """The registers of a producer's and a consumer's threads after `setmaxnreg`, or zeros if an even share will do.

    Of an SM's 65,536 registers, an even share is 168 with two consumers and 128 with three.
    """
    needed = config.accumulators + max(32 if config.shuffle_epilogue else 0, config.fragment_registers)
    if config.consumers == 2 and needed > 96:
        return (56, 224) if has_cp_async and needed <= 128 else (40, 232)
    if config.consumers == 3 and needed > 64:
        return 32, 160
    return 0, 0


class TmaBox(NamedTuple):
    """One TMA load of a stage."""

    row: Value
    k: Value
    """The box's first element, from that of the k-tile."""
    smem_offset: Value
    """Its destination, from the start of the stage."""
    halo_pixel: Value
    """Its first pixel, in a halo line that takes several boxes."""


@dataclass(frozen=True)
class TmaOperand:
    """How one operand's k-tile is cut into TMA boxes, and where wgmma then finds its elements.

    A line in shared memory is at most 128 bytes wide. So a stage is a sequence of *panels*, each of which holds one
    line's width of the contiguous side for all lines. A K-major operand has a line for each row, and an MN-major one
    a line for each k.
    """

    view: View
    matrix: TmaMatrix | None
    config: Sm90Config
    rows: int
    consumer_rows: int
    """The tile's extent along this operand's M or N, and one consumer's."""
    multicast_blocks: int
    evict_first: bool
    launch_rows: int | None
    """How many of `rows` this launch loads, if it narrows its tiles. Shared memory is laid out for all."""

    @staticmethod
    def of(gemm: TmaGemm, config: Sm90Config, index: int) -> "TmaOperand":
        """The problem's A for index 0, and its B for 1."""
        view, matrix, letter = ((gemm.product.a, gemm.a, "a"), (gemm.product.b, gemm.b, "b"))[index]
        rows, consumer_rows = config.tile[index], config.consumer_tile[index]
        multicast_blocks = 2 if config.multicast == letter else 1
        evict_first, launch_rows = letter in gemm.evict_first, gemm.launch_n if index == 0 else None
        return TmaOperand(view, matrix, config, rows, consumer_rows, multicast_blocks, evict_first, launch_rows)

    @property
    def is_k_major(self) -> bool:
        return self.matrix.lines_along_cols if self.matrix else not self.view.along_rows

    @property
    def _halo(self) -> Halo | None:
        return self.config.halo if self.matrix and self.matrix.has_halo else None

    @property
    def _is_wgrad_image(self) -> bool:
        return self.config.wgrad_channels > 0 and "c" in self.view.rows.dims[-1].steps

    @property
    def _has_taps(self) -> bool:
        return any("c" not in dim.steps and upper_bound(dim.extent) > 1 for dim in self.view.rows.dims)

    @property
    def _line_bytes(self) -> int:
        config = self.config
        if self.is_k_major:
            return swizzle_bytes(config.tile_k * self.view.tensor.element.bytes)
        # A line must not span two consumers, nor two taps of backward weight's image.
        line_elements = config.wgrad_channels if self._is_wgrad_image else self.consumer_rows
        return swizzle_bytes(line_elements * config.element_bytes)

    @property
    def _line_elements(self) -> int:
        return self._line_bytes // self.view.tensor.element.bytes

    @property
    def _lines(self) -> int:
        """The lines in a panel, without a halo's border."""
        return self.rows if self.is_k_major else self.config.tile_k

    @property
    def _panels(self) -> int:
        if self._halo and self.config.wgrad_channels:  # All taps read the same patch.
            return self.config.wgrad_channels // self._line_elements
        return (self.config.tile_k if self.is_k_major else self.rows) // self._line_elements

    @property
    def _multicasts_whole_panels(self) -> bool:
        """The blocks of a cluster load alternate panels if they can, which takes fewer boxes than halves of each."""
        return self._panels % self.multicast_blocks == 0

    @property
    def _panel_boxes(self) -> tuple[int, int]:
        """How many boxes load a panel, and the lines in each."""
        if self._halo:
            return self._halo.boxes(self._lines)
        # A box cannot span a gate's halves, of which each consumer has both.
        has_halves = self.matrix is not None and "u" in self.matrix.source.dims
        halves = 2 * self.config.consumers_n if has_halves and self.is_k_major else 1
        count = max(ceil_div(self._lines, MAX_BOX_EXTENT), halves)
        # Nor can it span the taps of backward weight's image, which differ from one chunk of channels to the next.
        if self.is_k_major and self._is_wgrad_image and self._has_taps:
            count = self._lines // self.config.wgrad_channels
        if not self._multicasts_whole_panels and count % 2:
            count *= 2
        return count, self._lines // count

    @property
    def _box_lines(self) -> int:
        """The lines that this launch loads with each box."""
        count, lines = self._panel_boxes
        if self.launch_rows is None:
            return lines
        return math.prod(self._halo.box_extents(self.launch_rows)) if self._halo else self.launch_rows // count

    @property
    def _panel_bytes(self) -> int:
        size = math.prod(self._panel_boxes) * self._line_bytes
        return swizzle_aligned(size) if self._halo else size

    def _tensor_map(self, matrix: TmaMatrix) -> TensorMap:
        tile_lines = self._lines if self.launch_rows is None else self.launch_rows
        lines = self._box_lines if len(matrix.line_axes) == 1 else tile_lines
        return _tensor_map(matrix, self._line_bytes, lines, self.config.halo)

    def _boxes(self) -> list[TmaBox]:
        """The boxes of a stage that this block loads."""
        count, box_lines = self._panel_boxes[0], self._box_lines
        blocks, rank = self.multicast_blocks, variable("index_t(cluster_rank())", self.multicast_blocks)
        own: list[tuple[Value, Value]]
        if self._multicasts_whole_panels:
            own = [(rank + panel, box) for panel in range(0, self._panels, blocks) for box in range(count)]
        else:
            own = [(panel, rank + box) for panel in range(self._panels) for box in range(0, count, blocks)]
        boxes = []
        for panel, box in own:
            line, element = box * box_lines, panel * self._line_elements
            smem_offset = line * self._line_bytes + panel * self._panel_bytes
            halo_pixel, line = (line, 0) if self._halo else (0, line)
            row, k = (line, element) if self.is_k_major else (element, line)
            boxes.append(TmaBox(row, k, smem_offset, halo_pixel))
        return boxes

    def _write_load(self, program: Program, name: str, matrix: TmaMatrix, map_index: int, box: TmaBox) -> str:
        view, mapped, tile_k = self.view, matrix.source, self.config.tile_k
        first_row = _device_index("t.row" if name == "A" else "t.col", view.rows)
        k_tile = Expr("k_tile", 0, value_range(view.cols.extent)[1] // tile_k + 1)
        rows = logical_coordinates(view.rows, first_row + box.row)
        cols = logical_coordinates(view.cols, k_tile * tile_k + box.k)
        start = _sum(view.origin, rows, cols, {matrix.line_axes[-1]: box.halo_pixel})

        # In im2col mode the coordinates name the first window, and separate offsets name the tap within it.
        pixels, taps = (rows, cols) if self.is_k_major else (cols, rows)
        tap_offsets = []
        for each in mapped.im2col:
            start[each.axis] = pixels.get(each.axis, 0) + each.first
            tap_offsets.append(program.index(view.origin.get(each.axis, 0) + taps.get(each.axis, 0) - each.first))
        coordinates = [program.index(value) for value in mapped.coordinates(start)]
        to = f"to + {program.number(box.smem_offset)}"
        return ptx.tma_load(
            program.target, map_index, to, coordinates, tap_offsets, self.multicast_blocks, self.evict_first
        )

    def _wgmma_layout(self) -> dict[str, int]:
        """The wgmma descriptor's fields, and how far its address moves to the next k-step, atom, consumer and tap."""
        halo, line_bytes = self._halo, self._line_bytes
        distances = halo.line_distances(self._lines) if halo else (8, 16, 0, 0)
        next_8_bytes, next_16_bytes, tap_x_bytes, tap_y_bytes = (lines * line_bytes for lines in distances)
        if self.is_k_major:
            # K-steps of 32 bytes go along a line and then to the next panel. The hardware ignores the leading offset.
            leading_bytes, k_steps_per_panel, k_panel_bytes = 16, line_bytes // 32, self._panel_bytes
            m_atom_bytes = WGMMA_M * (next_8_bytes // 8)
            if halo and halo.form == "rows":
                m_atom_bytes = halo.box_extents(self._lines)[-1] * line_bytes
            consumer_bytes = self.consumer_rows * m_atom_bytes // WGMMA_M
        else:
            # A k-step is 16 lines, and rows go from panel to panel. In a halo the next panel is the same patch one tap
            # further along x, and the next consumer reads it one tap further along y.
            leading_bytes = tap_x_bytes if halo else self._panel_bytes
            k_steps_per_panel, k_panel_bytes = 1, next_16_bytes
            m_atom_bytes = WGMMA_M // self._line_elements * leading_bytes
            consumer_bytes = self.consumer_rows // self._line_elements * leading_bytes
            if halo and halo.taps_y > 1:
                consumer_bytes = tap_y_bytes
        return {
            "swizzle_bytes": line_bytes,
            "leading_bytes": leading_bytes,
            "stride_bytes": next_8_bytes,
            "k_steps_per_panel": k_steps_per_panel,
            "k_panel_bytes": k_panel_bytes,
            "m_atom_bytes": m_atom_bytes,
            "consumer_bytes": consumer_bytes,
            "taps_x": halo.taps_x if halo else 1,
            "tap_x_bytes": tap_x_bytes,
            "tap_y_bytes": tap_y_bytes,
        }

    def write(self, program: Program, name: str, pipeline: Mapping[str, int], maps: TensorMaps) -> str:
        """Adds the `Operand` of the kernel's `Pipeline`, and its tensor map. `name` is the kernel's "A" or "B"."""
        constants = {**pipeline, "multicast_blocks": self.multicast_blocks, "by_cp_async": self.matrix is None}
        constants |= self._wgmma_layout()
        if self.matrix is None:
            lines = self.view if self.is_k_major else self.view.transposed()
            element = lines.tensor.element
            return program.struct(
                f"Operand{name}",
                types={"Lines": write_view(program, f"View{name}", lines, False, lines.vector(False), element)},
                constants=constants
                | {"lines_are_k": not self.is_k_major, "lines": self._lines, "panels": self._panels},
                members=_function("index_t", "first_row", "", f"return {'t.row' if name == 'A' else 't.col'};"),
            )
        boxes = self._boxes()
        loads = [self._write_load(program, name, self.matrix, len(maps), box) for box in boxes]
        maps.append((self._tensor_map(self.matrix), self.view.tensor))
        # A stage's mbarrier also counts the bytes that the cluster's other block sends.
        transaction_bytes = len(boxes) * self.multicast_blocks * self._box_lines * self._line_bytes
        return program.struct(
            f"Operand{name}",
            constants=constants,
            sizes={"transaction_bytes": transaction_bytes},
            members=_function("void", "load", ", index_t k_tile, u32 to, u32 mbarrier", *loads),
        )


class _EpilogueParts(NamedTuple):
    """What `kernel_src/sm90/epilogue.hpp` needs in `Config`."""

    types: dict[str, str]
    constants: dict[str, int]
    members: list[str]


def _write_epilogue(
    program: Program, gemm: TmaGemm, result: View, config: Sm90Config, memory: SharedMemory, maps: TensorMaps
) -> _EpilogueParts:
    """`result` is the problem's result or its split-K partials, in the problem's own orientation. It adds to `maps`."""
    stored = gemm.e if memory.epilogue_buffers and not config.shuffle_epilogue else None
    residual = gemm.residual() if config.stages_residual else None
    staged_inputs = large_inputs(gemm.product.e) if config.stages_residual else []
    e = result.transposed() if config.swap_ab else result
    along_m = config.swap_ab == stored.lines_along_cols if stored else e.along_rows
    lines = e.transposed() if along_m else e

    def add_map(view: View, matrix: TmaMatrix) -> tuple[int, list[str]]:
        """Gives the map's number, and the coordinates of the box at (row, col)."""
        box_lines, line_length = (config.box_n, WGMMA_M) if along_m else (WGMMA_M, config.box_n)
        tensor_map = _tensor_map(matrix, line_length * STAGED_ELEMENT_BYTES, box_lines, config.halo)
        maps.append((tensor_map, matrix.source.tensor))
        row, col = ("col", "row") if config.swap_ab else ("row", "col")
        rows = logical_coordinates(view.rows, _device_index(row, view.rows))
        cols = logical_coordinates(view.cols, _device_index(col, view.cols))
        coordinates = matrix.source.coordinates(_sum(view.origin, rows, cols))
        return len(maps) - 1, [program.index(value) for value in coordinates]

    def store_box(view: View, matrix: TmaMatrix | None) -> str:
        statement = ""
        if matrix:
            number, coordinates = add_map(view, matrix)
            statement = ptx.tma_store(program.target, number, "from", coordinates)
        return _function("void", "store_box", ", index_t row, index_t col, u32 from", statement)

    gate, load_residual_box = gemm.product.gate, ""
    is_written = gate is None or gate.keeps_ungated
    store_result_box = store_box(result, stored if is_written else None)
    if stored and residual:
        number, coordinates = add_map(result, residual)
        load_residual_box = ptx.tma_load(program.target, number, "to", coordinates, evict_first=True)

    element = gemm.product.a.tensor.element
    types = {
        "Accumulator": "int" if element.is_integer else "float",
        "Visitor": "NoVisitor",
        "E": write_view(program, "ViewE", e, False, min(e.vector(False), 2), element),
        "Lines": write_view(program, "ViewLines", lines, False, min(lines.vector(False), 8), element),
        "Gate": write_gate(program, gate, GATED_VECTOR, "Lines", store_box(gate.result, gemm.gated) if gate else ""),
    }
    prefetches, prefetch_step = _write_prefetches(
        program, lines, is_written and memory.epilogue_buffers > 0, staged_inputs
    )
    loaded_inputs = [tensor for i, tensor in enumerate(result.operand.tensors) if i and i not in staged_inputs]
    # Clamping the row and column keeps a load in bounds, unless an input varies along an axis that has padding.
    padded_axes = ["n" if gate else axis for axis in result.guards]
    constants = {
        "box_n": config.box_n,
        "epilogue_buffers": memory.epilogue_buffers,
        "shuffle_epilogue": config.shuffle_epilogue,
        "stages_residual": config.stages_residual,
        "stores_along_m": along_m,
        "stores_by_tma": stored is not None,
        "clamps_inputs": all(each.strides.get(axis, 0) == 0 for each in loaded_inputs for axis in padded_axes),
        "prefetch_step": prefetch_step,
        "has_even_lines": not (stored or gate) and _has_even_lines(lines),
    }
    # The compiler drops the load from global memory whose value this overwrites.
    set_residual = " ".join(f"inputs.v{i}.word[0] = bits;" for i in staged_inputs)
    members = [
        _function("void", "prefetch", ", const Lines::Coord& coord", *prefetches),
        store_result_box,
        _function("void", "load_residual_box", ", index_t row, index_t col, u32 to, u32 mbarrier", load_residual_box),
        f"static DEVICE void set_residual(E::Inputs& inputs, u32 bits) {{ {set_residual} }}",
        _write_merge_inputs(lines),
    ]
    return _EpilogueParts(types, constants, members)


def _has_even_lines(lines: View) -> bool:
    """Whether each line lies the same distance after the one before, and only the last can be out of bounds."""
    *outer, inner = lines.row_modes
    return not outer and lines.inner_rows_share_guards and value_range(inner.steps[0])[0] > 0


def _write_prefetches(
    program: Program, lines: View, is_staged: bool, staged_inputs: list[int]
) -> tuple[list[str], int]:
    """The statements that prefetch at a coordinate, and the elements from one such to the next, or 0 if none is due."""
    innermost, sector = lines.col_modes[-1], min(sector_elements(lines.tensor), 16)
    is_long_run = innermost.steps[0] == 1 and value_range(innermost.extent)[1] >= sector
    statements = []
    for i, tensor in enumerate(lines.operand.tensors):
        is_read = is_staged and not is_long_run if i == 0 else i not in staged_inputs
        if is_read and tensor.span * tensor.element.bytes > _MAX_UNPREFETCHED_BYTES:
            statements.append(f"prefetch_l2({write_pointer(program, tensor)} + coord.offset[{i}]);")
    step = sector if is_long_run else sector // 2
    return statements, step if statements else 0


def _write_merge_inputs(lines: View) -> str:
    """The shuffled path loads all inputs twice, early and late, and the compiler drops the loads that this leaves out.

    Registers can hold two inputs ahead of time. Of more than two, only the large ones are taken early.
    """
    count, large = len(lines.operand.tensors) - 1, large_inputs(lines)
    fields = (f"{'early' if i in large or count <= 2 else 'late'}.v{i}" for i in range(1, count + 1))
    head = "static DEVICE Lines::Inputs merge_inputs(const Lines::Inputs& early, const Lines::Inputs& late)"
    return f"{head} {{ return {{{', '.join(fields)}}}; }}"


def _function(returns: str, name: str, more_parameters: str, *statements: str) -> str:
    """A static member function that takes the kernel's parameters, the tile, and `more_parameters`."""
    body = "".join(f"  {statement}\n" for statement in statements if statement)
    return f"static DEVICE {returns} {name}({_TILE_PARAMETERS}{more_parameters}) {{\n{body}}}"


def _tensor_map(matrix: TmaMatrix, line_bytes: int, lines: int, halo: Halo | None) -> TensorMap:
    """The map for boxes of so many lines. Where those are the pixels of a patch, the halo gives their arrangement."""
    if halo is None or len(matrix.line_axes) == 1:
        return matrix.source.tensor_map(line_bytes, {matrix.line_axes: lines})
    extents = halo.box_extents(lines) if matrix.has_halo else halo.tile_extents(lines)
    return matrix.source.tensor_map(line_bytes, dict(zip(matrix.line_axes, extents, strict=True)))


def _device_index(code: str, side: Side) -> Expr:
    """A row or column that only the device knows. A cluster's second tile may start past the side's end."""
    return Expr(code, 0, value_range(side.extent)[1] + 1024)


def _sum(*parts: Mapping[str, Value]) -> dict[str, Value]:
    """The sum of several sets of logical coordinates."""
    return {axis: sum((each.get(axis, 0) for each in parts), 0) for part in parts for axis in part}
