import pytest

from ckbuilder.tuning import trials


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    """Of its own for each test, with few trials, since each costs a compilation."""
    monkeypatch.setenv("CKBUILDER_TUNING_FILE", str(tmp_path / "tuning.jsonl"))
    monkeypatch.setattr(trials, "MAX_TRIALS", 2)
    return tmp_path / "tuning.jsonl"
