"""Convolutions in every direction, and grouped GEMMs, as matrix products over views."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import Expr, Value, ceil_div, derived, named, upper_bound, value_range, variable
from ckbuilder.index.views import Dim, Lookup, PixelMap, Side, View, along
from ckbuilder.index.work import Axis, Convolution, Groups
from ckbuilder.problem import Direction
from ckbuilder.problem.expert_steps import SCALE_BLOCK
from ckbuilder.problem.expression import Node
from ckbuilder.problem.gates import parse_gate

_FEW_PHASES = 8


class Gate(NamedTuple):
    """Makes a column of `result` from two of a product's E."""

    tree: Node
    result: View
    keeps_ungated: bool
    """Whether E is stored too."""
    run: int | None
    """E's columns are so many of the gate, then as many of up, and so on. It is None while they are two halves."""


@dataclass(frozen=True)
class Product:
    """`batches` products E = A B^T, where A is M x K, B is N x K and E is M x N."""

    a: View
    b: View
    e: View
    batches: int
    mean_k: int
    """K, on average over the batches."""
    groups: Groups | None = None
    """Set where a table or offsets tell the batches apart."""
    is_transposed: bool = False
    scales: tuple[View, ...] = ()
    """With block scales, those of A and of B. They have the operands' rows, and a column for each block of K."""
    gate: Gate | None = None

    def transposed(self) -> "Product":
        swapped = replace(self, a=self.b, b=self.a, scales=self.scales[::-1])
        return replace(swapped, e=self.e.transposed(), is_transposed=not self.is_transposed)

    @cached_property
    def oriented(self) -> "Product":
        """The form in which the result's memory runs along N, as kernels store it. A gate's pairs must lie along N."""
        return self.transposed() if self.e.along_rows and not self.gate else self


