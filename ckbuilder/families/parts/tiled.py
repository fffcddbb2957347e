"""What the portable families share: they honour `gemm` and `implementation`, and list the tilings that are left."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ckbuilder.families.base import Candidate, Decline, Family, Settings, printed
from ckbuilder.families.parts.estimates import CLOCKS_PER_US, Sizes, split_counts
from ckbuilder.families.parts.gather import IMAGE_TO_COLUMN, SUM_SLICES
from ckbuilder.families.parts.mma import dot_instruction, matrix_instructions
from ckbuilder.families.parts.tiled_cost import launch_clocks, step_clocks
from ckbuilder.families.parts.tiled_plan import plan_tiled
from ckbuilder.families.parts.tiling import Tiling
from ckbuilder.index.products import Product, convolve, multiply
from ckbuilder.index.sums import Columns
from ckbuilder.index.values import ceil_div, derived
from ckbuilder.index.work import Convolution, Groups, Work
from ckbuilder.problem import Direction, Gemm, Implementation
from ckbuilder.targets import MatrixInstruction, Target

TILES = (
    (256, 128), (128, 256), (128, 128), (256, 64), (64, 256), (128, 64), (64, 128), (64, 64),
    (128, 32), (32, 128), (64, 32), (32, 64), (128, 16), (16, 128), (32, 32), (16, 16),
)  # fmt: skip
LARGEST_TILE = (256, 256)  # Only CDNA has the registers for it.
DEPTH_BYTES = (128, 64)
MOST_SLICES = 4096
_SIDES = (16, 32, 64, 128, 256)


class TiledFamily(Family):
    """A family that runs `kernel_src/tiled_gemm.hpp`."""

    uses_matrix_cores: bool

    def product(self, work: Convolution | Groups, how: Implementation) -> Product:
        """The work as matrix products."""
        if isinstance(work, Groups):
            if (how.split_k or 1) > 1 or (how.merged_groups or 1) > 1 or how.algorithm == "explicit":
                raise Decline("a grouped GEMM is one launch: leave out split_k, merged_groups and algorithm")
            return multiply(work)
        merged = how.merged_groups or 1
        if work.window.groups % merged:
            raise Decline(f"implementation.merged_groups must divide the {work.window.groups} groups; got {merged}")
        if (how.split_k or 1) > MOST_SLICES:
            raise Decline(f"implementation.split_k can be at most {MOST_SLICES}; got {how.split_k}")
        return convolve(work, merged)

    def parameters(self, work: Convolution | Groups, tiling: Tiling) -> tuple[object, ...]:
        """What its name prints after the block size and the tile's M and N."""
        return (tiling.tile_k, *tiling.op_shape, tiling.product.a.width, tiling.product.b.width)

    def _instructions(
        self, work: Convolution | Groups, how: Implementation, target: Target
    ) -> tuple[MatrixInstruction, ...]:
        gemm = work.problem.gemm
        if not self.uses_matrix_cores:
            if how.tf32 or how.fast_sums:
                raise Decline(f"implementation.{'tf32' if how.tf32 else 'fast_sums'} asks for matrix cores")
            if gemm in (Gemm.XDL, Gemm.WMMA):
                raise Decline(f"gemm={gemm.value!r} asks for matrix cores")
            return ()
        found = tuple(each for each in matrix_instructions(work.problem, target) if each.fast_sums == how.fast_sums)
        if not found:
            raise Decline(
                "implementation.fast_sums asks for the fp8 wgmma of sm_90 or the fp8 mma.sync of sm_89 and sm_120: "
                "leave it out"
            )
        return found

    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        assert isinstance(work, Convolution | Groups)
        how = work.problem.implementation or Implementation()
        product = self.product(work, how)
        instructions = self._instructions(work, how, target)
        # Matrix cores never lose to dot products, though on a tiny problem the estimates are too close to say so.
        has_better = any(each.element is product.a.tensor.element and not each.tf32 for each in target.matrix)
        handicap = 2 if has_better and not instructions and work.problem.gemm is Gemm.AUTO else 1
        dot = dot_instruction(work.problem, target)
        sizes, columns = Sizes.of(product, target), None
        first = (IMAGE_TO_COLUMN,) if how.algorithm == "explicit" else ()
        oriented = product.oriented
        if isinstance(work, Convolution) and how.algorithm == "explicit":
            columns = Columns(product, work.problem.direction is Direction.BACKWARD_WEIGHT, work.signature)
            dense = next(columns.steps(0))[1]
            dense = dense.transposed() if oriented.is_transposed else dense
            oriented = replace(oriented, a=dense.a, b=dense.b)

        shapes: tuple[tuple[int, int], ...] = (LARGEST_TILE, *TILES) if instructions and target.wave == 64 else TILES
        if handicap > 1 and how.family is None:  # They cannot win, so a few will do.
            shapes = tuple((m, n) for m, n in TILES if m == n)
        for tile, tiling in _tilings(oriented, sizes, target, instructions, dot, how, shapes):
            tiles, steps = sizes.tiles(*tile), ceil_div(sizes.k, tiling.tile_k)
            counts = [how.split_k or 1]
            if how.split_k is None and isinstance(work, Convolution) and not tiling.refusal:
                counts = split_counts(tiles, steps, target.units * tiling.resident)
            step = 0.0 if tiling.refusal else step_clocks(tiling)
            for count in counts:
                scheduler = "interwave" if tiling.interwave else "intrawave"
                extras = (
                    tiling.pipeline,
                    scheduler,
                    count,
                    *([f"merged {how.merged_groups}"] if how.merged_groups else []),
                )
                name = printed(self.name, tiling.threads, *tile, *self.parameters(work, tiling), *extras)
                if tiling.refusal:
                    yield Candidate(self.name, name, tiling.refusal)
                    continue
                settings: Settings = {
                    "tile_m": tile[0],
                    "tile_n": tile[1],
                    "tile_k": tiling.tile_k,
                    "pipeline": tiling.pipeline,
                    "scheduler": scheduler,
                    "split_k": count,
                    "merged_groups": how.merged_groups or 1,
                    "algorithm": how.algorithm or "implicit",
                    "threads": tiling.threads,
                    "instruction": tiling.instruction.name if tiling.instruction else None,
                }
                # With open sizes the count is a launch argument, so that the classes can share a kernel.
                slices = 1 if count == 1 else derived(count, "slices", product.e.rows.extent, product.a.cols.extent)
                last = (SUM_SLICES,) if count > 1 or (columns and columns.pixels_are_depth) else ()
                cost = launch_clocks(tiling, step, sizes, tiles, count) / CLOCKS_PER_US * handicap
                plan = partial(plan_tiled, self.name, tiling, work.signature, slices, columns)
                yield Candidate(self.name, name, None, cost, settings, (*first, name, *last), plan)


