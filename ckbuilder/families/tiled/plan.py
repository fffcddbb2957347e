"""Generates the tiled kernel for a configuration, and the launches around it."""

from dataclasses import replace

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.common.gate import write_gate
from ckbuilder.families.common.mma import write_matrix_op
from ckbuilder.families.common.split_k import SplitK
from ckbuilder.families.common.tile_scheduler import write_tile_scheduler
from ckbuilder.families.gather.plan import IMAGE_TO_COLUMN, gather_launch
from ckbuilder.families.normalization.moments import TileMoments
from ckbuilder.families.normalization.partials import MOMENTS
from ckbuilder.families.tiled.config import TiledConfig, result_vector
from ckbuilder.index.products import Product
from ckbuilder.index.sums import Columns
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import Dynamic, is_constant, variable
from ckbuilder.index.work import Work


def plan_implicit(entry: str, config: TiledConfig, work: Work, splits: int) -> Plan:
    """The implicit GEMM: one launch, and with split-K the reduction."""
    signature = work.signature
    if is_constant(splits, 1):
        moments = TileMoments.of(work, config.product, config.tile_m, 0, pads_images=False)
        if moments is None or not _moments_per_pass(config):
            return _gemm(entry, config, config.product, signature, 1)
        return moments.after(_gemm(entry, config, config.product, signature, 1, moments), config.target)
    split_k = SplitK(config.product, splits, signature)
    (first,) = _gemm(entry, config, replace(config.product, e=split_k.partials()), signature, splits).launches
    return split_k.plan(first, config.target)


def _moments_per_pass(config: TiledConfig) -> int:
    """For how many of each lane's columns shared memory holds moments. 0 unless a lane keeps to the same columns."""
    vector = result_vector(config.product)
    if config.target.wave_size % (config.wave_tile[1] // vector):
        return 0
    fitting = config.shared_bytes // (MOMENTS * (config.threads + 4) * Element.FP32.bytes)
    return min(1 << fitting.bit_length() >> 1, vector)


def plan_explicit(entry: str, config: TiledConfig, columns: Columns, splits: int) -> Plan:
    """Image to column and a plain GEMM, for one chunk of pixels after another.

    Where the pixels are M, each chunk completes its own rows. Where they are K, as in backward weight, each chunk
    stores `splits` partials of its own, and one reduction at the end adds those of all chunks.
    """
    target, signature = config.target, columns.signature
    all_splits = splits * columns.count if columns.pixels_are_k else splits
    split_k = None if is_constant(all_splits, 1) else SplitK(config.product, all_splits, signature)
    columns_start = Dynamic(split_k.workspace_bytes, "partial_bytes") if split_k else 0
    launches: list[Launch] = []
    for chunk, (copy, product) in enumerate(columns.chunks(columns_start)):
        product = product.transposed() if config.product.is_transposed else product
        launches.append(gather_launch(IMAGE_TO_COLUMN, copy, signature, target))
        if split_k is None:
            launches += _gemm(entry, config, product, signature, 1).launches
            continue
        of_chunk = replace(split_k, product=product)
        first_split = Dynamic(chunk, "chunk_number") * splits if columns.pixels_are_k else 0
        partials = of_chunk.partials(variable("t.split", splits) + first_split)
        launches += _gemm(entry, config, replace(product, e=partials), signature, splits).launches
        if not columns.pixels_are_k:
            launches.append(of_chunk.reduction(target))
    if split_k and columns.pixels_are_k:
        launches.append(split_k.reduction(target))
    scratch = columns.tensor(columns_start)
    return Plan(tuple(launches), columns_start + scratch.span * scratch.element.bytes)


def _gemm(
    entry: str,
    config: TiledConfig,
    product: Product,
    signature: Signature,
    splits: int,
    moments: TileMoments | None = None,
) -> Plan:
    """One launch of `kernel_src/tiled/gemm.hpp`, with the configuration applied to this product."""
    config = replace(config, product=product)
    target, (loader_a, loader_b) = config.target, config.loaders
    program, element = Program(signature, target), product.a.tensor.element
    if config.instruction:
        op, op_header = write_matrix_op(program, config.instruction, bool(product.scales)), "common/mma.hpp"
    else:
        op, op_header = f"DotOp<{element.cpp}, {config.dot or 'NoDot'}>", "common/dot.hpp"
    scheduler = write_tile_scheduler(program, product, config.tile_m, config.tile_n, splits)
    k = product.a.cols.extent
    types = {
        "Parameters": "::Parameters",
        "Tile": "::Tile",
        "TileGrid": "::TileGrid",
        "Scheduler": scheduler.name,
        "Op": op,
        "Visitor": "NoVisitor",
        "A": write_view(program, "ViewA", product.a, product.a.along_rows, product.a.width, element),
        "B": write_view(program, "ViewB", product.b, product.b.along_rows, product.b.width, element),
        "E": write_view(program, "ViewE", product.e, False, result_vector(product), element),
        "Gate": write_gate(program, product.gate, result_vector(product)),
    }
    for name, scales in zip(("ScalesA", "ScalesB"), product.scales, strict=False):
        types[name] = write_view(program, f"View{name}", scales, False, 1, element)
    b_is_ocp = bool(product.groups and product.groups.scales and product.groups.scales.b_is_ocp)
    constants = {
        "tile_m": config.tile_m,
        "tile_n": config.tile_n,
        "tile_k": config.tile_k,
        "waves_m": config.waves[0],
        "waves_n": config.waves[1],
        **config.pipeline._asdict(),
        "interwave": config.interwave,
        # At a branch, AMD's compiler loses count of the loads in flight and waits for all of them.
        "branch_free": target.compiler == "amdgpu",
        "has_k_residue": type(k) is not int or k % config.tile_k != 0,
        "transpose_a": loader_a.transposes,
        "transpose_b": loader_b.transposes,
        "async_a": loader_a.is_async,
        "async_b": loader_b.is_async,
        "uniform_guards_a": loader_a.uniform_guards,
        "uniform_guards_b": loader_b.uniform_guards,
        "block_scales": bool(product.scales),
        "ocp_as_fnuz_a": b_is_ocp and product.is_transposed,
        "ocp_as_fnuz_b": b_is_ocp and not product.is_transposed,
        "by_quarters": config.by_quarters,
        "shuffle_height": config.shuffle_height,
        "shuffle_padding": config.shuffle_padding,
        "xcds": target.xcds,
        "swap_ab": product.is_transposed,
    }
    headers = [op_header, "tiled/dma_loop.hpp" if config.pipeline.dma else "tiled/gemm.hpp"]
    if moments:
        types["TileMoments"] = write_view(program, "ViewMoments", moments.view, False, 1, Element.FP32)
        types["Visitor"], constants["moments_per_pass"] = "TiledMoments<Config>", _moments_per_pass(config)
        headers.append("tiled/moments.hpp")
    program.struct("Config", types=types, constants=constants)
    kernel, parameters = program.finish(
        entry,
        "TiledGemm<Config>",
        headers,
        scheduler.blocks,
        min_occupancy=config.min_occupancy,
        threads=config.threads,
        shared_bytes=config.shared_bytes,
    )
    table_bytes = 0 if scheduler.table is None else scheduler.table.nbytes
    return Plan((Launch(kernel, parameters, scheduler.blocks),), table_bytes, scheduler.table)
