"""Compile, cache, load and launch kernels on AMD GPUs, NVIDIA GPUs and the host, and read users' arrays."""

from ckbuilder.backends.arrays import LIBRARIES, ForeignArrayFound, library_of
from ckbuilder.backends.cache import CacheInfo, cache_info, clear_cache
from ckbuilder.backends.code import CodeObject, Resources
from ckbuilder.backends.compilation import compile_kernel, compile_kernels, start_kernels
from ckbuilder.backends.device import Device, Function, Start
from ckbuilder.backends.discovery import current_device
from ckbuilder.backends.foreign import Importer
from ckbuilder.backends.host import CPU
from ckbuilder.backends.library import Array, Library
from ckbuilder.backends.streams import MAX_STREAMS, keep_for_graph, stream_handle
from ckbuilder.folders import cache_folder

__all__ = [
    "CPU",
    "LIBRARIES",
    "MAX_STREAMS",
    "Array",
    "CacheInfo",
    "CodeObject",
    "Device",
    "ForeignArrayFound",
    "Function",
    "Importer",
    "Library",
    "Resources",
    "Start",
    "cache_folder",
    "cache_info",
    "clear_cache",
    "compile_kernel",
    "compile_kernels",
    "current_device",
    "keep_for_graph",
    "library_of",
    "start_kernels",
    "stream_handle",
]
