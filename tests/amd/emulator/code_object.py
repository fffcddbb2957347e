"""A code object as the runtime loads it."""

import struct
from collections import namedtuple
from dataclasses import dataclass

import numpy as np

from amd.emulator.isa import Unsupported, bit
from ckbuilder.backends import amdgpu

Section = namedtuple("Section", "name kind flags address offset size link")
_SHT_RELA, _SHT_NOBITS, _SHT_DYNSYM = 4, 8, 11
_SHF_ALLOC = 2
_FETCH_BYTES = 16  # The decoder reads this far, even at the last instruction.

# The user SGPRs in order, with their counts. Bit i of `kernel_code_properties` says whether entry i is present.
_USER_SGPRS = {
    "private_segment_buffer": 4,
    "dispatch_ptr": 2,
    "queue_ptr": 2,
    "kernarg_segment_ptr": 2,
    "dispatch_id": 2,
    "flat_scratch_init": 2,
    "private_segment_size": 1,
}


@dataclass(frozen=True)
class LoadedKernel:
    image: np.ndarray
    entry: int
    """The address of the first instruction, which lies in `image`."""
    lds_bytes: int
    scratch_bytes: int
    pgm_rsrc2: int
    code_properties: int
    metadata: dict

    def kernarg_segment(self, parameters):
        """A kernel takes one struct. The runtime reads as many bytes as the code object says that it has."""
        argument, *others = self.metadata[".args"]
        if others:
            raise Unsupported(f"further arguments: {[each['.value_kind'] for each in others]}")
        if argument[".size"] > len(parameters):
            raise ValueError(f"the kernel takes {argument['.size']} bytes of parameters; got {len(parameters)}")
        return np.frombuffer(parameters[: argument[".size"]], np.uint8).copy()

    def user_sgprs(self, kernarg_address):
        values = {"kernarg_segment_ptr": kernarg_address, "private_segment_size": self.scratch_bytes}
        return [
            (values.get(name, 0) >> 32 * word) & 0xFFFFFFFF
            for position, (name, count) in enumerate(_USER_SGPRS.items())
            if bit(self.code_properties, position)
            for word in range(count)
        ]


def load(binary, entry):
    table, stride, count = struct.unpack_from("<40xQ10xHH", binary)
    sections = [Section(*struct.unpack_from("<IIQQQQI", binary, table + i * stride)) for i in range(count)]
    if any(each.kind == _SHT_RELA and each.size for each in sections):
        raise Unsupported("dynamic relocations")
    allocated = [each for each in sections if each.flags & _SHF_ALLOC]
    image = np.zeros(max(each.address + each.size for each in allocated) + _FETCH_BYTES, np.uint8)
    for each in allocated:
        if each.kind != _SHT_NOBITS:
            image[each.address : each.address + each.size] = np.frombuffer(binary, np.uint8, each.size, each.offset)

    metadata = amdgpu.metadata(binary, entry)
    descriptor = _symbols(binary, sections)[metadata[".symbol"]]
    lds_bytes, scratch_bytes, entry_offset, pgm_rsrc2, properties = struct.unpack_from("<II8xq28xIH", image, descriptor)
    entry_address = image.ctypes.data + descriptor + entry_offset
    return LoadedKernel(image, entry_address, lds_bytes, scratch_bytes, pgm_rsrc2, properties, metadata)


def _symbols(binary, sections):
    table = next(each for each in sections if each.kind == _SHT_DYNSYM)
    names = binary[sections[table.link].offset :]
    entries = struct.iter_unpack("<I4xQ8x", binary[table.offset : table.offset + table.size])
    return {names[start : names.index(0, start)].decode(): address for start, address in entries}
