"""The tiles, pipelines and split-K counts that are worth estimating for a product."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ckbuilder.families.base import Decline
from ckbuilder.families.common.cost import GemmSizes
from ckbuilder.families.tiled.config import PANEL_BYTES, TiledConfig
from ckbuilder.families.tiled.stream_k import MIN_K_TILES
from ckbuilder.index.products import Product
from ckbuilder.index.values import ceil_div, round_up
from ckbuilder.problem import Implementation
from ckbuilder.targets import MatrixInstruction, Target

TILES = (
    (256, 128), (128, 256), (128, 128), (256, 64), (64, 256), (128, 64), (64, 128), (64, 64),
    (128, 32), (32, 128), (64, 32), (32, 64), (128, 16), (16, 128), (32, 32), (16, 16),
)  # fmt: skip
CDNA_TILES = ((256, 256), *TILES)
"""Only MFMA's 64-lane waves have the registers for the largest."""
SQUARE_TILES = tuple((m, n) for m, n in TILES if m == n)
_IN_BETWEEN_TILES = ((192, 128), (96, 128), (192, 64))
"""For the multistage loop, in the kernel's orientation. They may fill the chip evenly where no power of two does."""

_TILE_K_BYTES = (128, 64)
_TILE_SIDES = (16, 32, 64, 128, 256)
_GOOD_FILL = 0.9
_MAX_SPLIT_ROUNDS = 6
_LONG_SPLIT_K_TILES = 64


