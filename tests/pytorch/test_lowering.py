"""Under Inductor a channels-first model runs channels-last, and the program cannot tell."""

import pytest
import torch
from torch import nn

import ckbuilder.torch as ck

from .nets import DEVICES, Block, assert_close, image, in_float64, with_statistics


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        y = self.block(x)
        return y, y.view(len(y), -1).cumsum(1)


@pytest.fixture
def formats(watch):
    """For each call, whether its arrays are all channels-last."""
    with torch._inductor.config.patch(fx_graph_cache=False, layout_optimization=True):
        yield watch(lambda call: all(each.strides[1] == 1 for each in call._arrays() if len(each.shape) == 4))


@pytest.mark.parametrize("device", DEVICES)
def test_fused_inference(device, formats):
    model, x = with_statistics(Net()).eval(), image()
    expected = in_float64(model)(x.double())
    with torch.no_grad():
        got = torch.compile(ck.convert(model, fuse=True).to(device), fullgraph=True)(x.to(device))
    assert formats == [True] * 2
    for mine, exact in zip(got, expected, strict=True):
        assert_close(mine, exact)
        assert mine.stride() == exact.stride()


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_training(device, dynamic, formats):
    model, x = Net(), image()
    exact = in_float64(model)
    compiled = torch.compile(ck.convert(model).to(device), fullgraph=True, dynamic=dynamic)
    for net, input in ((compiled, x.to(device)), (exact, x.double())):
        y, sums = net(input)
        assert y.is_contiguous()
        (y.square().sum() + sums.sum()).backward()
    assert formats == [not dynamic] * 5
    for mine, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert_close(mine.grad, theirs.grad)
        assert mine.grad.is_contiguous()
