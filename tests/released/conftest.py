import pytest


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """Each test starts with no stored winners."""
    monkeypatch.setenv("CKBUILDER_TUNING_FILE", str(tmp_path / "tuning.jsonl"))
    return tmp_path / "tuning.jsonl"
