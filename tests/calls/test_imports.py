"""Imports point down."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import ckbuilder

PACKAGE = Path(ckbuilder.__file__).parent
# A part may import those of earlier layers, and none of its own layer.
LAYERS = [
    "bounded errors elements folders json_lines limits",
    "kernel targets",
    "problem backends",
    "index reference",
    "codegen binding",
    "families",
    "selection",
    "runtime",
    "tuning",
    "instance",
    "builder",
    "__init__",
    "torch",
    "bench",
    "calibration",
    "cli",
    "__main__",
]
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer.split()}
# Kernels are planned without a device or a call.
FORBIDDEN = {"index": {"backends"}, "codegen": {"backends"}, "families": {"backends", "binding"}}
PARTS = sorted({path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")})


def imported(path):
    """The parts of the package that a file imports, anywhere in it."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for package, part, *_ in (f"{name}.".split(".") for name in names):
            if package == "ckbuilder":
                yield part if part in PARTS else "__init__"


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_those_below_it(part):
    assert part in HEIGHTS, f"give {part} a place in LAYERS"
    allowed = {other for other, height in HEIGHTS.items() if height < HEIGHTS[part]} - FORBIDDEN.get(part, set())
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        assert set(imported(path)) <= allowed | {part}, path


def test_only_tools_use_the_reference():
    users = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py") if "reference" in imported(path)}
    assert users <= {"reference", "tuning", "bench", "cli"}


def test_importing_the_package_imports_no_slow_library():
    script = "import sys, ckbuilder; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True, check=True
    )
    assert not {"torch", "cupy", "cuda", "hip", "ml_dtypes"} & set(done.stdout.split())
