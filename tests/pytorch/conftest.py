import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def repeatable():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The kernels have their own threads, and the tensors are tiny.
    torch.compiler.reset()


@pytest.fixture
def watch(monkeypatch):
    """Gives a list that gains `describe(call)` for each launched call."""
    from ckbuilder.runtime.call import Call

    def start(describe):
        seen, launch = [], Call.launch

        def spy(self, *arguments):
            seen.append(describe(self))
            launch(self, *arguments)

        monkeypatch.setattr(Call, "launch", spy)
        return seen

    return start


@pytest.fixture
def launches(watch):
    """The problem of each launched call: proof that our kernels did the work, and in how many calls."""
    return watch(lambda call: call.choice.bound.work.problem)


@pytest.fixture(autouse=True)
def true_fp32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
