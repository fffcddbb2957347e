"""The launch of `kernel_src/sm90/gemm.hpp` for a scheme and a configuration."""

from dataclasses import replace

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.ptx import wgmma
from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.common.split_k import SplitK, split_count
from ckbuilder.families.common.tile_scheduler import write_tile_scheduler
from ckbuilder.families.sm90.config import SIGNAL_BYTES, Config, Memory
from ckbuilder.families.sm90.feed import Feed, index_on
from ckbuilder.families.sm90.results import write_results
from ckbuilder.families.sm90.schemes import Scheme
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import Expr, ceil_div, upper_bound
from ckbuilder.targets import Target

# For two and three consumers: what the producers keep, and what each consumer then gets.
_REGISTERS = {2: (40, 232), 3: (32, 160)}
_COMPILED_IN = (
    "depth_bytes", "blocks_m", "part_cols", "parts_m", "parts_n", "in_turn", "box_cols", "phases", "shuffles",
    "stages_input", "promotes",
)  # fmt: skip


def plan_sm90(
    entry: str, scheme: Scheme, config: Config, memory: Memory, signature: Signature, used: int, target: Target
) -> Plan:
    """The first `used` bytes of the workspace are taken."""
    program, whole = Program(signature, target), scheme.product
    slices = split_count(config.slices, whole)
    parts = SplitK(whole, slices, signature, used) if config.two_stage else None
    e = parts.partials() if parts else whole.e

    # From here on, M and N are wgmma's.
    order_ab = (1, 0) if config.swapped else (0, 1)
    turned = replace(whole, e=e).transposed() if config.swapped else replace(whole, e=e)
    tile_m, tile_n = (config.tile[i] for i in order_ab)
    ordered = replace(turned, batches=whole.batches // config.phases)
    cluster_m, cluster_n = (config.cluster_tile[i] for i in order_ab)
    order = write_tile_scheduler(program, ordered, cluster_m, cluster_n, slices, 1 if config.resident else scheme.band)
    types = {"Parameters": "::Parameters", "Tile": "::Tile", "TileGrid": "::TileGrid", "Scheduler": order.name}
    maps, start, signals = [], 0, memory.total - SIGNAL_BYTES
    for number, (i, part_rows) in enumerate(zip(order_ab, (64 * config.blocks_m, config.part_cols), strict=True)):
        view, boxed, letter = ((whole.a, scheme.a, "a"), (whole.b, scheme.b, "b"))[i]
        receivers = 2 if config.multicast == letter else 1
        feed = Feed(view, boxed, config, config.tile[i], part_rows, receivers, letter in scheme.read_once)
        ring = {"start": start, "slots": memory.slots[i], "slot_bytes": memory.slot_bytes[i], "signals": signals}
        ring |= {"period": config.period if i == 0 else 1, "resident": config.resident and i == 1}
        types["AB"[number]] = feed.write(program, number, ring)
        maps.append((feed.descriptor(), boxed.map.tensor))
        start, signals = start + memory.slots[i] * memory.slot_bytes[i], signals + 16 * memory.slots[i]
    results = write_results(program, scheme, e, config, memory)
    maps += results.maps

    steps = (whole.a.cols.extent + (config.tile_k - 1)) // config.tile_k
    first_row = index_on("t.col" if config.swapped else "t.row", whole.a.rows)
    first_step, end_step = scheme.useful_steps(first_row) if scheme.useful_steps else (0, steps)
    needs_more = config.consumers > 1 and config.sums > {2: 96, 3: 64}[config.consumers] - 32 * config.shuffles
    producer_registers, consumer_registers = _REGISTERS[config.consumers] if needs_more else (0, 0)
    cluster = 2 if config.multicast else 1
    constants = {
        "tile_m": tile_m,
        "tile_n": tile_n,
        **{name: getattr(config, name) for name in _COMPILED_IN},
        "cluster": cluster,
        "transposed": config.swapped,
        "ragged": whole.groups is not None and whole.groups.form == "ragged_m",
        "may_have_no_steps": bool(whole.groups or parts) or isinstance(end_step, Expr),
        "staging_start": start,
        **results.constants,
        "turn_signals": signals,
        "input_signals": signals + 16,
        "producer_registers": producer_registers,
        "consumer_registers": consumer_registers,
    }
    majors = [(scheme.a, scheme.b)[i].along_cols for i in order_ab]
    members = [
        *(
            f"static DEVICE index_t {name}(const Parameters& p, const Tile& t) {{ return {program.index(value)}; }}"
            for name, value in (("steps", steps), ("first_step", first_step), ("end_step", end_step))
        ),
        wgmma(target, whole.a.tensor.element, config.part_cols, *majors),
        *results.members,
    ]
    program.struct("Config", types=types | results.types, constants=constants, members="\n".join(members))

    blocks = min(int(order.blocks) * cluster, target.multiprocessors // cluster * cluster)
    if config.resident:  # Each block keeps to one column of tiles.
        columns = int(ceil_div(upper_bound(whole.e.cols.extent), config.tile[1]) * whole.batches)
        blocks = max(blocks // columns, 1) * columns
    launch = {"threads": config.threads, "shared_bytes": memory.total, "cluster": cluster}
    kernel, data = program.finish(
        entry, "HopperGemm<Config>", ["sm90/gemm.hpp"], order.blocks, maps=len(maps), **launch
    )
    placed = tuple((each, upper_bound(x.address), int(upper_bound(x.shift)) * x.element.bytes) for each, x in maps)
    first = Launch(kernel, data, blocks, placed)
    return parts.plan(first, target) if parts else Plan((first,), int(used))
