"""NVIDIA GPUs, through the driver. Constants and structs are those of `cuda.h`."""

import ctypes
import struct
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p, pointer
from functools import cache, cached_property, partial
from operator import mul
from typing import Any

from ckbuilder.backends import cuda_versions
from ckbuilder.backends.code import CodeObject
from ckbuilder.backends.device import Function, Parameters, Start
from ckbuilder.backends.gpu import Calls, Gpu, grid
from ckbuilder.elements import Element
from ckbuilder.errors import DeviceError
from ckbuilder.kernel import Kernel, TensorMap
from ckbuilder.targets import Target

_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76
_MAX_DYNAMIC_SHARED_BYTES = 8
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_MAP_TYPES = {Element.INT32: 3, Element.FP16: 6, Element.BF16: 9, Element.FP32: 11}
"""CUtensorMapDataType; other elements are UINT8, which is 0. fp32 is TFLOAT32, so that TMA rounds it for the MMAs."""
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_MapSpace = ctypes.c_char * 192
"""Room for a tensor map's 128 bytes at a multiple of 64."""
_MAP_HEAD = struct.Struct("2Q")


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@cache
def _packer(code: str, count: int) -> Callable[..., bytes]:
    """Makes a C array of the type that `struct` knows by this code. Bytes are quicker to make than a ctypes array."""
    return struct.Struct(f"{count}{code}").pack


class _CudaFunction(Function):
    device: Gpu

    def __init__(self, kernel: Kernel, code: CodeObject, device: Gpu, handle: c_void_p) -> None:
        super().__init__(kernel, code, device)
        self._handle = handle
        device.call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED_BYTES, kernel.shared_bytes)
        attributes = []
        if kernel.cluster > 1:
            attributes.append(_LaunchAttribute(_CLUSTER_DIMENSION, 0, (kernel.cluster, 1, 1)))
        if kernel.overlaps:
            attributes.append(_LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,)))
        self._attributes = (_LaunchAttribute * len(attributes))(*attributes)
        self._config = _LaunchConfig((1, 1, 1), (kernel.threads, 1, 1), kernel.shared_bytes, 0, self._attributes)
        self._config.attribute_count = len(attributes)
        self._uneven_blocks = 0
        """Up to so many blocks leave room for another on every SM, and so could pile up on some."""
        if kernel.overlaps and kernel.is_long:
            occupancy, shared_bytes = c_int(), c_size_t(kernel.shared_bytes)
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            device.call(query, byref(occupancy), handle, kernel.threads, shared_bytes)
            self._uneven_blocks = (occupancy.value - 1) * device.target.multiprocessors

    def bind(self, blocks: int, parameters: Parameters, stream: int) -> Start:
        # The copy points to `_attributes`, which live as long as the device, like every loaded function.
        config = _LaunchConfig.from_buffer_copy(self._config)
        config.grid[0], config.grid[1] = grid(blocks)
        config.stream = stream
        # Blocks that start early fill whichever SMs the previous kernel leaves first. Others are dealt out in turn.
        if blocks <= self._uneven_blocks:
            config.attribute_count -= 1
        return partial(self.device.launch, byref(config), self._handle, byref(pointer(parameters)), None)


