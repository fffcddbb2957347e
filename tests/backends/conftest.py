import pytest

from ckbuilder import folders
from ckbuilder.targets import parse_target


@pytest.fixture(params=[("host", "c++"), ("gfx942", "hiprtc"), ("sm_90", "nvrtc")], ids=lambda pair: pair[0])
def target(request, needs):
    name, tool = request.param
    needs(tool)
    return parse_target(name)


@pytest.fixture
def headers(tmp_path, monkeypatch):
    """An empty folder, in place of the library's headers."""
    folder = tmp_path / "headers"
    folder.mkdir()
    monkeypatch.setattr(folders, "KERNEL_SOURCES", folder)
    return folder
