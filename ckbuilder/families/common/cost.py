"""What all cost models share: overlap, occupancy, and the sizes that selection goes by."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from ckbuilder.index.dynamic import interval_of
from ckbuilder.index.products import Product
from ckbuilder.index.values import Dynamic, ceil_div, upper_bound, value_range
from ckbuilder.index.views import LINE_BYTES, SECTOR_BYTES, View
from ckbuilder.targets import HOST, Target

SIMDS = 4
"""The SIMDs of a CU, or the warp schedulers of an SM."""
IMAGENET_UNIT = 7
"""ImageNet's 224 x 224 halves to multiples of this. It is so common that open sizes have kernels for those."""
_MAX_WAVES_PER_SIMD = 8
_MAX_CLASS_EXPONENT = 10


def overlapped(norm: float, *cycles: float) -> float:
    """The time of parts that run side by side, as their p-norm: their sum at p = 1, and their maximum as p grows."""
    return float(sum([each**norm for each in cycles]) ** (1 / norm))


def occupancy(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    """How many such blocks an SM or CU holds at once; 0 if one does not fit."""
    waves = min(target.registers // registers, _MAX_WAVES_PER_SIMD) * SIMDS
    by_shared_memory = target.multiprocessor_shared_bytes // (shared_bytes + target.shared_reserve)
    return min(waves * target.wave_size // threads, by_shared_memory)


def size_class(size: int, target: Target, smallest: int = 64) -> int:
    """The size that selection goes by. An open one counts as the nearest power of 4, so that sizes share kernels."""
    if not isinstance(size, Dynamic):
        return size
    if target is HOST:  # On a CPU a new kernel costs more than a better tile saves.
        return smallest * smallest
    sizes, starts = _size_classes(smallest)
    return sizes[interval_of(size, starts)]


@cache
def _size_classes(smallest: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The size that each class counts as, and where each but the first starts."""
    powers = [4**exponent for exponent in range(_MAX_CLASS_EXPONENT + 1) if 4**exponent >= smallest // 2]
    # A size that lies halfway between two powers, such as 128 or 512, goes to the one that is a power of 16.
    starts = tuple(2 * power + (power.bit_length() % 4 == 1) for power in powers[:-1])
    return tuple(max(power, smallest) for power in powers), starts


def expected_tiles(side: int, tile: int, is_open: bool) -> float:
    """Along one side. An open one ends within a tile, and wastes a third of it on average: many sides are multiples."""
    return max((side + (tile - 1) / 3) / tile, 1) if is_open else ceil_div(side, tile)


def is_imagenet_square(sides: Sequence[int]) -> bool:
    """Whether an open image is a square of a few `IMAGENET_UNIT`s, which a power of two would overhang by much."""
    if len(sides) < 2 or not isinstance(sides[-1], Dynamic):
        return False
    *_, height, width = sides
    # One comparison makes one guard, so all other images stay in one class.
    return width % IMAGENET_UNIT + (height - width) * (height - width) == 0 and width < 64


@dataclass(frozen=True)
class GemmSizes:
    """A product's sizes as selection sees them, in the problem's own orientation."""

    m: int
    n: int
    k: int
    batches: int
    least_bytes: float
    """The bytes that have to cross DRAM at least once."""
    is_ragged: bool
    """Whether the batches differ in M, which is then their mean."""
    is_open: bool
    """Whether M is only a size class."""
    alignments: tuple[int, int, int]
    """Of the contiguous runs of A, B and the result, in bytes and up to a cache line."""
    residual_bytes: int
    """What the epilogue reads for each element of the result. It is not among the `least_bytes`."""

    @property
    def all_residual_bytes(self) -> int:
        return self.residual_bytes * self.m * self.n * self.batches

    @staticmethod
    def of(product: Product, target: Target) -> "GemmSizes":
        groups, (true_m, true_n, true_k) = product.groups, _mean_extents(product)
        m = size_class(true_m, target, 16 if groups else 64)
        n, k, batches = size_class(true_n, target), size_class(true_k, target), size_class(product.batches, target, 1)
        is_declared = groups is None and not any(isinstance(size, Dynamic) for size in (true_m, true_n, true_k))
        least_bytes = 0.0
        for view, elements in ((product.a, m * k), (product.b, n * k), (product.e, m * n)):
            # An array moves no more elements than it spans. The span of an open size would differ within its class.
            is_span_known = is_declared and not isinstance(view.tensor.span, Dynamic)
            moved = min(elements * batches, view.tensor.span) if is_span_known else elements * batches / view.reuse
            least_bytes += moved * view.tensor.element.bytes
        is_ragged = groups is not None and groups.form != "ragged_k"
        return GemmSizes(
            max(m, 1),
            max(n, 1),
            k,
            max(batches, 1),
            least_bytes,
            is_ragged,
            is_open=isinstance(true_m, Dynamic),
            alignments=(run_alignment(product.a), run_alignment(product.b), run_alignment(product.e)),
            residual_bytes=product.e.operand.residual_bytes,
        )

    def tiles(self, tile_m: int, tile_n: int) -> float:
        """The expected count of tiles. A ragged group's last row of tiles is half full on average."""
        rows = max(self.m / tile_m + 0.5, 1) if self.is_ragged and self.batches > 1 else ceil_div(self.m, tile_m)
        return rows * ceil_div(self.n, tile_n) * self.batches


def run_alignment(array: View) -> int:
    """The bytes to which its contiguous runs are aligned. No open size is looked at, so none splits a class."""
    if isinstance(array.inner_mode.extent, Dynamic):
        return SECTOR_BYTES
    run = value_range(array.inner_mode.extent)[0]
    strides = (stride for stride in array.tensor.strides.values() if type(stride) is int and stride >= max(run, 2))
    return math.gcd(min(strides, default=0) * array.tensor.element.bytes, LINE_BYTES)


def _mean_extents(product: Product) -> tuple[int, int, int]:
    """M, N and K, averaged over the groups where those differ."""
    groups = product.groups
    m, n, k = upper_bound(product.e.rows.extent), upper_bound(product.e.cols.extent), product.mean_k
    if groups and groups.table:
        sizes = groups.table.sizes
        means = (ceil_div(sum(axis), len(sizes)) for axis in zip(*sizes, strict=True))
        m, n, k = (Dynamic(mean, "mean") if groups.problem.sizes is None else mean for mean in means)
    elif groups and groups.form == "ragged_m":
        m = Dynamic(ceil_div(m, max(product.batches, 1)), "mean")
    return m, n, k
