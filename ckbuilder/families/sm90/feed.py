"""How one operand of Hopper's kernel is cut into TMA boxes, and where wgmma then finds it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.ptx import tma_load
from ckbuilder.families.sm90.config import Config, line_bytes, padded, patch_boxes
from ckbuilder.families.sm90.maps import LARGEST_BOX, coordinates
from ckbuilder.families.sm90.schemes import Boxed, Halo
from ckbuilder.index.values import Expr, Value, ceil_div, value_range, variable
from ckbuilder.index.views import Side, View
from ckbuilder.kernel import TensorMap


def index_on(code: str, side: Side) -> Expr:
    """An index that the device holds. A tile may start a little past the side's end."""
    return Expr(code, 0, value_range(side.extent)[1] + 1024)


def box_lines(boxed: Boxed, count: int, halo: Halo | None) -> dict[str, int]:
    """The extents of a box of so many pixels or, in a line, lines."""
    if halo is None or len(boxed.axes) == 1:
        return {boxed.axes: count}
    return dict(zip(boxed.axes, halo.box(count) if boxed.halo else halo.tile(count), strict=True))


def added(*parts: dict[str, Value]) -> dict[str, Value]:
    """The sum of several sets of coordinates."""
    return {axis: sum((part.get(axis, 0) for part in parts), 0) for part in parts for axis in part}


class Box(NamedTuple):
    """Within a tile's step, and within a slot."""

    row: Value
    k: Value
    offset: Value
    shift: int = 0
    """Further pixels along a 1-D patch."""


@dataclass(frozen=True)
class Feed:
    """One operand's way into shared memory. Blocks of lines, each of the swizzle's width, lie one after another."""

    view: View
    boxed: Boxed
    config: Config
    rows: int
    part_rows: int
    receivers: int
    is_read_once: bool

    @property
    def _run(self) -> int:
        """Elements of the tile along its lines."""
        if self.boxed.halo and self.config.block:
            return self.config.block
        return self.config.tile_k if self.boxed.along_cols else self.rows

    @property
    def width(self) -> int:
        if self.boxed.along_cols:
            return line_bytes(self.config.depth_bytes)
        is_blocked = "c" in self.view.rows.dims[-1].steps and self.config.block
        return line_bytes((self.config.block if is_blocked else self.part_rows) * self.config.size)

    @property
    def _blocks(self) -> int:
        return self._run * self.config.size // self.width

    @property
    def _lines(self) -> int:
        return self.rows if self.boxed.along_cols else self.config.tile_k

    @property
    def _split(self) -> tuple[int, int]:
        """The boxes of a block, and the lines of each."""
        if self.boxed.halo and self.config.halo:
            return patch_boxes(self.config.halo, self._lines)
        count = max(ceil_div(self._lines, LARGEST_BOX), 2 if self._blocks % self.receivers else 1)
        return count, self._lines // count

    @property
    def _block_bytes(self) -> int:
        size = math.prod(self._split) * self.width
        return padded(size) if self.boxed.halo else size

    def descriptor(self) -> TensorMap:
        count = self._split[1] if len(self.boxed.axes) == 1 else self._lines
        return self.boxed.map.descriptor(self.width, box_lines(self.boxed, count, self.config.halo))

    def boxes(self) -> list[Box]:
        """Those that this block loads."""
        (count, lines), boxes = self._split, []
        rank = variable("index_t(cluster_rank())", self.receivers)
        # Receivers take every other block if they can, which makes the fewest boxes, and else halves of each.
        by_block = self._blocks % self.receivers == 0
        for block in range(0, self._blocks, self.receivers if by_block else 1):
            for number in range(0, count, 1 if by_block else self.receivers):
                own_block, line = (rank + block, number * lines) if by_block else (block, (rank + number) * lines)
                place = (0 if self.boxed.halo else line, own_block * (self.width // self.config.size))
                row, k = place if self.boxed.along_cols else place[::-1]
                offset = line * self.width + own_block * self._block_bytes
                boxes.append(Box(row, k, offset, number * lines if self.boxed.halo else 0))
        return boxes

    def _load(self, program: Program, number: int, first_row: str, box: Box) -> str:
        view, mapped = self.view, self.boxed.map
        step = Expr("step", 0, value_range(view.cols.extent)[1] // self.config.tile_k + 1)
        rows = coordinates(view.rows, index_on(first_row, view.rows) + box.row)
        cols = coordinates(view.cols, step * self.config.tile_k + box.k)
        at, taps = added(dict(view.origin), rows, cols, {self.boxed.axes[-1]: box.shift}), []
        pixels, others = (rows, cols) if self.boxed.along_cols else (cols, rows)
        for slide in mapped.slides:
            at[slide.axis] = pixels.get(slide.axis, 0) + slide.lower
            taps.append(program.index(view.origin.get(slide.axis, 0) + others.get(slide.axis, 0) - slide.lower))
        position = [program.index(value) for value in mapped.position(at)]
        to = f"to + {program.number(box.offset)}"
        return tma_load(program.target, number, to, position, taps, self.receivers, self.is_read_once)

    def _reading(self) -> dict[str, int]:
        """Where wgmma finds the next 8 lines, 32 bytes of k, 64 rows, consumer's part and tap."""
        width, halo, block = self.width, self.config.halo if self.boxed.halo else None, self._block_bytes
        distances = halo.distances(self._lines) if halo else (8, 16, 0, 0)
        eight, sixteen, across, down = (lines * width for lines in distances)
        if self.boxed.along_cols:
            per_row = eight // 8
            layout = {"leading": 16, "ks_in_block": width // 32, "k_block_bytes": block, "k_bytes": 32}
            rows = {"block_bytes": 64 * per_row, "part_bytes": self.part_rows * per_row}
        else:
            # In a patch the next block of channels is the same one a tap further, and the next consumer a row down.
            block, per_block = across if halo else block, width // self.config.size
            layout = {"leading": block, "ks_in_block": 1, "k_block_bytes": sixteen, "k_bytes": 0}
            part = down if halo and halo.down > 1 else self.part_rows // per_block * block
            rows = {"block_bytes": 64 // per_block * block, "part_bytes": part}
        taps = {"taps_across": halo.across if halo else 1, "tap_across": across, "tap_down": down}
        return {"swizzle": width, "stride": eight, **layout, **rows, **taps}

    def write(self, program: Program, number: int, ring: dict[str, int]) -> str:
        boxes = self.boxes()
        loads = "".join(f"  {self._load(program, number, ('t.row', 't.col')[number], box)}\n" for box in boxes)
        head = "static DEVICE void load(const Parameters& p, const Tile& t, index_t step, u32 to, u32 signal)"
        loaded = len(boxes) * self.receivers * self._split[1] * self.width
        return program.struct(
            f"Feed{'AB'[number]}",
            constants={**ring, "receivers": self.receivers, "loaded_bytes": loaded, **self._reading()},
            members=f"{head} {{\n{loads}}}",
        )
