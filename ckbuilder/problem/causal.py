"""The descriptor of the short causal convolution in state-space and linear-attention models."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from ckbuilder.limits import MAX_CAUSAL_TAPS, MAX_ELEMENTS
from ckbuilder.problem.enums import DataType, Layout
from ckbuilder.problem.fields import AnyCase, Model, Natural, Positive, spelt
from ckbuilder.problem.spelling import quote, squash, suggest

_ARRAYS = {
    "forward": ("bias", "seq_idx", "initial_states", "final_states", "conv_state", "cache_seqlens", "slots"),
    "backward": ("bias", "seq_idx", "initial_states", "dfinal_states", "dweight", "dbias", "dinitial_states"),
}
WRITTEN_ARRAYS = ("final_states", "conv_state", "dweight", "dbias", "dinitial_states")
STATE_ARRAYS = ("initial_states", "final_states", "conv_state", "dfinal_states", "dinitial_states")
INDEX_ARRAYS = ("seq_idx", "cache_seqlens", "slots")

_NEEDS = {"cache_seqlens": "conv_state", "slots": "conv_state", "dbias": "bias", "dinitial_states": "initial_states"}
_EXCLUDES = {"seq_idx": STATE_ARRAYS, "conv_state": ("initial_states", "final_states")}

_Op = BeforeValidator(lambda op: "causal_conv" if isinstance(op, str) and squash(op) == "causalconv" else op)
_Activation = BeforeValidator(lambda name: "silu" if name == "swish" else name)


class CausalConvDescriptor(Model):
    """A 1-D depthwise convolution in which each output sees its own position and the `filter_size - 1` before it.

    `arrays` names the further arrays that every call passes by keyword. Sizes left out come from the arrays.
    """

    op: Annotated[Literal["causal_conv"], _Op] = "causal_conv"
    direction: Annotated[Literal["forward", "backward"], AnyCase] = "forward"
    layout: Annotated[Layout, spelt(Layout)]
    dtype: Annotated[DataType, spelt(DataType)]
    activation: Annotated[Literal["silu"] | None, _Activation, AnyCase] = None
    arrays: tuple[str, ...] = ()
    batch: Natural | None = None
    channels: Positive | None = None
    input_size: Positive | None = None
    filter_size: Positive | None = None
    state_size: Positive | None = None
    """The positions that `conv_state` holds."""

    if TYPE_CHECKING:

        def __init__(self, *, layout: str, dtype: object, **fields: Any) -> None: ...

    @property
    def result_dtype(self) -> DataType:
        return self.dtype

    @field_validator("layout")
    @classmethod
    def _one_axis(cls, layout: Layout) -> Layout:
        if layout not in (Layout.NCW, Layout.NWC):
            raise ValueError(f"expected NCW or NWC; got {layout}")
        return layout

    @field_validator("dtype")
    @classmethod
    def _real(cls, dtype: DataType) -> DataType:
        if dtype not in (DataType.FP32, DataType.FP16, DataType.BF16):
            raise ValueError(f"expected fp32, fp16 or bf16; got {dtype}")
        return dtype

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        known = _ARRAYS[self.direction]
        for name in self.arrays:
            if name not in known:
                raise ValueError(f"arrays: the {self.direction} pass has no {quote(name)}; {suggest(name, known)}")
            if self.arrays.count(name) > 1:
                raise ValueError(f"arrays: {name} is named twice")
            if name in _NEEDS and _NEEDS[name] not in self.arrays:
                raise ValueError(f"arrays: {name} needs {_NEEDS[name]} too")
            if other := next((each for each in _EXCLUDES.get(name, ()) if each in self.arrays), None):
                raise ValueError(f"arrays: {name} does not go with {other}")
        if self.state_size and "conv_state" not in self.arrays:
            raise ValueError("state_size is that of conv_state, which arrays does not name")
        if self.filter_size and (reason := unfit_filter(self.filter_size, self.state_size)):
            raise ValueError(reason)
        elements = (self.batch or 1) * (self.channels or 1) * max(self.input_size or 1, self.state_size or 1)
        if elements > MAX_ELEMENTS:
            raise ValueError(f"expected at most 2**48 elements in an array; one would hold {elements}")
        return self


def unfit_filter(taps: int, state_size: int | None) -> str | None:
    if not 1 <= taps <= MAX_CAUSAL_TAPS:
        return (
            f"a causal convolution takes 1 to {MAX_CAUSAL_TAPS} taps; got {taps}. A longer filter is a depthwise "
            "convolution that is padded at one end"
        )
    if state_size is not None and state_size < taps - 1:
        return f"conv_state has to hold at least {taps - 1} positions for a filter of {taps}; got {state_size}"
    return None
