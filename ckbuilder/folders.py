"""Where the data that ships with the package lies."""

from pathlib import Path

PACKAGE = Path(__file__).parent
# A wheel holds these folders inside the package; a checkout holds them beside it.
_ROOT = PACKAGE if (PACKAGE / "kernel_src").is_dir() else PACKAGE.parent

KERNEL_SOURCES = _ROOT / "kernel_src"
PROBLEM_SPECS = _ROOT / "problem_specs"
COEFFICIENTS = PACKAGE / "families" / "coefficients"
