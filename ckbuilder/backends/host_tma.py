"""Tensor maps for the host's model of TMA, within the limits of `cuTensorMapEncodeTiled` and `...Im2col`."""

import struct
from collections.abc import Iterator, Sequence

from ckbuilder.elements import Element
from ckbuilder.errors import DeviceError
from ckbuilder.kernel import TensorMap

_MAX_RANK = 5
_CORNER_BITS = {3: 16, 4: 8, 5: 5}
"""In im2col mode, by the tensor's rank."""
_LAYOUT = struct.Struct("<Q 4Q 5Q 5H 5H 3h 3h 3B 2? 11x")
"""`TensorMapFields` in `kernel_src/arch/host/tma.hpp`, padded to 128 bytes."""


def _limits(tensor_map: TensorMap, address: int) -> Iterator[tuple[bool, str]]:
    """Whether each limit is kept, and its wording. Later ones take the earlier ones for granted."""
    rank, box, swizzle = len(tensor_map.extents), tensor_map.box, tensor_map.swizzle
    yield 1 <= rank <= _MAX_RANK, "1 to 5 axes"
    yield len(tensor_map.byte_strides) == rank - 1, "a stride for each axis but the first"
    yield len(tensor_map.steps) == rank, "a traversal stride for each axis"
    yield address % 16 == 0, "an address that is a multiple of 16"
    yield all(1 <= extent <= 2**32 for extent in tensor_map.extents), "extents of 1 to 2**32"
    yield all(stride % 16 == 0 for stride in tensor_map.byte_strides), "strides that are multiples of 16 bytes"
    yield all(0 <= stride < 2**40 for stride in tensor_map.byte_strides), "strides below 2**40 bytes"
    yield all(1 <= step <= 8 for step in tensor_map.steps), "traversal strides of 1 to 8"
    if tensor_map.corners is None:
        yield len(box) == rank and all(1 <= extent <= 256 for extent in box), "a box of 1 to 256 along each axis"
    else:
        yield rank in _CORNER_BITS, "3 to 5 axes in im2col mode"
        yield len(box) == 2 and 1 <= box[0] <= 256 and 1 <= box[1] <= 1024, "up to 256 channels of up to 1024 pixels"
        lower, upper = tensor_map.corners
        limit = 2 ** (_CORNER_BITS[rank] - 1)
        yield len(lower) == len(upper) == rank - 2, "corners with a coordinate for each spatial axis"
        yield all(-limit <= corner < limit for corner in (*lower, *upper)), f"corners of {-limit} to {limit - 1}"
        sides = zip(lower, upper, tensor_map.extents[1:-1], strict=True)
        yield all(low < extent + high for low, high, extent in sides), "a bounding box that is not empty"
    row_bytes = box[0] * tensor_map.element.bytes
    yield row_bytes % 16 == 0, "a box whose rows are multiples of 16 bytes"
    yield swizzle in (0, 32, 64, 128), "a swizzle of 0, 32, 64 or 128 bytes"
    yield not swizzle or row_bytes <= swizzle, "a box whose rows are no wider than the swizzle"


def _padded(values: Sequence[int], length: int, filler: int) -> tuple[int, ...]:
    return (*values, *[filler] * (length - len(values)))


def encode_tensor_map(tensor_map: TensorMap, address: int) -> bytes:
    """The descriptor's 128 bytes. Raises `DeviceError` for a map that NVIDIA's driver would refuse."""
    for is_kept, limit in _limits(tensor_map, address):
        if not is_kept:
            raise DeviceError(f"a tensor map needs {limit}; got {tensor_map} at {address:#x}")
    lower, upper = tensor_map.corners or ((), ())
    return _LAYOUT.pack(
        address,
        *_padded(tensor_map.byte_strides, _MAX_RANK - 1, 0),
        *_padded(tensor_map.extents, _MAX_RANK, 1),
        *_padded(tensor_map.box, _MAX_RANK, 1),
        *_padded(tensor_map.steps, _MAX_RANK, 1),
        *_padded(lower, _MAX_RANK - 2, 0),
        *_padded(upper, _MAX_RANK - 2, 0),
        len(tensor_map.extents),
        tensor_map.element.bytes,
        tensor_map.swizzle,
        tensor_map.corners is not None,
        tensor_map.element is Element.FP32,  # As on the GPU, a map of fp32 has the type TFLOAT32.
    )
