"""The parts of an expert layer in float64: gathered and scaled operands, gates, and the steps around the products."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ckbuilder.elements import Element
from ckbuilder.problem import ExpertStepDescriptor, GroupedGemmDescriptor, Implementation
from ckbuilder.problem.gates import parse_gate
from ckbuilder.reference.arrays import Array, Arrays
from ckbuilder.reference.bounds import FP32_ROUNDING, Bounded, Sum, evaluate
from ckbuilder.reference.operations import Index, Operand
from ckbuilder.reference.shapes import Form, Storage, require_sizes

BLOCK = 128
_LEAST_MAGNITUDE = 2.0**-100
_STEP = 2.0**-20
"""Of the differences that give a gate's slopes."""


def in_blocks(storage: Storage) -> Storage:
    """The storage of an operand's scales."""
    sizes = {axis: -(-size // BLOCK) if axis in "NK" else size for axis, size in storage.sizes.items()}
    return replace(storage, sizes=sizes)


def with_source_extent(storage: Storage, form: Form, array: Array) -> Storage:
    """A gathered operand's ragged axis may have any extent."""
    axis = "M" if form == "packed" else "K"
    return replace(storage, sizes=storage.sizes | {axis: array.shape[storage.axes.index(axis)]})


class _Scaled(Operand):
    def __init__(self, operand: Operand, storage: Storage, scales: Array) -> None:
        super().__init__(operand.view, operand.formula)
        self._logical, self._scales = storage.logical, in_blocks(storage).view(self.arrays, scales)

    def __getitem__(self, index: Index) -> Bounded:
        """A's index is (rows, terms), and B's is (group, terms)."""
        scales = self.arrays.load(self._scales, index[0])

        def blocks(axis: int, part: slice) -> Array:
            return self.arrays.upload(np.arange(self.view.shape[axis])[part] // BLOCK)

        if self._logical == "MK":
            scales = scales[:, blocks(1, index[1])]
        else:
            scales = scales[blocks(1, index[1])][:, blocks(2, slice(None))]
        return Bounded.exactly(super().__getitem__(index).value * scales)


class _Gathered(Operand):
    def __init__(self, operand: Operand, axis: int, rows: Array) -> None:
        super().__init__(operand.view, operand.formula)
        self._source, self._axis, self._rows = operand, axis, self.arrays.convert(rows, "int64")

    def __getitem__(self, index: Index) -> Bounded:
        xp, axis, rows = self.arrays.xp, self._axis, self._rows[index[self._axis]]
        extent, inside = self.view.shape[axis], (rows >= 0) & (rows < self.view.shape[axis])
        whole = (*index, slice(None))[:2]
        if not extent:
            others = len(range(self.view.shape[1 - axis])[whole[1 - axis]])
            return Bounded.exactly(self.arrays.zeros((others, len(rows)) if axis else (len(rows), others)))
        taken = self._source[(*whole[:axis], rows.clip(0, extent - 1), *whole[axis + 1 :])]
        return taken.map(lambda values: xp.where(inside[None, :] if axis else inside[:, None], values, 0.0))


def as_multiplied(
    problem: GroupedGemmDescriptor,
    form: Form,
    operands: Sequence[Operand],
    storages: Sequence[Storage],
    arguments: Mapping[str, Any],
) -> list[Operand]:
    """A and B as the product sees them: scaled, and gathered."""
    a, b = operands
    if problem.block_scales:
        a, b = _Scaled(a, storages[0], arguments["a_scale"]), _Scaled(b, storages[1], arguments["b_scale"])
    if problem.gather == "a":
        a = _Gathered(a, int(form == "ragged"), arguments["rows"])
    if problem.gather == "b":
        b = _Gathered(b, 0, arguments["rows"])
    return [a, b]


def _halves(problem: GroupedGemmDescriptor | ExpertStepDescriptor, columns: int) -> tuple[slice, slice]:
    """The columns of the gate, and those of up."""
    if problem.gate_layout == "interleaved":
        return slice(0, None, 2), slice(1, None, 2)
    return slice(0, columns // 2), slice(columns // 2, None)


def gated(arrays: Arrays, problem: GroupedGemmDescriptor | ExpertStepDescriptor, ungated: Bounded) -> Bounded:
    assert problem.gate
    gate, up = _halves(problem, ungated.value.shape[1])
    halves = {"gate": ungated.map(lambda x: x[:, gate]), "up": ungated.map(lambda x: x[:, up])}
    return evaluate(arrays, parse_gate(problem.gate), halves)


def step_storages(problem: ExpertStepDescriptor) -> tuple[list[Storage], list[Storage]]:
    """Those of the operands, and those of the results."""
    require_sizes(problem)
    tokens, top_k, width = problem.tokens or 0, problem.top_k or 1, problem.width or 1
    sizes = {"T": tokens, "K": top_k, "R": tokens * top_k, "E": problem.experts or 0}
    sizes |= {"C": width, "U": 2 * width, "B": -(-width // BLOCK)}
    operands, results = {
        "sort": ("TK", "R E TK"),
        "sum": ("RC TK TK", "TC"),
        "quantize": ("TC", "TC TB"),
        "gate_gradient": ("RU RC TK TK", "RU RC TK"),
    }[problem.step]

    def stored(arrays: str) -> list[Storage]:
        return [Storage(tuple(axes), axes, axes[-1], sizes) for axes in arrays.split()]

    return stored(operands), stored(results)


def result_elements(problem: Any, first: Element) -> list[Element]:
    """The type of each result of a step, or of a grouped GEMM that keeps its ungated one."""
    others = {"sort": [first, first], "sum": [], "quantize": [Element.FP32], "gate_gradient": [first, Element.FP32]}
    return [first, *(others[problem.step] if isinstance(problem, ExpertStepDescriptor) else [first])]


def step_result(
    arrays: Arrays, problem: ExpertStepDescriptor, operands: Sequence[Array], element: Element, number: int
) -> Bounded:
    """One of a step's results. `element` is the type of the first."""
    if problem.step == "sort":
        return Bounded.exactly(arrays.upload(_sort(np.array(operands[0].tolist(), np.int64), problem)[number] * 1.0))
    values = [arrays.load(each) for each in operands]
    if problem.step == "sum":
        return _sum(arrays, *values)
    if problem.step == "quantize":
        return _quantize(arrays, values[0], element)[number]
    return _gate_gradient(arrays, problem, *values)[number]


def _sort(index: Array, problem: ExpertStepDescriptor) -> tuple[Array, Array, Array]:
    experts, top_k = problem.experts or 0, problem.top_k or 1
    is_kept = ((index >= 0) & (index < experts)).reshape(-1)
    keys = np.where(is_kept, index.reshape(-1), experts)
    order = np.argsort(keys, kind="stable")
    rows, offsets = np.where(is_kept[order], order // top_k, -1), np.searchsorted(keys[order], range(1, experts + 1))
    return rows, offsets, np.where(is_kept, np.argsort(order), -1).reshape(-1, top_k)


def _sum(arrays: Arrays, y: Array, positions: Array, weights: Array) -> Bounded:
    total = Sum(arrays, (len(positions), y.shape[1]), Element.FP32, Implementation())
    for k in range(positions.shape[1] if len(y) else 0):
        rows = arrays.convert(positions[:, k], "int64")
        terms = weights[:, k, None] * y[rows.clip(0, len(y) - 1)]
        total.add_terms(arrays.xp.where(((rows >= 0) & (rows < len(y)))[:, None], terms, 0.0)[None], axis=0)
    return total.result()


def _within(value: Array, error: Array) -> Bounded:
    return Bounded(value, value - error, value + error)


def _quantize(arrays: Arrays, x: Array, element: Element) -> tuple[Bounded, Bounded]:
    blocks = -(-x.shape[1] // BLOCK)
    padded = arrays.zeros((len(x), blocks * BLOCK))
    padded[:, : x.shape[1]] = x
    largest = float(element.limits.max)
    scales = arrays.xp.amax(abs(padded).reshape(len(x), blocks, BLOCK), 2).clip(_LEAST_MAGNITUDE, None) / largest
    values = x / scales[:, arrays.upload(np.arange(x.shape[1]) // BLOCK)]
    return _within(values, 8 * FP32_ROUNDING * abs(values)), _within(scales, 3 * FP32_ROUNDING * scales)


def _gate_gradient(
    arrays: Arrays, problem: ExpertStepDescriptor, ungated: Array, gradient: Array, positions: Array, weights: Array
) -> tuple[Bounded, Bounded, Bounded]:
    """The slopes come from differences on both sides, so at a kink either slope is right."""
    xp, rows = arrays.xp, arrays.convert(positions, "int64")
    is_kept = (rows >= 0) & (rows < len(ungated))
    row_weights, is_written = arrays.zeros((len(ungated), 1)), arrays.zeros((len(ungated), 1))
    row_weights[rows[is_kept], 0], is_written[rows[is_kept], 0] = weights[is_kept], 1

    def if_written(bounded: Bounded) -> Bounded:
        low, high = xp.where(is_written > 0, bounded.low, -math.inf), xp.where(is_written > 0, bounded.high, math.inf)
        return Bounded(bounded.value, low, high)

    y, halves = gated(arrays, problem, Bounded.exactly(ungated)), _halves(problem, ungated.shape[1])
    magnitude = (1 + abs(ungated[:, halves[0]])) * (1 + abs(ungated[:, halves[1]]))
    slopes, errors = arrays.zeros(ungated.shape), arrays.zeros(ungated.shape)
    for half in halves:
        sides = []
        for step in (-_STEP, _STEP):
            moved = ungated + 0
            moved[:, half] += step
            sides.append((gated(arrays, problem, Bounded.exactly(moved)).value - y.value) / step)
        slopes[:, half] = row_weights * gradient * (sides[0] + sides[1]) / 2
        errors[:, half] = abs(row_weights * gradient) * (abs(sides[0] - sides[1]) / 2 + 32 * FP32_ROUNDING * magnitude)

    dots = Sum(arrays, (len(ungated), 1, 1), Element.FP32, Implementation())
    dots.add_product(y.map(lambda x: x[:, None, :]), Bounded.exactly(gradient[:, :, None]))
    of_slots = dots.result().map(lambda x: xp.where(is_kept, x[rows.clip(0, len(ungated) - 1), 0, 0], 0.0))
    weighted_error = abs(row_weights) * (y.high - y.low + 2 * FP32_ROUNDING * abs(y.value))
    return if_written(_within(slopes, errors)), if_written(_within(row_weights * y.value, weighted_error)), of_slots
