"""Selection for the `_Wgmma` families: enumerate a problem's configurations, filter them, and rank them by cost."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ckbuilder.codegen.ptx import WGMMA_TYPES
from ckbuilder.elements import Element
from ckbuilder.families.base import (
    ANY_VALUE,
    Candidate,
    Decline,
    Family,
    Honoured,
    Plan,
    Settings,
    printed,
    requests_of,
)
from ckbuilder.families.common.cost import GemmSizes
from ckbuilder.families.common.mma import matrix_instructions
from ckbuilder.families.common.split_k import REDUCTION_KERNEL
from ckbuilder.families.sm90.config import STAGED_ELEMENT_BYTES, Halo, Sm90Config
from ckbuilder.families.sm90.cost import (
    Sm90Coefficients,
    Sm90Cost,
    TileCounts,
    TmaTraffic,
    expected_split_waves,
    expected_waves,
    min_cycles,
    width_times,
)
from ckbuilder.families.sm90.packing import Packing, PackingLaunch
from ckbuilder.families.sm90.plan import TmaGemm, has_registers_for_moments, large_inputs, multiplied_element, plan_gemm
from ckbuilder.index.products import Product
from ckbuilder.index.values import ceil_div, value_range
from ckbuilder.index.work import Convolution, Groups, Work
from ckbuilder.problem import Implementation
from ckbuilder.targets import Target

MAX_CANDIDATES = 16
"""A problem has hundreds of configurations, of which only the cheapest are listed."""
MIN_MULTICAST_TILE = 128 * 128
"""The elements in the smallest tile that is worth a cluster."""

_MAX_SPLITS = 1024
_MAX_SHUFFLED_ACCUMULATORS = 128
_MAX_UNPROMOTED_K = 128
"""The longest sum that fp8's wgmma may accumulate by itself."""


class Option(NamedTuple):
    """A configuration whose split-K and epilogue are still to be chosen."""

    config: Sm90Config
    cluster_tiles: float
    k_tiles: int
    useful_share: float = 1
    """The share of the k-tiles that are not skipped as padding."""


