import pytest

from ckbuilder import folders


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The folder of entries of a cache that this test has to itself."""
    monkeypatch.setenv("CKBUILDER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/kernels"


@pytest.fixture
def headers(tmp_path, monkeypatch):
    """An empty folder, in place of the library's headers."""
    folder = tmp_path / "headers"
    folder.mkdir()
    monkeypatch.setattr(folders, "KERNEL_SOURCES", folder)
    return folder
