"""The descriptors: what is to be computed, and optionally how."""

from collections.abc import Mapping
from math import prod
from operator import mul
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from ckbuilder.limits import MAX_ELEMENTS, MAX_GRADIENTS, MAX_GROUPS
from ckbuilder.problem.causal import CausalConvDescriptor
from ckbuilder.problem.enums import DataType, Direction, Gemm, Layout, weight_layouts
from ckbuilder.problem.expert_steps import ExpertStepDescriptor
from ckbuilder.problem.expression import parse_expression
from ckbuilder.problem.fields import AnyCase, Model, Natural, Positive, per_axis, plain, spelt
from ckbuilder.problem.gates import GateLayout, GateText
from ckbuilder.problem.spelling import quote, squash, suggest

# Fields take more forms than they keep: text for an enum, a number for every axis. A type checker would demand the kept
# form, so each public model shows it a looser `__init__`.

_Op = BeforeValidator(lambda op: _op_name(op))
_REALS = DataType.FP64, DataType.FP32, DataType.FP16, DataType.BF16
_WIDER_RESULTS = {
    DataType.INT8: DataType.INT32,
    DataType.UINT8: DataType.INT32,
    DataType.FP8: DataType.BF16,
    DataType.BF8: DataType.BF16,
}


Subnormals: TypeAlias = Literal["keep", "flush", "bf16"]
PaddingMode: TypeAlias = Literal["zeros", "replicate", "reflect", "circular"]


class Implementation(Model):
    """How to compute a problem. Each value that is given is honoured or refused."""

    family: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    tile: Annotated[tuple[Positive, Positive, Positive], BeforeValidator(plain)] | None = None
    tf32: bool = False
    fast_sums: bool = False
    pipeline: Annotated[Literal["v1", "v2", "v3", "v4", "v5", "async"], AnyCase] | None = None
    scheduler: Annotated[Literal["intrawave", "interwave"], AnyCase] | None = None
    split_k: Positive | None = None
    merged_groups: Positive | None = None
    algorithm: Annotated[Literal["implicit", "explicit"], AnyCase] | None = None
    subnormals: Annotated[Subnormals, AnyCase] | None = None
    fold_upsample: bool = False

    if TYPE_CHECKING:

        def __init__(self, **fields: Any) -> None: ...


class _Typed(Model):
    dtype: Annotated[DataType, spelt(DataType)]
    out_dtype: Annotated[DataType, spelt(DataType)] | None = None

    @field_validator("dtype")
    @classmethod
    def _operand_type(cls, dtype: DataType) -> DataType:
        if dtype is DataType.INT32:
            others = ", ".join(each for each in DataType if each is not dtype)
            raise ValueError(f"expected one of {others}; int32 can only be an out_dtype")
        return dtype

    @property
    def result_dtype(self) -> DataType:
        """`out_dtype`, or its default."""
        return self.out_dtype or _WIDER_RESULTS.get(self.dtype, self.dtype)


class _Product(_Typed):
    """What convolution and grouped GEMM share."""

    gemm: Annotated[Gemm, spelt(Gemm)] = Gemm.AUTO
    epilogue: str | None = None
    a_op: str | None = None
    b_op: str | None = None
    implementation: Implementation | None = None

    @field_validator("epilogue", "a_op", "b_op")
    @classmethod
    def _expression(cls, text: str | None, info: ValidationInfo) -> str | None:
        if text is not None:
            parse_expression(text, {"a_op": "a", "b_op": "b"}.get(str(info.field_name), "acc"))
        return text


