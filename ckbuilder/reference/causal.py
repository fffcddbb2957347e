"""The causal convolution in float64: random arguments for it, and the judgement of all that a call writes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ckbuilder.elements import Element
from ckbuilder.problem import CausalConvDescriptor, Implementation
from ckbuilder.problem.causal import INDEX_ARRAYS, STATE_ARRAYS, WRITTEN_ARRAYS
from ckbuilder.problem.expression import parse_expression
from ckbuilder.reference.arrays import Array, Arrays, Shape
from ckbuilder.reference.bounds import Bounded, Sum, evaluate
from ckbuilder.reference.case import Case, Verdict
from ckbuilder.reference.operations import Block
from ckbuilder.reference.shapes import Storage, require_sizes

_SILU = parse_expression("silu(acc)", "acc").tree
_SILU_GRADIENT = parse_expression("dy * (sigmoid(acc) * (1 + acc * (1 - sigmoid(acc))))", "acc").tree
_MEAN_SEQUENCE = 12
"""Of the packed sequences that are drawn, so that most of a kernel's tasks meet a boundary."""


def storage_of(problem: CausalConvDescriptor, name: str, rows: int | None = None) -> Storage:
    """The logical order has the channels first. `rows` are those of a state that has slots."""
    require_sizes(problem)
    sizes = {"N": problem.batch or 0, "C": problem.channels or 0, "W": problem.input_size or 0}
    sizes["X"] = problem.filter_size or 0
    if name in STATE_ARRAYS:
        sizes |= {"N": sizes["N"] if rows is None else rows, "W": problem.state_size or sizes["X"] - 1}
    special = {
        "w": "CX",
        "dweight": "CX",
        "bias": "C",
        "dbias": "C",
        "seq_idx": "NW",
        "cache_seqlens": "N",
        "slots": "N",
    }
    return Storage(tuple(special.get(name, problem.layout.value)), special.get(name, "CNW"), "C", sizes)


