"""Expression trees as C++. Names become numbered inputs, so no text of the user's reaches the compiler."""

import struct
from collections.abc import Mapping
from typing import NamedTuple

from ckbuilder.problem.expression import INTEGER_FUNCTIONS, Name, Node, Number


class Term(NamedTuple):
    code: str
    is_integer: bool


def write_expression(node: Node, inputs: Mapping[str, Term], subject: Term) -> Term:
    """A name that is not among the inputs is the subject."""
    if isinstance(node, Name):
        return inputs.get(node.name, subject)
    if isinstance(node, Number):
        if isinstance(node.value, int):
            return Term(f"int({node.value}ll)", True)
        # By its bits, which also serves for infinity.
        (bits,) = struct.unpack("<I", struct.pack("<f", node.value))
        return Term(f"bit_cast<float>({bits:#x}u /* {node.value:g} */)", False)
    terms = [write_expression(argument, inputs, subject) for argument in node.arguments]
    is_integer = node.function in INTEGER_FUNCTIONS and all(term.is_integer for term in terms)
    codes = (f"float({term.code})" if term.is_integer and not is_integer else term.code for term in terms)
    return Term(f"fn::{node.function}({', '.join(codes)})", is_integer)
