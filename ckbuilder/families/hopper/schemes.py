"""Each problem as a product whose tiles are TMA boxes. Channels are padded to whole boxes, which TMA fills with zeros."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ckbuilder.families.base import Decline
from ckbuilder.families.hopper.maps import Map, Slide, is_dense
from ckbuilder.index.products import Phase, Product, convolve, multiply, phase_count
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import Value, ceil_div, most, product
from ckbuilder.index.views import Dim, Side, View, along
from ckbuilder.index.work import Axis, Convolution, Groups
from ckbuilder.problem import Direction

PATCH_WIDTH = 8
"""wgmma takes lines in evenly spaced sets of 8, so tiles of this width can be read in place from a wider patch."""


class Halo(NamedTuple):
    """How the taps of a filter lie in a patch. A 1-D signal is one column of pixels, cut into rows of 8."""

    is_line: bool
    across: int
    down: int
    across_step: int
    down_step: int

    def pitch(self) -> int:
        return PATCH_WIDTH + (0 if self.is_line else (self.across - 1) * self.across_step)

    def lines(self, pixels: int) -> int:
        """Pixels in the patch of a tile."""
        if self.is_line:
            return pixels + (self.across - 1) * self.across_step
        return self.pitch() * (pixels // PATCH_WIDTH + (self.down - 1) * self.down_step)


@dataclass(frozen=True)
class Boxed:
    """One matrix of the product, with its map."""

    map: Map
    is_k_major: bool
    """Whether a line of a box runs along the view's columns."""
    axes: str
    """The logical axis that lines follow one another on; with two, rows of `PATCH_WIDTH` lines on the second."""
    halo: Halo | None = None
    """Set if it is a patch."""


@dataclass(frozen=True)
class Scheme:
    product: Product
    a: Boxed
    b: Boxed
    e: Boxed | None
    """None if TMA cannot store the result."""


def _optional(name: str, operand: Operand, dims: list[str], extents: Mapping[str, int], axes: str) -> Boxed | None:
    try:
        return Boxed(Map.of(name, operand.tensor, dims, extents), True, axes)
    except Decline:
        return None


@dataclass(frozen=True)
class GroupSchemes:
    work: Groups

    @cached_property
    def plain(self) -> Scheme:
        work = self.work
        if work.form != "ragged_m":
            raise Decline("its tensor maps cover packed arrays with ragged M: pass those, with offsets=")
        extents = {axis: most(extent) for axis, extent in work.extents.items()}
        is_k_major = work.b.tensor.strides["k"] == 1
        b_dims = ["k", "n", "g"] if is_k_major else ["n", "k", "g"]
        return Scheme(
            multiply(work),
            Boxed(Map.of("a", work.a.tensor, ["k", "m"], extents), True, "m"),
            Boxed(Map.of("b", work.b.tensor, b_dims, extents), is_k_major, b_dims[1]),
            _optional("the result", work.e, ["n", "m"], extents, "m"),
        )


