"""What all cost models share. They count the clocks of one unit, and serve only to rank."""

import math
from dataclasses import dataclass

from ckbuilder.index.products import Product
from ckbuilder.index.values import Dynamic, ceil_div, most
from ckbuilder.targets import HOST, Target

CLOCKS_PER_US = 1700
LAUNCH_CLOCKS = 2500
SIMDS = 4
_LARGEST_CLASS = 4**10


def overlapped(norm: float, *clocks: float) -> float:
    """How long parts take side by side. Each holds the others up: wholly at norm 1, and less the higher it is."""
    return float(sum([each**norm for each in clocks]) ** (1 / norm))


def resident_blocks(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    """How many such blocks a unit holds at once; 0 if one does not fit."""
    waves = min(target.registers // registers, 8) * SIMDS
    return min(waves * target.wave // threads, target.unit_shared_bytes // (shared_bytes + target.shared_reserve))


def size_class(size: int, target: Target, smallest: int = 64) -> int:
    """The size that selection goes by: the nearest power of 4 if it is open, so that new sizes reuse kernels."""
    if not isinstance(size, Dynamic):
        return size
    if target is HOST:  # On a CPU a new kernel costs more than a better tile saves.
        return smallest * smallest
    return min(max(int(4 ** round(math.log(max(int(size), 1), 4))), smallest), _LARGEST_CLASS)


@dataclass(frozen=True)
class Sizes:
    """A product's sizes as selection sees them."""

    m: int
    n: int
    k: int
    batches: int
    least_bytes: float
    """What has to cross device memory."""
    is_ragged: bool
    """Whether the batches differ in M, which is then their mean."""
    is_open: bool
    """Whether M is only a size class."""

    @staticmethod
    def of(product: Product, target: Target) -> "Sizes":
        """In the problem's own orientation."""
        groups = product.groups
        m, n, k = most(product.e.rows.extent), most(product.e.cols.extent), product.mean_depth
        if groups and groups.table:
            sizes = groups.table.sizes
            means = (ceil_div(sum(axis), len(sizes)) for axis in zip(*sizes, strict=True))
            m, n, k = (Dynamic(mean, "mean") if groups.problem.sizes is None else mean for mean in means)
        elif groups and groups.form == "ragged_m":
            m = Dynamic(ceil_div(m, max(product.batches, 1)), "mean")
        is_open = isinstance(m, Dynamic)
        classes = size_class(m, target, 16 if groups else 64), size_class(n, target), size_class(k, target)
        batches = size_class(product.batches, target, 1)
        # An operand is read at least once, and no more than the product's own size asks for. With open sizes its
        # span would tell on the true ones, so it is scaled as they were.
        m_scale, n_scale, k_scale = (c / max(int(size), 1) for c, size in zip(classes, (m, n, k), strict=True))
        m, n, k = classes
        least = sum(
            min(elements * batches, view.tensor.span * scale if groups is None else math.inf)
            * view.tensor.element.bytes
            for view, elements, scale in (
                (product.a, m * k, m_scale * k_scale),
                (product.b, n * k, n_scale * k_scale),
                (product.e, m * n, m_scale * n_scale),
            )
        )
        is_ragged = groups is not None and groups.form != "ragged_k"
        return Sizes(max(m, 1), max(n, 1), k, max(batches, 1), least, is_ragged, is_open)

    def tiles(self, tile_m: int, tile_n: int) -> float:
        rows = max(self.m / tile_m + 0.5, 1) if self.is_ragged and self.batches > 1 else ceil_div(self.m, tile_m)
        return rows * ceil_div(self.n, tile_n) * self.batches

    def summing_clocks(self, slices: int, target: Target) -> float:
        """What a split reduction's second stage adds. Small slices stay in L2."""
        partial_bytes = 4 * self.m * self.n * self.batches * slices
        return 0 if slices == 1 else LAUNCH_CLOCKS + partial_bytes / target.units / target.memory_bytes


def split_counts(tiles: float, steps: int, room: int) -> list[int]:
    """The counts of slices worth weighing, where the device has `room` for so many blocks at once."""
    most_slices = steps // 4
    return sorted({1, *(min(int(share * room / tiles), most_slices) for share in (0.5, 1))} - {0})
