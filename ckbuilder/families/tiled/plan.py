"""Generates the tiled kernel for a configuration, and the launches around it."""

from dataclasses import replace

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.common.gate import write_gate
from ckbuilder.families.common.mma import write_matrix_op
from ckbuilder.families.common.split_k import SplitK
from ckbuilder.families.gather.plan import IMAGE_TO_COLUMN, gather_launch
from ckbuilder.families.normalization.moments import TileMoments
from ckbuilder.families.normalization.partials import MOMENTS
from ckbuilder.families.tiled.config import TiledConfig, result_vector
from ckbuilder.families.tiled.grid import write_grid
from ckbuilder.families.tiled.stream_k import FIXUP_KERNEL, StreamK
from ckbuilder.index.products import Product
from ckbuilder.index.sums import Columns
from ckbuilder.index.tensors import Operand, Signature
from ckbuilder.index.values import Dynamic, Value, ceil_div, is_constant, multiple, variable
from ckbuilder.index.views import View, along
from ckbuilder.index.work import Work

_FIXUP_THREADS = 256


def plan_implicit(entry: str, config: TiledConfig, work: Work, splits: int) -> Plan:
    """The implicit GEMM: one launch, and with split-K or Stream-K a second that adds the partial results."""
    signature = work.signature
    if is_constant(splits, 1):
        moments = TileMoments.of(work, config.product, config.tile_m, 0, pads_images=False)
        with_moments = replace(config, has_moments=True)
        if moments is None or not _moments_per_pass(with_moments):
            return _gemm(entry, config, config.product, signature, 1)
        return moments.after(_gemm(entry, with_moments, config.product, signature, 1, moments), config.target)
    split_k = SplitK(config.product, splits, signature, usual_count=int(splits))
    (first,) = _gemm(entry, config, replace(config.product, e=split_k.partials()), signature, splits).launches
    return split_k.plan(first, config.target)


