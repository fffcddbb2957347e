"""Which blocks the tiled kernel launches, and in what order they take the tiles."""

import operator
from typing import NamedTuple

from ckbuilder.codegen.program import Program
from ckbuilder.families.common.tile_scheduler import TileScheduler, write_tile_scheduler
from ckbuilder.families.tiled.config import TiledConfig
from ckbuilder.families.tiled.stream_k import StreamK
from ckbuilder.index.dynamic import maximum, minimum
from ckbuilder.index.values import Expr, Value, ceil_div, upper_bound

_RASTER_GROUP = 8
_REVERSED_RASTER_GROUP = 32
"""Each phase of so many rows of tiles runs before the next, so that the launch ends with many short tiles."""
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv, "%": operator.mod}


class Grid(NamedTuple):
    scheduler: TileScheduler
    blocks: int
    stream_k: StreamK | None
    xcds: int
    """Those that get runs of adjacent tiles."""
    reverses_tiles: bool
    """Whether the last tile runs first, since the last phase of the stride has more taps than the first."""


def write_grid(program: Program, config: TiledConfig, splits: int = 1) -> Grid:
    """Adds the structs `TileGrid` and `Grid`, which `kernel_src/tiled/work_queue.hpp` explains."""
    product, k = config.product, config.product.a.cols.extent
    has_phases = config.has_uneven_k and product.groups is None
    reverses = has_phases and _in_batch(k, product.batches - 1) > _in_batch(k, 0)
    raster_group = _REVERSED_RASTER_GROUP if reverses else _RASTER_GROUP
    scheduler = write_tile_scheduler(program, product, config.tile_m, config.tile_n, splits, raster_group)

    blocks, stream_k, sizes = scheduler.blocks, None, {"whole_tiles": scheduler.blocks}
    if config.stream_k:
        k_tiles = maximum(ceil_div(upper_bound(k), config.tile_k), 1)
        stream_k = StreamK(scheduler.blocks, k_tiles, config.resident_blocks)
        names = "whole_tiles", "k_tiles", "share_k_tiles", "shared_k_tiles"
        sizes = {name: getattr(stream_k, name) for name in names}
        program.need_index(stream_k.shares * stream_k.share_k_tiles)
        blocks = stream_k.whole_tiles + stream_k.used_shares
    if config.persistent:
        blocks = minimum(blocks, config.resident_blocks)
    program.struct("Grid", sizes={"blocks": blocks, **sizes})
    # Runs of adjacent tiles would give some XCDs all the long phases.
    return Grid(scheduler, blocks, stream_k, 1 if has_phases else config.target.xcds, reverses)


def _in_batch(value: Value, batch: int) -> int:
    """A value that depends on nothing but the block's batch."""
    if not isinstance(value, Expr):
        return value
    return _OPERATORS[value.code](*(_in_batch(each, batch) for each in value.operands)) if value.operands else batch
