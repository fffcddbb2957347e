"""Generates the `Gate` of `kernel_src/common/gate.hpp`."""

from ckbuilder.codegen.expressions import Term, write_expression
from ckbuilder.codegen.program import Program
from ckbuilder.codegen.views import write_view
from ckbuilder.elements import Element
from ckbuilder.index.products import Gate
from ckbuilder.problem.expression import Node


def gate_function(name: str, tree: Node) -> str:
    """A member function of `gate` and `up`."""
    body = write_expression(tree, {"up": Term("up", False)}, Term("gate", False), Element.FP32).code
    return f"static DEVICE float {name}(float gate, float up) {{ return {body}; }}"


def write_gate(program: Program, gate: Gate | None, vector: int, view: str = "Result", member: str = "") -> str:
    """The C++ type. The gated result is stored by vectors of this many elements, through the view of this name."""
    if gate is None:
        return "NoGate"
    assert gate.run, "the halves have to be brought together first"
    return program.struct(
        "Gating",
        types={view: write_view(program, "ViewGated", gate.result, False, vector, Element.FP32)},
        constants={"run": gate.run, "keeps_ungated": gate.keeps_ungated},
        members=f"{gate_function('apply', gate.tree)}\n{member}",
    )
