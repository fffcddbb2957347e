"""A fused graph keeps its images channels-last, and nothing in the model or outside it can tell."""

from random import Random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ckbuilder.torch as ck
from ckbuilder.torch import fused

from .nets import DEVICES, assert_close, image, layout_of

# Each makes an image of the same shape from two. Some give views, some write in place, and some depend on strides.
STATEMENTS = [
    *["self.conv({a})"] * 6,
    *["self.norm({a})"] * 3,
    "{a} + {b}",
    "{a}.relu()",
    "{a}.tanh_()",
    "F.relu({a}, inplace=True)",
    "{a}.mul_(0.5)",
    "{a}.add_({b}.clone())",
    "{a}.contiguous()",
    "{a}.contiguous(memory_format=torch.channels_last)",
    "{a}.clone()",
    "{a}.detach()",
    "{a}.float()",
    "{a}[:]",
    "{a}.contiguous().view(2, -1).view({a}.shape)",
    "{a}.reshape(2, -1).view({a}.shape)",
    "{a}.flatten(2).softmax(-1).reshape({a}.shape)",
    "{a}.transpose(2, 3)",
    "{a}.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)",
    "{a}.as_strided((2, 4, 5, 5), (100, 25, 5, 1), 0)",
    "{a}[:, :2].zero_().sum() + {a}",
    "torch.cat([{a}, {b}], 1)[:, 2:6]",
    "torch.cat({a}.chunk(2, 1)[::-1], dim=1)",
    "F.dropout({a}, 0.5)",
    "F.max_pool2d(F.pad({a}, (1, 1, 1, 1)), 3, 1)",
    "{a} * {b}.mean((2, 3), keepdim=True)",
]


def drawn_model(random):
    lines, count = [], random.randint(4, 10)
    for i in range(1, count + 1):
        a, b = (f"v{max(i - random.choice([1, 1, 1, 2, 3]), 0)}" for _ in "ab")
        lines.append(f"v{i} = {random.choice(STATEMENTS if i > 1 else STATEMENTS[:1]).format(a=a, b=b)}")
    results = "".join(f"v{i}, " for i in {count, *random.sample(range(count), random.randint(0, 2))})
    source = "\n    ".join(["def forward(self, v0):", *lines, f"return {results}"])
    namespace = {"torch": torch, "F": F, "__name__": __name__}
    exec(source, namespace)
    kind = type("Drawn", (nn.Module,), {"forward": namespace["forward"]})

    def make():
        torch.manual_seed(0)
        model = kind()
        model.conv, model.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.GroupNorm(2, 4)
        return model.eval()

    return make, source


@pytest.mark.parametrize("number", range(80))
@pytest.mark.sample(every=40)
@torch.no_grad()
def test_drawn_models_give_the_same_values_strides_and_aliases(number):
    make, source = drawn_model(Random(number))
    print(source)
    model, found = ck.convert(make(), fuse=True), []
    for net in (model, make()):
        torch.manual_seed(1)
        x = image(size=(5, 5))
        found.append((x, *net(x)))
    assert "not fused" not in {each.status for each in ck.report(model)}
    for got, expected in zip(*found, strict=True):
        assert_close(got, expected)
        assert layout_of(got) == layout_of(expected)
    ours, stocks = ([[a.untyped_storage() is b.untyped_storage() for a in each] for b in each] for each in found)
    assert ours == stocks


@torch.no_grad()
def test_images_stay_channels_last_between_convolutions(watch):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(4, 4, 3, padding=1, bias=False)

        def forward(self, x):
            y = F.max_pool2d(self.conv(x), 3, 1, 1)
            return y, self.conv(self.conv(y).contiguous().view(2, 4, -1).view(y.shape))

    channel_strides = watch(lambda call: [each.tensor.strides[axis] for each, axis in _images(call.choice.bound.work)])
    results = ck.convert(Net(), fuse=True)(image(size=(5, 5)))
    assert channel_strides == [[1, 1]] * 3
    assert all(each.is_contiguous() for each in results)


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [1, 2])
@torch.no_grad()
def test_an_image_that_was_reshaped_from_tokens_ends_with_stocks_strides(batch, device):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.conv = nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 1)

        def forward(self, x):
            tokens = x.flatten(2).transpose(1, 2).softmax(-1)
            return self.conv(self.norm(tokens.transpose(1, 2).reshape(x.shape) + x))

    model, x = Net().to(device), image(batch, device=device)
    expected = model(x)
    assert layout_of(ck.convert(model, fuse=True)(x)) == layout_of(expected)


def _images(work):
    return (work.image, "c"), (work.output, "k")


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (0, 2, 1, 3, 4)])
def test_our_kernel_makes_large_changes_of_format(order, device, launches):
    frames = torch.randn(1, 5, 96, 88, 16, device=device, dtype=torch.bfloat16).movedim(-1, 1)[:, :, -2:]
    cache = fused.copied(frames, order)
    assert torch.equal(cache, frames) and cache.permute(order).is_contiguous()
    whole = fused.cat((cache, frames), 2, None)
    assert torch.equal(whole, torch.cat([frames] * 2, 2)) and whole.stride(1) == 1
    assert [each.op for each in launches] == ["image_to_column"] * 2
