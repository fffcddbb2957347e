"""How TMA reaches a convolution's arrays, in any direction."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckbuilder.families.base import Decline
from ckbuilder.families.sm90.maps import Map, Slide, attempt, is_dense
from ckbuilder.families.sm90.packing import Packing
from ckbuilder.families.sm90.schemes import Boxed, Halo
from ckbuilder.index.products import Phase, Product, convolve
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import ceil_div, product, upper_bound
from ckbuilder.index.views import Dim, Side, along
from ckbuilder.index.work import Axis, Convolution
from ckbuilder.problem import Direction

MAX_PHASES = 8


def blocked(axis: str, extent: int, size: int) -> tuple[Side, Side]:
    """An axis padded to whole blocks, as the block's number and the place in it. TMA fills the padding with zeros."""
    return Side((Dim(ceil_div(extent, size), {axis: size}),)), along(axis, size)


class Activation(NamedTuple):
    """The image or the output."""

    role: str
    operand: Operand
    channel: str
    spatial: str


@dataclass(frozen=True)
class Access:
    """The activation that slides is the image, or in backward data the output's gradient; the other one is fixed."""

    work: Convolution
    packings: tuple[Packing, ...] = ()

    @cached_property
    def product(self) -> Product:
        return convolve(self.work)

    @cached_property
    def extents(self) -> dict[str, int]:
        return self.work.window.extents

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.work.window.axes

    def letters(self, kind: str) -> str:
        return "".join(getattr(axis, kind) for axis in self.axes)

    @property
    def is_backward_data(self) -> bool:
        return self.work.problem.direction is Direction.BACKWARD_DATA

    @property
    def has_unit_stride(self) -> bool:
        return all(axis.stride == 1 for axis in self.axes)

    @cached_property
    def _activations(self) -> tuple[Activation, Activation]:
        image = Activation("image", self.work.image, "c", self.letters("image"))
        output = Activation("output", self.work.output, "k", self.letters("output"))
        return (output, image) if self.is_backward_data else (image, output)

    @property
    def sliding(self) -> Activation:
        return self._activations[0]

    @property
    def fixed(self) -> Activation:
        return self._activations[1]

    @property
    def inputs(self) -> tuple[Activation, ...]:
        return self._activations[: 2 if self.work.problem.direction is Direction.BACKWARD_WEIGHT else 1]

    @property
    def is_plain(self) -> bool:
        """Whether the convolution is a matrix product as it stands."""
        return self.work.window.is_pointwise and self.has_unit_stride

    def is_channels_first(self, activation: Activation) -> bool:
        """And readable so: wgmma transposes only 16-bit elements."""
        planes = attempt(lambda: self.planes(activation)) if activation.operand.tensor.element.bytes == 2 else None
        return planes is not None and not planes.along_cols

    @cached_property
    def is_planar(self) -> bool:
        """Whether it is a matrix product for each image, which reads channels-first operands where they are."""
        return self.is_plain and any(map(self.is_channels_first, self.inputs))

    @property
    def turns_weight(self) -> bool:
        """Whether backward data needs the weight with its filters adjacent."""
        return self.is_backward_data and self.work.output.tensor.element.bytes != 2

    @property
    def plane(self) -> int:
        """Pixels in an image of the fixed activation."""
        return upper_bound(product(self.extents[axis] for axis in self.fixed.spatial))

    def is_dense(self, activation: Activation, axes: str) -> bool:
        """Whether these axes can be walked as one, in the array and in all that its formula reads."""
        return all(is_dense(tensor, axes, self.extents) for tensor in activation.operand.tensors)

    @cached_property
    def halo(self) -> Halo | None:
        """None unless there are several taps on the last two axes. Only a stack can serve a stride."""
        last, above = self.axes[-1], self.axes[-2:-1]
        down = (above[0].taps, above[0].dilation) if above else (1, 1)
        halo = Halo("patch" if above else "line", last.taps, down[0], last.dilation, down[1])
        return halo if halo.across * halo.down > 1 else None

    @staticmethod
    def _patch_axes(activation: Activation, halo: Halo) -> str:
        return activation.spatial[-1 if halo.form == "line" else -2 :] + "n" * (halo.form == "stack")

    def _map(self, activation: Activation, dims: list[str], slides: tuple[Slide, ...] = ()) -> Map:
        return Map.of(f"the {activation.role}", activation.operand.tensor, dims, self.extents, slides)

    def flat(self, activation: Activation) -> Boxed:
        """All pixels as one axis, which the last spatial coordinate runs along."""
        _, _, channel, spatial = activation
        return Boxed(self._map(activation, [channel, f"n{spatial}", "g"]), True, spatial[-1])

    def flat_side(self, activation: Activation) -> Side:
        return along(activation.spatial[-1], product(self.extents[axis] for axis in f"n{activation.spatial}"))

    def planes(self, activation: Activation) -> Boxed:
        """The pixels of one image as one axis."""
        _, operand, channel, spatial = activation
        if operand.tensor.strides[channel] == 1:
            return Boxed(self._map(activation, [channel, spatial, "n", "g"]), True, spatial[-1])
        return Boxed(self._map(activation, [spatial, channel, "n", "g"]), False, channel)

    def plane_tiles(self, pixels: int) -> Side:
        """The pixels of each image, padded to whole tiles."""
        step = {self.axes[-1].image: 1, self.axes[-1].output: 1}
        tiles = Dim(ceil_div(self.plane, pixels), dict.fromkeys(step, pixels))
        return along("n", self.extents["n"]) + Side((tiles, Dim(pixels, step)))

    def pixels(self, activation: Activation, halo: Halo | None = None) -> Boxed:
        """Each spatial axis by itself, for loads: a box may run on into the next group's channels."""
        _, _, channel, spatial = activation
        dims = ["n", *reversed(spatial)] if halo and halo.form == "stack" else [*reversed(spatial), "n"]
        mapped = self._map(activation, [f"g{channel}", *dims])
        axes = self._patch_axes(activation, halo) if halo else spatial[-1]
        return Boxed(mapped, True, axes, halo if activation.role == self.sliding.role else None)

    def stored_pixels(self, activation: Activation, halo: Halo) -> Boxed:
        _, operand, channel, spatial = activation
        if halo.form == "line" and operand.tensor.strides[channel] != 1:
            return Boxed(self._map(activation, [*reversed(spatial), channel, "n", "g"]), False, channel)
        mapped = self._map(activation, [channel, *reversed(spatial), "n", "g"])
        return Boxed(mapped, True, self._patch_axes(activation, halo))

    def patch_tiles(self, pixels: int, halo: Halo) -> Side:
        """The pixels of the fixed activation, a patch's worth at a time. Both activations' axes move together."""
        spatial = ({axis.image: axis.stride, axis.output: 1} for axis in self.axes)
        steps = dict(zip(f"n{self.fixed.spatial}", ({"n": 1}, *spatial), strict=True))
        tile = dict(zip(self._patch_axes(self.fixed, halo), halo.tile(pixels), strict=True))
        tiles = []
        for axis, moves in steps.items():
            size = tile.get(axis, 1)
            tiles.append(Dim(ceil_div(self.extents[axis], size), {name: step * size for name, step in moves.items()}))
        return Side((*tiles, *(Dim(size, steps[axis]) for axis, size in tile.items())))

    def weight(self) -> Boxed:
        inner, outer = "kc" if self.turns_weight else "ck"
        dims = [inner, self.letters("filter"), outer, "g"]
        mapped = Map.of("the weight", self.work.weight.tensor, dims, self.extents)
        return Boxed(mapped, self.turns_weight or not self.is_backward_data, outer)

    def _slide(self, axis: Axis) -> Slide:
        if not self.is_backward_data:
            return Slide(axis.image, -axis.before, axis.output_size, axis.stride, (axis.taps - 1) * axis.dilation)
        if axis.stride > MAX_PHASES:
            raise Decline(f"it takes strides up to {MAX_PHASES}; got {axis.stride}")
        # One map serves all phases: each differs only in its taps' offsets from the lowest of all.
        phases = [Phase.of(axis, residue) for residue in range(axis.stride)]
        shifts = [
            upper_bound(p.first_output - tap * p.output_step)
            for p in phases
            if upper_bound(p.taps)
            for tap in (0, p.taps - 1)
        ]
        lower = min(shifts, default=0)
        return Slide(axis.output, lower, ceil_div(axis.size, axis.stride), 1, max(shifts, default=0) - lower)

    @cached_property
    def windows(self) -> tuple[Boxed, Side | None]:
        """The sliding activation and, if it needs no im2col, the one axis of its pixels."""
        sliding = self.sliding
        if self.is_plain and (flat := attempt(lambda: self.flat(sliding))):
            return flat, self.flat_side(sliding)
        slides = tuple(self._slide(axis) for axis in reversed(self.axes))
        mapped = self._map(sliding, [f"g{sliding.channel}", *reversed(sliding.spatial), "n"], slides)
        return Boxed(mapped, True, "n"), None
