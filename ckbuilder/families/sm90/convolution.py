"""How TMA addresses a convolution's arrays in any direction, and which of them it can reach only through a copy.

Of the two activations, the filter *slides* over one: the image, or in backward data the output's gradient. The other
is *fixed*: each of its pixels belongs to one position of the filter. `index/tensors.py` lists the axes' letters.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ckbuilder.elements import Element
from ckbuilder.families.base import Decline
from ckbuilder.families.common.tma import Im2colAxis, TmaMatrix, TmaTensor, if_addressable, is_dense
from ckbuilder.families.sm90.config import Halo
from ckbuilder.families.sm90.packing import Packing
from ckbuilder.index.products import Phase, Product, convolve
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import ceil_div, product, upper_bound
from ckbuilder.index.views import VECTOR_BYTES, Dim, Side, along
from ckbuilder.index.work import Axis, Convolution
from ckbuilder.problem import Direction

WGRAD_TILE_K_BYTES = 128
"""The pixels in a k-tile of backward weight fill one line, unless it has a halo or the batch is short."""
_MAX_STRIDE_PHASES = 8
_MIN_CP_ASYNC_BYTES = 8
"""On an H200, narrower copies were slower than a transposing copy and TMA together."""


def in_chunks(axis: str, extent: int, size: int) -> tuple[Side, Side]:
    """An axis padded to whole chunks, as the chunk's number and the index in it. TMA fills the padding with zeros."""
    return Side((Dim(ceil_div(extent, size), {axis: size}),)), along(axis, size)


def best_chunk(extent: int, sizes: Iterable[int], overhead: int) -> int:
    """The size that pads an extent least. Each chunk counts as `overhead` longer, so that fewer and longer ones win."""
    return min(sizes, key=lambda size: ceil_div(extent, size) * (size + overhead))


class Activation(NamedTuple):
    role: str
    """Its name in `Convolution`: "image" or "output"."""
    operand: Operand
    channel: str
    spatial: str
    """The letters of its axes, such as "c" and "hw"."""


