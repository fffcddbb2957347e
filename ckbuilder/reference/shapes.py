"""How a fully declared problem's arrays are stored, worked out apart from the kernels' own geometry."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np

from ckbuilder.errors import ArgumentError
from ckbuilder.problem import (
    ColumnToImageDescriptor,
    GroupedGemmDescriptor,
    ImageToColumnDescriptor,
    Problem,
    ProblemDescriptor,
)
from ckbuilder.reference.arrays import Array, Arrays, Shape

Form: TypeAlias = Literal["list", "packed", "ragged"]
"""How a grouped GEMM is called: with lists, packed along M, or packed along K."""


def require_sizes(problem: Problem) -> None:
    """Refuse a problem whose arrays cannot be made because sizes are open. Open `groups` means 1."""
    sizes = ("batch", "in_channels", "out_channels", "channels", "input_size", "filter_size", "sizes")
    sizes = getattr(problem, "size_fields", sizes)
    if missing := [name for name in sizes if getattr(problem, name, 0) is None]:
        raise ArgumentError(f"problem: making arrays needs every size declared; missing {', '.join(missing)}")


@dataclass(frozen=True)
class Storage:
    """One array. Each letter is a logical axis, and a stored axis may merge several."""

    axes: tuple[str, ...]
    logical: str
    """The order in which the reference reads the letters, whatever the layout."""
    channels: str
    """The letters along which a 1-D argument runs."""
    sizes: dict[str, int]

    @cached_property
    def shape(self) -> Shape:
        return tuple(prod(self.extents(axis)) for axis in self.axes)

    def extents(self, letters: str) -> Shape:
        return tuple(self.sizes[letter] for letter in letters)

    def view(self, arrays: Arrays, array: Array) -> Array:
        """The stored array with its axes in logical order. Nothing is copied."""
        letters = "".join(self.axes)
        return arrays.permute(array.reshape(self.extents(letters)), [letters.index(each) for each in self.logical])

    def broadcast(self, arrays: Arrays, array: Array) -> Array:
        """The same view of an expression's argument."""
        if array.ndim == 1 and array.shape[0] != 1:
            along = array.reshape([self.sizes[each] if each in self.channels else 1 for each in self.logical])
            return arrays.xp.broadcast_to(along, self.extents(self.logical))
        return self.view(arrays, arrays.xp.broadcast_to(array, self.shape))


@dataclass(frozen=True)
class Axis:
    """One spatial axis: output place `o` meets position `o * stride + tap * dilation` of the padded image."""

    pixels: int
    taps: int
    places: int
    stride: int
    dilation: int
    before: int
    after: int
    padding_mode: str = "zeros"
    upsample: int = 1

    @property
    def is_resampled(self) -> bool:
        return self.upsample > 1 or self.padding_mode != "zeros"

    @cached_property
    def seen(self) -> Array:
        """The pixel at each position of the upsampled and padded axis, or -1 for a zero."""
        repeated, ends = np.repeat(np.arange(self.pixels), self.upsample), (self.before, self.after)
        if self.padding_mode == "zeros":
            return np.pad(repeated, ends, constant_values=-1)
        mode: Any = {"replicate": "edge", "reflect": "reflect", "circular": "wrap"}[self.padding_mode]
        return np.pad(repeated, ends, mode)

    @cached_property
    def seen_at(self) -> Array:
        """The inverse: row n has the n-th position of each pixel, or -1 if it has fewer."""
        order = np.argsort(self.seen, kind="stable")
        pixels = self.seen[order]
        number, is_pixel = np.arange(len(order)) - np.searchsorted(pixels, pixels), pixels >= 0
        table = np.full((number[is_pixel].max() + 1, self.pixels), -1)
        table[number[is_pixel], pixels[is_pixel]] = order[is_pixel]
        return table


