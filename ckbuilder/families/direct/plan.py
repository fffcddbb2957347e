"""Generates `kernel_src/direct/convolution.hpp` or `direct/wgrad.hpp` for a configuration, and its launches."""

import math
from collections.abc import Callable
from functools import partial

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.common.mma import write_matrix_op
from ckbuilder.families.common.split_k import SplitK
from ckbuilder.families.direct.config import DirectConfig, TileTransfer
from ckbuilder.families.direct.views import PatchViews, shared_offset
from ckbuilder.index.dynamic import minimum
from ckbuilder.index.products import Product
from ckbuilder.index.values import Expr, Value, upper_bound
from ckbuilder.index.views import Dim, Side, View, along


def plan_convolution(entry: str, config: DirectConfig) -> Plan:
    """Forward or backward data, in one launch."""
    writer, layout = _ConfigWriter(config), config.layout
    writer.add_copy("Filters", writer.views.filters(), layout.filter_elements)
    writer.add_view("FilterMatrix", writer.views.filter_matrix())
    writer.types |= {"Staged": config.tiling.staged_element.cpp, "Visitor": "NoVisitor"}
    writer.constants |= {
        "filters_in_registers": config.schedule.filters_in_registers,
        "filter_pitch": layout.filter_pitch,
    }
    return Plan((writer.launch(entry, "DirectConvolution", "direct/convolution.hpp"),))


def plan_wgrad(entry: str, config: DirectConfig) -> Plan:
    """Backward weight is split-K over the pixels: each block of a channel tile stores one partial."""
    writer, stencil, layout = _ConfigWriter(config), config.stencil, config.layout
    filters = along("g", stencil.groups) + along("k", stencil.result_channels)
    taps = Side(tuple(Dim(size, {axis: 1}) for axis, size in stencil.filter_size.items()))
    weights = View(stencil.weight, filters, taps + along("c", stencil.source_channels))
    product = Product(writer.results, writer.patch, weights, 1, writer.views.pixel_tiles)
    split_k = SplitK(product, writer.blocks_per_channel_tile, stencil.signature)

    # Only the channels of one tap are adjacent both in the partials and in shared memory.
    writer.add_view("Partials", split_k.partials(), vector=math.gcd(stencil.source_channels, 4))
    writer.add_view("PixelMask", writer.views.pixel_mask())
    writer.add_function("weight_offset", layout.weight_offset, layout.tile_channels * stencil.weights_per_filter)
    writer.constants |= {
        "filters": layout.tile_channels,
        "weights_per_filter": stencil.weights_per_filter,
        "reduction_pitch": layout.reduction_pitch,
        "reduction_buffers": config.reduction_buffers,
        "unrolls_passes": config.unrolls_passes,
    }
    return split_k.plan(writer.launch(entry, "DirectWgrad", "direct/wgrad.hpp"), config.target)


