import json

import pytest

from ckbuilder.families.common.coefficients import read_sections, user_file
from ckbuilder.targets import parse_target


@pytest.fixture
def install(empty_cache):
    """Writes the user's coefficients for a target, from sections or bytes, as a new process would find them."""

    def install(name, contents):
        path = user_file(parse_target(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents if isinstance(contents, bytes) else json.dumps(contents).encode())
        read_sections.cache_clear()
        return path

    return install