@dataclass(frozen=True)
class ConvTensors:
    """A convolution whose arrays TMA can address. In `work`, the copies of `packings` have replaced their arrays."""

    work: Convolution
    packings: tuple[Packing, ...] = ()
    a_in_registers: bool = False
    """Whether the kernel reads the activation as fragments. It may then be channels-first TF32, or unconverted fp8."""
    is_batch_minor: bool = False
    """Whether both activations are copies whose images are adjacent in memory, as in CHWN."""
    cp_async: bool = False
    """Whether cp.async loads the channels-first inputs that it can, where they are."""

    @cached_property
    def product(self) -> Product:
        return convolve(self.work)

    @cached_property
    def extents(self) -> dict[str, int]:
        return self.work.window.extents

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.work.window.axes

    @property
    def filter_axes(self) -> str:
        return "".join(axis.filter for axis in self.axes)

    @property
    def is_backward_data(self) -> bool:
        return self.work.problem.direction is Direction.BACKWARD_DATA

    @property
    def is_wgrad(self) -> bool:
        return self.work.problem.direction is Direction.BACKWARD_WEIGHT

    @cached_property
    def has_unit_stride(self) -> bool:
        return all(axis.stride == 1 for axis in self.axes)

    @cached_property
    def is_pointwise(self) -> bool:
        return self.work.window.is_pointwise

    @cached_property
    def is_gemm(self) -> bool:
        """Whether the convolution is a plain GEMM, which needs no im2col."""
        return self.is_pointwise and self.has_unit_stride

    @cached_property
    def is_gemm_per_image(self) -> bool:
        """Whether it is a plain GEMM for each image, which reads channels-first inputs where they are."""
        is_flat = self.is_batch_minor or self.cp_async
        return self.is_gemm and not is_flat and any(map(self.is_channels_first, self.inputs))

    @cached_property
    def transposes_weight(self) -> bool:
        """Whether backward data needs a weight whose filters are adjacent. Only 16-bit operands may be MN-major."""
        return self.is_backward_data and self.work.output.tensor.element.bytes != 2

    @cached_property
    def _activations(self) -> tuple[Activation, Activation]:
        image = Activation("image", self.work.image, "c", "".join(axis.image for axis in self.axes))
        output = Activation("output", self.work.output, "k", "".join(axis.output for axis in self.axes))
        return (output, image) if self.is_backward_data else (image, output)

    @property
    def sliding(self) -> Activation:
        return self._activations[0]

    @property
    def fixed(self) -> Activation:
        return self._activations[1]

    @property
    def inputs(self) -> tuple[Activation, ...]:
        return (self.sliding, self.fixed) if self.is_wgrad else (self.sliding,)

    @cached_property
    def plane_pixels(self) -> int:
        """The pixels in one image of the fixed activation."""
        return upper_bound(product(self.extents[axis] for axis in self.fixed.spatial))

    @cached_property
    def halo(self) -> Halo | None:
        """The filter's last two axes as a halo, or None if they have a single tap."""
        x = self.axes[-1]
        if len(self.axes) == 1:
            halo = Halo("line", x.taps, 1, x.dilation, 1)
        else:
            halo = Halo("patch", x.taps, self.axes[-2].taps, x.dilation, self.axes[-2].dilation)
        return halo if halo.taps > 1 else None

    def is_channels_first(self, activation: Activation) -> bool:
        """Whether it is channels-first, with aligned planes, and the kernel can read it as such."""
        size = activation.operand.tensor.element.bytes
        if size != 2 and not (size == 4 and (self.is_wgrad or self.a_in_registers)):
            return False
        planes = if_addressable(lambda: self.by_planes(activation))
        return planes is not None and not planes.lines_along_cols

    def cp_async_bytes(self, activation: Activation) -> int:
        """The bytes in each of an input's copies by cp.async, or 0 if it does not come that way."""
        tensor, x = activation.operand.tensor, activation.spatial[-1]
        is_in_place = self.cp_async and activation.operand.op is None and not self.is_copied(activation)
        if not is_in_place or tensor.strides[x] != 1 or tensor.strides[activation.channel] == 1:
            return 0
        view = self.product.b if self.is_wgrad and activation.role == "image" else self.product.a
        size = view.vector(not self.is_wgrad) * tensor.element.bytes
        return size if size >= _MIN_CP_ASYNC_BYTES and view.along_rows != self.is_wgrad else 0

    def is_copied(self, activation: Activation) -> bool:
        return any(each.tensor is activation.operand.tensor for each in self.packings)

    def is_dense(self, activation: Activation, axes: str) -> bool:
        """Whether these axes can merge into one, both in the array and in every input of its elementwise op."""
        return all(is_dense(tensor, axes, self.extents) for tensor in activation.operand.tensors)

    # An activation as a matrix of pixels by channels. Each of these raises `Decline` if TMA cannot address it so.

    def _map(self, activation: Activation, dims: list[str], im2col: tuple[Im2colAxis, ...] = ()) -> TmaTensor:
        return TmaTensor.of(f"the {activation.role}", activation.operand.tensor, dims, self.extents, im2col)

    def flat(self, activation: Activation) -> TmaMatrix:
        """The pixels of all images as one axis. `flat_rows` gives the matching rows."""
        _, _, channel, spatial = activation
        return TmaMatrix(self._map(activation, [channel, f"n{spatial}", "g"]), True, spatial[-1])

    def flat_rows(self, activation: Activation) -> Side:
        return along(activation.spatial[-1], product(self.extents[axis] for axis in f"n{activation.spatial}"))

    def by_planes(self, activation: Activation) -> TmaMatrix:
        """The pixels of each image as one axis, channels last or first. `plane_rows` gives the matching rows."""
        _, operand, channel, spatial = activation
        if operand.tensor.strides[channel] == 1:
            return TmaMatrix(self._map(activation, [channel, spatial, "n", "g"]), True, spatial[-1])
        return TmaMatrix(self._map(activation, [spatial, channel, "n", "g"]), False, channel)

    def plane_rows(self, tile_pixels: int) -> Side:
        """Each image's pixels are padded to whole tiles, since a box cannot run on into the next image."""
        both_axes = (self.axes[-1].image, self.axes[-1].output)
        tiles = Dim(ceil_div(self.plane_pixels, tile_pixels), dict.fromkeys(both_axes, tile_pixels))
        return along("n", self.extents["n"]) + Side((tiles, Dim(tile_pixels, dict.fromkeys(both_axes, 1))))

    def by_images(self, activation: Activation) -> TmaMatrix:
        """A batch-minor copy, whose lines hold one pixel of several images. `image_rows` gives the matching rows."""
        _, _, channel, spatial = activation
        return TmaMatrix(self._map(activation, ["n", *reversed(spatial), f"g{channel}"]), False, channel)

    def image_rows(self, tile_images: int) -> Side:
        """Pixel by pixel, the batch in whole tiles. Each pixel's dimension steps through both activations."""
        pixels = (Dim(axis.output_size, {axis.image: axis.stride, axis.output: 1}) for axis in self.axes)
        tiles, within_tile = in_chunks("n", self.extents["n"], tile_images)
        return Side(tuple(pixels)) + tiles + within_tile

    def by_patches(self, activation: Activation, halo: Halo | None = None) -> TmaMatrix:
        """An input with an axis for each spatial axis, so that TMA's zero fill is the convolution's padding.

        Groups share the channels' axis, which keeps a volume within five axes. `patch_rows` gives the matching rows.
        """
        _, _, channel, spatial = activation
        pixel_dims = ["n", *reversed(spatial)] if halo and halo.form == "stack" else [*reversed(spatial), "n"]
        mapped = self._map(activation, [f"g{channel}", *pixel_dims])
        if halo is None:
            return TmaMatrix(mapped, True, spatial[-1])
        return TmaMatrix(mapped, True, _patch_axes(activation, halo), has_halo=activation.role == self.sliding.role)

    def result_by_patches(self, halo: Halo) -> TmaMatrix:
        """The same for the result. Groups have their own axis, so that a store stops at the group's last channel."""
        _, operand, channel, spatial = result = self.fixed
        if halo.form != "patch" and operand.tensor.strides[channel] != 1:
            return TmaMatrix(self._map(result, [*reversed(spatial), channel, "n", "g"]), False, channel)
        return TmaMatrix(self._map(result, [channel, *reversed(spatial), "n", "g"]), True, _patch_axes(result, halo))

    def patch_rows(self, tile_pixels: int, halo: Halo) -> Side:
        """The fixed activation's pixels, patch by patch. Each dimension steps through both activations."""
        spatial_steps = [{axis.image: axis.stride, axis.output: 1} for axis in self.axes]
        steps = dict(zip(f"n{self.fixed.spatial}", [{"n": 1}, *spatial_steps], strict=True))
        patch = dict(zip(_patch_axes(self.fixed, halo), halo.tile_extents(tile_pixels), strict=True))
        between_patches = []
        for axis, moves in steps.items():
            size = patch.get(axis, 1)
            patch_steps = {name: step * size for name, step in moves.items()}
            between_patches.append(Dim(ceil_div(self.extents[axis], size), patch_steps))
        within_patch = [Dim(size, steps[axis]) for axis, size in patch.items()]
        return Side((*between_patches, *within_patch))

    @cached_property
    def by_windows(self) -> tuple[TmaMatrix, Side | None]:
        """The sliding activation in im2col mode. A plain GEMM has it flat instead, and then gives its rows too."""
        sliding = self.sliding
        if self.is_gemm and (flat := if_addressable(lambda: self.flat(sliding))):
            return flat, self.flat_rows(sliding)
        im2col = tuple(self._im2col_axis(axis) for axis in reversed(self.axes))
        mapped = self._map(sliding, [f"g{sliding.channel}", *reversed(sliding.spatial), "n"], im2col)
        return TmaMatrix(mapped, True, "n"), None

    def _im2col_axis(self, axis: Axis) -> Im2colAxis:
        if not self.is_backward_data:
            return Im2colAxis(axis.image, -axis.before, axis.output_size, axis.stride, (axis.taps - 1) * axis.dilation)
        if axis.stride > _MAX_STRIDE_PHASES:
            raise Decline(f"it takes strides up to {_MAX_STRIDE_PHASES}; got {axis.stride}")
        # Polyphase: a stride s makes backward data s convolutions of stride 1. One map serves them all, since its
        # windows start at the lowest tap of any phase and reach the highest.
        phases = [Phase.of(axis, residue) for residue in range(axis.stride)]
        end_taps = [
            upper_bound(phase.first_output - tap * phase.output_step)
            for phase in phases
            if upper_bound(phase.taps)
            for tap in (0, phase.taps - 1)
        ]
        lowest, highest = min(end_taps, default=0), max(end_taps, default=0)
        return Im2colAxis(axis.output, lowest, ceil_div(axis.size, axis.stride), 1, highest - lowest)

    def weight(self) -> TmaMatrix:
        """The weight as B. Backward data sums over filters, so there it is MN-major unless it has been transposed."""
        inner, outer = "kc" if self.transposes_weight else "ck"
        dims = [inner, self.filter_axes, outer, "g"]
        mapped = TmaTensor.of("the weight", self.work.weight.tensor, dims, self.extents)
        return TmaMatrix(mapped, self.transposes_weight or not self.is_backward_data, outer)


