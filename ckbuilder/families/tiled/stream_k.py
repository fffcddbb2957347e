"""How Stream-K divides a launch's tiles, for `kernel_src/tiled/stream_k.hpp` and for the cost model."""

from dataclasses import dataclass

from ckbuilder.index.dynamic import maximum
from ckbuilder.index.values import ceil_div

FIXUP_KERNEL = "DeviceStreamKFixup"
MIN_K_TILES = 4
"""The shortest part of a tile's K that is worth a partial result."""


@dataclass(frozen=True)
class StreamK:
    """Tiles are taken whole in rounds of `shares`. The k-tiles of those that are left are cut into so many shares."""

    tiles: int
    k_tiles: int
    """In each tile."""
    shares: int

    @property
    def whole_tiles(self) -> int:
        return self.tiles // self.shares * self.shares

    @property
    def shared_tiles(self) -> int:
        return self.tiles - self.whole_tiles

    @property
    def shared_k_tiles(self) -> int:
        return self.shared_tiles * self.k_tiles

    @property
    def share_k_tiles(self) -> int:
        return maximum(ceil_div(self.shared_k_tiles, self.shares), MIN_K_TILES)

    @property
    def used_shares(self) -> int:
        return ceil_div(self.shared_k_tiles, self.share_k_tiles)

    @property
    def slots(self) -> int:
        """The partial results that the workspace has room for. Each ends a share or a tile."""
        return self.used_shares + self.shared_tiles