class Sm90Search(ABC):
    """The ways to run one problem. A subclass knows how its kind of problem becomes the kernel's GEMM."""

    is_wgrad = False
    takes_moments = False

    def __init__(self, product: Product, packings: tuple[Packing, ...], target: Target) -> None:
        self.product, self.target, self.model = product, target, Sm90Coefficients.of(target)
        self.packs = PackingLaunch.group([each for each in packings if not each.is_result])
        self.unpacks = PackingLaunch.group([each for each in packings if each.is_result])
        self._packed_bytes = packings[-1].end if packings else 0

        element = multiplied_element(product)
        self.element_bytes = element.bytes
        self._promotes = element is Element.FP8_OCP and value_range(product.a.cols.extent)[1] > _MAX_UNPROMOTED_K
        self._promotes |= bool(product.scales)

        result = product.oriented.e
        result_bytes, has_large_inputs = result.tensor.element.bytes, bool(large_inputs(result))
        self._is_staged = result_bytes == STAGED_ELEMENT_BYTES
        # Single 16-bit stores to far-apart places are so slow that the reduction kernel had better make them.
        self._always_stores_partials = self.is_wgrad and result.tensor.strides["c"] != 1
        # The accumulators' layout gives a thread two adjacent elements, which is too narrow an access for these.
        self._needs_vectors = not self.is_wgrad and (result_bytes == 1 or (self._is_staged and has_large_inputs))
        has_several_inputs = len(result.operand.tensors) > 2
        self._has_heavy_epilogue = has_several_inputs or has_large_inputs or self._needs_vectors
        # A warp's 32-bit accumulators have runs of one sector at most, and the shuffle makes those longer.
        self._may_shuffle = result_bytes == 4 and not (self.is_wgrad or product.groups or self._has_heavy_epilogue)
        self._vector_paths: dict[Halo | None, tuple[bool, bool]] = {}

    @abstractmethod
    def options(self, sizes: GemmSizes, with_unlisted: bool) -> Iterator[Option]:
        """The tiles, schedules and ways of loading that are worth estimating.

        Open sizes are kept to fewer of them. `with_unlisted` adds the rest, which a stored choice may name.
        """

    @abstractmethod
    def traffic(self, config: Sm90Config) -> TmaTraffic:
        """What the cost model needs to know of `gemm(config)`, which is too slow to build for every configuration."""

    @abstractmethod
    def gemm(self, config: Sm90Config) -> TmaGemm:
        """The problem as a GEMM whose tiles are TMA boxes."""

    def with_alternatives(self) -> list["Sm90Search"]:
        """Itself, and searches of the same problem that copy other arrays. The costs decide among them."""
        return [self]

    def launched(self, cost: Sm90Cost, adapts_splits: bool) -> TmaGemm:
        """The GEMM as this very call launches it. A subclass may fit that to open sizes without another kernel."""
        return self.gemm(cost.config)

    def base_config(self, tile_k: int) -> Sm90Config:
        return Sm90Config(self.element_bytes, tile_k, self._promotes)

    def cheapest(self, how: Implementation, stored: Settings | None = None) -> list[Sm90Cost]:
        """The cheapest configurations, or only the one that has the `stored` settings.

        This is branch and bound: they are estimated in the order of a lower bound, until it rules out the rest.
        """
        split_k = how.split_k
        if stored and split_k is None and isinstance(count := stored.get("split_k"), int) and 0 < count <= _MAX_SPLITS:
            split_k = count if self.product.groups is None else None
        target, model = self.target, self.model
        sizes, launches = GemmSizes.of(self.product, target), self.packs + self.unpacks
        packing_bytes = sum(each.dram_bytes(target) for each in launches)
        common = sizes, target, len(launches), packing_bytes
        bounded = [
            (min_cycles(config, counts, model), config, counts)
            for option in self.options(sizes, with_unlisted=stored is not None)
            if how.tile in (None, (*option.config.tile, option.config.tile_k))
            for config, counts in self._with_splits(option, sizes, split_k)
            if stored is None or _settings(config) == stored
        ]
        best: list[tuple[float, Sm90Cost]] = []
        for bound, config, counts in sorted(bounded, key=lambda each: each[0]):
            if len(best) == MAX_CANDIDATES and bound >= best[-1][0]:
                break
            block_k_tiles = math.ceil(counts.k_tiles_per_tile * counts.tiles_per_block)
            has_buffers = config.shuffle_epilogue or (self._is_staged and not config.stores_partials)
            if memory := config.shared_memory(counts.k_tiles_per_tile, block_k_tiles, has_buffers, target):
                cost = Sm90Cost(config, memory, counts, self.traffic(config), *common)
                bisect.insort(best, (cost.gemm_cycles(model), cost), key=lambda each: each[0])
                del best[MAX_CANDIDATES:]
        return [cost for _, cost in best]

    def _with_splits(
        self, option: Option, sizes: GemmSizes, split_k: int | None
    ) -> Iterator[tuple[Sm90Config, TileCounts]]:
        """The option with no split, and with the splits that give the SMs half a tile, one and two each."""
        config, multiprocessors = option.config, self.target.multiprocessors
        output_tiles, split_counts = option.cluster_tiles * config.cluster_size, {split_k or 1}
        if split_k is None and self.product.groups is None and output_tiles < multiprocessors and not config.resident_b:
            max_splits = option.k_tiles // config.stride_phases // max(config.k_tiles_per_stage, 2)
            filling = (int(share * multiprocessors / output_tiles) for share in (0.5, 1, 2))
            split_counts |= {max(min(splits, max_splits), 1) for splits in filling}

        for splits in split_counts:
            tiles = output_tiles * splits
            blocks = min(math.ceil(tiles), multiprocessors)
            if config.resident_b:  # Each block keeps to one column of tiles, and to all of K.
                blocks -= blocks % (ceil_div(sizes.n, config.tile[1]) * sizes.batches)
                if splits > 1:
                    continue
            needs_several_tiles = config.pingpong or config.resident_b
            if blocks == 0 or (needs_several_tiles and tiles * config.stride_phases <= blocks):
                continue
            k_tiles = ceil_div(option.k_tiles // config.k_tiles_per_stage, splits) * config.k_tiles_per_stage
            for complete in self._with_each_epilogue(config, splits):
                tiles_per_block: float = math.ceil(tiles / blocks)
                if sizes.is_open and splits == 1 and self.product.groups is None:
                    times = width_times(complete, self.model)
                    tiles_per_block = expected_waves(round(tiles / multiprocessors, 2) or 0.01, times)
                elif sizes.is_open and splits > 1:
                    rows = sizes.m / config.cluster_tile[0]
                    tiles_per_block = expected_split_waves(rows, output_tiles, splits, multiprocessors)
                elif sizes.is_open and tiles > blocks:  # The last wave is half full on average.
                    tiles_per_block = tiles / blocks + 0.5
                yield complete, TileCounts(tiles, blocks, tiles_per_block, k_tiles, option.useful_share)

    def _with_each_epilogue(self, config: Sm90Config, splits: int) -> list[Sm90Config]:
        """The configuration with each path through the epilogue that suits it, and that spills no registers."""
        if splits > 1 or self._always_stores_partials:
            return [config._replace(splits=splits, stores_partials=True, narrows=False)]
        if self.takes_moments and not has_registers_for_moments(config):
            return []
        max_columns = 192 if config.a_in_registers else 256
        if self._has_heavy_epilogue and (config.consumers == 3 or config.m_atoms * config.wgmma_n > max_columns):
            return []
        if not self._needs_vectors:
            may_shuffle = self._may_shuffle and config.accumulators <= _MAX_SHUFFLED_ACCUMULATORS
            return [config, config._replace(shuffle_epilogue=True)] if may_shuffle else [config]
        if config.halo not in self._vector_paths:  # Only the halo changes the order of a tile's pixels.
            gemm = self.gemm(config)
            stages_residual = self._is_staged and gemm.residual() is not None
            self._vector_paths[config.halo] = stages_residual, not stages_residual and gemm.product.e.width >= 4
        stages_residual, shuffles = self._vector_paths[config.halo]
        return [config._replace(stages_residual=stages_residual, shuffle_epilogue=shuffles)]

    def plan(self, entry: str, cost: Sm90Cost, how: Implementation, work: Work) -> Plan:
        gemm = self.launched(cost, adapts_splits=how.split_k is None)
        if self.unpacks and isinstance(work, Convolution):  # The GEMM's result is then only a copy, or part of one.
            work = replace(work, statistics=None)
        plan = plan_gemm(entry, gemm, cost.config, cost.memory, work, self._packed_bytes, self.target)
        packs = [each.launch(self.target) for each in self.packs]
        unpacks = [each.launch(self.target) for each in self.unpacks]
        return replace(plan, launches=(*packs, *plan.launches, *unpacks))


class Wgmma(Family):
    """Hopper's kernel for one operation."""

    coefficients = Sm90Coefficients

    def __init__(self, name: str, operation: str, search: Callable[[Any, Element, Target], Sm90Search]) -> None:
        """`search` takes the operation's work and the element that wgmma is to multiply. It may raise `Decline`."""
        super().__init__(name, operation)
        self._search = search

    @property
    def honours(self) -> Honoured:
        max_splits = 1 if "grouped_gemm" in self.operations else _MAX_SPLITS
        return {
            "tile": ANY_VALUE,
            "tf32": ANY_VALUE,
            "fast_sums": ANY_VALUE,
            "split_k": range(1, max_splits + 1),
            "merged_groups": (1,),
            "algorithm": ("implicit",),
        }

    def candidates(self, work: Work, target: Target) -> list[Candidate]:
        if found := list(self._candidates(work, target)):
            return found
        tile = requests_of(work).tile
        raise Decline(f"none of its tiles is {tile}" if tile else "the problem is too small for its tiles")

    def unlisted(self, work: Work, target: Target, settings: Settings) -> Candidate | None:
        return next(self._candidates(work, target, settings), None)

    def _candidates(self, work: Work, target: Target, stored: Settings | None = None) -> Iterator[Candidate]:
        assert isinstance(work, Convolution | Groups)
        if not target.has_wgmma:
            raise Decline(f"wgmma and TMA need sm_90, and the target is {target.name}")
        how, element = requests_of(work), work.problem.dtype.element(target.fp8)
        if element not in WGMMA_TYPES:
            raise Decline(f"it has no kernel for {work.problem.dtype}, which the portable families take")
        matrix_instructions(work.problem, target)  # What mma.sync cannot do, wgmma cannot do either.
        operands = (work.a, work.b, work.e) if isinstance(work, Groups) else (work.image, work.weight, work.output)
        if any(tensor.element is Element.FP64 for operand in operands for tensor in operand.tensors):
            raise Decline("it reads and writes no fp64 arrays, which the portable families do")
        if element is Element.FP8_OCP and not how.fast_sums:
            element = Element.FP16  # It holds every fp8 value, and its wgmma accumulates in full fp32.

        searches = self._search(work, element, target).with_alternatives()
        for search, cost in ((each, cost) for each in searches for cost in each.cheapest(how, stored)):
            config, memory = cost.config, cost.memory
            figures = (config.threads, *config.tile, config.tile_k, *memory.stages, config.splits)
            name = printed(self.name, *figures, *_printed_traits(config))
            reductions = [REDUCTION_KERNEL] if config.stores_partials else []
            kernels = (
                *(each.name for each in search.packs),
                name,
                *reductions,
                *(each.name for each in search.unpacks),
            )
            plan = partial(search.plan, self.name, cost, how, work)
            estimate = cost.microseconds
            yield Candidate(self.name, name, None, estimate(search.model), _settings(config), kernels, plan, estimate)


def _printed_traits(config: Sm90Config) -> list[str]:
    """The words that end a kernel's name, which docs/kernel-names.md explains."""
    flags = {"in_turn": config.pingpong, "swapped": config.swap_ab, "halo": config.halo, "resident": config.resident_b}
    traits = [word for word, is_set in flags.items() if is_set]
    if config.a_in_registers:
        traits.append("registers")
    if config.cp_async_operands:
        traits.append("cp.async")
    if config.halo and config.halo.form == "stack":
        traits.append(f"{config.halo.images} images")
    if config.halo and config.halo.form == "rows":
        traits.append("rows")
    if config.shuffle_epilogue and config.element_bytes == 4:
        traits.append("shuffled")
    if config.multicast:
        traits.append(f"multicast {config.multicast}")
    if config.stride_phases > 1:
        traits.append(f"{config.stride_phases} phases")
    return traits


def _settings(config: Sm90Config) -> Settings:
    """Users' tuning files and bundles hold these keys and values. What is left out follows from the problem."""
    return {
        "tile_m": config.tile[0],
        "tile_n": config.tile[1],
        "blocks_m": config.m_atoms,
        "part_cols": config.wgmma_n,
        "tile_k": config.tile_k,
        "parts_m": config.consumers_m,
        "parts_n": config.consumers_n,
        "in_turn": config.pingpong,
        "swapped": config.swap_ab,
        "halo": config.halo.form if config.halo else None,
        "block": config.wgrad_channels,
        "resident": config.resident_b,
        "multicast": config.multicast,
        "shuffles": config.stages_residual or config.shuffle_epilogue,
        "phases": config.stride_phases,
        "two_stage": config.stores_partials,
        "split_k": config.splits,
        **({"a_in_registers": True} if config.a_in_registers else {}),
        **({"cp_async": True} if config.cp_async_operands else {}),
    }
