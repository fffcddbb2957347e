"""What the families that stage a patch share: the limits that they decline by, and the blocks that they weigh."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from ckbuilder.families.base import Candidate, Decline, Family, Settings, printed
from ckbuilder.families.parts.estimates import CLOCKS_PER_US, size_class
from ckbuilder.families.parts.gather import SUM_SLICES
from ckbuilder.families.parts.patch import CHUNK, SIDE, Layout, Stencil
from ckbuilder.families.parts.patch_block import Block
from ckbuilder.families.parts.tiled import matrix_instructions
from ckbuilder.index.values import ceil_div, most, product, round_up
from ckbuilder.index.work import Convolution, Work
from ckbuilder.problem import Implementation
from ckbuilder.targets import MatrixInstruction, Target

LISTED = 8
_MOST_DEPTH = 4608
"""The loop over it is unrolled."""
_MOST_COLUMNS = 128
_MOST_THREADS = 512


class PatchFamily(Family):
    def candidates(self, work: Work, target: Target) -> Iterator[Candidate]:
        assert isinstance(work, Convolution)
        instruction, stencil = _instruction(work, target), Stencil(work)
        if stencil.chunks * CHUNK > _MOST_DEPTH:
            raise Decline(f"a window takes at most {_MOST_DEPTH} elements; this one has {stencil.chunks * CHUNK}")
        for clocks, block in _cheapest(stencil, instruction, target):
            layout = block.layout
            settings: Settings = {
                "tile": "x".join(map(str, layout.tile)),
                "channels": layout.bundles * layout.span,
                **{name: getattr(block, name) for name in ("waves", "m", "n", "buffers")},
                "filters": "registers" if block.in_registers else "shared",
            }
            name = printed(self.name, *settings.values(), *["hoisted"] * block.hoisted)
            kernels = (name, SUM_SLICES) if stencil.is_gradient else (name,)
            settings, plan = {**settings, "hoisted": block.hoisted}, partial(block.plan, self.name)
            yield Candidate(self.name, name, None, clocks / CLOCKS_PER_US, settings, kernels, plan)


def _cheapest(stencil: Stencil, instruction: MatrixInstruction, target: Target) -> list[tuple[float, Block]]:
    """With their clocks. Tiles are made for the classes of open sizes, and past a tile's size those are all alike."""
    batch, sides = stencil.work.window.batch, [slide.places for slide in stencil.slides]
    longest = 64 if len(sides) > 1 else 1024
    extents = [side if type(side) is int else min(size_class(side, target, 8), longest) for side in sides]
    places = size_class(most(product([batch, *sides])), target)
    extents.insert(0, batch if type(batch) is int else ceil_div(places, math.prod(extents)))

    def weigh(blocks: Iterable[Block], count: int) -> list[tuple[float, Block]]:
        tiles = ((math.prod(map(ceil_div, extents, each.layout.tile)), each) for each in blocks if each.resident)
        weighed = ((each.clocks(places, number * places / math.prod(extents)), each) for number, each in tiles)
        return heapq.nsmallest(count, weighed, key=lambda pair: pair[0])

    layouts = _layouts(stencil, extents, instruction)
    best = [
        block for _, block in weigh((b for each in layouts for b in _blocks(each, instruction, target)), 4 * LISTED)
    ]
    if not best:
        raise Decline(f"its filters and a patch do not fit a block of {target.name}")
    best += [replace(block, buffers=3) for block in best if block.buffers == 2]
    # AMD's kernels have no registers to spare.
    return weigh(best + [replace(block, hoisted=True) for block in best if not target.is_amd], LISTED)


def _instruction(work: Convolution, target: Target) -> MatrixInstruction:
    how, element = work.problem.implementation or Implementation(), work.problem.dtype.element(target.fp8)
    if element.bytes != 2:
        raise Decline(f"it multiplies fp16 and bf16; got {work.problem.dtype}")
    instructions = matrix_instructions(element, work.problem.gemm, how, target)
    if how != Implementation(family=how.family):
        raise Decline("it is no tiled GEMM: of implementation's fields it takes only family")
    if not work.window.batch:
        raise Decline("the batch is empty")
    return next(each for each in instructions if each.size == SIDE)


def _tile(stencil: Stencil, extents: list[int], most_pixels: int) -> tuple[int, ...]:
    """The tile of up to so many pixels with which the least is staged and multiplied, halo and overhang included."""

    def evened(extent: int, side: int) -> int:
        return ceil_div(extent, ceil_div(extent, side))

    def waste(tile: tuple[int, ...]) -> float:
        *outer, last = (
            side + max((slide.taps - 1) * slide.dilation + 1 - slide.stride, 0) / slide.stride
            for side, slide in zip(tile[1:], stencil.slides, strict=True)
        )
        # Short rows also use a part of their first and last lines of memory.
        staged = tile[0] * math.prod(outer) * (last + 16 / (stencil.groups * min(stencil.inputs, stencil.outputs)))
        return math.prod(map(ceil_div, extents, tile)) * (staged + round_up(math.prod(tile), SIDE) + 16)

    tiles: set[tuple[int, ...]] = {()}
    for extent in extents[:0:-1]:
        rooms = [(tile, most_pixels // math.prod(tile)) for tile in tiles]
        tiles = {
            (evened(extent, room // cut), *tile) for tile, room in rooms for cut in (1, 2, 4, 8, 16) if cut <= room
        }
    return min(sorted((evened(extents[0], most_pixels // math.prod(tile)), *tile) for tile in tiles), key=waste)


def _layouts(stencil: Stencil, extents: list[int], instruction: MatrixInstruction) -> Iterator[Layout]:
    if stencil.groups > 1:
        span, widest = stencil.merged * stencil.outputs, stencil.merged * max(stencil.inputs, stencil.outputs)
        counts = (count for count in (1, 2, 4, 8) if (count - 1) * stencil.merged < stencil.groups)
        shares = [(count, span) for count in counts if count == 1 or count * widest <= 192]
    else:
        spans = {min(span, stencil.outputs) for span in (32, 64, 128)}
        shares = [(1, span) for span in sorted(spans)]
    tiles = dict.fromkeys(_tile(stencil, extents, pixels) for pixels in (64, 128, 256, 512))
    for (bundles, span), tile in itertools.product(shares, tiles):
        if span * stencil.phases <= _MOST_COLUMNS:
            yield Layout(stencil, tile, bundles, span, 4 if instruction.lanes == "Cdna" else 2)


def _blocks(layout: Layout, instruction: MatrixInstruction, target: Target) -> Iterator[Block]:
    across, deep = ceil_div(layout.columns, SIDE), ceil_div(layout.stencil.chunks * CHUNK, SIDE)
    if layout.stencil.is_gradient:
        shapes = [(m, False, ceil_div(deep, m)) for m in sorted({ceil_div(deep, cut) for cut in (1, 2, 3, 4, 8, 16)})]
    else:
        shapes = [(2, True, 1), (1, True, 1), (2, False, 1), (4, False, 1)]
    for n, (m, in_registers, depth_parts) in itertools.product((1, 2, 3, 4), shapes):
        least = layout.bundles * across // n * depth_parts
        if across % n or least * target.wave > _MOST_THREADS or m * n > 24:
            continue
        for waves in sorted({max(usual // least, 1) * least for usual in (4, 8, _MOST_THREADS // target.wave)}):
            block = Block(layout, target, instruction, waves, m, n, 1, in_registers)
            if block.resident:
                yield block
                if any(map(block.is_async, block.feeds)):
                    yield replace(block, buffers=2)
