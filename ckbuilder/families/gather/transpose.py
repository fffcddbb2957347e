"""Configures and launches `kernel_src/gather/transpose.hpp`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Launch
from ckbuilder.families.gather.plan import THREADS
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import Dynamic, ceil_div, is_constant, round_up, upper_bound
from ckbuilder.index.views import SECTOR_BYTES, VECTOR_BYTES, View
from ckbuilder.targets import Target

_TILE_BYTES = 16384
_TILE_OVERHEAD_BYTES = 8
"""In choosing a tile's channels, each tile counts as this much wider, so that fewer and wider ones win."""
_OCCUPANCY = 5
"""Unbounded, ptxas gives single elements' loads so many registers that too few blocks are left to keep DRAM busy."""


@dataclass(frozen=True)
class Transpose:
    """A copy between two matrices of pixels by channels."""

    channels_first: View
    channels_last: View
    to_channels_first: bool

    @property
    def _element_bytes(self) -> int:
        return self.channels_last.tensor.element.bytes

    @cached_property
    def tile(self) -> tuple[int, int]:
        """Its pixels and channels."""
        size, all_channels = self._element_bytes, upper_bound(self.channels_last.cols.extent)
        widths = (width // size for width in (128, 64, 32, 16))
        channels = min(widths, key=lambda width: ceil_div(all_channels, width) * (width * size + _TILE_OVERHEAD_BYTES))
        pixels, plane = _TILE_BYTES // size // channels, self.channels_first.row_modes[-1].extent
        # Stores to parts of sectors are slow. A tile of whole planes makes none, since one plane follows another.
        if self.to_channels_first and size > 1 and type(plane) is int and plane <= 2 * pixels:
            ends_within_sector = plane * size % SECTOR_BYTES != 0
            if ends_within_sector and plane * size % 4 == 0:
                pixels = round_up(pixels, plane)
        return pixels, channels

    @property
    def needs_few_registers(self) -> bool:
        """Each load in flight takes one. Bytes make twice as many loads, and a prologue op has inputs of its own."""
        return self._element_bytes > 1 and self.channels_first.operand.op is None

    @property
    def _channel_tiles(self) -> int:
        return ceil_div(upper_bound(self.channels_last.cols.extent), self.tile[1])

    @property
    def blocks(self) -> int:
        return ceil_div(upper_bound(self.channels_last.rows.extent), self.tile[0]) * self._channel_tiles

    @property
    def shared_bytes(self) -> int:
        rows, cols = self.tile[::-1] if self.to_channels_first else self.tile
        return rows * (cols * self._element_bytes + 4)

    def _blocks_by_width(self, name: str) -> dict[int, int]:
        """The kernel's forms, by the pixels in a vector, and the blocks that this launch gives each.

        An open size decides how planes are aligned. The kernel then has every width, so that all sizes share it.
        """
        first = self.channels_first
        (plane, (step, *_)), width = first.row_modes[-1], first.vector(True)
        if not (isinstance(plane, Dynamic) and is_constant(step, 1)) or first.operand.op:
            return {width: self.blocks}
        widest = VECTOR_BYTES // first.tensor.element.bytes
        widths = sorted({1, max(widest // 2, 1), widest})
        used = max(each for each in widths if each <= width)
        return {each: Dynamic(self.blocks if each == used else 0, f"{name}_blocks_by_{each}") for each in widths}

    def write(self, program: Program, name: str) -> Iterator[str]:
        """Adds a `Config` for each of its forms, and gives their names."""
        first, last, is_reversed = self.channels_first, self.channels_last, self.to_channels_first
        source, result = (last.transposed(), first.transposed()) if is_reversed else (first, last)
        rows, cols = self.tile[::-1] if is_reversed else self.tile
        for width, blocks in self._blocks_by_width(name).items():
            form = f"{name}By{width}"
            loaded, stored = (last.vector(False), width) if is_reversed else (width, last.vector(False))
            views = {
                "Source": write_view(program, f"{form}Source", source, True, loaded, Element.FP32),
                "Result": write_view(program, f"{form}Result", result, False, stored, Element.FP32),
            }
            yield program.struct(
                form,
                types={"Parameters": "::Parameters", "Tile": "::Tile", **views},
                constants={"tile_rows": rows, "tile_cols": cols, "channels_are_rows": is_reversed},
                sizes={"blocks": blocks, "channel_tiles": self._channel_tiles},
            )


def transposes_launch(entry: str, transposes: Sequence[Transpose], signature: Signature, target: Target) -> Launch:
    """One launch that makes all these copies."""
    program = Program(signature, target)
    names = [name for number, each in enumerate(transposes) for name in each.write(program, f"Copy{number}")]
    blocks, shared_bytes = sum(each.blocks for each in transposes), max(each.shared_bytes for each in transposes)
    is_bounded = target.compiler == "ptxas" and all(each.needs_few_registers for each in transposes)
    body = f"Transposes<{', '.join(names)}>"
    kernel, parameters = program.finish(
        entry,
        body,
        ["gather/transpose.hpp"],
        blocks,
        min_occupancy=_OCCUPANCY if is_bounded else 1,
        threads=THREADS,
        shared_bytes=shared_bytes,
    )
    return Launch(kernel, parameters, blocks)
