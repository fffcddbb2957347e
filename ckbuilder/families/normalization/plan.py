"""The launches of a norm: `forward.hpp` and `backward.hpp`, and those that reduce for them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ckbuilder.codegen.expressions import write_real
from ckbuilder.families.base import Launch, Plan, printed
from ckbuilder.families.normalization import moments
from ckbuilder.families.normalization.partials import MOMENTS, Partials
from ckbuilder.families.normalization.rows import THREADS, RowKernels, RowTiling
from ckbuilder.index.tensors import Operand, Tensor
from ckbuilder.index.values import is_constant, round_up
from ckbuilder.index.views import Dim, Side, View
from ckbuilder.index.work import Normalization
from ckbuilder.targets import Target

FORWARD, BACKWARD = "DeviceNormalizationFwd", "DeviceNormalizationBwdData"
PARTIAL_SUMS, MERGE_SUMS = "DeviceNormalizationBwdPartialSums", "DeviceMergeSums"
_MAX_COLUMN_GRADIENTS = _COLUMN_UNROLL = 2
"""A thread that sums down its columns takes a register for each column and gradient."""


def _unroll(work: Normalization) -> int:
    """Enough loads to cover DRAM's latency, in few enough registers that several blocks share a multiprocessor."""
    images = [work.x, *work.y.tensors[work.dx is None :]]
    is_large = [any(not is_constant(each.strides.get(axis, 0), 0) for axis in "dhw") for each in images]
    return 4 if sum(is_large) <= 2 else 2


