"""Expression trees as C++. Names become numbered inputs, so no text of the user's reaches the compiler."""

import struct
from collections.abc import Mapping
from typing import NamedTuple

from ckbuilder.elements import Element
from ckbuilder.problem.expression import INTEGER_FUNCTIONS, Name, Node, Number

ARITHMETIC_TYPES = {Element.INT32: "int", Element.FP32: "float", Element.FP64: "double"}


class Term(NamedTuple):
    code: str
    is_integer: bool


def write_real(value: float, real: Element) -> str:
    """By its bits, which also serves for infinity."""
    code, suffix = ("d", "ull") if real is Element.FP64 else ("f", "u")
    bits = int.from_bytes(struct.pack(f"<{code}", value), "little")
    return f"bit_cast<{ARITHMETIC_TYPES[real]}>({bits:#x}{suffix} /* {value:g} */)"


def write_expression(node: Node, inputs: Mapping[str, Term], subject: Term, real: Element) -> Term:
    """A name that is not among the inputs is the subject. Every term that is no integer is of the type `real`."""
    kind = ARITHMETIC_TYPES[real]
    if isinstance(node, Name):
        return inputs.get(node.name, subject)
    if isinstance(node, Number):
        if isinstance(node.value, int):
            return Term(f"int({node.value}ll)", True)
        return Term(write_real(node.value, real), False)
    terms = [write_expression(argument, inputs, subject, real) for argument in node.arguments]
    is_integer = node.function in INTEGER_FUNCTIONS and all(term.is_integer for term in terms)
    codes = (f"{kind}({term.code})" if term.is_integer and not is_integer else term.code for term in terms)
    return Term(f"fn::{node.function}({', '.join(codes)})", is_integer)
