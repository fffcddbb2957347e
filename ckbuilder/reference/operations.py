"""Every operation in float64, a block of the result at a time so that memory stays bounded."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import gcd, prod
from typing import Any, TypeAlias

import numpy as np

from ckbuilder.elements import Element
from ckbuilder.problem import Implementation
from ckbuilder.problem.expression import parse_expression
from ckbuilder.reference.arrays import Array, Arrays
from ckbuilder.reference.bounds import FP32_ROUNDING, FP64_ROUNDING, Bounded, Sum, evaluate, number
from ckbuilder.reference.shapes import Axis, Form, Storage, Window

Box: TypeAlias = tuple[range, ...]
Index: TypeAlias = tuple[Any, ...]
Block: TypeAlias = tuple[Index, Bounded]
"""Where in the result's logical view, and what belongs there."""


class Formula:
    """An optional expression, with its arguments broadcast to the array that it applies to."""

    def __init__(
        self,
        arrays: Arrays,
        text: str | None,
        subject: str,
        storage: Storage,
        arguments: Mapping[str, Any],
        real: Element,
    ) -> None:
        self.arrays, self.subject, self.real = arrays, subject, real
        self.expression = parse_expression(text, subject) if text else None
        self.numbers: dict[str, Bounded] = {}
        self.views: dict[str, Array] = {}
        for name in self.expression.names if self.expression else ():
            if isinstance(arguments[name], int | float):
                self.numbers[name] = number(arrays, arguments[name], real)
            else:
                self.views[name] = storage.broadcast(arrays, arguments[name])

    def apply(self, subject: Bounded, index: Index) -> Bounded:
        if self.expression is None:
            return subject
        loaded = {name: self._argument(view, index) for name, view in self.views.items()}
        return evaluate(self.arrays, self.expression.tree, {self.subject: subject, **self.numbers, **loaded}, self.real)

    def _argument(self, view: Array, index: Index) -> Bounded:
        """An fp64 array is rounded as it is read, unless the arithmetic is fp64 too."""
        loaded = _load(self.arrays, view, index)
        is_fp64 = self.arrays.element(view) is Element.FP64
        return loaded.map(lambda values: self.arrays.rounded(values, self.real)) if is_fp64 else loaded


def _load(arrays: Arrays, view: Array, index: Index) -> Bounded:
    return Bounded.exactly(arrays.load(view, index), arrays.element(view).is_integer)


class Operand:
    """An input in its logical order, seen through its `a_op` or `b_op`."""

    def __init__(self, view: Array, formula: Formula) -> None:
        self.arrays, self.view, self.formula = formula.arrays, view, formula
        self.element = self.arrays.element(view)

    def __getitem__(self, index: Index) -> Bounded:
        stored = _load(self.arrays, self.view, index)
        if self.formula.expression is None:
            return stored
        return self.formula.apply(stored, index).map(lambda values: self.arrays.rounded(values, self.element))


def _boxes(whole: Sequence[range], limit: int) -> Iterator[Box]:
    """Cut a box into boxes of at most `limit` points, or of one."""
    pieces = []
    for axis in reversed(whole):
        step = max(min(limit, len(axis)), 1)
        pieces.append([axis[start : start + step] for start in range(0, len(axis), step)])
        limit //= step
    return product(*reversed(pieces))


def _slices(box: Box) -> Index:
    return tuple(slice(axis[0], axis[-1] + 1, axis.step if len(axis) > 1 else 1) for axis in box)


def _shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def _phases(axis: Axis) -> list[tuple[range, range]]:
    """Pixels a stride apart are reached by the same taps. Each such set of pixels, with those taps."""
    if axis.is_resampled:
        return [(range(axis.pixels), range(axis.taps))]
    period = axis.stride // gcd(axis.stride, axis.dilation)
    first_tap = {(tap * axis.dilation - axis.before) % axis.stride: tap for tap in range(min(period, axis.taps))}
    return [
        (range(start, axis.pixels, axis.stride), range(first_tap.get(start, axis.taps), axis.taps, period))
        for start in range(min(axis.stride, axis.pixels))
    ]


