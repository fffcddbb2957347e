"""The two cases of a resampled image that take a second kernel: its gradient, and weights that are added first.

The forward pass and the weight's gradient need none, since a view maps each position to its pixel as it loads.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckbuilder.index.products import Product, convolve, image_view, with_channels
from ckbuilder.index.sums import GatherSum, in_memory_order
from ckbuilder.index.tensors import Operand, Tensor
from ckbuilder.index.values import Value, ceil_div, digits, named, round_up, upper_bound, variable
from ckbuilder.index.views import Dim, PixelMap, Side, View, along
from ckbuilder.index.work import Axis, Convolution


@dataclass(frozen=True)
class Staged:
    """A product that reads or writes `scratch`, at the start of the workspace, and the sum that goes with it."""

    product: Product
    scratch: Tensor
    sum: GatherSum
    sum_is_first: bool

    @property
    def workspace_bytes(self) -> int:
        return round_up(self.scratch.span * self.scratch.element.bytes, 256)


def image_gradient(work: Convolution, merged_groups: int) -> Staged:
    """Backward data for every position, unrounded. Each pixel then adds up the positions at which it is seen."""
    window = work.window
    axes = tuple(map(_with_padding_as_pixels, window.axes))
    sides, channels = {axis.image: axis.size for axis in axes}, {"g": window.groups, "c": window.c}
    extents = {"n": window.batch} | (channels | sides if work.problem.layout.channels_first else sides | channels)
    scratch = work.signature.scratch(work.output.tensor.element.accumulator, extents)
    product = convolve(replace(work, window=replace(window, axes=axes), image=Operand(scratch)), merged_groups)

    pixels = in_memory_order([Dim(window.extents[axis], {axis: 1}) for axis in extents], work.image.tensor)
    maps, positions = {}, Side()
    for axis in window.axes:
        if axis.is_resampled:
            before, padding = (0, 0) if axis.padding_mode == "zeros" else (axis.before, axis.before + axis.after)
            maps[axis.image] = PixelMap(axis.padding_mode, axis.upsample, axis.size, f"number_{axis.image}", before)
            positions += along(f"number_{axis.image}", axis.upsample + padding)
    total = GatherSum(View(Operand(scratch), pixels, positions, maps=maps), View(work.image, pixels))
    return Staged(product, scratch, total, sum_is_first=False)


def _with_padding_as_pixels(axis: Axis) -> Axis:
    """The axis of an image that holds every position. Zeros have no gradient, and stay padding."""
    plain = replace(axis, size=axis.positions, upsample=1, padding_mode="zeros")
    if axis.padding_mode == "zeros":
        return plain
    return replace(plain, size=axis.positions + axis.before + axis.after, before=0, after=0)


class _Phase(NamedTuple):
    """The output pixels `period * j + residue` on an upsampled axis, whose taps meet the stored pixels alike."""

    residue: Value
    first_pixel: Value
    first_repeat: Value
    """Which of that pixel's repeats the first tap meets."""
    pixels: Value
    """How many the filter meets."""

    @staticmethod
    def period(axis: Axis) -> int:
        return axis.upsample // math.gcd(axis.upsample, axis.stride)

    @staticmethod
    def of(axis: Axis, residue: Value) -> "_Phase":
        lift, reach = ceil_div(axis.before, axis.upsample), (axis.taps - 1) * axis.dilation
        position = residue * axis.stride + (lift * axis.upsample - axis.before)  # A dividend must not be negative.
        repeat = named(position % axis.upsample, f"repeat_{axis.image}")
        choices = reach // axis.upsample + 1, ceil_div(reach, axis.upsample) + 1
        pixels = named((repeat + reach) // axis.upsample + 1, f"pixels_{axis.image}", choices)
        return _Phase(residue, named(position // axis.upsample - lift, f"first_{axis.image}"), repeat, pixels)


def folded_upsampling(work: Convolution) -> Staged:
    """The forward pass on the stored image, with a filter for each phase whose taps are sums of the given ones."""
    window = work.window
    periods = [_Phase.period(axis) for axis in window.axes]
    phases = math.prod(periods)

    def phases_of(number: Value) -> list[_Phase]:
        residues = zip(window.axes, digits(periods, number), strict=True)
        return [_Phase.of(axis, named(residue, f"phase_{axis.output}")) for axis, residue in residues]

    # Tap t goes into sum f if its position, counted from the start of that sum's pixel, is one of the pixel's repeats.
    number = variable("t.batch", phases)
    origin: dict[str, Value] = {"phase": number}
    sums, terms, bounds = Side(), Side(), {}
    for axis, phase in zip(window.axes, phases_of(number), strict=True):
        if axis.upsample == 1:
            sums += Side((Dim(axis.taps, {f"sum_{axis.filter}": 1, axis.filter: 1}),))
            continue
        repeat = f"repeat_{axis.image}"
        most = ceil_div((axis.taps - 1) * axis.dilation, axis.upsample) + 1
        sums += Side((Dim(most, {f"sum_{axis.filter}": 1, repeat: -axis.upsample}),))
        terms += Side((Dim(axis.taps, {axis.filter: 1, repeat: axis.dilation}),))
        origin[repeat], bounds[repeat] = phase.first_repeat, axis.upsample
    c, k = along("c", window.c), along("k", window.k)
    weights = along("g", window.groups) + k + with_channels(sums, c, work.image, "c")
    extents = {next(iter(dim.steps)): upper_bound(dim.extent) for dim in weights.dims}
    scratch = work.signature.scratch(work.weight.tensor.element, {"phase": phases} | extents)
    total = GatherSum(
        View(work.weight, weights, terms, origin, bounds), View(Operand(scratch), weights, Side(), origin), phases
    )

    batch = variable("t.batch", window.groups * phases)
    number = named(batch % phases, "phase")
    origin = {"phase": number, "g": named(batch // phases, "group")}
    rows, taps = along("n", window.batch), Side()
    for axis, period, phase in zip(window.axes, periods, phases_of(number), strict=True):
        steps = {axis.output: period, axis.image: period * axis.stride // axis.upsample}
        rows += Side((Dim(ceil_div(axis.output_size, period), steps),))
        count, step = (axis.taps, axis.dilation) if axis.upsample == 1 else (phase.pixels, 1)
        taps += Side((Dim(count, {f"sum_{axis.filter}": 1, axis.image: step}),))
        origin |= {axis.output: phase.residue, axis.image: phase.first_pixel}
    gemm_k, stored = with_channels(taps, c, work.image, "c"), [replace(axis, upsample=1) for axis in window.axes]
    a = image_view(View(work.image, rows, gemm_k, origin, reuse=upper_bound(taps.extent) * phases), stored)
    e = View(work.output, rows, k, origin, {axis.output: axis.output_size for axis in window.axes if axis.upsample > 1})
    product = Product(
        a, View(Operand(scratch), k, gemm_k, origin), e, window.groups * phases, upper_bound(gemm_k.extent)
    )
    return Staged(product, scratch, total, sum_is_first=True)
