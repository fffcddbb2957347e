"""The launches of a `Tiling`: its own kernel, and the copies and sums around it."""

from dataclasses import replace

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.parts.gather import IMAGE_TO_COLUMN, SUM_SLICES, gather_launch
from ckbuilder.families.parts.mma import write_matrix_op
from ckbuilder.families.parts.order import write_order
from ckbuilder.families.parts.tiling import Tiling
from ckbuilder.index.products import Product
from ckbuilder.index.sums import Columns, Slices
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import Dynamic, Value, is_constant, variable


def _write_op(program: Program, tiling: Tiling) -> tuple[str, str]:
    """The C++ type that multiplies fragments, and its header."""
    element, instruction = tiling.product.a.tensor.element, tiling.instruction
    if instruction is None:
        return f"DotProducts<{element.cpp}, {tiling.dot or 'NoDot'}>", "dot.hpp"
    return write_matrix_op(program, instruction), "matrix.hpp"


def _multiply(entry: str, tiling: Tiling, signature: Signature, slices: int) -> Plan:
    product, pipeline, (a, b) = tiling.product, tiling.loop, tiling.loaders
    program, is_integer = Program(signature, tiling.target), product.a.tensor.element.is_integer
    op, header = _write_op(program, tiling)
    order = write_order(program, product, tiling.tile_m, tiling.tile_n, slices)
    depth = product.a.cols.extent
    types = {
        "Parameters": "::Parameters",
        "Tile": "::Tile",
        "Shape": "::Shape",
        "Order": order.name,
        "Op": op,
        "A": write_view(program, "ViewA", product.a, product.a.along_rows, product.a.width, is_integer),
        "B": write_view(program, "ViewB", product.b, product.b.along_rows, product.b.width, is_integer),
        "E": write_view(program, "ViewE", product.e, False, product.e.vector(False), is_integer),
    }
    constants = {
        "tile_m": tiling.tile_m,
        "tile_n": tiling.tile_n,
        "tile_k": tiling.tile_k,
        "waves_m": tiling.waves[0],
        "waves_n": tiling.waves[1],
        **pipeline._asdict(),
        "interwave": tiling.interwave,
        "branch_free": tiling.target.is_amd,
        "ragged_k": type(depth) is not int or depth % tiling.tile_k != 0,
        "turn_a": a.turned,
        "turn_b": b.turned,
        "async_a": a.is_async,
        "async_b": b.is_async,
        "shuffle_height": tiling.shuffle_height,
        "shuffle_padding": tiling.shuffle_padding,
        "dies": tiling.target.dies,
        "transposed": product.is_transposed,
    }
    program.struct("Config", types=types, constants=constants)
    made = program.finish(
        entry,
        "TiledGemm<Config>",
        [header, "tiled_gemm.hpp"],
        order.blocks,
        blocks_per_unit=tiling.least_resident,
        threads=tiling.threads,
        shared_bytes=tiling.shared_bytes,
    )
    return Plan((Launch(*made, int(order.blocks)),), 0 if order.table is None else order.table.nbytes, order.table)


def plan_tiled(entry: str, tiling: Tiling, signature: Signature, slices: int, columns: Columns | None) -> Plan:
    """`columns` asks for the explicit algorithm. Where its chunks split the reduction, each has `slices` of its own."""
    target, whole = tiling.target, tiling.product
    chunks = columns.count if columns and columns.pixels_are_depth else 1
    parts = None if is_constant(slices * chunks, 1) else Slices(whole, slices * chunks, signature)

    def multiply(product: Product, first_slice: Value) -> tuple[Launch, ...]:
        if parts is None:
            return _multiply(entry, replace(tiling, product=product), signature, 1).launches
        writer = replace(parts, product=product).writer(variable("t.slice", slices) + first_slice)
        return _multiply(entry, replace(tiling, product=replace(product, e=writer)), signature, slices).launches

    def total(product: Product) -> tuple[Launch, ...]:
        return (gather_launch(SUM_SLICES, replace(parts, product=product).total(), signature, target),) if parts else ()

    if columns is None:
        return Plan(multiply(whole, 0) + total(whole), parts.bytes) if parts else _multiply(entry, tiling, signature, 1)
    start = Dynamic(parts.bytes, "slice_bytes") if parts else 0
    launches: list[Launch] = []
    for chunk, (copy, product) in enumerate(columns.steps(start)):
        product = product.transposed() if whole.is_transposed else product
        launches.append(gather_launch(IMAGE_TO_COLUMN, copy, signature, target))
        if columns.pixels_are_depth:
            launches += multiply(product, Dynamic(chunk, "chunk_number") * slices)
        else:
            launches += multiply(product, 0) + total(product)
    if columns.pixels_are_depth:
        launches += total(whole)
    scratch = columns.tensor(start)
    return Plan(tuple(launches), int(start) + scratch.span * scratch.element.bytes)