class Sliding:
    """Convolutions and rearrangements. All of them gather patches of (image, point, tap, group, channel)."""

    def __init__(self, window: Window, operands: Sequence[Operand], how: Implementation, initial: Array | None) -> None:
        self.window, self.operands, self.how, self.initial = window, operands, how, initial
        self.arrays, self.rank = operands[0].arrays, len(window.axes)
        self.images = range(window.batch)
        self.places = (self.images, *(range(axis.places) for axis in window.axes))
        self.taps = tuple(range(axis.taps) for axis in window.axes)

    def blocks(self) -> Iterator[Block]:
        job = self.window.job
        if job == "forward":
            yield from self._convolve(self.places, self.taps)
        elif job == "backward_weight":
            yield from self._weight_gradient()
        elif job == "image_to_column":
            yield from self._copy_patches()
        else:
            for phase in product(*map(_phases, self.window.axes)):
                pixels, taps = zip(*phase, strict=True)
                yield from (self._convolve if job == "backward_data" else self._fold)((self.images, *pixels), taps)

    def _along(self, values: range, position: int) -> Array:
        """A range as an index array that lies along one of the patch's point and tap axes."""
        shape = [len(values) if axis == position else 1 for axis in range(2 * self.rank)]
        return self.arrays.upload(np.arange(values.start, values.stop, values.step).reshape(shape))

    def _patches(self, points: Box, taps: Box, numbers: Sequence[int] = ()) -> Bounded:
        """The first operand's value that each point meets at each tap, or zero where it meets none.

        In backward data a resampled pixel has several positions, and `numbers` picks one on each axis.
        """
        backward = self.window.job in ("backward_data", "column_to_image")
        sources, tap_indices = [], []
        inside: Array = True
        for position, axis in enumerate(self.window.axes):
            point, tap = self._along(points[position + 1], position), self._along(taps[position], self.rank + position)
            if axis.is_resampled and backward:
                seen_at = self.arrays.upload(axis.seen_at[numbers[position]])[point]
                source, size = (seen_at - tap * axis.dilation) // axis.stride, axis.places
                inside = ((seen_at - tap * axis.dilation) % axis.stride == 0) & inside
            elif axis.is_resampled:
                source, size = self.arrays.upload(axis.seen)[point * axis.stride + tap * axis.dilation], axis.pixels
            elif backward:  # The division is exact within a phase.
                source, size = (point + axis.before - tap * axis.dilation) // axis.stride, axis.places
            else:
                source, size = point * axis.stride + tap * axis.dilation - axis.before, axis.pixels
            inside = (source >= 0) & (source < size) & inside
            sources.append(source.clip(0, size - 1))
            tap_indices.append(tap)
        index = (*_slices(points[:1]), *sources, *(tap_indices if self.window.job == "column_to_image" else ()))
        return self.operands[0][index].map(lambda values: self.arrays.xp.where(inside[..., None, None], values, 0.0))

    def _by_group(self, values: Bounded, rows: int) -> Bounded:
        """(rows..., others..., G, channel) as the matrices (G, rows, others * channel)."""
        groups, channels = values.value.shape[-2:]
        return values.map(
            lambda x: self.arrays.permute(x.reshape(rows, -1, groups, channels), (2, 0, 1, 3)).reshape(groups, rows, -1)
        )

    def _sum(self, *shape: int) -> Sum:
        return Sum(self.arrays, shape, self.operands[0].element, self.how)

    def _limits(self, taps: Box) -> tuple[int, int]:
        """How many points, and how many taps, keep patches, weights and results each within a chunk."""
        window, chunk = self.window, self.arrays.chunk
        tap_limit = max(min(chunk // (window.groups * window.c * max(window.k, 1)), prod(_shape(taps))), 1)
        read, written = (window.k, window.c) if window.job == "backward_data" else (window.c, window.k)
        return chunk // (window.groups * max(tap_limit * read, written)), tap_limit

    def _convolve(self, all_points: Box, all_taps: Box) -> Iterator[Block]:
        window, permute = self.window, self.arrays.permute
        groups = window.groups
        order, width = ((1, 0, 2, 3), window.k) if window.job == "forward" else ((1, 0, 3, 2), window.c)
        point_limit, tap_limit = self._limits(all_taps)

        counts = [len(axis.seen_at) if axis.is_resampled and window.job != "forward" else 1 for axis in window.axes]

        def matrix(weight: Array) -> Array:
            return permute(weight.reshape(-1, groups, window.c, window.k), order).reshape(groups, -1, width)

        for points in _boxes(all_points, point_limit):
            rows = prod(_shape(points))
            total = self._sum(groups, rows, width)
            for taps, numbers in product(_boxes(all_taps, tap_limit), product(*map(range, counts))):
                patches = self._by_group(self._patches(points, taps, numbers), rows)
                total.add_product(patches, self._weights(taps).map(matrix))
            yield _slices(points), self._arrange(total, (groups, rows, width), (1, 0, 2), points, (groups, width))

    def _weights(self, taps: Box) -> Bounded:
        """A sum of weights that is rounded is no further off than if each had been, and by as much in its sum."""
        weights, element = self.operands[1][_slices(taps)], self.operands[1].element
        may_fold = self.how.fold_upsample and self.window.job == "forward" and element.bytes > 1
        if not (may_fold and any(axis.upsample > 1 for axis in self.window.axes)):
            return weights
        added = prod(min(axis.upsample, axis.taps) for axis in self.window.axes)
        limits = element.limits
        in_sum = FP64_ROUNDING if element is Element.FP64 else FP32_ROUNDING
        error = abs(weights.value) * (float(limits.eps) / 2 + added * in_sum) + float(limits.smallest_subnormal) / 2
        # `Sum` lets an operand be off by its interval's whole width.
        return Bounded(weights.value, weights.low - error / 2, weights.high + error / 2)

    def _weight_gradient(self) -> Iterator[Block]:
        groups, c, k = self.window.groups, self.window.c, self.window.k
        point_limit, tap_limit = self._limits(self.taps)
        for taps in _boxes(self.taps, tap_limit):
            count = prod(_shape(taps))
            total = self._sum(groups, count * c, k)
            for points in _boxes(self.places, point_limit):
                rows = prod(_shape(points))
                patches = self._by_group(self._patches(points, taps), rows).map(lambda x: x.swapaxes(1, 2))
                total.add_product(patches, self._by_group(self.operands[1][_slices(points)], rows))
            yield _slices(taps), self._arrange(total, (groups, count, c, k), (1, 0, 2, 3), taps, (groups, c, k))

    def _arrange(
        self, total: Sum, split: Sequence[int], order: Sequence[int], box: Box, channels: Sequence[int]
    ) -> Bounded:
        """Matrices by group, back in the result's logical order."""
        return total.result().map(
            lambda x: self.arrays.permute(x.reshape(tuple(split)), order).reshape(*_shape(box), *channels)
        )

    def _copy_patches(self) -> Iterator[Block]:
        point_limit, tap_limit = self._limits(self.taps)
        for points, taps in product(_boxes(self.places, point_limit), _boxes(self.taps, tap_limit)):
            yield _slices(points + taps), self._patches(points, taps)

    def _fold(self, all_pixels: Box, all_taps: Box) -> Iterator[Block]:
        channels = (self.window.groups, self.window.c)
        point_limit, tap_limit = self._limits(all_taps)
        for pixels in _boxes(all_pixels, point_limit):
            index, shape = _slices(pixels), _shape(pixels)
            total = self._sum(*shape, *channels)
            for taps in _boxes(all_taps, tap_limit):
                total.add_terms(self._patches(pixels, taps).value.reshape(*shape, -1, *channels), axis=-3)
            if self.initial is not None:
                total.integer &= self.arrays.element(self.initial).is_integer
                total.add_terms(self.arrays.load(self.initial, index)[None], axis=0)
            yield index, total.result()


def multiply_groups(
    a: Operand, b: Operand, form: Form, ends: Sequence[int], how: Implementation
) -> Iterator[tuple[int, Block]]:
    """A grouped GEMM's blocks, each with its group. The list form has one group a call."""
    (m, k), n = a.view.shape, b.view.shape[-1]
    arrays = a.arrays
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False) if form != "list" else [(0, 0)]):
        all_rows = range(start, end) if form == "packed" else range(m)
        all_terms = range(start, end) if form == "ragged" else range(k)
        for (rows,) in _boxes([all_rows if n else range(0)], arrays.chunk // max(n, 1)):
            total = Sum(arrays, (len(rows), n), a.element, how)
            for (terms,) in _boxes([all_terms], arrays.chunk // max(n, len(rows))):
                b_index = (group, *_slices((terms,))) if form == "packed" else _slices((terms,))
                total.add_product(a[_slices((rows, terms))], b[b_index])
            yield group, ((group, *_slices((rows,))) if form == "ragged" else _slices((rows,)), total.result())