class _Window(_Typed):
    """A filter that slides over an image: what convolution and the two rearrangements share."""

    layout: Annotated[Layout, spelt(Layout)]
    batch: Natural | None = None
    groups: Positive | None = None
    input_size: tuple[Positive, ...] | None = None
    filter_size: tuple[Positive, ...] | None = None
    # These defaults are scalars until the layout gives the rank.
    stride: tuple[Positive, ...] = Field(default=1, validate_default=True)
    dilation: tuple[Positive, ...] = Field(default=1, validate_default=True)
    padding: tuple[tuple[Natural, Natural], ...] | Literal["same"] = Field(default=0, validate_default=True)

    @field_validator(
        "input_size",
        "filter_size",
        "stride",
        "dilation",
        mode="before",
        json_schema_input_type=Positive | list[Positive] | None,
    )
    @classmethod
    def _each_axis(cls, value: object, info: ValidationInfo) -> object:
        if "layout" not in info.data:
            return ()  # The layout's own error says it all.
        return None if value is None else per_axis(value, info.data["layout"].rank)

    @field_validator(
        "padding",
        mode="wrap",
        json_schema_input_type=Natural | list[Natural | tuple[Natural, Natural]] | Literal["same", "valid"],
    )
    @classmethod
    def _padding(cls, given: object, validate: Any, info: ValidationInfo) -> Any:
        if "layout" not in info.data:
            return ()
        rank = info.data["layout"].rank
        value = plain(given)
        if isinstance(value, str) and squash(value) in ("same", "valid"):
            if squash(value) == "same":
                return "same"
            value = 0
        if rank == 1 and isinstance(value, list | tuple) and len(value) == 2:
            value = [value]
        try:
            return validate([per_axis(ends, 2) for ends in per_axis(value, rank)])
        except ValueError:
            raise ValueError(
                f"expected 'same', 'valid', a whole number from 0 to 2**40, or for each of the layout's {rank} "
                f"axes such a number or [before, after]; got {quote(given)}"
            ) from None

    def _check_groups(self, **totals: int | None) -> None:
        for name, total in totals.items():
            if total and self.groups and total % self.groups:
                raise ValueError(f"{name} counts all groups: expected a multiple of groups={self.groups}; got {total}")

    def _output_places(self, image: tuple[int, ...] | None) -> int:
        """Output pixels when the filter slides over an image of these sizes, or 1 if the sizes are open."""
        if image is None or self.filter_size is None:
            return 1
        if self.padding == "same":
            return prod(-(-size // stride) for size, stride in zip(image, self.stride, strict=True))
        places = 1
        for axis, letter in enumerate("DHW"[-self.layout.rank :]):
            padded = image[axis] + sum(self.padding[axis])
            span = (self.filter_size[axis] - 1) * self.dilation[axis] + 1
            if span > padded:
                raise ValueError(
                    f"filter_size {self.filter_size[axis]} with dilation {self.dilation[axis]} spans {span} pixels "
                    f"along {letter}, but input_size with its padding has only {padded}"
                )
            places *= (padded - span) // self.stride[axis] + 1
        return places


def _check_elements(array: str, *extents: int | None) -> None:
    elements = prod(extent or 1 for extent in extents)
    if elements > MAX_ELEMENTS:
        raise ValueError(f"expected at most 2**48 elements in an array; the {array} would hold {elements}")


def padding_too_wide(mode: PaddingMode, padding: int, size: int, axis: str) -> str | None:
    """As in PyTorch, a reflection leaves the edge out, and circular padding goes round only once."""
    if mode in ("reflect", "circular") and padding > size - (mode == "reflect"):
        limit = "less than" if mode == "reflect" else "at most"
        return f"padding_mode {mode!r} needs a padding of {limit} the image's {size} pixels along {axis}; got {padding}"
    return None


def uneven_statistics(groups: object, channels: int) -> str | None:
    if isinstance(groups, int) and channels % groups:
        return f"statistics: expected a number of groups that divides the result's {channels} channels; got {groups}"
    return None


class ProblemDescriptor(_Product, _Window):
    """A convolution. In every direction the fields describe the forward one; sizes left out come from the arrays."""

    op: Annotated[Literal["conv"], _Op] = "conv"
    direction: Annotated[Direction, spelt(Direction)] = Direction.FORWARD
    weight_layout: str | None = None
    in_channels: Positive | None = None
    out_channels: Positive | None = None
    padding_mode: tuple[Annotated[PaddingMode, AnyCase], ...] = Field(default="zeros", validate_default=True)
    upsample: tuple[Positive, ...] = Field(default=1, validate_default=True)
    statistics: Annotated[Literal["channel"], AnyCase] | Positive | None = None

    if TYPE_CHECKING:

        def __init__(self, *, layout: str, dtype: object, **fields: Any) -> None: ...

    @field_validator("padding_mode", mode="before", json_schema_input_type=PaddingMode | list[PaddingMode])
    @classmethod
    def _mode_of_each_axis(cls, value: object, info: ValidationInfo) -> object:
        return per_axis(value, info.data["layout"].rank, "a mode") if "layout" in info.data else ()

    @field_validator("upsample", mode="before", json_schema_input_type=Positive | list[Positive])
    @classmethod
    def _factor_of_each_axis(cls, value: object, info: ValidationInfo) -> object:
        return per_axis(value, info.data["layout"].rank) if "layout" in info.data else ()

    @field_validator("statistics", mode="wrap")
    @classmethod
    def _statistics(cls, given: object, validate: Any) -> Any:
        try:
            return validate(given)
        except ValueError:
            raise ValueError(f"expected 'channel', or a number of channel groups; got {quote(given)}") from None

    @model_serializer(mode="wrap")
    def _without_unused_resampling(self, dump: SerializerFunctionWrapHandler) -> Any:
        """Bundles and records know a problem by its dump, and pydantic cannot tell that these are the defaults."""
        fields = dump(self)
        for name, default in (("padding_mode", "zeros"), ("upsample", 1)):
            if set(getattr(self, name)) == {default}:
                fields.pop(name, None)
        return fields

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """The defaults of fields that a pickle lacks depend on the layout's rank."""
        rank = state["__dict__"]["layout"].rank
        defaults = {"padding_mode": ("zeros",) * rank, "upsample": (1,) * rank}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})

    @field_validator("weight_layout")
    @classmethod
    def _weight_layout(cls, letters: str | None, info: ValidationInfo) -> str | None:
        if letters is None or "layout" not in info.data:
            return None
        known = weight_layouts(info.data["layout"].rank)
        if letters.strip().upper() not in known:
            raise ValueError(f"expected one of {', '.join(known)} with {info.data['layout']}; got {quote(letters)}")
        return letters.strip().upper()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check_groups(in_channels=self.in_channels, out_channels=self.out_channels)
        _check_elements("input", self.batch, self.in_channels, *self.input_size or ())
        if self.statistics and self.direction is Direction.BACKWARD_WEIGHT:
            raise ValueError("statistics are of an image's channels, and backward_weight gives no image")
        channels = self.out_channels if self.direction is Direction.FORWARD else self.in_channels
        if channels and (reason := uneven_statistics(self.statistics, channels)):
            raise ValueError(reason)
        image = self.input_size and tuple(map(mul, self.input_size, self.upsample))
        if image and self.padding != "same":
            for letter, mode, ends, size in zip(
                "DHW"[-self.layout.rank :], self.padding_mode, self.padding, image, strict=True
            ):
                if reason := padding_too_wide(mode, max(ends), size, letter):
                    raise ValueError(reason)
        _check_elements("output", self.batch, self.out_channels, self._output_places(image))
        per_group = self.in_channels and self.groups and self.in_channels // self.groups
        _check_elements("weight", self.out_channels, per_group, *self.filter_size or ())
        return self


