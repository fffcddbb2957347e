"""A wave's registers, and the accesses that it has in flight."""

from collections import deque

import numpy as np

_EXEC = slice(126, 128)

# The bytes that one lane moves, by the part of a mnemonic that gives the type.
ACCESS_BYTES = {
    **dict.fromkeys(("BYTE", "UBYTE", "SBYTE", "B8", "U8", "I8"), 1),
    **dict.fromkeys(("SHORT", "USHORT", "SSHORT", "B16", "U16", "I16"), 2),
    **dict.fromkeys(("DWORD", "B32"), 4),
    **dict.fromkeys(("DWORDX2", "B64"), 8),
    **dict.fromkeys(("DWORDX3", "B96"), 12),
    **dict.fromkeys(("DWORDX4", "B128"), 16),
}
_SIGNED = {"SBYTE", "SSHORT", "I8", "I16"}


class Wave:
    """`vgprs` and `agprs` are [register, lane]. `sgprs` is indexed by operand code, so it holds the constants too."""

    def __init__(self, sgprs, vgprs, agprs, lds, memory):
        self.sgprs, self.vgprs, self.agprs, self.lds, self.memory = sgprs, vgprs, agprs, lds, memory
        self.size = vgprs.shape[1]
        self.in_flight = {"vmcnt": deque(), "lgkmcnt": deque()}
        """For each counter, what each access does when it completes, from the oldest."""

    def issue(self, counter, on_completion=lambda: None):
        self.in_flight[counter].append(on_completion)

    def wait(self, counter, count):
        while len(self.in_flight[counter]) > count:
            self.in_flight[counter].popleft()()

    def active_lanes(self):
        mask = np.unpackbits(self.sgprs[_EXEC].view(np.uint8), bitorder="little")
        return np.flatnonzero(mask[: self.size])

    def sgpr_pair(self, first):
        return int(self.sgprs[first]) | int(self.sgprs[first + 1]) << 32


def stored_bytes(registers, lanes, mnemonic, size):
    """What a store of `size` bytes takes from its registers, as [lane, register, byte]."""
    words = np.ascontiguousarray(registers[:, lanes].T)
    start = 2 if "HI" in mnemonic.split("_") else 0
    return words.view(np.uint8).reshape(*words.shape, 4)[..., start : start + min(size, 4)]


def write_loaded(registers, lanes, mnemonic, loaded):
    """Puts [lane, register, byte] in registers, with the sign extension and the half that the mnemonic asks for."""
    parts = mnemonic.split("_")
    element = f"{'i' if _SIGNED.intersection(parts) else 'u'}{loaded.shape[-1]}"
    words = loaded.view(element)[..., 0].T.astype(np.uint32)
    if "D16" in parts:
        shift = 16 if "HI" in parts else 0
        words = (words & 0xFFFF) << shift | registers[:, lanes] & (0xFFFF0000 >> shift)
    registers[:, lanes] = words
