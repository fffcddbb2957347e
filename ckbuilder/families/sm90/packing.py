"""Channels-last copies in the workspace, for the arrays that Hopper's kernel cannot use where they are.

An operand is packed into its copy before the GEMM, and a result is unpacked from its copy afterwards. A copy's
channels are padded with zeros to 16 bytes. convolution.py decides which arrays get one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Launch
from ckbuilder.families.common.cost import size_class
from ckbuilder.families.gather.plan import THREADS, gather_launch
from ckbuilder.index.sums import GatherSum
from ckbuilder.index.tensors import Operand, Signature, Tensor
from ckbuilder.index.values import Value, ceil_div, round_up, upper_bound
from ckbuilder.index.views import VECTOR_BYTES, Dim, Side, View, along
from ckbuilder.targets import Target

PACK_KERNEL, UNPACK_KERNEL = "DevicePackOperand", "DeviceUnpackResult"

_TILE_BYTES = 16384
_TILE_OVERHEAD_BYTES = 8
"""In choosing a tile's channels, each tile counts as this much wider, so that fewer and wider ones win."""
_SECTOR_BYTES = 32
_DRAM_BURST_BYTES = 64


@dataclass(frozen=True)
class Packing:
    """One array and its copy."""

    array: Operand
    is_result: bool
    """Whether the array is made from the copy, rather than the copy from the array."""
    rows: str
    cols: str
    """The copy's logical axes, from the slowest. The last of `cols` is its channels."""
    extents: Mapping[str, int]
    """The array's extents."""
    steps: Mapping[str, int]
    """On these axes the copy is subsampled by this step. Unpacking a result fills the pixels between with zeros."""
    element: Element
    signature: Signature
    start: int
    """The copy's offset in the workspace."""

    @cached_property
    def _copy_extents(self) -> dict[str, int]:
        extents = {axis: ceil_div(self.extents[axis], self.steps.get(axis, 1)) for axis in self.rows + self.cols}
        channel = self.cols[-1]
        return extents | {channel: round_up(extents[channel], VECTOR_BYTES // self.element.bytes)}

    @cached_property
    def tensor(self) -> Tensor:
        """The copy."""
        return self.signature.scratch(self.element, self._copy_extents, self.start)

    @property
    def end(self) -> int:
        return self.start + round_up(math.prod(self._copy_extents.values()) * self.element.bytes, 256)

    def dram_bytes(self, target: Target) -> int:
        """What the cost model counts for reading one side and writing the other."""
        pixels = math.prod(self._copy_extents[axis] for axis in self.rows)
        channels = math.prod(self._copy_extents[axis] for axis in self.cols)
        array_bytes, array_pixels_per_pixel = self.array.tensor.element.bytes, math.prod(self.steps.values())
        if self.steps and not self.is_result:
            # Skipped rows are not read, but DRAM delivers the whole of each other row, and a burst beyond it.
            x = self.rows[-1]
            row_bytes = size_class(self.extents[x], target, 4) * array_bytes
            delivered = round(self.steps[x] * (1 + _DRAM_BURST_BYTES / row_bytes))
            array_pixels_per_pixel = min(array_pixels_per_pixel, delivered)
        return size_class(pixels, target) * channels * (self.element.bytes + array_pixels_per_pixel * array_bytes)

    @cached_property
    def _views(self) -> tuple[View, View]:
        """The array and the copy, as matrices of pixels by channels."""
        array_rows: list[Dim] = []
        copy_rows: list[Dim] = []
        bounds: dict[str, Value] = {self.cols[-1]: self.extents[self.cols[-1]]}
        for axis in self.rows:
            step = self.steps.get(axis, 1)
            array_rows.append(Dim(self._copy_extents[axis], {axis: step}))
            copy_rows.append(Dim(self._copy_extents[axis], {axis: 1}))
            if self.is_result and step > 1:  # The pixels between lie outside the copy's bounds, and so read as zeros.
                array_rows.append(Dim(step, {axis: 1}))
                copy_rows.append(Dim(step, {"skipped": 1}))
                bounds[axis] = self.extents[axis]
        cols = Side(tuple(Dim(self._copy_extents[axis], {axis: 1}) for axis in self.cols))
        return (
            View(self.array, Side(tuple(array_rows)), cols, bounds=bounds),
            View(Operand(self.tensor), Side(tuple(copy_rows)), cols, bounds={"skipped": 1}),
        )

    @cached_property
    def transposes(self) -> bool:
        """Whether the array's memory runs along its pixels. If not, the gather kernel copies it."""
        if self.is_result:
            return True
        channel, (array, _) = self.cols[-1], self._views
        return self.array.tensor.strides[channel] != 1 and replace(array, cols=along(channel, 2)).along_rows

    def gather(self, target: Target) -> Launch:
        array, copy = (replace(view, rows=view.rows + view.cols, cols=Side()) for view in self._views)
        return gather_launch(PACK_KERNEL, GatherSum(array, copy), self.signature, target)

    def _transpose_tile(self) -> tuple[int, int]:
        """The pixels and channels in a tile of the transposing kernel."""
        (array, copy), size = self._views, self.element.bytes
        all_channels = upper_bound(copy.cols.extent)
        widths = (width // size for width in (128, 64, 32, 16))
        channels = min(widths, key=lambda width: ceil_div(all_channels, width) * (width * size + _TILE_OVERHEAD_BYTES))
        pixels, plane = _TILE_BYTES // size // channels, array.row_modes[-1].extent
        # Stores to parts of sectors are slow. A tile of whole planes makes none, since one plane follows another.
        if self.is_result and size > 1 and type(plane) is int and plane <= 2 * pixels:
            ends_within_sector = plane * size % _SECTOR_BYTES != 0
            if ends_within_sector and plane * size % 4 == 0:
                pixels = round_up(pixels, plane)
        return pixels, channels

    def write_transpose(self, program: Program, name: str) -> tuple[int, int]:
        """Adds a `Config` of `kernel_src/sm90/transpose.hpp`, and returns its blocks and their shared bytes."""
        (array, copy), (pixels, channels) = self._views, self._transpose_tile()
        source, result = (copy.transposed(), array.transposed()) if self.is_result else (array, copy)
        rows, cols = (channels, pixels) if self.is_result else (pixels, channels)
        channel_tiles = ceil_div(upper_bound(copy.cols.extent), channels)
        blocks = ceil_div(upper_bound(copy.rows.extent), pixels) * channel_tiles
        views = {
            "Source": write_view(program, f"{name}Source", source, True, source.vector(True), Element.FP32),
            "Result": write_view(program, f"{name}Result", result, False, result.vector(False), Element.FP32),
        }
        program.struct(
            name,
            types={"Parameters": "::Parameters", "Tile": "::Tile", **views},
            constants={"tile_rows": rows, "tile_cols": cols, "channels_are_rows": self.is_result},
            sizes={"blocks": blocks, "channel_tiles": channel_tiles},
        )
        return blocks, rows * (cols * self.element.bytes + 4)


@dataclass(frozen=True)
class PackingLaunch:
    """The packings that one launch makes: a single gather, or any number of transposes."""

    packings: Sequence[Packing]

    @staticmethod
    def group(packings: Sequence[Packing]) -> list["PackingLaunch"]:
        """The launches for these operands, or these results."""
        gathers = [PackingLaunch([each]) for each in packings if not each.transposes]
        # The weight is the last of the packings. It goes first, since its blocks are few and slow.
        transposes = [each for each in reversed(packings) if each.transposes]
        return [*gathers, PackingLaunch(transposes)] if transposes else gathers

    @property
    def name(self) -> str:
        return UNPACK_KERNEL if self.packings[0].is_result else PACK_KERNEL

    def dram_bytes(self, target: Target) -> int:
        return sum(each.dram_bytes(target) for each in self.packings)

    def launch(self, target: Target) -> Launch:
        if not self.packings[0].transposes:
            return self.packings[0].gather(target)
        program, names, blocks, shared_bytes = Program(self.packings[0].signature, target), [], 0, 0
        for number, packing in enumerate(self.packings):
            names.append(f"Copy{number}")
            own_blocks, own_shared_bytes = packing.write_transpose(program, names[-1])
            blocks, shared_bytes = blocks + own_blocks, max(shared_bytes, own_shared_bytes)
        body = f"Transposes<{', '.join(names)}>"
        kernel, parameters = program.finish(
            self.name, body, ["sm90/transpose.hpp"], blocks, threads=THREADS, shared_bytes=shared_bytes
        )
        return Launch(kernel, parameters, blocks)
