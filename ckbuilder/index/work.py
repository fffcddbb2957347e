"""A problem bound to one call: every size is known, and so is every array's arrangement. Families plan from these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import gcd
from typing import Literal, NamedTuple, TypeAlias

from ckbuilder.index.causal import CausalConvolution
from ckbuilder.index.tensors import Operand, Signature, Tensor
from ckbuilder.index.values import Expr, Value
from ckbuilder.problem import (
    ColumnToImageDescriptor,
    Direction,
    ExpertStepDescriptor,
    GroupedGemmDescriptor,
    ImageToColumnDescriptor,
    NormalizationDescriptor,
    ProblemDescriptor,
)
from ckbuilder.problem.models import PaddingMode

# The operands and then the result, by their subjects in expressions.
ROLES = {
    Direction.FORWARD: {"a": "image", "b": "weight", "acc": "output"},
    Direction.BACKWARD_DATA: {"a": "output", "b": "weight", "acc": "image"},
    Direction.BACKWARD_WEIGHT: {"a": "image", "b": "output", "acc": "weight"},
    "column_to_image": {"a": "columns", "acc": "image"},
    "image_to_column": {"a": "image", "acc": "columns"},
}


@dataclass(frozen=True)
class Axis:
    """One spatial axis: its name and extent in the image, the output and the filter, and how the filter moves."""

    image: str
    output: str
    filter: str
    size: int
    output_size: int
    taps: int
    stride: int
    dilation: int
    before: int
    """The padding before the first pixel."""
    after: int = 0
    """The padding after the last one. It is known only where that is not zeros."""
    padding_mode: PaddingMode = "zeros"
    upsample: int = 1

    @property
    def positions(self) -> int:
        """The size of the upsampled image, over which the filter slides."""
        return self.size * self.upsample

    @property
    def is_resampled(self) -> bool:
        return self.upsample > 1 or self.padding_mode != "zeros"


@dataclass(frozen=True)
class Window:
    """A filter sliding over a batch of images. `c` and `k` count the channels of one group."""

    batch: int
    groups: int
    c: int
    k: int
    axes: tuple[Axis, ...]

    @property
    def extents(self) -> dict[str, int]:
        """The extent of every logical axis, by its letter."""
        extents = {"n": self.batch, "g": self.groups, "c": self.c, "k": self.k}
        for axis in self.axes:
            extents |= {axis.image: axis.size, axis.output: axis.output_size, axis.filter: axis.taps}
        return extents

    @property
    def is_resampled(self) -> bool:
        return any(axis.is_resampled for axis in self.axes)

    @property
    def is_pointwise(self) -> bool:
        """Whether the filter is one tap that never meets padding."""
        if self.is_resampled:
            return False
        return all(a.taps == 1 and a.before == 0 and (a.output_size - 1) * a.stride < a.size for a in self.axes)


@dataclass(frozen=True)
class Convolution:
    problem: ProblemDescriptor
    signature: Signature
    window: Window
    image: Operand
    weight: Operand
    output: Operand
    statistics: tuple[Tensor, Tensor] | None = None
    """Where the result's mean and variance go."""


@dataclass(frozen=True)
class Rearrangement:
    problem: ColumnToImageDescriptor | ImageToColumnDescriptor
    signature: Signature
    window: Window
    image: Operand
    columns: Operand


@dataclass(frozen=True)
class Normalization:
    problem: NormalizationDescriptor
    signature: Signature
    extents: Mapping[str, int]
    """Those of n, the image's axes, g and c, in this order."""
    statistics_axes: str
    """The axes along which the mean varies. It is taken over the others."""
    x: Tensor
    y: Operand
    """In the backward pass this is dy, and its op has the derivatives by `acc` and by each gradient's name in turn."""
    mean: Tensor
    variance: Tensor
    dx: Tensor | None = None
    vector_gradients: tuple[Tensor, ...] = ()
    """Those with one value for each channel."""
    array_gradients: tuple[Tensor, ...] = ()


@dataclass
class Table:
    """What differs between the groups of a list, for the device to look up. Groups with no result are left out."""

    RESERVED = 3
    """Columns that the tile scheduler fills."""

    sizes: Sequence[tuple[int, int, int]]
    columns: list[Sequence[int]] = field(default_factory=list)
    address_columns: list[int] = field(default_factory=list)
    """The columns that hold the number of one of the call's addresses, which each call replaces by the address."""

    def _add(self, values: Sequence[int]) -> int:
        self.columns.append(values)
        return self.RESERVED + len(self.columns) - 1

    def column(self, values: Sequence[int]) -> Value:
        """A constant if the groups share one, and else the block's own entry."""
        if all(type(value) is int and value == values[0] for value in values):
            return values[0]
        plain = [int(value) for value in values]
        return Expr(f"wave_uniform(index_t(t.entry[{self._add(plain)}]))", min(plain), max(plain), gcd(*plain))

    def tensor(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor that stands for each group's own."""
        position = self._add([tensor.address for tensor in tensors if isinstance(tensor.address, int)])
        self.address_columns.append(position)
        return Tensor(
            tensors[0].element,
            {axis: self._numbers([tensor.strides.get(axis, 0) for tensor in tensors]) for axis in "mnk"},
            Expr(f"wave_uniform(t.entry[{position}])", 0, 0),
            max(tensor.span for tensor in tensors),
            min(tensor.alignment for tensor in tensors),
            self._numbers([tensor.shift for tensor in tensors]),
            self._numbers([tensor.lead for tensor in tensors]),
        )

    def _numbers(self, values: Sequence[Value]) -> Value:
        return self.column([value for value in values if not isinstance(value, Expr)])


class Gather(NamedTuple):
    """The index through which one operand's ragged axis is read."""

    rows: Tensor
    """Its one axis is r."""
    source_extent: int
    """The stored operand's extent on the ragged axis."""


class BlockScales(NamedTuple):
    """Their k counts blocks, and so does the n of B's."""

    a: Tensor
    b: Tensor
    b_is_ocp: bool
    """Whether B holds OCP's e4m3, although its tensor has the target's FNUZ as its type."""


@dataclass(frozen=True)
class Groups:
    """A grouped GEMM: a list described by a table, or packed arrays whose m or k is split at `ends`."""

    problem: GroupedGemmDescriptor
    signature: Signature
    form: Literal["list", "ragged_m", "ragged_k"]
    extents: Mapping[str, Value]
    """The extents of g, m, n and k. A ragged axis has its total."""
    a: Operand
    b: Operand
    e: Operand
    table: Table | None = None
    ends: Tensor | None = None
    gather: Gather | None = None
    gated: Tensor | None = None
    """The result of a gate, with half the columns. Then `e` is the ungated one, which exists only if it is kept."""
    scales: BlockScales | None = None


@dataclass(frozen=True)
class ExpertStep:
    """`binding/expert_steps.py` names its axes and its tensors."""

    problem: ExpertStepDescriptor
    signature: Signature
    extents: Mapping[str, int]
    tensors: Mapping[str, Tensor]


Work: TypeAlias = Convolution | Rearrangement | Groups | Normalization | ExpertStep | CausalConvolution
