"""Which releases of NVIDIA's driver and of NVRTC work, alone and together.

A driver loads cubins from any NVRTC of its own major release or an earlier one.
"""

import ctypes
import re
from functools import cache
from typing import TypeAlias

from ckbuilder.errors import DeviceError

Version: TypeAlias = tuple[int, int]

MIN_DRIVER = (12, 0)
"""The first with tensor maps. NVIDIA numbers it 525."""
MIN_NVRTC = (12, 4)
"""The first with `mma.sync` for fp8."""

_ELF_ABI_VERSION, _ELF_VERSION = 8, 20
"""The offsets of these fields in a cubin."""


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


@cache
def driver_library() -> ctypes.CDLL | None:
    """The driver, if one is installed. Loading it does not initialise it, so the process may still fork."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver_version() -> Version | None:
    """The CUDA release that the driver supports, as nvidia-smi shows it. None if there is no driver."""
    library, number = driver_library(), ctypes.c_int()
    if library is None or library.cuDriverGetVersion(ctypes.byref(number)):
        return None
    return number.value // 1000, number.value % 1000 // 10


def require_driver() -> Version:
    """The driver's CUDA release. Raises if it is too old."""
    version = driver_version() or (0, 0)
    if version < MIN_DRIVER:
        raise DeviceError(
            f"NVIDIA's driver supports CUDA {dotted(version)}, and ckbuilder needs {dotted(MIN_DRIVER)}: "
            "update the driver to 525 or later"
        )
    return version


def compiler_version(binary: bytes) -> Version | None:
    """The release of NVRTC that made this cubin or PTX."""
    if binary.startswith(b"\x7fELF") and binary[_ELF_ABI_VERSION] == 7:
        # This older format names no release in its notes, but has it in place of the ELF version: 129 is 12.9.
        return divmod(binary[_ELF_VERSION], 10)
    found = re.search(rb"Cuda compilation tools, release (\d+)\.(\d+)", binary)
    return (int(found[1]), int(found[2])) if found else None


def check_loadable(binary: bytes) -> None:
    """Raise if the driver is too old for this code. The driver itself would only call the image invalid."""
    compiler, driver = compiler_version(binary), require_driver()
    if compiler is not None and compiler[0] > driver[0]:
        raise DeviceError(
            f"this kernel was compiled by NVRTC {dotted(compiler)}, and NVIDIA's driver supports only CUDA "
            f"{dotted(driver)}: update the driver, or `pip install nvidia-cuda-nvrtc-cu12`. A bundle has to be "
            "compiled again, with that NVRTC"
        )
