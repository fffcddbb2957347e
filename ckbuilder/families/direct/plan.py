"""Writes a block's configuration for `kernel_src/direct/convolution.hpp` or `direct/wgrad.hpp`, and launches it."""

import math
from collections.abc import Callable

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.common.mma import write_matrix_op
from ckbuilder.families.common.split_k import SplitK
from ckbuilder.families.direct.block import Block, Traffic
from ckbuilder.families.direct.views import Views, shared_place
from ckbuilder.index.products import Product
from ckbuilder.index.values import Expr, Value, derived, upper_bound
from ckbuilder.index.views import Dim, Side, View, along


def plan(block: Block, entry: str) -> Plan:
    writer = _Writer(block)
    return writer.gradient(entry) if block.tiling.layout.stencil.is_wgrad else writer.filter(entry)


class _Writer:
    """Collects the members of the kernel's `Config`, starting with those that both kernels have."""

    def __init__(self, block: Block) -> None:
        self.block, tiling, layout, shape = block, block.tiling, block.tiling.layout, block.shape
        self.layout, self.work, self.views = layout, layout.stencil.work, Views(layout)
        self.program = Program(self.work.signature, tiling.target)
        self.crew = derived(min(block.room, self.views.tiles), "crew", self.views.tiles)
        """The blocks of a team."""
        self.types = {"Parameters": "::Parameters", "Tile": "::Tile"}
        self.types["Op"] = write_matrix_op(self.program, tiling.instruction)
        self.constants = {
            **{name: getattr(shape, name) for name in ("m", "n", "buffers")},
            **{name: getattr(block, name) for name in ("column_parts", "depth_parts", "pixel_parts")},
            **{name: getattr(layout, name) for name in ("teams", "bundles", "pixels", "columns", "result_pitch")},
            **{name: getattr(layout.stencil, name) for name in ("chunks", "bundle_chunks")},
            **block.starts,
        }
        self.functions = [
            self._function("corner", layout.corner, layout.pixels),
            self._function("reach", layout.reach, layout.stencil.chunks),
        ]
        self.patch, self.results = self.views.patch(), self.views.results()
        self._box("Patch", self.patch, tiling.patch)
        self._box("Results", self.results, tiling.results)

    def filter(self, entry: str) -> Plan:
        self._box("Filters", self.views.filters(), None)
        self.types |= {"Terms": self._view("Terms", self.views.terms()), "Held": self.block.tiling.held.cpp}
        self.constants |= {"in_registers": self.block.shape.in_registers, "filter_pitch": self.layout.filter_pitch}
        return Plan((self._launch(entry, "PatchFilter", "direct/convolution.hpp"),))

    def gradient(self, entry: str) -> Plan:
        """Each block of a team stores a slice, and a second kernel sums those."""
        layout, work, window = self.layout, self.work, self.work.window
        taps = Side(tuple(Dim(axis.taps, {axis.filter: 1}) for axis in window.axes))
        weights = View(work.weight, along("g", window.groups) + along("k", window.k), taps + along("c", window.c))
        slices = SplitK(Product(self.results, self.patch, weights, 1, self.views.tiles), self.crew, work.signature)
        self.types["Slice"] = self._view("Slice", slices.partials(), math.gcd(window.c, 4))
        self.types["Pixels"] = self._view("Pixels", self.views.real_pixels())
        filters, filter_weights = layout.bundles * layout.span, layout.stencil.filter_weights
        self.constants |= {"filters": filters, "weights": filter_weights, "sum_pitch": layout.sum_pitch}
        self.constants |= {"planes": self.block.planes, "unrolled": self.block.unrolled}
        self.functions.append(self._function("sum_at", layout.sum_at, filters * filter_weights))
        first = self._launch(entry, "PatchGradient", "direct/wgrad.hpp")
        return slices.plan(first, self.block.tiling.target)

    def _function(self, name: str, function: Callable[[Value], Value], count: int) -> str:
        return f"static DEVICE int {name}(int i) {{ return {self.program.number(function(Expr('i', 0, count)))}; }}"

    def _view(self, name: str, view: View, vector: int = 1) -> str:
        return "::" + write_view(self.program, name, view, False, vector, False)

    def _box(self, name: str, view: View, traffic: Traffic | None) -> None:
        """What a `Mover` takes. With `traffic`, it moves once for each tile."""
        items = upper_bound(view.rows.extent)
        self.types[name] = "::" + self.program.struct(
            name,
            types={"View": self._view(f"{name}View", view, view.vector(False))},
            constants={
                "items": items,
                "width": upper_bound(view.cols.extent),
                "bytes": 2 * (traffic.elements if traffic else self.layout.filter_elements),
                "async": traffic is not None and traffic.is_async,
                "hoisted": traffic is not None and self.block.shape.hoisted,
            },
            members=self._function("at", lambda item: shared_place(view.rows, item), items),
        )

    def _shared_bytes(self) -> int:
        """A kernel that starts while another drains gives its blocks to the units that come free first. If they are to
        fill the device, each therefore asks for so much that no unit can take more than its share."""
        block, target = self.block, self.block.tiling.target
        is_filled = type(self.crew) is not int or self.crew == block.room
        # A patch that passes through registers needs the L1 cache, which is what shared memory leaves.
        can_spare = self.layout.stencil.is_wgrad or block.tiling.patch.is_async
        if target.has_dependent_launch and is_filled and can_spare:
            return max(block.shared_bytes, target.multiprocessor_shared_bytes // (block.resident + 1))
        return block.shared_bytes

    def _launch(self, entry: str, body: str, header: str) -> Launch:
        block, blocks = self.block, int(self.crew * self.layout.teams)
        self.program.struct(
            "Config",
            types=self.types,
            constants=self.constants,
            sizes={"tiles": self.views.tiles, "crew": self.crew},
            members="\n".join(self.functions),
        )
        made = self.program.finish(
            entry,
            f"{body}<Config>",
            [header],
            blocks,
            min_occupancy=block.resident,
            threads=block.threads,
            shared_bytes=self._shared_bytes(),
        )
        return Launch(*made, blocks)
