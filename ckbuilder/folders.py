"""Where the data that ships with the package lies, and where that of its user does."""

import os
from pathlib import Path

from platformdirs import user_cache_path

PACKAGE = Path(__file__).parent
# A wheel holds these folders inside the package; a checkout holds them beside it.
_ROOT = PACKAGE if (PACKAGE / "kernel_src").is_dir() else PACKAGE.parent

KERNEL_SOURCES = _ROOT / "kernel_src"
PROBLEM_SPECS = _ROOT / "problem_specs"
COEFFICIENTS = PACKAGE / "families" / "coefficients"

NO_FOLDER = Path(os.devnull)
"""The cache folder of a user with no home. Nothing can be made under it, so it behaves like a read-only disk."""


def cache_folder() -> Path:
    """The root of what ckbuilder keeps between runs. It may not exist yet."""
    try:
        return Path(os.environ.get("CKBUILDER_CACHE_DIR") or user_cache_path("ckbuilder")).expanduser()
    except RuntimeError:  # There is no HOME and no passwd entry, as in a container with an arbitrary user id.
        return NO_FOLDER