class Window:
    """The arrays of a convolution or a rearrangement. Output places have lower-case letters."""

    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem, ProblemDescriptor | ColumnToImageDescriptor | ImageToColumnDescriptor)
        require_sizes(problem)
        layout = problem.layout
        self.axes = [self._axis(problem, index) for index in range(layout.rank)]
        self.batch, self.groups = problem.batch or 0, problem.groups or 1
        conv = problem if isinstance(problem, ProblemDescriptor) else None
        totals = (conv.in_channels, conv.out_channels) if conv else (getattr(problem, "channels", 0), 0)
        self.c, self.k = ((total or 0) // self.groups for total in totals)

        pixels, places, taps = (letters[-layout.rank :] for letters in ("DHW", "dhw", "ZYX"))
        sizes = {"N": self.batch, "G": self.groups, "C": self.c, "K": self.k}
        for axis, pixel, place, tap in zip(self.axes, pixels, places, taps, strict=True):
            sizes |= {pixel: axis.pixels, place: axis.places, tap: axis.taps}

        def stored(letters: str, total: str, logical: str) -> Storage:
            axes = tuple(f"G{each}" if each == total and "G" not in letters else each for each in letters)
            return Storage(axes, logical, f"G{total}", sizes)

        self.image = stored(layout.value, "C", f"N{pixels}GC")
        self.output = stored(layout.value.replace("C", "K").replace(pixels, places), "K", f"N{places}GK")
        self.weight = stored((conv and conv.weight_layout) or layout.weight, "K", f"{taps}GCK")
        columns: tuple[str, ...]
        if layout.channels_first:
            columns = ("N", f"GC{taps}", places)
        elif layout.startswith("G"):
            columns = ("G", f"N{places}", f"{taps}C")
        elif layout.has_groups or self.groups > 1:
            columns = (f"N{places}", "G", f"{taps}C")
        else:
            columns = (f"N{places}", f"G{taps}C")
        self.columns = Storage(columns, f"N{places}{taps}GC", "GC", sizes)

        self.job = conv.direction.value if conv else problem.op
        *self.operands, self.result = {
            "forward": (self.image, self.weight, self.output),
            "backward_data": (self.output, self.weight, self.image),
            "backward_weight": (self.image, self.output, self.weight),
            "column_to_image": (self.columns, self.image),
            "image_to_column": (self.image, self.columns),
        }[self.job]

    @staticmethod
    def _axis(problem: ProblemDescriptor | ColumnToImageDescriptor | ImageToColumnDescriptor, index: int) -> Axis:
        assert problem.input_size and problem.filter_size
        mode, upsample = (
            (problem.padding_mode[index], problem.upsample[index]) if problem.op == "conv" else ("zeros", 1)
        )
        pixels, taps = problem.input_size[index] * upsample, problem.filter_size[index]
        stride, dilation = problem.stride[index], problem.dilation[index]
        reach = (taps - 1) * dilation
        if problem.padding == "same":
            lacking = max(range(0, pixels, stride)[-1] + reach + 1 - pixels, 0)
            before, after = lacking // 2, lacking - lacking // 2
        else:
            before, after = problem.padding[index]
        places = len(range(-before, pixels + after - reach, stride))
        return Axis(pixels // upsample, taps, places, stride, dilation, before, after, mode, upsample)


def matrices(problem: GroupedGemmDescriptor, form: Form) -> list[tuple[Storage, Storage, Storage]]:
    """A, B and E: for each group in the list form, and once in the other two."""
    require_sizes(problem)
    assert problem.sizes

    def stored(m: int, n: int, k: int, stacked: str) -> tuple[Storage, Storage, Storage]:
        sizes = {"G": len(problem.sizes or ()), "M": m, "N": n, "K": k}
        triple = []
        for name, order, letters, channels in zip("ABE", problem.layout, ("MK", "KN", "MN"), "KKN", strict=True):
            group = "G" if name == stacked else ""
            axes = group + (letters if order == "R" else letters[::-1])
            triple.append(Storage(tuple(axes), group + letters, channels, sizes))
        return triple[0], triple[1], triple[2]

    if form == "list":
        return [stored(m, n, k, "") for m, n, k in problem.sizes]
    ms, ns, ks = zip(*problem.sizes, strict=True)
    if len(set(ns)) > 1 or len(set(ks if form == "packed" else ms)) > 1:
        raise ArgumentError(f"form: {form!r} needs the same N and {'K' if form == 'packed' else 'M'} in every group")
    return [stored(sum(ms), ns[0], ks[0], "B") if form == "packed" else stored(ms[0], ns[0], sum(ks), "E")]