_EXPERT_FIELDS = ("gather", "gate", "gate_layout", "keep_ungated", "block_scales")


class GroupedGemmDescriptor(_Product):
    """Matrix products E = A B of different sizes, in one launch. `layout` has R or C for each of A, B and E.

    Packed groups may `gather` an operand's rows by an index, `gate` pairs of columns, and have `block_scales`.
    """

    op: Annotated[Literal["grouped_gemm"], _Op] = "grouped_gemm"
    layout: str
    sizes: Annotated[tuple[tuple[Natural, Natural, Natural], ...], Field(fail_fast=True)] | None = None
    gather: Annotated[Literal["a", "b"], AnyCase] | None = None
    gate: GateText | None = None
    gate_layout: GateLayout = "halves"
    keep_ungated: bool = False
    block_scales: bool = False

    if TYPE_CHECKING:

        def __init__(self, *, layout: str, dtype: object, **fields: Any) -> None: ...

    @property
    def expert_fields(self) -> dict[str, object]:
        """Those of the fields for expert layers that are in use."""
        defaults = {name: type(self).model_fields[name].default for name in _EXPERT_FIELDS}
        return {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}

    @property
    def keywords(self) -> tuple[str, ...]:
        """The arrays that those fields add to the keywords of `run`."""
        return ("rows",) * bool(self.gather) + ("a_scale", "b_scale") * self.block_scales

    @property
    def usual_ragged_axis(self) -> str:
        """The axis, "m" or "k", that packed groups are taken to divide until a call shows it."""
        if self.gate or self.block_scales:
            return "m"
        if len({size[0] for size in self.sizes or ()}) > 1 and self.gather != "b":
            return "m"
        differs_in_k = len({size[2] for size in self.sizes or ()}) > 1
        return "k" if differs_in_k or self.gather == "b" or self.layout[0] == "C" else "m"

    @model_serializer(mode="wrap")
    def _without_unused_fields(self, dump: SerializerFunctionWrapHandler) -> Any:
        """Records know a problem by its dump, which was without these before they existed."""
        unused = set(_EXPERT_FIELDS) - self.expert_fields.keys()
        return {name: value for name, value in dump(self).items() if name not in unused}

    @field_validator("layout")
    @classmethod
    def _letters(cls, text: str) -> str:
        letters = squash(text).upper()
        if len(letters) != 3 or set(letters) - {"R", "C"}:
            raise ValueError(f"expected R or C for each of A, B and E, such as 'RCR'; got {quote(text)}")
        return letters

    @field_validator("sizes", mode="before")
    @classmethod
    def _group_count(cls, sizes: object) -> object:
        sizes = plain(sizes)
        if isinstance(sizes, list | tuple) and not 1 <= len(sizes) <= MAX_GROUPS:
            raise ValueError(f"expected [M, N, K] for each of 1 to {MAX_GROUPS} groups; got {len(sizes)} groups")
        return sizes

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for group, (m, n, k) in enumerate(self.sizes or ()):
            if (largest := max(m * k, k * n, m * n)) > MAX_ELEMENTS:
                _check_elements(f"largest matrix of group {group}", largest)
        if self.gate is None and (self.keep_ungated or self.gate_layout != "halves"):
            raise ValueError("gate_layout and keep_ungated go with a gate: leave them out")
        if self.gate and self.dtype in (DataType.FP64, DataType.INT8, DataType.UINT8):
            raise ValueError(f"a gate is computed in fp32: expected a dtype whose sums are fp32; got {self.dtype}")
        if self.gate and any(n % 2 for _, n, _ in self.sizes or ()):
            raise ValueError("a gate takes the product's columns in pairs: expected an even N in sizes")
        if self.block_scales and (self.dtype is not DataType.FP8 or self.a_op or self.b_op):
            raise ValueError(f"block_scales go with dtype fp8, and with no a_op or b_op; got dtype {self.dtype}")
        if self.gather == "b" and (self.gate or self.block_scales):
            raise ValueError("gather='b' is for groups that divide K, which take no gate and no block_scales")
        for text, subject in ((self.epilogue, "acc"), (self.a_op, "a"), (self.b_op, "b")):
            if taken := text and set(self.keywords).intersection(parse_expression(text, subject).names):
                raise ValueError(f"{min(taken)!r} is a keyword of this problem: give the expression's another name")
        return self


