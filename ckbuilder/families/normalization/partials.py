"""The blocks' partial results in the workspace, and the launch that merges them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ckbuilder.families.base import Launch
from ckbuilder.families.common.cost import size_class
from ckbuilder.families.normalization.rows import RowKernels, RowTiling
from ckbuilder.index.tensors import Operand, Tensor
from ckbuilder.index.values import round_up, upper_bound
from ckbuilder.index.views import VECTOR_BYTES, Dim, Side, View, along

MOMENTS = 3
"""The fields of `Moments`: a count, a mean and a sum of squares."""
_UNROLL = 8
_FEWEST_BLOCKS = 32
_MAX_ACROSS = 32
"""A block takes as many adjacent rows as leave that many blocks, so that its loads coalesce."""


@dataclass(frozen=True)
class Partials:
    """`fields` numbers for each of a launch's chunks and rows."""

    kernels: RowKernels
    rows: int
    chunks: int
    fields: int

    @cached_property
    def tensor(self) -> Tensor:
        extents = {"chunk": self.chunks, "row": self.rows, "field": self.fields}
        return self.kernels.signature.scratch(self.kernels.real, extents)

    @property
    def bytes(self) -> int:
        return round_up(self.tensor.span * self.kernels.real.bytes, 256)

    @property
    def view(self) -> View:
        """As the launch writes them."""
        return View(Operand(self.tensor), along("row", self.rows), along("chunk", self.chunks))

    def merge(
        self, entry: str, outputs: Sequence[View], *, adjacent: int = 1, first_field: int = 0, of_moments: bool = False
    ) -> Launch:
        """Gives each of the outputs' rows the total of `adjacent` rows, and of any further images' same rows.

        Sums have one field for each output, from `first_field` on.
        """
        count = upper_bound(outputs[0].rows.extent)
        period = count * adjacent
        images = Side() if period == self.rows else Side((Dim(self.rows // period, {"row": period}),))
        cols = along("chunk", self.chunks) + images + along("row", adjacent)
        source = View(Operand(self.tensor), Side((Dim(count, {"row": adjacent}),)), cols, {"field": first_field})
        vector = math.gcd(len(outputs), first_field, self.fields)
        return merge_launch(self.kernels, entry, source, outputs, of_moments, 1 if of_moments else vector)


def merge_launch(
    kernels: RowKernels, entry: str, source: View, outputs: Sequence[View], of_moments: bool, adjacent_fields: int = 1
) -> Launch:
    """Merges each row of `source`, whose elements are the first fields of partials that are aligned to so many."""
    rows, cols = upper_bound(source.rows.extent), upper_bound(source.cols.extent)
    share = min(size_class(rows, kernels.target, 16) // _FEWEST_BLOCKS, _MAX_ACROSS)
    tiling = RowTiling(rows, cols, source.along_rows, 1, 1 << max(share.bit_length() - 1, 0), _UNROLL, True)
    fields = MOMENTS if of_moments else len(outputs)
    return kernels.launch(
        entry,
        "MergePartials",
        "partials.hpp",
        tiling,
        {"Partials": source},
        outputs=dict(enumerate(outputs)),
        reduced_fields=fields,
        constants={"field_vector": math.gcd(adjacent_fields, VECTOR_BYTES // kernels.real.bytes)},
        types={"Value": "Moments<Real>" if of_moments else f"Sums<Real, {fields}>"},
    )
