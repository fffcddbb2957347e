"""Which device to use when no array says."""

import os
import sys
from contextlib import suppress
from importlib import import_module

from ckbuilder.backends import cuda, hip
from ckbuilder.backends.device import Device
from ckbuilder.backends.host import CPU
from ckbuilder.errors import CkBuilderError


def _rocm_is_loaded() -> bool:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    return bool((torch and torch.version.hip) or (cupy and cupy.cuda.runtime.is_hip))


def _may_have_amd_gpu() -> bool:
    """/dev/kfd is AMD's driver. Under WSL2 every vendor's GPU is behind /dev/dxg."""
    return os.path.exists("/dev/kfd") or (os.path.exists("/dev/dxg") and cuda.current() is None)


def current_gpu() -> Device | None:
    """This thread's current GPU, if there is one. Raises, with the reason, if ckbuilder cannot use it."""
    if _may_have_amd_gpu():
        # The HIP runtime has to be the one that the arrays' library brings.
        for name in ("torch", "cupy"):
            if not _rocm_is_loaded():
                with suppress(ImportError, OSError):
                    import_module(name)
    gpu = hip.current() if _rocm_is_loaded() else cuda.current()
    if gpu is not None:
        _ = gpu.target  # This raises for an unsupported architecture.
    return gpu


def current_device() -> Device:
    """This thread's current GPU, or the CPU if there is none that ckbuilder can use.

    An unusable GPU must not stop work on the CPU. Arrays on that GPU get the reason, and so does `ckbuilder doctor`.
    """
    try:
        return current_gpu() or CPU
    except CkBuilderError:
        return CPU
