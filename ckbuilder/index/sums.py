"""Gathered sums over views: the two rearrangements, and the copies of the explicit algorithm."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckbuilder.index.products import Product, phase_count, phases_of
from ckbuilder.index.tensors import Operand, Signature, Tensor
from ckbuilder.index.values import Dynamic, Value, ceil_div, is_constant, upper_bound, value_range, variable
from ckbuilder.index.views import Dim, Side, View, along
from ckbuilder.index.work import Rearrangement, Window


@dataclass(frozen=True)
class GatherSum:
    """`batches` times, result(i) = the sum over j of source(i, j)."""

    source: View
    result: View
    batches: int = 1
    of_partials: bool = False
    """Whether the source is split-K partials in the workspace, which nothing reads afterwards."""
    usual_terms: int | None = None
    """The count of terms to choose a kernel for, if that is a launch argument."""


def in_memory_order(dims: list[Dim], tensor: Tensor) -> Side:
    """The dimensions from the largest stride to the smallest, so that adjacent threads touch adjacent elements."""

    def distance(dim: Dim) -> int:
        return abs(
            sum(value_range(step)[1] * value_range(tensor.strides.get(axis, 0))[1] for axis, step in dim.steps.items())
        )

    return Side(tuple(sorted(dims, key=distance, reverse=True)))


def image_to_column(work: Rearrangement) -> GatherSum:
    window, image, last = work.window, work.image, work.window.axes[-1]
    units, channel = {axis.image: 1 for axis in window.axes}, {"c": 1}
    strides = image.tensor.strides
    if image.op is None and strides[last.image] == window.c * strides["c"]:
        # With the last axis counted in channels, a row of taps is one run even where it meets padding.
        units[last.image], channel[last.image] = window.c, 1
        image = Operand(replace(image.tensor, strides={**strides, last.image: strides["c"], "c": 0}))
    dims = [Dim(window.batch, {"n": 1}), Dim(window.groups, {"g": 1}), Dim(window.c, channel)]
    dims += [Dim(a.output_size, {a.output: 1, a.image: a.stride * units[a.image]}) for a in window.axes]
    dims += [Dim(a.taps, {a.filter: 1, a.image: a.dilation * units[a.image]}) for a in window.axes]
    rows = in_memory_order(dims, work.columns.tensor)
    origin = {axis.image: -axis.before * units[axis.image] for axis in window.axes}
    bounds = {axis.image: axis.size * units[axis.image] for axis in window.axes}
    return GatherSum(View(image, rows, Side(), origin, bounds), View(work.columns, rows))


def column_to_image(window: Window, columns: Operand, image: Operand) -> GatherSum:
    """Each pixel gathers its own terms, so one launch needs no atomics.

    A padded coordinate is `stride * j + dilation * tap + rest` in exactly one way with tap below stride / gcd and rest
    below gcd. Only rest = 0 has terms: output pixel j at that tap, and earlier ones at later taps.
    """
    dims = [Dim(window.batch, {"n": 1}), Dim(window.groups, {"g": 1}), Dim(window.c, {"c": 1})]
    terms: list[Dim] = []
    origin: dict[str, Value] = {}
    bounds: dict[str, Value] = {}
    uneven = []
    for axis in window.axes:
        common = math.gcd(axis.stride, axis.dilation)
        tap_step, output_step, rest = axis.stride // common, axis.dilation // common, f"rest_{axis.image}"
        first = ceil_div(axis.before - (tap_step - 1) * axis.dilation - (common - 1), axis.stride)
        count = (axis.size - 1 + axis.before) // axis.stride + 1 - first
        bounds |= {axis.output: axis.output_size}
        if count * axis.stride > axis.size + max(axis.size // 2, 4):
            uneven.append(axis)
            continue
        dims += [
            Dim(count, {axis.image: axis.stride, axis.output: 1}),
            Dim(tap_step, {axis.image: axis.dilation, axis.filter: 1}),
            Dim(common, {axis.image: 1, rest: 1}),
        ]
        terms.append(Dim(ceil_div(axis.taps, tap_step), {axis.filter: tap_step, axis.output: -output_step}))
        origin |= {axis.image: first * axis.stride - axis.before, axis.output: first}
        bounds |= {axis.filter: axis.taps, rest: 1}
    # Where most of those coordinates would miss the image, each phase of the stride is a batch, as in backward data.
    batches = math.prod(map(phase_count, uneven))
    for axis, phase in zip(uneven, phases_of(uneven, variable("t.batch", batches)), strict=True):
        dims.append(phase.pixels(axis))
        terms.append(phase.reaching(axis))
        origin |= phase.origin(axis)
    image_bounds = {axis.image: axis.size for axis in window.axes}
    # Patches that tile an axis exactly need no bounds there. An open size would keep them, and so lose its vectors.
    for axis in window.axes:
        is_patches = axis.taps == axis.stride and axis.dilation == 1 and is_constant(axis.before, 0)
        if is_patches and axis.taps > 1 and axis.size == axis.output_size * axis.stride:
            del bounds[axis.output], image_bounds[axis.image]
    source = View(columns, in_memory_order(dims, image.tensor), Side(tuple(terms)), origin, bounds)
    if source.vector(True) == 1 and upper_bound(source.cols.extent) >= 4:
        # Single elements cost by the lines of memory that a wave touches, and there are more loads than stores.
        source = replace(source, rows=in_memory_order(dims, columns.tensor))
    return GatherSum(source, View(image, source.rows, Side(), origin, image_bounds), batches)


@dataclass(frozen=True)
class Columns:
    """The explicit algorithm: the operand that slides is copied to the workspace, `chunk` pixels at a time."""

    product: Product
    pixels_are_k: bool
    """In backward weight it is B that slides, and pixels are summed over; otherwise it is A, and they are rows."""
    signature: Signature

    LIMIT = 64 << 20
    """Bytes of a chunk, unless `ROUND` pixels take more."""
    ROUND = 256

    @property
    def _sliding(self) -> View:
        """The operand that slides, with pixels as its rows."""
        return self.product.b.transposed() if self.pixels_are_k else self.product.a

    @property
    def chunk(self) -> int:
        view = self._sliding
        pixel_bytes = upper_bound(view.cols.extent) * self.product.batches * view.tensor.element.bytes
        rounds = min(
            self.LIMIT // max(pixel_bytes * self.ROUND, 1), ceil_div(upper_bound(view.rows.extent), self.ROUND)
        )
        return Dynamic(max(rounds, 1) * self.ROUND, "chunk")

    @property
    def count(self) -> int:
        return Dynamic(max(ceil_div(upper_bound(self._sliding.rows.extent), self.chunk), 1), "chunks")

    def tensor(self, start: int) -> Tensor:
        extents = {"batch": self.product.batches, "flat": self.chunk * upper_bound(self._sliding.cols.extent)}
        return self.signature.scratch(self._sliding.tensor.element, extents, start)

    def chunks(self, start: int) -> Iterator[tuple[GatherSum, Product]]:
        """For each chunk, the copy to `start` bytes into the workspace and the product that reads it."""
        view, product, columns = self._sliding, self.product, Operand(self.tensor(start))
        origin, patch = {"batch": variable("t.batch", product.batches)}, view.cols.extent
        for number in range(self.count):
            first = number * self.chunk
            count = Dynamic(min(self.chunk, upper_bound(view.rows.extent) - first), "pixels")
            window = (Dynamic(first, "first_pixel"), count)
            source = replace(view, rows=replace(view.rows, window=window) + view.cols, cols=Side())
            copy = GatherSum(source, View(columns, along("flat", count * patch), Side(), origin), product.batches)
            dense = View(columns, Side((Dim(count, {"flat": patch}),)), along("flat", patch), origin)
            if self.pixels_are_k:
                a = replace(product.a, cols=replace(product.a.cols, window=window))
                yield copy, replace(product, a=a, b=dense.transposed(), mean_k=count)
            else:
                yield copy, replace(product, a=dense, e=replace(product.e, rows=replace(product.e.rows, window=window)))
