"""The descriptor of what an expert layer does around its grouped GEMMs."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ckbuilder.limits import MAX_EXPERTS
from ckbuilder.problem.enums import DataType
from ckbuilder.problem.fields import AnyCase, Model, Natural, Positive, spelt
from ckbuilder.problem.gates import GateLayout, GateText

SCALE_BLOCK = 128
"""The elements along K, and the columns of B, that share a scale."""

OPERANDS = {
    "sort": ("top_k_index",),
    "sum": ("y", "positions", "weights"),
    "quantize": ("x",),
    "gate_gradient": ("ungated", "gradient", "positions", "weights"),
}
"""The arguments of `run` for each step."""

_REAL_TYPES = (DataType.FP32, DataType.FP16, DataType.BF16)


class ExpertStepDescriptor(Model):
    """A step of an expert layer that is no matrix product. Sizes that are left out come from the arrays.

    sort           `run(top_k_index)` gives (rows, offsets, positions): the tokens in the order of their experts.
    sum            `run(y, positions, weights)` gives the weighted sum of each token's rows of `y`.
    quantize       `run(x)` gives (fp8 values, scales), with a scale for each row and 128 columns.
    gate_gradient  `run(ungated, gradient, positions, weights)` gives (the gradient of `ungated`, the gated rows times
                   their weights, the weights' gradient).
    """

    op: Annotated[Literal["expert_step"], AnyCase] = "expert_step"
    step: Annotated[Literal["sort", "sum", "quantize", "gate_gradient"], AnyCase]
    dtype: Annotated[DataType, spelt(DataType)] = DataType.FP32
    experts: Annotated[Positive, Field(le=MAX_EXPERTS)] | None = None
    gate: GateText | None = None
    gate_layout: GateLayout = "halves"
    tokens: Natural | None = None
    top_k: Positive | None = None
    width: Positive | None = None

    if TYPE_CHECKING:

        def __init__(self, *, step: str, **fields: Any) -> None: ...

    @property
    def layout(self) -> str:
        """As a grouped GEMM has it: the first axis of each matrix is its rows."""
        return "R"

    @property
    def result_dtype(self) -> DataType:
        """The type of the first result."""
        return {"sort": DataType.INT32, "quantize": DataType.FP8}.get(self.step, self.dtype)

    @property
    def size_fields(self) -> tuple[str, ...]:
        """The sizes that its step has."""
        unused = {"sort": "width", "quantize": "top_k"}.get(self.step)
        return tuple(name for name in ("tokens", "top_k", "width") if name != unused)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.dtype not in _REAL_TYPES:
            raise ValueError(f"dtype: expected one of {', '.join(_REAL_TYPES)}; got {self.dtype}")
        required = {"sort": "experts", "gate_gradient": "gate"}.get(self.step)
        if required and getattr(self, required) is None:
            raise ValueError(f"the step {self.step} needs {required}")
        for name in ("experts", "gate", "top_k", "width"):
            if getattr(self, name) is not None and name not in (required, *self.size_fields):
                raise ValueError(f"the step {self.step} takes no {name}: leave it out")
        if self.gate is None and self.gate_layout != "halves":
            raise ValueError("gate_layout goes with a gate: leave it out")
        return self
