"""What Hopper's families share: the limits that they decline by, and how they weigh their configurations."""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

from ckbuilder.elements import Element
from ckbuilder.families.base import Candidate, Decline, Family, Plan, printed
from ckbuilder.families.hopper.config import Config, Memory, Option
from ckbuilder.families.hopper.cost import Load, Traffic, clocks, least_clocks
from ckbuilder.families.hopper.packing import PACK, Packing
from ckbuilder.families.hopper.plan import large_inputs, plan_hopper
from ckbuilder.families.hopper.schemes import Scheme
from ckbuilder.families.parts.estimates import CLOCKS_PER_US, Sizes
from ckbuilder.families.parts.gather import SUM_SLICES
from ckbuilder.families.parts.tiled import matrix_instructions
from ckbuilder.index.products import Product
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import ceil_div
from ckbuilder.index.work import Convolution, Groups, Work
from ckbuilder.problem import Implementation
from ckbuilder.targets import Target

LISTED = 16
_MOST_SLICES = 1024


class Search(ABC):
    """The ways to run one problem."""

    sums_pixels = False

    def __init__(self, product: Product, packings: tuple[Packing, ...], target: Target) -> None:
        self.product, self.packings, self.target = product, packings, target
        result = product.oriented.e
        self._is_16_bit = result.tensor.element.bytes == 2
        # Lone 16-bit stores to far-apart places are so slow that the second stage had better place the results.
        self._is_scattered = self.sums_pixels and result.tensor.strides["c"] != 1
        self._has_inputs = len(result.operand.tensors) > 2 or any(large_inputs(result))
        self._shuffles = self._is_16_bit and result.width >= 4 and not self.sums_pixels and any(large_inputs(result))

    @abstractmethod
    def options(self, sizes: Sizes) -> Iterator[Option]: ...

    @abstractmethod
    def traffic(self, config: Config) -> Traffic: ...

    @abstractmethod
    def scheme(self, config: Config) -> Scheme: ...

    def loads(self, option: Option, sizes: Sizes, split_k: int | None) -> Iterator[tuple[Config, Load]]:
        """The option with each count of slices that is worth weighing."""
        config, units = option.config, self.target.units
        singles, counts = option.tiles * (2 if config.multicast else 1), {split_k or 1}
        if split_k is None and self.product.groups is None and singles < units and not config.resident:
            most = option.steps // config.phases // max(config.period, 2)
            counts |= {max(min(int(share * units / singles), most), 1) for share in (0.5, 1, 2)}
        for slices in counts:
            tiles = singles * slices
            blocks = min(math.ceil(tiles), units)
            if config.resident:  # Each block keeps to one column of tiles.
                blocks -= blocks % (ceil_div(sizes.n, config.tile[1]) * sizes.batches)
            if (config.in_turn or config.resident) and tiles * config.phases <= blocks:
                continue
            if blocks and not (config.resident and slices > 1):
                # An open size is only a class, so its last round is half full on average.
                rounds = tiles / blocks + 0.5 if sizes.is_open and tiles > blocks else math.ceil(tiles / blocks)
                steps = ceil_div(option.steps // config.period, slices) * config.period
                sliced = config._replace(slices=slices, two_stage=True) if slices > 1 or self._is_scattered else config
                if self._has_inputs and not sliced.two_stage:
                    if config.consumers == 3 or config.blocks_m * config.part_cols > 256:  # They need registers.
                        continue
                    sliced = sliced._replace(shuffles=self._shuffles)
                yield sliced, Load(tiles, steps, blocks, rounds, option.share)

    def cheapest(self, sizes: Sizes, how: Implementation) -> list[tuple[float, Config, Memory]]:
        """Configurations are weighed in the order of their arithmetic alone, until that rules out the rest."""
        options = (each for each in self.options(sizes) if how.tile in (None, (*each.config.tile, each.config.tile_k)))
        loads = [(least_clocks(*pair), *pair) for option in options for pair in self.loads(option, sizes, how.split_k)]
        weighed: list[tuple[float, int, Config, Memory]] = []
        for number, (least, config, load) in enumerate(sorted(loads, key=lambda each: each[0])):
            if len(weighed) == LISTED and least >= -weighed[0][0]:
                break
            steps = math.ceil(load.steps * load.rounds)
            if memory := config.memory(load.steps, steps, self._is_16_bit and not config.two_stage, self.target):
                entry = (
                    -clocks(config, load, self.traffic(config), memory, sizes, self.target),
                    -number,
                    config,
                    memory,
                )
                (heapq.heappush if len(weighed) < LISTED else heapq.heappushpop)(weighed, entry)
        packing = sum(each.clocks(self.target) for each in self.packings)
        return [(packing - cost, config, memory) for cost, _, config, memory in sorted(weighed, reverse=True)]

    def plan(self, entry: str, config: Config, memory: Memory, signature: Signature) -> Plan:
        start = self.packings[-1].end if self.packings else 0
        plan = plan_hopper(entry, self.scheme(config), config, memory, signature, start, self.target)
        return Plan((*(each.launch(self.target) for each in self.packings), *plan.launches), plan.workspace_bytes)


class HopperFamily(Family):
    @abstractmethod
    def search(self, work: Work, target: Target) -> Search:
        """Raises `Decline`."""

    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        assert isinstance(work, Convolution | Groups)
        how = work.problem.implementation or Implementation()
        if target.arch != "sm_90":
            raise Decline(f"wgmma and TMA need sm_90, and the target is {target.name}")
        element = work.problem.dtype.element(target.fp8)
        if element not in (Element.FP16, Element.BF16):
            raise Decline(f"it multiplies fp16 and bf16; got {work.problem.dtype}")
        matrix_instructions(element, work.problem.gemm, how, target)
        is_oversplit = (how.split_k or 1) > (_MOST_SLICES if isinstance(work, Convolution) else 1)
        if how.pipeline or how.scheduler or (how.merged_groups or 1) > 1 or how.algorithm == "explicit" or is_oversplit:
            raise Decline(f"of implementation it honours tile and, in a convolution, split_k up to {_MOST_SLICES}")

        search = self.search(work, target)
        cheapest = search.cheapest(Sizes.of(search.product, target), how)
        if not cheapest:
            raise Decline(f"none of its tiles is {how.tile}" if how.tile else "the problem is too small for its tiles")
        for cost, config, memory in cheapest:
            traits = [name for name in ("in_turn", "swapped", "halo", "resident") if getattr(config, name)]
            traits += [f"multicast {config.multicast}"] if config.multicast else []
            traits += [f"{config.phases} phases"] if config.phases > 1 else []
            name = printed(
                self.name, config.threads, *config.tile, config.tile_k, *memory.slots, config.slices, *traits
            )
            kernels = (*[PACK] * len(search.packings), name, *[SUM_SLICES] * config.two_stage)
            tile = dict(zip(("tile_m", "tile_n"), config.tile, strict=True))
            settings = {
                **tile,
                **config._asdict(),
                "halo": config.halo and ("line" if config.halo.is_line else "patch"),
            }
            settings["split_k"] = settings.pop("slices")
            plan = partial(search.plan, self.name, config, memory, work.signature)
            yield Candidate(self.name, name, None, cost / CLOCKS_PER_US, settings, kernels, plan)
