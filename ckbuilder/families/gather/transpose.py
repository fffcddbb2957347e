"""Configures and launches `kernel_src/gather/transpose.hpp`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Launch
from ckbuilder.families.gather.plan import THREADS
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import ceil_div, round_up, upper_bound
from ckbuilder.index.views import View
from ckbuilder.targets import Target

_TILE_BYTES = 16384
_TILE_OVERHEAD_BYTES = 8
"""In choosing a tile's channels, each tile counts as this much wider, so that fewer and wider ones win."""
_SECTOR_BYTES = 32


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
            ends_within_sector = plane * size % _SECTOR_BYTES != 0
            if ends_within_sector and plane * size % 4 == 0:
                pixels = round_up(pixels, plane)
        return pixels, channels

    def write(self, program: Program, name: str) -> tuple[int, int]:
        """Adds its `Config`, and returns its blocks and their shared bytes."""
        first, last, (pixels, channels) = self.channels_first, self.channels_last, self.tile
        source, result = (last.transposed(), first.transposed()) if self.to_channels_first else (first, last)
        rows, cols = (channels, pixels) if self.to_channels_first else (pixels, channels)
        channel_tiles = ceil_div(upper_bound(last.cols.extent), channels)
        blocks = ceil_div(upper_bound(last.rows.extent), pixels) * channel_tiles
        views = {
            "Source": write_view(program, f"{name}Source", source, True, source.vector(True), Element.FP32),
            "Result": write_view(program, f"{name}Result", result, False, result.vector(False), Element.FP32),
        }
        program.struct(
            name,
            types={"Parameters": "::Parameters", "Tile": "::Tile", **views},
            constants={"tile_rows": rows, "tile_cols": cols, "channels_are_rows": self.to_channels_first},
            sizes={"blocks": blocks, "channel_tiles": channel_tiles},
        )
        return blocks, rows * (cols * self._element_bytes + 4)


def transposes_launch(entry: str, transposes: Sequence[Transpose], signature: Signature, target: Target) -> Launch:
    """One launch that makes all these copies."""
    program, names = Program(signature, target), [f"Copy{number}" for number in range(len(transposes))]
    blocks, shared_bytes = 0, 0
    for name, transpose in zip(names, transposes, strict=True):
        own_blocks, own_shared_bytes = transpose.write(program, name)
        blocks, shared_bytes = blocks + own_blocks, max(shared_bytes, own_shared_bytes)
    body = f"Transposes<{', '.join(names)}>"
    kernel, parameters = program.finish(
        entry, body, ["gather/transpose.hpp"], blocks, threads=THREADS, shared_bytes=shared_bytes
    )
    return Launch(kernel, parameters, blocks)