@dataclass(frozen=True)
class CausalCase(Case):
    """`arguments` holds the arrays that a call writes too. `initial` is what `conv_state` holds before a call."""

    problem: CausalConvDescriptor
    judged_array: str = field(default="out", repr=False)
    """The array that `storages` and `expected` are about."""

    @cached_property
    def _written(self) -> dict[str, Array]:
        return {name: array for name, array in self.arguments.items() if name in WRITTEN_ARRAYS}

    def _storage(self, name: str) -> Storage:
        return storage_of(self.problem, name, None if self.initial is None else self.initial.shape[0])

    @cached_property
    def storages(self) -> list[tuple[Storage, ...]]:
        return [tuple(map(self._storage, (*("x", "w", "dy")[: len(self.operands)], self.judged_array)))]

    def written(self) -> list[Array]:
        return list(self._written.values())

    def blank(self) -> Any:
        """It also puts the other arrays that a call writes back as they are before one."""
        for name, array in self._written.items():
            array[...] = self.initial if name == "conv_state" else math.nan
        return Case.blank(replace(self, initial=None))

    def run(self, instance: Any, **keywords: Any) -> Any:
        return instance.run(*self.operands, **self.arguments, **keywords)

    def compare(self, result: Any) -> Verdict:
        verdicts = [super().compare(result)]
        for name, array in self._written.items():
            verdict = Case.compare(replace(self, judged_array=name, result_element=self.arrays.element(array)), array)
            verdicts.append(replace(verdict, complaint=verdict.complaint and f"{name}: {verdict.complaint}"))
        complaint = next((each.complaint for each in verdicts if not each), "")
        return Verdict(sum(each.wrong for each in verdicts), max(each.error for each in verdicts), complaint)

    def _blocks(self, position: int) -> Iterator[Block]:
        """Channels are independent, so a few at a time bound the memory."""
        given = dict(zip(("x", "w", "dy"), self.operands, strict=False)) | self.arguments
        given |= {} if self.initial is None else {"conv_state": self.initial}
        views = {name: self._storage(name).view(self.arrays, array) for name, array in given.items()}
        channels, batch, length = views["x"].shape
        step = max(self.arrays.chunk // max(batch * length * views["w"].shape[1], 1), 1)
        for first in range(0, channels if math.prod(self._storage(self.judged_array).shape) else 0, step):
            index = (slice(first, min(first + step, channels), 1),)
            values = {name: x if name in INDEX_ARRAYS else self.arrays.load(x, index) for name, x in views.items()}
            yield index, _Causal(self.arrays, self.problem, values).result(self.judged_array)


class _Causal:
    """Some channels of one call. Activations and states are (channel, sequence, position)."""

    def __init__(self, arrays: Arrays, problem: CausalConvDescriptor, values: dict[str, Array]) -> None:
        self.arrays, self.xp, self.problem, self.values = arrays, arrays.xp, problem, values
        self.channels, self.batch, self.length = values["x"].shape
        self.taps = values["w"].shape[1]
        self.history = self.taps - 1
        self.padded = self._zeros(self.history + self.length)
        """The history, and then x."""
        self.padded[..., self.history :] = values["x"]
        self.ids = arrays.zeros((self.batch, self.history + self.length), "int32")
        """The sequence of each of its positions. A negative one marks padding."""
        self.ids[:, self.history :] = values.get("seq_idx", 0)
        if "initial_states" in values:
            self.padded[..., : self.history] = values["initial_states"]
        if "conv_state" in values:
            self.new_state = values["conv_state"] + 0
            for sequence in range(self.batch):
                self._exchange_state(sequence)
        self.is_live = self.ids[:, self.history :] >= 0

    def _zeros(self, positions: int) -> Array:
        return self.arrays.zeros((self.channels, self.batch, positions))

    def _exchange_state(self, sequence: int) -> None:
        """Takes a sequence's history from its row of the state, and puts its own positions there."""
        values, (_, rows, size) = self.values, self.new_state.shape
        row = int(values["slots"][sequence]) if "slots" in values else sequence
        if not 0 <= row < rows:
            self.ids[sequence] = -1
            return
        old, new, x = values["conv_state"][:, row], self.new_state[:, row], values["x"][:, sequence]
        head = int(values["cache_seqlens"][sequence]) if "cache_seqlens" in values else 0
        for back in range(1, self.taps):
            self.padded[:, sequence, self.history - back] = old[:, (head - back) % size]
        if "cache_seqlens" not in values:
            new[...] = self.xp.concatenate([old, x], 1)[:, self.length :]
        elif size:
            for position in range(self.length):
                new[:, (head + position) % size] = x[:, position]

    def _joins(self, tap: int) -> Array:
        """Where an output and the input that this tap meets are of one sequence."""
        return (self.ids[:, tap : tap + self.length] == self.ids[:, self.history :]) & self.is_live

    def _sum(self, terms: list[Array], doubt: Array = None) -> Bounded:
        total = Sum(self.arrays, tuple(terms[0].shape), Element.FP32, Implementation())
        for term in terms:
            total.add_terms(term[None], 0)
        total.doubt = doubt
        return total.result()

    def _weight(self, tap: int) -> Array:
        return self.values["w"][:, tap, None, None]

    def _preactivation(self) -> Bounded:
        products = (self._weight(tap) * self.padded[..., tap : tap + self.length] for tap in range(self.taps))
        terms = [self.xp.where(self._joins(tap), each, 0.0) for tap, each in enumerate(products)]
        if "bias" in self.values:
            terms.append(self._zeros(self.length) + self.values["bias"][:, None, None])
        return self._sum(terms)

    def _without_padding(self, values: Bounded) -> Bounded:
        return values.map(lambda each: self.xp.where(self.is_live, each, 0.0))

    def _forward(self) -> Bounded:
        z = self._preactivation()
        return self._without_padding(evaluate(self.arrays, _SILU, {"acc": z}) if self.problem.activation else z)

    @cached_property
    def _dz(self) -> Bounded:
        dy = Bounded.exactly(self.values["dy"])
        if self.problem.activation:
            dy = evaluate(self.arrays, _SILU_GRADIENT, {"acc": self._preactivation(), "dy": dy})
        return self._without_padding(dy)

    def _times_dz(self, factor: Array, joins: Array) -> tuple[Array, Array]:
        """The products where they count, and how far they may be off because dz is."""
        dz, xp = self._dz, self.xp
        doubt = xp.nan_to_num(abs(factor) * (dz.high - dz.low))
        return xp.where(joins, factor * dz.value, 0.0), xp.where(joins, doubt, 0.0)

    def _padded_gradient(self) -> Bounded:
        """Each output's gradient, scattered to the positions that it was made from."""
        terms, doubt = [], self._zeros(self.history + self.length)
        for tap in range(self.taps):
            term, own_doubt = self._times_dz(self._weight(tap), self._joins(tap))
            terms.append(self._zeros(self.history + self.length))
            terms[-1][..., tap : tap + self.length] = term
            doubt[..., tap : tap + self.length] += own_doubt
        if "dfinal_states" in self.values:
            terms.append(self._zeros(self.history + self.length))
            terms[-1][..., self.length :] = self.values["dfinal_states"]
        return self._sum(terms, doubt)

    def _reduced(self, factor: Array, joins: Array) -> Bounded:
        """Each channel's sum of factor * dz."""
        terms, doubt = (each.reshape(self.channels, self.batch * self.length) for each in self._times_dz(factor, joins))
        total = Sum(self.arrays, (self.channels,), Element.FP32, Implementation())
        total.add_terms(terms, 1)
        total.doubt = doubt.sum(1)
        return total.result()

    def result(self, name: str) -> Bounded:
        if name == "conv_state":
            return Bounded.exactly(self.new_state)
        if name == "final_states":
            return Bounded.exactly(self.padded[..., self.length :])
        if name == "dbias":
            return self._reduced(self._zeros(self.length) + 1, self.is_live)
        if name == "dweight":
            taps = [self._reduced(self.padded[..., k : k + self.length], self._joins(k)) for k in range(self.taps)]
            value, low, high = (self.xp.stack([getattr(x, end) for x in taps], 1) for end in ("value", "low", "high"))
            return Bounded(value, low, high)
        if self.problem.direction == "forward":
            return self._forward()
        part = slice(self.history) if name == "dinitial_states" else slice(self.history, None)
        return self._padded_gradient().map(lambda each: each[..., part])


def _indices(name: str, shape: Shape, generator: np.random.Generator) -> Array:
    """Some positions are padding, and some slots lie outside the state."""
    if name == "seq_idx":
        ids = (generator.random(shape) < 1 / _MEAN_SEQUENCE).cumsum(-1)
        return np.where(ids % 5 == 3, -1, ids)
    return generator.permutation(shape[0] + 2)[2:] - 1 if name == "slots" else generator.integers(0, 1000, shape)


def make_causal_case(
    problem: CausalConvDescriptor, arrays: Arrays, draw: Callable[[Shape, Element, float], Array], seed: int
) -> CausalCase:
    element, generator = problem.dtype.element(Element.FP8_OCP), np.random.default_rng(seed)

    def made(name: str) -> Array:
        shape = storage_of(problem, name).shape
        if name in INDEX_ARRAYS:
            return arrays.upload(_indices(name, shape, generator).astype(np.int32))
        return draw(shape, element, 1 / math.sqrt(shape[-1]) if name == "w" else 1.0)

    operands = tuple(map(made, ("x", "w", "dy") if problem.direction == "backward" else ("x", "w")))
    arguments = {name: made(name) for name in problem.arrays}
    initial = arrays.store(arrays.load(arguments["conv_state"]), element) if "conv_state" in arguments else None
    return CausalCase(problem, arrays, element, operands, arguments, initial=initial)
