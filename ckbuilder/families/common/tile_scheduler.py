"""Binds `kernel_src/common/tile_scheduler.hpp` to a product: which scheduler, how many blocks, and a list's table."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_pointer
from ckbuilder.index.products import Product
from ckbuilder.index.tensors import Tensor
from ckbuilder.index.values import Dynamic, Value, ceil_div, is_constant, upper_bound
from ckbuilder.index.work import Table

_SCHEDULERS = {
    None: "DenseScheduler",
    "list": "ListScheduler",
    "ragged_m": "RaggedMScheduler",
    "ragged_k": "RaggedKScheduler",
}


class TileScheduler(NamedTuple):
    name: str
    """The C++ type."""
    blocks: int
    table: NDArray[np.int64] | None


def write_tile_scheduler(
    program: Program, product: Product, tile_m: int, tile_n: int, splits: int, raster_group: int = 8
) -> TileScheduler:
    """Adds the struct `TileGrid`. The tile's sides are those of `product`, which may be the problem's transpose."""
    m, n, groups = upper_bound(product.e.rows.extent), upper_bound(product.e.cols.extent), product.groups
    if product.is_transposed:
        m, n, tile_m, tile_n = n, m, tile_n, tile_m
    constants = {
        "tile_rows": tile_m,
        "tile_cols": tile_n,
        "raster_group": raster_group,
        "is_split": not is_constant(splits, 1),
    }
    sizes: dict[str, Value] = {"batches": product.batches, "splits": splits}
    row_tiles, col_tiles = ceil_div(m, tile_m), ceil_div(n, tile_n)
    blocks, table, members = row_tiles * col_tiles * product.batches * splits, None, ""
    if groups and groups.table:
        table, blocks = _list_table(groups.table, tile_m, tile_n)
        constants["table_width"] = table.shape[1]
        address = f"reinterpret_cast<const i64*>(p.address[{program.signature.workspace}])"
        members = f"static DEVICE const i64* table(const Parameters& p) {{ return {address}; }}"
    else:
        if groups and groups.ends:
            if groups.form == "ragged_m":  # Each group, and the rows that belong to none, may end in a partial tile.
                row_tiles = m // tile_m + product.batches + 1
                blocks = row_tiles * col_tiles if m else 0
            sizes["ragged_extent"] = groups.extents[groups.form[-1]]
            members = _write_ends(program, groups.ends)
        sizes |= {"row_tiles": row_tiles, "col_tiles": col_tiles}
    program.struct("TileGrid", constants=constants, sizes={**sizes, "blocks": blocks}, members=members)
    return TileScheduler(_SCHEDULERS[groups.form if groups else None], blocks, table)


def _list_table(table: Table, tile_m: int, tile_n: int) -> tuple[NDArray[np.int64], int]:
    """The table with each group's first block and its counts of tiles in front, and the count of all blocks."""
    tiles = (np.array(table.sizes, np.int64)[:, :2] + [tile_m - 1, tile_n - 1]) // [tile_m, tile_n]
    blocks = tiles.prod(axis=1)
    ends = np.cumsum(blocks)
    return np.column_stack([ends - blocks, tiles, *table.columns]), Dynamic(int(ends[-1]), "blocks")


def _write_ends(program: Program, ends: Tensor) -> str:
    """The function that gives the address of a group's entry in `offsets`."""
    offset = f"{program.number(ends.lead)} + i64(group) * {program.number(ends.strides['g'])}"
    pointer = f"{write_pointer(program, ends)} + ({offset})"
    return f"static DEVICE const int* ends(const Parameters& p, int group) {{ return {pointer}; }}"