@dataclass(frozen=True)
class Search:
    """Tiles are in the problem's own orientation, although `product` may be its transpose."""

    product: Product
    sizes: GemmSizes
    target: Target
    instructions: tuple[MatrixInstruction, ...]
    dot: str | None
    how: Implementation

    def configs(self, tiles: Sequence[tuple[int, int]]) -> list[TiledConfig]:
        """Those with one of these tiles, or with the tile that `implementation` names. Some may be refused."""
        if named := self.how.tile:
            if named[0] not in _TILE_SIDES or named[1] not in _TILE_SIDES or named[2] not in (8, *_TILE_SIDES):
                raise Decline(f"implementation.tile takes powers of two, from 16 (8 for K) to 256; got {named}")
            return list(self._configure([named[:2]], [named[2]]))
        sizes, element_bytes = self.sizes, self.product.a.tensor.element.bytes
        # A tile twice as large as the problem never wins.
        fitting = [(m, n) for m, n in tiles if m < max(2 * sizes.m, 33) and n < max(2 * sizes.n, 33)]
        k_bytes = [size for size in _TILE_K_BYTES if size < 2 * sizes.k * element_bytes] or _TILE_K_BYTES[-1:]
        if any(each.splits for each in self.instructions):  # The 16-row one takes 128 bytes of K at once.
            k_bytes = list(_TILE_K_BYTES)
        if self.product.scales and self.instructions:  # Each k-tile is scaled, so a short one doubles that work.
            k_bytes = k_bytes[:1]
        if self.how.pipeline == "async":
            k_bytes = [PANEL_BYTES]
        tile_ks = [size // element_bytes for size in k_bytes]
        # Nor does one with under an eighth of the largest area that fills the chip, unless all larger are refused.
        splits = max(sizes.k // 512, 1)
        filling = [m * n for m, n in fitting if sizes.tiles(m, n) * splits >= 2 * self.target.multiprocessors]
        min_area = max(filling, default=0) / 8
        configs = list(self._configure([(m, n) for m, n in fitting if m * n >= min_area], tile_ks))
        if all(config.refusal for config in configs):
            configs += self._configure([(m, n) for m, n in fitting if m * n < min_area], tile_ks)
        if self.target.has_cp_async and self.instructions and not self.product.a.along_rows:
            in_between = ((n, m) if self.product.is_transposed else (m, n) for m, n in _IN_BETWEEN_TILES)
            further = self._configure(
                [(m, n) for m, n in in_between if m < 2 * sizes.m and n < 2 * sizes.n], tile_ks[:1]
            )
            configs += (config for config in further if config.multistage and not config.refusal)
        return configs

    def persistent_forms(self, config: TiledConfig) -> Iterator[TiledConfig]:
        """The configuration with persistent blocks, and with Stream-K, as far as the problem allows them."""
        if config.refusal or not config.instruction or self.how.algorithm == "explicit" or (self.how.split_k or 1) > 1:
            return
        if config.has_uneven_k:  # The hardware deals out uneven tiles better than a fixed order does.
            return
        yield replace(config, persistent=True)
        if not (self.product.groups or self.how.split_k):
            yield replace(config, persistent=True, stream_k=True)

    def could_gain(self, config: TiledConfig, tiles: float, by_stream_k: bool) -> bool:
        """Whether such a form of the configuration is worth estimating."""
        rounds = tiles / config.resident_blocks
        if not by_stream_k:
            # On an H100 it gained nothing for streamed weights, nor for a layer whose loads pass through registers.
            suits = config.multistage or self.product.groups is not None
            return rounds > 1 and suits and not config.streams_weights
        # Split-K divides fewer tiles well enough, and among more the last round counts for little.
        return 1 / 4 < rounds < 8 and rounds % 1 != 0 and self.sizes.k >= 2 * MIN_K_TILES * config.tile_k

    def split_counts(self, config: TiledConfig, tiles: float) -> list[int]:
        """No split, the counts that fill half and all of the chip, and any that fills it better in several rounds."""
        if self.how.split_k or self.product.groups or config.persistent or config.refusal:
            return [self.how.split_k or 1]
        k_tiles = ceil_div(self.sizes.k, config.tile_k)
        filling = {min(int(share * config.resident_blocks / tiles), k_tiles // MIN_K_TILES) for share in (0.5, 1)} - {0}

        def fill(count: int) -> float:
            return count * tiles / round_up(math.ceil(count * tiles), config.resident_blocks)

        # Stream-K would even these out too, but blocks that are at different k share nothing in L2.
        most = min(int(_MAX_SPLIT_ROUNDS * config.resident_blocks / tiles), k_tiles // _LONG_SPLIT_K_TILES)
        if most > 1 and max(map(fill, {1, *filling})) < _GOOD_FILL:
            filling.add(max(range(2, most + 1), key=fill))
        return sorted({1, *filling})

    def _configure(self, tiles: Sequence[tuple[int, ...]], tile_ks: Sequence[int]) -> Iterator[TiledConfig]:
        for tile in tiles:
            m, n = tile[::-1] if self.product.is_transposed else tile
            for k in tile_ks:
                for pipeline, interwave in self._pipelines(ceil_div(self.sizes.k, k)):
                    config = TiledConfig(
                        self.product, self.target, self.instructions, self.dot, m, n, k, pipeline, interwave
                    )
                    # LDS DMA suits few tiles, and its refusals would crowd out those that say what to change.
                    if self.how.pipeline or not (config.pipeline.dma and config.refusal):
                        yield config

    def _pipelines(self, k_tiles: int) -> list[tuple[str, bool]]:
        """Pipelines by name, each with whether it is scheduled interwave."""
        how, interwave = self.how, self.how.scheduler == "interwave"
        if interwave and not self.target.has_wave_priority:
            raise Decline(
                f"interwave scheduling needs AMD's wave priorities, and the target is {self.target.name}: leave it out"
            )
        dma = [("async", each == "interwave") for each in ("intrawave", "interwave") if how.scheduler in (None, each)]
        if how.pipeline:
            return dma if how.pipeline == "async" else [(how.pipeline, interwave)]
        if self.target.has_cp_async:
            stages = (2,) if k_tiles < 2 else (2, 3) if k_tiles == 2 else (3, 4)
            return [(f"async{count}", False) for count in stages]
        # v1 has the highest occupancy, which suits a short K. Otherwise a compute-bound problem wants an interleaved
        # loop, and a memory-bound one the most loads in flight.
        pipelines = [("v1", interwave)]
        if self._is_compute_bound and not interwave and not self.product.scales:
            if k_tiles > 2:
                pipelines += [(name, False) for name in (("v3", "v4", "v5") if self.instructions else ("v4",))]
        elif k_tiles > 3:
            pipelines.append(("v2", how.scheduler != "intrawave"))
        if self.target.has_lds_dma and self._is_compute_bound and k_tiles > 2:
            pipelines += dma
        return pipelines

    @property
    def _is_compute_bound(self) -> bool:
        """Whether the arithmetic intensity is past the ridge of the target's roofline."""
        sizes, target = self.sizes, self.target
        flops_per_cycle: float = 2 * target.fmas_per_cycle
        if self.instructions:
            flops_per_cycle = target.matrix_flops_per_cycle * 2 / self.product.a.tensor.element.bytes
        intensity = 2 * sizes.m * sizes.n * sizes.k * sizes.batches / max(sizes.least_bytes, 1)
        return intensity > flops_per_cycle / target.dram_bytes_per_cycle
