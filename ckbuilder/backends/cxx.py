"""The host's C++ compiler."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ckbuilder.backends.code import CodeObject, Resources, Stamp, settings, stamps
from ckbuilder.errors import CompilerError
from ckbuilder.kernel import Kernel
from ckbuilder.targets import Target

_OPTIONS = (
    *("-O2", "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-math-errno"),
    *("-fno-exceptions", "-fno-rtti", "-fvisibility=hidden"),
)


@dataclass(frozen=True)
class Cxx:
    command: tuple[str, ...]
    programs: tuple[Stamp, ...]
    environment: tuple[tuple[str, str], ...]
    machine: str

    def compile(self, kernel: Kernel, headers: Mapping[str, str]) -> CodeObject:
        try:
            with tempfile.TemporaryDirectory(prefix="ckbuilder-") as folder:
                for name, text in {**headers, "kernel.cpp": kernel.source}.items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).write_text(text, encoding="utf-8")
                done = subprocess.run(
                    [*self.command, "-I.", "kernel.cpp", "-o", "kernel.so"],
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                )
                if done.returncode:
                    raise CompilerError(f"{self.command[0]} could not compile {kernel.entry}", done.stderr)
                return CodeObject(Path(folder, "kernel.so").read_bytes(), Resources(shared_bytes=kernel.shared_bytes))
        except OSError as error:
            raise CompilerError(f"could not run {self.command[0]} in a temporary folder (TMPDIR): {error}") from error


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise CompilerError(f"{variable}: expected words as a shell splits them; {error}") from None


def find(target: Target) -> Cxx:
    """`$CXX`, or `c++`. The source alone tells one modelled architecture from another."""
    name, *arguments = _words("CXX") or ["c++"]
    program = shutil.which(name)
    if program is None:
        raise CompilerError(
            f"target {target.name} needs a C++ compiler, and {name!r} was not found: "
            "install g++ or clang++, or name one in the environment variable CXX"
        )
    wrapped = filter(None, map(shutil.which, arguments))  # As in CXX="ccache g++".
    return Cxx(
        (os.path.abspath(program), *arguments, *_OPTIONS, *_words("CXXFLAGS")),
        stamps([program, *wrapped]),
        settings("CPATH", "CPLUS_INCLUDE_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX"),
        platform.machine(),
    )
