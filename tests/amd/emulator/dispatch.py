"""One launch: its blocks in turn, and a block's waves in turn from barrier to barrier."""

from collections import Counter
from itertools import product

import numpy as np

from amd.emulator.decode import decode
from amd.emulator.isa import ENCODINGS, KernelFault, Unsupported
from amd.emulator.memory import Memory

_MAX_STEPS = 5_000_000  # For one block. It ends a loop that would not end by itself.


class Dispatch:
    def __init__(self, alu, kernel, arch, threads, parameters, arrays):
        if arch.startswith("gfx90") and kernel.scratch_bytes:
            raise Unsupported(f"scratch on {arch}, which reaches it through a swizzled buffer")
        if threads > kernel.metadata[".max_flat_workgroup_size"]:
            raise ValueError(f"a block of {threads} threads is beyond the kernel's launch bound")
        self._alu, self._kernel, self._arch, self._threads = alu, kernel, arch, threads
        self._kernarg = kernel.kernarg_segment(parameters)
        self._memory = Memory([*arrays, kernel.image, self._kernarg])
        self._decoded = {}

    def run(self, grid):
        """Returns how often a wave executed each mnemonic."""
        executed = Counter()
        with np.errstate(all="ignore"):
            for y, x in product(range(grid[1]), range(grid[0])):
                executed.update(self._run_block((x, y)))
        return executed

    def _run_block(self, block):
        kernel, trace = self._kernel, []
        lds = np.full(kernel.lds_bytes, 0xFF, np.uint8)
        user_sgprs = kernel.user_sgprs(self._kernarg.ctypes.data)
        waves = [
            self._alu.start_wave(
                kernel, ENCODINGS[self._arch], block, first, self._threads, user_sgprs, lds, self._memory
            )
            for first in range(0, self._threads, kernel.metadata[".wavefront_size"])
        ]
        while waves:
            waves = [wave for wave in waves if self._run_to_barrier(wave, block, trace)]
        return trace

    def _run_to_barrier(self, wave, block, trace):
        """Returns False if the wave ends first."""
        while (pc := wave.state.pc) != self._alu.end_pc:
            try:
                if pc not in self._decoded:
                    self._decoded[pc] = decode(self._alu, pc, self._arch)
                mnemonic, execute = self._decoded[pc]
                execute(wave)
            except (KernelFault, Unsupported) as error:
                error.add_note(f"in block {block}, {pc - self._kernel.entry:#x} bytes after the kernel's entry")
                raise
            trace.append(mnemonic)
            if len(trace) > _MAX_STEPS:
                raise KernelFault(f"block {block} did not end in {_MAX_STEPS} instructions")
            if mnemonic in ("S_BARRIER", "S_BARRIER_WAIT"):
                return True
        return False