def _patch_axes(activation: Activation, halo: Halo) -> str:
    """The logical axes of `Halo.tile_extents`."""
    if halo.form == "line":
        return activation.spatial[-1]
    return activation.spatial[-2:] + ("n" if halo.form == "stack" else "")


def pack_where_needed(
    work: Convolution, element: Element, a_in_registers: bool = False, cp_async: bool = False
) -> ConvTensors:
    """Gives a copy to each array that the kernel cannot use in place. Raises `Decline` if copies would not help.

    Operands go from TMA to wgmma untouched, so one with a prologue op or another type than `element` is copied too.
    """
    window, vector = work.window, VECTOR_BYTES // element.bytes
    tensors = ConvTensors(work, a_in_registers=a_in_registers, cp_async=cp_async)
    if window.groups > 1 and (window.c % vector or window.k % vector):
        raise Decline(f"TMA takes a group's channels in multiples of {vector}; got {window.c} and {window.k}")

    # In a channels-first result each phase of a stride would write parts of sectors, which costs more than a copy.
    strides, x = work.image.tensor.strides, window.axes[-1]
    if tensors.is_backward_data and x.stride > 1 and strides[x.image] == 1 and strides["c"] != 1:
        tensors = _pack_activation(tensors, tensors.fixed, work.image.tensor.element, is_result=True)

    for activation in tensors.inputs:
        wanted = activation.operand.tensor.element if a_in_registers else element
        if not (_is_ready(activation.operand, wanted) and _is_readable_in_place(tensors, activation)):
            tensors = _pack_activation(tensors, activation, element, is_result=False)
    if not (tensors.is_gemm_per_image or tensors.cp_async_bytes(tensors.sliding)):
        _ = tensors.by_windows  # This declines a filter that is past im2col's limits.

    if not tensors.is_wgrad and (not _is_ready(work.weight, element) or if_addressable(tensors.weight) is None):
        outer, inner = ("gc", "k") if tensors.transposes_weight else ("gk", "c")
        tensors = _pack(tensors, "weight", outer + tensors.filter_axes, inner, element, {}, is_result=False)
    return tensors


