"""Tiny random models of diffusers, transformers, timm and torchvision, and accelerate's offloading.

`make test-torch-newest` installs these libraries. Elsewhere the tests are skipped.
"""

import copy
import sys
from functools import partial

import pytest
import torch
from torch import nn

import ckbuilder.torch as ck

from .nets import Block, image, layout_of, with_statistics

# Hugging Face's libraries would take the tests' `kernels` for their own package of that name.
with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "kernels", None)
    accelerate, diffusers, timm, torchvision, transformers = map(
        pytest.importorskip, ("accelerate", "diffusers", "timm", "torchvision", "transformers")
    )

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)


def wan():
    model = diffusers.AutoencoderKLWan(
        base_dim=4, z_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True]
    )
    z = torch.randn(1, 4, 3, 3, 4)
    return model, lambda net: net.decode(z).sample


def stable_diffusion():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = diffusers.AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, **blocks)
    z = torch.randn(1, 4, 3, 4)
    return model.decoder, lambda net: net(z)


def hunyuan():
    from diffusers.models.autoencoders.autoencoder_kl_hunyuan_video import HunyuanVideoUpBlock3D

    block, x = HunyuanVideoUpBlock3D(4, 4, resnet_groups=2), torch.randn(1, 4, 3, 3, 4)
    return block, lambda net: net(x)


def cogvideox():
    from diffusers.models.autoencoders.autoencoder_kl_cogvideox import CogVideoXResnetBlock3D

    block = CogVideoXResnetBlock3D(4, 4, temb_channels=0, groups=2)
    x = torch.randn(1, 4, 3, 4, 5)
    return block, lambda net: net(x, conv_cache=net(x)[1])[0]


def resnet_block():
    from diffusers.models.resnet import ResnetBlock2D

    block = ResnetBlock2D(in_channels=4, temb_channels=None, groups=2, output_scale_factor=2.0)
    x = image()
    return block, lambda net: net(x, None)


def nfnet():
    block = timm.models.nfnet.NormFreeBlock(
        8, 8, group_size=8, bottle_ratio=1, act_layer=nn.SiLU, conv_layer=timm.layers.ScaledStdConv2dSame
    )
    x = torch.randn(2, 8, 7, 5)
    return block, lambda net: net(x)


def bit():
    block = timm.models.resnetv2.PreActBottleneck(
        8, bottle_ratio=1, conv_layer=timm.layers.StdConv2d, norm_layer=partial(timm.layers.GroupNormAct, num_groups=2)
    )
    x = torch.randn(2, 8, 7, 5)
    return block, lambda net: net(x)


def frozen_batch_norm():
    block = torchvision.models.resnet.BasicBlock(4, 4, norm_layer=torchvision.ops.FrozenBatchNorm2d)
    for tensor in block.buffers():
        tensor.uniform_(0.5, 1.5)
    x = image()
    return block, lambda net: net(x)


def hifigan():
    sizes = {"model_in_dim": 4, "upsample_initial_channel": 8, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    config = transformers.SpeechT5HifiGanConfig(resblock_kernel_sizes=[3], resblock_dilation_sizes=[[1]], **sizes)
    x = torch.randn(1, 9, 4)
    return transformers.SpeechT5HifiGan(config), lambda net: net(x)


def lfm2():
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.Lfm2Model(transformers.Lfm2Config(layer_types=["conv", "full_attention"], **sizes, **heads))
    ids = torch.randint(16, (2, 5))
    return model, lambda net: net(ids).last_hidden_state


MODELS = [wan, stable_diffusion, hunyuan, cogvideox, resnet_block, nfnet, bit, frozen_batch_norm, hifigan, lfm2]


def with_stock_result(make):
    model, run = make()
    with torch.no_grad(), torch.profiler.profile() as profile:
        expected = run(model.eval())
    return model, run, expected, sum(event.name == "aten::convolution" for event in profile.events())


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    assert layout_of(got) == layout_of(expected)


@pytest.mark.parametrize("make", MODELS)
@torch.no_grad()
def test_enable_serves_every_convolution(make, launches):
    model, run, expected, calls = with_stock_result(make)
    with ck.enable(wait=True, cpu=True):
        assert_same(run(model), expected)
    assert len(launches) == sum(row.ours for row in ck.report()) == calls > 0


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("make", MODELS)
@torch.no_grad()
def test_convert_serves_every_layer_and_reports_only_what_ran(make, fuse, launches):
    model, run, expected, calls = with_stock_result(make)
    assert_same(run(ck.convert(model, fuse=fuse)), expected)
    statuses = {row.status for row in ck.report(model)}
    assert sum(each.op in ("conv", "causal_conv") for each in launches) == calls
    epilogues = {getattr(each, "epilogue", None) for each in launches}
    assert ("fused" in statuses) == bool(epilogues - {None, "acc + bias"})
    assert ("fused" in statuses) == (fuse and make is not lfm2)


@torch.no_grad()
def test_a_frozen_batch_norm_is_fused():
    model, run = frozen_batch_norm()
    run(ck.convert(model.eval(), fuse=True))
    assert [row.detail for row in ck.report(model)] == ["scale, shift, relu", "scale, shift, residual, relu"]


@torch.no_grad()
def test_convnexts_block_is_four_launches(launches):
    model = ck.convert(torchvision.models.convnext.CNBlock(4, 0.5, 0.1).eval().half(), fuse=True)
    model(image().half())
    assert [row.detail for row in ck.report(model)] == ["", "layer norm", "gelu", "scale, residual"]
    assert len(launches) == 4


@pytest.mark.parametrize("offloads_first", [False, True])
@torch.no_grad()
def test_offloading(offloads_first, launches):
    stock, x = with_statistics(nn.Sequential(Block(), Block())).eval(), image()
    model = copy.deepcopy(stock)
    if not offloads_first:
        ck.convert(model, fuse=True)(x)
        launches.clear()
    accelerate.cpu_offload(model, "cpu", offload_buffers=True)
    ck.convert(model, fuse=True)
    assert_same(model(x), stock(x))
    assert len(launches) == sum(row.status == "converted" for row in ck.report(model)) == (0 if offloads_first else 4)
