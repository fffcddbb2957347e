"""A view as a C++ struct, as `kernel_src/core/view.hpp` describes it."""

from collections.abc import Iterable, Sequence

from ckbuilder.codegen.expressions import ARITHMETIC_TYPES, Term, write_expression
from ckbuilder.codegen.program import Program, literal
from ckbuilder.elements import Element
from ckbuilder.index.tensors import Scalar, Tensor
from ckbuilder.index.values import Dynamic, Expr, Value, is_constant, multiple, value_range
from ckbuilder.index.views import Mode, Side, View
from ckbuilder.problem.expression import Name, Node

_CONTEXT = "const Parameters& p, const Tile& t"


def write_pointer(program: Program, tensor: Tensor) -> str:
    """The tensor's lowest element."""
    program.need_offset(tensor.span)
    address = tensor.address.code if isinstance(tensor.address, Expr) else f"p.address[{tensor.address}]"
    pointer = f"reinterpret_cast<{tensor.element.cpp}*>({address})"
    return pointer if is_constant(tensor.shift, 0) else f"{pointer} + {program.number(tensor.shift)}"


def _total(program: Program, kind: str, terms: Iterable[tuple[str, Value]]) -> str:
    """The sum of coordinates times steps, in a type that wraps."""
    parts = [
        f"{kind}({code})" + ("" if is_constant(step, 1) else f" * {kind}({program.number(step)})")
        for code, step in terms
        if not is_constant(step, 0)
    ]
    return " + ".join(parts) or "0"


def _return_coord(offsets: Sequence[str], coordinates: Sequence[str]) -> str:
    return f"return {{{{{', '.join(offsets)}}}, {{{', '.join(coordinates)}}}}};"


def _coord_of(program: Program, view: View, digits: Sequence[str], modes: Sequence[Mode]) -> str:
    tensors = len(view.operand.tensors)
    totals = [
        _total(
            program,
            "offset_t" if i < tensors else "uindex_t",
            zip(digits, (mode.steps[i] for mode in modes), strict=True),
        )
        for i in range(tensors + len(view.guards))
    ]
    return _return_coord(totals[:tensors], totals[tensors:])


def _side(program: Program, view: View, name: str, side: Side, modes: Sequence[Mode]) -> list[str]:
    """Splits an index into its digits, from the fastest."""
    lines = [f"static DEVICE index_t {name}s({_CONTEXT}) {{ return {program.index(side.extent)}; }}"]
    lines.append(f"static DEVICE Coord {name}({_CONTEXT}, index_t i0) {{")
    if side.window:
        program.need_index(side.window[0] + side.window[1])
        lines.append(f"  i0 += {program.number(side.window[0])};")
    digits = []
    for i, mode in enumerate(modes[:0:-1]):
        quotient, extent = program.quotient(f"i{i}", mode.extent), program.number(mode.extent)
        lines.append(f"  const index_t i{i + 1} = {quotient}, digit{i} = i{i} - i{i + 1} * {extent};")
        digits.append(f"digit{i}")
    return [*lines, f"  {_coord_of(program, view, [*digits, f'i{len(digits)}'], modes[::-1])}", "}"]


def _origin(program: Program, view: View) -> str:
    def starts(tensor: Tensor) -> list[tuple[str, Value]]:
        moved = {axis: view.stride(tensor, axis) for axis, start in view.origin.items() if not is_constant(start, 0)}
        terms = [(program.number(view.origin[axis]), step) for axis, step in moved.items() if not is_constant(step, 0)]
        return [*terms, ("1", tensor.lead)]

    offsets = [_total(program, "offset_t", starts(tensor)) for tensor in view.operand.tensors]
    if program.target.backend == "cuda":
        for i, tensor in enumerate(view.operand.tensors):
            steps = [*(mode.steps[i] for mode in view.row_modes + view.col_modes), *tensor.strides.values()]
            if any(not isinstance(step, Dynamic) and value_range(step)[0] < 0 for step in steps):
                offsets[i] = f"of_unknown_range({offsets[i]})"
    return _return_coord(offsets, [f"uindex_t({program.index(view.origin.get(axis, 0))})" for axis in view.guards])


def _pixel_maps(program: Program, view: View) -> tuple[list[str], list[str]]:
    """The statements that add the mapped axes to a coordinate's offsets, and the adjoint maps' tests."""
    moves, tests = [], []
    for axis, (padding_mode, upsample, size, number_axis, before) in view.maps.items():
        program.need_index(2 * size * upsample + before)
        at, pixels = f"index_t(coord.at[{view.guards.index(axis)}])", program.index(size)
        pixel_at = f"pixel_at<Padding::{padding_mode}, {literal(upsample)}>"
        index = f"{pixel_at}({at}, {pixels})"
        if number_axis:
            number, first = f"index_t(coord.at[{view.guards.index(number_axis)}])", program.index(before)
            position = f"position_for<{literal(upsample)}>({at}, {number}, {pixels}, {first})"
            index = f"{position} + {first}"
            tests.append(f"({pixel_at}({position}, {pixels}) == {at})")
        for i, tensor in enumerate(view.operand.tensors):
            moves.append(
                f"coord.offset[{i}] += {_total(program, 'offset_t', [(index, tensor.strides.get(axis, 0))])}; "
            )
    return moves, tests


