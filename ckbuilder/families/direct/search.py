"""The tilings and shapes that a patch kernel may have, and the search for the cheapest."""

import itertools
import math
from collections.abc import Iterable, Iterator
from operator import itemgetter

from ckbuilder.families.common.cost import size_class
from ckbuilder.families.direct.block import Block, Shape, Tiling
from ckbuilder.families.direct.cost import Estimate
from ckbuilder.families.direct.layout import Layout
from ckbuilder.families.direct.stencil import CHUNK, SIDE, Stencil
from ckbuilder.families.direct.views import Accesses
from ckbuilder.index.values import ceil_div, product, round_up, upper_bound
from ckbuilder.targets import MatrixInstruction, Target

_LISTED = 8
_MAX_COLUMNS = 128
_MAX_THREADS = 512


def cheapest(stencil: Stencil, target: Target, instruction: MatrixInstruction) -> list[tuple[float, Block]]:
    """A few blocks that fit, with their cycles. There are hundreds, so the search changes one thing at a time."""
    estimates = {each.tiling: each for each in _estimates(stencil, target, instruction)}
    weighed: dict[tuple[Tiling, Shape], tuple[float, Block]] = {}

    def weigh(tiling: Tiling, shapes: Iterable[Shape]) -> None:
        for shape in shapes:
            if (tiling, shape) in weighed:
                continue
            block = Block(tiling, shape)
            weighed[tiling, shape] = estimates[tiling].cycles(block) if block.resident else math.inf, block
            if not block.resident:
                weigh(tiling, _leaner(block))

    def best(count: int) -> list[Block]:
        return [block for _, block in sorted(weighed.values(), key=itemgetter(0))[:count] if block.resident]

    def vary_tiling(shape: Shape) -> None:
        for tiling in estimates:
            weigh(tiling, _fitted(shape, tiling))

    # It starts with every shape on a tiling of middling size, or on the next that any fits.
    middling = target.multiprocessor_shared_bytes / 10
    for tiling in sorted(estimates, key=lambda each: abs(math.log(estimates[each].tile_bytes / middling))):
        weigh(tiling, _shapes(tiling))
        if best(1):
            break
    # The best with each count of waves, since larger tiles want more.
    for shape in list({block.shape.waves: block.shape for block in best(_LISTED)[::-1]}.values())[-3:]:
        vary_tiling(shape)
    for tiling in list(dict.fromkeys(block.tiling for block in best(_LISTED)))[:2]:
        weigh(tiling, _shapes(tiling))
    for block in best(4):
        weigh(block.tiling, _neighbours(block))
    for block in best(2):
        vary_tiling(block.shape)
    return [weighed[block.tiling, block.shape] for block in best(_LISTED)]


def _estimates(stencil: Stencil, target: Target, instruction: MatrixInstruction) -> Iterator[Estimate]:
    """One for each tiling. Tiles are made for the classes of open sizes, and past a tile's size those are all alike."""
    batch, sides = stencil.work.window.batch, [slide.output_size for slide in stencil.slides]
    longest = 64 if len(sides) > 1 else 1024
    extents = [side if type(side) is int else min(size_class(side, target, 8), longest) for side in sides]
    places = size_class(upper_bound(product([batch, *sides])), target)
    extents.insert(0, batch if type(batch) is int else ceil_div(places, math.prod(extents)))

    accesses, step_chunks = Accesses(stencil), 4 if instruction.lanes == "Cdna" else 2
    tiles = dict.fromkeys(_tile(stencil, extents, pixels) for pixels in (64, 128, 256, 512))
    for (bundles, span), tile in itertools.product(_channel_shares(stencil), tiles):
        if span * stencil.phases <= _MAX_COLUMNS:
            tiling = Tiling(Layout(stencil, tile, bundles, span, step_chunks), accesses, target, instruction)
            yield Estimate(tiling, places, math.prod(map(ceil_div, extents, tile)) * places / math.prod(extents))


def _channel_shares(stencil: Stencil) -> list[tuple[int, int]]:
    """What a block may take: so many bundles, of so many result channels each."""
    if stencil.groups == 1:
        return [(1, span) for span in sorted({min(span, stencil.outputs) for span in (32, 64, 128)})]
    span, widest = stencil.merged * stencil.outputs, stencil.merged * max(stencil.inputs, stencil.outputs)
    counts = (count for count in (1, 2, 4, 8) if (count - 1) * stencil.merged < stencil.groups)
    return [(count, span) for count in counts if count == 1 or count * widest <= 192]