def _moments_per_pass(config: TiledConfig) -> int:
    """For how many of each lane's columns shared memory holds moments. 0 unless a lane keeps to the same columns."""
    vector = result_vector(config.product)
    if config.target.wave_size % (config.wave_tile[1] // vector):
        return 0
    fitting = config.epilogue_bytes // (MOMENTS * (config.threads + 4) * Element.FP32.bytes)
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
    """A launch of `kernel_src/tiled/gemm.hpp` with the configuration applied to this product, and any fix-up."""
    config = replace(config, product=product)
    target, (loader_a, loader_b) = config.target, config.loaders
    program, element = Program(signature, target), product.a.tensor.element
    if config.instruction:
        op, op_header = write_matrix_op(program, config.instruction, bool(product.scales)), "common/mma.hpp"
    else:
        op, op_header = f"DotOp<{element.cpp}, {config.dot or 'NoDot'}>", "common/dot.hpp"
    scheduler, blocks, stream_k, xcds, reverses_tiles = write_grid(program, config, splits)
    types = {
        "Parameters": "::Parameters",
        "Tile": "::Tile",
        "TileGrid": "::TileGrid",
        "Grid": "::Grid",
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
    if stream_k:
        types["Partials"] = _write_partials(program, config, stream_k)
    b_is_ocp = bool(product.groups and product.groups.scales and product.groups.scales.b_is_ocp)
    constants = {
        "tile_m": config.tile_m,
        "tile_n": config.tile_n,
        "tile_k": config.tile_k,
        "waves_m": config.waves[0],
        "waves_n": config.waves[1],
        **config.pipeline._asdict(),
        "multistage": config.multistage,
        "interwave": config.interwave,
        "persistent": config.persistent,
        "overlaps_tiles": config.overlaps_tiles,
        "stream_k": bool(stream_k),
        # At a branch, AMD's compiler loses count of the loads in flight and waits for all of them.
        "branch_free": target.compiler == "amdgpu",
        "has_m_residue": _has_residue(product.a.rows.extent, config.tile_m),
        "has_n_residue": _has_residue(product.b.rows.extent, config.tile_n),
        "has_k_residue": _has_residue(product.a.cols.extent, config.tile_k),
        "line_stride_a": config.line_stride(product.a),
        "line_stride_b": config.line_stride(product.b),
        "streams_weights": config.streams_weights,
        "transpose_a": loader_a.transposes,
        "transpose_b": loader_b.transposes,
        "async_a": loader_a.is_async,
        "async_b": loader_b.is_async,
        "bypass_l1_a": config.bypasses_l1(product.a),
        "bypass_l1_b": config.bypasses_l1(product.b),
        "masked_taps_a": loader_a.masked_taps,
        "masked_taps_b": loader_b.masked_taps,
        "loads_per_tap_a": loader_a.loads_per_tap,
        "loads_per_tap_b": loader_b.loads_per_tap,
        "block_scales": bool(product.scales),
        "ocp_as_fnuz_a": b_is_ocp and product.is_transposed,
        "ocp_as_fnuz_b": b_is_ocp and not product.is_transposed,
        "by_quarters": config.by_quarters,
        "shuffle_height": config.shuffle_height,
        "rounds_first": config.rounds_first,
        "xcds": xcds,
        "reverses_tiles": reverses_tiles,
        "swap_ab": product.is_transposed,
    }
    main_loop = "dma_loop" if config.pipeline.dma else "multistage_loop" if config.multistage else "gemm"
    headers = [op_header, f"tiled/{main_loop}.hpp"]
    if moments:
        types["TileMoments"] = write_view(program, "ViewMoments", moments.view, False, 1, Element.FP32)
        types["Visitor"], constants["moments_per_pass"] = "TiledMoments<Config>", _moments_per_pass(config)
        headers.append("tiled/moments.hpp")
    program.struct("Config", types=types, constants=constants)
    kernel, parameters = program.finish(
        entry,
        "TiledGemm<Config>",
        headers,
        blocks,
        min_occupancy=config.min_occupancy,
        threads=config.threads,
        shared_bytes=config.shared_bytes,
    )
    launch = Launch(kernel, parameters, blocks)
    if stream_k:
        partial_bytes = stream_k.slots * config.tile_m * config.tile_n * config.accumulator_bytes
        return Plan((launch, _fixup(config, signature)), partial_bytes)
    return Plan((launch,), 0 if scheduler.table is None else scheduler.table.nbytes, scheduler.table)


def _has_residue(extent: Value, tile: int) -> bool:
    factor = multiple(extent)
    return type(factor) is not int or factor % tile != 0


def _write_partials(program: Program, config: TiledConfig, stream_k: StreamK) -> str:
    element, count = config.product.a.tensor.element, stream_k.slots * config.tile_m * config.tile_n
    slots = View(Operand(program.signature.scratch(element.accumulator, {"i": count})), along("i", count))
    return write_view(program, "ViewPartials", slots, True, 1, element)


def _fixup(config: TiledConfig, signature: Signature) -> Launch:
    """Stream-K's second launch."""
    product, program, vector = config.product, Program(signature, config.target), result_vector(config.product)
    stream_k = write_grid(program, config).stream_k
    assert stream_k is not None
    types = {name: f"::{name}" for name in ("Parameters", "Tile", "TileGrid", "Grid")}
    types["E"] = write_view(program, "ViewE", product.e, False, vector, product.a.tensor.element)
    types["Partials"] = _write_partials(program, config, stream_k)
    constants = {"tile_m": config.tile_m, "tile_n": config.tile_n, "swap_ab": product.is_transposed}
    program.struct("Config", types=types, constants=constants)
    blocks = ceil_div(stream_k.shared_tiles * (config.tile_m * config.tile_n // vector), _FIXUP_THREADS)
    kernel, parameters = program.finish(
        FIXUP_KERNEL, "StreamKFixup<Config>", ["tiled/stream_k.hpp"], blocks, threads=_FIXUP_THREADS, shared_bytes=0
    )
    return Launch(kernel, parameters, blocks)
