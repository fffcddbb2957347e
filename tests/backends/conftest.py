import pytest

from ckbuilder import folders


@pytest.fixture
def headers(tmp_path, monkeypatch):
    """An empty folder, in place of the library's headers."""
    folder = tmp_path / "headers"
    folder.mkdir()
    monkeypatch.setattr(folders, "KERNEL_SOURCES", folder)
    return folder