def _tile(stencil: Stencil, extents: list[int], most_pixels: int) -> tuple[int, ...]:
    """The tile of up to so many pixels with which the least is staged and multiplied, halo and overhang included."""
    halos = [0.0, *(max(slide.reach + 1 - slide.stride, 0) / slide.stride for slide in stencil.slides)]
    # Short rows also use a part of their first and last lines of memory.
    halos[-1] += 16 / (stencil.groups * min(stencil.inputs, stencil.outputs))

    def evened(extent: int, side: int) -> int:
        return ceil_div(extent, ceil_div(extent, side))

    def waste(tile: tuple[int, ...]) -> float:
        staged = math.prod([side + halo for side, halo in zip(tile, halos, strict=True)])
        return math.prod(map(ceil_div, extents, tile)) * (staged + round_up(math.prod(tile), SIDE) + 16)

    tiles: set[tuple[int, ...]] = {()}
    for extent in extents[:0:-1]:
        rooms = [(tile, most_pixels // math.prod(tile)) for tile in tiles]
        tiles = {
            (evened(extent, room // cut), *tile) for tile, room in rooms for cut in (1, 2, 4, 8, 16) if cut <= room
        }
    return min(sorted((evened(extents[0], most_pixels // math.prod(tile)), *tile) for tile in tiles), key=waste)


def _shapes(tiling: Tiling) -> Iterator[Shape]:
    layout, target = tiling.layout, tiling.target
    if layout.stencil.is_wgrad:
        deep = ceil_div(layout.stencil.chunks * CHUNK, SIDE)
        kinds = [(m, False) for m in sorted({ceil_div(deep, cut) for cut in (1, 2, 3, 4, 8, 16)})]
    else:
        kinds = [(2, True), (1, True), (2, False), (4, False)]
    # Hoisting is the likelier choice, unless the patch itself takes many registers.
    buffers, hoisted = 2 if tiling.is_async else 1, target.compiler == "ptxas" and not layout.stencil.channels_first
    for n in (n for n in (1, 2, 3, 4) if ceil_div(layout.columns, SIDE) % n == 0):
        for (m, in_registers), waves in itertools.product(kinds, (4, 8, _MAX_THREADS // target.wave_size)):
            if m * n <= 24:
                yield from _fitted(Shape(waves, m, n, buffers, in_registers, hoisted), tiling)


def _fitted(shape: Shape, tiling: Tiling) -> list[Shape]:
    """The shape with about as many waves that divides this tiling's work evenly, if there is one."""
    layout = tiling.layout
    column_parts, left = divmod(ceil_div(layout.columns, SIDE), shape.n)
    depth_parts = ceil_div(layout.stencil.chunks * CHUNK, SIDE * shape.m) if layout.stencil.is_wgrad else 1
    least = layout.bundles * column_parts * depth_parts
    if left or least * tiling.target.wave_size > _MAX_THREADS:
        return []
    return [shape if shape.waves % least == 0 else shape._replace(waves=max(shape.waves // least, 1) * least)]


def _leaner(block: Block) -> list[Shape]:
    """What to try when a block does not fit."""
    shape, tiling = block.shape, block.tiling
    if block.shared_bytes > tiling.target.shared_bytes:
        return [shape._replace(buffers=shape.buffers - 1)] if shape.buffers > 1 else []
    if shape.hoisted:
        return [shape._replace(hoisted=False)]
    # More threads each hold less of a patch that passes through registers.
    can_double = not tiling.patch.is_async and 2 * block.threads <= _MAX_THREADS
    return [shape._replace(waves=2 * shape.waves)] if can_double else []


def _neighbours(block: Block) -> Iterator[Shape]:
    shape = block.shape
    if block.tiling.target.compiler == "ptxas":  # AMD's kernels have no registers to spare.
        yield shape._replace(hoisted=not shape.hoisted)
    if block.tiling.is_async:
        yield from (shape._replace(buffers=count) for count in (1, 2, 3, 4))
