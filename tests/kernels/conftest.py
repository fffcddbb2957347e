import sys

import pytest

from ckbuilder.backends import current_device


def pytest_configure(config):
    config.addinivalue_line("markers", "large: takes gigabytes of the GPU's memory, so run these in one process")


@pytest.fixture
def gpu():
    """The name of the current GPU's target. Afterwards, cached memory goes back to the other test processes."""
    yield current_device().target.name
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()
