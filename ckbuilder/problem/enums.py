"""Directions, data types, kinds of GEMM and layouts."""

from enum import StrEnum
from typing import Self

import numpy as np

from ckbuilder.elements import Element
from ckbuilder.errors import ArgumentError
from ckbuilder.problem.spelling import quote, squash


class _Choice(StrEnum):
    """An enum whose values may be spelt in any letter case, or by an alias."""

    def _aliases(self) -> list[str]:
        return []

    @classmethod
    def _missing_(cls, value: object) -> Self:
        if isinstance(value, str):
            for member in cls:
                if squash(value) in map(squash, [member.value, *member._aliases()]):
                    return member
        raise ArgumentError(f"expected one of {', '.join(cls)}; got {quote(value)}")


class Direction(_Choice):
    """Which of a convolution's three arrays is computed from the other two."""

    FORWARD = "forward"
    BACKWARD_DATA = "backward_data"
    BACKWARD_WEIGHT = "backward_weight"

    def _aliases(self) -> list[str]:
        return {
            "forward": "fwd fprop",
            "backward_data": "bwd_data dgrad",
            "backward_weight": "bwd_weight bwd_wei backward_weights wgrad wrw",
        }[self].split()


class DataType(_Choice):
    """The type of a problem's operands or result. `INT32` is for results only."""

    FP64 = "fp64"
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"
    BF8 = "bf8"
    INT8 = "int8"
    UINT8 = "uint8"
    INT32 = "int32"

    def _aliases(self) -> list[str]:
        return {
            "fp64": "f64 float64 double",
            "fp32": "f32 float32 float single",
            "fp16": "f16 float16 half half_t",
            "bf16": "bfloat16 bfp16 bhalf_t",
            "fp8": "f8 f8_t float8 e4m3 fp8_e4m3 float8_e4m3fn float8_e4m3fnuz",
            "bf8": "bf8_t bfp8 e5m2 fp8_e5m2 float8_e5m2 float8_e5m2fnuz",
            "int8": "i8 int8_t",
            "uint8": "u8 uint8_t",
            "int32": "i32 int32_t",
        }[self].split()

    @classmethod
    def _missing_(cls, value: object) -> Self:
        if isinstance(value, Element):
            value = value.value
        elif isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
            value = getattr(value, "__name__", None) or str(value)
        elif type(value).__module__ == "torch":
            value = str(value)
        return super()._missing_(value.removeprefix("torch.") if isinstance(value, str) else value)

    def element(self, fp8: Element) -> Element:
        """The stored type on a target whose e4m3 is `fp8`. Its e5m2 is of the same kind, OCP or FNUZ."""
        if self is DataType.BF8:
            return Element.BF8_FNUZ if fp8 is Element.FP8_FNUZ else Element.BF8_OCP
        return fp8 if self is DataType.FP8 else Element[self.name]


class Gemm(_Choice):
    """Which hardware multiplies: any, the matrix cores, RDNA's WMMA alone, or the vector units."""

    AUTO = "auto"
    XDL = "xdl"
    WMMA = "wmma"
    DL = "dl"


class Layout(_Choice):
    """The axes of an image as they are stored. With `G`, `C` counts one group's channels."""

    NWGC = "NWGC"
    NHWGC = "NHWGC"
    NDHWGC = "NDHWGC"
    GNWC = "GNWC"
    GNHWC = "GNHWC"
    GNDHWC = "GNDHWC"
    NGCW = "NGCW"
    NGCHW = "NGCHW"
    NGCDHW = "NGCDHW"
    NWC = "NWC"
    NHWC = "NHWC"
    NDHWC = "NDHWC"
    NCW = "NCW"
    NCHW = "NCHW"
    NCDHW = "NCDHW"

    def _aliases(self) -> list[str]:
        # CK names all three arrays at once; PyTorch calls a 1-D image's axis L.
        return [f"{self}_{self.weight}_{self.output}", *([self.replace("W", "L")] if self.rank == 1 else [])]

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return 3 if "D" in self else 2 if "H" in self else 1

    @property
    def has_groups(self) -> bool:
        return "G" in self

    @property
    def channels_first(self) -> bool:
        return not self.endswith("C")

    @property
    def output(self) -> str:
        """The letters of the forward result."""
        return self.replace("C", "K")

    @property
    def weight(self) -> str:
        """The letters of the weight, unless `weight_layout` says otherwise."""
        taps = "ZYX"[-self.rank :]
        return ("GK" if self.has_groups else "K") + (f"C{taps}" if self.channels_first else f"{taps}C")


def weight_layouts(rank: int) -> tuple[str, ...]:
    """Every value of `weight_layout` with this many spatial axes."""
    taps = "ZYX"[-rank:]
    return f"K{taps}C", f"KC{taps}", f"GK{taps}C", f"GKC{taps}", f"K{taps}GC"
