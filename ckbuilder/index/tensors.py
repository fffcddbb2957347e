"""Arrays by their logical axes, and the elementwise ops applied to them.

The axes of a convolution are n, g, c and k; d, h, w in the image; o, p, q in the output; and z, y, x in the filter.
Those of a grouped GEMM are g, m, n and k.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ckbuilder.elements import Element
from ckbuilder.index.values import Expr, Value, is_constant
from ckbuilder.problem.expression import Node


@dataclass(frozen=True)
class Tensor:
    element: Element
    strides: Mapping[str, Value]
    """The stride in elements of each axis that it has."""
    address: int | Expr
    """Which of the call's addresses is the array's, or where a table holds it."""
    span: int
    """Elements from the lowest to the highest."""
    alignment: int = 16
    """Bytes, up to 16, that divide the address."""
    shift: Value = 0
    """Elements from the address to the lowest one. Offsets count from there, so that none is negative."""
    lead: Value = 0
    """The offset of the element whose coordinates are all zero."""


@dataclass(frozen=True)
class Scalar:
    """One of the call's Python numbers."""

    slot: int
    is_integer: bool
    is_fp64: bool = False
    """If one of a call's numbers is, all are."""


@dataclass(frozen=True)
class ElementwiseOp:
    """An expression with its names bound. The one name that is not among them is the value being transformed."""

    tree: Node
    arguments: Mapping[str, Tensor | Scalar]
    derivatives: tuple[Node, ...] = ()
    """Those that a backward pass needs. They have the same names."""


@dataclass(frozen=True)
class Operand:
    """A tensor, with the prologue op that is applied as it is read, or the epilogue op before it is written."""

    tensor: Tensor
    op: ElementwiseOp | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        arguments = self.op.arguments.values() if self.op else ()
        return (self.tensor, *(argument for argument in arguments if isinstance(argument, Tensor)))

    @property
    def residual_bytes(self) -> int:
        """What its op reads for each element from arrays as large as its own, as a residual is and a bias is not."""

        def varying_axes(tensor: Tensor) -> set[str]:
            return {axis for axis, stride in tensor.strides.items() if not is_constant(stride, 0)}

        return sum(each.element.bytes for each in self.tensors[1:] if varying_axes(each) >= varying_axes(self.tensor))


@dataclass(frozen=True)
class Signature:
    """How every kernel's parameters begin: the call's addresses, the workspace's last, and then its numbers."""

    addresses: int
    scalars: tuple[Scalar, ...]
    workspace_start: int = 0
    """The bytes of the workspace that are taken by launches around those that have this signature."""

    @property
    def workspace(self) -> int:
        return self.addresses - 1

    @property
    def format(self) -> str:
        """The format for `struct.pack`, which ends on a multiple of 8 bytes."""
        numbers = "".join("i" if each.is_integer else "d" if each.is_fp64 else "f" for each in self.scalars)
        return f"<{self.addresses}Q{numbers}{self.padding}x"

    @property
    def padding(self) -> int:
        """The bytes from the last number to a multiple of 8."""
        return sum(8 if scalar.is_fp64 else 4 for scalar in self.scalars) % 8

    def scratch(self, element: Element, extents: Mapping[str, int], start: int = 0) -> Tensor:
        """A dense tensor, `start` bytes into the workspace."""
        strides, step = {}, 1
        for axis in reversed(list(extents)):
            strides[axis] = step
            step = step * extents[axis]
        return Tensor(element, strides, self.workspace, step, shift=(self.workspace_start + start) // element.bytes)
