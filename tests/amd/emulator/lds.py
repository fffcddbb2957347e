"""Reads and writes of the LDS. Only the transposed reads need alignment under ROCm."""

import re

import numpy as np

from amd.emulator.isa import ENCODINGS, KernelFault, Unsupported, bit, bits
from amd.emulator.wave import ACCESS_BYTES, stored_bytes, write_loaded

_MNEMONIC = re.compile(
    r"DS_(READ|LOAD|WRITE|STORE)(2|_2ADDR)?(ST64|_STRIDE64)?_([BIU]\d+)(?:_D16(?:_HI)?|_TR_B(8|16))?"
)


def _transposed(loaded, element_bytes):
    """Lane l of 16 takes element l % n from lanes l / n, l / n + 16 / n and so on, where a lane has read n elements."""
    count = 8 // element_bytes
    lane = np.arange(len(loaded))[:, None]
    source = lane // 16 * 16 + lane % 16 // count + 16 // count * np.arange(count)
    return loaded.reshape(-1, count, element_bytes)[source, lane % count].reshape(loaded.shape)


def lds_access(mnemonic, word, arch):
    if not (found := _MNEMONIC.fullmatch(mnemonic)):
        raise Unsupported(mnemonic)
    action, is_pair, is_stride64, element, transposed_bits = found.groups()
    size = ACCESS_BYTES[element]
    dwords, unit = -(-size // 4), min(size, 4)
    if is_pair:
        offsets = [bits(word, low + 7, low) * size * (64 if is_stride64 else 1) for low in (0, 8)]
    else:
        offsets = [bits(word, 15, 0)]
    dword_offsets = np.add.outer(offsets, 4 * np.arange(dwords)).ravel()
    vaddr, data0, data1, vdst = (bits(word, low + 7, low) for low in (32, 40, 48, 56))
    sources = [first + i for first in (data0, data1)[: len(offsets)] for i in range(dwords)]
    uses_agprs = ENCODINGS[arch] == "cdna" and bit(word, 25)

    def execute(wave):
        lanes = wave.active_lanes()
        registers = wave.agprs if uses_agprs else wave.vgprs
        addresses = (wave.vgprs[vaddr, lanes][:, None] + dword_offsets) & 0xFFFFFFFF
        if lanes.size and addresses.max() + unit > wave.lds.size:
            raise KernelFault(f"an access at offset {addresses.max()} of {wave.lds.size} bytes of LDS")
        index = addresses[..., None] + np.arange(unit)
        if action in ("READ", "LOAD"):
            loaded, destination = wave.lds[index], registers[vdst : vdst + len(dword_offsets)]
            if transposed_bits:
                if len(lanes) != wave.size or (addresses[:, 0] % 8).any():
                    raise KernelFault("a transposed read is misaligned, or has inactive lanes")
                loaded = _transposed(loaded, int(transposed_bits) // 8)
            wave.issue("lgkmcnt", lambda: write_loaded(destination, lanes, mnemonic, loaded))
        else:
            wave.lds[index] = stored_bytes(registers[sources], lanes, mnemonic, size)
            wave.issue("lgkmcnt")

    return execute