@dataclass(frozen=True)
class ConvolutionSchemes:
    """The operand that slides is the image, or in backward data the output's gradient."""

    work: Convolution

    @cached_property
    def base(self) -> Product:
        return convolve(self.work)

    @cached_property
    def extents(self) -> dict[str, int]:
        window = self.work.window
        extents = {"n": window.batch, "g": window.groups, "c": window.c, "k": window.k}
        for axis in window.axes:
            extents |= {axis.image: axis.size, axis.output: axis.places, axis.filter: axis.taps}
        return extents

    @property
    def _axes(self) -> tuple[Axis, ...]:
        return self.work.window.axes

    @property
    def _is_backward_data(self) -> bool:
        return self.work.problem.direction is Direction.BACKWARD_DATA

    def _letters(self, kind: str) -> str:
        return "".join(getattr(axis, kind) for axis in self._axes)

    @property
    def _sliding(self) -> tuple[str, Operand, str, str]:
        """Its name, itself, its channel axis and its spatial axes."""
        if self._is_backward_data:
            return "dy", self.work.output, "k", self._letters("output")
        return "x", self.work.image, "c", self._letters("image")

    @property
    def _fixed(self) -> tuple[str, Operand, str, str]:
        """The same of the other activation."""
        if self._is_backward_data:
            return "dx", self.work.image, "c", self._letters("image")
        return "dy", self.work.output, "k", self._letters("output")

    @property
    def _has_unit_stride(self) -> bool:
        return all(axis.stride == 1 for axis in self._axes)

    def _slide(self, axis: Axis) -> Slide:
        if not self._is_backward_data:
            return Slide(axis.image, -axis.before, axis.places, axis.stride, (axis.taps - 1) * axis.dilation)
        if axis.stride > 16:
            raise Decline(f"it takes strides up to 16 in backward data; got {axis.stride}")
        # One map serves all phases: each differs only in its taps' offsets from the lowest of all.
        phases = [Phase.of(axis, residue) for residue in range(phase_count(axis))]
        shifts = [most(p.first_place - tap * p.place_step) for p in phases if most(p.taps) for tap in (0, p.taps - 1)]
        lower = min(shifts, default=0)
        return Slide(axis.output, lower, ceil_div(axis.size, axis.stride), 1, max(shifts, default=0) - lower)

    def _flat(self, name: str, operand: Operand, channel: str, spatial: str) -> Boxed:
        """All pixels as one axis, which the last spatial coordinate runs along."""
        return Boxed(Map.of(name, operand.tensor, [channel, f"n{spatial}", "g"], self.extents), True, spatial[-1])

    def _pixels(self, spatial: str) -> Side:
        return along(spatial[-1], product(self.extents[axis] for axis in f"n{spatial}"))

    @cached_property
    def _windows(self) -> tuple[Boxed, Side | None]:
        """The sliding operand and, if it needs no im2col, the one axis of its pixels."""
        name, operand, channel, spatial = self._sliding
        is_plain = self.work.window.is_pointwise and self._has_unit_stride
        if is_plain and is_dense(operand.tensor, f"n{spatial}", self.extents):
            return self._flat(*self._sliding), self._pixels(spatial)
        slides = [self._slide(axis) for axis in reversed(self._axes)]
        dims = [f"g{channel}", *reversed(spatial), "n"]
        return Boxed(Map.of(name, operand.tensor, dims, self.extents, slides), True, "n"), None

    @cached_property
    def _weight(self) -> Boxed:
        mapped = Map.of("w", self.work.weight.tensor, ["c", self._letters("filter"), "k", "g"], self.extents)
        return Boxed(mapped, not self._is_backward_data, "k")

    def check(self) -> None:
        """Raises `Decline` if no scheme fits."""
        _ = (
            self._windows,
            self._flat(*self._fixed) if self.work.problem.direction is Direction.BACKWARD_WEIGHT else self._weight,
        )

    @cached_property
    def halo(self) -> Halo | None:
        """None unless patches can serve: stride 1, and several taps on the last two axes."""
        last, above = self._axes[-1], self._axes[-2:-1]
        halo = Halo(
            not above, last.taps, above[0].taps if above else 1, last.dilation, above[0].dilation if above else 1
        )
        return halo if self._has_unit_stride and halo.across * halo.down > 1 else None

    def _tiles(self, pixels: int, spatial: str) -> Side:
        """The pixels of the fixed activation, a patch's worth at a time. Both activations' axes move together."""
        steps = [{axis.image: 1, axis.output: 1} for axis in self._axes]
        tile = (pixels,) if len(steps) == 1 else (1, pixels // PATCH_WIDTH, PATCH_WIDTH)[-len(steps) :]
        dims = [Dim(self.extents["n"], {"n": 1})]
        for axis, step, size in zip(spatial, steps, tile, strict=True):
            dims.append(Dim(ceil_div(self.extents[axis], size), dict.fromkeys(step, size)))
        return Side((*dims, *map(Dim, tile, steps)))

    def _patch(self, is_k_major: bool) -> Boxed:
        name, operand, channel, spatial = self._sliding
        mapped = Map.of(name, operand.tensor, [f"g{channel}", *reversed(spatial), "n"], self.extents)
        return Boxed(mapped, is_k_major, spatial[-2:], self.halo)

    def sliding(self, tile_k: int, pixels: int | None) -> Scheme:
        """Forward and backward data: by im2col or, with `pixels`, by patches for tiles of that many."""
        base, channel = self.base, self._sliding[2]
        name, result, result_channel, spatial = self._fixed
        blocks, block = Side((Dim(ceil_div(self.extents[channel], tile_k), {channel: tile_k}),)), along(channel, tile_k)
        if pixels is None:
            taps = Side(tuple(dim for dim in base.a.cols.dims if channel not in dim.steps))
            (a, flat), depth, e = self._windows, taps + blocks + block, None
            if self._has_unit_stride or not self._is_backward_data:
                e = _optional(name, result, [result_channel, f"n{spatial}", "g"], self.extents, spatial[-1])
            a_view = replace(base.a, rows=flat or base.a.rows, cols=depth)
            return Scheme(replace(base, a=a_view, b=replace(base.b, cols=depth)), a, self._weight, e)
        # Taps go up the patch in both directions, so backward data takes the filter's from the end.
        origin, taps_dims = dict(base.a.origin), []
        for axis in self._axes:
            if self._is_backward_data:
                origin |= {axis.output: axis.before - (axis.taps - 1) * axis.dilation, axis.filter: axis.taps - 1}
                taps_dims.append(Dim(axis.taps, {axis.filter: -1, axis.output: axis.dilation}))
            else:
                taps_dims.append(Dim(axis.taps, {axis.filter: 1, axis.image: axis.dilation}))
        depth = Side(tuple(taps_dims[:-2])) + blocks + Side(tuple(taps_dims[-2:])) + block
        rows, bounds = self._tiles(pixels, spatial), {axis: self.extents[axis] for axis in spatial}
        views = View(base.a.operand, rows, depth, origin), View(base.b.operand, base.b.rows, depth, origin)
        e_view = View(result, rows, base.e.cols, origin, bounds)
        e = _optional(name, result, [result_channel, *reversed(spatial), "n", "g"], self.extents, spatial[-2:])
        return Scheme(replace(base, a=views[0], b=views[1], e=e_view), self._patch(True), self._weight, e)

    def weight_gradient(self, block: int, tile_k: int, patch_taps: tuple[int, int] | None) -> Scheme:
        """A tile's columns are `block` channels of one tap at a time. With `patch_taps`, a tile has that many taps
        down and across, all read from one patch."""
        base, c = self.base, self.extents["c"]
        blocks, channels = Side((Dim(ceil_div(c, block), {"c": block}),)), along("c", block)
        taps = [Dim(axis.taps, {axis.filter: 1, axis.image: axis.dilation}) for axis in self._axes]
        bounds: dict[str, Value] = {"c": c}
        if patch_taps is None:
            (b, flat), a = self._windows, self._flat(*self._fixed)
            cols, a_depth, b_depth = (
                Side(tuple(taps)) + blocks + channels,
                self._pixels(self._fixed[3]),
                flat or base.b.cols,
            )
        else:
            name, operand, channel, spatial = self._fixed
            a = Boxed(
                Map.of(name, operand.tensor, [f"g{channel}", *reversed(spatial), "n"], self.extents), True, spatial[-2:]
            )
            b, a_depth = self._patch(False), self._tiles(tile_k, spatial)
            b_depth, outer, inner = a_depth, [], []
            for axis, dim, count in zip(self._axes, taps, (1, *patch_taps)[-len(taps) :], strict=True):
                outer.append(Dim(ceil_div(axis.taps, count), {name: step * count for name, step in dim.steps.items()}))
                inner.append(Dim(count, dim.steps))
                bounds[axis.filter] = axis.taps
            cols = Side(tuple(outer)) + blocks + Side(tuple(inner)) + channels
        views = replace(base.a, cols=a_depth), replace(base.b, rows=cols, cols=b_depth)
        whole = replace(base, a=views[0], b=views[1], e=replace(base.e, cols=cols, bounds=bounds))
        return Scheme(whole, replace(a, is_k_major=False), replace(b, is_k_major=False), None)
