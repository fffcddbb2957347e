"""The launches of `kernel_src/experts/`."""

from collections.abc import Callable, Mapping

from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.elements import Element
from ckbuilder.families.base import Launch, Plan
from ckbuilder.families.common.gate import gate_function
from ckbuilder.index.dynamic import maximum, minimum
from ckbuilder.index.tensors import Operand
from ckbuilder.index.values import ceil_div, round_up
from ckbuilder.index.views import View, along
from ckbuilder.index.work import ExpertStep
from ckbuilder.problem.derivative import derivative
from ckbuilder.problem.expert_steps import SCALE_BLOCK
from ckbuilder.problem.gates import parse_gate
from ckbuilder.targets import Target

THREADS = 256
_SORT_KERNELS = "DeviceCountByExpert", "DeviceSortByExpert"
_MAX_CHUNKS = 128
"""Each block of the sort reads every chunk's counts, so more chunks would cost more than they save."""
_WIDTH = 8
"""The columns that a thread takes at once."""
_MAX_BLOCKS_PER_TASK = 4


def _matrices(work: ExpertStep) -> dict[str, View]:
    """Each tensor as a view, under its name in C++."""
    views = {}
    for name, tensor in work.tensors.items():
        sides = (along(axis, work.extents[axis]) for axis in sorted(tensor.strides, key="trekcub".index))
        views[name.title().replace("_", "")] = View(Operand(tensor), *sides)  # type: ignore[arg-type]
    return views


def _write_config(
    program: Program,
    views: Mapping[str, View],
    constants: Mapping[str, int],
    sizes: Mapping[str, int],
    member: str = "",
) -> None:
    types = {"Parameters": "::Parameters", "Tile": "::Tile"}
    for name, view in views.items():
        # The sort moves single numbers, and an index is never computed with.
        vector = 1 if view.tensor.element.is_integer else view.vector(False)
        types[name] = write_view(program, f"View{name}", view, False, vector, Element.FP32)
    program.struct("Config", types=types, constants=constants, sizes=sizes, members=member)


def _plan_sort(work: ExpertStep, target: Target) -> Plan:
    extents, views = work.extents, _matrices(work)
    chunk = maximum(round_up(ceil_div(extents["r"], _MAX_CHUNKS), THREADS), THREADS)
    chunks, buckets = maximum(ceil_div(extents["r"], chunk), 1), extents["e"] + 1
    counts = work.signature.scratch(Element.INT32, {"chunk": chunks, "bucket": buckets})
    slots = along("t", extents["t"]) + along("k", extents["k"])
    views["Index"] = View(views.pop("TopKIndex").operand, slots)
    views["Positions"] = View(views["Positions"].operand, slots)
    views["Counts"] = View(Operand(counts), along("chunk", chunks), along("bucket", buckets))
    has_several = minimum(chunks - 1, 1)

    def launch(places: bool, blocks: int) -> Launch:
        program = Program(work.signature, target)
        constants = {"places": places, "experts": extents["e"], "top_k": extents["k"]}
        _write_config(program, views, constants, {"chunk": chunk})
        shared_bytes = 4 * (2 * THREADS + round_up(buckets, THREADS))
        body, headers = "SortByExpert<Config>", ["experts/sort.hpp"]
        return Launch(
            *program.finish(_SORT_KERNELS[places], body, headers, blocks, threads=THREADS, shared_bytes=shared_bytes),
            blocks,
        )

    workspace_bytes = has_several * counts.span * Element.INT32.bytes
    return Plan((launch(False, has_several * chunks), launch(True, chunks)), workspace_bytes)


def _plan_rows(
    step: str, work: ExpertStep, target: Target, tasks: int, constants: Mapping[str, int], member: str = ""
) -> Plan:
    """One launch of `kernel_src/experts/rows.hpp`."""
    program, blocks = Program(work.signature, target), ceil_div(tasks, THREADS // constants["lanes"])
    program.need_index(tasks)
    _write_config(program, _matrices(work), constants, {"blocks": blocks}, member)
    shared_bytes = 4 * THREADS * constants.get("blocks_per_task", 1) if constants["lanes"] > 1 else 0
    body, headers = f"RowKernel<Config, {step}<Config>>", ["experts/rows.hpp"]
    kernel, parameters = program.finish(
        f"Device{step}", body, headers, blocks, threads=THREADS, shared_bytes=shared_bytes
    )
    return Plan((Launch(kernel, parameters, blocks),))


def _plan_sum(work: ExpertStep, target: Target) -> Plan:
    width = 16 // work.tensors["y"].element.bytes
    per_row = ceil_div(work.extents["c"], width)
    constants = {"lanes": 1, "width": width, "top_k": work.extents["k"], "tasks_per_row": per_row}
    return _plan_rows("SumRows", work, target, work.extents["t"] * per_row, constants)


def _plan_quantize(work: ExpertStep, target: Target) -> Plan:
    per_row = ceil_div(work.extents["b"], _MAX_BLOCKS_PER_TASK)
    constants = {"lanes": SCALE_BLOCK // _WIDTH, "width": _WIDTH, "tasks_per_row": per_row}
    constants["blocks_per_task"] = ceil_div(work.extents["b"], per_row)
    return _plan_rows("QuantizeRows", work, target, work.extents["t"] * per_row, constants)


def _plan_gate_gradient(work: ExpertStep, target: Target) -> Plan:
    problem, extents = work.problem, work.extents
    assert problem.gate is not None
    width = min(extents["c"] & -extents["c"], _WIDTH)  # A run must not cross from one half into the other.
    lanes = min(max(1 << (extents["c"] // width - 1).bit_length(), 4), 32)
    constants = {"lanes": lanes, "width": width, "top_k": extents["k"], "interleaved": problem.gate_layout != "halves"}
    gate = parse_gate(problem.gate)
    trees = {"apply": gate, "by_gate": derivative(gate, "gate"), "by_up": derivative(gate, "up")}
    functions = "\n".join(gate_function(name, tree) for name, tree in trees.items())
    return _plan_rows("GateGradient", work, target, extents["t"] * extents["k"], constants, functions)


PLANNERS: dict[str, tuple[tuple[str, ...], Callable[[ExpertStep, Target], Plan]]] = {
    "sort": (_SORT_KERNELS, _plan_sort),
    "sum": (("DeviceSumRows",), _plan_sum),
    "quantize": (("DeviceQuantizeRows",), _plan_quantize),
    "gate_gradient": (("DeviceGateGradient",), _plan_gate_gradient),
}
"""For each step, its kernels' names and its planner."""
