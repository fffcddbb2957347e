"""The element types that arrays can hold."""

from enum import Enum
from importlib import import_module
from typing import Any

import numpy as np


class Element(Enum):
    """A stored type. Unlike a descriptor's `fp8` and `bf8`, it tells the OCP and FNUZ formats apart.

    The value is the type's name in NumPy (with `ml_dtypes`) and in PyTorch.
    """

    FP64 = "float64"
    FP32 = "float32"
    FP16 = "float16"
    BF16 = "bfloat16"
    FP8_OCP = "float8_e4m3fn"
    FP8_FNUZ = "float8_e4m3fnuz"
    BF8_OCP = "float8_e5m2"
    BF8_FNUZ = "float8_e5m2fnuz"
    INT8 = "int8"
    UINT8 = "uint8"
    INT32 = "int32"
    INT64 = "int64"
    """It is for indices alone."""

    @property
    def bytes(self) -> int:
        return _BYTES[self]

    @property
    def is_integer(self) -> bool:
        return self in (Element.INT8, Element.UINT8, Element.INT32, Element.INT64)

    @property
    def is_float8(self) -> bool:
        return self.bytes == 1 and not self.is_integer

    @property
    def real(self) -> "Element":
        """The type of the floating-point arithmetic in a problem whose operands are of this type."""
        return Element.FP64 if self is Element.FP64 else Element.FP32

    @property
    def accumulator(self) -> "Element":
        """The type of such a problem's sums."""
        return Element.INT32 if self.is_integer else self.real

    @property
    def numpy(self) -> np.dtype[Any]:
        """`ml_dtypes` is slow to import, so only its own types pay for it."""
        kind: type = getattr(np, self.value, None) or getattr(import_module("ml_dtypes"), self.value)
        return np.dtype(kind)

    @property
    def limits(self) -> Any:
        """A floating-point type's `finfo`."""
        return import_module("ml_dtypes").finfo(self.numpy)

    @property
    def cpp(self) -> str:
        """The type's name in `kernel_src/core/numbers.hpp`."""
        return self.name.lower()


_BYTES = {
    Element.FP64: 8,
    Element.FP32: 4,
    Element.FP16: 2,
    Element.BF16: 2,
    Element.FP8_OCP: 1,
    Element.FP8_FNUZ: 1,
    Element.BF8_OCP: 1,
    Element.BF8_FNUZ: 1,
    Element.INT8: 1,
    Element.UINT8: 1,
    Element.INT32: 4,
    Element.INT64: 8,
}
