"""Norms in float64. The epilogue's derivatives are difference quotients, so they share no rule with the kernels'."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckbuilder.elements import Element
from ckbuilder.problem import NormalizationDescriptor
from ckbuilder.problem.expression import parse_expression
from ckbuilder.reference.arrays import Array
from ckbuilder.reference.bounds import FP32_ROUNDING, FP64_ROUNDING, Bounded, evaluate, exact_value, number
from ckbuilder.reference.case import Case, Verdict
from ckbuilder.reference.shapes import Storage, require_sizes
from ckbuilder.reference.statistics import moment_errors

_ROUNDINGS = 64
"""A bound for the roundings that matter in a sum, which is taken as a tree over short runs."""


def image_of(problem: NormalizationDescriptor) -> Storage:
    require_sizes(problem)
    layout, groups = problem.layout, problem.groups or 1
    pixels = "DHW"[-layout.rank :]
    sizes = {"N": problem.batch or 0, "G": groups, "C": (problem.channels or 0) // groups}
    axes = tuple("GC" if letter == "C" and not layout.has_groups else letter for letter in layout.value)
    return Storage(axes, f"N{pixels}GC", "GC", sizes | dict(zip(pixels, problem.input_size or (), strict=True)))


def statistics_of(problem: NormalizationDescriptor) -> Storage:
    image = image_of(problem)
    axes = {"batch": ("GC",), "instance": ("N", "GC"), "group": ("N", "G")}.get(problem.kind, (*image.logical[:-2],))
    return Storage(axes, "".join(axes), "GC", image.sizes)


def _within(value: Array, error: Array) -> Bounded:
    return Bounded(value, value - error, value + error)


def _error(bounded: Bounded) -> Array:
    return bounded.high - bounded.value


@dataclass(frozen=True)
class NormalizationCase(Case):
    """Its arrays are worked on whole, in the logical order (N, pixels..., G, C)."""

    problem: NormalizationDescriptor

    @cached_property
    def storages(self) -> list[tuple[Storage, ...]]:
        return [(image_of(self.problem),) * 2]

    @property
    def _image(self) -> Storage:
        return self.storages[0][0]

    @property
    def _rounding(self) -> float:
        return FP64_ROUNDING if self._real is Element.FP64 else FP32_ROUNDING

    def _logical(self, array: Array) -> Array:
        return self.arrays.load(self._image.view(self.arrays, array))

    def _sum(self, values: Array, kept: str) -> Array:
        """Over all axes but those, which keep a size of one."""
        axes = tuple(i for i, letter in enumerate(self._image.logical) if letter not in kept)
        return values.sum(axes).reshape(self._kept_shape(kept))

    def _kept_shape(self, kept: str) -> tuple[int, ...]:
        return tuple(self._image.sizes[letter] if letter in kept else 1 for letter in self._image.logical)

    def _mean(self, values: Array) -> Array:
        kept = statistics_of(self.problem).logical
        return self._sum(values, kept) / math.prod(self._image.sizes[x] for x in self._image.logical if x not in kept)

    def moments(self, x: Array) -> tuple[Bounded, Bounded]:
        """The mean and the variance of a stored x."""
        values = self._logical(x)
        mean = self._mean(values)
        variance = self._mean((values - mean) ** 2)
        mean_error, variance_error = moment_errors(self.arrays, mean, variance, self._rounding)
        if self.problem.kind == "rms":
            error = variance_error + 2 * abs(mean) * mean_error + 4 * self._rounding * mean**2
            return Bounded.exactly(mean * 0), _within(variance + mean**2, error)
        return _within(mean, mean_error), _within(variance, variance_error)

    def _normalized(self, x: Array, mean: Bounded, variance: Bounded) -> tuple[Bounded, Array]:
        """`acc`, and the scale by which it was made."""
        scale = 1 / self.arrays.xp.sqrt(variance.value + self.problem.eps)
        acc = (self._logical(x) - (0 if self.problem.kind == "rms" else mean.value)) * scale
        relative = _error(variance) * scale**2 + 8 * self._rounding
        return _within(acc, _error(mean) * scale + abs(acc) * relative), scale

    def _given(self, statistic: Array) -> Bounded:
        kept = statistics_of(self.problem).logical
        return Bounded.exactly(self.arrays.load(statistic).reshape(self._kept_shape(kept)))

    @cached_property
    def _named(self) -> dict[str, Bounded]:
        def load(argument: Any) -> Bounded:
            if isinstance(argument, int | float):
                return number(self.arrays, float(argument), self._real)
            values = self.arrays.load(self._image.broadcast(self.arrays, argument))
            return Bounded.exactly(self.arrays.rounded(values, self._real))

        return {name: load(argument) for name, argument in self.arguments.items()}

    def _forward(self) -> dict[str, Bounded]:
        x, *given = self.operands
        mean, variance = map(self._given, given) if given else self.moments(x)
        tree = parse_expression(self.problem.epilogue or "acc", "acc").tree
        y = evaluate(self.arrays, tree, {"acc": self._normalized(x, mean, variance)[0], **self._named}, self._real)
        return {"y": y} if given else {"y": y, "mean": mean, "variance": variance}

    def _slope(self, name: str, acc: Array) -> Bounded:
        """It is taken on both sides of `acc`, since a kernel may find itself on either side of a kink."""
        tree = parse_expression(self.problem.epilogue or "acc", "acc").tree
        reach = (1 + abs(acc)) * 2.0**-18

        def quotient(values: Mapping[str, Array]) -> tuple[Array, Array]:
            step = (1 + abs(values[name])) * 2.0**-24
            above, below = (exact_value(self.arrays, tree, {**values, name: values[name] + s}) for s in (step, -step))
            return (above - below) / (2 * step), (1 + abs(above)) * 8 * FP64_ROUNDING / step

        named = {other: each.value for other, each in self._named.items()}
        (left, noise), (right, _) = (quotient({**named, "acc": acc + side}) for side in (-reach, reach))
        slope = (left + right) / 2
        return _within(slope, abs(left - right) / 2 + noise + 16 * self._rounding * (1 + abs(slope)))

    def _backward(self) -> dict[str, Bounded]:
        dy, x, mean, variance = self.operands
        dy, rounding = self._logical(dy), _ROUNDINGS * self._rounding
        normalized, scale = self._normalized(x, self._given(mean), self._given(variance))
        acc = normalized.value

        def gradient(name: str) -> tuple[Array, Array]:
            slope = self._slope(name, acc)
            return dy * slope.value, abs(dy) * (_error(slope) + rounding * abs(slope.value))

        g, error = gradient("acc")
        if self.problem.statistics != "frozen":
            centering = 0 if self.problem.kind == "rms" else 1
            g = g - centering * self._mean(g) - acc * self._mean(g * acc)
            error = error + centering * self._mean(error) + abs(acc) * self._mean(error * abs(acc))
        results = {"dx": _within(g * scale, error * scale)}
        for name in self.problem.gradients:
            pair = gradient(name)
            is_vector = tuple(self.arguments[name].shape) != self._image.shape
            results[f"the gradient of {name}"] = _within(
                *(self._sum(each, "GC") if is_vector else each for each in pair)
            )
        return results

    def _results(self) -> dict[str, Bounded]:
        return self._forward() if self.problem.direction == "forward" else self._backward()

    def check(self, instance: Any) -> Verdict:
        return self.compare(self.run(instance, out=self.blank()))

    def expected(self) -> Any:
        """The first result."""
        result = self.arrays.zeros(self._image.shape)
        self._image.view(self.arrays, result)[...] = next(iter(self._results().values())).value
        return result

    def compare(self, result: Any) -> Verdict:
        """`result` is what `run` returns."""
        results, expected = result if isinstance(result, tuple) else (result,), self._results()
        if self.problem.direction == "forward":
            forms = [(statistics_of(self.problem).shape, self._real)] * (len(expected) - 1)
        else:
            forms = [self._form(self.arguments[name]) for name in self.problem.gradients]
        forms.insert(0, (self._image.shape, self.result_element))
        if (got := [*map(self._form, results)]) != forms:
            return Verdict(complaint=f"expected results of {forms}; got {got}")
        verdicts = [self._judge(*named, each) for named, each in zip(expected.items(), results, strict=True)]
        return next((verdict for verdict in verdicts if not verdict), verdicts[0])

    def _form(self, array: Array) -> tuple[tuple[int, ...], Element]:
        return tuple(array.shape), self.arrays.element(array)

    def _judge(self, name: str, bound: Bounded, result: Array) -> Verdict:
        is_image = tuple(result.shape) == self._image.shape
        got = self._logical(result) if is_image else self.arrays.load(result).reshape(bound.value.shape)
        if not math.prod(got.shape):
            return Verdict()
        found, axes = self._judge_block(got, bound, self.arrays.element(result)), ", ".join(self._image.logical)
        complaint = f"{found.wrong} elements of {name} are wrong; at ({axes}) = {found.first}: {found.fault}"
        return Verdict(found.wrong, found.error / (found.largest or 1.0), complaint if found.wrong else "")