def pack_k_major(work: Convolution, element: Element) -> ConvTensors:
    """The same for backward weight, where wgmma cannot transpose `element`, so that a line has to run along K.

    A line of adjacent pixels would do, but TMA cannot start one at an odd pixel, as most taps and strides need. So all
    but a plain channels-first GEMM get batch-minor copies, in which a tap or a stride only moves a box.
    """
    tensors = ConvTensors(work)
    if tensors.is_gemm and all(
        _is_ready(each.operand, element) and tensors.is_channels_first(each) for each in tensors.inputs
    ):
        return tensors
    for activation in tensors.inputs:
        tensors = _pack_activation(tensors, activation, element, is_result=False, batch_minor=True)
    tensors = replace(tensors, is_batch_minor=True)
    for activation in tensors.inputs:
        tensors.by_images(activation)  # This declines an axis that is past TMA's limits.
    return tensors


def _is_ready(operand: Operand, element: Element) -> bool:
    return operand.op is None and operand.tensor.element is element


def _is_readable_in_place(tensors: ConvTensors, activation: Activation) -> bool:
    is_sliding = activation.role == tensors.sliding.role
    if if_addressable(lambda: tensors.by_patches(activation) if is_sliding else tensors.flat(activation)):
        return True
    if tensors.cp_async:
        return tensors.cp_async_bytes(activation) > 0
    if not tensors.is_channels_first(activation):
        return False
    if tensors.is_gemm:
        # The other activation must then go plane by plane too. In backward weight it can still get a copy that does.
        other = tensors.fixed if is_sliding else tensors.sliding
        return tensors.is_dense(other, other.spatial) or (is_sliding and tensors.is_wgrad)
    # Only backward weight's gradient is left. The image's im2col runs on into the next image, so the gradient's planes
    # must be whole k-tiles. With few filters, a copy that allows a halo is faster.
    tile_k = WGRAD_TILE_K_BYTES // activation.operand.tensor.element.bytes
    return not is_sliding and tensors.plane_pixels % tile_k == 0 and tensors.extents["k"] >= 128


