"""The launch of `kernel_src/hopper_gemm.hpp` for a scheme and a configuration."""

from dataclasses import replace

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.ptx import tma_store, wgmma
from ckbuilder.codegen.views import write_pointer, write_view
from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.hopper.config import (
    ELEMENT_BYTES,
    SIGNAL_BYTES,
    Config,
    Memory,
)
from ckbuilder.families.hopper.feed import Feed, added, box_lines, index_on
from ckbuilder.families.hopper.maps import coordinates
from ckbuilder.families.hopper.schemes import Boxed, Scheme
from ckbuilder.families.parts.gather import SUM_SLICES, gather_launch
from ckbuilder.families.parts.order import write_order
from ckbuilder.index.sums import Slices
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import Expr, ceil_div, derived, limits, most, multiple, variable
from ckbuilder.index.views import View
from ckbuilder.kernel import TensorMap
from ckbuilder.targets import Target

# For two and three consumers: what the producers keep, and what each consumer then gets.
_REGISTERS = {2: (40, 232), 3: (32, 160)}
_BAND_ROWS = 2048
"""Tokens that stay in L2 while an expert's weights pass."""
_SECTOR = 16
"""Elements in the least that memory moves."""
_STAYS_IN_L2 = 4 << 20


def _write_store(program: Program, e: View, boxed: Boxed | None, config: Config) -> tuple[str, TensorMap | None]:
    """`e` is in the problem's orientation."""
    head = "static DEVICE void store_box(const Parameters& p, const Tile& t, index_t row, index_t col, u32 from)"
    if boxed is None:
        return f"{head} {{}}", None
    row, col = ("col", "row") if config.swapped else ("row", "col")
    at = added(dict(e.origin), coordinates(e.rows, index_on(row, e.rows)), coordinates(e.cols, index_on(col, e.cols)))
    store = tma_store(2, "from", [program.index(value) for value in boxed.map.position(at)])
    lines, elements = (config.box_cols, 64) if config.swapped == boxed.along_cols else (64, config.box_cols)
    return f"{head} {{\n  {store}\n}}", boxed.map.descriptor(elements * ELEMENT_BYTES, box_lines(boxed, lines))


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
    first_row = index_on("t.col" if config.swapped else "t.row", whole.a.rows)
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
