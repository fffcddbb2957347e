"""AMD GPUs, through the HIP runtime that PyTorch or CuPy has loaded."""

import ctypes
import struct
from ctypes import byref, c_char_p, c_int, c_void_p, pointer
from functools import cache, cached_property, partial
from pathlib import Path

from ckbuilder.backends.code import CodeObject
from ckbuilder.backends.device import Function, Parameters, Start
from ckbuilder.backends.gpu import Calls, Gpu, grid
from ckbuilder.errors import DeviceError
from ckbuilder.kernel import Kernel
from ckbuilder.targets import Target

# multiProcessorCount and gcnArchName in hipDeviceProp_tR0600, whose layout is fixed since ROCm 6.0.
_PROPERTIES = struct.Struct("<388xi768x256s56x")


class _HipFunction(Function):
    device: Gpu

    def __init__(self, kernel: Kernel, code: CodeObject, device: Gpu, handle: c_void_p) -> None:
        super().__init__(kernel, code, device)
        self._handle = handle

    def bind(self, blocks: int, parameters: Parameters, stream: int) -> Start:
        shape = *grid(blocks), 1, self.kernel.threads, 1, 1, 0  # LDS is static in the code object: none is asked for.
        return partial(self.device.launch, self._handle, *shape, c_void_p(stream), byref(pointer(parameters)), None)


class _HipDevice(Gpu):
    # The current device is an int where CUDA has a pointer. Both travel as the low bytes of a size_t.
    calls = Calls(
        get_current="hipGetDevice",
        set_current="hipSetDevice",
        exchange_capture_mode="hipThreadExchangeStreamCaptureMode",
        is_capturing="hipStreamIsCapturing",
        load_module="hipModuleLoadData",
        get_function="hipModuleGetFunction",
        launch="hipModuleLaunchKernel",
        allocate_pinned="hipHostMalloc",
        upload="hipMemcpyHtoDAsync",
        create_event="hipEventCreateWithFlags",
        record_event="hipEventRecord",
        wait_event="hipStreamWaitEvent",
        synchronize_event="hipEventSynchronize",
        destroy_event="hipEventDestroy",
        pointer_attribute="hipPointerGetAttribute",
    )

    @cached_property
    def context(self) -> int:
        return self.index

    @cached_property
    def target(self) -> Target:
        properties = ctypes.create_string_buffer(_PROPERTIES.size)
        self.call("hipGetDevicePropertiesR0600", properties, self.index)
        units, name = _PROPERTIES.unpack(properties.raw)
        return self._target_for(name.partition(b"\0")[0].decode(), units)

    def explain(self, status: int) -> str:
        self.library.hipGetLastError()  # Clears the error, which the arrays' library would otherwise report.
        self.library.hipGetErrorString.restype = c_char_p
        return str(self.library.hipGetErrorString(status).decode())

    def _function(self, kernel: Kernel, code: CodeObject, handle: c_void_p) -> Function:
        return _HipFunction(kernel, code, self, handle)


@cache
def _runtime() -> ctypes.CDLL:
    """The HIP runtime that is already loaded. A second copy would not know the streams of the arrays' library."""
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text(errors="replace").splitlines())
    paths = sorted({path for path in mapped if path.rpartition("/")[2].startswith("libamdhip64.so")})
    if len(paths) != 1:
        raise DeviceError(
            f"expected one HIP runtime (libamdhip64.so) in this process; got {paths}. "
            "If PyTorch and CuPy each bring one, import torch first"
        )
    library = ctypes.CDLL(paths[0])
    if not hasattr(library, "hipGetDevicePropertiesR0600"):
        raise DeviceError(f"{paths[0]} is older than ROCm 6.0: install a PyTorch or CuPy built for a newer ROCm")
    return library


_devices: dict[int, Gpu] = {}


def device(index: int) -> Gpu:
    return _devices.get(index) or _devices.setdefault(index, _HipDevice("hip", index, _runtime()))


def current() -> Gpu | None:
    """This thread's GPU, if there is any."""
    index = c_int()
    return None if _runtime().hipGetDevice(byref(index)) else device(index.value)
