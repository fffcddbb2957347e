"""The host's C++ compiler."""

import os
import platform
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass

from ckbuilder.backends.code import CodeObject, Resources, Settings, Stamp, settings, stamps
from ckbuilder.backends.processes import Process, temporary_folder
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
    environment: Settings
    machine: str

    def compile(self, kernel: Kernel, headers: Mapping[str, str]) -> CodeObject:
        try:
            with temporary_folder() as folder:
                for name, text in {**headers, "kernel.cpp": kernel.source}.items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_text(text, encoding="utf-8")
                process = Process([*self.command, "-I.", "kernel.cpp", "-o", "kernel.so"], self.environment, cwd=folder)
                try:
                    if process.popen.wait():
                        log = process.take_output()
                        raise CompilerError(f"{self.command[0]} could not compile {kernel.entry}", log)
                finally:
                    process.stop()
                return CodeObject((folder / "kernel.so").read_bytes(), Resources(shared_bytes=kernel.shared_bytes))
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
