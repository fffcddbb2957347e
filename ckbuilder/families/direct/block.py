"""How a block works on its tiles: its waves, and what it takes of a unit."""

from typing import NamedTuple

from ckbuilder.elements import Element
from ckbuilder.families.common.cost import occupancy
from ckbuilder.families.direct.layout import Layout
from ckbuilder.families.direct.stencil import CHUNK, SIDE, Stencil
from ckbuilder.families.direct.views import Access, Accesses
from ckbuilder.index.values import ceil_div, round_up
from ckbuilder.targets import MatrixInstruction, Target

_MAX_REGISTERS = 240
_MAX_UNROLLED = 9
_SLACK = 128
"""Shared memory is allotted in steps of so many bytes."""


class Traffic(NamedTuple):
    """The patch or the results of one tile, on their way between an array and shared memory."""

    access: Access
    items: int
    elements: int
    """The room that they take."""
    is_async: bool
    """Whether they are read by asynchronous copies."""

    @property
    def pieces(self) -> int:
        """The accesses for each item."""
        return self.access.width // self.access.vector


class Tiling:
    """A layout on a target."""

    def __init__(self, layout: Layout, accesses: Accesses, target: Target, instruction: MatrixInstruction) -> None:
        self.layout, self.accesses, self.target, self.instruction = layout, accesses, target, instruction

        def can_copy(access: Access) -> bool:
            return target.has_cp_async and access.vector > 1 and not access.has_op

        is_wgrad, items = layout.stencil.is_wgrad, layout.pixels * layout.bundles * layout.columns
        self.patch = Traffic(accesses.patch, layout.patch_chunks, layout.patch_elements, can_copy(accesses.patch))
        self.results = Traffic(
            accesses.results,
            items // accesses.results.width,
            layout.pixels * layout.result_pitch,
            is_wgrad and can_copy(accesses.results),
        )
        self.feeds = (self.patch, self.results) if is_wgrad else (self.patch,)
        """What a tile reads."""
        self.is_async = any(each.is_async for each in self.feeds)
        self.held = _held(layout.stencil)


def _held(stencil: Stencil) -> Element:
    """What a result waits as, in shared memory: finished, or as a sum that still wants its formula."""
    element = stencil.result.tensor.element
    return element if stencil.result.op is None and element.bytes == 2 else Element.FP32


class Shape(NamedTuple):
    """The choices that are left once the layout is made."""

    waves: int
    m: int
    """Instructions of a wave along the pixels or, in backward weight, along the depth."""
    n: int
    """And along the columns."""
    buffers: int = 1
    """For asynchronous copies."""
    in_registers: bool = False
    """Where the filters stay."""
    hoisted: bool = False
    """Whether threads keep their items' places from tile to tile."""


class Block:
    """One kernel: a shape on a tiling."""

    def __init__(self, tiling: Tiling, shape: Shape) -> None:
        self.tiling, self.shape = tiling, shape
        layout, target = tiling.layout, tiling.target
        self.threads = shape.waves * target.wave_size
        # Waves take the bundles in turn, and then cut each one's product three ways.
        self.column_parts = ceil_div(layout.columns, SIDE * shape.n)
        self.depth_parts = ceil_div(layout.stencil.chunks * CHUNK, SIDE * shape.m) if layout.stencil.is_wgrad else 1
        self.pixel_parts = shape.waves // (layout.bundles * self.column_parts * self.depth_parts)
        pass_pixels = layout.step_chunks * CHUNK if layout.stencil.is_wgrad else SIDE * shape.m
        self.passes = ceil_div(layout.pixels, self.pixel_parts * pass_pixels)
        """Of a wave over its part of a tile."""
        self.unrolled = layout.stencil.is_wgrad and shape.hoisted and self.passes <= _MAX_UNROLLED

        self.starts, self.shared_bytes = self._shared_memory()
        registers, self.resident = round_up(self._registers(), 8), 0
        """Blocks on a unit; 0 if one does not fit."""
        if self.shared_bytes <= target.shared_bytes and registers <= _MAX_REGISTERS:
            self.resident = occupancy(target, self.threads, registers, self.shared_bytes + _SLACK)
        self.planes = 1
        """The matrices of sums, in which a gradient's parts of the pixels meet. Each has its own if there is room."""
        if layout.stencil.is_wgrad and self.resident:
            own = min(
                target.multiprocessor_shared_bytes // self.resident - target.shared_reserve - _SLACK,
                target.shared_bytes,
            )
            self.planes = min(own // layout.sum_bytes, self.pixel_parts)
            self.shared_bytes = max(self.shared_bytes, self.planes * layout.sum_bytes)
        self.room = max(target.multiprocessors * self.resident // layout.teams, 1)
        """Blocks of one team that the device holds."""

    def _shared_memory(self) -> tuple[dict[str, int], int]:
        """Where things start after the patches, and the end, in bytes."""
        tiling, layout, shape = self.tiling, self.tiling.layout, self.shape
        patches = 2 * tiling.patch.elements * (shape.buffers if tiling.patch.is_async else 1)
        if layout.stencil.is_wgrad:  # In the end the sums take the place of all the rest.
            zeros_at = patches + 2 * tiling.results.elements * (shape.buffers if tiling.results.is_async else 1)
            return {"results_at": patches, "zeros_at": zeros_at}, max(zeros_at + 16, layout.sum_bytes)
        results_end = patches + tiling.results.elements * tiling.held.bytes
        filters_at = patches if shape.in_registers else results_end  # On their way to registers they borrow room.
        end = max(results_end, filters_at + 2 * layout.filter_elements)
        return {"results_at": patches, "filters_at": filters_at}, end

    def _registers(self) -> int:
        tiling, layout, m, n = self.tiling, self.tiling.layout, self.shape.m, self.shape.n
        is_amd, fragment = tiling.target.compiler == "amdgpu", 8 if tiling.instruction.lanes == "Rdna3" else 4
        count = (56 if is_amd else 32) + m * n * SIDE * SIDE // tiling.target.wave_size
        if layout.stencil.is_wgrad:
            count += m + (n + 2) * fragment + is_amd * 12 * fragment + self.unrolled * 3 * self.passes
        elif self.shape.in_registers:
            count += (layout.steps * n + 2 * m) * fragment
        else:
            count += 2 * (m + n) * fragment
        for feed in tiling.feeds:
            if not feed.is_async:  # The next tile waits in registers.
                count += ceil_div(feed.items, self.threads) * ceil_div(feed.access.vector, 2) * feed.pieces
        if self.shape.hoisted:
            count += 3 * (ceil_div(tiling.patch.items, self.threads) + ceil_div(tiling.results.items, self.threads))
        result = layout.stencil.result
        return count + (16 if result.op and len(result.tensors) > 1 else 0)  # The formula's arrays.
