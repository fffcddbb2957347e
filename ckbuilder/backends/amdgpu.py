"""What an AMD code object says about itself."""

import re
import struct
from typing import Any

import msgpack

from ckbuilder.backends.code import Resources
from ckbuilder.errors import CompilerError

_NOTE_SECTION = 7
_METADATA_NOTE = 32


def metadata(binary: bytes, entry: str) -> dict[str, Any]:
    """A kernel's record in the ELF note: registers, LDS, launch bound, and its arguments' offsets and sizes."""
    table, stride, count = struct.unpack_from("<40xQ10xHH", binary)
    for section in range(count):
        kind, position, size = struct.unpack_from("<4xI16xQQ", binary, table + section * stride)
        end = position + size
        while kind == _NOTE_SECTION and position < end:
            owner_size, note_size, note_type = struct.unpack_from("<III", binary, position)
            start = position + 12 + (owner_size + 3) // 4 * 4
            position = start + (note_size + 3) // 4 * 4
            if note_type == _METADATA_NOTE:
                for record in msgpack.unpackb(binary[start : start + note_size])["amdhsa.kernels"]:
                    if record[".name"] == entry:
                        return dict(record)
    raise CompilerError(f"the code object has no kernel named {entry}")


def resources(binary: bytes, entry: str, log: str) -> Resources:
    """The occupancy is not in the metadata; `-Rpass-analysis=kernel-resource-usage` puts it in the log."""
    record = metadata(binary, entry)
    waves = re.findall(r"Occupancy \[waves/SIMD\]: (\d+)", log)
    return Resources(
        registers=record[".vgpr_count"],
        scalar_registers=record[".sgpr_count"],
        spills=record[".vgpr_spill_count"] + record[".sgpr_spill_count"],
        scratch_bytes=record[".private_segment_fixed_size"],
        shared_bytes=record[".group_segment_fixed_size"],
        waves_per_simd=int(waves[-1]) if waves else None,
    )
