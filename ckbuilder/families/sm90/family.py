"""What Hopper's families share: the limits that they decline by, and how they weigh their configurations."""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

from ckbuilder.elements import Element
from ckbuilder.families.base import ANY_VALUE, Candidate, Decline, Family, Honoured, Plan, printed
from ckbuilder.families.common.cost import CYCLES_PER_US, GemmSizes
from ckbuilder.families.common.mma import matrix_instructions
from ckbuilder.families.common.split_k import REDUCTION_KERNEL
from ckbuilder.families.sm90.config import STAGED_BYTES, Config, Memory, Option
from ckbuilder.families.sm90.cost import Load, Traffic, cycles, least_cycles
from ckbuilder.families.sm90.packing import Copies, Packing
from ckbuilder.families.sm90.plan import plan_sm90
from ckbuilder.families.sm90.results import large_inputs, staged_input
from ckbuilder.families.sm90.schemes import Halo, Scheme
from ckbuilder.index.products import Product
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import ceil_div, value_range
from ckbuilder.index.work import Convolution, Groups, Work
from ckbuilder.problem import Implementation
from ckbuilder.targets import Target

LISTED = 16
_MAX_SLICES = 1024
_SHORT_SUM = 128
"""Products that fp8's wgmma may add up by itself."""


class Search(ABC):
    """The ways to run one problem."""

    sums_pixels = False

    def __init__(self, product: Product, packings: tuple[Packing, ...], target: Target) -> None:
        self.product, self.target = product, target
        self.before, self.after = Copies.of(packings, are_results=False), Copies.of(packings, are_results=True)
        self._copied_bytes = packings[-1].end if packings else 0
        result, element = product.oriented.e, product.a.tensor.element
        self.size, result_size = element.bytes, result.tensor.element.bytes
        self._promotes = element is Element.FP8_OCP and value_range(product.a.cols.extent)[1] > _SHORT_SUM
        self._is_staged = result_size == STAGED_BYTES
        # Lone 16-bit stores to far-apart places are so slow that the second stage had better place the results.
        self._is_scattered = self.sums_pixels and result.tensor.strides["c"] != 1
        has_large_inputs = bool(large_inputs(result))
        self._wants_vectors = not self.sums_pixels and (result_size == 1 or (self._is_staged and has_large_inputs))
        self._needs_registers = len(result.operand.tensors) > 2 or has_large_inputs or self._wants_vectors
        self._ways_out: dict[Halo | None, tuple[bool, bool]] = {}

    def base(self, tile_k: int) -> Config:
        """What all its configurations share."""
        return Config(0, 0, tile_k, size=self.size, promotes=self._promotes)

    @abstractmethod
    def options(self, sizes: GemmSizes) -> Iterator[Option]: ...

    @abstractmethod
    def traffic(self, config: Config) -> Traffic: ...

    @abstractmethod
    def scheme(self, config: Config) -> Scheme: ...

    def _with_vectors(self, config: Config) -> Config:
        """Has large inputs or 8-bit results move as vectors, if the tile's order of pixels lets them."""
        if config.halo not in self._ways_out:
            scheme = self.scheme(config)
            stages_input = self._is_staged and staged_input(scheme) is not None
            self._ways_out[config.halo] = stages_input, not stages_input and scheme.product.e.width >= 4
        stages_input, shuffles = self._ways_out[config.halo]
        return config._replace(stages_input=stages_input, shuffles=shuffles)

    def loads(self, option: Option, sizes: GemmSizes, split_k: int | None) -> Iterator[tuple[Config, Load]]:
        """The option with each count of slices that is worth weighing."""
        config, units = option.config, self.target.multiprocessors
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
                if self._needs_registers and not sliced.two_stage:
                    if config.consumers == 3 or config.blocks_m * config.part_cols > 256:
                        continue
                    sliced = self._with_vectors(sliced) if self._wants_vectors else sliced
                yield sliced, Load(tiles, steps, blocks, rounds, option.share)

    def cheapest(self, sizes: GemmSizes, how: Implementation) -> list[tuple[float, Config, Memory]]:
        """Configurations are weighed in the order of their arithmetic alone, until that rules out the rest."""
        options = (each for each in self.options(sizes) if how.tile in (None, (*each.config.tile, each.config.tile_k)))
        loads = [(least_cycles(*pair), *pair) for option in options for pair in self.loads(option, sizes, how.split_k)]
        weighed: list[tuple[float, int, Config, Memory]] = []
        for number, (least, config, load) in enumerate(sorted(loads, key=lambda each: each[0])):
            if len(weighed) == LISTED and least >= -weighed[0][0]:
                break
            steps = math.ceil(load.steps * load.rounds)
            is_staged = config.shuffles or (self._is_staged and not config.two_stage)
            if memory := config.memory(load.steps, steps, is_staged, self.target):
                cost = cycles(config, load, self.traffic(config), memory, sizes, self.target)
                entry = -cost, -number, config, memory
                (heapq.heappush if len(weighed) < LISTED else heapq.heappushpop)(weighed, entry)
        packing = sum(each.cycles(self.target) for each in self.before + self.after)
        return [(packing - cost, config, memory) for cost, _, config, memory in sorted(weighed, reverse=True)]

    def plan(self, entry: str, config: Config, memory: Memory, signature: Signature) -> Plan:
        plan = plan_sm90(entry, self.scheme(config), config, memory, signature, self._copied_bytes, self.target)
        before, after = ([each.launch(self.target) for each in copies] for copies in (self.before, self.after))
        return Plan((*before, *plan.launches, *after), plan.workspace_bytes)