class _ConfigWriter:
    """Collects the members of the generated `Config`. It starts with those that both kernels have."""

    def __init__(self, config: DirectConfig) -> None:
        stencil, layout, tiling, schedule = config.stencil, config.layout, config.tiling, config.schedule
        self._config, self._program = config, Program(stencil.signature, config.target)
        self.views = views = PatchViews(layout)
        self.blocks_per_channel_tile = minimum(config.max_blocks_per_channel_tile, views.pixel_tiles)

        self._program.macros["CK_ELEMENT_BYTES"] = str(stencil.element_bytes)
        op = write_matrix_op(self._program, tiling.instruction)
        self.types = {"Parameters": "::Parameters", "Tile": "::Tile", "Op": op}
        self.constants = {
            "m": schedule.m,
            "n": schedule.n,
            "stages": schedule.stages,
            "waves_n": config.waves_n,
            "waves_window": config.waves_window,
            "waves_pixels": config.waves_pixels,
            "channel_tiles": layout.channel_tiles,
            "gemms": layout.gemms,
            "pixels": layout.pixels,
            "columns": layout.columns,
            "result_pitch": layout.result_pitch,
            "window_chunks": stencil.window_chunks,
            "chunks_per_tap": stencil.chunks_per_tap,
            **config.shared_offsets,
        }
        self._functions: list[str] = []
        self.add_function("window_offset", layout.window_offset, layout.pixels)
        self.add_function("chunk_offset", layout.chunk_offset, stencil.window_chunks)
        self.patch, self.results = views.patch(), views.results()
        self._add_transfer("Patch", self.patch, tiling.patch)
        self._add_transfer("Results", self.results, tiling.results)

    def add_function(self, name: str, function: Callable[[Value], Value], count: int) -> None:
        """Adds a function of an index below `count`."""
        self._functions.append(self._function_source(name, function, count))

    def add_view(self, name: str, view: View, vector: int = 1) -> None:
        self.types[name] = self._write_view(name, view, vector)

    def add_copy(
        self, name: str, view: View, shared_elements: int, *, is_async: bool = False, hoisted: bool = False
    ) -> None:
        """Adds the description that `TileCopy` of `direct/patch.hpp` takes."""
        chunks = upper_bound(view.rows.extent)
        self.types[name] = "::" + self._program.struct(
            name,
            types={"View": self._write_view(f"{name}View", view, view.vector(False))},
            constants={
                "chunks": chunks,
                "width": upper_bound(view.cols.extent),
                "stage_bytes": self._config.stencil.element_bytes * shared_elements,
                "async": is_async,
                "rounds_to_tf32": self._config.tiling.rounds_to_tf32,
                "hoisted": hoisted,
            },
            members=self._function_source("shared_offset", partial(shared_offset, view), chunks),
        )

    def _add_transfer(self, name: str, view: View, transfer: TileTransfer) -> None:
        hoisted = self._config.schedule.hoisted
        self.add_copy(name, view, transfer.shared_elements, is_async=transfer.is_async, hoisted=hoisted)

    def _write_view(self, name: str, view: View, vector: int) -> str:
        return "::" + write_view(self._program, name, view, along_rows=False, vector=vector, operands=Element.FP32)

    def _function_source(self, name: str, function: Callable[[Value], Value], count: int) -> str:
        return f"static DEVICE int {name}(int i) {{ return {self._program.number(function(Expr('i', 0, count)))}; }}"

    def launch(self, entry: str, kernel_struct: str, header: str) -> Launch:
        config = self._config
        blocks = self.blocks_per_channel_tile * config.layout.channel_tiles
        sizes = {"pixel_tiles": self.views.pixel_tiles, "blocks_per_channel_tile": self.blocks_per_channel_tile}
        members = "\n".join(self._functions)
        self._program.struct("Config", types=self.types, constants=self.constants, sizes=sizes, members=members)
        kernel, parameters = self._program.finish(
            entry,
            f"{kernel_struct}<Config>",
            [header],
            blocks,
            min_occupancy=config.occupancy,
            threads=config.threads,
            shared_bytes=_requested_shared_bytes(config, self.blocks_per_channel_tile),
        )
        return Launch(kernel, parameters, blocks)


def _requested_shared_bytes(config: DirectConfig, blocks_per_channel_tile: int) -> int:
    """The shared memory that the kernel needs, or more where that spreads its blocks evenly.

    Under programmatic dependent launch, blocks crowd onto the SMs that the previous kernel leaves first. Persistent
    blocks that are meant to fill the device therefore ask for so much that no SM can take more than `occupancy`.
    """
    target, patch = config.target, config.tiling.patch
    is_open = type(blocks_per_channel_tile) is not int
    may_fill_device = is_open or blocks_per_channel_tile == config.max_blocks_per_channel_tile
    # L1 is what shared memory leaves over, and a convolution whose patch passes through registers depends on it.
    can_spare_l1 = config.stencil.is_wgrad or patch.is_async
    if target.has_dependent_launch and may_fill_device and can_spare_l1:
        return max(config.shared_bytes, target.multiprocessor_shared_bytes // (config.occupancy + 1))
    return config.shared_bytes
