"""A problem with its arrays: run it on an instance, and judge the result against float64."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ckbuilder.elements import Element
from ckbuilder.problem import DataType, ExpertStepDescriptor, GroupedGemmDescriptor, Implementation, Problem
from ckbuilder.problem.models import subnormal_mode
from ckbuilder.reference import experts
from ckbuilder.reference.arrays import Array, Arrays
from ckbuilder.reference.bounds import Bounded
from ckbuilder.reference.operations import Block, Formula, Operand, Sliding, multiply_groups
from ckbuilder.reference.shapes import Form, Storage, Window, matrices
from ckbuilder.reference.statistics import complaint_about


@dataclass(frozen=True)
class Verdict:
    """How a result compares with the reference. It is true if every element is within its bound."""

    wrong: int = 0
    """Elements outside their bound."""
    error: float = 0.0
    """The largest difference from the rounded reference, over the largest reference value."""
    complaint: str = ""

    def __bool__(self) -> bool:
        return not self.complaint


class Finding(NamedTuple):
    """How one block of a result compares."""

    wrong: int
    error: float
    largest: float
    first: tuple[int, ...] = ()
    """Where the first wrong element is."""
    fault: str = ""


@dataclass(frozen=True)
class Case:
    """A fully declared problem and the arguments of one call. `dataclasses.replace` swaps in arrays of your own."""

    problem: Problem
    arrays: Arrays
    result_element: Element
    operands: tuple[Any, ...] = field(repr=False)
    arguments: dict[str, Any] = field(repr=False)
    """The keywords of `run`: the expressions' names, and `offsets`."""
    form: Form = "list"
    initial: Array | None = field(default=None, repr=False)
    """What `out` holds before a column-to-image call with `accumulate=True`."""
    flushes_subnormals: bool = False
    """Whether the chip is one on which `implementation.subnormals` changes fp16 results."""
    judged: int = 0
    """Which result the reference gives, where `run` returns several. `result_element` is still the first one's."""

    @cached_property
    def _is_list(self) -> bool:
        return isinstance(self.problem, GroupedGemmDescriptor) and self.form == "list"

    @property
    def _real(self) -> Element:
        return Element.FP64 if self.problem.dtype is DataType.FP64 else Element.FP32

    @cached_property
    def storages(self) -> list[tuple[Storage, ...]]:
        """The operands' and then the result's: once, or for each group of a list."""
        problem = self.problem
        if isinstance(problem, ExpertStepDescriptor):
            operands, results = experts.step_storages(problem)
            return [(*operands, results[self.judged])]
        if isinstance(problem, GroupedGemmDescriptor) and problem.expert_fields:
            storages = list(matrices(problem, self.form)[0])
            if problem.gather:
                role = "ab".index(problem.gather)
                storages[role] = experts.with_source_extent(storages[role], self.form, self.operands[role])
            if problem.gate and not self.judged:
                storages[2] = replace(storages[2], sizes=storages[2].sizes | {"N": storages[2].sizes["N"] // 2})
            return [tuple(storages)]
        if isinstance(problem, GroupedGemmDescriptor):
            return list(matrices(problem, self.form))
        assert problem.op != "causal_conv"
        window = Window(problem)
        return [(*window.operands, window.result)]

    def as_list(self, result: Any) -> list[Array]:
        return list(result) if self._is_list else [result]

    def written(self) -> list[Array]:
        """Those of the arguments that a call writes, and `compare` judges with its result."""
        return []

    def blank(self) -> Any:
        """An `out` in which an element that was never written shows: NaN, or an unlikely integer."""
        arrays, element = self.arrays, self.result_element
        if self.initial is not None:
            return arrays.store(arrays.load(self.initial), element)
        mark = arrays.zeros((1,)) + (np.iinfo(element.value).min + 3 if element.is_integer else math.nan)
        blanks = [arrays.filled(storages[-1].shape, element, lambda _: mark) for storages in self.storages]
        return blanks if self._is_list else blanks[0]

    def run(self, instance: Any, **keywords: Any) -> Any:
        """Call `instance.run` with this case's arguments and any further keywords."""
        if self.initial is not None:
            keywords = {"out": self.blank(), "accumulate": True, **keywords}
        return instance.run(*self.operands, **self.arguments, **keywords)

    def check(self, instance: Any) -> Verdict:
        """Run into a blank `out`, and compare. The instance's own problem may leave sizes open."""
        out = self.blank()
        returned = self.run(instance, out=out)
        return self.compare((out, *returned[1:]) if isinstance(returned, tuple) else out)

    def expected(self) -> Any:
        """The whole result in float64, before its rounding."""
        results = [self.arrays.zeros(storages[-1].shape) for storages in self.storages]
        with np.errstate(all="ignore"):
            for result, (position, storages) in zip(results, enumerate(self.storages), strict=True):
                view = storages[-1].view(self.arrays, result)
                for index, block in self._blocks(position):
                    view[index] = block.value
        return results if self._is_list else results[0]

    def compare(self, result: Any) -> Verdict:
        """Each element must be a rounding of some value that the problem's arithmetic could have given.

        Statistics and other further results are judged too if they come with the result, as `run` returns them.
        """
        if (groups := getattr(self.problem, "statistics", None)) and isinstance(result, tuple):
            y, mean, variance = result
            if not (verdict := self.compare(y)):
                return verdict
            with np.errstate(all="ignore"):
                view = self.storages[0][-1].view(self.arrays, y)
                return replace(verdict, complaint=complaint_about(self.arrays, view, groups, mean, variance))
        if isinstance(result, tuple) and not self._is_list:
            verdicts = [replace(self, judged=number).compare(each) for number, each in enumerate(result)]
            return max(verdicts, key=lambda verdict: (not verdict, verdict.error))
        arrays, element = self.arrays, experts.result_elements(self.problem, self.result_element)[self.judged]
        results = self.as_list(result)
        got_forms = [(tuple(each.shape), arrays.element(each).value) for each in results]
        forms = [(storages[-1].shape, element.value) for storages in self.storages]
        if got_forms != forms:
            return Verdict(complaint=f"expected results of {forms[:8]}; got {got_forms[:8]}")
        wrong, error, largest, first = 0, 0.0, 0.0, ""
        with np.errstate(all="ignore"):
            for position, each in enumerate(results):
                storage = self.storages[position][-1]
                view = storage.view(arrays, each)
                for index, block in self._blocks(position):
                    got = arrays.load(view, index)
                    found = self._judge_block(got, block, element)
                    wrong, error, largest = wrong + found.wrong, max(error, found.error), max(largest, found.largest)
                    if wrong and not first:
                        group = f"group {position}, " if self._is_list else ""
                        first = f"{group}at {_place(storage, index, found.first)}: {found.fault}"
        complaint = f"{wrong} of {sum(math.prod(shape) for shape, _ in forms)} elements are wrong; {first}"
        return Verdict(wrong, error / (largest or 1.0), complaint if wrong else "")

    def _judge_block(self, got: Array, block: Bounded, element: Element) -> Finding:
        xp = self.arrays.xp
        rounded = self.arrays.rounded_once if self._real is Element.FP64 else self.arrays.rounded
        bound = block.map(lambda x: rounded(x, element))
        right = ((bound.low <= got) & (got <= bound.high)) | block.undecided
        right |= xp.isnan(block.low) if element.is_integer else xp.isnan(block.low) & xp.isnan(got)
        finite = xp.isfinite(bound.value) & ~block.undecided
        difference = xp.where(finite, abs(got - bound.value), 0.0)
        error = float(xp.where(xp.isnan(difference), math.inf, difference).max())
        found = Finding(int((~right).sum()), error, float(xp.where(finite, abs(bound.value), 0.0).max()))
        if not found.wrong:
            return found
        at = tuple(xp.argwhere(~right)[0].tolist())
        fault = f"expected {float(bound.low[at])} to {float(bound.high[at])}, got {float(got[at])}"
        return found._replace(first=at, fault=fault)

    def _blocks(self, position: int) -> Iterator[Block]:
        """The blocks of one result, after the epilogue."""
        problem, arrays = self.problem, self.arrays
        *inputs, result = self.storages[position]
        if isinstance(problem, ExpertStepDescriptor):
            if all(result.shape):
                yield (), experts.step_result(arrays, problem, self.operands, self.result_element, self.judged)
            return
        is_gated = isinstance(problem, GroupedGemmDescriptor) and problem.gate and not self.judged
        ungated = replace(self, judged=1).storages[0][-1] if is_gated else result

        def pick(value: Any) -> Any:
            return value[position] if isinstance(value, list | tuple) else value

        arguments = {name: pick(value) for name, value in self.arguments.items()}
        operands = [
            Operand(
                storage.view(arrays, pick(array)),
                Formula(arrays, getattr(problem, f"{subject}_op", None), subject, storage, arguments, self._real),
            )
            for subject, storage, array in zip("ab", inputs, self.operands, strict=False)
        ]
        how = getattr(problem, "implementation", None) or Implementation()
        is_affected = self.flushes_subnormals and problem.dtype is DataType.FP16
        how = how.model_copy(update={"subnormals": subnormal_mode(problem) if is_affected else None})

        def epilogue(arguments: dict[str, Any]) -> Formula:
            return Formula(arrays, getattr(problem, "epilogue", None), "acc", ungated, arguments, self._real)

        if not isinstance(problem, GroupedGemmDescriptor):
            assert problem.op != "causal_conv"
            initial = None if self.initial is None else result.view(arrays, self.initial)
            formula = epilogue(arguments)
            for index, total in Sliding(Window(problem), operands, how, initial).blocks():
                yield index, formula.apply(total, index)
            return
        packed = self.form == "packed"
        ends = [] if self._is_list else arguments["offsets"].tolist()
        a, b = experts.as_multiplied(problem, self.form, operands, inputs, arguments)
        for group, (index, total) in multiply_groups(a, b, self.form, ends, how):
            own = {name: x[group] if packed and getattr(x, "ndim", 0) == 3 else x for name, x in arguments.items()}
            block = epilogue(own).apply(total, index)
            yield index, experts.gated(arrays, problem, block) if is_gated else block
        rows, columns = result.extents("MN")
        if packed and ends[-1] < rows and columns:
            yield (slice(ends[-1], rows, 1),), Bounded.exactly(arrays.zeros((rows - ends[-1], columns)))


def _place(storage: Storage, index: tuple[Any, ...], offsets: tuple[int, ...]) -> str:
    """The logical coordinates of an element of a block."""
    remaining = iter(offsets)
    coordinates = [part if isinstance(part, int) else part.start + part.step * next(remaining) for part in index]
    return ", ".join(f"{x}={i}" for x, i in zip(storage.logical, [*coordinates, *remaining], strict=True))
