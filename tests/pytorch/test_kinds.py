"""A repeated call takes what was prepared for its kind, so all that matters has to be part of the kind."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import ckbuilder.torch as ck
from ckbuilder import ArgumentError, Instance
from ckbuilder.torch import convolution, kinds, operators
from ckbuilder.torch.registration import OPERATORS

from .nets import DEVICES, assert_close, assert_same_function, conv_arguments, image

ours, theirs = partial(ck.conv2d, padding=1), partial(F.conv2d, padding=1)


def test_a_repeated_step_prepares_nothing(monkeypatch, launches):
    step = lambda: ours(*conv_arguments(requires_grad=True)).square().sum().backward()  # noqa: E731
    step()
    monkeypatch.delattr(Instance, "_prepare")
    monkeypatch.delattr(convolution.Staging, "__init__")
    step()
    assert len(launches) == 6


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_of_one_shape_may_differ_in_kind(device):
    x, weight, bias = conv_arguments(device=device)
    shifted = torch.randn(x.numel() + 1, device=device)[1:].view(x.shape)
    for input in (x, shifted, x.mT.contiguous().mT, x[:1].expand_as(x), torch._neg_view(x)):
        assert_close(ours(input, weight, bias), theirs(*(each.cpu().double() for each in (input, weight, bias))))
    assert ours(*(each.to("meta")[1:] for each in (x, image().new_ones(5, 4, 3, 3)))).shape == (1, 4, 7, 5)


def test_equal_settings_of_another_type_are_still_refused():
    tensors = conv_arguments()
    ours(*tensors, stride=1)
    with pytest.raises(ArgumentError, match="stride: expected a whole number"):
        ours(*tensors, stride=1.0)


def test_a_list_of_settings_may_change_between_calls():
    tensors, stride = conv_arguments(), [1, 1]
    assert ours(*tensors, stride=stride).shape == (2, 4, 7, 5)
    stride[0] = 2
    assert ours(*tensors, stride=stride).shape == (2, 4, 4, 5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_inference", [False, True])
def test_a_known_kind_still_notices_its_surroundings(device, is_inference):
    with torch.inference_mode(is_inference):
        tensors = conv_arguments(device=device)
    for _ in range(2):
        assert ours(*tensors).dtype is torch.float32
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(device, dtype):
                assert ours(*tensors).dtype is dtype
        with FlopCounterMode(display=False, custom_mapping={torch.ops.ckbuilder.convolve: lambda *_, **__: 7}) as mode:
            ours(*tensors)
        assert mode.get_total_flops() == 7


def test_a_tensor_of_a_known_kind_that_lost_its_memory_is_refused():
    tensors = conv_arguments()
    ours(*tensors)
    tensors[1].untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="with no storage"):
        ours(*tensors)


def test_a_sparse_tensor_is_refused():
    x, weight, _ = conv_arguments()
    ours(x, weight)
    for call in (lambda: ours(x.to_sparse(), weight), lambda: ck.unfold(x.to_sparse(), 2)):
        with pytest.raises(ArgumentError, match="input: expected a dense tensor"):
            call()


def test_saved_tensors_may_come_back_with_other_strides():
    def moved(*tensors):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each.mT.contiguous().mT, lambda each: each):
            return ours(*tensors)

    tensors = conv_arguments(requires_grad=True)
    exact = [each.detach().double().requires_grad_() for each in tensors]
    expected = torch.autograd.grad(theirs(*exact).sum(), exact)
    for function in (ours, moved):
        for got, wanted in zip(torch.autograd.grad(function(*tensors).sum(), tensors), expected, strict=True):
            assert_close(got, wanted)


@pytest.mark.parametrize("device", DEVICES)
def test_under_autocast_a_weights_gradient_is_never_rounded_to_16_bits(device):
    x, weight, bias = (each.bfloat16().float() for each in conv_arguments(device=device))
    x, exact = x.to(memory_format=torch.channels_last), weight.cpu().double().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        y = ours(x, weight.requires_grad_(), bias)
    seed = torch.randn_like(y)
    y.backward(seed)
    theirs(x.cpu().double(), exact).backward(seed.cpu().double())
    assert_close(weight.grad, exact.grad, torch.float32)
    assert_same_function(torch.autocast(device, torch.bfloat16)(ours), theirs, x, weight, bias, order=2)


def test_only_sizes_that_come_back_are_kept(monkeypatch):
    monkeypatch.setattr(kinds, "_MAX_RECENT_SIZES", 4)
    prepared = []
    known = kinds.Kinds(lambda tensors: prepared.append(len(tensors[0])))
    for length in [*range(1, 21), 3, *range(21, 41), 3]:
        known.find((torch.ones(length),), ())
    assert prepared.count(3) == 2
    assert len(known._by_size) == 5


def test_kinds_are_forgotten(monkeypatch):
    monkeypatch.setattr(kinds, "MAX_KINDS", 3)
    sizes = kinds.Kinds(lambda tensors: len(tensors[0]))
    assert [sizes.find([torch.ones(size)], (), site=1) for size in range(1, 9)] == list(range(1, 9))
    assert len(sizes._by_size) <= 3
    assert [sizes.find([torch.ones(1)], (), site) for site in range(1, 9)] == [1] * 8
    assert len(sizes._by_site) <= 3


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_compiled_code_does_not_enter_the_dispatcher(backend, monkeypatch, launches):
    compiled = torch.compile(lambda *tensors: ours(*tensors).square().sum(), fullgraph=True, backend=backend)
    compiled(*conv_arguments(requires_grad=True)).backward()
    monkeypatch.delattr(operators.convolve, "_dispatch")
    compiled(*conv_arguments(requires_grad=True)).backward()
    assert len(launches) == 6


def test_overloads_keep_the_hashes_that_they_were_filed_under():
    assert set(OPERATORS) == {operator.op for operator in OPERATORS.values()}  # The first copies the stored hashes.


def test_the_places_of_absent_tensors_are_part_of_a_kind():
    table = kinds.Kinds(lambda tensors: [each is None for each in tensors])
    a, b, c = (torch.ones(3) for _ in range(3))
    for tensors in [(a, b, c, None), (a, b, None, c), (a, b, None, None)] * 2:
        assert table.find(tensors, ()) == [each is None for each in tensors]


def test_a_tensor_that_is_passed_twice_is_a_kind_of_its_own():
    prepared = []
    table = kinds.Kinds(lambda tensors: prepared.append(tensors) or len(prepared))
    a, b = torch.ones(3), torch.ones(3)
    calls = (a, a, None, None), (b, b, None, None), (a, b, None, None), (b, a, None, None), (a, a, None, None)
    assert [table.find(tensors, ()) for tensors in calls] == [1, 1, 2, 2, 1]
