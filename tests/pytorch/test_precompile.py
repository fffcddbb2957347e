"""Compiling ahead of need: `precompile`, and a layer's backward kernels."""

import copy
import random
import weakref

import pytest
import torch
from torch import nn

import ckbuilder.torch as ck
from ckbuilder import ArgumentError
from ckbuilder.backends import cache_info
from ckbuilder.instance import Instance
from ckbuilder.torch import calls, convolution, lookahead, rehearsal
from pytorch.nets import image


@pytest.fixture
def planned(monkeypatch):
    """The direction of each call that is planned, with every layer new to the process."""
    calls.build.cache_clear()
    monkeypatch.setattr(lookahead, "_started", {})
    monkeypatch.setattr(convolution, "_LAYERS", type(convolution._LAYERS)(convolution._LAYERS._prepare, casts=True))
    monkeypatch.setattr(convolution, "_BACKWARD", type(convolution._BACKWARD)(convolution._BACKWARD._prepare))
    seen, plan = [], Instance._new_call
    monkeypatch.setattr(
        Instance, "_new_call", lambda self, *rest: seen.append(self.problem.direction) or plan(self, *rest)
    )
    return seen


@pytest.fixture
def awaited(monkeypatch):
    """The kernels that `precompile` waits for."""
    seen, wait = set(), rehearsal.compile_kernels
    monkeypatch.setattr(
        rehearsal, "compile_kernels", lambda kernels, target: seen.update(kernels) or wait(kernels, target)
    )
    return seen


def net():
    return ck.convert(nn.Sequential(nn.Conv1d(4, 3, 2), nn.BatchNorm1d(3), nn.Dropout()))


def test_precompile_covers_the_first_step_and_changes_nothing(launches, empty_cache):
    model = ck.convert(nn.Sequential(nn.Conv1d(4, 3, 2), nn.BatchNorm1d(3), nn.Dropout()))
    x = image(size=(9,), requires_grad=True)
    state, random, before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), cache_info()
    ck.precompile(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert not launches
    assert all(each.grad is None for each in (x, *model.parameters()))
    after = cache_info()
    model(x).sum().backward()
    assert len(launches) == 3
    assert before != after == cache_info()


@pytest.mark.parametrize("autocast", [False, True])
def test_each_distinct_call_is_planned_once(planned, autocast):
    model = ck.convert(nn.Sequential(*(nn.Conv1d(4, 4, 1) for _ in range(3))))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        ck.precompile(model, image(size=(9,)))
        assert sorted(planned) == ["backward_data", "backward_weight", "forward"]
        y = model(image(size=(9,)))
    y.square().sum().backward()
    assert len(planned) == 3


def test_a_fused_model_is_rehearsed_fused(planned, launches):
    model = ck.convert(nn.Sequential(nn.Conv1d(4, 3, 2), nn.ReLU()).eval(), fuse=True)
    with torch.inference_mode():
        ck.precompile(model, image(size=(9,)))
        model(image(size=(9,)))
    assert len(planned) == len(launches) == 1
    assert "relu" in launches[0].epilogue


def test_what_the_examples_and_keywords_mean():
    seen, x, y = [], torch.ones(1), torch.ones(2)

    def record(*inputs, **keywords):
        seen.append((inputs, keywords))

    ck.precompile(record)
    ck.precompile(record, x, (x, y), [x, y], {"a": x}, None, scale=2)
    ck.precompile(model=record, example_input=x)
    examples = [(x,), (x, y), ([x, y],), ({"a": x},), (None,)]
    assert seen == [((), {}), *((each, {"scale": 2}) for each in examples), ((x,), {})]
    with pytest.raises(ArgumentError, match=r"model: expected .* callable; got str"):
        ck.precompile("model", x)


def test_a_method_with_keywords_and_several_examples(planned, awaited, watch):
    class Coder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv1d(4, 3, 2)

        def decode(self, z, *, scale):
            return {"sample": self.layer(z) * scale}

    model, used = ck.convert(Coder()), watch(lambda call: call.choice.kernels)
    examples = image(size=(9,)), image(size=(30,))
    ck.precompile(model.decode, *examples, scale=2.0)
    count = len(planned)
    for z in examples:
        model.decode(z, scale=2.0)["sample"].sum().backward()
    assert len(planned) == count
    assert {kernel for kernels in used for kernel in kernels} == awaited
    assert len(used) == 4


@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize("clears", [False, True])
def test_a_whole_step_leaves_no_trace(earlier_steps, clears, launches):
    def train(rehearses):
        torch.manual_seed(0)
        random.seed(0)
        model, own = net(), torch.Generator().manual_seed(1)
        model.register_buffer("last", torch.zeros(()))
        optimizer, average = torch.optim.AdamW(model.parameters(), 0.1), torch.zeros(3, 4, 2)

        def step():
            if clears:
                optimizer.zero_grad()
            loss = model(torch.randn(2, 4, 9, generator=own) * random.random()).square().mean() + model.last
            loss.backward()
            optimizer.step()
            model.last = loss.detach() + 1
            average[1:].lerp_(model[0].weight.detach()[1:], 0.5)
            return loss

        for _ in range(earlier_steps):
            step()
        if rehearses:
            count = len(launches)
            ck.precompile(step)
            assert len(launches) == count
        between = [None if each.grad is None else each.grad.clone() for each in model.parameters()]
        return between, step(), model.state_dict(), optimizer.state_dict()["state"], average

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_an_error_in_the_model_leaves_it_as_it_was():
    model = net()
    state = copy.deepcopy(model.state_dict())
    with torch.inference_mode(), pytest.raises(ZeroDivisionError):
        ck.precompile(lambda x: (model(x), 1 / 0), image(size=(9,)))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_graph_from_before_can_still_be_differentiated():
    model = net()
    loss = model(image(size=(9,))).sum()
    ck.precompile(model, image(size=(9,)))
    loss.backward()
    assert model[0].weight.grad is not None


@pytest.mark.parametrize(
    ("input", "weight", "expected"),
    [
        (True, True, ["backward_data", "backward_weight"]),
        (False, True, ["backward_weight"]),
        (True, False, ["backward_data"]),
    ],
)
def test_the_backward_kernels_start_with_the_first_recorded_forward_pass(planned, monkeypatch, input, weight, expected):
    started, start = [], calls.start_kernels
    monkeypatch.setattr(
        calls, "start_kernels", lambda kernels, target: started.append(kernels) or start(kernels, target)
    )
    layer, x = ck.convert(nn.Conv1d(4, 4, 1).requires_grad_(weight)), image(size=(9,), requires_grad=input)
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            layer(x)
        assert planned == ["forward"]
        y = layer(x)
        assert planned == ["forward", *expected]
        assert len(started) == len(planned) and all(started)
        y.square().sum().backward()
        assert planned == ["forward", *expected]  # The backward pass asks for the very calls that were prepared.
        layer(x)
        layer(image(size=(20,), requires_grad=input))
    assert len(started) == 1 + len(expected)
    gone = weakref.ref(x)
    del x, y
    assert gone() is None
