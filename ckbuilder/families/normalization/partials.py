"""The blocks' partial results in the workspace, and the launch that merges them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ckbuilder.families.base import Launch
from ckbuilder.families.normalization.rows import RowKernels, RowTiling
from ckbuilder.index.tensors import Operand, Tensor
from ckbuilder.index.values import round_up, upper_bound
from ckbuilder.index.views import Dim, Side, View, along

MOMENTS = 3
"""The fields of `Moments`: a count, a mean and a sum of squares."""
_UNROLL = 8
_FEW_ROWS = 1024
"""So few rows have many chunks each, and fill the chip only if many threads share a row."""


@dataclass(frozen=True)
class Partials:
    """`fields` numbers for each of a launch's chunks and rows."""

    kernels: RowKernels
    tiling: RowTiling
    fields: int

    @cached_property
    def tensor(self) -> Tensor:
        extents = {"chunk": self.tiling.chunks, "row": self.tiling.rows, "field": self.fields}
        return self.kernels.signature.scratch(self.kernels.real, extents)

    @property
    def bytes(self) -> int:
        return round_up(self.tensor.span * self.kernels.real.bytes, 256)

    @property
    def view(self) -> View:
        """As the launch writes them."""
        return View(Operand(self.tensor), along("row", self.tiling.rows), along("chunk", self.tiling.chunks))

    def merge(
        self, entry: str, outputs: Sequence[View], *, adjacent: int = 1, first_field: int = 0, of_moments: bool = False
    ) -> Launch:
        """Gives each of the outputs' rows the total of `adjacent` rows, and of any further images' same rows.

        Sums have one field for each output, from `first_field` on.
        """
        count = upper_bound(outputs[0].rows.extent)
        period = count * adjacent
        images = Side() if period == self.tiling.rows else Side((Dim(self.tiling.rows // period, {"row": period}),))
        cols = along("chunk", self.tiling.chunks) + images + along("row", adjacent)
        source = View(Operand(self.tensor), Side((Dim(count, {"row": adjacent}),)), cols, {"field": first_field})
        is_few = count <= _FEW_ROWS
        tiling = RowTiling(count, upper_bound(cols.extent), not is_few, 1, 2 if is_few else 32, _UNROLL, True)
        fields = MOMENTS if of_moments else len(outputs)
        return self.kernels.launch(
            entry,
            "MergePartials",
            "partials.hpp",
            tiling,
            {"Partials": source},
            outputs=dict(enumerate(outputs)),
            reduced_fields=fields,
            types={"Value": "Moments<Real>" if of_moments else f"Sums<Real, {fields}>"},
        )
