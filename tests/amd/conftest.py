import pytest

from amd.disassembly import Loop
from ckbuilder.backends import compile_kernel
from ckbuilder.targets import parse_target


@pytest.fixture
def compile_for(needs, request):
    """Compiles with hiprtc, or for gfx950, which the hiprtc at hand may not know, with a current clang."""

    def compile_(kernel, arch):
        if arch == "gfx950":
            return request.getfixturevalue("compile_with_clang")(kernel, parse_target(arch))
        needs("nvrtc" if arch.startswith("sm_") else "hiprtc")
        return compile_kernel(kernel, parse_target(arch))

    return compile_


@pytest.fixture
def main_loop(needs, compile_for):
    return lambda kernel, arch: Loop(compile_for(kernel, arch).binary, needs("llvm-objdump"))
