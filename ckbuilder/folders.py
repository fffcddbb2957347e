"""Where the data that ships with the package lies."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel holds these folders inside the package; a checkout holds them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "kernel_src").is_dir() else _PACKAGE.parent

KERNEL_SOURCES = _ROOT / "kernel_src"
PROBLEM_SPECS = _ROOT / "problem_specs"