class _CudaDevice(Gpu):
    calls = Calls(
        get_current="cuCtxGetCurrent",
        set_current="cuCtxSetCurrent",
        exchange_capture_mode="cuThreadExchangeStreamCaptureMode",
        is_capturing="cuStreamIsCapturing",
        load_module="cuModuleLoadData",
        get_function="cuModuleGetFunction",
        launch="cuLaunchKernelEx",
        allocate_pinned="cuMemHostAlloc",
        upload="cuMemcpyHtoDAsync_v2",
        create_event="cuEventCreate",
        record_event="cuEventRecord",
        wait_event="cuStreamWaitEvent",
        synchronize_event="cuEventSynchronize",
        destroy_event="cuEventDestroy_v2",
        pointer_attribute="cuPointerGetAttribute",
    )

    def _query(self, name: str, *arguments: Any, kind: Any = c_int) -> int:
        """Call a getter that needs no context, so that listing kernels does not cost a context's memory."""
        answer = kind()
        self.check(name, getattr(self.library, name)(byref(answer), *arguments))
        return int(answer.value)

    @cached_property
    def context(self) -> int:
        """The primary context, which PyTorch and CuPy use too."""
        return self._query("cuDevicePrimaryCtxRetain", self._query("cuDeviceGet", self.index), kind=c_size_t)

    @cached_property
    def target(self) -> Target:
        major, minor, units = (
            self._query("cuDeviceGetAttribute", attribute, self._query("cuDeviceGet", self.index))
            for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MULTIPROCESSOR_COUNT)
        )
        return self._target_for(f"sm_{major}{minor}", units)

    def explain(self, status: int) -> str:
        text = c_char_p()
        self.library.cuGetErrorString(status, byref(text))
        return (text.value or b"unknown error").decode()

    def _load(self, kernel: Kernel, code: CodeObject) -> Function:
        cuda_versions.check_loadable(code.binary)
        return super()._load(kernel, code)

    def _function(self, kernel: Kernel, code: CodeObject, handle: c_void_p) -> Function:
        return _CudaFunction(kernel, code, self, handle)

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        extents, byte_strides, box, corners = tensor_map.sizes
        element, space, rank = tensor_map.element, _MapSpace(), len(extents)
        start = -ctypes.addressof(space) % 64
        words = _packer("I", rank)
        boxes: tuple[Any, ...]
        if corners is None:
            name, boxes = "cuTensorMapEncodeTiled", (words(*box),)
        else:
            corner = _packer("i", rank - 2)
            name, boxes = "cuTensorMapEncodeIm2col", (corner(*corners[0]), corner(*corners[1]), *box)
        longs = _packer("Q", rank)
        shape = _MAP_TYPES.get(element, 0), rank, c_void_p(address), longs(*extents), longs(*byte_strides, 0)
        options = _NO_INTERLEAVE, _SWIZZLES[tensor_map.swizzle], _PROMOTE_128_BYTES, _FILL_WITH_ZEROS
        self.call(name, byref(space, start), *shape, *boxes, words(*tensor_map.steps), *options)
        stored_address, flags = _MAP_HEAD.unpack_from(space, start)
        if stored_address != address:
            raise DeviceError(f"expected {name} to put the address first in its descriptor; got {stored_address:#x}")
        # Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB; CUTLASS clears it too.
        span = sum(map(mul, extents, (element.bytes, *byte_strides))) - sum(byte_strides)
        if span < 128 * 1024 and cuda_versions.require_driver() <= (13, 1):
            _MAP_HEAD.pack_into(space, start, address, flags & ~(1 << 21))
        return space.raw[start : start + 128]


@cache
def _driver() -> ctypes.CDLL | None:
    """The initialised driver, or None if it is missing or finds no GPU."""
    library = cuda_versions.driver_library()
    if library is None or library.cuInit(0):
        return None
    cuda_versions.require_driver()
    return library


_devices: dict[int, Gpu] = {}


def device(index: int) -> Gpu:
    library = _driver()
    if library is None:
        raise DeviceError("NVIDIA's driver (libcuda.so.1) is missing or finds no GPU: see what nvidia-smi says")
    return _devices.get(index) or _devices.setdefault(index, _CudaDevice("cuda", index, library))


def current() -> Gpu | None:
    """This thread's GPU, if there is any."""
    library = _driver()
    if library is None:
        return None
    context, index = c_void_p(), c_int()
    library.cuCtxGetCurrent(byref(context))
    if context:  # With none, the question would be an error that compute-sanitizer reports.
        library.cuCtxGetDevice(byref(index))
    return device(index.value)
