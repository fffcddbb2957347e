import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def repeatable():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The kernels have their own threads, and the tensors are tiny.
    torch.compiler.reset()


@pytest.fixture
def launches(monkeypatch):
    """The problem of each launched call: proof that our kernels did the work, and in how many calls."""
    from ckbuilder.call import Call

    seen, launch = [], Call.launch

    def spy(self, *arguments):
        seen.append(self.choice.bound.work.problem)
        launch(self, *arguments)

    monkeypatch.setattr(Call, "launch", spy)
    return seen


@pytest.fixture(autouse=True)
def true_fp32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
