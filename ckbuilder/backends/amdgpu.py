"""What an AMD code object says about itself."""

import re
import struct
from collections.abc import Sequence
from typing import Any

import msgpack

from ckbuilder.backends.code import Resources
from ckbuilder.errors import CompilerError

_NOTE_SECTION = 7
_METADATA_NOTE = 32
# Bytes that a load moves, by the first of these that its name holds.
_WIDTHS = {"x4|b128": 16, "x3|b96": 12, "x2|b64": 8, "byte|[uib]8": 1, "short|[uib]16": 2, "": 4}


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


def _main_loop(instructions: Sequence[tuple[int, str]]) -> dict[str, int]:
    """The figures of the shortest loop that holds a barrier and a global load; none if there is no such loop."""
    loops = []
    for end, text in instructions:
        # A branch counts words from the next instruction, in 16 bits.
        if (branch := re.match(r"s_c?branch\w* (\d+)", text)) and int(branch[1]) >= 2**15:
            start = end + 4 + 4 * (int(branch[1]) - 2**16)
            loops.append([text.split()[0] for at, text in instructions if start <= at <= end])
    for names in sorted(loops, key=len):
        loads = [name for name in names if re.match("(buffer|global)_load", name)]
        if loads and any(name.startswith("s_barrier") for name in names):
            matrix = sum(name.startswith(("v_mfma", "v_wmma")) for name in names)
            return {
                "loop_matrix_instructions": matrix,
                "loop_vector_instructions": sum(name.startswith("v_") for name in names) - matrix,
                "loop_load_bytes": min(next(n for x, n in _WIDTHS.items() if re.search(x, name)) for name in loads),
                # There is no integer divider: the compiler starts from a float's reciprocal.
                "loop_divisions": sum(name.startswith("v_rcp") for name in names),
            }
    return {}


def resources(binary: bytes, entry: str, log: str, instructions: Sequence[tuple[int, str]] = ()) -> Resources:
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
        **_main_loop(instructions),
    )
