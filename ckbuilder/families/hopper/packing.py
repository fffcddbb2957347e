"""Copies an operand that TMA cannot address into the workspace, channels last and padded to 16 bytes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.families.base import Launch
from ckbuilder.families.parts.estimates import LAUNCH_CLOCKS, size_class
from ckbuilder.families.parts.gather import THREADS, gather_launch
from ckbuilder.index.sums import Sum
from ckbuilder.index.tensors import Operand, Signature, Tensor
from ckbuilder.index.values import ceil_div, most, round_up
from ckbuilder.index.views import Dim, Side, View, along
from ckbuilder.targets import Target

PACK = "DevicePackOperand"
_CHUNK = 8
_TILE = 8192


@dataclass(frozen=True)
class Packing:
    source: Operand
    rows: str
    cols: str
    """The copy's logical axes, from the slowest. The last is its channels."""
    extents: Mapping[str, int]
    signature: Signature
    start: int

    @cached_property
    def _padded(self) -> dict[str, int]:
        extents = {axis: self.extents[axis] for axis in self.rows + self.cols}
        return extents | {self.cols[-1]: round_up(extents[self.cols[-1]], _CHUNK)}

    @cached_property
    def tensor(self) -> Tensor:
        return self.signature.scratch(self.source.tensor.element, self._padded, self.start)

    @property
    def _bytes(self) -> int:
        return math.prod(self._padded.values()) * 2

    @property
    def end(self) -> int:
        return self.start + round_up(self._bytes, 256)

    def clocks(self, target: Target) -> float:
        pixels, channels = (math.prod(self._padded[axis] for axis in axes) for axes in (self.rows, self.cols))
        return LAUNCH_CLOCKS + 4 * size_class(pixels, target) * channels / target.memory_bytes / target.units

    def launch(self, target: Target) -> Launch:
        rows, cols = (Side(tuple(Dim(self._padded[a], {a: 1}) for a in axes)) for axes in (self.rows, self.cols))
        channel = self.cols[-1]
        source = View(self.source, rows, cols, bounds={channel: self.extents[channel]})
        result = View(Operand(self.tensor), rows, cols)
        if self.source.tensor.strides[channel] == 1 or not replace(source, cols=along(channel, 2)).along_rows:
            flat = [replace(view, rows=rows + cols, cols=Side()) for view in (source, result)]
            return gather_launch(PACK, Sum(flat[0], flat[1]), self.signature, target)

        program, width = Program(self.signature, target), most(cols.extent)
        tile_cols = min((64, 32, 16, 8), key=lambda size: ceil_div(width, size) * (size + 4))
        tile_rows, col_tiles = _TILE // tile_cols, ceil_div(width, tile_cols)
        blocks = ceil_div(most(rows.extent), tile_rows) * col_tiles
        views = {
            "From": write_view(program, "Original", source, True, source.vector(True), False),
            "To": write_view(program, "Copy", result, False, _CHUNK, False),
        }
        program.struct(
            "Config",
            types={"Parameters": "::Parameters", "Tile": "::Tile", **views},
            constants={"tile_rows": tile_rows, "tile_cols": tile_cols},
            sizes={"blocks": blocks, "col_tiles": col_tiles},
        )
        shared_bytes = tile_rows * (tile_cols + 2) * 2
        made = program.finish(
            PACK, "Transpose<Config>", ["transpose.hpp"], blocks, threads=THREADS, shared_bytes=shared_bytes
        )
        return Launch(*made, int(blocks))