class HopperFamily(Family):
    @property
    def honours(self) -> Honoured:
        max_splits = 1 if "grouped_gemm" in self.operations else _MAX_SLICES
        return {
            "tile": ANY_VALUE,
            "tf32": ANY_VALUE,
            "fast_sums": ANY_VALUE,
            "split_k": range(1, max_splits + 1),
            "merged_groups": (1,),
            "algorithm": ("implicit",),
        }

    @abstractmethod
    def search(self, work: Work, element: Element, target: Target) -> Search:
        """For wgmma to multiply operands of this element. Raises `Decline`."""

    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        assert isinstance(work, Convolution | Groups)
        how = work.problem.implementation or Implementation()
        if not target.has_wgmma:
            raise Decline(f"wgmma and TMA need sm_90, and the target is {target.name}")
        element = work.problem.dtype.element(target.fp8)
        matrix_instructions(work.problem, target)  # wgmma takes the types that mma.sync takes.
        if element is Element.FP8_OCP and not how.fast_sums:
            element = Element.FP16  # It holds every fp8 value, and its wgmma sums in fp32.

        search = self.search(work, element, target)
        cheapest = search.cheapest(GemmSizes.of(search.product, target), how)
        if not cheapest:
            raise Decline(f"none of its tiles is {how.tile}" if how.tile else "the problem is too small for its tiles")
        for cost, config, memory in cheapest:
            traits = [name for name in ("in_turn", "swapped", "halo", "resident") if getattr(config, name)]
            traits += [f"{config.halo.images} images"] if config.halo and config.halo.form == "stack" else []
            traits += [f"multicast {config.multicast}"] if config.multicast else []
            traits += [f"{config.phases} phases"] if config.phases > 1 else []
            name = printed(
                self.name, config.threads, *config.tile, config.tile_k, *memory.slots, config.slices, *traits
            )
            before, after = ([each.name for each in copies] for copies in (search.before, search.after))
            kernels = (*before, name, *[REDUCTION_KERNEL] * config.two_stage, *after)
            tile = dict(zip(("tile_m", "tile_n"), config.tile, strict=True))
            settings = {**tile, **config._asdict(), "halo": config.halo and config.halo.form}
            # These three follow from the problem and the rest, so they tell no candidates apart.
            settings["shuffles"] = settings.pop("stages_input") or config.shuffles
            del settings["size"], settings["promotes"]
            settings["split_k"] = settings.pop("slices")
            plan = partial(search.plan, self.name, config, memory, work.signature)
            yield Candidate(self.name, name, None, cost / CYCLES_PER_US, settings, kernels, plan)
