"""Turns a convolution of an upsampled or padded image into a plain one, with gathered sums before or after it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pydantic import BaseModel

from ckbuilder.elements import Element
from ckbuilder.index.products import image_view, with_channels
from ckbuilder.index.sums import GatherSum
from ckbuilder.index.tensors import Operand, Scalar, Tensor
from ckbuilder.index.values import Value, ceil_div, round_up, upper_bound
from ckbuilder.index.views import Dim, PixelMap, Side, View, along
from ckbuilder.index.work import Axis, Convolution
from ckbuilder.problem import Direction

_TRANSPOSED = dict(zip("ckdhwopq", "kcopqdhw", strict=True))
"""A transposed convolution's image is the forward one's output, and the other way round."""


@dataclass(frozen=True)
class Staged:
    """Some arrays of `work` lie in the workspace. Sums fill them before it runs, or read them afterwards."""

    work: Convolution
    before: tuple[tuple[str, GatherSum], ...] = ()
    """Each comes with its kernel's name."""
    after: tuple[tuple[str, GatherSum], ...] = ()


def reserve(work: Convolution, element: Element, side: Side) -> tuple[Convolution, Tensor]:
    """A dense tensor with the first axis of each dimension, and the work whose own workspace starts after that."""
    tensor = work.signature.scratch(element, {next(iter(dim.steps)): upper_bound(dim.extent) for dim in side.dims})
    start = work.signature.workspace_start + round_up(tensor.span * element.bytes, 256)
    return replace(work, signature=replace(work.signature, workspace_start=start)), tensor


def _elements(work: Convolution, axes: tuple[Axis, ...]) -> Side:
    """Those of an image with these axes, whose channels are last or first as the work's are."""
    window, pixels = work.window, Side(tuple(Dim(axis.size, {axis.image: 1}) for axis in axes))
    channels = along("g", window.groups) + along("c", window.c)
    return along("n", window.batch) + with_channels(pixels, channels, work.image, "c")


def _with_padding_as_pixels(axis: Axis) -> Axis:
    """The axis of an image that holds every position. Zeros stay padding."""
    plain = replace(axis, size=axis.positions, upsample=1, padding_mode="zeros")
    if axis.padding_mode == "zeros":
        return plain
    return replace(plain, size=axis.positions + axis.before + axis.after, before=0, after=0)


def padded_image(work: Convolution) -> Staged:
    """The work on a copy of the image that has its padding, unless that is zeros. The copy takes the prologue."""
    window = work.window
    if not window.is_resampled:
        return Staged(work)
    axes = tuple(map(_with_padding_as_pixels, window.axes))
    elements = _elements(work, axes)
    plain, copy = reserve(work, work.image.tensor.element, elements)
    origin = {axis.image: -axis.before for axis in window.axes if axis.padding_mode != "zeros"}
    job = GatherSum(image_view(View(work.image, elements, Side(), origin), window.axes), View(Operand(copy), elements))
    return Staged(replace(plain, window=replace(window, axes=axes), image=Operand(copy)), (("DevicePadImage", job),))


def image_gradient(work: Convolution) -> Staged:
    """Backward data for every position, unrounded. Each pixel then adds up the positions at which it is seen."""
    window = work.window
    axes = tuple(map(_with_padding_as_pixels, window.axes))
    plain, scratch = reserve(work, work.output.tensor.element.accumulator, _elements(work, axes))
    pixels, maps, positions = _elements(work, window.axes), {}, Side()
    for axis in window.axes:
        if axis.is_resampled:
            before, padding = (0, 0) if axis.padding_mode == "zeros" else (axis.before, axis.before + axis.after)
            maps[axis.image] = PixelMap(axis.padding_mode, axis.upsample, axis.size, f"number_{axis.image}", before)
            positions += along(f"number_{axis.image}", axis.upsample + padding)
    job = GatherSum(View(Operand(scratch), pixels, positions, maps=maps), View(work.image, pixels))
    plain = replace(plain, window=replace(window, axes=axes), image=Operand(scratch), statistics=None)
    return Staged(plain, after=(("DeviceSumPositions", job),))


