"""A code object's main loop, as llvm-objdump reads it."""

import re
import subprocess
import tempfile

_LINE = re.compile(r"^\t(.*?)\s*// ([0-9A-F]+):[^<\n]*(?:<\w+\+0x(\w+)>)?", re.MULTILINE)
# The first pattern that matches an instruction's start gives its kind.
_KINDS = {
    "matrix": r"v_mfma|v_wmma",
    "division": r"v_rcp|v_div",  # There is no integer divider: the compiler starts from a float's reciprocal.
    "waterfall": r"\w+saveexec",  # A descriptor in vector registers would need a loop over the lanes.
    "vector": r"v_",
    "load": r"(buffer|global|flat)_load",
    "read": r"ds_(read|load)",
    "write": r"ds_(write|store)",
    "barrier": r"s_barrier$|s_barrier_signal",
    "priority": r"s_setprio",
    "branch": r"s_c?branch",
    "other": "",
}


def kind(instruction):
    return next(name for name, pattern in _KINDS.items() if re.match(pattern, instruction))


def loads_left(instruction):
    """How many global loads a wait leaves in flight; None if it is no such wait."""
    if found := re.search(r"vmcnt\((\d+)\)|s_wait_loadcnt (\w+)", instruction):
        return int(found[1] or found[2], 0)
    found = re.match(r"s_wait_loadcnt_dscnt (\w+)", instruction)
    return int(found[1], 0) >> 8 if found else None


def cycles(code, arch, mca):
    """What llvm-mca's model of one wave, alone on its SIMD, takes for each further pass through these instructions.

    Its total also has the wait for the very last load, so this is the difference between two totals.
    """
    text, iterations = "\n".join(each for each in code if kind(each) != "branch"), 10
    # It never ends on a 64-bit multiply-add, so the two halves of such a product stand in for it.
    halves = r"v_mul_lo_u32 v\1, v\1, v\1\nv_mul_hi_u32 v\2, v\2, v\2"
    text = re.sub(r"v_mad_[ui]64_[ui]32 v\[(\d+):(\d+)\].*", halves, text)

    def total(count):
        command = [mca, "-mtriple=amdgcn", f"-mcpu={arch}", f"-iterations={count}"]
        report = subprocess.run(command, input=text, capture_output=True, text=True, check=True, timeout=60).stdout
        return int(re.search(r"Total Cycles: +(\d+)", report)[1])

    return (total(2 * iterations) - total(iterations)) / iterations


class Loop:
    """The shortest loop that holds a barrier and a global load."""

    def __init__(self, binary, objdump):
        with tempfile.NamedTemporaryFile() as file:
            file.write(binary)
            file.flush()
            text = subprocess.run([objdump, "-d", file.name], capture_output=True, text=True, check=True).stdout
        lines = [(int(address, 16), code, target) for code, address, target in _LINE.findall(text)]
        spans = [(lines[0][0] + int(target, 16), address) for address, _, target in lines if target]
        loops = [[code for address, code, _ in lines if first <= address <= last] for first, last in spans]
        self.code = min((loop for loop in loops if {"barrier", "load"} <= set(map(kind, loop))), key=len)
        self.kinds = [kind(each) for each in self.code]

    def count(self, wanted):
        return self.kinds.count(wanted)

    def only(self, *wanted):
        return [each for each in self.kinds if each in wanted]

    def matrix_share(self, arch, mca):
        """The share of its cycles that its matrix instructions would take by themselves."""
        return cycles([each for each in self.code if kind(each) == "matrix"], arch, mca) / cycles(self.code, arch, mca)

    @property
    def minds_dma_hazards(self):
        """Whether no load to the LDS comes straight after a write of M0, or within five of a vector write of SGPRs."""
        code = self.code * 2
        before = [code[i - 5 : i] for i in range(len(self.code), len(code)) if kind(code[i]) == "load"]
        return not any(
            re.match(r"s_\w+ m0,", five[-1]) or any(re.match(r"v_\w+ s\[?(48|49|50|51)\b", each) for each in five)
            for five in before
        )

    @property
    def has_only_wide_loads(self):
        return all(re.match(r"\w+(dwordx4|b128) ", each) for each in self.code if kind(each) == "load")

    @property
    def products_behind_loads(self):
        """For each global load, the matrix instructions that are issued before a wait asks for it."""
        flying, covered, products = [], [], 0
        for instruction, its_kind in zip(self.code * 4, self.kinds * 4, strict=True):
            products += its_kind == "matrix"
            if its_kind == "load":
                flying.append(products)
            left = loads_left(instruction)
            while left is not None and len(flying) > left:
                covered.append(products - flying.pop(0))
        return covered
