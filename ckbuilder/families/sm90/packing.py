"""Channels-last copies, padded to 16 bytes, of the arrays that Hopper's kernel cannot use where they are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Launch
from ckbuilder.families.common.cost import LAUNCH_CYCLES, size_class
from ckbuilder.families.gather.plan import THREADS, gather_launch
from ckbuilder.index.sums import GatherSum
from ckbuilder.index.tensors import Operand, Signature, Tensor
from ckbuilder.index.values import Value, ceil_div, round_up, upper_bound
from ckbuilder.index.views import VECTOR_BYTES, Dim, Side, View, along
from ckbuilder.targets import Target

PACK, UNPACK = "DevicePackOperand", "DeviceUnpackResult"
_TILE_BYTES = 16384
_SECTOR_BYTES = 32


@dataclass(frozen=True)
class Packing:
    array: Operand
    is_result: bool
    """Whether the array is made from the copy, rather than the copy from the array."""
    rows: str
    cols: str
    """The copy's logical axes, from the slowest. The last is its channels."""
    extents: Mapping[str, int]
    """The array's."""
    steps: Mapping[str, int]
    """On these axes the copy has only every so many pixels. In a result the others are zeros."""
    element: Element
    signature: Signature
    start: int

    @cached_property
    def _kept(self) -> dict[str, int]:
        kept = {axis: ceil_div(self.extents[axis], self.steps.get(axis, 1)) for axis in self.rows + self.cols}
        return kept | {self.cols[-1]: round_up(kept[self.cols[-1]], VECTOR_BYTES // self.element.bytes)}

    @cached_property
    def tensor(self) -> Tensor:
        return self.signature.scratch(self.element, self._kept, self.start)

    @property
    def end(self) -> int:
        return self.start + round_up(math.prod(self._kept.values()) * self.element.bytes, 256)

    def cycles(self, target: Target) -> float:
        pixels, channels = (math.prod(self._kept[axis] for axis in axes) for axes in (self.rows, self.cols))
        passed = math.prod(self.steps.values())
        if self.steps and not self.is_result:  # Memory gives whole rows, and with short ones their neighbours too.
            row_bytes = size_class(self.extents[self.rows[-1]], target, 4) * self.array.tensor.element.bytes
            passed = min(passed, round(self.steps[self.rows[-1]] * (1 + 64 / row_bytes)))
        traffic = (
            size_class(pixels, target) * channels * (self.element.bytes + passed * self.array.tensor.element.bytes)
        )
        return traffic / target.dram_bytes_per_cycle / target.multiprocessors

    @cached_property
    def _views(self) -> tuple[View, View]:
        """The array and the copy, as pixels by channels."""
        far: list[Dim] = []
        near: list[Dim] = []
        bounds: dict[str, Value] = {self.cols[-1]: self.extents[self.cols[-1]]}
        for axis in self.rows:
            step = self.steps.get(axis, 1)
            far.append(Dim(self._kept[axis], {axis: step}))
            near.append(Dim(self._kept[axis], {axis: 1}))
            if self.is_result and step > 1:
                far.append(Dim(step, {axis: 1}))
                near.append(Dim(step, {"skipped": 1}))
                bounds[axis] = self.extents[axis]
        cols = Side(tuple(Dim(self._kept[axis], {axis: 1}) for axis in self.cols))
        return (
            View(self.array, Side(tuple(far)), cols, bounds=bounds),
            View(Operand(self.tensor), Side(tuple(near)), cols, bounds={"skipped": 1}),
        )

    @cached_property
    def transposes(self) -> bool:
        channel = self.cols[-1]
        is_apart = self.array.tensor.strides[channel] != 1
        return self.is_result or (is_apart and replace(self._views[0], cols=along(channel, 2)).along_rows)

    def gather(self, target: Target) -> Launch:
        source, copy = (replace(view, rows=view.rows + view.cols, cols=Side()) for view in self._views)
        return gather_launch(PACK, GatherSum(source, copy), self.signature, target)

    def write_transpose(self, program: Program, name: str) -> tuple[int, int]:
        """Adds a configuration of `kernel_src/sm90/transpose.hpp`, and returns its blocks and their shared bytes."""
        array, copy = self._views
        size, all_channels = self.element.bytes, upper_bound(copy.cols.extent)
        widths = (width // size for width in (128, 64, 32, 16))
        channels = min(widths, key=lambda width: ceil_div(all_channels, width) * (width * size + 8))
        pixels, plane = _TILE_BYTES // size // channels, array.row_modes[-1].extent
        # Stores to parts of sectors are slow. Whole planes make none, since those of adjacent channels adjoin.
        is_uneven = type(plane) is int and plane * size % _SECTOR_BYTES and plane * size % 4 == 0
        if self.is_result and is_uneven and upper_bound(plane) <= 2 * pixels and size > 1:
            pixels = ceil_div(pixels, upper_bound(plane)) * upper_bound(plane)
        source, result = (copy.transposed(), array.transposed()) if self.is_result else (array, copy)
        rows, cols = (channels, pixels) if self.is_result else (pixels, channels)
        channel_tiles = ceil_div(all_channels, channels)
        blocks = ceil_div(upper_bound(copy.rows.extent), pixels) * channel_tiles
        views = {
            "From": write_view(program, f"{name}From", source, True, source.vector(True), False),
            "To": write_view(program, f"{name}To", result, False, result.vector(False), False),
        }
        program.struct(
            name,
            types={"Parameters": "::Parameters", "Tile": "::Tile", **views},
            constants={"tile_rows": rows, "tile_cols": cols, "channels_are_rows": self.is_result},
            sizes={"blocks": blocks, "channel_tiles": channel_tiles},
        )
        return int(blocks), rows * (cols * size + 4)


@dataclass(frozen=True)
class Copies:
    """Packings that share a launch."""

    packings: Sequence[Packing]

    @staticmethod
    def of(packings: Sequence[Packing], are_results: bool) -> list["Copies"]:
        wanted = [each for each in packings if each.is_result == are_results]
        # Filters go first: their blocks are few and slow.
        together = [each for each in reversed(wanted) if each.transposes]
        return [*(Copies([each]) for each in wanted if not each.transposes), *([Copies(together)] if together else [])]

    @property
    def name(self) -> str:
        return UNPACK if self.packings[0].is_result else PACK

    def cycles(self, target: Target) -> float:
        return LAUNCH_CYCLES + sum(each.cycles(target) for each in self.packings)

    def launch(self, target: Target) -> Launch:
        if not self.packings[0].transposes:
            return self.packings[0].gather(target)
        program = Program(self.packings[0].signature, target)
        names = [f"Copy{number}" for number in range(len(self.packings))]
        needs = [each.write_transpose(program, name) for each, name in zip(self.packings, names, strict=True)]
        blocks, shared_bytes = sum(count for count, _ in needs), max(size for _, size in needs)
        body = f"Transposes<{', '.join(names)}>"
        made = program.finish(
            self.name, body, ["sm90/transpose.hpp"], blocks, threads=THREADS, shared_bytes=shared_bytes
        )
        return Launch(*made, blocks)
