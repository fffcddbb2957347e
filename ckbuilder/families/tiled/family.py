"""The families that run the tiled kernel: XDL on matrix cores, DL on dot products, and patch embeddings."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from ckbuilder.families.base import ANY_VALUE, Candidate, Decline, Family, Honoured, Settings, printed, requests_of
from ckbuilder.families.common.cost import GemmSizes
from ckbuilder.families.common.mma import dot_instruction, matrix_instructions
from ckbuilder.families.common.split_k import REDUCTION_KERNEL, split_count
from ckbuilder.families.gather.plan import IMAGE_TO_COLUMN
from ckbuilder.families.tiled.config import TiledConfig, result_vector
from ckbuilder.families.tiled.cost import TiledCoefficients, microseconds
from ckbuilder.families.tiled.plan import plan_explicit, plan_implicit
from ckbuilder.families.tiled.search import CDNA_TILES, SQUARE_TILES, TILES, Search
from ckbuilder.families.tiled.stream_k import FIXUP_KERNEL
from ckbuilder.index.products import Product, convolve, in_runs, multiply, unpatchify
from ckbuilder.index.sums import Columns
from ckbuilder.index.work import Convolution, Groups, Work
from ckbuilder.problem import Direction, Gemm, Implementation
from ckbuilder.targets import MatrixInstruction, Target

MAX_SPLITS = 4096

# Matrix cores never lose to dot products, but on a tiny problem the estimates are too close to say so.
_DOT_PRODUCT_HANDICAP = 2
# The multistage loop's model was fitted to large, aligned layers. Hopper's kernels were timed on all kinds.
_HOPPER_HANDICAP = 1.25
# Neither persistent blocks nor Stream-K make up for a tile that is slower than the best by more.
_MAX_PERSISTENT_GAIN = 1.5


class TiledFamily(Family):
    coefficients = TiledCoefficients
    maps_pixels = True

    @property
    def honours(self) -> Honoured:
        main_loop = {"tile": ANY_VALUE, "pipeline": ANY_VALUE, "scheduler": ANY_VALUE}
        if "grouped_gemm" in self.operations:  # A grouped GEMM is always one launch.
            return {**main_loop, "split_k": (1,), "merged_groups": (1,), "algorithm": ("implicit",)}
        free = dict.fromkeys(("merged_groups", "algorithm"), ANY_VALUE)
        return {**main_loop, **free, "split_k": range(1, MAX_SPLITS + 1)}

    @abstractmethod
    def instructions(self, work: Convolution | Groups, target: Target) -> tuple[MatrixInstruction, ...]:
        """The MMA instructions that it may use, or none for dot products. Raises `Decline`."""

    def product(self, work: Convolution | Groups, merged_groups: int) -> Product:
        """The work as matrix products."""
        if isinstance(work, Convolution):
            return convolve(work, merged_groups)
        product = multiply(work)
        return in_runs(product, result_vector(product))

    def name_parameters(self, work: Convolution | Groups, config: TiledConfig) -> tuple[object, ...]:
        """What a kernel's name prints after the block size and the tile's M and N."""
        return (config.tile_k, *config.atom_shape, config.product.a.width, config.product.b.width)

    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        return self._candidates(work, target, requests_of(work))

    def unlisted(self, work: Work, target: Target, settings: Settings) -> Candidate | None:
        """Which split-K counts and persistent forms are listed follows estimates that a later release may refine."""
        how, count = requests_of(work), settings.get("split_k")
        if "persistent" in settings or "stream_k" in settings:
            found = self._candidates(work, target, how, lists_all=True)
        elif how.split_k or isinstance(work, Groups) or not isinstance(count, int) or not 1 <= count <= MAX_SPLITS:
            return None
        else:
            found = self._candidates(work, target, how.model_copy(update={"split_k": count}))
        return next((each for each in found if each.refusal is None and each.has_settings(settings)), None)

    def _candidates(
        self, work: Work, target: Target, how: Implementation, lists_all: bool = False
    ) -> Iterator[Candidate]:
        assert isinstance(work, Convolution | Groups)
        merged_groups = how.merged_groups or 1
        if isinstance(work, Convolution) and work.window.groups % merged_groups:
            raise Decline(
                f"implementation.merged_groups must divide the {work.window.groups} groups; got {merged_groups}"
            )
        instructions = self.instructions(work, target)
        product = self.product(work, merged_groups)
        oriented, columns = product.oriented, None
        if isinstance(work, Convolution) and how.algorithm == "explicit":
            columns = Columns(product, work.problem.direction is Direction.BACKWARD_WEIGHT, work.signature)
            _, dense = next(columns.chunks(0))
            dense = dense.transposed() if oriented.is_transposed else dense
            oriented = replace(oriented, a=dense.a, b=dense.b)

        has_mma = any(each.element is product.a.tensor.element and not each.tf32 for each in target.matrix)
        is_fallback = has_mma and not instructions and work.problem.gemm is Gemm.AUTO
        tiles: tuple[tuple[int, int], ...] = CDNA_TILES if instructions and target.wave_size == 64 else TILES
        if is_fallback and how.family is None:  # These cannot win, so a few will do.
            tiles = SQUARE_TILES
        dot = dot_instruction(work.problem, target)
        search = Search(oriented, GemmSizes.of(product, target), target, instructions, dot, how)
        configs = search.configs(tiles)
        with_splits = partial(self._with_splits, work, search, columns, _DOT_PRODUCT_HANDICAP if is_fallback else 1)
        listed = [list(with_splits(config)) for config in configs]
        yield from chain.from_iterable(listed)

        if isinstance(work, Convolution) and work.statistics is not None:  # Moments need all of shared memory.
            return
        costs = [min(each.cost or math.inf for each in own) for own in listed]
        limit = _MAX_PERSISTENT_GAIN * min(costs, default=0)
        for config in (config for config, cost in zip(configs, costs, strict=True) if lists_all or cost < limit):
            tile_count = search.sizes.tiles(*_as_in_problem(config, (config.tile_m, config.tile_n)))
            for form in search.persistent_forms(config):
                if (lists_all or search.could_gain(config, tile_count, form.stream_k)) and not form.refusal:
                    yield from with_splits(form)

    def _with_splits(
        self,
        work: Convolution | Groups,
        search: Search,
        columns: Columns | None,
        handicap: float,
        config: TiledConfig,
    ) -> Iterator[Candidate]:
        """A candidate for each split-K count of one configuration."""
        how, scheduler = search.how, "interwave" if config.interwave else "intrawave"
        # A request for a scheduler leaves only the portable kernels, as on any other target.
        if config.multistage and config.target.has_wgmma and how.scheduler is None:
            handicap *= _HOPPER_HANDICAP
        tile_m, tile_n = _as_in_problem(config, (config.tile_m, config.tile_n))
        tiles = search.sizes.tiles(tile_m, tile_n)
        leading = (config.threads, tile_m, tile_n, *self.name_parameters(work, config), config.pipeline_name, scheduler)
        trailing = [f"merged {how.merged_groups}"] if how.merged_groups else []
        # Stored settings must keep their meaning, so these keys are left out where each block has one tile.
        persistence: Settings = {}
        if config.stream_k:
            persistence, trailing = {"stream_k": True}, [*trailing, "stream-k"]
        elif config.persistent:
            persistence, trailing = {"persistent": True}, [*trailing, "persistent"]
        for count in search.split_counts(config, tiles):
            name = printed(self.name, *leading, count, *trailing)
            if config.refusal:
                yield Candidate(self.name, name, config.refusal)
                continue
            settings: Settings = {
                "tile_m": tile_m,
                "tile_n": tile_n,
                "tile_k": config.tile_k,
                "pipeline": config.pipeline_name,
                "scheduler": scheduler,
                "split_k": count,
                "merged_groups": how.merged_groups or 1,
                "algorithm": how.algorithm or "implicit",
                "threads": config.threads,
                "instruction": config.instruction.name if config.instruction else None,
                **persistence,
            }
            product = search.product.transposed() if search.product.is_transposed else search.product
            splits = split_count(count, columns.product if columns else product)
            kernels = [name]
            if columns is None:
                plan = partial(plan_implicit, self.name, config, work, splits)
            else:
                plan = partial(plan_explicit, self.name, config, columns, splits)
                kernels.insert(0, IMAGE_TO_COLUMN)
            if count > 1 or (columns and columns.pixels_are_k):
                kernels.append(REDUCTION_KERNEL)
            if config.stream_k:
                kernels.append(FIXUP_KERNEL)
            estimate = partial(microseconds, config, search.sizes, tiles, count)
            cost = estimate(TiledCoefficients.of(config.target)) * handicap
            yield Candidate(self.name, name, None, cost, settings, tuple(kernels), plan, estimate)


def _as_in_problem(config: TiledConfig, pair: tuple[int, int]) -> tuple[int, int]:
    """A pair of figures for the kernel's M and N, in the order of the problem's M and N."""
    return (pair[1], pair[0]) if config.product.is_transposed else pair


class Xdl(TiledFamily):
    """On matrix cores, which CK calls XDL."""

    @property
    def honours(self) -> Honoured:
        return {**super().honours, "tf32": ANY_VALUE, "fast_sums": ANY_VALUE}

    def instructions(self, work: Convolution | Groups, target: Target) -> tuple[MatrixInstruction, ...]:
        fast_sums = requests_of(work).fast_sums
        found = tuple(each for each in matrix_instructions(work.problem, target) if each.fast_sums == fast_sums)
        if not found:
            raise Decline(
                "implementation.fast_sums asks for the fp8 wgmma of sm_90 or the fp8 mma.sync of sm_89 and sm_120: "
                "leave it out"
            )
        return found

    def name_parameters(self, work: Convolution | Groups, config: TiledConfig) -> tuple[object, ...]:
        if isinstance(work, Convolution):
            return super().name_parameters(work, config)
        # CK's order: KPerBlock, AK1, BK1, MPerXDL, NPerXDL, XDLs a wave, vector widths, XDLs a shuffle, padding.
        k1, side = 16 // config.element_bytes, config.atom_shape[0]
        per_wave = (config.wave_tile[0] // side, config.wave_tile[1] // side)
        vector_widths = (config.product.a.width, config.product.b.width)
        per_shuffle = (max(config.shuffle_height // side, 1), per_wave[1])
        pairs = [figure for pair in (per_wave, vector_widths, per_shuffle) for figure in _as_in_problem(config, pair)]
        return (config.tile_k, k1, k1, side, side, *pairs, "MNKPadding")


class Dl(TiledFamily):
    """On packed dot products or FMAs, which CK calls DL. It serves every type on every target."""

    def instructions(self, work: Convolution | Groups, target: Target) -> tuple[MatrixInstruction, ...]:
        if work.problem.gemm in (Gemm.XDL, Gemm.WMMA):
            raise Decline(f"gemm={work.problem.gemm.value!r} asks for matrix cores")
        return ()

    def name_parameters(self, work: Convolution | Groups, config: TiledConfig) -> tuple[object, ...]:
        if not isinstance(work, Convolution) or work.problem.direction is not Direction.FORWARD:
            return super().name_parameters(work, config)
        # CK's order: K0, the specialisation, and K1, the elements in one dot product. Our views specialise themselves.
        specialisation = "Default"
        if work.window.is_pointwise:
            specialisation = "Filter1x1Stride1Pad0" if set(work.problem.stride) == {1} else "Filter1x1Pad0"
        k1 = max(4 // config.element_bytes, 1)
        return (config.tile_k // k1, specialisation, k1)


class PatchEmbedding(Xdl):
    """Backward data where the stride equals the filter and channels are few, as in a vision transformer's stem."""

    def serves(self, work: Work) -> bool:
        if not (isinstance(work, Convolution) and super().serves(work)):
            return False
        window = work.window
        tiles_image = all(axis.taps == axis.stride and axis.dilation == 1 for axis in window.axes)
        return tiles_image and window.groups == 1 and window.c < 32 and any(axis.taps > 1 for axis in window.axes)

    def product(self, work: Convolution | Groups, merged_groups: int) -> Product:
        assert isinstance(work, Convolution)
        return unpatchify(work)
