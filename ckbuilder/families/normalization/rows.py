"""Shares a matrix out among threads, as `kernel_src/normalization/rows.hpp` describes, and launches such kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Launch
from ckbuilder.index.dynamic import Dynamic, maximum, minimum
from ckbuilder.index.tensors import Signature
from ckbuilder.index.values import ceil_div, upper_bound
from ckbuilder.index.views import View
from ckbuilder.targets import Target

THREADS = 256
_MAX_WIDTH = 8
_MAX_ADJACENT = 32
"""Adjacent threads on the side along which memory runs. With 16 bytes each, more would coalesce no better."""
_BLOCKS_PER_MULTIPROCESSOR = 2
"""So many of a reduction's blocks fit in the registers at once. More would only leave more partials to be merged."""


@dataclass(frozen=True)
class RowTiling:
    rows: int
    cols: int
    along_rows: bool
    width: int
    across: int
    unroll: int
    whole_rows: bool = False
    most_blocks: int | None = None

    @staticmethod
    def of(views: list[View], unroll: int, whole_rows: bool = False) -> "RowTiling":
        """For views of one shape that all take the same vectors. The first one decides along which side those lie."""
        first, along_rows = views[0], views[0].along_rows
        rows, cols = upper_bound(first.rows.extent), upper_bound(first.cols.extent)
        width = min(_MAX_WIDTH, *(view.vector(along_rows) for view in views))
        if along_rows:
            across = _adjacent_rows(upper_bound(first.row_modes[-1].extent), width)
        else:
            most = THREADS if whole_rows else _MAX_ADJACENT
            needed = most if isinstance(cols, Dynamic) else ceil_div(cols, width * unroll)
            across = THREADS // min(1 << (needed - 1).bit_length(), most)
        tiling = RowTiling(rows, cols, along_rows, width, across, unroll, whole_rows)
        if isinstance(cols, Dynamic):
            return tiling
        return replace(tiling, unroll=max(min(unroll, ceil_div(cols, tiling.lanes * tiling.own_cols)), 1))

    def reducing(self, target: Target) -> "RowTiling":
        return replace(self, most_blocks=_BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors)

    @property
    def lanes(self) -> int:
        return THREADS // self.across

    @property
    def own_rows(self) -> int:
        return self.width if self.along_rows else 1

    @property
    def own_cols(self) -> int:
        return self.width // self.own_rows

    @property
    def row_blocks(self) -> int:
        return ceil_div(self.rows, self.across * self.own_rows)

    @property
    def step_cols(self) -> int:
        return self.unroll * self.lanes * self.own_cols

    @property
    def chunks(self) -> int:
        if self.whole_rows:
            return 1
        steps = ceil_div(self.cols, self.step_cols)
        return minimum(steps, maximum(self.most_blocks // self.row_blocks, 1)) if self.most_blocks else steps

    @property
    def blocks(self) -> int:
        """With whole rows and `most_blocks`, they are persistent, and take the blocks of rows in turn."""
        if self.whole_rows and self.most_blocks:
            return minimum(self.row_blocks, self.most_blocks)
        return self.row_blocks * self.chunks

    @property
    def single_step(self) -> bool:
        """Whether no block takes a second step."""
        if not self.whole_rows:
            return self.most_blocks is None
        return not isinstance(self.cols, Dynamic) and self.cols <= self.step_cols


def _adjacent_rows(run: int, width: int) -> int:
    """The threads that lie side by side in a run of rows. A count that divides the run leaves none of them idle."""
    if isinstance(run, Dynamic):
        return _MAX_ADJACENT // 2
    vectors = ceil_div(run, width)
    divisors = (count for count in range(_MAX_ADJACENT, _MAX_ADJACENT // 4, -1) if vectors % count == 0)
    return next(divisors, min(vectors, _MAX_ADJACENT))


@dataclass(frozen=True)
class RowKernels:
    """What the launches of one plan share. `real` is the type of their arithmetic."""

    signature: Signature
    target: Target
    real: Element

    def launch(
        self,
        entry: str,
        body: str,
        header: str,
        tiling: RowTiling,
        views: Mapping[str, View],
        *,
        outputs: Mapping[int, View] | None = None,
        reduced_fields: int = 0,
        types: Mapping[str, str] | None = None,
        constants: Mapping[str, bool | int] | None = None,
        sizes: Mapping[str, int] | None = None,
        members: str = "",
    ) -> Launch:
        """The kernel goes through `outputs` with their numbers. `reduced_fields` counts a row's reduced values."""
        program, chunks, blocks = Program(self.signature, self.target), tiling.chunks, tiling.blocks
        program.need_index(tiling.cols + (chunks + 1) * tiling.step_cols + THREADS * _MAX_WIDTH)

        def write(name: str, view: View) -> str:
            vector = min(view.vector(tiling.along_rows), tiling.width)
            return write_view(program, f"View{name}", view, tiling.along_rows, vector, self.real)

        written = {name: write(name, view) for name, view in views.items()}
        visits = (f"visit({write(f'Output{i}', view)}{{}}, Constant<{i}>{{}}); " for i, view in (outputs or {}).items())
        for_each = f"template <class Visit> static DEVICE void for_each_output(Visit visit) {{ {''.join(visits)}}}"
        shape = ("along_rows", "width", "across", "lanes", "unroll", "whole_rows", "single_step")
        extents = {"rows": tiling.rows, "cols": tiling.cols, "row_blocks": tiling.row_blocks, "chunks": chunks}
        program.struct(
            "Config",
            types={"Parameters": "::Parameters", "Tile": "::Tile", "Real": self.real.cpp, **written, **(types or {})},
            constants={**{name: getattr(tiling, name) for name in shape}, **(constants or {})},
            sizes={"blocks": blocks, **extents, **(sizes or {})},
            members=f"{for_each}\n{members}",
        )
        shared_bytes = THREADS * tiling.own_rows * reduced_fields * self.real.bytes
        kernel, parameters = program.finish(
            entry, f"{body}<Config>", [f"normalization/{header}"], blocks, threads=THREADS, shared_bytes=shared_bytes
        )
        return Launch(kernel, parameters, blocks)