def can_fold(work: Convolution) -> bool:
    """Whether `folded_upsampling` applies, and would give no tap that is a sum of nothing."""

    def allows(axis: Axis) -> bool:
        reach = (axis.taps - 1) * axis.dilation
        if axis.upsample % axis.stride or (axis.upsample > 1 and axis.dilation > axis.upsample):
            return False
        if axis.padding_mode == "zeros":
            last_position = (axis.output_size - 1) * axis.stride - axis.before
            return axis.before <= reach and last_position < axis.positions
        # A reflection that stays within the repeats of the first and the last pixel is a replication.
        return axis.padding_mode != "reflect" or axis.upsample == 1 or max(axis.before, axis.after) < axis.upsample

    axes, is_forward = work.window.axes, work.problem.direction is Direction.FORWARD
    is_wide_enough = work.weight.tensor.element.bytes > 1
    return is_forward and is_wide_enough and any(axis.upsample > 1 for axis in axes) and all(map(allows, axes))


def _before_upsampling(axis: Axis) -> Axis:
    """The stored image's axis, with as much padding as becomes the given one when it is upsampled."""
    if axis.padding_mode == "zeros" or axis.upsample == 1:
        return replace(axis, upsample=1)
    mode = "circular" if axis.padding_mode == "circular" else "replicate"
    before, after = (ceil_div(end, axis.upsample) for end in (axis.before, axis.after))
    return replace(axis, upsample=1, before=before, after=after, padding_mode=mode)  # type: ignore[arg-type]


def folded_upsampling(work: Convolution) -> Staged:
    """A transposed convolution of the stored image, each of whose taps is the sum of those that meet one pixel."""
    window, unrepeated = work.window, tuple(map(_before_upsampling, work.window.axes))
    padded = padded_image(replace(work, window=replace(window, axes=unrepeated)))
    work, axes, sums, terms = padded.work, [], Side(), Side()
    origin: dict[str, Value] = {}
    bounds: dict[str, Value] = {}
    for axis, stored, copied in zip(window.axes, unrepeated, work.window.axes, strict=True):
        # The first output's last tap meets this position of the copy, once that is upsampled.
        reach, total, repeat = (axis.taps - 1) * axis.dilation, f"sum_{axis.filter}", f"repeat_{axis.image}"
        last = reach - axis.before + (0 if axis.padding_mode == "zeros" else stored.before * axis.upsample)
        if axis.upsample == 1:
            taps, dilation = axis.taps, axis.dilation
            sums += Side((Dim(taps, {total: 1, axis.filter: -1}),))
            origin[axis.filter] = taps - 1
        else:  # A tap goes into a sum if it then meets one of that pixel's repeats.
            origin[repeat], bounds[repeat] = int(last % axis.stride) - reach, axis.upsample
            taps, dilation = ceil_div(axis.upsample - upper_bound(origin[repeat]), axis.stride), 1
            sums += Side((Dim(taps, {total: 1, repeat: axis.stride}),))
            terms += Side((Dim(axis.taps, {axis.filter: 1, repeat: axis.dilation}),))
        stride, before = axis.upsample // axis.stride, last // axis.stride
        axes.append(
            Axis(axis.image, axis.output, axis.filter, axis.output_size, copied.size, taps, stride, dilation, before)
        )
    weights = along("g", window.groups) + along("k", window.k) + sums + along("c", window.c)
    plain, added = reserve(work, work.weight.tensor.element, weights)
    job = GatherSum(View(work.weight, weights, terms, origin, bounds), View(Operand(added), weights))
    transposed = replace(
        plain,
        # The descriptor's own copy would check its sizes, which planners take from the window.
        problem=BaseModel.model_copy(work.problem, update={"direction": Direction.BACKWARD_DATA}),
        window=replace(window, c=window.k, k=window.c, axes=tuple(axes)),
        image=_renamed(work.output, _TRANSPOSED),
        weight=_renamed(Operand(added), _TRANSPOSED | {f"sum_{axis}": axis for axis in "zyx"}),
        output=_renamed(work.image, _TRANSPOSED),
    )
    return Staged(transposed, (*padded.before, ("DeviceSumTaps", job)))


def _renamed(operand: Operand, names: Mapping[str, str]) -> Operand:
    def rename(tensor: Tensor) -> Tensor:
        return replace(tensor, strides={names.get(axis, axis): stride for axis, stride in tensor.strides.items()})

    if operand.op is None:
        return Operand(rename(operand.tensor))
    arguments = {name: x if isinstance(x, Scalar) else rename(x) for name, x in operand.op.arguments.items()}
    return Operand(rename(operand.tensor), replace(operand.op, arguments=arguments))