def _lookup(program: Program, view: View) -> list[str]:
    """The function that gives the stored row or column for one of the matrix. Those past the end repeat the last."""
    if view.lookup is None:
        return []
    indices, count = view.lookup.indices, (view.rows if view.gathers(view.rows) else view.cols).extent
    entry = f"{program.number(view.lookup.first)} + math::min(i, index_t({program.index(count)} - 1))"
    offset = _total(program, "offset_t", [(entry, indices.strides["r"]), ("1", indices.lead)])
    load = f"int(load_global<4>({write_pointer(program, indices)} + offset_t({offset})).word[0])"
    return [f"static DEVICE index_t look_up({_CONTEXT}, index_t i) {{ return {load}; }}"]


def _elementwise_op(program: Program, view: View, along_rows: bool, vector: int, operands: Element) -> list[str]:
    """`read` loads what the op needs at a coordinate, and `apply` evaluates it for one element of the vector."""
    op, inner = view.operand.op, (view.row_modes if along_rows else view.col_modes)[-1]
    fields: list[str] = []
    loads, inputs = [], {}
    for name, argument in op.arguments.items() if op else ():
        if isinstance(argument, Scalar):
            inputs[name] = Term(f"p.scalar{argument.slot}", argument.is_integer)
            continue
        i = len(fields) + 1
        run, step = min(view.vector(along_rows, i), vector), f"offset_t({program.number(inner.steps[i])})"
        fields.append(f"Pack<{argument.element.cpp}, vector> v{i};")
        loads.append(f"load_pack<vector, {run}>({write_pointer(program, argument)}, coord.offset[{i}], {step})")
        value = f"inputs.v{i}[e]"
        if argument.element.accumulator not in (Element.INT32, operands.real):
            value = f"{ARITHMETIC_TYPES[operands.real]}({value})"
        inputs[name] = Term(value, argument.element.is_integer)

    def function(name: str, tag: str, tree: Node) -> list[str]:
        parameters = f"const Parameters& p, const Inputs& inputs, int e, {ARITHMETIC_TYPES[operands.accumulator]} value"
        result = write_expression(tree, inputs, Term("value", operands.is_integer), operands.real)
        return [f"static DEVICE auto {name}({tag}{parameters}) {{", f"  return {result.code};", "}"]

    derivatives = enumerate(op.derivatives if op else ())
    return [
        f"struct Inputs {{ {' '.join(fields)} }};",
        f"static DEVICE Inputs read({_CONTEXT}, const Coord& coord) {{ return {{{', '.join(loads)}}}; }}",
        *function("apply", "", op.tree if op else Name("value")),
        *(line for i, tree in derivatives for line in function("derivative", f"Constant<{i}>, ", tree)),
    ]


def write_view(program: Program, name: str, view: View, along_rows: bool, vector: int, operands: Element) -> str:
    """Add the struct for a view whose vectors run along the given side.

    `operands` is the type that the kernel sums, which decides the arithmetic of the view's op.
    """
    tensor, inner = view.tensor, view.col_modes[-1]
    for axis in view.guards:
        program.need_index(*view.reach(axis))
    bounded = [(i, axis) for i, axis in enumerate(view.guards) if axis in view.bounds]
    tests = [f"(coord.at[{i}] < uindex_t({program.index(view.bounds[axis])}))" for i, axis in bounded]
    moves, map_tests = _pixel_maps(program, view)
    tests += map_tests
    members = [
        f"static DEVICE Element* data({_CONTEXT}) {{ return {write_pointer(program, tensor)}; }}",
        f"static DEVICE Coord origin({_CONTEXT}) {{ {_origin(program, view)} }}",
        *_side(program, view, "row", view.rows, view.row_modes),
        *_side(program, view, "col", view.cols, view.col_modes),
        f"static DEVICE Coord run({_CONTEXT}, index_t j) {{ {_coord_of(program, view, ['j'], [inner])} }}",
        f"static DEVICE bool inside({_CONTEXT}, const Coord& coord) {{ return {' & '.join(tests) or 'true'}; }}",
        f"static DEVICE Coord mapped({_CONTEXT}, Coord coord) {{ {''.join(moves)}return coord; }}",
        *_lookup(program, view),
        *_elementwise_op(program, view, along_rows, vector, operands),
    ]
    return program.struct(
        name,
        types={"Element": tensor.element.cpp, "Coord": f"::Coord<{len(view.operand.tensors)}, {len(view.guards)}>"},
        constants={
            "vector": vector,
            "along_rows": along_rows,
            "col_run": column_run(view),
            "inner_cols": inner.extent if type(inner.extent) is int else 0,
            "under_2gb": tensor.span * tensor.element.bytes < 2**31 - 1,
            "has_op": view.operand.op is not None,
            "gathers_rows": view.gathers(view.rows),
            "gathers_cols": view.gathers(view.cols),
        },
        members="\n".join(members),
    )


def column_run(view: View) -> int:
    """A power of two such that aligned runs of that many columns are evenly spaced; 0 if all columns are."""
    extent = view.col_modes[-1].extent
    if view.gathers(view.cols):
        return 1
    if len(view.col_modes) == 1:
        return 0
    return min(multiple(extent) & -multiple(extent), 256) if type(extent) is int else 1
