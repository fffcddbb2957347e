"""Generates `kernel_src/direct/convolution.hpp` or `direct/wgrad.hpp` for a configuration, and its launches."""

import math
from dataclasses import replace

from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.common.split_k import SplitK
from ckbuilder.families.direct.config import DirectConfig
from ckbuilder.families.direct.writer import ConfigWriter
from ckbuilder.index.dynamic import minimum
from ckbuilder.index.products import Product
from ckbuilder.index.views import Dim, Side, View, along


def plan_convolution(entry: str, config: DirectConfig) -> Plan:
    """Forward or backward data, in one launch."""
    writer, layout = _PersistentWriter(config), config.layout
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
    writer, stencil, layout = _PersistentWriter(config), config.stencil, config.layout
    filters = along("g", stencil.groups) + along("k", stencil.result_channels)
    taps = Side(tuple(Dim(size, {axis: 1}) for axis, size in stencil.filter_size.items()))
    weights = View(stencil.weight, filters, taps + along("c", stencil.source_channels))
    product = Product(writer.results, writer.patch, weights, 1, writer.views.pixel_tiles)
    split_k = SplitK(product, writer.blocks_per_channel_tile, stencil.signature)

    partials, slice_weights = split_k.partials(), stencil.filter_taps * stencil.slice_channels
    if stencil.is_sliced:  # A block has only its slice of each tap's channels.
        first = writer.views.first_in_slice
        dims = Dim(stencil.filter_taps, {"n": stencil.source_channels}), Dim(stencil.slice_channels, {"n": 1, "c": 1})
        origin = {**partials.origin, "n": first, "c": first}
        partials = replace(partials, cols=Side(dims), origin=origin, bounds={"c": stencil.source_channels})
    # Only the channels of one tap are adjacent both in the partials and in shared memory.
    writer.add_view("Partials", partials, vector=math.gcd(stencil.source_channels, 4))
    writer.add_view("PixelMask", writer.views.pixel_mask())
    writer.add_function("weight_offset", layout.weight_offset, layout.tile_channels * slice_weights)
    writer.constants |= {
        "filters": layout.tile_channels,
        "weights_per_filter": slice_weights,
        "reduction_pitch": layout.reduction_pitch,
        "reduction_buffers": config.reduction_buffers,
        "unrolls_passes": config.unrolls_passes,
    }
    return split_k.plan(writer.launch(entry, "DirectWgrad", "direct/wgrad.hpp"), config.target)


class _PersistentWriter(ConfigWriter):
    """It starts with the members that both kernels have."""

    def __init__(self, config: DirectConfig) -> None:
        super().__init__(config.tiling)
        self._config, layout, schedule, results = config, config.layout, config.schedule, config.tiling.results
        self.blocks_per_channel_tile = minimum(config.max_blocks_per_channel_tile, self.views.pixel_tiles)
        self.constants |= {
            "m": schedule.m,
            "n": schedule.n,
            "stages": schedule.stages,
            "waves_n": config.waves_n,
            "waves_window": config.waves_window,
            "waves_pixels": config.waves_pixels,
            "gemms": layout.gemms,
            "result_pitch": layout.result_pitch,
            "chunks_per_tap": config.stencil.chunks_per_tap,
            **config.shared_offsets,
        }
        self.patch, self.results = self.add_patch(hoisted=schedule.hoisted), self.views.results()
        self.add_copy(
            "Results", self.results, results.shared_elements, is_async=results.is_async, hoisted=schedule.hoisted
        )

    def launch(self, entry: str, kernel_struct: str, header: str) -> Launch:
        config = self._config
        return self.finish(
            entry,
            kernel_struct,
            header,
            self.blocks_per_channel_tile * config.blocks_per_pixel_tile,
            {"pixel_tiles": self.views.pixel_tiles, "blocks_per_channel_tile": self.blocks_per_channel_tile},
            min_occupancy=config.occupancy,
            threads=config.threads,
            shared_bytes=_requested_shared_bytes(config, self.blocks_per_channel_tile),
        )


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
