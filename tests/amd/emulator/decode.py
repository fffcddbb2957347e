"""From an instruction's bytes to a function that executes it on a wave."""

import ctypes
import re

from amd.emulator.isa import ENCODINGS, KernelFault, Unsupported, bits
from amd.emulator.lds import lds_access
from amd.emulator.matrix import matrix_product
from amd.emulator.memory import memory_access

_LONGEST = 16
_VOP3P = 0x1A7
# tinygrad's tables are CDNA3's and CDNA4's. These opcodes of gfx908 and gfx90a mean something else there.
_EARLY_MFMAS = {
    0x54: "V_MFMA_I32_32X32X8_I8",
    0x55: "V_MFMA_I32_16X16X16_I8",
    0x66: "V_MFMA_F32_32X32X8_BF16",
    0x67: "V_MFMA_F32_16X16X16_BF16",
    0x6C: "V_MFMA_F32_32X32X4_BF16",
    0x6D: "V_MFMA_F32_16X16X8_BF16",
}
_APERTURES = range(235, 239)  # The operand codes of the LDS's and the scratch's base and limit.


def _nothing(mnemonic, word, arch):
    return lambda wave: None


def _wait(mnemonic, word, arch):
    """Scalar loads complete at once, which is the worst case for the LDS accesses that share their counter."""
    match mnemonic:
        case "S_WAITCNT" if ENCODINGS[arch] == "cdna":
            counts = {"vmcnt": bits(word, 15, 14) << 4 | bits(word, 3, 0), "lgkmcnt": bits(word, 11, 8)}
        case "S_WAITCNT":
            counts = {"vmcnt": bits(word, 15, 10), "lgkmcnt": bits(word, 9, 4)}
        case "S_WAIT_LOADCNT":
            counts = {"vmcnt": bits(word, 5, 0)}
        case "S_WAIT_LOADCNT_DSCNT":
            counts = {"vmcnt": bits(word, 13, 8), "lgkmcnt": bits(word, 5, 0)}
        case "S_WAIT_DSCNT" | "S_WAIT_STORECNT_DSCNT":
            counts = {"lgkmcnt": bits(word, 5, 0)}
        case _:
            counts = {}

    def execute(wave):
        for counter, count in counts.items():
            wave.wait(counter, count)

    return execute


def _barrier(mnemonic, word, arch):
    """The dispatch loop makes the waves meet."""

    def execute(wave):
        if wave.in_flight["lgkmcnt"]:
            raise KernelFault("a barrier with LDS accesses in flight")

    return execute


def _get_pc(mnemonic, word, arch):
    first = bits(word, 22, 16)

    def execute(wave):
        wave.sgprs[first + 1], wave.sgprs[first] = divmod(wave.state.pc + 4, 1 << 32)

    return execute


# The first pattern that matches a mnemonic's start gives its handler. All other instructions are tinygrad's.
_HANDLERS = {
    # There are no caches to invalidate, and no time to spend.
    r"(BUFFER|GLOBAL)_(GL\d_INV|INV|WB)|S_(NOP|SETPRIO|CLAUSE|DELAY|SENDMSG$|SET_INST)|V_NOP": _nothing,
    r"S_WAIT": _wait,
    r"S_BARRIER": _barrier,
    r"S_GETPC_B64": _get_pc,
    r"V_(MFMA|WMMA|SMFMAC|SWMMAC)_": matrix_product,
    r"(BUFFER|GLOBAL|FLAT)_": memory_access,
    r"DS_(?!B?PERMUTE|SWIZZLE)": lds_access,
}


def _fuse_mad(word):
    """tinygrad lacks gfx90x's `v_mad_f32` and `v_mac_f32`, so `v_fma_f32` and `v_fmac_f32` stand in for them."""
    if bits(word, 31, 16) == 0xD1C1:
        return word ^ (0x1C1 ^ 0x1CB) << 16
    if bits(word, 31, 25) == 0x16:
        return word ^ (0x16 ^ 0x3B) << 25
    return word


def _by_tinygrad(alu, mnemonic, code, arch):
    """Refuses what tinygrad would get wrong in silence."""
    encoding = ENCODINGS[arch]
    if mnemonic.startswith("S_MOV_B") and code[0] in _APERTURES:
        raise Unsupported("a generic pointer to the LDS or to scratch")
    if arch == "gfx942" and re.match("V_CVT_.*(FP8|BF8)", mnemonic):
        raise Unsupported(f"{mnemonic}: tinygrad has only OCP's fp8, and gfx942's is FNUZ")
    if mnemonic == "S_TRAP":
        raise KernelFault("a trap")
    routine = alu.routine(code, encoding)
    if mnemonic.startswith("DS_"):
        counter = "lgkmcnt"
    elif mnemonic.startswith("SCRATCH_" if encoding == "cdna" else "SCRATCH_LOAD"):
        counter = "vmcnt"
    else:
        return routine

    def execute(wave):
        routine(wave)
        wave.issue(counter)  # It is complete already, but the counts of later waits include it.

    return execute


def decode(alu, pc, arch):
    """The mnemonic of the instruction at this address, and a function that executes it and moves the wave's PC."""
    word = int.from_bytes(ctypes.string_at(pc, _LONGEST), "little")
    if arch.startswith("gfx90"):
        word = _fuse_mad(word)
    if arch == "gfx950":  # tinygrad takes any 8 bytes before an f8f6f4 MFMA for the prefix that holds its scales.
        word = bits(word, 63, 0)
    code = word.to_bytes(_LONGEST, "little")
    if arch in ("gfx908", "gfx90a") and bits(word, 31, 23) == _VOP3P and bits(word, 22, 16) in _EARLY_MFMAS:
        mnemonic, size = _EARLY_MFMAS[bits(word, 22, 16)], 8
    else:
        mnemonic, size = alu.identify(code, ENCODINGS[arch])
    handler = next((each for pattern, each in _HANDLERS.items() if re.match(pattern, mnemonic)), None)
    if handler is None:
        return mnemonic, _by_tinygrad(alu, mnemonic, code, arch)
    operate = handler(mnemonic, word, arch)

    def execute(wave):
        operate(wave)
        wave.state.pc = pc + size

    return mnemonic, execute
