"""Split-K for every kernel: blocks store partial results in the workspace, and a second kernel adds them up.

The partials are unrounded and are added in a fixed order, so a result needs no atomics and repeats bit for bit. The
second kernel applies the epilogue.
"""

from dataclasses import dataclass, replace

from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.gather.plan import gather_launch
from ckbuilder.index.products import Product
from ckbuilder.index.sums import GatherSum, in_memory_order
from ckbuilder.index.tensors import Operand, Signature, Tensor
from ckbuilder.index.values import Value, derived, round_up, upper_bound, variable
from ckbuilder.index.views import Dim, Side, View, along
from ckbuilder.targets import Target

REDUCTION_KERNEL = "DeviceSumSlices"


def split_count(count: int, product: Product) -> int:
    """The number of splits as a kernel gets it: a launch argument if M or K is open, so that sizes share a kernel."""
    return 1 if count == 1 else derived(count, "splits", product.e.rows.extent, product.a.cols.extent)


def reduction_cycles(partial_bytes: float, target: Target, launch_cycles: float, dram_passes: float) -> float:
    """What the second kernel adds for partials of this many bytes, which cross DRAM `dram_passes` times."""
    dram_bytes = dram_passes * partial_bytes
    return launch_cycles + dram_bytes / target.multiprocessors / target.dram_bytes_per_cycle


@dataclass(frozen=True)
class SplitK:
    """The partials of a product that is split `count` ways. They lie `start` bytes into the workspace."""

    product: Product
    count: int
    signature: Signature
    start: int = 0
    usual_count: int | None = None
    """The count that selection has chosen, where `count` is a launch argument."""

    @property
    def _tensor(self) -> Tensor:
        result = self.product.e
        element = self.product.a.tensor.element.accumulator
        extents = {
            "split": self.count,
            "batch": self.product.batches,
            "m": upper_bound(result.rows.extent),
            "n": upper_bound(result.cols.extent),
        }
        return self.signature.scratch(element, extents, self.start)

    @property
    def workspace_bytes(self) -> int:
        return round_up(self._tensor.span * self._tensor.element.bytes, 256)

    def partials(self, split: Value | None = None) -> View:
        """What the first kernel stores to in place of the result. By default a block stores to its tile's split."""
        split = variable("t.split", self.count) if split is None else split
        result, origin = self.product.e, {"split": split, "batch": variable("t.batch", self.product.batches)}
        return View(Operand(self._tensor), along("m", result.rows.extent), along("n", result.cols.extent), origin)

    def reduction(self, target: Target) -> Launch:
        """The second kernel's launch."""
        return gather_launch(REDUCTION_KERNEL, self._sum(), self.signature, target)

    def plan(self, first: Launch, target: Target) -> Plan:
        """The kernel that stores the partials, and then their reduction."""
        return Plan((first, self.reduction(target)), self.start + self.workspace_bytes)

    def _sum(self) -> GatherSum:
        result, partials = self.product.e, self.partials(0)
        rows = result.rows + result.cols
        source = replace(partials, rows=partials.rows + partials.cols, cols=along("split", self.count))
        if rows.window is None and result.vector(False) == 1:
            # The result's memory runs another way than the partials'. Scattered loads cost less than scattered stores,
            # so threads follow the result's order, and each of its dimensions also steps through the partials.
            dims: list[Dim] = []
            for side, axis in ((result.rows, "partial_m"), (result.cols, "partial_n")):
                for i, (extent, steps) in enumerate(side.dims):
                    dims.append(Dim(extent, {**steps, axis: Side(side.dims[i + 1 :]).extent}))
            rows, strides = in_memory_order(dims, result.tensor), self._tensor.strides
            renamed = {"split": strides["split"], "batch": strides["batch"], "partial_m": strides["m"], "partial_n": 1}
            source = replace(source, operand=Operand(replace(self._tensor, strides=renamed)), rows=rows)
        result = replace(result, rows=rows, cols=Side())
        return GatherSum(source, result, self.product.batches, of_partials=True, usual_terms=self.usual_count)
