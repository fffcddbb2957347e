"""The launch of `kernel_src/hopper_gemm.hpp` for a scheme and a configuration."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.ptx import tma_load, tma_store, wgmma
from ckbuilder.codegen.views import write_pointer, write_view
from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.hopper.config import (
    ELEMENT_BYTES,
    SIGNAL_BYTES,
    Config,
    Memory,
    line_bytes,
    padded,
    patch_boxes,
)
from ckbuilder.families.hopper.maps import LARGEST_BOX, coordinates
from ckbuilder.families.hopper.schemes import PATCH_WIDTH, Boxed, Scheme
from ckbuilder.families.parts.gather import SUM_SLICES, gather_launch
from ckbuilder.families.parts.order import write_order
from ckbuilder.index.sums import Slices
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import Expr, Value, ceil_div, derived, limits, most, multiple, variable
from ckbuilder.index.views import Side, View
from ckbuilder.kernel import TensorMap
from ckbuilder.targets import Target

# For two and three consumers: what the producers keep, and what each consumer then gets.
_REGISTERS = {2: (40, 232), 3: (32, 160)}
_BAND_ROWS = 2048
"""Tokens that stay in L2 while an expert's weights pass."""
_SECTOR = 16
"""Elements in the least that memory moves."""
_STAYS_IN_L2 = 4 << 20


def _index(code: str, side: Side) -> Expr:
    return Expr(code, 0, limits(side.extent)[1] + 1024)


