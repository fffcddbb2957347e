"""Global memory, and the global, flat and raw buffer instructions that load and store it."""

import ctypes
import re
from typing import NamedTuple

import numpy as np

from amd.emulator.isa import ENCODINGS, KernelFault, Unsupported, bit, bits, signed_bits
from amd.emulator.wave import ACCESS_BYTES, stored_bytes, write_loaded

_MNEMONIC = re.compile(
    rf"(GLOBAL|FLAT|BUFFER)_(LOAD|STORE)_(?:LDS_|D16_(?:HI_)?)?({'|'.join(ACCESS_BYTES)})(?:_D16(?:_HI)?)?"
)
# The last word of a raw buffer's descriptor. With another, the hardware may check the range in another way.
_RAW_BUFFER = {"cdna": 0x00020000, "rdna3": 0x31004000, "rdna4": 0x31004000}
_M0 = 124  # CDNA's operand code of that register.


class Memory:
    """The dense arrays that a kernel may touch, in place: a device address is a host address."""

    def __init__(self, arrays):
        spans = sorted((each.ctypes.data, each.ctypes.data + each.nbytes) for each in arrays if each.size)
        self._starts, self._ends = np.array(spans).T
        # This spans the gaps between the arrays too, so every access goes through `_index`.
        span = ctypes.c_uint8 * int(self._ends.max() - self._starts[0])
        self._bytes = np.frombuffer(span.from_address(int(self._starts[0])), np.uint8)

    def read(self, addresses, size):
        return self._bytes[self._index(addresses, size)]

    def write(self, addresses, data):
        self._bytes[self._index(addresses, data.shape[-1])] = data

    def _index(self, addresses, size):
        arrays = np.maximum(np.searchsorted(self._starts, addresses, "right") - 1, 0)
        starts, ends = self._starts[arrays], self._ends[arrays]
        is_outside = (addresses < starts) | (addresses + size > ends)
        if is_outside.any():
            i = is_outside.argmax()
            offset, length = addresses[i] - starts[i], ends[i] - starts[i]
            raise KernelFault(f"an access outside the arrays, at offset {offset} of one of {length} bytes")
        return (addresses - self._starts[0])[:, None] + np.arange(size)


class _Fields(NamedTuple):
    vaddr: int
    vdata: int
    """The first register that is stored, or loaded."""
    scalar: int
    """A buffer's `soffset`, or a global access's `saddr`."""
    offset: int
    descriptor: int = 0
    offen: int = 0
    is_raw: bool = True
    """Whether a buffer access has no index."""
    to_lds: bool = False


def _buffer_fields(word, encoding):
    if encoding == "rdna4":
        operands = bits(word, 71, 64), bits(word, 39, 32), bits(word, 6, 0), signed_bits(word, 95, 72)
        return _Fields(*operands, descriptor=bits(word, 49, 41), offen=bit(word, 62), is_raw=not bit(word, 63))
    operands = bits(word, 39, 32), bits(word, 47, 40), bits(word, 63, 56), bits(word, 11, 0)
    if encoding == "rdna3":
        offen, is_raw, to_lds = bit(word, 54), not bit(word, 55), False
    else:
        offen, is_raw, to_lds = bit(word, 12), not bit(word, 13), bool(bit(word, 16))
    return _Fields(*operands, descriptor=4 * bits(word, 52, 48), offen=offen, is_raw=is_raw, to_lds=to_lds)


def _global_fields(word, encoding, is_load):
    if encoding == "rdna4":
        vdata = bits(word, 39, 32) if is_load else bits(word, 62, 55)
        return _Fields(bits(word, 71, 64), vdata, bits(word, 6, 0), signed_bits(word, 95, 72))
    vdata = bits(word, 63, 56) if is_load else bits(word, 47, 40)
    return _Fields(bits(word, 39, 32), vdata, bits(word, 54, 48), signed_bits(word, 12, 0))


def _start_dma(wave, lanes, offset, loaded):
    """A load to the LDS may land at any time until it is waited for, so until then its destination is NaN."""
    index = (int(wave.sgprs[_M0]) + offset + loaded.shape[1] * lanes)[:, None] + np.arange(loaded.shape[1])
    if lanes.size and index.max() >= wave.lds.size:
        raise KernelFault(f"a load to offset {index.max()} of {wave.lds.size} bytes of LDS")
    wave.lds[index] = 0xFF
    wave.issue("vmcnt", lambda: wave.lds.put(index, loaded))


def memory_access(mnemonic, word, arch):
    if not (found := _MNEMONIC.fullmatch(mnemonic)):
        raise Unsupported(mnemonic)
    space, is_load, size, encoding = found[1], found[2] == "LOAD", ACCESS_BYTES[found[3]], ENCODINGS[arch]
    fields = _buffer_fields(word, encoding) if space == "BUFFER" else _global_fields(word, encoding, is_load)
    to_lds = fields.to_lds or "_LDS_" in mnemonic
    if not fields.is_raw or (to_lds and (arch, size, is_load) != ("gfx950", 16, True)):
        raise Unsupported(f"{mnemonic} with an index, or straight to the LDS but not gfx950's of 16 bytes")
    dwords, unit = -(-size // 4), min(size, 4)
    dword_offsets = fields.offset + 4 * np.arange(dwords)
    has_scalar = space != "FLAT" and fields.scalar != (127 if encoding == "cdna" else 124)
    uses_agprs = encoding == "cdna" and bit(word, 55)

    def buffer_addresses(wave, lanes):
        base = wave.sgpr_pair(fields.descriptor)
        num_records, flags = map(int, wave.sgprs[fields.descriptor + 2 : fields.descriptor + 4])
        if base >> 48 or flags != _RAW_BUFFER[encoding]:
            raise Unsupported(f"a buffer that is not raw: its descriptor has {base:#x} and {flags:#x}")
        offsets = ((wave.vgprs[fields.vaddr, lanes] * fields.offen)[:, None] + dword_offsets) & 0xFFFFFFFF
        soffset = int(wave.sgprs[fields.scalar]) if has_scalar else 0
        in_range = offsets + unit <= num_records  # Each dword is checked on its own.
        if (in_range & (offsets + soffset + unit > num_records)).any():
            raise Unsupported("an access that leaves its buffer only through soffset")
        return base + soffset + offsets, in_range

    def global_addresses(wave, lanes):
        low = wave.vgprs[fields.vaddr, lanes].astype(np.int64)
        if has_scalar:
            base = wave.sgpr_pair(fields.scalar)
        else:
            base = wave.vgprs[fields.vaddr + 1, lanes].astype(np.int64) << 32
        addresses = (base + low)[:, None] + dword_offsets
        return addresses, np.ones(addresses.shape, bool)

    def execute(wave):
        lanes = wave.active_lanes()
        registers = (wave.agprs if uses_agprs else wave.vgprs)[fields.vdata : fields.vdata + dwords]
        addresses, in_range = (buffer_addresses if space == "BUFFER" else global_addresses)(wave, lanes)
        if is_load:
            loaded = np.zeros((len(lanes), dwords, unit), np.uint8)
            loaded[in_range] = wave.memory.read(addresses[in_range], unit)
            if to_lds:
                _start_dma(wave, lanes, fields.offset, loaded.reshape(-1, size))
            else:
                wave.issue("vmcnt", lambda: write_loaded(registers, lanes, mnemonic, loaded))
        else:
            wave.memory.write(addresses[in_range], stored_bytes(registers, lanes, mnemonic, size)[in_range])
            if encoding == "cdna":  # RDNA counts stores apart from loads.
                wave.issue("vmcnt")

    return execute