class _Rearrangement(_Window):
    channels: Positive | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check_groups(channels=self.channels)
        _check_elements("image", self.batch, self.channels, *self.input_size or ())
        _check_elements(
            "columns", self.batch, self.channels, self._output_places(self.input_size), *self.filter_size or ()
        )
        return self


class ColumnToImageDescriptor(_Rearrangement):
    """Sums overlapping patches into an image, as PyTorch's `fold` does. `input_size` is the image's."""

    op: Annotated[Literal["column_to_image"], _Op] = "column_to_image"

    if TYPE_CHECKING:

        def __init__(self, *, layout: str, dtype: object, **fields: Any) -> None: ...


class ImageToColumnDescriptor(_Rearrangement):
    """Copies an image's patches into columns, as PyTorch's `unfold` does."""

    op: Annotated[Literal["image_to_column"], _Op] = "image_to_column"

    if TYPE_CHECKING:

        def __init__(self, *, layout: str, dtype: object, **fields: Any) -> None: ...


class NormalizationDescriptor(_Typed):
    """y = epilogue(acc), with acc = (x - mean) / sqrt(variance + eps). The fields describe the forward pass."""

    op: Annotated[Literal["normalization"], _Op] = "normalization"
    kind: Annotated[Literal["batch", "group", "instance", "layer", "rms"], AnyCase]
    layout: Annotated[Layout, spelt(Layout)]
    direction: Annotated[Literal["forward", "backward"], AnyCase] = "forward"
    batch: Natural | None = None
    channels: Positive | None = None
    groups: Positive | None = None
    input_size: tuple[Positive, ...] | None = None
    eps: Annotated[float, Field(ge=0, le=1e38)] = 1e-5
    epilogue: str | None = None
    statistics: Annotated[Literal["computed", "given", "frozen"], AnyCase] = "computed"
    gradients: Annotated[tuple[str, ...], BeforeValidator(plain)] = ()

    if TYPE_CHECKING:

        def __init__(self, *, kind: str, layout: str, dtype: object, **fields: Any) -> None: ...

    @field_validator("input_size", mode="before", json_schema_input_type=Positive | list[Positive] | None)
    @classmethod
    def _each_axis(cls, value: object, info: ValidationInfo) -> object:
        return None if value is None or "layout" not in info.data else per_axis(value, info.data["layout"].rank)

    @field_validator("epilogue")
    @classmethod
    def _expression(cls, text: str | None) -> str | None:
        if text is not None:
            parse_expression(text, "acc")
        return text

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for field in ("dtype", "out_dtype") if self.direction == "backward" else ("dtype",):
            if getattr(self, field) not in (*_REALS, None):
                raise ValueError(f"{field}: expected one of {', '.join(_REALS)}; got {getattr(self, field)}")
        if self.kind == "group" and not (self.groups or self.layout.has_groups):
            raise ValueError("groups: a group norm needs their number, or a layout with G")
        if self.kind != "group" and (self.groups or 1) > 1 and not self.layout.has_groups:
            raise ValueError(f"groups: {self.kind} norm has none; leave them out, or ask for kind='group'")
        if self.channels and self.groups and self.channels % self.groups:
            raise ValueError(f"groups: expected a number that divides the {self.channels} channels; got {self.groups}")
        _check_elements("input", self.batch, self.channels, *self.input_size or ())
        if self.gradients and self.direction == "forward":
            raise ValueError("gradients: only direction='backward' has any")
        names = parse_expression(self.epilogue or "acc", "acc").names
        for position, name in enumerate(self.gradients):
            if name not in names or name in self.gradients[:position]:
                raise ValueError(f"gradients: expected names of the epilogue's arrays, once each; got {quote(name)}")
        if len(self.gradients) > MAX_GRADIENTS:
            raise ValueError(f"gradients: expected at most {MAX_GRADIENTS}; got {len(self.gradients)}")
        return self


