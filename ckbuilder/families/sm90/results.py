"""Binds `kernel_src/sm90/epilogue.hpp`: how results leave, and how the formula's arrays come in."""

from dataclasses import replace
from typing import NamedTuple

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.ptx import tma_load, tma_store
from ckbuilder.codegen.views import write_pointer, write_view
from ckbuilder.families.sm90.config import STAGED_BYTES, Config, Memory
from ckbuilder.families.sm90.feed import added, box_lines, index_on
from ckbuilder.families.sm90.maps import Map, attempt, coordinates
from ckbuilder.families.sm90.schemes import Boxed, Scheme
from ckbuilder.index.tensors import Tensor
from ckbuilder.index.values import multiple, value_range
from ckbuilder.index.views import View
from ckbuilder.kernel import TensorMap

_RESULT_MAP, _INPUT_MAP = 2, 3
_SECTOR = 16
"""Elements in the least that memory moves."""
_STAYS_IN_L2 = 4 << 20
_BOX = "const Parameters& p, const Tile& t, index_t row, index_t col"


class Results(NamedTuple):
    """Parts of the kernel's `Config`, and the maps that follow the operands'."""

    types: dict[str, str]
    constants: dict[str, int]
    members: list[str]
    maps: list[tuple[TensorMap, Tensor]]


def large_inputs(e: View) -> list[int]:
    """The numbers of the formula's arrays that vary along both sides, as a residual does and a bias not."""
    row, col = e.row_modes[-1].steps, e.col_modes[-1].steps
    return [i for i in range(1, len(e.operand.tensors)) if row[i] != 0 and col[i] != 0]


def staged_input(scheme: Scheme) -> Boxed | None:
    """The formula's one large array, if TMA can take it by the same boxes as the result."""
    e, stored = scheme.product.e, scheme.e
    large = [e.operand.tensors[i] for i in large_inputs(e)]
    if stored is None or scheme.product.groups or len(large) != 1 or large[0].element.bytes != STAGED_BYTES:
        return None
    tensor = replace(large[0], strides=dict.fromkeys(e.tensor.strides, 0) | dict(large[0].strides))
    mapped = attempt(lambda: Map.of("it", tensor, stored.map.dims, stored.map.extents))
    return replace(stored, map=mapped) if mapped else None


def _write_merge(drain: View) -> str:
    """Of many inputs, registers can hold only the large ones ahead of time. The compiler drops the unused loads."""
    count, large = len(drain.operand.tensors) - 1, large_inputs(drain)
    fields = (f"{'early' if i in large or count <= 2 else 'late'}.v{i}" for i in range(1, count + 1))
    head = "static DEVICE Drain::Inputs early_and_late(const Drain::Inputs& early, const Drain::Inputs& late)"
    return f"{head} {{ return {{{', '.join(fields)}}}; }}"


def _write_prefetch(program: Program, drain: View, is_staged: bool, skipped: list[int]) -> tuple[str, int]:
    """The function that prefetches at a place, and the columns between two such places; 0 if none is needed."""
    inner, pointers = drain.col_modes[-1], []
    run = min(value_range(inner.extent)[1], 64) if inner.steps[0] == 1 else 1
    is_partial = is_staged and (multiple(inner.extent) % _SECTOR or run < _SECTOR)
    for i, tensor in enumerate(drain.operand.tensors):
        if tensor.span * tensor.element.bytes > _STAYS_IN_L2 and (i or is_partial) and i not in skipped:
            pointers.append(f"  prefetch_line({write_pointer(program, tensor)} + place.offset[{i}]);\n")
    head = "static DEVICE void prefetch(const Parameters& p, const Tile& t, const Drain::Coord& place)"
    return f"{head} {{\n{''.join(pointers)}}}", (_SECTOR if run >= _SECTOR else 8) if pointers else 0


def write_results(program: Program, scheme: Scheme, e: View, config: Config, memory: Memory) -> Results:
    """`e` is the result or its slices, in the problem's orientation."""
    stored = scheme.e if memory.staged_boxes and not config.shuffles else None
    loaded, staged = (staged_input(scheme), large_inputs(scheme.product.e)) if config.stages_input else (None, [])
    turned = e.transposed() if config.swapped else e
    along_m = config.swapped == stored.along_cols if stored else turned.along_rows
    drain = turned.transposed() if along_m else turned

    store, load, maps = "", "", []
    if stored:
        row, col = ("col", "row") if config.swapped else ("row", "col")
        corner = coordinates(e.rows, index_on(row, e.rows)), coordinates(e.cols, index_on(col, e.cols))
        position = [program.index(value) for value in stored.map.position(added(dict(e.origin), *corner))]
        store = tma_store(program.target, _RESULT_MAP, "from", position)
        load = tma_load(program.target, _INPUT_MAP, "to", position, [], 1, True) if loaded else ""
        lines, elements = (config.box_cols, 64) if along_m else (64, config.box_cols)
        for boxed in filter(None, (stored, loaded)):
            box = box_lines(boxed, lines, config.halo)
            maps.append((boxed.map.descriptor(elements * STAGED_BYTES, box), boxed.map.tensor))

    is_integer = scheme.product.a.tensor.element.is_integer
    types = {
        "Sum": "int" if is_integer else "float",
        "E": write_view(program, "ViewE", turned, False, min(turned.vector(False), 2), is_integer),
        "Drain": write_view(program, "ViewDrain", drain, False, min(drain.vector(False), 8), is_integer),
    }
    prefetch, prefetch_step = _write_prefetch(program, drain, memory.staged_boxes > 0, staged)
    read = [tensor for i, tensor in enumerate(e.operand.tensors) if i and i not in staged]
    constants = {
        "staged_boxes": memory.staged_boxes,
        "stores_along_m": along_m,
        "stores_by_tma": stored is not None,
        "reads_freely": all(each.strides.get(axis, 0) == 0 for each in read for axis in e.guards),
        "prefetch_step": prefetch_step,
    }
    # The compiler drops the load from global memory that this overwrites.
    put = "".join(f"inputs.v{i}.word[0] = bits;" for i in staged)
    members = [
        prefetch,
        _write_merge(drain),
        f"static DEVICE void store_box({_BOX}, u32 from) {{ {store} }}",
        f"static DEVICE void load_box({_BOX}, u32 to, u32 signal) {{ {load} }}",
        f"static DEVICE void put_staged(E::Inputs& inputs, u32 bits) {{ {put} }}",
    ]
    return Results(types, constants, members, maps)
