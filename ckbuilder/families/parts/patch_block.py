"""How a block works on a patch: its waves, memory and cost, and the launches of `kernel_src/patch_*.hpp`."""

import math
from dataclasses import dataclass
from functools import cached_property

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.parts.estimates import SIMDS, resident_blocks
from ckbuilder.families.parts.gather import SUM_SLICES, gather_launch
from ckbuilder.families.parts.patch import CHUNK, SIDE, Box, Layout, shared_place
from ckbuilder.families.parts.tiled_plan import write_matrix_op
from ckbuilder.index.sums import Sum
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import Expr, Value, ceil_div, derived, most, product, round_up, variable
from ckbuilder.index.views import Side, View, along
from ckbuilder.targets import MatrixInstruction, Target


@dataclass(frozen=True)
class Block:
    layout: Layout
    target: Target
    instruction: MatrixInstruction
    waves: int
    m: int
    """Instructions of a wave along the pixels or, in backward weight, along the depth."""
    n: int
    """And along the columns."""
    buffers: int
    in_registers: bool = False
    """Where the filters stay."""
    hoisted: bool = False
    """Whether threads keep their items' places from tile to tile."""

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave

    @cached_property
    def parts(self) -> tuple[int, int, int]:
        """Into how many the waves cut a bundle's columns, depth and pixels."""
        layout = self.layout
        columns = ceil_div(layout.columns, SIDE * self.n)
        depth = ceil_div(layout.stencil.chunks * CHUNK, SIDE * self.m) if layout.stencil.is_gradient else 1
        return columns, depth, self.waves // (layout.bundles * columns * depth)

    def is_async(self, box: Box) -> bool:
        return not self.target.is_amd and box.vector > 1 and box.view.operand.formula is None

    @property
    def held(self) -> Element:
        """What a result waits as, in shared memory."""
        result = self.layout.stencil.result
        return result.tensor.element if result.formula is None and result.tensor.element.bytes == 2 else Element.FP32

    @property
    def feeds(self) -> tuple[Box, ...]:
        return (self.layout.patch, self.layout.results) if self.layout.stencil.is_gradient else (self.layout.patch,)

    @cached_property
    def memory(self) -> dict[str, int]:
        """Where things start in shared memory, and its `end`. The patches come first."""
        layout = self.layout
        ends = [2 * box.elements * (self.buffers if self.is_async(box) else 1) for box in self.feeds]
        filters = layout.filter_elements
        if layout.stencil.is_gradient:
            return {"results_at": ends[0], "zeros_at": sum(ends), "end": max(sum(ends) + 16, 4 * filters)}
        results_end = ends[0] + layout.results.elements * self.held.bytes
        filters_at = ends[0] if self.in_registers else results_end
        return {"results_at": ends[0], "filters_at": filters_at, "end": max(results_end, filters_at + 2 * filters)}

    @cached_property
    def registers(self) -> int:
        layout, fragment = self.layout, 8 if self.instruction.lanes == "Rdna3" else 4
        sums = self.m * self.n * SIDE * SIDE // self.target.wave
        staged = sum(
            ceil_div(box.items, self.threads) * ceil_div(box.vector, 2) * box.pieces
            for box in self.feeds
            if not self.is_async(box)
        )
        if layout.stencil.is_gradient:
            working = self.m + (self.n + 2) * fragment + self.target.is_amd * 12 * fragment
        elif self.in_registers:
            working = (layout.steps * self.n + 2 * self.m) * fragment
        else:
            working = 2 * (self.m + self.n) * fragment
        staged += self.hoisted * sum(3 * ceil_div(box.items, self.threads) for box in (layout.patch, layout.results))
        if len(layout.stencil.result.tensors) > 1:  # The formula's arrays.
            working += 16
        return sums + staged + working + (56 if self.target.is_amd else 32)

    @cached_property
    def resident(self) -> int:
        """Blocks on a unit; 0 if one does not fit."""
        target, shared = self.target, self.memory["end"]
        if shared > target.shared_bytes or self.registers > 240:
            return 0
        return resident_blocks(target, self.threads, round_up(self.registers, 8), shared + 128)

    @property
    def room(self) -> int:
        """Blocks of one team that the device holds."""
        return max(self.target.units * self.resident // self.layout.teams, 1)

    @property
    def _tile_clocks(self) -> float:
        """How long a tile keeps the unit's busiest part busy."""
        layout, target, m, n, pixel_parts = self.layout, self.target, self.m, self.n, self.parts[2]
        depth, boxes = layout.step_chunks * CHUNK, (layout.patch, layout.results)
        # A wave makes passes of so many steps. Each step reads fragments; a pass has stores and other instructions.
        if layout.stencil.is_gradient:
            passes, steps, stores = ceil_div(layout.pixels, depth * pixel_parts), 1, 0
            fragments, others = (4 * (m + n), 8 * (25 + m)) if target.is_amd else (m + n, 25 + m)
        else:
            passes, steps, stores = ceil_div(layout.pixels, SIDE * m * pixel_parts), layout.steps, m * n
            fragments, others = m + n * (not self.in_registers), 10 + 12 * m + 14 * m * n
        fragment_clocks = depth / 4 * (2 if self.instruction.lanes == "Rdna3" else 1)
        matrix = 1.1 * self.waves * passes * steps * m * n * 2 * SIDE * SIDE * depth / target.matrix_flops
        shared = self.waves * passes * (steps * fragments * fragment_clocks + stores * 2 * self.held.bytes)
        shared += sum(box.items * (box.width + box.pieces * box.lines) / 32 for box in boxes)
        placing = 8 if self.hoisted else 24
        issue = passes * (steps * (fragments + 2 * m * n) + others)
        issue += sum(ceil_div(box.items, self.threads) * (placing + 6 * box.pieces) + 30 for box in boxes)
        cache = layout.tile_bytes / 42 * max(0.5 + 0.5 * layout.narrowness, 1)
        loads = matrix, 0.66 * shared / target.shared_ports, 1.12 * issue * self.threads / target.lanes, cache
        return float(sum(each**3 for each in loads) ** (1 / 3))

    def clocks(self, places: int, tiles: float) -> float:
        """For so many places in so many tiles. The factors are fitted to timings on an H100."""
        layout, target, stencil, busy = self.layout, self.target, self.layout.stencil, self._tile_clocks
        crew = min(self.room, math.ceil(tiles))
        sharing, rounds = ceil_div(crew * layout.teams, target.units), math.ceil(tiles / crew)
        together = busy * (sharing + (0.4 + 0.6 / (self.m * self.n)) / self.waves)
        # Without a second buffer, only other blocks can hide the wait for an asynchronous copy.
        waiting = 1900 if self.buffers == 1 and any(map(self.is_async, self.feeds)) else 0
        alone = 0.85 * busy * max(8 / self.waves, 1) ** 0.4 + 400 + waiting
        moving = places * stencil.place_bytes / target.memory_bytes / target.units
        moving *= 0.89 + 0.01 * layout.narrowness + layout.raggedness + 0.02 / sharing
        steady = (moving**4 + (rounds * together) ** 4 + (rounds * alone) ** 4) ** (1 / 4) + 0.02 * rounds * alone
        if target.is_amd and self.resident * self.waves < 2 * SIMDS:
            steady *= 4  # A last resort, as in the tiled kernel: nothing hides a lone wave's stalls.
        ends = 1500 + sharing * 0.9 * layout.tile_bytes / target.memory_bytes
        if stencil.is_gradient:
            ends += 1700 + 250 * max(self.parts[2], self.m) * self.n + crew * stencil.weights / target.units
        else:
            ends += sharing * layout.filter_elements * (0.015 + 0.015 * layout.filter_pieces)
        # No timing of channels first went into the factors, so there it has to win by a margin.
        return float(ends + steady) * (1.2 if stencil.work.problem.layout.channels_first else 1)

    def plan(self, entry: str) -> Plan:
        layout, stencil, work = self.layout, self.layout.stencil, self.layout.stencil.work
        program, tiles = Program(work.signature, self.target), most(product(layout.counts))
        crew = derived(min(self.room, tiles), "crew", tiles)

        def function(name: str, value: Value) -> str:
            return f"static DEVICE int {name}(int i) {{ return {program.number(value)}; }}"

        def view(name: str, view: View, vector: int = 1) -> str:
            return write_view(program, name, view, False, vector, False)

        def box(name: str, box: Box, is_fed: bool) -> str:
            constants = {"items": box.items, "width": box.width, "bytes": 2 * box.elements}
            return program.struct(
                name,
                types={"View": view(f"{name}View", box.view, box.vector)},
                constants={
                    **constants,
                    "async": is_fed and self.is_async(box),
                    "hoisted": self.hoisted and name != "Filters",
                },
                members=function("at", shared_place(box.view.rows, Expr("i", 0, box.items))),
            )

        extents = {"g": stencil.groups, "k": work.window.k} | {axis.filter: axis.taps for axis in work.window.axes}
        extents["c"] = work.window.c
        slices = Operand(work.signature.scratch(Element.FP32, {"slice": crew, **extents}))
        types = {"Parameters": "::Parameters", "Tile": "::Tile", "Op": write_matrix_op(program, self.instruction)}
        types["Patch"] = box("Patch", layout.patch, True)
        types["Results"] = box("Results", layout.results, stencil.is_gradient)
        if stencil.is_gradient:
            types["Filters"] = box("Filters", layout.filters(slices, {"slice": variable("t.slice", crew)}), False)
            types["Pixels"] = view("Pixels", layout.real_pixels)
        else:
            types["Filters"] = box("Filters", layout.filters(work.weight, {}), False)
            types |= {"Terms": view("Terms", layout.terms), "Held": self.held.cpp}
        program.struct(
            "Config",
            types={alias: kind if alias != kind else f"::{kind}" for alias, kind in types.items()},
            constants={
                **{name: getattr(self, name) for name in ("m", "n", "buffers", "in_registers")},
                **dict(zip(("column_parts", "depth_parts", "pixel_parts"), self.parts, strict=True)),
                **{name: getattr(layout, name) for name in ("teams", "bundles", "pixels", "columns")},
                **{name: getattr(layout, name) for name in ("result_pitch", "filter_pitch")},
                "chunks": stencil.chunks,
                "bundle_chunks": stencil.bundle_chunks,
                **self.memory,
            },
            sizes={"tiles": tiles, "crew": crew},
            members=function("corner", layout.corner(Expr("i", 0, layout.pixels)))
            + "\n"
            + function("reach", layout.reach(Expr("i", 0, stencil.chunks))),
        )
        kind, blocks = "Gradient" if stencil.is_gradient else "Filter", int(crew * layout.teams)
        made = program.finish(
            entry,
            f"Patch{kind}<Config>",
            [f"patch_{kind.lower()}.hpp"],
            blocks,
            blocks_per_unit=self.resident,
            threads=self.threads,
            shared_bytes=self.memory["end"],
        )
        if not stencil.is_gradient:
            return Plan((Launch(*made, blocks),))
        weights = sum((along(axis, extent) for axis, extent in extents.items()), Side())
        total = Sum(View(slices, weights, along("slice", crew)), View(work.weight, weights))
        launches = Launch(*made, blocks), gather_launch(SUM_SLICES, total, work.signature, self.target)
        return Plan(launches, 4 * slices.tensor.span)
