"""Whether arrays share memory, from their addresses and strides alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ckbuilder.binding import Given
from ckbuilder.errors import ArgumentError

_MAX_WORK = 100_000
"""Of NumPy's overlap solver. A case that needs more is taken to overlap."""


class _Span(NamedTuple):
    """The bytes from an array's lowest to just past its highest."""

    start: int
    end: int
    slot: int


def _steps(given: Given) -> list[tuple[int, int]]:
    """The stride in bytes and the extent of each axis that has more than one element."""
    return [(stride * given.element.bytes, n) for n, stride in zip(given.shape, given.strides, strict=True) if n > 1]


def _span(given: Given) -> _Span:
    """Counted from the array's address."""
    start, end = 0, 1
    for extent, stride in zip(given.shape, given.strides, strict=True):
        if stride < 0:
            start += (extent - 1) * stride
        else:
            end += (extent - 1) * stride
    size = given.element.bytes
    return _Span(start * size, end * size, given.slot)


def _ghost(given: Given, address: int) -> np.ndarray:
    """A NumPy array at that address, never to be read: NumPy's overlap solver needs no more."""
    strides, shape = zip(*_steps(given) or [(0, 1)], strict=True)
    interface = {"data": (address, True), "typestr": f"|V{given.element.bytes}", "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, **interface}))


def _shares(a: Given, b: Given, distance: int) -> bool:
    """Whether they meet, with b's address so many bytes after a's."""
    try:
        return bool(np.shares_memory(_ghost(a, 1 << 62), _ghost(b, (1 << 62) + distance), max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def check_distinct_elements(given: Given) -> None:
    """Two elements of a result must not lie at one address."""
    reach = 1  # Usually each stride steps over all that the smaller ones span, which settles it.
    for stride, extent in sorted(zip(map(abs, given.strides), given.shape, strict=True)):
        if extent > 1 and stride < reach:
            break
        reach += stride * (extent - 1)
    else:
        return
    for axis, (extent, stride) in enumerate(zip(given.shape, given.strides, strict=True)):
        # If two coincide, so do two whose first difference is on this axis, one of them at 0 there.
        rest = replace(given, shape=given.shape[axis + 1 :], strides=given.strides[axis + 1 :])
        step, (start, end, _) = stride * given.element.bytes, _span(rest)
        if extent > 1 and all(given.shape) and abs(step) < end - start:
            later = replace(given, shape=(extent - 1, *rest.shape), strides=given.strides[axis:])
            if _shares(rest, later, step):
                raise ArgumentError(
                    f"{given.name}: expected an array whose elements do not overlap; got strides {given.strides} "
                    f"for shape {given.shape}"
                )


class Overlaps:
    """Checks at each call that what is written overlaps nothing else."""

    def __init__(self, arrays: Sequence[Given], written: Sequence[Given], residuals: set[tuple[int, int]]) -> None:
        """`residuals` pairs a result's slot with that of an array which may be the very same."""
        self._arrays, self._written, self._residuals = arrays, {given.slot for given in written}, residuals
        self._spans = [_span(given) for given in arrays if all(given.shape)] if written else []
        self._passed: list[int] = []
        # With one result there are few pairs. Each has a range of distances outside which the two cannot meet.
        self._pairs: list[tuple[int, int, int, int]] | None = None
        if len(written) == 1:
            self._pairs = [
                (result.slot, other.slot, result.start - other.end, result.end - other.start)
                for result in self._spans
                if result.slot in self._written
                for other in self._spans
                if other is not result
            ]
        self._harmless: dict[tuple[int, int], int] = {}
        """The latest distance at which each of those pairs was found to interleave without meeting."""

    def check(self, addresses: list[int]) -> None:
        if self._pairs is not None:
            for result, other, low, high in self._pairs:
                distance = addresses[other] - addresses[result]
                if low < distance < high and self._harmless.get((result, other)) != distance:
                    self._check_pair(result, other, distance)
                    self._harmless[result, other] = distance
        elif addresses != self._passed:
            for result, other in self._suspects(addresses):
                self._check_pair(result, other, addresses[other] - addresses[result])
            self._passed = addresses.copy()

    def _check_pair(self, result_slot: int, other_slot: int, distance: int) -> None:
        result, other = self._arrays[result_slot], self._arrays[other_slot]
        is_alike = (result.shape, result.element, _steps(result)) == (other.shape, other.element, _steps(other))
        is_in_place = is_alike and not distance and (result_slot, other_slot) in self._residuals
        if not is_in_place and _shares(result, other, distance):
            raise ArgumentError(f"{result.name}: expected memory of its own; it overlaps {other.name}")

    def _suspects(self, addresses: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The pairs, each a result and another array, that may meet. Thousands of arrays give few."""
        spans = sorted(_Span(addresses[slot] + start, addresses[slot] + end, slot) for start, end, slot in self._spans)
        clusters: list[list[_Span]] = []
        reach = 0
        for span in spans:
            if not clusters or span.start >= reach:
                clusters.append([])
            clusters[-1].append(span)
            reach = max(reach, span.end)
        for cluster in clusters:
            if len(cluster) > 1:
                yield from self._sweep(self._columns(cluster))

    def _columns(self, cluster: list[_Span]) -> list[_Span]:
        """Spans that overlap are usually column blocks of one matrix. This gives each one's place within a row."""
        steps = [_steps(self._arrays[span.slot]) for span in cluster]
        pitch = max((abs(step) for each in steps for step, _ in each), default=0) or 1
        columns = []
        for span, each in zip(cluster, steps, strict=True):
            start = (span.start - cluster[0].start) % pitch
            end = start + span.end - span.start - sum(abs(step) * (n - 1) for step, n in each if step % pitch == 0)
            columns.append(_Span(start, end, span.slot) if end <= pitch else _Span(0, pitch, span.slot))
        return sorted(columns)

    def _sweep(self, spans: list[_Span]) -> Iterator[tuple[int, int]]:
        written: list[_Span] = []
        read: list[_Span] = []
        for span in spans:
            written = [each for each in written if each.end > span.start]
            yield from ((each.slot, span.slot) for each in written)
            if span.slot in self._written:
                read = [each for each in read if each.end > span.start]
                yield from ((span.slot, each.slot) for each in read)
            (written if span.slot in self._written else read).append(span)
