"""Whether arrays share memory, from their addresses and strides alone."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from ckbuilder.binding import Given
from ckbuilder.errors import ArgumentError

_MOST_WORK = 100_000


def _ghost(given: Given, address: int) -> np.ndarray:
    """A NumPy array at that address, never to be read: NumPy's overlap solver needs no more."""
    size = given.element.bytes
    strides = tuple(stride * size for stride in given.strides)
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{size}",
        "shape": given.shape,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _shares(a: Given, a_address: int, b: Given, b_address: int) -> bool:
    try:
        return bool(np.shares_memory(_ghost(a, a_address), _ghost(b, b_address), max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def check_distinct_elements(given: Given) -> None:
    """Two elements of a result must not lie at one address."""
    size = given.element.bytes
    for axis, (extent, stride) in enumerate(zip(given.shape, given.strides, strict=True)):
        # If two coincide, so do two whose first difference is on this axis, one of them at 0 there.
        if extent > 1 and all(given.shape):
            rest = given.shape[axis + 1 :]
            head, tail = (
                Given("", (count, *rest), given.strides[axis:], given.element, 0) for count in (1, extent - 1)
            )
            if _shares(head, 1 << 62, tail, (1 << 62) + stride * size):
                raise ArgumentError(
                    f"{given.name}: expected an array whose elements do not overlap; got strides {given.strides} "
                    f"for shape {given.shape}"
                )


class Overlaps:
    """Checks at each call that what is written overlaps nothing else."""

    def __init__(self, arrays: Sequence[Given], written: set[int], may_be_result: set[int]) -> None:
        """An array in `may_be_result` is read only at the element being written, so it may be the very same."""
        self._written, self._may_be_result = written, may_be_result
        self._extents = []
        for given in arrays:
            if all(given.shape):
                ends = [(extent - 1) * stride for extent, stride in zip(given.shape, given.strides, strict=True)]
                low, high = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + 1
                self._extents.append((given.slot, low * given.element.bytes, high * given.element.bytes, given))

    def check(self, addresses: Sequence[int]) -> None:
        spans = sorted(
            [(addresses[slot] + low, addresses[slot] + high, slot, g) for slot, low, high, g in self._extents]
        )
        for i, (_, end, slot, given) in enumerate(spans):
            for j in range(i + 1, len(spans)):
                start, _, other_slot, other = spans[j]
                if start >= end:
                    break
                if slot in self._written:
                    self._check_pair(given, other, addresses)
                elif other_slot in self._written:
                    self._check_pair(other, given, addresses)

    def _check_pair(self, result: Given, other: Given, addresses: Sequence[int]) -> None:
        here, there = addresses[result.slot], addresses[other.slot]
        if other.slot in self._may_be_result and (here, result.shape, result.element) == (
            there,
            other.shape,
            other.element,
        ):
            if all(
                a == b or extent == 1 for extent, a, b in zip(result.shape, result.strides, other.strides, strict=True)
            ):
                return
        if _shares(result, here, other, there):
            raise ArgumentError(f"{result.name}: expected memory of its own; it overlaps {other.name}")
