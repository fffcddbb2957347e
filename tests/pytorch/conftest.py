import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def repeatable():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The kernels have their own threads, and the tensors are tiny.
    torch.compiler.reset()


@pytest.fixture
def launches(monkeypatch):
    """The problem of each `Instance.run`: proof that our kernels did the work, and in how many calls."""
    from ckbuilder import Instance

    seen, run = [], Instance.run

    def spy(self, *operands, **keywords):
        seen.append(self.problem)
        return run(self, *operands, **keywords)

    monkeypatch.setattr(Instance, "run", spy)
    return seen


@pytest.fixture(autouse=True)
def true_fp32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
