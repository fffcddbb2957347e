"""Generates the two kernels of `kernel_src/direct/sliced.hpp` for a configuration, and their launches."""

import math

from ckbuilder.families.base import Plan
from ckbuilder.families.direct.geometry import ATOM, CHUNK_BYTES
from ckbuilder.families.direct.sliced_config import SlicedConfig
from ckbuilder.families.direct.writer import ConfigWriter
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import ceil_div, round_up
from ckbuilder.index.views import View, along

PACKING_KERNEL = "DevicePackFilters"
_PACKING_THREADS = 256
_HEADER = "direct/sliced.hpp"


def plan_sliced(entry: str, config: SlicedConfig) -> Plan:
    stencil, layout, target, instruction = config.stencil, config.layout, config.target, config.tiling.instruction
    packed = stencil.signature.scratch(stencil.weight.tensor.element, {"i": config.packed_elements}, 0)
    lane_columns = config.n * (8 if instruction.lanes.startswith("Rdna") else 4)
    column_run = math.gcd(lane_columns, max(CHUNK_BYTES // stencil.result.tensor.element.bytes, 4))

    packing, main = writers = ConfigWriter(config.tiling), ConfigWriter(config.tiling)
    for writer in writers:
        writer.constants |= {"n": config.n, "waves_n": config.waves_n, "column_run": column_run}
        writer.add_view("Packed", View(Operand(packed), along("i", config.packed_elements)))
        writer.add_view("FilterMatrix", writer.views.filter_matrix())

    fragments = config.packed_elements // (ATOM * layout.step_k)
    lanes = ATOM if instruction.lanes == "Rdna3" else target.wave_size  # Its two halves hold the same fragments.
    blocks = ceil_div(fragments * lanes, _PACKING_THREADS)
    first = packing.finish(PACKING_KERNEL, "PackFilters", _HEADER, blocks, {}, threads=_PACKING_THREADS, shared_bytes=0)

    results = main.views.result_matrix()
    main.add_patch()
    main.add_view("Results", results, math.gcd(results.vector(False), column_run))
    main.add_view("WindowMatrix", main.views.window_matrix())
    main.types["Visitor"] = "NoVisitor"
    main.constants |= {
        "m": config.m,
        "stages": config.stages,
        "filter_sets": config.filter_sets,
        "rows_ahead": config.rows_ahead,
        "has_phases": stencil.phases > 1,
        "xcds": target.xcds,
    }
    second = main.finish(
        entry,
        "SlicedConvolution",
        _HEADER,
        main.views.pixel_tiles * layout.channel_tiles,
        {"pixel_tiles": main.views.pixel_tiles},
        min_occupancy=config.min_occupancy,
        threads=config.threads,
        shared_bytes=config.shared_bytes,
    )
    return Plan((first, second), round_up(config.packed_elements * stencil.element_bytes, 256))