Problem: TypeAlias = (
    ProblemDescriptor
    | GroupedGemmDescriptor
    | ColumnToImageDescriptor
    | ImageToColumnDescriptor
    | NormalizationDescriptor
    | ExpertStepDescriptor
    | CausalConvDescriptor
)

MODELS: dict[str, type[Problem]] = {
    "conv": ProblemDescriptor,
    "grouped_gemm": GroupedGemmDescriptor,
    "column_to_image": ColumnToImageDescriptor,
    "image_to_column": ImageToColumnDescriptor,
    "normalization": NormalizationDescriptor,
    "expert_step": ExpertStepDescriptor,
    "causal_conv": CausalConvDescriptor,
}
_OPS = {squash(op): op for op in MODELS} | {
    "convolution": "conv",
    "col2im": "column_to_image",
    "im2col": "image_to_column",
    "norm": "normalization",
    "normalisation": "normalization",
}


def _op_name(op: object) -> str:
    if not isinstance(op, str) or squash(op) not in _OPS:
        raise ValueError(f"unknown op {quote(op)}; {suggest(op, MODELS)}")
    return _OPS[squash(op)]


def parse_problem(data: Mapping[str, Any]) -> Problem:
    """The descriptor that a dict's `op` names; a convolution if it has none."""
    op = data.get("op", "conv") if isinstance(data, Mapping) else getattr(data, "op", "conv")
    try:
        model = MODELS[_op_name(op)]
    except ValueError as error:
        raise ValidationError.from_exception_data(
            "Problem", [{"type": "value_error", "loc": ("op",), "input": op, "ctx": {"error": error}}]
        ) from None
    return model.model_validate(data)


def subnormal_mode(problem: Problem) -> Subnormals:
    """`implementation.subnormals`, or its default: every problem that may carry gradients keeps them."""
    how: Implementation = getattr(problem, "implementation", None) or Implementation()
    return how.subnormals or ("flush" if getattr(problem, "direction", None) is Direction.FORWARD else "keep")
