"""Which device to use when no array says."""

import os
import sys
from contextlib import suppress
from importlib import import_module

from ckbuilder.backends import cuda, hip
from ckbuilder.backends.device import Device
from ckbuilder.backends.host import CPU


def _rocm_is_loaded() -> bool:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    return bool((torch and torch.version.hip) or (cupy and cupy.cuda.runtime.is_hip))


def current_device() -> Device:
    """This thread's current GPU, or else the CPU."""
    if os.path.exists("/dev/kfd"):
        # AMD's driver is here. The runtime has to be the one that the arrays' library brings.
        for name in ("torch", "cupy"):
            if not _rocm_is_loaded():
                with suppress(ImportError):
                    import_module(name)
    return (hip.current() if _rocm_is_loaded() else cuda.current()) or CPU
