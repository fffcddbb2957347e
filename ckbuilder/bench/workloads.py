"""Real models with random weights, for what only a fresh process shows: new sizes, and the first step."""

import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

STREAM_CALLS = 40


class Workload(NamedTuple):
    model: nn.Module
    """What is converted."""
    step: Callable[..., Tensor]
    sizes: Sequence[Any] | None = None
    """A stream's step takes each of these in turn. Any other step takes nothing."""


Factory: TypeAlias = Callable[[], Workload]
"""Makes a workload on the default device."""


def _stream(model: nn.Module, step: Callable[[Any], Tensor], sizes: Iterable[Any]) -> Workload:
    return Workload(model.half().eval(), torch.no_grad()(step), random.Random(0).sample(list(sizes), STREAM_CALLS))


def hifigan_stream() -> Workload:
    """A vocoder in fp16, on utterances of 100 to 999 frames."""
    transformers, device = import_module("transformers"), torch.get_default_device()
    config = transformers.SpeechT5HifiGanConfig(upsample_rates=[8, 8, 2, 2], upsample_kernel_sizes=[16, 16, 4, 4])
    vocoder = transformers.SpeechT5HifiGan(config)

    def speak(frames: int) -> Any:
        return vocoder(torch.randn(1, frames, config.model_in_dim, dtype=torch.half, device=device))

    return _stream(vocoder, speak, range(100, 1000))


def detection_stream() -> Workload:
    """ResNet-50 with a feature pyramid in fp16, channels last, on pairs of images from 480 x 640 to 800 x 1344."""
    backbones, device = import_module("torchvision.models.detection.backbone_utils"), torch.get_default_device()
    pyramid = backbones.resnet_fpn_backbone(backbone_name="resnet50", weights=None)

    def detect(size: tuple[int, int]) -> Any:
        return pyramid(torch.randn(2, *size, 3, dtype=torch.half, device=device).movedim(3, 1))["0"]

    sizes = itertools.product(range(480, 801, 32), range(640, 1345, 32))
    return _stream(pyramid.to(memory_format=torch.channels_last), detect, sizes)


def sd_vae() -> Workload:
    """Stable Diffusion's decoder in bf16, for one image of 1024 x 1024."""
    widths = 128, 256, 512, 512
    vae = import_module("diffusers").AutoencoderKL(
        block_out_channels=widths,
        layers_per_block=2,
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
    )
    decoder, latent = vae.decoder.bfloat16().eval(), torch.randn(1, 4, 128, 128, dtype=torch.bfloat16)
    return Workload(decoder, torch.no_grad()(lambda: decoder(latent)))


def resnet50_training() -> Workload:
    """SGD under bf16 autocast, channels last, on 128 images of 224 x 224."""
    model = import_module("torchvision.models").resnet50().to(memory_format=torch.channels_last)
    images = torch.randn(128, 224, 224, 3).movedim(3, 1)
    return Workload(model, trainer(model, model, images))


def trainer(model: nn.Module, forward: Callable[[Tensor], Tensor], images: Tensor) -> Callable[[], Tensor]:
    """A classifier's step of SGD on fp32 weights under bf16 autocast. It returns the logits."""
    labels = torch.zeros(len(images), dtype=torch.long, device=images.device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)

    def step() -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16):
            logits = forward(images)
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(logits.float(), labels))
        optimizer.step()
        return logits.detach()

    return step


STREAMS: dict[str, Factory] = {"hifigan_stream": hifigan_stream, "detection_stream": detection_stream}
COLD_STARTS: dict[str, Factory] = {"sd_vae": sd_vae, "resnet50_training": resnet50_training}