class ConvolutionFamily(TiledFamily):
    """One direction of convolution, with or without matrix cores."""

    direction: Direction

    def serves(self, work: Work) -> bool:
        return isinstance(work, Convolution) and work.problem.direction is self.direction


def _pipelines(
    target: Target, how: Implementation, steps: int, is_compute_bound: bool, uses_matrix_cores: bool
) -> list[tuple[str, bool]]:
    """The pipelines worth weighing, each with whether it is scheduled interwave."""
    interwave = how.scheduler == "interwave"
    if interwave and not target.is_amd:
        raise Decline(
            f"interwave scheduling needs AMD's wave priorities, and the target is {target.name}: leave it out"
        )
    if how.pipeline:
        return [(how.pipeline, interwave)]
    if not target.is_amd:
        return [(f"async{buffers}", False) for buffers in ((2,) if steps <= 2 else (3, 4))]
    # Short reductions want the most blocks, memory-bound ones the most loads in flight, the rest an overlapped loop.
    if is_compute_bound and not interwave:
        overlapped = ("v3", "v4", "v5") if uses_matrix_cores else ("v4",)
        return [(name, False) for name in ("v1", *(overlapped if steps > 2 else ()))]
    return [("v1", interwave), *([("v2", how.scheduler != "intrawave")] if steps > 3 else [])]


def _tilings(
    product: Product,
    sizes: Sizes,
    target: Target,
    instructions: tuple[MatrixInstruction, ...],
    dot: str | None,
    how: Implementation,
    tiles: tuple[tuple[int, int], ...],
) -> Iterator[tuple[tuple[int, int], Tiling]]:
    """Each with its tile in the problem's own orientation."""
    size = product.a.tensor.element.bytes
    rate = target.matrix_flops * 2 / size if instructions else 2 * target.lanes
    intensity = 2 * sizes.m * sizes.n * sizes.k * sizes.batches / max(sizes.least_bytes, 1)
    is_compute_bound = intensity > rate / target.memory_bytes

    def configure(shapes: list[tuple[int, int, int]]) -> Iterator[tuple[tuple[int, int], Tiling]]:
        for m, n, k in shapes:
            steps = ceil_div(sizes.k, k)
            for pipeline, interwave in _pipelines(target, how, steps, is_compute_bound, bool(instructions)):
                sides = (n, m) if product.is_transposed else (m, n)
                yield (m, n), Tiling(product, target, instructions, dot, *sides, k, pipeline, interwave)

    if how.tile:
        if how.tile[0] not in _SIDES or how.tile[1] not in _SIDES or how.tile[2] not in (8, *_SIDES):
            raise Decline(f"implementation.tile takes powers of two, from 16 (8 for K) to 256; got {how.tile}")
        yield from configure([how.tile])
        return
    # A tile twice as large as the problem never wins.
    fitting = [(m, n) for m, n in tiles if m < max(2 * sizes.m, 33) and n < max(2 * sizes.n, 33)]
    depths = [depth // size for depth in DEPTH_BYTES if depth < 2 * sizes.k * size or depth == DEPTH_BYTES[-1]]
    # Nor does one with under an eighth of the largest area that still fills the chip, unless all larger are refused.
    busy = [m * n for m, n in fitting if sizes.tiles(m, n) * max(sizes.k // 512, 1) >= 2 * target.units]
    least_area = max(busy, default=0) / 8
    large = list(configure([(m, n, k) for m, n in fitting if m * n >= least_area for k in depths]))
    yield from large
    if all(tiling.refusal for _, tiling in large):
        yield from configure([(m, n, k) for m, n in fitting if m * n < least_area for k in depths])