def _lines(boxed: Boxed, count: int, pitch: int = PATCH_WIDTH) -> dict[str, int]:
    return {boxed.axes: count} if len(boxed.axes) == 1 else {boxed.axes[0]: count // pitch, boxed.axes[1]: pitch}


def _added(*parts: dict[str, Value]) -> dict[str, Value]:
    return {axis: sum((part.get(axis, 0) for part in parts), 0) for part in parts for axis in part}


class Box(NamedTuple):
    """Within a tile's step, and within a slot."""

    row: Value
    k: Value
    offset: Value
    shift: int = 0
    """Further pixels along a 1-D patch."""


@dataclass(frozen=True)
class Feed:
    """One operand's way into shared memory. Blocks of lines, each of the swizzle's width, lie one after another."""

    view: View
    boxed: Boxed
    config: Config
    rows: int
    part_rows: int
    receivers: int
    is_read_once: bool

    @property
    def _run(self) -> int:
        """Elements of the tile along its lines."""
        if self.boxed.halo and self.config.block:
            return self.config.block
        return self.config.tile_k if self.boxed.along_cols else self.rows

    @property
    def width(self) -> int:
        if self.boxed.along_cols:
            return line_bytes(self.config.tile_k)
        return line_bytes(
            self.config.block if "c" in self.view.rows.dims[-1].steps and self.config.block else self.part_rows
        )

    @property
    def _blocks(self) -> int:
        return self._run * ELEMENT_BYTES // self.width

    @property
    def _split(self) -> tuple[int, int]:
        """The boxes of a block, and the lines of each."""
        lines = self.rows if self.boxed.along_cols else self.config.tile_k
        if self.boxed.halo and self.config.halo:
            return patch_boxes(self.config.halo, lines)
        count = max(ceil_div(lines, LARGEST_BOX), 2 if self._blocks % self.receivers else 1)
        return count, lines // count

    @property
    def _pitch(self) -> int:
        return self.config.halo.pitch() if self.boxed.halo and self.config.halo else PATCH_WIDTH

    @property
    def _block_bytes(self) -> int:
        size = math.prod(self._split) * self.width
        return padded(size) if self.boxed.halo else size

    def descriptor(self) -> TensorMap:
        return self.boxed.map.descriptor(self.width, _lines(self.boxed, self._split[1], self._pitch))

    def boxes(self) -> list[Box]:
        """Those that this block loads."""
        (count, lines), boxes = self._split, []
        rank = variable("index_t(cluster_rank())", self.receivers)
        # Receivers take every other block if they can, which makes the fewest boxes, and else halves of each.
        by_block = self._blocks % self.receivers == 0
        for block in range(0, self._blocks, self.receivers if by_block else 1):
            for number in range(0, count, 1 if by_block else self.receivers):
                own_block, line = (rank + block, number * lines) if by_block else (block, (rank + number) * lines)
                place = (0 if self.boxed.halo else line, own_block * (self.width // ELEMENT_BYTES))
                row, k = place if self.boxed.along_cols else place[::-1]
                offset = line * self.width + own_block * self._block_bytes
                boxes.append(Box(row, k, offset, number * lines if self.boxed.halo else 0))
        return boxes

    def _load(self, program: Program, number: int, first_row: str, box: Box) -> str:
        view, mapped = self.view, self.boxed.map
        step = Expr("step", 0, limits(view.cols.extent)[1] // self.config.tile_k + 1)
        rows = coordinates(view.rows, _index(first_row, view.rows) + box.row)
        cols = coordinates(view.cols, step * self.config.tile_k + box.k)
        at, taps = _added(dict(view.origin), rows, cols, {self.boxed.axes[-1]: box.shift}), []
        pixels, others = (rows, cols) if self.boxed.along_cols else (cols, rows)
        for slide in mapped.slides:
            at[slide.axis] = pixels.get(slide.axis, 0) + slide.lower
            taps.append(program.index(view.origin.get(slide.axis, 0) + others.get(slide.axis, 0) - slide.lower))
        position = [program.index(value) for value in mapped.position(at)]
        return tma_load(number, f"to + {program.number(box.offset)}", position, taps, self.receivers, self.is_read_once)

    def _reading(self) -> dict[str, int]:
        """Where wgmma finds the next 8 lines, 16 k, 64 rows, consumer's part and tap."""
        width, halo, block = self.width, self.config.halo if self.boxed.halo else None, self._block_bytes
        eight = self._pitch * width
        across, down = (halo.across_step * width, halo.down_step * eight) if halo else (0, 0)
        if self.boxed.along_cols:
            per_row = eight // 8
            layout = {"leading": 16, "ks_in_block": width // 32, "k_block_bytes": block, "k_bytes": 32}
            rows = {"block_bytes": 64 * per_row, "part_bytes": self.part_rows * per_row}
        else:
            # In a patch the next block of channels is the same one a tap further, and the next consumer a row down.
            block, per_block = across if halo else block, width // ELEMENT_BYTES
            layout = {"leading": block, "ks_in_block": 1, "k_block_bytes": 2 * eight, "k_bytes": 0}
            part = down if halo and halo.down > 1 else self.part_rows // per_block * block
            rows = {"block_bytes": 64 // per_block * block, "part_bytes": part}
        taps = {"taps_across": halo.across if halo else 1, "tap_across": across, "tap_down": down}
        return {"swizzle": width, "stride": eight, **layout, **rows, **taps}

    def write(self, program: Program, number: int, ring: dict[str, int]) -> str:
        boxes = self.boxes()
        loads = "".join(f"  {self._load(program, number, ('t.row', 't.col')[number], box)}\n" for box in boxes)
        head = "static DEVICE void load(const Parameters& p, const Tile& t, index_t step, u32 to, u32 signal)"
        loaded = len(boxes) * self.receivers * self._split[1] * self.width
        return program.struct(
            f"Feed{'AB'[number]}",
            constants={**ring, "receivers": self.receivers, "loaded_bytes": loaded, **self._reading()},
            members=f"{head} {{\n{loads}}}",
        )


def _write_store(program: Program, e: View, boxed: Boxed | None, config: Config) -> tuple[str, TensorMap | None]:
    """`e` is in the problem's orientation."""
    head = "static DEVICE void store_box(const Parameters& p, const Tile& t, index_t row, index_t col, u32 from)"
    if boxed is None:
        return f"{head} {{}}", None
    row, col = ("col", "row") if config.swapped else ("row", "col")
    at = _added(dict(e.origin), coordinates(e.rows, _index(row, e.rows)), coordinates(e.cols, _index(col, e.cols)))
    store = tma_store(2, "from", [program.index(value) for value in boxed.map.position(at)])
    lines, elements = (config.box_cols, 64) if config.swapped == boxed.along_cols else (64, config.box_cols)
    return f"{head} {{\n  {store}\n}}", boxed.map.descriptor(elements * ELEMENT_BYTES, _lines(boxed, lines))


def large_inputs(drain: View) -> list[bool]:
    """For each array that the formula reads, whether it varies along both sides, as a residual does and a bias not."""
    row, col = drain.row_walks[-1].steps, drain.col_walks[-1].steps
    return [row[i] != 0 and col[i] != 0 for i in range(1, len(drain.operand.tensors))]


def _write_merge(drain: View) -> str:
    """Of many inputs, registers can hold only the large ones ahead of time. The compiler drops the unused loads."""
    large = large_inputs(drain)
    fields = (f"{'early' if is_large or len(large) <= 2 else 'late'}.v{i}" for i, is_large in enumerate(large, 1))
    head = "static DEVICE Drain::Inputs early_and_late(const Drain::Inputs& early, const Drain::Inputs& late)"
    return f"{head} {{ return {{{', '.join(fields)}}}; }}"


def _write_prefetch(program: Program, drain: View, is_staged: bool) -> tuple[str, int]:
    """The function that prefetches at a place, and the columns between two such places; 0 if none is needed."""
    inner, pointers = drain.col_walks[-1], []
    run = min(limits(inner.extent)[1], 64) if inner.steps[0] == 1 else 1
    is_partial = is_staged and (multiple(inner.extent) % _SECTOR or run < _SECTOR)
    for i, tensor in enumerate(drain.operand.tensors):
        if tensor.span * tensor.element.bytes > _STAYS_IN_L2 and (i or is_partial):
            pointers.append(f"  prefetch_line({write_pointer(program, tensor)} + place.offset[{i}]);\n")
    head = "static DEVICE void prefetch(const Parameters& p, const Tile& t, const Drain::Place& place)"
    return f"{head} {{\n{''.join(pointers)}}}", (_SECTOR if run >= _SECTOR else 8) if pointers else 0


def plan_hopper(
    entry: str, scheme: Scheme, config: Config, memory: Memory, signature: Signature, used: int, target: Target
) -> Plan:
    """The first `used` bytes of the workspace are taken."""
    program, whole = Program(signature, target), scheme.product
    slices = 1 if config.slices == 1 else derived(config.slices, "slices", whole.e.rows.extent, whole.a.cols.extent)
    parts = Slices(whole, slices, signature, used) if config.two_stage else None
    e = parts.writer(variable("t.slice", slices)) if parts else whole.e
    stored = scheme.e if memory.staged_boxes and not config.shuffles else None
    store_box, store_map = _write_store(program, e, stored, config)

    # From here on, M and N are wgmma's.
    order_ab = (1, 0) if config.swapped else (0, 1)
    turned = replace(whole, e=e).transposed() if config.swapped else replace(whole, e=e)
    tile_m, tile_n = (config.tile[i] for i in order_ab)
    band = 1 if config.resident else max(_BAND_ROWS // config.cluster_tile[0], 1) if whole.groups else 8
    ordered = replace(turned, batches=whole.batches // config.phases)
    order = write_order(
        program, ordered, config.cluster_tile[order_ab[0]], config.cluster_tile[order_ab[1]], slices, band
    )
    types = {"Parameters": "::Parameters", "Tile": "::Tile", "Shape": "::Shape", "Order": order.name}
    maps, start, signals = [], 0, memory.total - SIGNAL_BYTES
    for number, (i, part_rows) in enumerate(zip(order_ab, (64 * config.blocks_m, config.part_cols), strict=True)):
        view, boxed = ((whole.a, scheme.a), (whole.b, scheme.b))[i]
        feed = Feed(
            view,
            boxed,
            config,
            config.tile[i],
            part_rows,
            2 if config.multicast == "ab"[i] else 1,
            "ab"[i] in scheme.read_once,
        )
        ring = {"start": start, "slots": memory.slots[i], "slot_bytes": memory.slot_bytes[i], "signals": signals}
        ring |= {"period": config.period if i == 0 else 1, "resident": config.resident and i == 1}
        types["AB"[number]] = feed.write(program, number, ring)
        maps.append((feed.descriptor(), view.tensor))
        start, signals = start + memory.slots[i] * memory.slot_bytes[i], signals + 16 * memory.slots[i]
    if store_map:
        maps.append((store_map, e.tensor))

    along_m = config.swapped == stored.along_cols if stored else turned.e.along_rows
    drain = turned.e.transposed() if along_m else turned.e
    types["E"] = write_view(program, "ViewE", turned.e, False, min(turned.e.vector(False), 2), False)
    types["Drain"] = write_view(program, "ViewDrain", drain, False, drain.vector(False), False)
    steps = (whole.a.cols.extent + (config.tile_k - 1)) // config.tile_k
    first_row = _index("t.col" if config.swapped else "t.row", whole.a.rows)
    first_step, end_step = scheme.useful_steps(first_row) if scheme.useful_steps else (0, steps)
    prefetch, prefetch_step = _write_prefetch(program, drain, memory.staged_boxes > 0)
    needs_more = (
        config.blocks_m * config.part_cols > {1: 256, 2: 192, 3: 128}[config.consumers] - 64 * config.shuffles
        and config.consumers > 1
    )
    producer_registers, consumer_registers = _REGISTERS[config.consumers] if needs_more else (0, 0)
    cluster = 2 if config.multicast else 1
    constants = {
        "tile_m": tile_m,
        "tile_n": tile_n,
        **{
            name: getattr(config, name)
            for name in (
                "tile_k",
                "blocks_m",
                "part_cols",
                "parts_m",
                "parts_n",
                "in_turn",
                "box_cols",
                "phases",
                "shuffles",
            )
        },
        "cluster": cluster,
        "transposed": config.swapped,
        "ragged": whole.groups is not None,
        "may_have_no_steps": bool(whole.groups or parts) or isinstance(end_step, Expr),
        "staging_start": start,
        "staged_boxes": memory.staged_boxes,
        "stores_along_m": along_m,
        "stores_by_tma": stored is not None,
        "reads_freely": all(each.strides.get(axis, 0) == 0 for each in e.operand.tensors[1:] for axis in e.guards),
        "prefetch_step": prefetch_step,
        "turn_signals": signals,
        "producer_registers": producer_registers,
        "consumer_registers": consumer_registers,
    }
    majors = [(scheme.a, scheme.b)[i].along_cols for i in order_ab]
    members = [
        *(
            f"static DEVICE index_t {name}(const Parameters& p, const Tile& t) {{ return {program.index(value)}; }}"
            for name, value in (("steps", steps), ("first_step", first_step), ("end_step", end_step))
        ),
        prefetch,
        _write_merge(drain),
        wgmma(whole.a.tensor.element, config.part_cols, *majors),
        store_box,
    ]
    program.struct("Config", types=types, constants=constants, members="\n".join(members))

    blocks = min(int(order.blocks) * cluster, target.units // cluster * cluster)
    if config.resident:  # Each block keeps to one column of tiles.
        columns = int(ceil_div(most(whole.e.cols.extent), config.tile[1]) * whole.batches)
        blocks = max(blocks // columns, 1) * columns
    launch = {"threads": config.threads, "shared_bytes": memory.total, "cluster": cluster}
    kernel, data = program.finish(
        entry, "HopperGemm<Config>", ["hopper_gemm.hpp"], order.blocks, maps=len(maps), **launch
    )
    placed = tuple((each, most(tensor.address), int(most(tensor.shift)) * ELEMENT_BYTES) for each, tensor in maps)
    launches = [Launch(kernel, data, blocks, placed)]
    if parts:
        launches.append(gather_launch(SUM_SLICES, parts.total(), signature, target))
    return Plan(tuple(launches), int(used) + (parts.bytes if parts else 0))
