"""Writes the generated `Config` that a kernel of `kernel_src/direct/` takes."""

from collections.abc import Callable, Mapping
from functools import partial

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Launch
from ckbuilder.families.common.mma import write_matrix_op
from ckbuilder.families.direct.config import DirectTiling
from ckbuilder.families.direct.views import PatchViews, shared_offset
from ckbuilder.index.values import Expr, Value, upper_bound
from ckbuilder.index.views import View


class ConfigWriter:
    """Collects its members. It starts with those that every kernel has."""

    def __init__(self, tiling: DirectTiling) -> None:
        stencil, layout = tiling.stencil, tiling.layout
        self._tiling, self._program = tiling, Program(stencil.signature, tiling.target)
        self.views = PatchViews(layout)
        self._program.macros["CK_ELEMENT_BYTES"] = str(stencil.element_bytes)
        op = write_matrix_op(self._program, tiling.instruction)
        self.types = {"Parameters": "::Parameters", "Tile": "::Tile", "Op": op}
        self.constants = {
            "channel_tiles": layout.channel_tiles,
            "slices": stencil.slices,
            "pixels": layout.pixels,
            "columns": layout.columns,
            "window_chunks": stencil.window_chunks,
        }
        self._functions: list[str] = []

    def add_patch(self, *, hoisted: bool = False) -> View:
        """Adds the patch's copy and the offsets within it, and returns its view."""
        layout, transfer, view = self._tiling.layout, self._tiling.patch, self.views.patch()
        self.add_function("window_offset", layout.window_offset, layout.pixels)
        self.add_function("chunk_offset", layout.chunk_offset, layout.stencil.window_chunks)
        self.add_copy("Patch", view, transfer.shared_elements, is_async=transfer.is_async, hoisted=hoisted)
        return view

    def add_function(self, name: str, function: Callable[[Value], Value], count: int) -> None:
        """Adds a function of an index below `count`."""
        self._functions.append(self._function_source(name, function, count))

    def add_view(self, name: str, view: View, vector: int = 1) -> None:
        self.types[name] = self._write_view(name, view, vector)

    def add_copy(
        self, name: str, view: View, shared_elements: int, *, is_async: bool = False, hoisted: bool = False
    ) -> None:
        """Adds the description that `TileCopy` of `direct/patch.hpp` takes."""
        chunks = upper_bound(view.rows.extent)
        self.types[name] = "::" + self._program.struct(
            name,
            types={"View": self._write_view(f"{name}View", view, view.vector(False))},
            constants={
                "chunks": chunks,
                "width": upper_bound(view.cols.extent),
                "stage_bytes": self._tiling.stencil.element_bytes * shared_elements,
                "async": is_async,
                "rounds_to_tf32": self._tiling.rounds_to_tf32,
                "hoisted": hoisted,
            },
            members=self._function_source("shared_offset", partial(shared_offset, view), chunks),
        )

    def _write_view(self, name: str, view: View, vector: int) -> str:
        return "::" + write_view(self._program, name, view, along_rows=False, vector=vector, operands=Element.FP32)

    def _function_source(self, name: str, function: Callable[[Value], Value], count: int) -> str:
        return f"static DEVICE int {name}(int i) {{ return {self._program.number(function(Expr('i', 0, count)))}; }}"

    def finish(
        self, entry: str, kernel_struct: str, header: str, blocks: int, sizes: Mapping[str, Value], **launch: int
    ) -> Launch:
        members = "\n".join(self._functions)
        self._program.struct("Config", types=self.types, constants=self.constants, sizes=sizes, members=members)
        kernel, parameters = self._program.finish(entry, f"{kernel_struct}<Config>", [header], blocks, **launch)
        return Launch(kernel, parameters, blocks)
