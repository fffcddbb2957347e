"""Binds `kernel_src/tile_order.hpp` to a product: which order, how many blocks, and a list's table."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_pointer
from ckbuilder.index.products import Product
from ckbuilder.index.values import Dynamic, Value, ceil_div, is_constant, most

_ORDERS = {None: "DenseOrder", "list": "TableOrder", "ragged_m": "RaggedRowsOrder", "ragged_k": "RaggedDepthOrder"}


class Order(NamedTuple):
    name: str
    blocks: int
    table: NDArray[np.int64] | None


def write_order(program: Program, product: Product, tile_m: int, tile_n: int, slices: int, band: int = 8) -> Order:
    """Add the struct `Shape`. The tile's sides are those of `product`, which may be transposed."""
    m, n, groups = most(product.e.rows.extent), most(product.e.cols.extent), product.groups
    if product.is_transposed:
        m, n, tile_m, tile_n = n, m, tile_n, tile_m
    rows, cols = ceil_div(m, tile_m), ceil_div(n, tile_n)
    constants = {"tile_rows": tile_m, "tile_cols": tile_n, "band": band, "sliced": not is_constant(slices, 1)}
    sizes: dict[str, Value] = {"batches": product.batches, "slices": slices}
    blocks, table, members = rows * cols * product.batches * slices, None, ""
    if groups and groups.table:
        counts = (np.array(groups.table.sizes, np.int64)[:, :2] + [tile_m - 1, tile_n - 1]) // [tile_m, tile_n]
        ends = np.cumsum(counts.prod(axis=1))
        table = np.column_stack([ends - counts.prod(axis=1), counts, *groups.table.columns])
        blocks = Dynamic(int(ends[-1]), "blocks")
        constants["table_width"] = table.shape[1]
        address = f"reinterpret_cast<const i64*>(p.address[{program.signature.workspace}])"
        members = f"static DEVICE const i64* table(const Parameters& p) {{ return {address}; }}"
    else:
        if groups and groups.ends:
            if groups.form == "ragged_m":
                rows = m // tile_m + product.batches + 1
                blocks = rows * cols if m else 0
            sizes["ragged_extent"] = groups.extents[groups.form[-1]]
            ends_at = f"{program.number(groups.ends.lead)} + i64(group) * {program.number(groups.ends.strides['g'])}"
            pointer = f"{write_pointer(program, groups.ends)} + ({ends_at})"
            members = f"static DEVICE const int* ends(const Parameters& p, int group) {{ return {pointer}; }}"
        sizes |= {"row_tiles": rows, "col_tiles": cols}
    program.struct("Shape", constants=constants, sizes={**sizes, "blocks": blocks}, members=members)
    return Order(_ORDERS[groups.form if groups else None], blocks, table)
