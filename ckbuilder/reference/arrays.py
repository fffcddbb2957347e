"""NumPy, CuPy and PyTorch behind one small interface, so that the reference runs where the arrays are."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np

from ckbuilder.elements import Element
from ckbuilder.errors import DeviceError
from ckbuilder.targets import Target

Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

_FP8_LARGEST = {Element.FP8_OCP: 448.0, Element.FP8_FNUZ: 240.0, Element.BF8_OCP: 57344.0, Element.BF8_FNUZ: 57344.0}


@cache
def _fp8_values(element: Element) -> Array:
    """The value of each of the 256 codes."""
    return np.arange(256, dtype=np.uint8).view(element.numpy).astype(np.float64)


class Arrays(ABC):
    """An array library on one device. `xp` is its module, for the functions that all three spell alike."""

    def __init__(self, xp: Any, on_gpu: bool) -> None:
        self.xp = xp
        self.on_gpu = on_gpu
        self.chunk = 2**25 if on_gpu else 2**20
        """The elements to work on at once."""

    @abstractmethod
    def dtype(self, name: str) -> Any: ...
    @abstractmethod
    def zeros(self, shape: Shape, dtype: str = "float64") -> Array: ...
    @abstractmethod
    def upload(self, values: Array) -> Array:
        """A NumPy array of a built-in type, on this device."""

    @abstractmethod
    def convert(self, array: Array, dtype: str) -> Array: ...
    @abstractmethod
    def permute(self, array: Array, order: Sequence[int]) -> Array: ...
    @abstractmethod
    def erf(self, array: Array) -> Array: ...
    @abstractmethod
    def normal_source(self, seed: int) -> Callable[[int], Array]:
        """A function that draws so many standard normal fp32 values."""

    def _narrow(self, values: Array, element: Element) -> Array:
        return self.convert(values, element.value)

    def _widen(self, array: Array, index: Any) -> Array:
        return self.convert(array[index], "float64")

    def scalar(self, value: float) -> Array:
        return self.zeros(()) + value

    def element(self, array: Array) -> Element:
        return Element(str(array.dtype).removeprefix("torch."))

    def load(self, array: Array, index: Any = ...) -> Array:
        """`array[index]` in float64."""
        element = self.element(array)
        if element in _FP8_LARGEST:  # As bytes: CuPy can do nothing else with them.
            codes = self.convert(array.view(self.dtype("uint8"))[index], "int64")
            return self.upload(_fp8_values(element))[codes.reshape(-1)].reshape(codes.shape)
        return self._widen(array, index)

    def store(self, values: Array, element: Element) -> Array:
        """Values rounded to nearest even. Integers and 8-bit floats saturate."""
        xp = self.xp
        if element.is_integer:
            limits = np.iinfo(element.value)
            whole = xp.round(xp.nan_to_num(self.convert(values, "float64")).clip(limits.min, limits.max))
            return self.convert(whole, element.value)
        if element is Element.FP64:
            return self.convert(values, "float64")
        values = self.convert(values, "float32")
        if element in _FP8_LARGEST:
            values = values.clip(-_FP8_LARGEST[element], _FP8_LARGEST[element])
        return self._narrow(values, element)

    def rounded(self, values: Array, element: Element) -> Array:
        """What `store` would keep, in float64."""
        return self.load(self.store(values, element))

    def rounded_once(self, values: Array, element: Element) -> Array:
        """As `rounded`, which goes by way of the nearest fp32, but as if straight from float64.

        Of the two fp32 numbers around a value, the odd one is never a tie of a narrower type.
        """
        if element.is_integer or element.bytes >= 4:
            return self.rounded(values, element)
        xp, nearest = self.xp, self.convert(values, "float32")
        towards = self.convert(xp.where(values > nearest, math.inf, -math.inf), "float32")
        is_kept = (nearest == values) | (nearest.view(self.dtype("int32")) % 2 == 1)
        return self.rounded(xp.where(is_kept, nearest, xp.nextafter(nearest, towards)), element)

    def filled(self, shape: Shape, element: Element, values: Callable[[int], Array]) -> Array:
        """A new array, filled a chunk at a time from `values(count)`, which may also return one number for all."""
        size, bits = math.prod(shape), f"int{8 * element.bytes}"
        array = self.zeros((size,), bits)
        for start in range(0, size, self.chunk):
            stored = self.store(values(min(self.chunk, size - start)), element)
            array[start : start + self.chunk] = stored.view(self.dtype(bits))
        return array.reshape(shape).view(self.dtype(element.value))


class NumpyArrays(Arrays):
    """NumPy. Small floats are converted by their bits, which works in CuPy too."""

    def __init__(self) -> None:
        super().__init__(np, on_gpu=False)

    def dtype(self, name: str) -> Any:
        return np.dtype(name) if hasattr(np, name) else Element(name).numpy

    def zeros(self, shape: Shape, dtype: str = "float64") -> Array:
        return self.xp.zeros(shape, dtype)

    def upload(self, values: Array) -> Array:
        return self.xp.asarray(values)

    def convert(self, array: Array, dtype: str) -> Array:
        return self.xp.asarray(array).astype(dtype, copy=False)

    def permute(self, array: Array, order: Sequence[int]) -> Array:
        return array.transpose(tuple(order))

    def erf(self, array: Array) -> Array:
        return np.vectorize(math.erf, otypes=[np.float64])(array)

    def normal_source(self, seed: int) -> Callable[[int], Array]:
        generator = np.random.default_rng(seed)
        return lambda count: generator.standard_normal(count, dtype=np.float32)

    def _widen(self, array: Array, index: Any) -> Array:
        if self.element(array) is not Element.BF16:
            return super()._widen(array, index)
        bits = self.convert(array.view(np.uint16)[index], "uint32") << 16
        return self.convert(self.convert(bits, "uint32").view(np.float32), "float64")

    def _narrow(self, values: Array, element: Element) -> Array:
        xp = self.xp
        if element is Element.BF16:
            bits = self.convert(values.view(np.uint32), "int64")
            codes = xp.where(xp.isnan(values), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        elif element in _FP8_LARGEST:
            table = _fp8_values(element)
            steps = table[:128][np.isfinite(table[:128])]
            halfway = self.upload(((steps[:-1] + steps[1:]) / 2).astype(np.float32))
            below, above = (xp.searchsorted(halfway, xp.abs(values), side=side) for side in ("left", "right"))
            codes = xp.where(below % 2 == 1, above, below)
            codes = xp.where((values < 0) & (codes > 0), codes + 128, codes)
            codes = xp.where(xp.isnan(values), int(np.isnan(table).argmax()), codes)
        else:
            return super()._narrow(values, element)
        return self.convert(codes, f"uint{8 * element.bytes}").view(self.dtype(element.value))


class CupyArrays(NumpyArrays):
    """CuPy, on its current device."""

    def __init__(self) -> None:
        Arrays.__init__(self, import_module("cupy"), on_gpu=True)

    def erf(self, array: Array) -> Array:
        return import_module("cupyx.scipy.special").erf(array)

    def normal_source(self, seed: int) -> Callable[[int], Array]:
        generator = self.xp.random.RandomState(seed)
        return lambda count: generator.standard_normal(count, dtype=np.float32)


class TorchArrays(Arrays):
    """PyTorch, on `cpu` or `cuda` (which is also its name for AMD's GPUs)."""

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(import_module("torch"), on_gpu=device != "cpu")
        self.device = device

    def dtype(self, name: str) -> Any:
        return getattr(self.xp, name)

    def zeros(self, shape: Shape, dtype: str = "float64") -> Array:
        return self.xp.zeros(shape, dtype=self.dtype(dtype), device=self.device)

    def upload(self, values: Array) -> Array:
        return self.xp.tensor(values, device=self.device)

    def convert(self, array: Array, dtype: str) -> Array:
        return array.to(self.dtype(dtype))

    def permute(self, array: Array, order: Sequence[int]) -> Array:
        return array.permute(tuple(order))

    def erf(self, array: Array) -> Array:
        return self.xp.erf(array)

    def normal_source(self, seed: int) -> Callable[[int], Array]:
        generator = self.xp.Generator(self.device).manual_seed(seed)
        return lambda count: self.xp.randn(count, generator=generator, device=self.device, dtype=self.xp.float32)


def arrays_for(target: Target) -> Arrays:
    """An installed library whose arrays this target's kernels can run on."""
    if target.on_host:
        return NumpyArrays()
    if find_spec("torch") and import_module("torch").cuda.is_available():
        return TorchArrays("cuda")
    if find_spec("cupy") and import_module("cupy").is_available():
        return CupyArrays()
    model = f"host:{target.arch}" if target.compiler == "amdgpu" or target.has_wgmma else "host"
    raise DeviceError(
        f"target: running on {target.name} needs that GPU, and PyTorch or CuPy built for it; found neither. "
        f"The target {model!r} runs on the CPU."
    )
