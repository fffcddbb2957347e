"""A causal convolution bound to one call, and its arrays as matrices of channels by positions."""

from collections.abc import Mapping
from dataclasses import dataclass

from ckbuilder.index.tensors import Operand, Signature, Tensor
from ckbuilder.index.values import variable
from ckbuilder.index.views import Side, View, along
from ckbuilder.problem import CausalConvDescriptor


@dataclass(frozen=True)
class CausalConvolution:
    problem: CausalConvDescriptor
    signature: Signature
    extents: Mapping[str, int]
    """Of the sequences n, channels g, positions w and taps x; and of a state's rows m and positions s."""
    tensors: Mapping[str, Tensor]
    """The operands and the problem's `arrays` by their names, and `out`."""

    @property
    def is_backward(self) -> bool:
        return self.problem.direction == "backward"

    def view(self, name: str) -> View:
        """Rows are channels, and columns are positions or taps. `t.batch` selects the sequence, or a state's row."""
        tensor, extents = self.tensors[name], self.extents
        rows, cols = (
            next((along(axis, extents[axis]) for axis in axes if axis in tensor.strides), Side())
            for axes in ("g", "wsx")
        )
        origin = {axis: variable("t.batch", extents[axis]) for axis in "nm" if axis in tensor.strides}
        return View(Operand(tensor), rows, cols, origin)