@dataclass(frozen=True)
class Phase:
    """The image's pixels `stride * j + residue` on one axis, and the taps that reach them.

    Tap `first_tap + t * tap_step` brings output pixel `j + first_output - t * output_step`, for t below `taps`.
    """

    residue: Value
    taps: Value
    first_tap: Value
    tap_step: int
    first_output: Value
    output_step: int

    @staticmethod
    def of(axis: Axis, residue: Value) -> "Phase":
        common = math.gcd(axis.stride, axis.dilation)
        tap_step, output_step = axis.stride // common, axis.dilation // common
        padded = residue + axis.before
        # The first tap solves tap * dilation = padded (mod stride), which has no solution unless `common` divides it.
        first_tap = named(
            padded // common % tap_step * pow(output_step, -1, tap_step) % tap_step, f"first_{axis.filter}"
        )
        solvable = 1 - (padded % common + (common - 1)) // common
        taps = (axis.taps + (tap_step - 1) - first_tap) // tap_step * solvable
        first_output = (padded + (tap_step - first_tap) * axis.dilation) // axis.stride - output_step
        return Phase(
            residue,
            named(taps, f"taps_{axis.filter}", (axis.taps // tap_step, ceil_div(axis.taps, tap_step))),
            first_tap,
            tap_step,
            named(first_output, f"first_{axis.output}"),
            output_step,
        )

    def origin(self, axis: Axis) -> dict[str, Value]:
        return {axis.image: self.residue, axis.output: self.first_output, axis.filter: self.first_tap}

    def pixels(self, axis: Axis) -> Dim:
        return Dim(ceil_div(axis.size, axis.stride), {axis.image: axis.stride, axis.output: 1})

    def reaching(self, axis: Axis) -> Dim:
        return Dim(self.taps, {axis.filter: self.tap_step, axis.output: -self.output_step})


def phases_of(axes: Sequence[Axis], number: Value) -> list[Phase]:
    """Each axis's phase, from a number whose digits are the residues."""
    phases: list[Phase] = []
    for axis in reversed(axes):
        phases.insert(0, Phase.of(axis, named(number % phase_count(axis), f"phase_{axis.image}")))
        number = number // phase_count(axis)
    return phases


def phase_count(axis: Axis) -> int:
    """Residues that the image has. A small stride counts whole, so that a new size makes no new kernel."""
    return axis.stride if axis.stride <= _FEW_PHASES else derived(min(axis.stride, axis.size), "phases", axis.size)


def output_pixels(work: Convolution) -> Side:
    """Every output pixel of every image, and where its window starts."""
    dims = (Dim(axis.output_size, {axis.output: 1, axis.image: axis.stride}) for axis in work.window.axes)
    return along("n", work.window.batch) + Side(tuple(dims))


def with_channels(taps: Side, channels: Side, operand: Operand, axis: str) -> Side:
    """Channels are the faster digit unless the tensor that is read the most keeps them apart."""
    strides = operand.tensor.strides
    last_spatial = next(strides[name] for name in "wq" if name in strides)
    return channels + taps if last_spatial == 1 and strides[axis] not in (0, 1) else taps + channels


def image_view(view: View, axes: Sequence[Axis]) -> View:
    """The view of the image that the filter slides over: upsampled and padded."""
    bounds = {axis.image: axis.positions for axis in axes if axis.padding_mode == "zeros"}
    maps = {axis.image: PixelMap(axis.padding_mode, axis.upsample, axis.size) for axis in axes if axis.is_resampled}
    return replace(view, bounds=bounds, maps=maps)


def convolve(work: Convolution, merged: int = 1) -> Product:
    """The implicit GEMM. `merged` groups share a product, and the results that pair two different ones are dropped."""
    window, direction = work.window, work.problem.direction
    taps = Side(tuple(Dim(axis.taps, {axis.filter: 1, axis.image: axis.dilation}) for axis in window.axes))
    c, k, siblings = along("c", window.c), along("k", window.k), along("g", merged) if merged > 1 else Side()
    origin: dict[str, Value] = {axis.image: -axis.before for axis in window.axes}
    batches = window.groups // merged
    a_bounds: Mapping[str, Value] = {}
    e_bounds: Mapping[str, Value] = {}
    phases = 1

    if direction is Direction.FORWARD:
        a, b, e = work.image, work.weight, work.output
        m, n, gemm_k = output_pixels(work) + siblings, siblings + k, with_channels(taps, c, work.image, "c")
    elif direction is Direction.BACKWARD_WEIGHT:
        a, b, e = work.output, work.image, work.weight
        m, n, gemm_k = siblings + k, with_channels(taps, siblings + c, work.image, "c"), output_pixels(work)
    else:
        a, b, e = work.output, work.weight, work.image
        e_bounds = {axis.image: axis.size for axis in window.axes}
        a_bounds = {axis.output: axis.output_size for axis in window.axes}
        phases = math.prod(phase_count(axis) for axis in window.axes)
        pixels, reaching = Side(), Side()
        for axis, phase in zip(window.axes, phases_of(window.axes, variable("t.batch", batches * phases)), strict=True):
            origin |= phase.origin(axis)
            pixels, reaching = pixels + Side((phase.pixels(axis),)), reaching + Side((phase.reaching(axis),))
        m, n = along("n", window.batch) + pixels + siblings, siblings + c
        gemm_k = with_channels(reaching, k, work.output, "k")

    origin["g"] = 0 if batches == 1 else named(variable("t.batch", batches * phases) // phases * merged, "group")
    e_view = View(e, m, n, origin, e_bounds)
    if merged > 1:
        # The result's group is its row's; the column's must be the same, so their difference has only 0 in bounds.
        def swap(side: Side, steps: Mapping[str, int]) -> Side:
            return Side(tuple(Dim(merged, steps) if dim is siblings.dims[0] else dim for dim in side.dims))

        rows, cols = swap(m, {"g": 1, "difference": 1}), swap(n, {"difference": -1})
        e_view = View(e, rows, cols, origin, {**e_bounds, "difference": 1})
    mean_k = upper_bound(gemm_k.extent) if phases == 1 else window.k * upper_bound(taps.extent) // int(phases)
    # Each pixel lies in as many windows as there are taps, over the stride where the rows are output pixels.
    strides = 1 if direction is Direction.BACKWARD_DATA else math.prod(axis.stride for axis in window.axes)
    reuse = max(upper_bound(taps.extent) / strides, 1)
    a_reuse, b_reuse = (1, reuse) if direction is Direction.BACKWARD_WEIGHT else (reuse, 1)
    a_view, b_view = View(a, m, gemm_k, origin, a_bounds, a_reuse), View(b, n, gemm_k, origin, reuse=b_reuse)
    if direction is Direction.FORWARD:
        a_view = image_view(a_view, window.axes)
    elif direction is Direction.BACKWARD_WEIGHT:
        b_view = image_view(b_view, window.axes)
    return Product(a_view, b_view, e_view, batches * phases, mean_k)


def unpatchify(work: Convolution) -> Product:
    """Backward data where the stride equals the filter, as one GEMM with a column for each element of a patch.

    A product for each phase of the stride would have only the few channels as its columns.
    """
    window, k = work.window, along("k", work.window.k)
    # Patches cover the whole image. Those that the output lacks read zeros.
    patches = (Dim(ceil_div(a.size + a.before, a.stride), {a.output: 1, a.image: a.stride}) for a in window.axes)
    rows = along("n", window.batch) + Side(tuple(patches))
    taps, c = Side(tuple(Dim(a.taps, {a.filter: 1, a.image: 1}) for a in window.axes)), along("c", window.c)
    cols = c + taps if work.problem.layout.channels_first else taps + c
    origin, bounds = {a.image: -a.before for a in window.axes}, {a.image: a.size for a in window.axes}
    dy = View(work.output, rows, k, {}, {a.output: a.output_size for a in window.axes})
    return Product(dy, View(work.weight, cols, k), View(work.image, rows, cols, origin, bounds), 1, window.k)


def multiply(work: Groups) -> Product:
    """A grouped GEMM. In the packed forms a block's position holds its group's share of the ragged axis."""
    extents, count = dict(work.extents), upper_bound(work.extents["g"])
    origin: dict[str, Value] = {}
    mean_k = upper_bound(extents["k"])
    if work.form != "list":
        ragged = work.form[-1]
        total = value_range(extents[ragged])[1]
        origin = {"g": variable("t.batch", count), ragged: Expr("t.first", 0, total)}
        extents[ragged] = Expr("t.count", 0, total)
        mean_k = mean_k // max(count, 1) if ragged == "k" else mean_k
    m, n, k = (along(axis, extents[axis]) for axis in "mnk")
    a, b, problem = View(work.a, m, k, origin), View(work.b, n, k, origin), work.problem
    if work.gather:
        a, b = (_gathered(a, work), b) if problem.gather == "a" else (a, _gathered(b, work))
    product = Product(a, b, View(work.e, m, n, origin), count, mean_k, work)
    if work.scales:
        blocks = along("k", ceil_div(upper_bound(extents["k"]), SCALE_BLOCK))
        # A column of B finds its block as an upsampled image's position finds its pixel.
        in_blocks = {"n": PixelMap("zeros", SCALE_BLOCK, ceil_div(upper_bound(extents["n"]), SCALE_BLOCK))}
        of_a = replace(a, operand=Operand(work.scales.a), cols=blocks)
        product = replace(product, scales=(of_a, View(Operand(work.scales.b), n, blocks, origin, maps=in_blocks)))
    if work.gated and problem.gate:
        result = View(Operand(work.gated), m, along("n", extents["n"] // 2), origin)
        run = 1 if problem.gate_layout == "interleaved" else None
        product = replace(product, gate=Gate(parse_gate(problem.gate), result, problem.keep_ungated, run))
    return product


def _gathered(view: View, work: Groups) -> View:
    assert work.gather is not None
    axis = work.form[-1]
    lookup = Lookup(axis, work.gather.rows, view.origin[axis])
    return replace(view, origin={**view.origin, axis: 0}, bounds={axis: work.gather.source_extent}, lookup=lookup)


def in_runs(product: Product, run: int) -> Product:
    """Brings a gate's two halves together: N becomes `run` columns of the gate, the same columns of up, and so on.

    Beside n, the new N steps along "u", which tells the halves apart, and "j", the column within a half.
    """
    if product.gate is None or product.gate.run:
        return product
    half = upper_bound(product.gate.result.cols.extent)
    runs, halves = Dim(ceil_div(half, run), {"n": run, "j": run}), Dim(2, {"n": half, "u": 1})
    n, bounds = Side((runs, halves, Dim(run, {"n": 1, "j": 1}))), {"j": half}
    return replace(
        product,
        b=replace(product.b, rows=n, bounds=bounds),
        e=replace(product.e, cols=n, bounds=bounds),
        scales=product.scales and (product.scales[0], replace(product.scales[1], rows=n)),
        gate=product.gate._replace(run=run),
    )