@dataclass(frozen=True)
class NormPlanner:
    """Layer and RMS norm have a row for each pixel. The others have one for each channel, of the batch or an image."""

    work: Normalization
    target: Target

    @cached_property
    def _kernels(self) -> RowKernels:
        return RowKernels(self.work.signature, self.target, self.work.x.element.real)

    @property
    def _rows_are_pixels(self) -> bool:
        return self.work.problem.kind in ("layer", "rms")

    @property
    def _row_axes(self) -> str:
        return "ngc" if self.work.problem.kind == "group" else self.work.statistics_axes

    def _side(self, axes: str) -> Side:
        return Side(tuple(Dim(self.work.extents[axis], {axis: 1}) for axis in axes))

    def _view(self, array: Tensor | Operand, row_axes: str) -> View:
        col_axes = "".join(axis for axis in self.work.extents if axis not in row_axes)
        operand = array if isinstance(array, Operand) else Operand(array)
        return View(operand, self._side(row_axes), self._side(col_axes))

    def _views(self, row_axes: str, **arrays: Tensor | Operand) -> dict[str, View]:
        arrays |= {"X": self.work.x, "Mean": self.work.mean, "Variance": self.work.variance}
        return {name: self._view(array, row_axes) for name, array in arrays.items()}

    @property
    def _adjacent(self) -> int:
        """The rows that share their statistics."""
        return self.work.extents["c"] if self.work.problem.kind == "group" else 1

    @property
    def _needs_sums(self) -> bool:
        """Whether the last kernel needs statistics, or the backward pass's two sums, that it is not given."""
        return self.work.problem.statistics in (("computed", "given") if self.work.dx else ("computed",))

    @cached_property
    def tiling(self) -> RowTiling:
        """That of the last kernel, which writes the result."""
        work = self.work
        arrays: list[Tensor | Operand] = [work.x, work.y, *([work.dx] if work.dx else []), *work.array_gradients]
        views = [self._view(array, self._row_axes) for array in arrays]
        whole_rows = self._rows_are_pixels and self._needs_sums
        if whole_rows and 0 < len(work.vector_gradients) <= _MAX_COLUMN_GRADIENTS:
            tiling = RowTiling.of(views, _COLUMN_UNROLL, whole_rows)
            if tiling.single_step and not tiling.along_rows:
                return tiling.reducing(self.target)
        return RowTiling.of(views, _unroll(work), whole_rows)

    @property
    def _sums_columns(self) -> bool:
        """Whether the last kernel takes the vectors' gradients too."""
        return self.tiling.most_blocks is not None

    @property
    def kernel_names(self) -> tuple[str, ...]:
        tiling, reduces = self.tiling, self._needs_sums and not self._rows_are_pixels
        parameters = THREADS, tiling.across, tiling.lanes, tiling.width, tiling.unroll
        if not self.work.dx:
            return *moments.KERNELS * reduces, printed(FORWARD, *parameters)
        if self._sums_columns:
            return printed(BACKWARD, *parameters), MERGE_SUMS
        merges = 1 if self._merges_once else reduces + bool(self.work.vector_gradients)
        return *[PARTIAL_SUMS] * bool(merges), *[MERGE_SUMS] * merges, printed(BACKWARD, *parameters)

    @property
    def _merges_once(self) -> bool:
        """In batch norm, all sums of the backward pass are over the same values."""
        return self._needs_sums and self.work.problem.kind == "batch"

    def _launch(self, entry: str, tiling: RowTiling, views: dict[str, View], **options: Any) -> Launch:
        work, problem = self.work, self.work.problem
        constants = {"is_centered": problem.kind != "rms", "is_frozen": problem.statistics == "frozen"}
        count = math.prod(extent for axis, extent in work.extents.items() if axis not in work.statistics_axes)
        return self._kernels.launch(
            entry,
            *(("NormalizationBackward", "backward.hpp") if work.dx else ("NormalizationForward", "forward.hpp")),
            tiling,
            views,
            constants=constants | options.pop("constants", {}),
            sizes={"count": count},
            members=f"static DEVICE Real eps() {{ return {write_real(problem.eps, self._kernels.real)}; }}",
            **options,
        )

    def plan(self) -> Plan:
        return self._backward() if self.work.dx else self._forward()

    def _forward(self) -> Plan:
        work, views, before = self.work, self._views(self._row_axes, Y=self.work.y), Plan(())
        if self._needs_sums and not self._rows_are_pixels:
            outputs = [View(Operand(each), self._side(work.statistics_axes)) for each in (work.mean, work.variance)]
            before = moments.plan_moments(self._kernels, views["X"], outputs, self._adjacent)
        last = self._launch(FORWARD, self.tiling, views, reduced_fields=MOMENTS * self.tiling.whole_rows)
        return replace(before, launches=(*before.launches, last))

    def _backward(self) -> Plan:
        work, before = self.work, Plan(())
        sums: dict[str, Tensor] = {}
        assert work.dx is not None
        columns = len(work.vector_gradients) * self._sums_columns
        partials = Partials(self._kernels, self.tiling.cols, self.tiling.blocks, columns)
        if not columns and (work.vector_gradients or (self._needs_sums and not self._rows_are_pixels)):
            before, sums = self._sums()
        views = self._views(self._row_axes, Dy=work.y, Dx=work.dx, **sums)
        numbered = enumerate(work.array_gradients, 1 + len(work.vector_gradients))
        last = self._launch(
            BACKWARD,
            self.tiling,
            views | {"Partials": partials.view} if columns else views,
            outputs={number: self._view(tensor, self._row_axes) for number, tensor in numbered},
            constants={"writes": True, "vector_gradients": 0, "column_gradients": columns},
            reduced_fields=max(2 * self.tiling.whole_rows, self.tiling.width if columns else 0),
        )
        if columns:
            return Plan((last, partials.merge(MERGE_SUMS, self._gradient_views)), partials.bytes)
        return replace(before, launches=(*before.launches, last))

    @property
    def _gradient_views(self) -> list[View]:
        return [View(Operand(tensor), self._side("gc")) for tensor in self.work.vector_gradients]

    def _sums(self) -> tuple[Plan, dict[str, Tensor]]:
        """The launches that give the vectors' gradients, and the two sums for dx where channels are the rows."""
        work, real, vectors = self.work, self._kernels.real, len(self.work.vector_gradients)
        views = self._views("gc" if self._rows_are_pixels else self._row_axes, Dy=work.y)
        tiling = RowTiling.of([views["X"], views["Dy"]], _unroll(work)).reducing(self.target)
        partials = Partials(self._kernels, tiling.rows, tiling.chunks, 2 + vectors)
        first = self._launch(
            PARTIAL_SUMS,
            tiling,
            views | {"Partials": partials.view},
            constants={"writes": False, "vector_gradients": vectors, "column_gradients": 0},
            reduced_fields=partials.fields,
        )
        gradients, sums, end = self._gradient_views, {}, partials.bytes
        for name in ("SumOfG", "SumOfProducts") if self._needs_sums and not self._rows_are_pixels else ():
            sums[name] = work.signature.scratch(real, {axis: work.extents[axis] for axis in work.statistics_axes}, end)
            end += round_up(sums[name].span * real.bytes, 256)
        totals = [View(Operand(tensor), self._side(work.statistics_axes)) for tensor in sums.values()]
        if self._merges_once:
            totals, gradients = totals + gradients, []
        merges = [partials.merge(MERGE_SUMS, totals, adjacent=self._adjacent)] if totals else []
        merges += [partials.merge(MERGE_SUMS, gradients, first_field=2)] if gradients else []
        return Plan((first, *merges), end), sums
