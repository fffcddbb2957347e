"""Models, and the comparison with PyTorch in float64. A host kernel costs a second, so the tests share theirs."""

import copy

import pytest
import torch
from torch import nn

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# Relative to the largest expected value: a few roundings of the type.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def assert_close(got, expected, dtype=None):
    assert got.shape == expected.shape
    limit = TOLERANCE[dtype or got.dtype] * (float(expected.detach().abs().max()) if expected.numel() else 0)
    torch.testing.assert_close(got.double().cpu(), expected.double().cpu(), rtol=0, atol=limit)


def layout_of(tensor):
    """The stride of an axis with one element addresses nothing, and PyTorch's back ends differ in it."""
    return (
        tensor.dtype,
        tensor.shape,
        [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1],
    )


def assert_same_function(ours, theirs, *tensors, order=1):
    """Compares the results and the gradients up to `order`, and returns our result."""
    given = [each.detach().requires_grad_() for each in tensors]
    exact = [each.detach().cpu().double().requires_grad_() for each in tensors]
    result = ours(*given)
    got, expected = [result], [theirs(*exact)]
    assert_close(got[0], expected[0])
    for _ in range(order):
        seeds = [torch.randn_like(each) for each in got]
        given += [seed.requires_grad_() for seed in seeds]
        exact += [seed.detach().cpu().double().requires_grad_() for seed in seeds]
        got, expected = (
            torch.autograd.grad(
                outputs, inputs[: -len(seeds)], inputs[-len(seeds) :], True, True, materialize_grads=True
            )
            for outputs, inputs in ((got, given), (expected, exact))
        )
        for mine, reference in zip(got, expected, strict=True):
            assert_close(mine, reference, result.dtype)
    return result


def in_float64(model):
    return copy.deepcopy(model).to("cpu", torch.float64)


def with_statistics(model):
    """Fresh batch norms do almost nothing, which would hide mistakes."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                for tensor in (module.running_mean, module.running_var, module.weight, module.bias):
                    if tensor is not None:
                        tensor.uniform_(0.5, 1.5)
    return model


class Block(nn.Module):
    def __init__(self, ins=4, outs=4, stride=1):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(ins, outs, 3, stride, 1, bias=False), nn.BatchNorm2d(outs)
        self.conv2, self.bn2 = nn.Conv2d(outs, outs, 3, 1, 1, bias=False), nn.BatchNorm2d(outs)
        self.act = nn.ReLU(inplace=True)
        self.downsample = None
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(ins, outs, 1, stride, bias=False), nn.BatchNorm2d(outs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.act(self.bn1(self.conv1(x)))))
        y += x if self.downsample is None else self.downsample(x)
        return self.act(y)


class ResNet18(nn.Module):
    """With timm's names for the parameters."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for index, (ins, outs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
            self.add_module(f"layer{index}", nn.Sequential(Block(ins, outs, outs // ins), Block(outs, outs)))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def small_net():
    """Its kernels are those of `conv_arguments` with padding=1."""
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 4, 3, padding=1))


def image(batch=2, size=(7, 5), **options):
    return torch.randn(batch, 4, *size, **options)


def conv_arguments(**options):
    return image(**options), torch.randn(4, 4, 3, 3, **options), torch.randn(4, **options)
