"""Arrays in all kinds of view, inside buffers whose other bytes are marked, in any array library."""

import math
from importlib import import_module

import numpy as np

from ckbuilder.reference import NumpyArrays

VIEWS = ("dense", "misaligned", "sliced", "padded", "stepped", "permuted", "reversed", "broadcast")
BAND = 4096
"""Bytes before and after each array."""

# NaN in the floating types, so that a stray load spoils the result; in the integer ones, an unlikely number.
_MARKS = {"float8_e4m3fnuz": 0x80, "float8_e5m2fnuz": 0x80, "int8": 0x83, "uint8": 0x83, "int32": 0x83}


def _arrange(shape, view, random):
    """Strides, the first element's offset and the elements spanned."""
    order, pitches, steps, start = list(range(len(shape))), list(shape), [1] * len(shape), 0
    axis = random.randrange(len(shape)) if shape else None
    if view == "misaligned" or (axis is None and view != "dense"):
        start = random.choice([1, 2, 3, 4])
    elif view == "sliced":
        pitches[axis] += random.choice([1, 3, 8, 64])
        pitches[-1] += random.choice([0, 0, 8])
    elif view == "padded":  # Rows start at multiples of 16 bytes, as the fast paths need, but may end anywhere.
        pitches[-1] = (shape[-1] // 64 + 1) * 64
    elif view == "stepped":
        steps[axis], pitches[axis] = 2, 2 * shape[axis]
    elif view == "permuted":
        random.shuffle(order)
    elif view == "reversed":
        steps = [-1 if each == axis or random.random() < 0.3 else 1 for each in order]
    elif view == "broadcast":
        steps[axis], pitches[axis] = 0, 1
    strides, span = [0] * len(shape), 1
    for each in reversed(order):
        strides[each], span = steps[each] * span, span * max(pitches[each], 1)
    lead = sum(-stride * max(size - 1, 0) for size, stride in zip(shape, strides, strict=True) if stride < 0)
    return strides, start + lead, start + span


class Guarded:
    """`array` is the view in the chosen library, and `values` what it held at first, in NumPy."""

    def __init__(self, values, view, library, random):
        self.library, self.dtype, self.shape, size = library, values.dtype, values.shape, values.itemsize
        self.strides, first, span = _arrange(values.shape, view, random)
        self.first, length = BAND // size + first, 2 * BAND + span * size
        raw = np.full(length + 64, _MARKS.get(values.dtype.name, 0xFF), np.uint8)
        self.initial = raw[-raw.ctypes.data % 64 :][:length].view(f"i{size}")
        self._view(self.initial)[...] = values.view(self.initial.dtype)
        self.values = self._view(self.initial).copy().view(self.dtype)
        self.buffer, self.array = self._upload()

    def _view(self, buffer):
        strides = [stride * buffer.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(buffer[self.first :], self.shape, strides)

    def _upload(self):
        if self.library == "numpy":
            buffer, self.initial = self.initial, self.initial.copy()
            return buffer, self._view(buffer).view(self.dtype)
        if self.library == "cupy":
            cupy = import_module("cupy")
            buffer, strides = cupy.asarray(self.initial), tuple(each * self.dtype.itemsize for each in self.strides)
            bits = cupy.ndarray(self.shape, buffer.dtype, buffer[self.first :].data, strides)
            return buffer, bits.view(self.dtype)
        torch = import_module("torch")
        buffer = torch.tensor(self.initial, device=self.library.removeprefix("torch:"))
        return buffer, buffer.view(getattr(torch, self.dtype.name)).as_strided(self.shape, self.strides, self.first)

    def read(self, name):
        """What the view holds now. Nothing around it may have changed."""
        now = download(self.buffer).copy()
        values = self._view(now).copy().view(self.dtype)
        self._view(now)[...] = self._view(self.initial)
        strays = np.flatnonzero(now != self.initial) - self.first
        assert not strays.size, f"{strays.size} elements outside {name} were written, from offset {strays[0]}"
        return values


def download(array):
    """A dense array of any library, in NumPy."""
    if isinstance(array, np.ndarray):
        return array
    if hasattr(array, "get"):
        dtype, bits = array.dtype, array.view(f"i{array.itemsize}").get()
    else:
        dtype = NumpyArrays().dtype(str(array.dtype).removeprefix("torch."))
        bits = array.view(getattr(import_module("torch"), f"int{8 * dtype.itemsize}")).cpu().numpy()
    return bits.view(dtype)


def same_bits(a, b):
    return a.shape == b.shape and (not math.prod(a.shape) or a.tobytes() == b.tobytes())
