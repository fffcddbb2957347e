"""The tilings and schedules that a direct kernel may have, and the search for the cheapest pairs of them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ckbuilder.families.base import Settings
from ckbuilder.families.common.cost import IMAGENET_UNIT, expected_tiles, is_imagenet_square, size_class
from ckbuilder.families.direct.config import DirectConfig, DirectSchedule, DirectTiling, step_chunks
from ckbuilder.families.direct.cost import DirectCoefficients, DirectSizes, microseconds
from ckbuilder.families.direct.geometry import ATOM, PatchLayout, Stencil
from ckbuilder.families.direct.views import NarrowestAccesses
from ckbuilder.index.values import ceil_div, even_share, product, round_up, upper_bound
from ckbuilder.index.views import SECTOR_BYTES
from ckbuilder.targets import MatrixInstruction, Target

LISTED_CONFIGS = 8
_TILE_PIXELS = (64, 128, 256, 512)
_MAX_COLUMNS = 128
_MAX_GROUPED_CHANNELS = 192
"""The most channels, of the source or the result, for which a block takes several GEMMs."""
_MAX_THREADS = 512
_ASYNC_STAGES = (1, 2, 3, 4)
_MAX_ATOMS_PER_WAVE = 24
_MAX_SLICED_ATOMS_PER_WAVE = 36
"""A sliced kernel is bound by its MMAs, and a larger wave tile reads less for each."""


class CostedConfig(NamedTuple):
    cost: float
    config: DirectConfig
    sizes: DirectSizes


class Extents(NamedTuple):
    """A problem's pixels as selection sees them. Open sizes count as their size classes."""

    pixels: int
    sides: list[int]
    """The images, and then the windows on each axis."""
    may_overhang: list[bool]
    """For each of those, whether it is unknown which tiles divide it."""

    @staticmethod
    def of(stencil: Stencil, target: Target) -> "Extents":
        batch, windows = stencil.batch, [axis.windows for axis in stencil.axes]
        pixels = size_class(upper_bound(product([batch, *windows])), target)
        # All open sides that are longer than a tile can be get the same tiles.
        longest = 64 if len(windows) > 1 else 1024
        sides = [side if type(side) is int else min(size_class(side, target, 8), longest) for side in windows]
        may_overhang = [False, *(type(side) is not int for side in windows)]
        if is_imagenet_square(windows):
            may_overhang[-2:] = False, False
            sides[-2:] = [sides[-1] * IMAGENET_UNIT // 8] * 2
        images = batch if type(batch) is int else ceil_div(pixels, math.prod(sides))
        return Extents(pixels, [images, *sides], may_overhang)

    def tiles(self, tile: tuple[int, ...]) -> float:
        return math.prod(map(expected_tiles, self.sides, tile, self.may_overhang))

    def sizes(self, tile: tuple[int, ...]) -> DirectSizes:
        pixel_tiles = self.tiles(tile) * self.pixels / math.prod(self.sides)
        return DirectSizes(self.pixels, pixel_tiles)


def schedule_settings(schedule: DirectSchedule) -> Settings:
    """Users' tuning files and bundles hold these keys and values."""
    return {
        "waves": schedule.waves,
        "m": schedule.m,
        "n": schedule.n,
        "buffers": schedule.stages,
        "filters": "registers" if schedule.filters_in_registers else "shared",
        "hoisted": schedule.hoisted,
    }


def cheapest(
    stencils: Sequence[Stencil], target: Target, instruction: MatrixInstruction, stored: Settings | None
) -> list[CostedConfig]:
    """Configurations that fit, from the cheapest. The stencils differ in their slices alone.

    There are hundreds, so this is a coordinate descent: it varies the schedule and the tiling in turn. Its path follows
    estimates that a later release may refine, so a `stored` schedule is tried on every tiling instead.
    """
    search = _Descent(dict(_tilings(stencils, target, instruction)), DirectCoefficients.of(target))
    if stored is not None:
        for schedule in _reachable_schedules(list(search.sizes), target):
            if schedule_settings(schedule).items() <= stored.items():
                search.vary_tiling(schedule)
        return search.ranking()

    # It starts with every schedule on a tiling of moderate size, or on the nearest one that any schedule fits.
    moderate_bytes = target.multiprocessor_shared_bytes / 10
    for tiling in sorted(search.sizes, key=lambda each: abs(math.log(each.tile_bytes / moderate_bytes))):
        search.evaluate(tiling, _schedules(tiling))
        if search.best(1):
            break

    # Larger tiles want more waves, so up to three wave counts go on, each with its best schedule.
    best_by_waves = {each.schedule.waves: each.schedule for each in reversed(search.best(LISTED_CONFIGS))}
    for schedule in list(best_by_waves.values())[-3:]:
        search.vary_tiling(schedule)
    best_tilings = list(dict.fromkeys(each.tiling for each in search.best(LISTED_CONFIGS)))
    for tiling in best_tilings[:2]:
        search.evaluate(tiling, _schedules(tiling))

    # Stages and hoisting had one likely value until now.
    for config in search.best(4):
        search.evaluate(config.tiling, _pipeline_variants(config))
    for config in search.best(2):
        search.vary_tiling(config.schedule)
    return search.ranking()


class _Descent:
    """The configurations that have been evaluated so far."""

    def __init__(self, sizes: dict[DirectTiling, DirectSizes], model: DirectCoefficients) -> None:
        self.sizes, self._model = sizes, model
        self._seen: set[tuple[DirectTiling, DirectSchedule]] = set()
        self._fitting: list[CostedConfig] = []

    def evaluate(self, tiling: DirectTiling, schedules: Iterable[DirectSchedule]) -> None:
        for schedule in schedules:
            if (tiling, schedule) in self._seen:
                continue
            self._seen.add((tiling, schedule))
            config, sizes = DirectConfig(tiling, schedule), self.sizes[tiling]
            if config.occupancy:
                self._fitting.append(CostedConfig(microseconds(config, sizes, self._model), config, sizes))
            else:
                self.evaluate(tiling, _fallbacks(config))

    def vary_tiling(self, schedule: DirectSchedule) -> None:
        for tiling in self.sizes:
            self.evaluate(tiling, _adapted(schedule, tiling))

    def ranking(self) -> list[CostedConfig]:
        return sorted(self._fitting, key=lambda each: each.cost)

    def best(self, count: int) -> list[DirectConfig]:
        return [each.config for each in self.ranking()[:count]]


def _tilings(
    stencils: Sequence[Stencil], target: Target, instruction: MatrixInstruction
) -> Iterator[tuple[DirectTiling, DirectSizes]]:
    """Every slice and channel tile with every pixel tile."""
    first = stencils[0]
    extents, accesses = Extents.of(first, target), NarrowestAccesses(first)
    tiles = dict.fromkeys(pixel_tile(first, extents, max_pixels) for max_pixels in _TILE_PIXELS)
    for stencil, (gemms, gemm_channels), tile in itertools.product(stencils, _channel_tiles(first), tiles):
        if gemm_channels * stencil.phases <= _MAX_COLUMNS:
            layout = PatchLayout(stencil, tile, gemms, gemm_channels, step_chunks(instruction))
            yield DirectTiling(layout, accesses, target, instruction), extents.sizes(tile)


def _channel_tiles(stencil: Stencil) -> list[tuple[int, int]]:
    """The channels that a block may take, each as a count of GEMMs and the result channels of one."""
    merged = stencil.merged_groups
    if stencil.groups == 1:
        limits = (32, 64, 128) if stencil.element_bytes == 2 else (16, 32, 64, 128)
        return [(1, channels) for channels in sorted({min(most, stencil.result_channels) for most in limits})]
    if stencil.is_sliced:
        return [(1, stencil.result_channels)]
    wider_side = merged * max(stencil.source_channels, stencil.result_channels)
    most_gemms = min(ceil_div(stencil.groups, merged), max(_MAX_GROUPED_CHANNELS // wider_side, 1))
    return [(gemms, merged * stencil.result_channels) for gemms in (1, 2, 4, 8) if gemms <= most_gemms]


def pixel_tile(
    stencil: Stencil, extents: Extents, max_pixels: int, unit: int = ATOM, load_weight: float = 1
) -> tuple[int, ...]:
    """The tile of up to `max_pixels` with which the least is loaded and multiplied, halo and overhang included.

    Pixels are multiplied `unit` at a time, and loading one costs `load_weight` times as much as multiplying it.
    """
    halos = [0.0, *(max(axis.reach + 1 - axis.stride, 0) / axis.stride for axis in stencil.axes)]
    # Each row also wastes about a sector at its ends.
    sector_elements = SECTOR_BYTES // stencil.element_bytes
    # With channels first, a tile's rows are whole sectors, so that no two blocks store to one. The 16 pixels of a
    # sector of 16-bit elements would overhang too much.
    row_unit = sector_elements if stencil.channels_first and sector_elements <= 8 else 1
    channels = 1 if row_unit > 1 else stencil.groups * min(stencil.source_channels, stencil.result_channels)
    halos[-1] += sector_elements / channels

    def total_work(tile: tuple[int, ...]) -> float:
        loaded = math.prod([side + halo for side, halo in zip(tile, halos, strict=True)])
        multiplied, overhead = round_up(math.prod(tile), unit), unit
        return extents.tiles(tile) * (load_weight * loaded + multiplied + overhead)

    # From the last axis on, each takes a power-of-two share of the pixels that are left. The images take the rest.
    images, *sides = extents.sides
    tiles: set[tuple[int, ...]] = {()}
    for extent in reversed(sides):
        inner_tiles, tiles = tiles, set()
        for inner in inner_tiles:
            room = max_pixels // math.prod(inner)
            step = 1 if inner else row_unit
            shares = [share for share in (1, 2, 4, 8, 16) if share * step <= room]
            tiles |= {(min(round_up(even_share(extent, room // share), step), extent), *inner) for share in shares}
    whole_tiles = sorted((even_share(images, max_pixels // math.prod(tile)), *tile) for tile in tiles)
    return min(whole_tiles, key=total_work)


def _schedules(tiling: DirectTiling) -> Iterator[DirectSchedule]:
    """Every wave tile and wave count, with the likeliest stages and hoisting."""
    stencil, target = tiling.stencil, tiling.target
    if stencil.is_wgrad:
        window_atoms = ceil_div(stencil.window_elements, ATOM)
        m_values = sorted({ceil_div(window_atoms, waves) for waves in (1, 2, 3, 4, 8, 16)})
        m_and_filters = [(m, False) for m in m_values]
    else:
        m_and_filters = [(2, True), (1, True), (2, False), (4, False)]
    stages = 2 if tiling.has_async_load else 1
    hoisted = _can_hoist(target) and not stencil.channels_first  # There the patch itself takes many registers.
    wave_counts = (4, 8, _MAX_THREADS // target.wave_size)
    for n, (m, filters_in_registers), waves in itertools.product((1, 2, 3, 4), m_and_filters, wave_counts):
        if m * n <= (_MAX_SLICED_ATOMS_PER_WAVE if stencil.is_sliced else _MAX_ATOMS_PER_WAVE):
            yield from _adapted(DirectSchedule(waves, m, n, stages, filters_in_registers, hoisted), tiling)


def _reachable_schedules(tilings: Sequence[DirectTiling], target: Target) -> Iterator[DirectSchedule]:
    """All that the descent can come to, whatever the estimates."""
    wave_tiles = {(each.m, each.n, each.filters_in_registers) for tiling in tilings for each in _schedules(tiling)}
    for (m, n, filters_in_registers), waves, stages, hoisted in itertools.product(
        wave_tiles,
        range(1, _MAX_THREADS // target.wave_size + 1),
        _ASYNC_STAGES if any(tiling.has_async_load for tiling in tilings) else (1,),
        {False, _can_hoist(target)},
    ):
        yield DirectSchedule(waves, m, n, stages, filters_in_registers, hoisted)


def _can_hoist(target: Target) -> bool:
    """AMD's compiler leaves these kernels no registers to spare."""
    return target.compiler == "ptxas"


def _adapted(schedule: DirectSchedule, tiling: DirectTiling) -> list[DirectSchedule]:
    """The schedule with its waves rounded to a whole grid on this tiling, or nothing if its wave tile does not suit."""
    layout = tiling.layout
    if ceil_div(layout.columns, ATOM) % schedule.n:
        return []
    min_waves = layout.gemms * math.prod(tiling.waves_across(schedule.m, schedule.n))
    if min_waves * tiling.target.wave_size > _MAX_THREADS:
        return []
    waves = max(schedule.waves // min_waves, 1) * min_waves
    return [schedule if waves == schedule.waves else schedule._replace(waves=waves)]


def _fallbacks(config: DirectConfig) -> list[DirectSchedule]:
    """What to try when a configuration does not fit."""
    schedule, patch = config.schedule, config.tiling.patch
    if config.shared_bytes > config.target.shared_bytes:
        return [schedule._replace(stages=schedule.stages - 1)] if schedule.stages > 1 else []
    if schedule.hoisted:
        return [schedule._replace(hoisted=False)]
    # With more threads, each holds less of a patch that passes through registers.
    can_double = not patch.is_async and 2 * config.threads <= _MAX_THREADS
    return [schedule._replace(waves=2 * schedule.waves)] if can_double else []


def _pipeline_variants(config: DirectConfig) -> Iterator[DirectSchedule]:
    schedule = config.schedule
    if _can_hoist(config.target):
        yield schedule._replace(hoisted=not schedule.hoisted)
    if config.tiling.has_async_load:
        yield from (schedule._replace(stages=stages) for stages in _ASYNC_STAGES)
