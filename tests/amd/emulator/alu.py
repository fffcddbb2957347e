"""All that is asked of tinygrad's emulator, which turns AMD's own pseudocode for an instruction into host code.

The emulator is in tinygrad's repository and not in its wheel. It compiles with the clang that `CC` names.
"""

import ctypes
import hashlib
import importlib
import inspect
import os
import pickle
import re
import sys

import numpy as np

from amd.emulator.isa import Unsupported, bits
from amd.emulator.wave import Wave

TESTED_COMMIT = "a9069c177a9d"
_INVERSE_TWO_PI = 248, 0x3E22F983  # An inline constant's operand code, and its value.


def _correct(emu):
    """Mends the emulator's own faults, in this process alone."""
    # It gives CDNA's 16-bit instructions RDNA's meaning of v128 to v255: the high halves of v0 to v127.
    is_16_bit = r"(bits\['\w+'\] == 16)(?= and \(|:  # src0 >=|:\n +vsrc1_hi)"
    for name in ("_load_vsrc0", "_compile_vop12", "_compile_vopc"):
        faulty = getattr(emu, name)
        source, count = re.subn(is_16_bit, r"\1 and ctx.wave_size == 32", inspect.getsource(faulty))
        if not count and name != "_compile_vopc":
            raise Unsupported(f"this tinygrad's {name} is not as at commit {TESTED_COMMIT}")
        exec(source, vars(emu))
        emu._INST_HANDLERS |= {kind: getattr(emu, name) for kind, each in emu._INST_HANDLERS.items() if each is faulty}

    # It reads all 32 bits of a 24-bit multiplication's operands.
    faulty_pseudocode = emu.get_pcode

    def pseudocode(op):
        text = re.sub(r"(S\d)\.u24", r"(\1.u32 & 0xffffffU)", faulty_pseudocode(op))
        return re.sub(r"(S\d)\.i24", r"32'I(((\1.u32 & 0xffffff) ^ 0x800000) - 0x800000)", text)

    emu.get_pcode = pseudocode


class AluWave(Wave):
    """A wave whose registers are the emulator's. Those that the dispatch does not set are NaN in every type."""

    def __init__(self, state, lds, memory, scratch_bytes):
        def words(buffer):
            return np.frombuffer(buffer.as_memoryview(force_zero_copy=True), np.uint32)

        vgprs, agprs = (words(each).reshape(256, -1) for each in (state.vgpr_buf, state.accvgpr_buf))
        super().__init__(words(state.sgpr_buf), vgprs, agprs, lds, memory)
        vgprs[1:] = agprs[1:] = 0xFFFFFFFF
        self.sgprs.put(*_INVERSE_TWO_PI)  # The emulator overwrites it with the hardware's ID.
        self.state = state
        self._scratch = np.full(scratch_bytes * self.size + 64, 0xFF, np.uint8)
        # A routine takes some of these. The third is the base of global memory.
        buffers = self.sgprs, vgprs, None, lds, self._scratch, agprs
        self.pointers = [ctypes.c_uint64(0 if each is None else each.ctypes.data) for each in buffers]


class Alu:
    """Make one in a process. Making a routine takes longer than running a kernel, so `cache` keeps them."""

    def __init__(self, checkout, cache):
        folder = checkout / "test/mockgpu/amd"
        if not (folder / "emu.py").is_file():
            raise FileNotFoundError(f"expected a checkout of tinygrad at {TESTED_COMMIT}; found no {folder}/emu.py")
        sys.path.insert(0, str(checkout))  # It goes first, so that its package `test` hides Python's own.
        self._emu = importlib.import_module("test.mockgpu.amd.emu")
        _correct(self._emu)
        self.end_pc = self._emu.ENDPGM_PC
        sources = [*(path.read_text() for path in sorted(folder.glob("*.py"))), inspect.getsource(_correct)]
        self._cache = cache / hashlib.sha256("".join(sources).encode()).hexdigest()[:16]
        self._routines = {}
        """For each kind of instruction, a list of (pattern, mask, routine)."""

    def start_wave(self, kernel, encoding, block, first_thread, threads, user_sgprs, lds, memory):
        state = self._emu._init_wave(
            *(kernel.entry, first_thread, threads, threads, 1, 1, 0, kernel.pgm_rsrc2, kernel.scratch_bytes),
            *(encoding, *block, 0, user_sgprs, kernel.metadata[".wavefront_size"]),
        )
        return AluWave(state, lds, memory, kernel.scratch_bytes)

    def identify(self, code, encoding):
        """The mnemonic and the size in bytes of the instruction with which `code` starts."""
        prefix = bits(int.from_bytes(code, "little"), 31, 26)
        # tinygrad has RDNA's buffer instructions in its tables, but its decoder does not look for them.
        if (encoding, prefix) == ("rdna4", 0x31):
            instruction = self._emu.ir4.VBUFFER.from_bytes(code)
        elif (encoding, prefix) == ("rdna3", 0x38):
            instruction = self._emu.ir3.MUBUF.from_bytes(code)
        else:
            instruction = self._emu.decode_inst(code, encoding)
        return self._emu._op_name(instruction), instruction.size()

    def routine(self, code, encoding):
        """A function that executes this instruction on a wave, and moves its PC.

        One routine serves all instructions that have its pattern under its mask. It reads the other bits as it runs.
        """
        instruction = self._emu.decode_inst(code, encoding)
        size = instruction.size()
        word = int.from_bytes(code[:size], "little")
        kind = f"{encoding}-{type(instruction).__name__}-{self._emu._op_name(instruction)}-{size}"
        known = self._routines.setdefault(kind, [])
        for pattern, mask, routine in known:
            if word & mask == pattern:
                return routine
        path = self._stored(kind, word) or self._make(kind, code[: size + 4], encoding)
        elf, used = pickle.loads(path.read_bytes())
        program = self._emu.Device["CPU"].runtime(elf)

        def routine(wave):
            program.fxn(*[wave.pointers[i] for i in used])

        known.append((*_pattern_and_mask(path), routine))
        return routine

    def _stored(self, kind, word):
        for path in (self._cache / kind).glob("*.pickle"):
            pattern, mask = _pattern_and_mask(path)
            if word & mask == pattern:
                return path
        return None

    def _make(self, kind, code, encoding):
        # The emulator's own list has no regard for the encoding. Emptied, it ends up with this one routine.
        self._emu._canonical_runner_cache.clear()
        try:
            program, _ = self._emu._get_runner.__wrapped__(code, encoding)
        except Exception as error:
            raise Unsupported(f"tinygrad cannot execute {kind}: {error}") from error
        [(_, pattern, mask, *_)] = self._emu._canonical_runner_cache
        partial = self._cache / kind / f"{os.getpid()}.partial"
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(pickle.dumps((program.to_elf(), program.arg.globals)))
        return partial.replace(partial.with_name(f"{pattern:x}-{mask:x}.pickle"))


def _pattern_and_mask(path):
    return [int(each, 16) for each in path.stem.split("-")]