def _pack_activation(
    tensors: ConvTensors, activation: Activation, element: Element, is_result: bool, batch_minor: bool = False
) -> ConvTensors:
    """Under a strided 1x1 filter, the image's copy has only the pixels that the filter meets, and the stride becomes 1.

    A result with an epilogue op keeps all its pixels, because the op may turn their zeros into something else.
    """
    (role, operand, channel, spatial), window = activation, tensors.work.window
    subsamples = role == "image" and window.is_pointwise and not (is_result and operand.op)
    subsamples &= all(axis.stride <= _MAX_STRIDE_PHASES for axis in window.axes)
    steps = {axis.image: axis.stride for axis in window.axes} if subsamples else {}
    rows, cols = f"n{spatial}", f"g{channel}"
    if batch_minor:  # The other axes keep their order, so that the copy is a plain transpose.
        rows, cols = spatial + cols if operand.tensor.strides[channel] == 1 else cols + spatial, "n"
    tensors = _pack(tensors, role, rows, cols, element, steps, is_result)
    if not subsamples:
        return tensors
    axes = tuple(replace(axis, size=axis.output_size, stride=1) for axis in window.axes)
    return replace(tensors, work=replace(tensors.work, window=replace(window, axes=axes)))


def _pack(
    tensors: ConvTensors, role: str, rows: str, cols: str, element: Element, steps: Mapping[str, int], is_result: bool
) -> ConvTensors:
    """Replaces one array by its copy. Packing applies an operand's op, and the GEMM itself a result's."""
    work, packings = tensors.work, tensors.packings
    operand, start = getattr(work, role), packings[-1].end if packings else 0
    array = Operand(operand.tensor) if is_result else operand
    packing = Packing(array, is_result, rows, cols, tensors.extents, steps, element, work.signature, start)
    copy = Operand(packing.tensor, operand.op if is_result else None)
    return replace(tensors, work=replace(work, **{role: copy}), packings=(*packings, packing))  # type: ignore[arg-type]
