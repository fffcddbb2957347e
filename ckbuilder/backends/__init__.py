"""Compile, cache, load and launch kernels on AMD GPUs, NVIDIA GPUs and the host, and read users' arrays."""

from ckbuilder.backends.arrays import LIBRARIES, adopt, library_of, stream_handle
from ckbuilder.backends.cache import CacheInfo, cache_folder, cache_info, clear_cache
from ckbuilder.backends.code import CodeObject, Resources
from ckbuilder.backends.compilation import compile_kernel, compile_kernels
from ckbuilder.backends.device import Device, Function, Start
from ckbuilder.backends.discovery import current_device
from ckbuilder.backends.host import CPU
from ckbuilder.backends.library import Array, Library

__all__ = [
    "CPU",
    "LIBRARIES",
    "Array",
    "CacheInfo",
    "CodeObject",
    "Device",
    "Function",
    "Library",
    "Resources",
    "Start",
    "adopt",
    "cache_folder",
    "cache_info",
    "clear_cache",
    "compile_kernel",
    "compile_kernels",
    "current_device",
    "library_of",
    "stream_handle",
]
