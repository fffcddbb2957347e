"""Seeded random operands and expression arguments for a fully declared problem."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, Literal, TypeAlias

import numpy as np

from ckbuilder.elements import Element
from ckbuilder.problem import (
    CausalConvDescriptor,
    DataType,
    ExpertStepDescriptor,
    GroupedGemmDescriptor,
    NormalizationDescriptor,
    Problem,
)
from ckbuilder.problem.expression import parse_expression
from ckbuilder.reference.arrays import Array, Arrays, Shape, arrays_for
from ckbuilder.reference.bounds import FP16_TINY
from ckbuilder.reference.case import Case, Verdict
from ckbuilder.reference.causal import make_causal_case
from ckbuilder.reference.experts import in_blocks, step_storages
from ckbuilder.reference.normalization import NormalizationCase, image_of, statistics_of
from ckbuilder.reference.shapes import Form, Storage, Window, matrices
from ckbuilder.targets import parse_target

Kind: TypeAlias = Literal["number", "vector", "array"]

_INTEGER_SPREAD = 48
_SUBNORMAL_DRAWS = 2.0**-5
_NUMBERS = ("alpha", "beta", "scale", "slope", "lo", "hi")
_NORM_VECTORS = ("weight", "bias", "gamma", "beta")


class Draws:
    """A seeded source of normal-random arrays on one device."""

    def __init__(self, arrays: Arrays, seed: int) -> None:
        self.arrays, self._normal = arrays, arrays.normal_source(seed)

    def __call__(self, shape: Shape, element: Element, spread: float = 1.0) -> Array:
        def values(count: int) -> Array:
            normal = self._normal(count)
            if element is Element.UINT8:  # One in five has its high bit set, and so would be negative as an int8.
                return abs(normal) * (2 * _INTEGER_SPREAD)
            if element is Element.FP64:  # The factor fills the bits that fp32 lacks.
                normal = self.arrays.convert(normal, "float64") * (math.pi / 3)
            drawn = normal * (_INTEGER_SPREAD if element.is_integer else spread)
            if element is not Element.FP16:
                return drawn
            # The draws nearest to zero, one in forty, are spread over the subnormal numbers, which a chip may flush.
            return self.arrays.xp.where(abs(normal) < _SUBNORMAL_DRAWS, normal * (FP16_TINY / _SUBNORMAL_DRAWS), drawn)

        return self.arrays.filled(shape, element, values)


def _indices(arrays: Arrays, seed: int, shape: Shape, end: int, are_distinct: bool = False) -> Array:
    """Random int32 indices below `end`. About one in sixteen is out of range, on either side."""
    random, count = np.random.default_rng(seed), math.prod(shape)
    indices = random.permutation(count) if are_distinct else random.integers(0, max(end, 1), count)
    strays = random.choice([-1, end, end + 1, 2**31 - 1, -(2**31)], count)
    return arrays.upload(np.where(random.random(count) < 1 / 16, strays, indices).astype(np.int32).reshape(shape))


def _step_operands(problem: ExpertStepDescriptor, draw: Draws, seed: int) -> tuple[Array, ...]:
    shapes, element = [each.shape for each in step_storages(problem)[0]], Element[problem.dtype.name]
    if problem.step == "sort":
        return (_indices(draw.arrays, seed, shapes[0], problem.experts or 0),)
    if problem.step == "quantize":
        return (draw(shapes[0], element),)
    # The spread takes some values past the bounds of a clamped gate.
    rows = (draw(shape, element, spread=3) for shape in shapes[:-2])
    return *rows, _indices(draw.arrays, seed, shapes[-2], shapes[0][0], True), draw(shapes[-1], Element.FP32)


def _expert_arguments(
    problem: GroupedGemmDescriptor, storages: Sequence[Storage], form: Form, draw: Draws, seed: int
) -> dict[str, Array]:
    arguments = {}
    if problem.gather:
        extent = storages[0].sizes["M" if form == "packed" else "K"]
        arguments["rows"] = _indices(draw.arrays, seed, (extent,), extent)
    for name, storage in zip(("a_scale", "b_scale") * problem.block_scales, storages, strict=False):
        arguments[name] = 2 ** draw(in_blocks(storage).shape, Element.FP32) / 2
    return arguments


def _terms(problem: Problem) -> float:
    """About how many products one element of the result sums."""
    if isinstance(problem, GroupedGemmDescriptor):
        return max(k for _, _, k in problem.sizes or ())
    assert not isinstance(problem, CausalConvDescriptor)
    window = Window(problem)
    if window.job == "backward_weight":
        return window.batch * math.prod(axis.places for axis in window.axes)
    if window.job == "backward_data":
        return window.k * math.prod(max(axis.taps / axis.stride, 1) for axis in window.axes)
    return window.c * math.prod(axis.taps for axis in window.axes)


def _normalization_case(problem: NormalizationDescriptor, fp8: Element, draw: Draws, kinds: Mapping[str, Kind]) -> Case:
    arrays, shape, element = draw.arrays, image_of(problem).shape, problem.dtype.element(fp8)
    arguments: dict[str, Any] = {}
    for name in parse_expression(problem.epilogue or "acc", "acc").names:
        is_number = name in _NUMBERS and name not in problem.gradients
        kind = kinds.get(name, "vector" if name in _NORM_VECTORS else "number" if is_number else "array")
        if kind == "number":
            arguments[name] = -1.25 if name == "lo" else 1.5
        else:
            arguments[name] = draw((problem.channels or 0,) if kind == "vector" else shape, element)
    # Values with a mean of zero and a variance of one would let a kernel ignore both.
    x = arrays.store(arrays.load(draw(shape, element)) * 2 + 1, element)
    case = NormalizationCase(problem, arrays, problem.result_dtype.element(fp8), (x,), arguments)
    if problem.direction == "forward" and problem.statistics == "computed":
        return case
    factor, stored = 1.25 if problem.statistics == "frozen" else 1.0, statistics_of(problem).shape
    given = [arrays.store(each.value.reshape(stored) * factor, element.real) for each in case.moments(x)]
    if problem.direction == "forward":
        return replace(case, operands=(x, *given))
    return replace(case, result_element=element, operands=(draw(shape, case.result_element), x, *given))


def make_case(
    problem: Problem,
    target: str = "host",
    *,
    arrays: Arrays | None = None,
    seed: int = 0,
    form: Form = "list",
    kinds: Mapping[str, Kind] | None = None,
) -> Case:
    """Random arguments for a problem, in the target's fp8 and by default in a library that can run on it.

    `kinds` says what the expressions' names are. By default alpha, beta, scale, slope, lo and hi are numbers, a
    name that holds `bias` is a vector, and any other is an array of the full shape. In a norm, weight, bias, gamma
    and beta are vectors.
    """
    parsed = parse_target(target)
    arrays = arrays or arrays_for(parsed)
    draw = Draws(arrays, seed)
    if isinstance(problem, NormalizationDescriptor):
        return _normalization_case(problem, parsed.fp8, draw, kinds or {})
    if isinstance(problem, CausalConvDescriptor):
        return make_causal_case(problem, arrays, draw, seed)
    element, result_element = problem.dtype.element(parsed.fp8), problem.result_dtype.element(parsed.fp8)
    arguments: dict[str, Any] = {}
    storages: list[tuple[Storage, ...]]
    if isinstance(problem, ExpertStepDescriptor):
        return Case(problem, arrays, result_element, _step_operands(problem, draw, seed), {})
    if isinstance(problem, GroupedGemmDescriptor):
        if problem.expert_fields and form == "list":  # These problems have no lists.
            form = "packed" if problem.usual_ragged_axis == "m" else "ragged"
        storages = list(matrices(problem, form))
        arguments |= _expert_arguments(problem, storages[0], form, draw, seed)
        if form != "list":
            lengths = [size[0 if form == "packed" else 2] for size in problem.sizes or ()]
            arguments["offsets"] = arrays.upload(np.array(list(accumulate(lengths)), np.int32))
    else:
        window = Window(problem)
        storages = [(*window.operands, window.result)]

    def drawn(role: int, element: Element, spread: float = 1.0, vector: bool = False) -> Any:
        roles = [each[role] for each in storages]
        shapes = [(math.prod(each.extents(each.channels)),) if vector else each.shape for each in roles]
        made = [draw(shape, element, spread) for shape in shapes]
        return made if problem.op == "grouped_gemm" and form == "list" else made[0]

    # The second operand is scaled, as far as its type allows, so that sums stay near 1, where activations bend.
    root = math.sqrt(max(_terms(problem), 1))
    b_spread = max(1 / root, 2.0**-2 if problem.dtype is DataType.FP8 else 2.0**-5)
    sum_spread = root * (_INTEGER_SPREAD**2 if element.is_integer else b_spread)
    if element is Element.UINT8:  # Its products do not cancel.
        sum_spread *= 2 * root
    operands = tuple(drawn(role, element, (1.0, b_spread)[role]) for role in range(len(storages[0]) - 1))

    uses: dict[str, list[int]] = {}
    for role, field, subject in ((0, "a_op", "a"), (1, "b_op", "b"), (-1, "epilogue", "acc")):
        if text := getattr(problem, field, None):
            for name in parse_expression(text, subject).names:
                uses.setdefault(name, []).append(role)
    for position, (name, roles) in enumerate(uses.items()):
        usual = "number" if name in _NUMBERS or len(roles) > 1 else "vector" if "bias" in name else "array"
        kind, role = (kinds or {}).get(name, usual), roles[-1]
        if kind != "number":
            arguments[name] = drawn(role, result_element if role == -1 else element, vector=kind == "vector")
        elif name in ("lo", "hi"):
            arguments[name] = (-1.25 if name == "lo" else 1.5) * (sum_spread if role == -1 else 1.0)
        else:  # A factor that requantises to a byte has to bring the sums into its range.
            requantises = role == -1 and result_element in (Element.INT8, Element.UINT8) and name in ("scale", "alpha")
            arguments[name] = (0.7 + 0.1 * position) * (_INTEGER_SPREAD / sum_spread if requantises else 1.0)
    return Case(
        problem, arrays, result_element, operands, arguments, form, flushes_subnormals=parsed.flushes_subnormals
    )


def check(instance: Any, problem: Problem, **options: Any) -> Verdict:
    """Run an instance on random arguments for `problem`, and compare. The options are those of `make_case`."""
    return make_case(problem, instance.target, **options).check(instance)
