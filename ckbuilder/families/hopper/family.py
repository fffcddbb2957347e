"""What Hopper's families share: the limits that they decline by, and the configurations that they weigh."""

import heapq
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial

from ckbuilder.elements import Element
from ckbuilder.families.base import Candidate, Decline, Family, Plan, printed
from ckbuilder.families.hopper.config import Config, Load, Memory, clocks
from ckbuilder.families.hopper.plan import plan_hopper
from ckbuilder.families.hopper.schemes import Scheme
from ckbuilder.families.parts.estimates import CLOCKS_PER_US, Sizes
from ckbuilder.families.parts.gather import SUM_SLICES
from ckbuilder.families.parts.tiled import matrix_instructions
from ckbuilder.index.products import Product
from ckbuilder.index.values import ceil_div
from ckbuilder.index.work import Convolution, Groups, Work
from ckbuilder.problem import Implementation
from ckbuilder.targets import Target

LISTED = 24
# Each consumer's blocks of 64 rows, the consumers that share a tile, and whether two take tiles in turn.
_CREWS = (
    (1, 1, False),
    (1, 1, True),
    (2, 1, True),
    (4, 1, True),
    (1, 2, False),
    (2, 2, False),
    (4, 2, False),
    (1, 3, False),
)
MOST_SUMS = {1: 128, 2: 192, 3: 96}
"""For each thread, by the number of consumers."""


def tile_shapes(m: int, n: int, tile_k: int, m_step: int = 16, n_step: int = 16) -> Iterator[Config]:
    """Tiles in both orientations whose sides are multiples of the steps. Of the widths that need the same number of
    tiles, only the narrowest is worth weighing."""
    for swapped, rows, cols, step in ((False, m, n, n_step), (True, n, m, m_step)):
        widths = {ceil_div(cols, width): width for width in range(256 // step * step, 0, -step)}.values()
        for blocks, parts, in_turn in _CREWS:
            if 64 * blocks * parts < max(2 * rows, 65) and (blocks * parts <= 4 or rows > 4096):
                most_cols = 2 * MOST_SUMS[2 if in_turn else parts] // blocks
                for width in widths:
                    if width <= most_cols and (width >= min(cols, 64) or rows * cols < 2**19):
                        yield Config(blocks, width, tile_k, parts, 1, in_turn, swapped)


@dataclass(frozen=True)
class Option:
    """A configuration, and the product's padded sizes under it."""

    config: Config
    tiles: float
    """Of clusters, before the reduction is split."""
    steps: int


class HopperFamily(Family):
    can_split = True

    @abstractmethod
    def prepare(
        self, work: Work, target: Target
    ) -> tuple[Product, Callable[[Sizes], Iterator[Option]], Callable[[Config], Scheme]]:
        """The plain product, what lists the options for its sizes, and what gives a configuration's scheme."""

    def _check(self, work: Convolution | Groups, how: Implementation, target: Target) -> None:
        if target.arch != "sm_90":
            raise Decline(f"wgmma and TMA need sm_90, and the target is {target.name}")
        element = work.problem.dtype.element(target.fp8)
        if element not in (Element.FP16, Element.BF16):
            raise Decline(f"it multiplies fp16 and bf16; got {work.problem.dtype}")
        matrix_instructions(element, work.problem.gemm, how, target)
        if work.problem.a_op or work.problem.b_op:
            raise Decline("operands go from memory to the matrix cores untouched: leave out a_op and b_op")
        is_split = (how.split_k or 1) > (1024 if self.can_split else 1)
        if how.pipeline or how.scheduler or (how.merged_groups or 1) > 1 or how.algorithm == "explicit" or is_split:
            raise Decline("of implementation's fields it honours tile and, in a convolution, split_k up to 1024")

    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        assert isinstance(work, Convolution | Groups)
        how = work.problem.implementation or Implementation()
        self._check(work, how, target)
        product, options, scheme = self.prepare(work, target)
        sizes, weighed = Sizes.of(product, target), []
        for option in options(sizes):
            if how.tile in (None, (*option.config.tile, option.config.tile_k)):
                weighed += self._weigh(option, sizes, product.e.tensor.element.bytes == 2, how, target)
        if not weighed:
            raise Decline(f"none of its tiles is {how.tile}" if how.tile else "no tile of its own fits shared memory")

        def plan(config: Config, memory: Memory) -> Plan:
            return plan_hopper(self.name, scheme(config), config, memory, work.signature, target)

        for cost, config, memory in heapq.nsmallest(LISTED, weighed, key=lambda each: each[0]):
            traits = [name for name in ("in_turn", "swapped", "halo", "resident") if getattr(config, name)]
            traits += [f"multicast {config.multicast}"] if config.multicast else []
            name = printed(
                self.name, config.threads, *config.tile, config.tile_k, *memory.slots, config.slices, *traits
            )
            kernels = (name, SUM_SLICES) if config.slices > 1 else (name,)
            tile = dict(zip(("tile_m", "tile_n"), config.tile, strict=True))
            settings = {**tile, **asdict(config), "halo": config.halo is not None}
            settings["split_k"] = settings.pop("slices")
            yield Candidate(
                self.name, name, None, cost / CLOCKS_PER_US, settings, kernels, partial(plan, config, memory)
            )

    def _weigh(
        self, option: Option, sizes: Sizes, is_16_bit: bool, how: Implementation, target: Target
    ) -> Iterator[tuple[float, Config, Memory]]:
        config = option.config
        singles = option.tiles * (2 if config.multicast else 1)
        counts = {how.split_k or 1}
        if how.split_k is None and self.can_split and not config.resident:
            most = option.steps // max(config.period, 4)
            counts |= {
                max(min(int(waves * target.units / singles), most), 1) for waves in (1, 2) if singles < target.units
            }
        for slices in counts:
            steps, tiles = ceil_div(option.steps // config.period, slices) * config.period, singles * slices
            blocks = min(math.ceil(tiles), target.units)
            if config.resident:
                columns = ceil_div(sizes.n, config.tile[1]) * sizes.batches
                blocks = blocks // columns * columns
            rounds = math.ceil(tiles / max(blocks, 1))
            if (config.resident and (slices > 1 or not blocks)) or (
                rounds == 1 and (config.in_turn or config.resident)
            ):
                continue
            sliced = config if slices == 1 else replace(config, slices=slices)
            if memory := sliced.memory(steps, rounds, is_16_bit and slices == 1, target):
                yield clocks(sliced, Load(tiles, steps, blocks, rounds), memory, sizes, target), sliced, memory
