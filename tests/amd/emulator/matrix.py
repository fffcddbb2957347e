"""MFMA and WMMA. The products are summed in float64, and the result is rounded once."""

import re

import ml_dtypes
import numpy as np

from amd.emulator.isa import ENCODINGS, KernelFault, Unsupported, bit, bits

_MNEMONIC = re.compile(
    r"V_(?:MFMA|WMMA)_([FI]32|F64)_(16|32)X\2X(\d+)_(F64|F32|XF32|F16|BF16|I8|IU8|FP8|BF8|F8F6F4)(?:_\4)?"
)
_TYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "XF32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP8": ml_dtypes.float8_e4m3fn,
    "BF8": ml_dtypes.float8_e5m2,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}
_GFX942_TYPES = _TYPES | {"FP8": ml_dtypes.float8_e4m3fnuz, "BF8": ml_dtypes.float8_e5m2fnuz}
_XF32_MASK = 0xFFFFE000  # The fraction is truncated to 10 bits.
_ZERO = 128  # The operand code of that constant.
_FIRST_VGPR = 256  # Lower operand codes are scalar registers and constants.


def lane_layout(encoding, size, depth, element_bytes):
    """The k of A's and B's elements, as [lane, element]; and the row of C's and D's, as [lane, result].

    A's row, and the column of B, C and D, is always `lane % size`.
    """
    lanes = 64 if encoding == "cdna" else 32
    group = np.arange(lanes)[:, None] // size
    register = np.arange(size * size // lanes)
    if encoding == "rdna3":
        return np.tile(np.arange(depth), (lanes, 1)), 2 * register + group
    element = np.arange(depth * size // lanes)
    k = group * element.size + element
    if element_bytes == 8:
        return k, 4 * register + group
    if encoding == "cdna":
        return k, register // 4 * (256 // size) + 4 * group + register % 4
    if element_bytes == 2:
        k = element // 4 * 8 + group * 4 + element % 4
    return k, 8 * group + register


def _elements(registers, kind, arch):
    """[register, lane] words as [lane, element] numbers."""
    words = np.ascontiguousarray(registers.T)
    if kind == "XF32":
        words = words & _XF32_MASK
    return words.view((_GFX942_TYPES if arch == "gfx942" else _TYPES)[kind]).astype(np.float64)


def matrix_product(mnemonic, word, arch):
    if not (found := _MNEMONIC.fullmatch(mnemonic)):
        raise Unsupported(mnemonic)
    result_kind, size, depth, kinds = found[1], int(found[2]), int(found[3]), [found[4]] * 2
    encoding = ENCODINGS[arch]
    is_cdna = encoding == "cdna"
    neg, modifiers = bits(word, 63, 61), bits(word, 13, 8)
    if found[4] == "F8F6F4" and modifiers < 2 and neg < 2:  # CBSZ and BLGP give A's and B's formats.
        kinds, neg, modifiers = [("FP8", "BF8")[each] for each in (modifiers, neg)], 0, 0
    if found[4] == "IU8":  # The two low NEG bits say which operands are signed.
        kinds, neg = ["I8" if bit(neg, i) else "U8" for i in (0, 1)], neg & 4
    # Bit 14 of a WMMA is OPSEL_HI's, which is set by default. Bit 15 of an MFMA puts C and D in AGPRs.
    if neg or modifiers or bit(word, 14 if is_cdna else 15):
        raise Unsupported(f"{mnemonic} with cbsz, abid, blgp, neg, opsel or clamp")

    element_bytes = np.dtype(_TYPES[kinds[0]]).itemsize
    k, rows = lane_layout(encoding, size, depth, element_bytes)
    columns = np.arange(len(k))[:, None] % size
    operand_registers = k.shape[1] * element_bytes // 4
    result_registers = rows.shape[1] * np.dtype(_TYPES[result_kind]).itemsize // 4
    vdst, sources = bits(word, 7, 0), [bits(word, low + 8, low) for low in (32, 41, 50)]
    accumulates_in_agprs = arch == "gfx908" or (is_cdna and bit(word, 15))

    def operand(wave, i):
        file = wave.agprs if is_cdna and bit(word, 59 + i) else wave.vgprs
        registers = file[sources[i] - _FIRST_VGPR :][:operand_registers]
        if encoding == "rdna3" and (registers[:, :16] != registers[:, 16:]).any():
            raise KernelFault("lanes 16 to 31 do not repeat the operands of lanes 0 to 15")
        matrix = np.empty((size, depth))
        matrix[columns, k] = _elements(registers, kinds[i], arch)
        return matrix

    def execute(wave):
        if len(wave.active_lanes()) != wave.size:
            raise KernelFault("some lanes are inactive")
        file = wave.agprs if accumulates_in_agprs else wave.vgprs
        if sources[2] >= _FIRST_VGPR:
            c = file[sources[2] - _FIRST_VGPR :][:result_registers]
        elif result_kind == "F64":
            if sources[2] != _ZERO:
                raise Unsupported(f"{mnemonic} with a constant other than 0")
            c = np.zeros((2, 1), np.uint32)
        else:
            c = wave.sgprs[sources[2]].reshape(1, 1)
        d = (operand(wave, 0) @ operand(wave, 1).T)[rows, columns] + _elements(c, result_kind, arch)
        rounded = d.astype(np.int64).astype(np.int32) if result_kind == "I32" else d.astype(_TYPES[result_kind])
        file[vdst : vdst + result_registers] = rounded.view(np.uint32).T

    return execute
